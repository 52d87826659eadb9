"""The file: lines of JSON, compressed with gzip, whose checksum shows any damage.

A header comes first. Then each table has a line that names it, and lines that are lists of its
rows. The last line counts the rows.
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
_OPENING = b'{"fairway_backup":'
_DAMAGE = (gzip.BadGzipFile, zlib.error, EOFError)
Rows = Sequence[Sequence[Any]]


class Header(BaseModel):
    fairway_backup: int = FORMAT
    release: str = VERSION
    made_at: AwareDatetime
    home: str
    time_zone: str
    migrations: list[tuple[str, str]]
    secret: str
    ssh_key: str  # Empty if the site has never needed one.


class Table(BaseModel):
    table: str
    columns: list[str]
    last_id: int  # The highest that was ever given, or 0.


class _End(BaseModel):
    rows: int


Line = TypeVar("Line", bound=BaseModel)


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


_encode = json.JSONEncoder(default=_as_text, separators=(",", ":")).encode


def write(to: IO[bytes], header: Header, tables: Iterator[tuple[Table, Iterator[Rows]]]) -> None:
    count = 0
    with gzip.GzipFile("", "wb", 3, to) as lines:

        def put(line: object) -> None:
            lines.write(_encode(line).encode() + b"\n")

        put(header.model_dump() | {"made_at": datetime.isoformat(header.made_at)})
        for table, batches in tables:
            put(table.model_dump())
            for rows in batches:
                put(rows)
                count += len(rows)
        put(_End(rows=count).model_dump())


def _begins_well(lines: gzip.GzipFile) -> bool:
    try:
        return lines.read(len(_OPENING)) == _OPENING
    except gzip.BadGzipFile:
        return False


def is_backup(source: IO[bytes]) -> bool:
    """By its first bytes alone."""
    try:
        return _begins_well(gzip.GzipFile("", "rb", fileobj=source))
    except _DAMAGE:
        return False


class Reader:
    def __init__(self, lines: gzip.GzipFile) -> None:
        self._lines, self._count = lines, 0
        self._ahead = self._parse(_OPENING + lines.readline())
        if (found := self._ahead["fairway_backup"]) != FORMAT:
            raise BackupError(
                f"it has the format {found}, and this release, {VERSION}, reads only {FORMAT}: "
                f"install {self._ahead.get('release', 'a newer release')} or a later one"
            )
        self.header = self._take(Header)

    def _parse(self, line: bytes) -> Any:
        try:
            return json.loads(line) if line else None
        except (ValueError, RecursionError):
            raise BackupError("it is damaged: a line is not JSON") from None

    def _advance(self) -> Any:
        taken, self._ahead = self._ahead, self._parse(self._lines.readline())
        return taken

    def _take(self, kind: type[Line]) -> Line:
        if self._ahead is None:
            raise EOFError
        try:
            return kind.model_validate(self._advance())
        except ValidationError:
            raise BackupError("it is damaged: a line is out of place") from None

    def _batches(self) -> Iterator[list[list[Any]]]:
        while isinstance(self._ahead, list):
            self._count += len(self._ahead)
            yield self._advance()

    def tables(self) -> Iterator[tuple[Table, Iterator[list[list[Any]]]]]:
        """Each one's rows must be read before the next. Only at the end is the file known whole."""
        while isinstance(self._ahead, dict) and "table" in self._ahead:
            yield self._take(Table), self._batches()
        if self._take(_End).rows != self._count or self._ahead is not None:
            raise BackupError("it is damaged: it has other rows than were saved")


@contextmanager
def reading(source: IO[bytes]) -> Iterator[Reader]:
    lines = gzip.GzipFile("", "rb", fileobj=source)
    try:
        if not _begins_well(lines):
            raise BackupError("it is not a file that `fairway backup` wrote")
        try:
            yield Reader(lines)
        except _DAMAGE:
            raise
        except Exception:  # Damage may look like any other fault, until the checksum is reached.
            while lines.read(1 << 20):
                pass
            raise
    except EOFError:
        raise BackupError("it is cut short") from None
    except _DAMAGE as error:
        raise BackupError(f"it is damaged: {error}") from None
