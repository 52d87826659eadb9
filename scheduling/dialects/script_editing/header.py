"""A script's directives as an editable list of options.

Only the lines whose options change are written anew, so the user's layout and comments survive.
"""

import dataclasses
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import script
from scheduling.dialects.base import Dialect
from scheduling.dialects.options import OptionTable

_SHEBANG = re.compile(r"^[^\S\n]*+#![^\n]*", re.M)


class HeaderOption(NamedTuple):
    """One option in a directive."""

    key: str  # The same for all spellings of the option.
    name: str  # As the script spells it.
    text: str  # Its value, which is empty for a flag.


@dataclass
class _Line:
    """A directive with the lines that continue it, or a run of other lines."""

    text: str
    items: list[HeaderOption] | None = None  # None if the line is not a directive.
    comment: str = ""
    is_changed: bool = False


@cache
def _lenient_options(dialect: Dialect) -> OptionTable:
    """Return the dialect's options, made to accept any value so that it can be replaced."""
    options = (dataclasses.replace(option, parse=str) for option in dialect.options.options)
    return OptionTable("", *options, whole_words=dialect.options.whole_words)


class Header:
    """A script whose directives can be changed. `str()` gives the script's new text."""

    def __init__(self, text: str, dialect: Dialect) -> None:
        self.dialect = dialect
        self._lines: list[_Line] = []
        rows = text.split("\n")
        start = 0  # The first of the rows that are in no `_Line` yet.
        for number, directive in dialect.header.directives(text, []):
            if start < number - 1:
                self._lines.append(_Line("\n".join(rows[start : number - 1])))
            start = number
            while dialect.header.may_continue and start < len(rows):
                if not rows[start - 1].rstrip().endswith("\\"):
                    break
                start += 1
            line = _Line(
                "\n".join(rows[number - 1 : start]), [], script.trailing_comment(directive)
            )
            self._lines.append(line)
            with suppress(RequestError):  # What cannot be read stays as it is.
                scanned = _lenient_options(dialect).scan(script.split_words(directive, number))
                if not scanned.operands:
                    line.items = [
                        HeaderOption(given.option.key, given.name, given.text)
                        for given in scanned.given
                    ]
        if start < len(rows):
            self._lines.append(_Line("\n".join(rows[start:])))
        # After Grid Engine's -soft, -l and -q are only preferences. They get another key, so
        # that no field edits them.
        self._is_soft = False
        for items in (line.items for line in self._lines if line.items):
            for position, item in enumerate(items):
                if item.key in ("soft", "hard"):
                    self._is_soft = item.key == "soft"
                elif self._is_soft and item.key in ("l", "q"):
                    items[position] = item._replace(key="soft request")

    def texts(self, *keys: str) -> list[str]:
        """Return the value of every option that has one of these keys."""
        return [item.text for line in self._lines for item in line.items or () if item.key in keys]

    def edit(
        self, keys: tuple[str, ...], change: Callable[[HeaderOption], HeaderOption | None]
    ) -> None:
        """Replace each option that has one of the keys with `change(option)`. None removes it."""
        for line in self._lines:
            new = [change(item) if item.key in keys else item for item in line.items or ()]
            if line.items and new != line.items:
                line.is_changed = True
                line.items = [item for item in new if item]

    def put(self, name: str, text: str | bool, *others: str) -> None:
        """Set an option where it first appears, and remove its repeats and the keys in `others`.

        True sets a flag. False or an empty text only removes.
        """
        key = self.dialect.options.by_name[name].key
        value = text if isinstance(text, str) else ""
        is_unwritten = bool(text)

        def change(item: HeaderOption) -> HeaderOption | None:
            nonlocal is_unwritten
            if not is_unwritten:
                return None
            is_unwritten = False
            return HeaderOption(key, item.name if item.key == key else name, value)

        self.edit((key, *others), change)
        if is_unwritten:
            self.add(name, value)

    def add(self, name: str, text: str) -> None:
        """Add a directive after the last one that precedes the commands, or else after `#!`."""
        item = HeaderOption(self.dialect.options.by_name[name].key, name, text)
        position = self._make_place_for_directive()
        hard = (
            [HeaderOption("hard", "-hard", "")] if self._is_soft and item.key in ("l", "q") else []
        )
        self._lines.insert(position, _Line("", [*hard, item], is_changed=True))

    def _make_place_for_directive(self) -> int:
        """Return where `add` inserts. To insert after `#!`, this splits the lines around it."""
        after_directive = 0
        shebang = None
        for position, line in enumerate(self._lines):
            if line.items is not None:
                after_directive = position + 1
                continue
            end = script.first_command_offset(line.text)
            if not shebang and (match := _SHEBANG.search(line.text, 0, end)):
                shebang = (position, match.end())
            if end < len(line.text):
                break
        if after_directive or not shebang:
            return after_directive
        position, end = shebang
        text = self._lines[position].text
        if end < len(text):
            self._lines[position : position + 1] = [_Line(text[:end]), _Line(text[end + 1 :])]
        return position + 1

    def disable(self) -> list[str]:
        """Turn the directives into comments, and return them as they were."""
        disabled = []
        for line in self._lines:
            if line.items is not None and not (line.is_changed and not line.items):
                text = self._format_line(line).strip()
                disabled.append(text)
                line.text = "#" + text.replace("\n", "\n#")
                line.items = None
                line.is_changed = False
        return disabled

    def __str__(self) -> str:
        kept = (line for line in self._lines if line.items or line.comment or not line.is_changed)
        return "\n".join(map(self._format_line, kept))

    def _format_line(self, line: _Line) -> str:
        if not line.is_changed:
            return line.text
        if not line.items:  # The blank keeps a comment from becoming a directive.
            return f"# {line.comment[1:].strip()}"
        words = " ".join(map(self._format_option, line.items))
        directive = f"{self.dialect.header.prefix} {words}"
        return f"{directive}  {line.comment}" if line.comment else directive

    def _format_option(self, item: HeaderOption) -> str:
        table = self.dialect.options
        text = script.plain_punctuation(item.text)
        if not text.replace("\t", " ").isprintable():
            raise RequestError(
                ErrorCode.VALUE, "a directive cannot hold line breaks or control characters"
            )
        argument = table.by_name[item.name].argument
        if not argument or (argument.startswith("[") and not text):
            return item.name
        words = text.rsplit(" ", len(argument.split()) - 1)
        separator = "=" if item.name.startswith("--") and not table.whole_words else " "
        return item.name + separator + shlex.join(words)
