"""The backup file: lines of JSON, compressed with gzip, whose checksum reveals any damage.

A header comes first. Then each table has a line that names it, followed by lines that are lists of
its rows. The last line counts the rows.
"""

import base64
import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import IO, Any, TypeVar

from pydantic import AwareDatetime, BaseModel, ValidationError

from portal import VERSION
from portal.backup import BackupError

FORMAT = 1
_MAGIC = b'{"fairway_backup":'
_DAMAGE_ERRORS = (gzip.BadGzipFile, zlib.error, EOFError)
Rows = Sequence[Sequence[Any]]


class Header(BaseModel):
    """The first line of a backup: where and when it was made, its schema, and the secrets."""

    fairway_backup: int = FORMAT
    release: str = VERSION
    made_at: AwareDatetime
    home: str
    time_zone: str
    migrations: list[tuple[str, str]]
    secret: str
    ssh_key: str  # Empty if the site has never needed one.


class Table(BaseModel):
    """The line that starts a table."""

    table: str
    columns: list[str]
    last_id: int  # The highest that was ever given, or 0.


class _End(BaseModel):
    """The last line, which counts the rows of all tables."""

    rows: int


Line = TypeVar("Line", bound=BaseModel)


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


_encode = json.JSONEncoder(default=_to_base64, separators=(",", ":")).encode


def write(out: IO[bytes], header: Header, tables: Iterator[tuple[Table, Iterator[Rows]]]) -> None:
    """Write a backup, given each table with its batches of rows."""
    count = 0
    with gzip.GzipFile("", "wb", 3, out) as lines:

        def write_line(line: object) -> None:
            lines.write(_encode(line).encode() + b"\n")

        write_line(header.model_dump() | {"made_at": datetime.isoformat(header.made_at)})
        for table, batches in tables:
            write_line(table.model_dump())
            for rows in batches:
                write_line(rows)
                count += len(rows)
        write_line(_End(rows=count).model_dump())


def _read_magic(lines: gzip.GzipFile) -> bool:
    """Read the first bytes, and return whether they are those of a backup."""
    try:
        return lines.read(len(_MAGIC)) == _MAGIC
    except gzip.BadGzipFile:
        return False


def is_backup(source: IO[bytes]) -> bool:
    """Return whether a file is a backup, judging by its first bytes alone."""
    try:
        return _read_magic(gzip.GzipFile("", "rb", fileobj=source))
    except _DAMAGE_ERRORS:
        return False


class Reader:
    """Reads a backup line by line, with one line of look-ahead. Get one from `open_reader`."""

    def __init__(self, lines: gzip.GzipFile) -> None:
        self._lines = lines
        self._count = 0
        self._next_line = self._parse(_MAGIC + lines.readline())
        version = self._next_line["fairway_backup"]
        if version != FORMAT:
            raise BackupError(
                f"it has the format {version}, and this release, {VERSION}, reads only {FORMAT}: "
                f"install {self._next_line.get('release', 'a newer release')} or a later one"
            )
        self.header = self._take(Header)

    def _parse(self, line: bytes) -> Any:
        try:
            return json.loads(line) if line else None
        except (ValueError, RecursionError):
            raise BackupError("it is damaged: a line is not JSON") from None

    def _advance(self) -> Any:
        taken = self._next_line
        self._next_line = self._parse(self._lines.readline())
        return taken

    def _take(self, line_type: type[Line]) -> Line:
        if self._next_line is None:
            raise EOFError
        try:
            return line_type.model_validate(self._advance())
        except ValidationError:
            raise BackupError("it is damaged: a line is out of place") from None

    def _batches(self) -> Iterator[list[list[Any]]]:
        while isinstance(self._next_line, list):
            self._count += len(self._next_line)
            yield self._advance()

    def tables(self) -> Iterator[tuple[Table, Iterator[list[list[Any]]]]]:
        """Yield each table with its batches of rows, which must be read before the next table.

        Only when the iteration ends is the file known to be whole.
        """
        while isinstance(self._next_line, dict) and "table" in self._next_line:
            yield self._take(Table), self._batches()
        if self._take(_End).rows != self._count or self._next_line is not None:
            raise BackupError("it is damaged: it has other rows than were saved")


@contextmanager
def open_reader(source: IO[bytes]) -> Iterator[Reader]:
    """Yield a reader for a backup, and turn any sign of damage into a BackupError."""
    lines = gzip.GzipFile("", "rb", fileobj=source)
    try:
        if not _read_magic(lines):
            raise BackupError("it is not a file that `fairway backup` wrote")
        try:
            yield Reader(lines)
        except _DAMAGE_ERRORS:
            raise
        # Damage can cause any other error, so read on to the checksum before blaming something
        # else.
        except Exception:
            while lines.read(1 << 20):
                pass
            raise
    except EOFError:
        raise BackupError("it is cut short") from None
    except _DAMAGE_ERRORS as error:
        raise BackupError(f"it is damaged: {error}") from None
