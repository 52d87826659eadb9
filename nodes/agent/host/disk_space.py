"""Whether the disks that jobs need are full."""

from __future__ import annotations

import contextlib
import os

from ..protocol import UNTIL_DISK_SPACE

ENOUGH_BYTES = 16 * 1024**2  # Or a twentieth of a small disk.
ENOUGH_FILES = 16


def complaint(*directories: str) -> str:
    """A reason to drain the node until there is room, or nothing. It hangs if a mount does."""
    for directory in directories:
        with contextlib.suppress(OSError):
            disk = os.statvfs(directory)
            enough = min(ENOUGH_BYTES, disk.f_blocks * disk.f_frsize / 20)
            lacks_files = disk.f_files > 0 and disk.f_favail < ENOUGH_FILES
            if disk.f_bavail * disk.f_frsize < enough or lacks_files:
                return f"the disk of {directory[:200]} {UNTIL_DISK_SPACE}"
    return ""
