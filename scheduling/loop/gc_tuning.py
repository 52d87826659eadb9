"""When the loop's whole heap is searched for cycles.

With 100,000 jobs that stops the loop for most of a second. Python would do it after every so many
passes, whatever became of their objects; here it is done only once the heap has really grown.
"""

import gc
import sys
import time

GROWTH = 1.2
POLL_SECONDS = 5
_NEVER = 2**31 - 1


class GarbageCollector:
    def __init__(self) -> None:
        gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
        self._blocks, self._due = 0, 0.0

    def poll(self) -> None:
        """Call between passes, and not before the first."""
        if time.monotonic() >= self._due:
            blocks = sys.getallocatedblocks()
            if self._blocks and blocks > GROWTH * self._blocks:
                gc.collect()
                self._blocks = sys.getallocatedblocks()
            self._blocks = min(self._blocks or blocks, blocks)
            self._due = time.monotonic() + POLL_SECONDS
