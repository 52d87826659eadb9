"""Decides when the loop runs a full garbage collection.

With 100,000 jobs, a full collection stops the loop for most of a second. Python would run one after
every so many passes, even if their objects had been freed. Here one runs only if the heap grows,
and for a large heap seldom, unless it grows by more than its new jobs account for.
"""

import gc
import sys
import time

GROWTH_FACTOR = 1.2
POLL_SECONDS = 5
SMALL_HEAP_BLOCKS = 1_000_000  # Collecting so many takes about a tenth of a second.
LARGE_HEAP_SECONDS = 3600  # Between collections, if new jobs account for the growth.
MAX_BLOCKS_PER_JOB = 150
_UNREACHABLE_THRESHOLD = 2**31 - 1


class GarbageCollector:
    """Replaces Python's automatic full collections. The younger generations are left to Python."""

    def __init__(self) -> None:
        young_threshold, middle_threshold, _ = gc.get_threshold()
        gc.set_threshold(young_threshold, middle_threshold, _UNREACHABLE_THRESHOLD)
        self._min_blocks = 0  # The smallest heap since the last collection, or 0 before any poll.
        self._explained_blocks = 0  # The same, raised for the jobs that have come since.
        self._job_count = 0
        self._collected_at = time.monotonic()
        self._next_poll_at = 0.0

    def poll(self, job_count: int) -> None:
        """Collect if that is due. Call it between passes. Running tasks count as jobs too."""
        now = time.monotonic()
        if now < self._next_poll_at:
            return
        blocks = sys.getallocatedblocks()
        self._explained_blocks += MAX_BLOCKS_PER_JOB * max(job_count - self._job_count, 0)
        self._job_count = job_count
        if not self._min_blocks:
            self._min_blocks = self._explained_blocks = blocks
        may_pause = blocks < SMALL_HEAP_BLOCKS or now - self._collected_at > LARGE_HEAP_SECONDS
        if blocks > GROWTH_FACTOR * (self._min_blocks if may_pause else self._explained_blocks):
            gc.collect()
            self._collected_at = now
            self._min_blocks = self._explained_blocks = blocks = sys.getallocatedblocks()
        self._min_blocks = min(self._min_blocks, blocks)
        self._explained_blocks = min(self._explained_blocks, blocks)
        self._next_poll_at = time.monotonic() + POLL_SECONDS
