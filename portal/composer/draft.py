"""A script that is being edited in the composer, and the fields that its directives give."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import RequestError
from scheduling.core.units import format_size
from scheduling.db.slices import check_client
from scheduling.dialects import (
    DIALECTS,
    job_fields,
    parsing,
    script,
    script_editing,
    shell_words,
    variables,
)
from scheduling.dialects.base import Dialect
from scheduling.dialects.script_editing.fields import SiteNames

DIALECT_CHOICES = [(name, dialect.title) for name, dialect in DIALECTS.items()]
STARTER_SCRIPT = '#!/bin/bash\n\necho "Hello from $(hostname)"\n'
# These fields are written together, and first, since memory and GPUs are divided among them.
_SIZE_FIELDS = ("nodes", "tasks", "cores")


def as_sentence(problem: object) -> str:
    """Return an error's message with a capital letter and a full stop."""
    text = str(problem)
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def parse_arguments(text: str) -> list[str]:
    """Split a script's arguments as a shell would. Raise ValueError if that fails."""
    if re.search(r"[\0\ud800-\udfff]", text):
        raise ValueError("arguments must be text")
    if len(text) > variables.MAX_ENVIRONMENT_BYTES:
        raise ValueError(
            f"arguments may fill {format_size(variables.MAX_ENVIRONMENT_BYTES)} at most"
        )
    return shell_words.split(text)


@dataclass
class Draft:
    """A script, with methods to read and change its directives.

    Creating one raises `RequestError` if the text cannot be a script.
    """

    script: str
    config: ClusterConfig
    preferred_dialect: str = ""  # The dialect to write in, while the script has no directives.
    refused: dict[str, str] = field(default_factory=dict)  # Why each field was not written.
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.script = script.clean(self.script) if self.script.strip() else self.script
        rules = {
            environment.name: environment.rule for environment in self.config.cluster.environments
        }
        self.site_names = SiteNames(self.config.aliases, rules)

    @property
    def _flavour(self) -> Dialect:
        return DIALECTS[self.config.site.flavour]

    @property
    def script_dialect(self) -> Dialect | None:
        """The dialect of the script's directives, or None if it has none."""
        return parsing.detect_dialect(self.script, self._flavour)

    @property
    def dialect(self) -> Dialect:
        """The dialect in which changes are written."""
        return self.script_dialect or DIALECTS.get(self.preferred_dialect, self._flavour)

    def read(self) -> script_editing.ParsedScript:
        return script_editing.read(
            self.script, self.script_dialect or self._flavour, self.site_names
        )

    def shown(self) -> dict[str, str]:
        """Return each field's value as the form shows it."""
        values = vars(self.read().fields)
        return {name: job_fields.show(name, values[name]) for name in job_fields.FIELDS}

    def change_from_text(self, typed: Mapping[str, str]) -> None:
        """Parse fields as a person typed them, and write them. Errors go to `refused`."""
        changes = {}
        for name, text in typed.items():
            try:
                changes[name] = job_fields.parse(name, text)
            except (ValueError, RequestError) as error:
                self.refused[name] = as_sentence(error)
        self.change(changes)

    def change(self, changes: Mapping[str, Any]) -> None:
        """Write fields as directives. One that is refused does not stop the others."""
        dialect = self.dialect
        had_no_directives = not self.script_dialect
        size = {name: changes[name] for name in _SIZE_FIELDS if name in changes}
        others = [{name: value} for name, value in changes.items() if name not in size]
        for group in filter(None, (size, *others)):
            check_client()
            try:
                self.script = script_editing.write(self.script, dialect, group, self.site_names)
            except RequestError as refusal:
                self.refused |= dict.fromkeys(group, as_sentence(refusal))
        self.preferred_dialect = dialect.name
        # A script with no directives starts in the directory that it is submitted from. Its first
        # directive must not change that to the home directory.
        if had_no_directives and self.script_dialect and "cwd" not in changes:
            self.change({"cwd": True})

    def translate(self, name: str) -> None:
        """Convert the directives to the dialect with this name."""
        old = self.script_dialect
        if old and old.name != name:
            try:
                self.script, notes = script_editing.convert(
                    self.script, old, DIALECTS[name], self.site_names
                )
            except RequestError as refusal:
                self.refused["dialect"] = as_sentence(refusal)
                return
            self.notes += notes
        self.preferred_dialect = name
