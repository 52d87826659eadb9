"""The error for a refused request, and helpers for wording its message.

Each command turns the error's code into the wording and exit status of the system that it imitates.
"""

import difflib
import enum
from collections.abc import Iterable


class ErrorCode(enum.Enum):
    """The reason for which a request was refused."""

    OPTION = enum.auto()
    VALUE = enum.auto()
    DIRECTIVE = enum.auto()
    SCRIPT = enum.auto()
    UNREADABLE = enum.auto()
    TOO_BIG = enum.auto()
    UNSUPPORTED = enum.auto()
    RESOURCE = enum.auto()
    RESOURCE_VALUE = enum.auto()
    SELECT_WITH_RESOURCE = enum.auto()
    SELECT_WITH_NODES = enum.auto()
    CONFLICT = enum.auto()
    QUEUE = enum.auto()
    QUEUE_CLOSED = enum.auto()
    PROJECT = enum.auto()
    QOS = enum.auto()
    PARALLEL_ENVIRONMENT = enum.auto()
    HOST = enum.auto()
    FEATURE = enum.auto()
    GPUS = enum.auto()
    WALLTIME = enum.auto()
    LIMIT = enum.auto()
    FILTER = enum.auto()
    RESERVATION = enum.auto()
    TIME = enum.auto()
    NEVER_FITS = enum.auto()
    ARRAY = enum.auto()
    ARRAY_SIZE = enum.auto()
    DEPENDENCY = enum.auto()
    BAD_ID = enum.auto()
    UNKNOWN_JOB = enum.auto()
    FINISHED = enum.auto()
    STATE = enum.auto()
    PERMISSION = enum.auto()
    NO_FILE = enum.auto()
    EXISTS = enum.auto()
    NO_ROOM = enum.auto()


class RequestError(Exception):
    """A request that Fairway refuses, with a message for the user.

    `subject` is the option, name or id at fault, and `line` is its line number in the job script.
    """

    def __init__(
        self, error_code: ErrorCode, message: str, subject: str = "", line: int | None = None
    ) -> None:
        super().__init__(message)
        self.error_code = error_code
        self.message = message
        self.subject = subject
        self.line = line

    def __str__(self) -> str:
        return printable(f"line {self.line}: {self.message}" if self.line else self.message)


def printable(text: str) -> str:
    """Return the text as one line that is safe in a database, a terminal and a mail header."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def excerpt(text: str) -> str:
    """Shorten a text to 80 characters, for quoting it in a message."""
    return text if len(text) <= 80 else text[:77] + "..."


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return the words that suggest the closest known word, or nothing if none is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:80], by_lower_case, n=1, cutoff=0.7)
    return f"; did you mean {by_lower_case[close[0]]}?" if close else ""
