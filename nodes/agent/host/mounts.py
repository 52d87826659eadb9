"""Deciding whether a missing path means that the node lacks a file system, or is a user's error.

The functions that take a path are called only after it has turned out to be missing, and only by a
process that runs as the user.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from ..util import rawfiles

# The contents of these directories come and go with a user's sessions and processes.
_TRANSIENT = ("/proc", "/sys", "/dev", "/run")


def may_be_unmounted(path: str) -> bool:
    """Return whether a path may be missing because its file system is not mounted.

    That is enough reason to try another node, but not to blame this one. The nearest existing
    directory then belongs to root, and is either not writable by the user, or empty, as an unused
    mount point is. /tmp is neither.
    """
    return _looks_unmounted(path, even_if_writable=True)


def is_node_at_fault(path: str) -> bool:
    """Return whether the node lacks a directory or file, and the user cannot have caused that.

    This counts towards draining the node. A directory that the user can write to, such as an empty
    /scratch, may be a local one, so it counts only if /etc/fstab lists a missing mount there.
    """
    return not _is_redirected(path) and (
        _looks_unmounted(path, even_if_writable=False) or bool(missing_mount_point(path))
    )


def is_node_at_fault_for_hang(pid: int, uid: int) -> bool:
    """Return whether a user's process waits for a file system, and the user cannot have caused it.

    Users can mount FUSE file systems of their own, and make those hang.
    """
    try:
        is_in_disk_wait = rawfiles.read(f"/proc/{pid}/stat").rpartition(b") ")[2].startswith(b"D")
        # A wait for a FUSE server can be interrupted, so its state is that of a wait for a pipe.
        if not is_in_disk_wait and rawfiles.read(f"/proc/{pid}/wchan") != b"request_wait_answer":
            return False
        return uid == 0 or f",user_id={uid},".encode() not in rawfiles.read("/proc/self/mounts")
    except OSError:
        return False


def _looks_unmounted(path: str, *, even_if_writable: bool) -> bool:
    path = os.path.realpath(path)
    if any(_is_within(path, top) for top in _TRANSIENT):
        return False
    try:
        nearest = _nearest_existing(path)
        status = os.stat(nearest)
    except OSError as error:
        return error.errno == errno.ESTALE
    if status.st_uid != 0:
        return False
    if os.getuid() == 0:
        is_writable = bool(status.st_mode & stat.S_IWOTH)
    else:
        is_writable = os.access(nearest, os.W_OK)
    if is_writable:
        return even_if_writable and _is_empty(nearest)
    return nearest != path or _is_empty(nearest)


def _is_redirected(path: str) -> bool:
    """Return whether a path has `..` or a user's symbolic link in it.

    With either, a user can make the path lead somewhere else on each node.
    """
    if ".." in path.split("/"):
        return True
    while path != os.path.dirname(path):
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode) and status.st_uid != 0:
                return True
        path = os.path.dirname(path)
    return False


def missing_mount_point(path: str) -> str:
    """Return the mount point above a path that is in /etc/fstab but not mounted, or ""."""
    path = os.path.realpath(path)
    absent = _mount_points("/etc/fstab") - _mount_points("/proc/self/mounts") - {"/"}
    return next((point for point in absent if _is_within(path, point)), "")


def possible_mount_point(path: str, own_directories: tuple[str, ...]) -> str:
    """Return the directory in which a missing path would be created, if it may be a mount point.

    Returns "" if that directory is in one of `own_directories`, is in a directory that the user
    owns, or is not empty.
    """
    nearest = _nearest_existing(os.path.realpath(path))
    if nearest == "/":
        return nearest
    if any(_is_within(nearest, os.path.realpath(own)) for own in own_directories):
        return ""
    is_users = os.getuid() != 0 and os.stat(os.path.dirname(nearest)).st_uid == os.getuid()
    return nearest if not is_users and _is_empty(nearest) else ""


def _nearest_existing(path: str) -> str:
    """Return the path itself if it exists, or else its nearest existing ancestor."""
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
