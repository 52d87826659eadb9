"""Lays out the tables of sacct, sacctmgr and sshare, whose format is `Name%width,...`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from portal.commands.common.call import Call
from portal.commands.slurm.formatting import check_column_count
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean, printable
from scheduling.dialects.options import Option, ParsedOptions

OPTIONS = (
    Option("-n --noheader", help="No heading."),
    Option("-p --parsable", help="End each field with a |."),
    Option("-P --parsable2", help="Put a | between fields."),
)


class Column(NamedTuple):
    """A field's name and its width, which is negative to align the values to the left."""

    name: str
    width: int

    def fit(self, text: str) -> str:
        """Pad the text to the width, or cut it and mark the cut with `+`."""
        width = abs(self.width)
        if len(text) > width:
            return text[: width - 1] + "+"
        return text.rjust(width) if self.width > 0 else text.ljust(width)


def parse_columns(words: Sequence[str], widths: Mapping[str, int]) -> list[Column]:
    """Parse each `Name%width`. `widths` has the known fields, whose names may be abbreviated."""
    columns: list[Column] = []
    for word in " ".join(words).split():
        check_column_count(len(columns) + 1)
        match = re.fullmatch(r"([A-Za-z]+)(?:%(-?\d{1,4}))?", word, re.A)
        prefix = match[1].lower() if match else "?"
        if prefix == "all":
            columns += [Column(name, width) for name, width in widths.items()]
            continue
        names = [name for name in widths if name.lower().startswith(prefix)]
        if not match or not names:
            raise RequestError(
                ErrorCode.VALUE, f'Invalid field requested: "{word}"{did_you_mean(word, widths)}'
            )
        name = next((name for name in names if name.lower() == prefix), names[0])
        columns.append(Column(name, int(match[2] or 0) or widths[name]))
    return columns


def print_table(
    call: Call,
    options: ParsedOptions,
    columns: Sequence[Column],
    rows: Iterable[Mapping[str, object]],
) -> None:
    """Print the rows, each of which has its values by field name. A missing value is blank."""
    parsable = options.has_any("parsable", "parsable2")
    delimiter: str = options.get("delimiter", "|")
    end = "" if "parsable2" in options else delimiter

    def line(texts: list[str]) -> str:
        if parsable:
            return delimiter.join(texts) + end
        return " ".join(column.fit(text) for column, text in zip(columns, texts, strict=True)) + " "

    if "noheader" not in options:
        call.print(line([column.name for column in columns]))
        if not parsable:
            call.print(line(["-" * abs(column.width) for column in columns]))
    table = ([printable(str(row.get(column.name, ""))) for column in columns] for row in rows)
    call.print_each(map(line, table))
