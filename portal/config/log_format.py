"""The log: a JSON object or a line of text for each record, with no secret in either."""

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
# The one group of each is what is hidden. A route that holds a secret is beneath /login/.
_SHAPES = (
    _PASSWORD_IN_URL,
    r"/login/([\w-][^\s\"']*)",
    r"\bBearer +([\w.~+/=-]+)",
    r"(?:password|secret|token|[?&]code)=([^\s&\"']+)",
)
_SHORTEST_SECRET = 4  # Hiding a shorter one would take letters out of ordinary words.


@cache
def _secrets() -> re.Pattern[str]:
    known = {settings.SECRET_KEY}
    for name, value in os.environ.items():
        if name.startswith("FAIRWAY_"):
            known.update(re.findall(_PASSWORD_IN_URL, value))
            known.update([value] if name.endswith(("_PASSWORD", "_SECRET")) else [])
    known = {text for text in {*known, *map(unquote, known)} if len(text) >= _SHORTEST_SECRET}
    literal = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    return re.compile("|".join((*_SHAPES, f"({literal})")))


def without_secrets(text: str) -> str:
    def hide(found: re.Match[str]) -> str:
        start, end = found.span(found.lastindex or 0)
        return f"{text[found.start() : start]}[hidden]{text[end : found.end()]}"

    return _secrets().sub(hide, text)


class Text(Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def format(self, record: LogRecord) -> str:
        return without_secrets(super().format(record))


class Json(JsonFormatter):
    """Of what a record has in `extra`, only these are kept: libraries put whole requests there."""

    KEPT = ("time", "level", "logger", "process", "message", "node", "job", "user", "exception")

    def __init__(self) -> None:
        names = {"levelname": "level", "name": "logger", "exc_info": "exception"}
        super().__init__(
            ["levelname", "name", "process", "message"], rename_fields=names, timestamp="time"
        )

    def process_log_record(self, log_data: dict[str, Any]) -> dict[str, Any]:
        kept = {name: log_data[name] for name in self.KEPT if log_data.get(name) is not None}
        kept["time"] = kept["time"].isoformat(timespec="milliseconds")
        return {n: v if isinstance(v, int) else without_secrets(str(v)) for n, v in kept.items()}


def formatter(name: str) -> type[Formatter]:
    try:
        return {"": Json, "json": Json, "text": Text}[name.strip().lower()]
    except KeyError:
        raise ValueError(f"FAIRWAY_LOG_FORMAT is json or text, not {name!r}") from None


class LogFile(WatchedFileHandler):
    """A line that a full disk refuses goes to stderr, and never stops whoever logs it."""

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
