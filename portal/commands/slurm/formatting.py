"""Formats values as Slurm does, and lays out the tables of squeue, sinfo and sprio."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, NamedTuple, TypeVar

from portal.commands.common import chunks
from portal.commands.common.call import Call
from portal.commands.common.sorted_lines import SortedLines
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean, printable

Row = TypeVar("Row")
MAX_COLUMNS = 500
_CHUNK_CHARACTERS = 1_000_000
_NUMBER = re.compile(r"[0-9]{1,30}")
_INVERTED_BYTES = bytes(reversed(range(256)))


def duration(seconds: float | None, *, full: bool = False) -> str:
    """Write `9:00`, `1:03:00` or `1-00:00:00`. With `full`, the hours always have two digits."""
    if seconds is None:
        return "UNLIMITED"
    days, rest = divmod(int(seconds), 86400)
    clock = units.format_duration(rest)
    if days:
        return f"{days}-{clock}"
    return clock if full else clock.removeprefix("00:").removeprefix("0")


def timestamp(call: Call, when: datetime | None, otherwise: str = "N/A") -> str:
    return f"{call.local_time(when):%FT%T}" if when else otherwise


def gpu_tres(total: int, by_type: dict[str, int]) -> str:
    """Return the end of a list of TRES: `,gres/gpu=2,gres/gpu:a100=2`."""
    counts = {"": total, **{f":{name}": count for name, count in by_type.items()}}
    return "".join(f",gres/gpu{name}={count}" for name, count in counts.items() if count)


def size(number: int) -> str:
    """Write a number of bytes as `500M` or `4G`, rounded up to whole megabytes."""
    megabytes = -(-number // units.MB)
    return units.format_exact_size(megabytes * units.MB).removesuffix("B")


@dataclass(frozen=True)
class Field(Generic[Row]):
    """Something that a command can show of each row."""

    letter: str  # For -o; may be empty.
    names: str  # For -O, separated by blanks.
    title: str
    value: Callable[[Row], object]
    overflows: bool = False  # If set, a value is never cut to the column's width. The title is.


class Column(NamedTuple, Generic[Row]):
    """A field with the width and alignment that the user's format gives it."""

    field: Field[Row] | None  # None for a column that is only its suffix.
    width: int = 0
    right: bool = False
    suffix: str = ""

    def title(self) -> str:
        return self._pattern(overflows=False) % (self.field.title if self.field else "")

    def texts(self, rows: Iterable[Row]) -> list[str]:
        """Return the value for each row, made printable but not yet padded."""
        texts = [*map(str, map(self.field.value, rows))] if self.field else ["" for _ in rows]
        # One test of all the values is much faster than a test of each.
        return texts if "".join(texts).isprintable() else [*map(printable, texts)]

    def pattern(self) -> str:
        """Return the pattern that pads and cuts a value with the % operator, which is fastest."""
        return self._pattern(overflows=bool(self.field and self.field.overflows))

    def _pattern(self, overflows: bool) -> str:
        cut = f".{self.width}" if self.width and not overflows else ""
        size = f"{'' if self.right else '-'}{self.width or ''}{cut}"
        return f"%{size}s{self.suffix.replace('%', '%%')}"


def check_column_count(count: int) -> None:
    if count > MAX_COLUMNS:
        raise RequestError(ErrorCode.VALUE, f"a format may have {MAX_COLUMNS} columns at most")


def columns_by_letter(text: str, fields: Sequence[Field[Row]]) -> list[Column[Row]]:
    """Parse a format of -o, such as `%.18i %j`."""
    known = {field.letter: field for field in fields if field.letter}
    if text.lower() == "%all":
        text = "|".join(f"%{letter}" for letter in known)
    check_column_count(text.count("%"))
    start, *parts = text.split("%")
    columns: list[Column[Row]] = [Column(None, suffix=start)]
    for part in parts:
        match = re.fullmatch(r"(?:([.#-]*)(\d{0,4})([A-Za-z]))?(.*)", part, re.S | re.A)
        if not match or not match[3]:
            columns.append(Column(None, suffix=part or "%"))
            continue
        flags, width, letter, suffix = match.groups()
        if letter not in known:
            raise RequestError(ErrorCode.VALUE, f"Invalid format specification: {letter}")
        columns.append(Column(known[letter], int(width or 0), "." in flags, suffix))
    return columns


