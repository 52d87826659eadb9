"""Doing long work in slices, so that others get the scheduler lock in between.

    for job_ids in in_slices(all_ids, 200):
        with scheduler_lock():
            ...

Each slice is a transaction of its own and must leave a sound state, since the work may stop after
any of them. A slice is bounded by a count and not by the clock, so that a seeded test replays.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import TypeVar

_Item = TypeVar("_Item")

# The lock is fair without a pause. This one lets the process's other threads run.
PAUSE_SECONDS = 0.002

_has_client_gone: ContextVar[Callable[[], bool]] = ContextVar("has_client_gone")


class ClientGoneError(Exception):
    """The client that asked for the work has disconnected."""


@contextmanager
def watching_client(has_gone: Callable[[], bool]) -> Iterator[None]:
    """Have the work in the block stop, at its next check, once `has_gone` returns true."""
    token = _has_client_gone.set(has_gone)
    try:
        yield
    finally:
        _has_client_gone.reset(token)


def check_client() -> None:
    """Raise `ClientGoneError` if this work is for a client that has disconnected."""
    has_gone = _has_client_gone.get(None)
    if has_gone and has_gone():
        raise ClientGoneError


def between_slices() -> None:
    """Let others take the lock, and stop if the client has gone. Call it without the lock."""
    time.sleep(PAUSE_SECONDS)
    check_client()


def in_slices(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    """Yield the items in lists of at most `size`, and call `between_slices` between the lists."""
    remaining = iter(items)
    is_first = True
    while batch := list(islice(remaining, size)):
        if not is_first:
            between_slices()
        is_first = False
        yield batch
