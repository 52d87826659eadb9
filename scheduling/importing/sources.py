"""Reading the lines of a file to be imported, plain or gzipped, in constant memory."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from scheduling.core import units

MAX_LINE = 4 * units.MB  # A PBS record names every core of its job.


class FileError(Exception):
    """The rest of the file cannot be read."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


class Source(NamedTuple):
    """A file to be imported, with optional limits on its size."""

    path: Path
    name: str  # The name that the user knows it by, which differs from `path` for an upload.
    max_lines: int | None = None
    max_characters: int | None = None

    def lines(self, errors: str = "strict") -> Iterator[str]:
        """Yield the lines. A file that is unreadable or too large raises `FileError`."""
        opener = gzip.open if self.name.lower().endswith(".gz") else open
        number = size = 0
        try:
            with opener(self.path, "rt", encoding="utf-8-sig", errors=errors) as file:
                while line := file.readline(MAX_LINE):
                    number += 1
                    size += len(line)
                    if number == 1 and ("\0" in line or line.startswith("\x1f")):
                        raise UnicodeError  # It is UTF-16, or gzipped under another name.
                    self._check_limits(number, size, line)
                    yield line
        except UnicodeError:
            advice = (
                "its encoding is not UTF-8; save it as UTF-8 text (in a spreadsheet, CSV UTF-8)"
            )
            raise FileError(f"{advice} or, if it is gzipped, end its name in .gz") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FileError(f"it is not a whole gzip file: {error}", number or None) from None
        except OSError as error:
            raise FileError(error.strerror or str(error)) from None

    def _check_limits(self, number: int, size: int, line: str) -> None:
        if len(line) == MAX_LINE:
            raise FileError(f"it is longer than {units.format_size(MAX_LINE)}", number)
        if self.max_lines and number > self.max_lines:
            raise FileError(f"the limit here is {self.max_lines:,} lines", number)
        if self.max_characters and size > self.max_characters:
            raise FileError(f"the limit here is {units.format_size(self.max_characters)}", number)
