"""Finding services that were stopped by a signal, and so cannot notice that they hang."""

import logging
import os
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)
POLL_SECONDS = 2
# Looks are counted, not seconds: if the whole site was stopped, so was the one who looks.
MAX_LOOKS = 4


def _stopped_below(pid: int) -> Iterator[int]:
    """A process that a debugger holds has another state, and is left alone."""
    with suppress(OSError):
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            with suppress(OSError):
                if Path(f"/proc/{child}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T":
                    yield child
            yield from _stopped_below(child)


class Watchdog:
    def __init__(self) -> None:
        self._looks, self._looked_at = Counter[int](), 0.0

    def look(self) -> None:
        """Kill what stays stopped below this process. Its parent then replaces it."""
        if time.monotonic() < self._looked_at + 0.9 * POLL_SECONDS:
            return  # A child's end woke the caller.
        self._looked_at = time.monotonic()
        self._looks = Counter({pid: self._looks[pid] + 1 for pid in _stopped_below(os.getpid())})
        for pid, looks in self._looks.items():
            if looks >= MAX_LOOKS:
                log.error("process %d was stopped by a signal, and is replaced", pid)
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
