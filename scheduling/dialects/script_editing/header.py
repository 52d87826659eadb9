"""Changing options among a script's directives, and nothing else in it."""

import dataclasses
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import script
from scheduling.dialects.base import Dialect
from scheduling.dialects.options import Table


class Item(NamedTuple):
    key: str
    name: str  # As it is spelled.
    text: str


@dataclass
class _Line:
    text: str  # With the lines that continue it.
    items: list[Item] | None = None  # None if it is no directive.
    comment: str = ""
    is_changed: bool = False


@cache
def _lenient(dialect: Dialect) -> Table:
    """It takes any value, so that a wrong one can be replaced."""
    options = (dataclasses.replace(option, parse=str) for option in dialect.options.options)
    return Table("", *options, whole_words=dialect.options.whole_words)


def first_command(lines: list[str]) -> int:
    """The position of the first line that is neither blank nor a comment."""
    found = (n for n, line in enumerate(lines) if line.strip()[:1] not in ("", "#"))
    return next(found, len(lines))


class Header:
    def __init__(self, text: str, dialect: Dialect) -> None:
        self.dialect, self._lines = dialect, []
        directives, rows = dict(dialect.header.directives(text, [])), enumerate(text.split("\n"), 1)
        for number, row in rows:
            self._lines.append(line := _Line(row))
            if number not in directives:
                continue
            while dialect.header.may_continue and row.rstrip().endswith("\\"):
                row = next(rows, (0, ""))[1]
                line.text += f"\n{row}"
            line.items, line.comment = [], script.comment_of(directives[number])
            with suppress(RequestError):  # What cannot be read stays as it is.
                found = _lenient(dialect).scan(script.words(directives[number], number))
                if not found.operands:
                    line.items = [Item(g.option.key, g.name, g.text) for g in found.given]
        self._are_wishes = False  # Grid Engine's -soft makes mere wishes of what follows it.
        for _, items, item in self._find(("soft", "hard", "l", "q")):
            if item.key in ("soft", "hard"):
                self._are_wishes = item.key == "soft"
            elif self._are_wishes:
                items[items.index(item)] = item._replace(key="wish")

    def texts(self, *keys: str) -> list[str]:
        return [item.text for _, _, item in self._find(keys)]

    def _find(self, keys: tuple[str, ...]) -> Iterator[tuple[_Line, list[Item], Item]]:
        for line in self._lines:
            for item in list(line.items or ()):
                if item.key in keys:
                    yield line, line.items or [], item

    def edit(self, keys: tuple[str, ...], change: Callable[[Item], Item | None]) -> None:
        for line, items, item in self._find(keys):
            if (new := change(item)) != item:
                position, line.is_changed = items.index(item), True
                items[position : position + 1] = [new] if new else []

    def put(self, name: str, text: str | bool, *others: str) -> None:
        """Give an option its value where it first stands, and take out its repeats and the
        `others`. True is for a flag; False or an empty text only takes out."""
        key = self.dialect.options.by_name[name].key
        left = [text if isinstance(text, str) else ""] if text else []

        def change(item: Item) -> Item | None:
            return Item(key, item.name if item.key == key else name, left.pop()) if left else None

        self.edit((key, *others), change)
        if left:
            self.add(name, left[0])

    def add(self, name: str, text: str) -> None:
        """After the last directive before the commands or, with none, after the interpreter."""
        top = self._lines[: first_command([line.text for line in self._lines])]
        directives = [n for n, line in enumerate(top) if line.items is not None]
        shebangs = [n for n, line in enumerate(top) if line.text.lstrip().startswith("#!")][:1]
        item = Item(self.dialect.options.by_name[name].key, name, text)
        position = (directives or shebangs or [-1])[-1] + 1
        hard = [Item("hard", "-hard", "")] if self._are_wishes and item.key in ("l", "q") else []
        self._lines.insert(position, _Line("", [*hard, item], is_changed=True))

    def disable(self) -> list[str]:
        """Turn the directives into comments. Returns them as they were."""
        found = []
        for line in self._lines:
            if line.items is not None and not (line.is_changed and not line.items):
                found.append(text := self._written(line).strip())
                line.text, line.items = "#" + text.replace("\n", "\n#"), None
                line.is_changed = False
        return found

    def __str__(self) -> str:
        kept = (line for line in self._lines if line.items or line.comment or not line.is_changed)
        return "\n".join(map(self._written, kept))

    def _written(self, line: _Line) -> str:
        if not line.is_changed:
            return line.text
        if not line.items:  # The blank keeps a comment from becoming a directive.
            return f"# {line.comment[1:].strip()}"
        words = " ".join(map(self._option, line.items))
        return f"{self.dialect.header.prefix} {words}{'  ' * bool(line.comment)}{line.comment}"

    def _option(self, item: Item) -> str:
        table, text = self.dialect.options, script.plain(item.text)
        if not text.replace("\t", " ").isprintable():
            raise RequestError(
                ErrorCode.VALUE, "a directive cannot hold line breaks or control characters"
            )
        argument = table.by_name[item.name].argument
        if not argument or (argument[0] == "[" and not text):
            return item.name
        words = text.rsplit(" ", len(argument.split()) - 1)
        joint = "=" if item.name.startswith("--") and not table.whole_words else " "
        return item.name + joint + shlex.join(words)
