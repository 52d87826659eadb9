"""Reading CSV as spreadsheets save it, and parsing its cells. Nothing ambiguous is guessed."""

import csv
import re
from collections.abc import Iterator, Mapping
from datetime import date

from scheduling.core import units
from scheduling.core.errors import did_you_mean, excerpt
from scheduling.importing.report import Report
from scheduling.importing.sources import FileError, Source

MAX_CHARACTERS = 16 * units.MB
_MAX_TITLE_LINES = 20
_YES, _NO = ("yes", "y", "true", "1", "x"), ("no", "n", "false", "0")
_PLACEHOLDERS = ("na", "n/a", "#n/a", "nan", "null", "none", "-", "--", "?")


def _normalise_heading(heading: str) -> str:
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def read_rows(
    source: Source, columns: Mapping[str, str], report: Report
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number, and its non-empty cells by key.

    `columns` maps headings to keys. Malformed rows go into the report.
    """
    lines = list(source._replace(max_characters=MAX_CHARACTERS).lines())
    skipped, delimiter = _find_headings(lines, columns)
    if any(line.strip(',;\t\n "') and not line.startswith("sep=") for line in lines[:skipped]):
        report.add(
            "Passed over", f"{source.name}: what is above the headings, in line {skipped + 1}"
        )
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        headings = [cell.strip() for cell in next(reader)]
        keys = _column_keys(headings, columns, line)
        for heading in (h for h, key in zip(headings, keys, strict=True) if h and not key):
            report.add("Passed over", f"{source.name}: the column {excerpt(heading)}")
        line = skipped + reader.line_num + 1
        for row in reader:
            cells = [" ".join(cell.split()) for cell in row]
            if (
                not any(cells)
                or [columns.get(_normalise_heading(cell), "") for cell in cells] == keys
            ):
                pass  # An empty row, or the headings again.
            elif any(cells[len(keys) :]) or any(headings[len(cells) :]):
                problem = f"it has {len(cells)} cells, and the headings have {len(keys)}"
                report.add_bad_line(
                    source.name, line, f"{problem}; put a cell that has {delimiter!r} in quotes"
                )
            elif stray := [c for h, c in zip(headings, cells, strict=False) if c and not h]:
                report.add_bad_line(source.name, line, f"{excerpt(stray[0])} is under no heading")
            else:
                pairs = zip(keys, row, strict=False)
                yield line, {key: cell.strip() for key, cell in pairs if key and cell.strip()}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise FileError(f"its quotes do not pair up, or a cell is huge: {error}", line) from None


def _find_headings(lines: list[str], columns: Mapping[str, str]) -> tuple[int, str]:
    """Return the index of the line with the most known headings, and its delimiter."""
    candidates = []
    for position, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in ",;\t|":
            keys = {columns.get(_normalise_heading(cell), "") for cell in line.split(delimiter)}
            if "name" in keys:
                # Ties go to the earlier line, then the commoner delimiter, then the comma.
                rank = (-len(keys - {""}), position, -line.count(delimiter), delimiter != ",")
                candidates.append((rank, position, delimiter))
    if not candidates:
        names = " or ".join(heading for heading, key in columns.items() if key == "name")
        raise FileError(f"it has no line of headings with a column called {names}")
    _, position, delimiter = min(candidates)
    return position, delimiter


def _column_keys(headings: list[str], columns: Mapping[str, str], line: int) -> list[str]:
    """Return each column's key, or "" if unknown. Refuse duplicates and likely misspellings."""
    keys = [columns.get(_normalise_heading(heading), "") for heading in headings]
    for heading, key in zip(headings, keys, strict=True):
        if key and keys.count(key) > 1:
            both = " and ".join(h for h, k in zip(headings, keys, strict=True) if k == key)
            raise FileError(f"the columns {both} mean the same; remove or rename one", line)
        absent = [word for word in columns if columns[word] not in keys]
        if not key and (hint := did_you_mean(_normalise_heading(heading), absent)):
            raise FileError(f"the column {excerpt(heading)} is not known{hint}", line)
    return keys


def parse_word(text: str) -> str:
    """Return a cell's text, unless it is a placeholder or a spreadsheet has mangled it."""
    if text.lower() in _PLACEHOLDERS:
        raise ValueError("it looks like a mark for no value; leave the cell empty")
    if re.fullmatch(r"\d[.,]\d+E\+\d+", text, re.I):
        raise ValueError("a spreadsheet has made a number of it; format the column as text")
    return text


def parse_words(text: str) -> list[str]:
    """Split a cell at blanks, commas, semicolons and bars."""
    parts = re.split(r"[\s,;|]+", re.sub(r"\s*([=:])\s*", r"\1", text))
    return [parse_word(part) for part in parts if part]


def parse_flag(text: str) -> bool:
    if text.lower() not in (*_YES, *_NO):
        raise ValueError("write yes or no")
    return text.lower() in _YES


def parse_count(text: str) -> int:
    """Parse a whole number. Thousands separators are accepted if they cannot be a decimal mark."""
    if re.fullmatch(r"\d{1,3}[.,]\d{3}", text, re.A):
        raise ValueError("its mark could be for thousands or for decimals; write digits only")
    grouped = r"[1-9]\d{0,2}(?P<mark>[,.'\u2019\s\xa0\u202f])\d{3}(?:(?P=mark)\d{3})*"
    match = re.fullmatch(rf"(\d+|{grouped})(?:(?!(?P=mark))[.,]0+)?", text, re.A)
    if not match or len(digits := re.sub(r"\D", "", match[1])) > 12:
        raise ValueError("write a whole number of up to 12 digits")
    return int(digits)


def parse_date(text: str) -> date:
    """Parse a date whose year comes first."""
    if match := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[ T]0?0:00(?::00)?)?", text, re.A):
        return date(*map(int, match.groups()))
    if re.match(r"\d\d?[-/.] ?\d\d?[-/.]", text):
        raise ValueError("its day and month could be in either order; write dates as YYYY-MM-DD")
    raise ValueError("write dates as YYYY-MM-DD")
