"""Passes srun's input to the tasks on one node.

Often only one task reads it, and the others never do. So the input goes at the pace of the fastest,
and what the others have not read is kept: in memory at first, and then in the job's TMPDIR.
"""

from __future__ import annotations

import os
import select

from ..session import WINDOW, Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO

    from ..session import Session, Watch

MEMORY_BYTES = 2 * WINDOW
_CHUNK_BYTES = 1 << 16


class TaskInput(Channel):
    """Channel 0 of a step host. Offsets count from the start of the input."""

    def __init__(self, session: Session, tmpdir: str) -> None:
        super().__init__(sink=-1)  # It writes to the tasks itself, in `watches`.
        self.problem = ""
        self._session = session
        self._tmpdir = tmpdir
        self._offsets: dict[int, int] = {}  # For each task's pipe, how much has been written.
        self._recent = bytearray()
        self._recent_start = 0
        self._earlier: IO[bytes] | None = None  # Holds what came before, each byte at its offset.
        self._granted = 0

    def add_reader(self) -> int:
        """Return the descriptor from which one more task reads the input."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._offsets[writer] = 0
        return reader

    def receive(self, data: bytes) -> None:
        if not self._offsets:
            return
        self._recent += data
        excess = len(self._recent) - MEMORY_BYTES
        if excess > 0:
            try:
                self._move_to_disk(excess + WINDOW // 2)
            except OSError as error:
                self.problem = f"cannot keep the input that a task has not read: {error.strerror}"
                self._recent.clear()

    def _move_to_disk(self, count: int) -> None:
        import tempfile

        self._earlier = self._earlier or tempfile.TemporaryFile(dir=self._tmpdir)  # noqa: SIM115
        self._earlier.seek(self._recent_start)
        self._earlier.write(self._recent[:count])
        self._earlier.flush()
        del self._recent[:count]
        self._recent_start += count

    def watches(self) -> Iterator[Watch]:
        end = self._recent_start + len(self._recent)
        for pipe, offset in list(self._offsets.items()):
            if offset < end:
                yield pipe, select.POLLOUT, lambda _, pipe=pipe: self._write(pipe)  # type: ignore[misc]
            elif self.has_ended:
                self._close(pipe)

    def _write(self, pipe: int) -> None:
        offset = self._offsets[pipe]
        if offset < self._recent_start and self._earlier:
            size = min(_CHUNK_BYTES, self._recent_start - offset)
            data = os.pread(self._earlier.fileno(), size, offset)
        else:
            data = bytes(
                self._recent[(start := offset - self._recent_start) : start + _CHUNK_BYTES]
            )
        try:
            self._offsets[pipe] = offset = offset + os.write(pipe, data)
        except BlockingIOError:
            return
        except OSError:  # The task has closed its input, or has ended.
            self._close(pipe)
        if offset > self._granted:
            self._session.grant(0, offset - self._granted)
            self._granted = offset
        self._forget_what_all_have_read()

    def _close(self, pipe: int) -> None:
        del self._offsets[pipe]
        os.close(pipe)

    def _forget_what_all_have_read(self) -> None:
        slowest = min(self._offsets.values(), default=self._recent_start + len(self._recent))
        if slowest > self._recent_start:
            del self._recent[: slowest - self._recent_start]
            self._recent_start = slowest
            if self._earlier:
                self._earlier.close()
                self._earlier = None
