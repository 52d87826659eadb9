"""The limit on open files, whose usual 1,024 would do for a few hundred nodes or ranks."""

from __future__ import annotations

import resource


def allow(count: int | None = None) -> None:
    """Raise this process's limit to `count`, or as far as it may go."""
    now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if now < (wanted := min(count or most, most)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
