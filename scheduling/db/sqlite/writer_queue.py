"""A first-come, first-served queue for SQLite's write lock, across threads and processes.

SQLite's own waiters sleep and try again, so a writer that takes the lock again at once starves
them. This queue only decides the order. SQLite's lock is still what keeps writers apart.

The queue is a set of byte-range locks on an empty file, which the kernel drops if their process
dies. A writer's *ticket* is the time of its arrival, and it locks the byte at that offset. Once no
earlier ticket is locked, it exchanges that lock for the one on byte 0, which is the *turn*. A
blocking file lock has no time limit and could not pass a stopped process, so waiters sleep on a
named pipe, which each writer opens and closes as it leaves.
"""

import fcntl
import os
import select
import sqlite3
import struct
import time
from contextlib import suppress
from pathlib import Path

POLL_SECONDS = 0.05  # A writer that is killed wakes nobody, so waiters also look this often.
# A waiter that leaves its turn unused for this long is taken to be stopped, and is passed.
STALLED_SECONDS = 0.2
_TURN_BYTE = 0
_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`: type, whence, start, length and pid.


def _lock(descriptor: int, lock_type: int, start: int, length: int = 1) -> None:
    """Set a lock that belongs to the descriptor, so that a process's threads queue separately."""
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(lock_type, 0, start, length, 0))


def _find_lock(descriptor: int, start: int, end: int) -> int | None:
    """Return the offset of some byte in the half-open range that another writer has locked."""
    if start >= end:
        return None
    query = _FLOCK.pack(fcntl.F_WRLCK, 0, start, end - start, 0)
    lock_type, _, offset, _, _ = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, query))
    return None if lock_type == fcntl.F_UNLCK else int(offset)


class WriterQueue:
    """One connection's access to the queue, whose two files are in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._lock_path = str(directory / "writers.lock")
        self._pipe_path = str(directory / "writers.pipe")
        self._descriptor: int | None = None  # The lock file, while this writer is in the queue.
        self._lowest_ticket = _TURN_BYTE + 1  # Writers with lower ones have been found stopped.

    def wait_for_turn(self, timeout_seconds: float) -> None:
        """Join the queue, and return when it is this writer's turn. Call `leave` afterwards."""
        self._descriptor = descriptor = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            ticket = time.monotonic_ns()
            _lock(descriptor, fcntl.F_RDLCK, ticket)  # Shared, since two tickets may be equal.
            if not self._try_turn(descriptor, ticket):
                self._wait(descriptor, ticket, time.monotonic() + timeout_seconds)
        except BaseException:
            self.leave()
            raise

    def leave(self) -> None:
        """Leave the queue, if this writer is in it, and wake the waiters."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is None:
            return
        _lock(descriptor, fcntl.F_UNLCK, 0, length=0)  # A forked child may share the descriptor.
        os.close(descriptor)
        with suppress(OSError):  # The pipe cannot be opened unless someone waits on it.
            os.close(os.open(self._pipe_path, os.O_WRONLY | os.O_NONBLOCK))

    def _try_turn(self, descriptor: int, ticket: int) -> bool:
        if _find_lock(descriptor, self._lowest_ticket, ticket) is not None:
            return False
        try:
            _lock(descriptor, fcntl.F_WRLCK, _TURN_BYTE)
        except BlockingIOError:
            return False
        _lock(descriptor, fcntl.F_UNLCK, ticket)
        return True

    def _wait(self, descriptor: int, ticket: int, deadline: float) -> None:
        with suppress(FileExistsError):
            os.mkfifo(self._pipe_path, 0o600)
        due_ticket = None  # The waiter that was last seen first in the queue with the turn free.
        next_check_at = time.monotonic() + POLL_SECONDS
        while not self._try_turn_or_sleep(descriptor, ticket):
            now = time.monotonic()
            if now >= deadline:
                raise sqlite3.OperationalError("database is locked")
            if now >= next_check_at and _find_lock(descriptor, _TURN_BYTE, _TURN_BYTE + 1) is None:
                first_ticket = self._first_ticket(descriptor, ticket)
                if first_ticket == due_ticket and first_ticket < ticket:
                    self._lowest_ticket = first_ticket + 1
                due_ticket = first_ticket
                next_check_at = now + STALLED_SECONDS

    def _try_turn_or_sleep(self, descriptor: int, ticket: int) -> bool:
        # The pipe is opened first, so that no wake-up after the try is missed.
        pipe = os.open(self._pipe_path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if self._try_turn(descriptor, ticket):
                return True
            poller = select.poll()
            poller.register(pipe, select.POLLHUP)
            poller.poll(POLL_SECONDS * 1000)
            return False
        finally:
            os.close(pipe)

    def _first_ticket(self, descriptor: int, ticket: int) -> int:
        while (earlier := _find_lock(descriptor, self._lowest_ticket, ticket)) is not None:
            ticket = earlier
        return ticket
