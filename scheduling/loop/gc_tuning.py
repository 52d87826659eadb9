"""Decides when the loop runs a full garbage collection.

With 100,000 jobs, a full collection stops the loop for most of a second. Python would run one after
every so many passes, even if their objects had been freed. Here one runs only if the heap grows.
"""

import gc
import sys
import time

GROWTH_FACTOR = 1.2
POLL_SECONDS = 5
_UNREACHABLE_THRESHOLD = 2**31 - 1


class GarbageCollector:
    """Replaces Python's automatic full collections. The younger generations are left to Python."""

    def __init__(self) -> None:
        young_threshold, middle_threshold, _ = gc.get_threshold()
        gc.set_threshold(young_threshold, middle_threshold, _UNREACHABLE_THRESHOLD)
        self._min_blocks = 0  # The smallest heap since the last collection, or 0 before any poll.
        self._next_poll_at = 0.0

    def poll(self) -> None:
        """Collect if the heap has grown. Call it between passes, once the jobs have been loaded."""
        if time.monotonic() < self._next_poll_at:
            return
        blocks = sys.getallocatedblocks()
        if self._min_blocks and blocks > GROWTH_FACTOR * self._min_blocks:
            gc.collect()
            self._min_blocks = sys.getallocatedblocks()
        self._min_blocks = min(self._min_blocks or blocks, blocks)
        self._next_poll_at = time.monotonic() + POLL_SECONDS
