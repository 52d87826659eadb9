"""Reading part of a user's file, as that user, on a channel of its own."""

from __future__ import annotations

import json
import os
import signal
import stat
import sys

from . import accounts
from .protocol import encode

DEADLINE_SECONDS = 20


def serve() -> None:
    """Answer one request with a line of JSON, then the bytes. A negative offset is from the end."""
    signal.alarm(DEADLINE_SECONDS)
    request = json.loads(sys.stdin.buffer.readline())
    data = b""
    try:
        accounts.look_up(request["account"], request["allow_system_account"]).become()
        file = os.open(request["path"], os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        status = os.fstat(file)
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        offset = request["offset"]
        offset = max(0, size + offset) if offset < 0 else min(offset, size)
        if offset < size:
            data = os.pread(file, request["limit"], offset)
        header = {"size": max(size, offset + len(data)), "offset": offset}
        sys.stdout.buffer.write(encode(header) + data)
    except (OSError, accounts.AccountError) as error:
        sys.stdout.buffer.write(encode({"error": getattr(error, "strerror", None) or str(error)}))
