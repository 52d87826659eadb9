"""Values and tables as Slurm writes them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Generic, NamedTuple, TypeVar

from portal.commands.common.call import Call
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, printable, suggestion

Row = TypeVar("Row")


def duration(seconds: float | None, *, full: bool = False) -> str:
    """`9:00`, `1:03:00` or `1-00:00:00`; if `full`, always with two-digit hours."""
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(int(seconds), 86400)
    clock = units.clock(rest)
    if days or full:
        return f"{days}-{clock}" if days else clock
    return clock.removeprefix("00:").removeprefix("0")


def timestamp(call: Call, when: datetime | None, otherwise: str = "N/A") -> str:
    return f"{call.local_time(when):%FT%T}" if when else otherwise


def size(number: int) -> str:
    megabytes = -(-number // units.MB)
    return units.exact_size(megabytes * units.MB).removesuffix("B")


class Field(NamedTuple, Generic[Row]):
    letter: str  # For -o; may be empty.
    names: str  # For -O, separated by blanks.
    title: str
    value: Callable[[Row], object]
    overflows: bool = False  # A value is never cut to the column's width, though the title is.


class Column(NamedTuple, Generic[Row]):
    field: Field[Row] | None  # None is just the suffix.
    width: int = 0
    right: bool = False
    suffix: str = ""

    def title(self) -> str:
        return self._pattern(whole=False) % (self.field.title if self.field else "")

    def texts(self, rows: Iterable[Row]) -> list[str]:
        texts = [*map(str, map(self.field.value, rows))] if self.field else ["" for _ in rows]
        return texts if "".join(texts).isprintable() else [*map(printable, texts)]

    def pattern(self) -> str:
        """For the % operator."""
        return self._pattern(whole=bool(self.field and self.field.overflows))

    def _pattern(self, whole: bool) -> str:
        cut = f".{self.width}" if self.width and not whole else ""
        size = f"{'' if self.right else '-'}{self.width or ''}{cut}"
        return f"%{size}s{self.suffix.replace('%', '%%')}"


def columns_by_letter(text: str, fields: Sequence[Field[Row]]) -> list[Column[Row]]:
    """The columns of a format such as `%.18i %j`."""
    known = {field.letter: field for field in fields if field.letter}
    if text.lower() == "%all":
        text = "|".join(f"%{letter}" for letter in known)
    start, *parts = text.split("%")
    columns: list[Column[Row]] = [Column(None, suffix=start)]
    for part in parts:
        match = re.fullmatch(r"(?:([.#-]*)(\d{0,4})([A-Za-z]))?(.*)", part, re.S | re.A)
        if not match or not match[3]:
            columns.append(Column(None, suffix=part or "%"))
        elif match[3] not in known:
            raise RequestError(ErrorCode.VALUE, f"Invalid format specification: {match[3]}")
        else:
            columns.append(Column(known[match[3]], int(match[2] or 0), "." in match[1], match[4]))
    return columns


def columns_by_name(text: str, fields: Sequence[Field[Row]]) -> list[Column[Row]]:
    """The columns of a format such as `jobid:.10,state:|`."""
    known: Mapping[str, Field[Row]] = {n: field for field in fields for n in field.names.split()}
    columns = []
    for item in filter(None, text.split(",")):
        name, colon, rest = item.partition(":")
        if name.lower() not in known:
            raise RequestError(
                ErrorCode.VALUE, f"Invalid format specification: {name}{suggestion(name, known)}"
            )
        dot, width, suffix = re.findall(r"(\.?)(\d{0,4})(.*)", rest, re.S | re.A)[0]
        columns.append(
            Column(known[name.lower()], int(width or 0) if colon else 20, bool(dot), suffix)
        )
    return columns


def lines(columns: Sequence[Column[Row]], rows: Sequence[Row], *, heading: bool) -> list[str]:
    titles = "".join(column.title() for column in columns)
    pattern = "".join(column.pattern() for column in columns)
    cells = zip(*(c.texts(rows) for c in columns), strict=True) if columns else [()] * len(rows)
    return [titles] * heading + [pattern % line for line in cells]


def sort(rows: list[Row], order: str, fields: Sequence[Field[Row]]) -> None:
    """By a list of letters such as `P,-t`. Numbers within a value compare as numbers."""
    known = {field.letter: field for field in fields}
    for item in reversed([item for item in order.split(",") if item]):
        if not (field := known.get(item.lstrip("+-#") or "?")):
            raise RequestError(ErrorCode.VALUE, f"Invalid sort specification: {item}")

        def key(row: Row, field: Field[Row] = field) -> tuple[object, ...]:
            text = str(field.value(row))
            parts = re.split(r"([0-9]{1,30})", text)
            length = len(parts) if field.title.startswith("TIME") else 0  # 59:00 before 1:00:00.
            return length, [int(part) if i % 2 else part for i, part in enumerate(parts)]

        rows.sort(key=key, reverse=item.startswith("-"))
