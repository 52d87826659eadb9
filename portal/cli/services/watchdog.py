"""Kills service processes that a signal has stopped, since those cannot notice that they hang."""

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
# Consecutive checks are counted, not elapsed time. If the whole service was paused, this watchdog
# was too, and must not kill everything when it resumes.
MAX_STOPPED_CHECKS = 4


def _stopped_descendants(pid: int) -> Iterator[int]:
    """Yield the descendants that are in the state T.

    A process that a debugger holds is in another state, and is left alone.
    """
    with suppress(OSError):
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            with suppress(OSError):
                stat = Path(f"/proc/{child}/stat").read_bytes()
                state = stat.rpartition(b")")[2].split()[0]  # It follows the program's name.
                if state == b"T":
                    yield child
            yield from _stopped_descendants(child)


class Watchdog:
    """Counts, for each descendant of this process, the checks that have found it stopped."""

    def __init__(self) -> None:
        self._stopped_checks = Counter[int]()
        self._checked_at = 0.0

    def poll(self) -> None:
        """Kill each descendant that has stayed stopped. Its parent then replaces it."""
        if time.monotonic() < self._checked_at + 0.9 * POLL_SECONDS:
            return  # The caller woke early, because a child ended.
        self._checked_at = time.monotonic()
        self._stopped_checks = Counter(
            {pid: self._stopped_checks[pid] + 1 for pid in _stopped_descendants(os.getpid())}
        )
        for pid, count in self._stopped_checks.items():
            if count >= MAX_STOPPED_CHECKS:
                log.error("process %d was stopped by a signal, and is replaced", pid)
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
