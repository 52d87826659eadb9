"""Opening a user's files and directories without side effects."""

from __future__ import annotations

import errno
import os
import stat
from typing import BinaryIO


def open_regular(path: str, flags: int = 0, directory: int | None = None) -> BinaryIO:
    """Open a regular file for reading, and refuse anything else.

    The type is also checked before opening, because merely opening a pipe or device can disturb it.
    """
    _require_regular(os.stat(path, dir_fd=directory))
    descriptor = os.open(path, os.O_NONBLOCK | os.O_NOCTTY | flags, dir_fd=directory)
    file = open(descriptor, "rb", buffering=0)  # noqa: SIM115
    _require_regular(os.fstat(file.fileno()))
    return file


def _require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "it is a directory")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is a pipe, a socket or a device, not a plain file")


def open_directory(name: str, parent: int | None) -> int:
    """Open a directory, relative to the descriptor `parent`, without following a link."""
    return os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
