"""How often open pages may poll, so that together they use only a small part of one core."""

import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

CPU_BUDGET_CORES = 0.05  # What all polling together may use, in each web process.
MAX_SECONDS = 30


class PollInterval:
    """Works out the interval from the number of open pages and the cost of an answer."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._expires_at: dict[Hashable, float] = {}  # When each page counts as closed.
        self._cost = 0.0  # The moving average of the CPU seconds for one answer.

    @property
    def seconds(self) -> float:
        return min(max(len(self._expires_at) * self._cost / CPU_BUDGET_CORES, 1), MAX_SECONDS)

    @contextmanager
    def measure(self, page: Hashable) -> Iterator[None]:
        """Measure the CPU time of one answer, and count its page as open."""
        began = time.thread_time()
        yield
        with self._lock:
            now = time.monotonic()
            self._cost += (time.thread_time() - began - self._cost) / 10
            self._expires_at = {other: at for other, at in self._expires_at.items() if at > now}
            self._expires_at[page] = now + 10 + 2 * self.seconds
