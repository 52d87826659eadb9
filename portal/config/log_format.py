"""The log's two formats, JSON and plain text, and its file. Both formats hide secrets."""

import os
import re
import sys
from contextlib import suppress
from functools import cache
from logging import Formatter, LogRecord
from logging.handlers import WatchedFileHandler
from typing import Any
from urllib.parse import unquote

from django.conf import settings
from pythonjsonlogger.json import JsonFormatter

_PASSWORD_IN_URL = r"://[^\s/:@]*:([^\s/]+)@"
# In each pattern, the one group is the part to hide. Every route that holds a secret is beneath
# /login/.
_SECRET_PATTERNS = (
    _PASSWORD_IN_URL,
    r"/login/([\w-][^\s\"']*)",
    r"\bBearer +([\w.~+/=-]+)",
    r"(?:password|secret|token|[?&]code)=([^\s&\"']+)",
)
_MIN_SECRET_LENGTH = 4  # Hiding a shorter one would take letters out of ordinary words.


@cache
def _secrets() -> re.Pattern[str]:
    """Return a pattern for the usual forms of secrets, and for this site's own secrets."""
    known = {settings.SECRET_KEY}
    for name, value in os.environ.items():
        if name.startswith("FAIRWAY_"):
            known.update(re.findall(_PASSWORD_IN_URL, value))
            if name.endswith(("_PASSWORD", "_SECRET")):
                known.add(value)
    known = {text for text in {*known, *map(unquote, known)} if len(text) >= _MIN_SECRET_LENGTH}
    literal = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    return re.compile("|".join((*_SECRET_PATTERNS, f"({literal})")))


def without_secrets(text: str) -> str:
    """Return the text with each secret replaced by "[hidden]"."""

    def hide(match: re.Match[str]) -> str:
        start, end = match.span(match.lastindex or 0)
        return f"{text[match.start() : start]}[hidden]{text[end : match.end()]}"

    return _secrets().sub(hide, text)


class Text(Formatter):
    """The formatter that writes a line of text for each record."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def format(self, record: LogRecord) -> str:
        return without_secrets(super().format(record))


class Json(JsonFormatter):
    """The formatter that writes a JSON object for each record.

    Only the fields in `KEPT` are written, since libraries put whole requests into `extra`.
    """

    KEPT = ("time", "level", "logger", "process", "message", "node", "job", "user", "exception")

    def __init__(self) -> None:
        names = {"levelname": "level", "name": "logger", "exc_info": "exception"}
        super().__init__(
            ["levelname", "name", "process", "message"], rename_fields=names, timestamp="time"
        )

    def process_log_record(self, log_data: dict[str, Any]) -> dict[str, Any]:
        kept = {name: log_data[name] for name in self.KEPT if log_data.get(name) is not None}
        kept["time"] = kept["time"].isoformat(timespec="milliseconds")
        return {
            name: value if isinstance(value, int) else without_secrets(str(value))
            for name, value in kept.items()
        }


def formatter(name: str) -> type[Formatter]:
    """Return the formatter that a value of FAIRWAY_LOG_FORMAT names. Raises ValueError."""
    try:
        return {"": Json, "json": Json, "text": Text}[name.strip().lower()]
    except KeyError:
        raise ValueError(f"FAIRWAY_LOG_FORMAT is json or text, not {name!r}") from None


class LogFile(WatchedFileHandler):
    """A log file that never raises an I/O error. If the disk is full, lines go to stderr."""

    def emit(self, record: LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # The library guards the writing, but not the opening.
            self.handleError(record)

    def handleError(self, record: LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            return super().handleError(record)
        with suppress(OSError):
            print(self.format(record), file=sys.stderr, flush=True)
        return None
