"""How often open pages may ask for news, so that together they take a small part of one core."""

import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

CORES = 0.05
LONGEST_SECONDS = 30


class PollInterval:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gone_at: dict[Hashable, float] = {}
        self._cost = 0.0  # CPU seconds for one answer, lately.

    @property
    def seconds(self) -> float:
        return min(max(len(self._gone_at) * self._cost / CORES, 1), LONGEST_SECONDS)

    @contextmanager
    def answering(self, page: Hashable) -> Iterator[None]:
        began = time.thread_time()
        yield
        with self._lock:
            now = time.monotonic()
            self._cost += (time.thread_time() - began - self._cost) / 10
            self._gone_at = {other: at for other, at in self._gone_at.items() if at > now}
            self._gone_at[page] = now + 10 + 2 * self.seconds
