"""What the portal asks a node to do with a user's files. The process has become that user.

A request and its answer are each a *frame*: a line of JSON, then as many bytes as its `bytes`
says. Frames with `more` come before an answer: parts of a download, or signs of life.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
import threading
import time
from typing import BinaryIO

from ..protocol import PING_SECONDS, Message, encode

STUCK_SECONDS = 20
IDLE_SECONDS = 120  # The portal ends a channel sooner, unless it has gone.
PIECE_BYTES = 256 * 1024
DRAFT = ".fairway-draft-"  # And 32 hexadecimal digits: a file that is not yet whole.


class Wire:
    """The way back to the portal, and a watch for a call that a hung mount never ends."""

    def __init__(self) -> None:
        self.is_busy, self._lock = False, threading.Lock()
        self._progressed = self._sent = time.monotonic()

    def progress(self) -> None:
        self._progressed = time.monotonic()

    def send(self, header: Message, data: bytes = b"") -> None:
        with self._lock:
            self._write(header, data)
            self.is_busy = "more" in header
            self.progress()

    def begin(self) -> None:
        self._progressed = self._sent = time.monotonic()
        self.is_busy = True

    def _write(self, header: Message, data: bytes = b"") -> None:
        try:
            sys.stdout.buffer.write(encode({**header, "bytes": len(data)}) + data)
            sys.stdout.buffer.flush()
        except OSError:
            os._exit(0)
        self._sent = time.monotonic()

    def watch(self) -> None:
        while True:
            time.sleep(1)
            with self._lock:  # So the wait for a slow reader does not count.
                still = time.monotonic() - self._progressed
                if self.is_busy and still > STUCK_SECONDS:
                    self._write({"error": "the file system does not answer", "code": "STUCK"})
                    os._exit(1)
                if still > IDLE_SECONDS:
                    os._exit(0)
                if self.is_busy and time.monotonic() - self._sent > PING_SECONDS:
                    self._write({"more": True})


def open_plain(path: str, flags: int = 0, directory: int | None = None) -> BinaryIO:
    """For reading. Merely opening a pipe or a device can disturb it, so it is looked at first."""
    _require_plain(os.stat(path, dir_fd=directory))
    file = open(os.open(path, os.O_NONBLOCK | os.O_NOCTTY | flags, dir_fd=directory), "rb", 0)  # noqa: SIM115
    _require_plain(os.fstat(file.fileno()))
    return file


def _require_plain(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "it is a directory")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is a pipe, a socket or a device, not a plain file")


def open_directory(name: str, parent: int | None) -> int:
    return os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
