"""What the three writers share."""

import abc
from collections.abc import Collection
from typing import ClassVar

from scheduling.core import units
from scheduling.core.jobspec import JobSpec
from scheduling.dialects.script_editing import fields
from scheduling.dialects.script_editing.fields import Request, Terms
from scheduling.dialects.script_editing.header import Header, Item

SIZE = frozenset(("nodes", "tasks", "cores"))
_OWN = {
    "requirements": "--requirements",
    "checkpoint_every": "--checkpoint-every",
    "harvest": "--harvest",
}
Pairs = list[tuple[str, str]]


def share(memory: int | None, parts: int) -> str:
    """One of the equal parts of an amount, rounded up to a whole MB."""
    return units.exact_size(-(-memory // (parts * units.MB)) * units.MB) if memory else ""


class Writer(abc.ABC):
    """Writes the `changed` fields of `wanted` into a header, which had come to `spec`."""

    plain: ClassVar[dict[str, str]]  # The fields that are one option's value.

    def __init__(self, header: Header, spec: JobSpec, wanted: Request, terms: Terms) -> None:
        self.header, self.spec, self.wanted, self.terms = header, spec, wanted, terms

    def write(self, changed: Collection[str]) -> None:
        checkpoints = {"checkpoint", "checkpoint_every"}
        if checkpoints & set(changed) and self.header.texts("c", "ckpt"):  # They stand for both.
            changed = checkpoints.union(changed)
        for name, option in (self.plain | _OWN).items():
            if name in changed:
                value = getattr(self.wanted, name)
                self.header.put(option, value is True or fields.show(name, value))
        if "checkpoint" in changed:
            self.header.put("--checkpoint", self.wanted.checkpoint, "c", "ckpt")
        self._write(set(changed))

    @abc.abstractmethod
    def _write(self, changed: set[str]) -> None:
        """The other fields."""

    @staticmethod
    @abc.abstractmethod
    def dependencies(header: Header) -> str:
        """As the field has them."""

    def _pairs(self, key: str, text: str) -> list[tuple[str, str]]:
        """What each part of a list such as `-l a=1,b=2` is about, and the part as written."""
        names = ((part.partition("=")[0].strip().lower(), part) for part in text.split(","))
        return [(self.terms.aliases.get(name, name), part) for name, part in names if part]

    def parts(self, key: str, *names: str) -> Pairs:
        found = (pair for text in self.header.texts(key) for pair in self._pairs(key, text))
        return [(name, part) for name, part in found if name in names]

    def put_part(self, option: str, part: str, *names: str) -> None:
        """As `Header.put`, for the parts of such a list that are about any of `names`."""
        key, left = option.lstrip("-"), [part] if part else []

        def change(item: Item) -> Item | None:
            pairs = self._pairs(key, item.text)
            if not any(name in names for name, _ in pairs):
                return item
            kept = [old if name not in names else left.pop() if left else "" for name, old in pairs]
            return item._replace(text=",".join(filter(None, kept))) if any(kept) else None

        self.header.edit((key,), change)
        if left:
            self.header.add(option, part)