def columns_by_name(text: str, fields: Sequence[Field[Row]]) -> list[Column[Row]]:
    """Parse a format of -O, such as `jobid:.10,state:|`."""
    known: Mapping[str, Field[Row]] = {n: field for field in fields for n in field.names.split()}
    check_column_count(text.count(",") + 1)
    columns = []
    for item in filter(None, text.split(",")):
        name, colon, rest = item.partition(":")
        if name.lower() not in known:
            raise RequestError(
                ErrorCode.VALUE, f"Invalid format specification: {name}{did_you_mean(name, known)}"
            )
        dot, width, suffix = re.findall(r"(\.?)(\d{0,4})(.*)", rest, re.S | re.A)[0]
        columns.append(
            Column(known[name.lower()], int(width or 0) if colon else 20, bool(dot), suffix)
        )
    return columns


def lines(columns: Sequence[Column[Row]], rows: Sequence[Row], *, heading: bool) -> list[str]:
    """Return a line for each row, after a line of titles if `heading`."""
    titles = ["".join(column.title() for column in columns)] if heading else []
    if not columns:
        return titles + [""] * len(rows)
    pattern = "".join(column.pattern() for column in columns)
    cells = zip(*(column.texts(rows) for column in columns), strict=True)
    return titles + [pattern % line for line in cells]


def rows_per_chunk(columns: Sequence[Column[Row]], at_most: int = 0) -> int:
    """Return how many rows to format at once, which is fewer if the lines are very wide."""
    width = sum(max(column.width, 20) + len(column.suffix) for column in columns)
    return max(min(_CHUNK_CHARACTERS // (width or 1), at_most or chunks.ROWS), 1)


def sort_key(order: str, fields: Sequence[Field[Row]]) -> Callable[[Row], bytes]:
    """Return the key for a list of letters such as `P,-t`. Digits in a value compare as numbers."""
    known = {field.letter: field for field in fields}
    is_descending: dict[str, bool] = {}  # By letter. Only a letter's first use counts.
    for item in filter(None, order.split(",")):
        if item.lstrip("+-#") not in known.keys() - {""}:
            raise RequestError(ErrorCode.VALUE, f"Invalid sort specification: {item}")
        is_descending.setdefault(item.lstrip("+-#"), item.startswith("-"))

    def key(row: Row) -> bytes:
        return b"".join(
            _sortable(known[letter], row, down) for letter, down in is_descending.items()
        )

    return key


def _sortable(field: Field[Row], row: Row, is_descending: bool) -> bytes:
    """Write a value as bytes that sort as it should, whatever follows them."""
    text, count = _NUMBER.subn(lambda number: f"\0\1{number[0]:0>30}", str(field.value(row)))
    length = chr(count) if field.title.startswith("TIME") else ""  # 59:00 before 1:00:00.
    data = f"{length}{text}\0\0".encode("utf-8", "surrogatepass")
    return data.translate(_INVERTED_BYTES) if is_descending else data


def print_rows(
    call: Call,
    columns: Sequence[Column[Row]],
    rows: Iterable[Row],
    key: Callable[[Row], object] | None,
) -> None:
    """Print a line for each of any number of rows, in order of `key` if there is one."""
    with SortedLines() as ordered:
        for chunk in chunks.split(rows, rows_per_chunk(columns)):
            texts = lines(columns, chunk, heading=False)
            if key:
                ordered.add(map(key, chunk), texts)
            else:
                call.print_each(texts)
        call.print_each(ordered)
