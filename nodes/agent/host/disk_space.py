"""Checking whether the disks that jobs need are full."""

from __future__ import annotations

import contextlib
import os

from ..protocol import DISK_FULL_SUFFIX

MIN_FREE_BYTES = 16 * 1024**2  # On a small disk, a twentieth of its size is enough.
MIN_FREE_INODES = 16


def drain_reason(*directories: str) -> str:
    """Return a reason to drain the node if one of these disks is full, or "".

    This blocks if a mount hangs.
    """
    for directory in directories:
        with contextlib.suppress(OSError):
            disk = os.statvfs(directory)
            min_bytes = min(MIN_FREE_BYTES, disk.f_blocks * disk.f_frsize / 20)
            lacks_inodes = disk.f_files > 0 and disk.f_favail < MIN_FREE_INODES
            if disk.f_bavail * disk.f_frsize < min_bytes or lacks_inodes:
                return f"the disk of {directory[:200]} {DISK_FULL_SUFFIX}"
    return ""
