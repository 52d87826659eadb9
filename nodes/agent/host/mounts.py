"""Telling a file system that this node lacks from a path that is the user's own affair.

Only a process that has become the user calls these, and only when a path has turned out missing.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from ..util import rawfiles

# What is in these comes and goes with a user's own sessions and processes.
_TRANSIENT = ("/proc", "/sys", "/dev", "/run")


def may_be_unmounted(path: str) -> bool:
    """Whether a path may be missing because its file system is. That is enough for a doubt.

    The nearest directory that does exist is then root's. It is either closed to the user, or empty,
    as a mount point is while nothing is mounted on it. /tmp is neither.
    """
    return _lacks(path, even_if_open=True)


def is_withheld(path: str) -> bool:
    """Whether the node is without a directory or file, and the user cannot have arranged that.

    This counts towards draining the node. A directory that is open to the user, such as an empty
    /scratch, may be the node's own, so it counts only if /etc/fstab has a mount missing there.
    """
    return not _is_redirected(path) and (_lacks(path, even_if_open=False) or bool(unmounted(path)))


def _lacks(path: str, *, even_if_open: bool) -> bool:
    path = os.path.realpath(path)
    if any(_is_within(path, top) for top in _TRANSIENT):
        return False
    try:
        found = os.stat(nearest := _nearest(path))
    except OSError as error:
        return error.errno == errno.ESTALE
    if found.st_uid != 0:
        return False
    if os.access(nearest, os.W_OK) if os.getuid() else found.st_mode & stat.S_IWOTH:
        return even_if_open and _is_empty(nearest)
    return nearest != path or _is_empty(nearest)


def _is_redirected(path: str) -> bool:
    """With `..` or a link of their own, a user can make a path lead elsewhere on each node."""
    if ".." in path.split("/"):
        return True
    while path != os.path.dirname(path):
        with contextlib.suppress(OSError):
            if stat.S_ISLNK((found := os.lstat(path)).st_mode) and found.st_uid != 0:
                return True
        path = os.path.dirname(path)
    return False


def unmounted(path: str) -> str:
    """The mount point above the path that /etc/fstab names, if nothing is mounted on it."""
    path = os.path.realpath(path)
    absent = _mount_points("/etc/fstab") - _mount_points("/proc/self/mounts") - {"/"}
    return next((point for point in absent if _is_within(path, point)), "")


def possible_mount_point(path: str, own_directories: tuple[str, ...]) -> str:
    """The directory in which a missing path would be made, if that may be a bare mount point."""
    nearest = _nearest(os.path.realpath(path))
    if nearest == "/":
        return nearest
    if any(_is_within(nearest, os.path.realpath(own)) for own in own_directories):
        return ""
    is_users = os.getuid() and os.stat(os.path.dirname(nearest)).st_uid == os.getuid()
    return nearest if not is_users and _is_empty(nearest) else ""


def _nearest(path: str) -> str:
    """The path or, if it is missing, the last directory on the way to it."""
    while True:
        try:
            os.stat(path)
            return path
        except FileNotFoundError:
            path = os.path.dirname(path)


def _is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(f"{directory}/")


def _is_empty(directory: str) -> bool:
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        return next(entries, None) is None
    return False


def _mount_points(table: str) -> set[str]:
    try:
        lines = [line.split() for line in os.fsdecode(rawfiles.read(table)).splitlines()]
    except OSError:
        return set()
    points = (line[1] for line in lines if len(line) > 2 and not line[0].startswith("#"))
    return {os.path.normpath(point.replace("\\040", " ")) for point in points if point[0] == "/"}
