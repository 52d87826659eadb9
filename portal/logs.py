import sys
from contextlib import suppress
from logging import LogRecord
from logging.handlers import WatchedFileHandler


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
