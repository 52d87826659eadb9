"""A script that is being worked on, with the fields that its directives come to."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import RequestError
from scheduling.dialects import DIALECTS, reading, script, script_editing
from scheduling.dialects.base import Dialect
from scheduling.dialects.script_editing import fields

FIELDS = tuple(name for name in fields.EMPTY if name != "cwd")
DIALECT_CHOICES = [(name, dialect.title) for name, dialect in DIALECTS.items()]
FIRST_SCRIPT = '#!/bin/bash\n\necho "Hello from $(hostname)"\n'
_SIZE = ("nodes", "tasks", "cores")  # They make sense only together, and the rest builds on them.


def sentence(problem: object) -> str:
    text = str(problem)
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def arguments(text: str) -> list[str]:
    if re.search(r"[\0\ud800-\udfff]", text):
        raise ValueError("arguments must be text")
    return shlex.split(text)


@dataclass
class Draft:
    script: str
    config: ClusterConfig
    preferred: str = ""  # The dialect to write in, while the script has no directives.
    refused: dict[str, str] = field(default_factory=dict)  # By field: why it was not written.
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Refuses what is not a script's text."""
        self.script = script.clean(self.script) if self.script.strip() else self.script
        rules = {found.name: found.rule for found in self.config.cluster.environments}
        self.terms = fields.Terms(self.config.aliases, rules)

    @property
    def _flavour(self) -> Dialect:
        return DIALECTS[self.config.site.flavour]

    @property
    def header(self) -> Dialect | None:
        return reading.dialect_of(self.script, self._flavour)

    @property
    def dialect(self) -> Dialect:
        return self.header or DIALECTS.get(self.preferred, self._flavour)

    def read(self) -> script_editing.Reading:
        return script_editing.read(self.script, self.header or self._flavour, self.terms)

    def shown(self) -> dict[str, str]:
        request = vars(self.read().request)
        return {name: fields.show(name, request[name]) for name in FIELDS}

    def type_in(self, typed: Mapping[str, str]) -> None:
        changes = {}
        for name, text in typed.items():
            try:
                changes[name] = fields.parse(name, text)
            except (ValueError, RequestError) as error:
                self.refused[name] = sentence(error)
        self.change(changes)

    def change(self, changes: Mapping[str, Any]) -> None:
        """A field that cannot be written does not keep the others from it."""
        dialect, was_plain = self.dialect, not self.header
        size = {name: changes[name] for name in _SIZE if name in changes}
        others = [{name: value} for name, value in changes.items() if name not in size]
        for group in filter(None, (size, *others)):
            try:
                self.script = script_editing.write(self.script, dialect, group, self.terms)
            except RequestError as refusal:
                self.refused |= dict.fromkeys(group, sentence(refusal))
        self.preferred = dialect.name
        # Without directives it started in its directory. The first must not send it home.
        if was_plain and self.header and "cwd" not in changes:
            self.change({"cwd": True})

    def translate(self, name: str) -> None:
        if (old := self.header) and old.name != name:
            try:
                self.script, notes = script_editing.convert(
                    self.script, old, DIALECTS[name], self.terms
                )
            except RequestError as refusal:
                self.refused["dialect"] = sentence(refusal)
                return
            self.notes += notes
        self.preferred = name
