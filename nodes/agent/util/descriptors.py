"""This process's file descriptors: the limit on their number, and closing inherited ones."""

from __future__ import annotations

import os
import resource


def raise_limit(count: int | None = None) -> None:
    """Raise the soft limit on open files to `count`, or to the hard limit.

    The usual 1,024 is enough for only a few hundred nodes or ranks.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(count or hard, hard)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def close_from(first: int) -> None:
    """Close every descriptor whose number is `first` or higher."""
    highest = max(map(int, os.listdir("/proc/self/fd")))
    os.closerange(first, highest + 1)
