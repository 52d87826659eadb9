"""Giving up an attempt whose shepherd hangs in its set-up, before it reads any message.

The set-up is the lookup of the account and the creation of the job's directories. A child process
for these would slow every start, so the shepherd does them itself, and hangs if the name service or
the scratch directory does. The daemon then ends the attempt, on a `stop` or after a time limit.

A lock on the control FIFO decides which of the two records the result. The shepherd takes it after
the set-up, and keeps it. If the daemon gets it first, the daemon deletes the FIFO, and a shepherd
that wakes later only removes what it has made.
"""

from __future__ import annotations

import fcntl
import math
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from ..protocol import LaunchRequest, Message

MIN_SECONDS = 10  # The set-up gets this long, however short the walltime is.
MAX_SECONDS = 120
STOP_SECONDS = 1  # A shepherd that is only slow gets this long to act on a `stop` itself.
_TIMED_OUT = {
    "cause": "launch",
    "message": "the node's name service or its scratch directory does not answer",
    "lacks": "service",
}


def time_limit(request: LaunchRequest) -> float:
    """Return how many seconds an attempt's set-up may take."""
    return min(max(request["walltime_seconds"] or MAX_SECONDS, MIN_SECONDS), MAX_SECONDS)


def acquire(control_fifo: int) -> bool:
    """End the set-up, as the shepherd. Returns False if the daemon has given the attempt up."""
    fcntl.flock(control_fifo, fcntl.LOCK_EX)
    return os.fstat(control_fifo).st_nlink > 0


def revoke(control_fifo: int, path: str) -> bool:
    """Take an attempt from its shepherd, as the daemon. Returns False if the set-up has ended."""
    try:
        fcntl.flock(control_fifo, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(path)
    except OSError:
        return False
    return True


class _Deadline(NamedTuple):
    """When an attempt that is still in its set-up is given up, and with what result."""

    at: float
    result: Message


class Deadlines:
    """The daemon's timers for the attempts that may still be in their set-up."""

    def __init__(self) -> None:
        self._by_attempt: dict[int, _Deadline] = {}
        self.next_at = math.inf  # In monotonic time. No deadline comes before it.

    def add(self, attempt: int, seconds: float, result: Message = _TIMED_OUT) -> None:
        deadline = self._by_attempt[attempt] = _Deadline(time.monotonic() + seconds, result)
        self.next_at = min(self.next_at, deadline.at)

    def on_stop(self, stop: Message) -> None:
        """Bring an attempt's deadline forward, for the first `stop` that it gets."""
        deadline = self._by_attempt.get(stop["attempt"])
        if deadline and deadline.result is _TIMED_OUT:
            result: Message = {key: stop[key] for key in ("cause", "message") if key in stop}
            self.add(stop["attempt"], STOP_SECONDS, result)

    def discard(self, attempt: int) -> None:
        self._by_attempt.pop(attempt, None)

    def pop_due(self) -> Iterator[tuple[int, Message]]:
        """Remove the deadlines that have come, and yield each attempt with its result."""
        now = time.monotonic()
        if now < self.next_at:
            return
        for attempt in [key for key, deadline in self._by_attempt.items() if deadline.at <= now]:
            yield attempt, self._by_attempt.pop(attempt).result
        self.next_at = min((each.at for each in self._by_attempt.values()), default=math.inf)
