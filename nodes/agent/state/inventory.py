"""What a spool holds, read without its daemon, for `fairway doctor`."""

from __future__ import annotations

import contextlib
import os
import time

from ..protocol import encode
from .spool import Spool


def _state(spool: Spool, attempt: int) -> str:
    with contextlib.suppress(OSError):
        os.close(os.open(spool.control(attempt), os.O_WRONLY | os.O_NONBLOCK))
        return "running"
    return "ended" if "ended" in spool.read(attempt) else "unwatched"


def serve(path: str) -> None:
    spool, states = Spool(path), {}
    for attempt in spool.attempts():
        with contextlib.suppress(FileNotFoundError):  # It has just been forgotten.
            states[attempt] = _state(spool, attempt)
    room = os.statvfs(path)
    free_bytes = room.f_bavail * room.f_frsize
    print(encode({"attempts": states, "free_bytes": free_bytes, "time": time.time()}).decode())
