"""The `inventory` command, which lists a spool's attempts for `fairway doctor`.

It reads the spool directly, so it works without the daemon.
"""

from __future__ import annotations

import contextlib
import os
import time

from ..protocol import encode
from .spool import Spool


def _state(spool: Spool, attempt: int) -> str:
    """An attempt is running while its shepherd has the control FIFO open for reading."""
    with contextlib.suppress(OSError):
        os.close(os.open(spool.control_path(attempt), os.O_WRONLY | os.O_NONBLOCK))
        return "running"
    return "ended" if "ended" in spool.read(attempt) else "unwatched"


def serve(spool_path: str) -> None:
    """Print each attempt's state, the spool's free disk space, and the node's time."""
    spool = Spool(spool_path)
    states = {}
    for attempt in spool.attempts():
        with contextlib.suppress(FileNotFoundError):  # The daemon has just removed the attempt.
            states[attempt] = _state(spool, attempt)
    disk = os.statvfs(spool_path)
    free_bytes = disk.f_bavail * disk.f_frsize
    print(encode({"attempts": states, "free_bytes": free_bytes, "time": time.time()}).decode())
