"""The file operations that read files and list directories."""

from __future__ import annotations

import errno
import os
import re
import stat
import time
from contextlib import suppress
from typing import Any

from ..protocol import Message
from ..util.accounts import name_for_uid
from . import CHUNK_BYTES, DRAFT_PREFIX
from .opening import open_regular
from .responder import Responder

MAX_ENTRIES = 1_000_000
DRAFT_SECONDS = 24 * 3600  # An upload's draft counts as abandoned after this long.
_KINDS = {stat.S_IFDIR: "directory", stat.S_IFREG: "file", stat.S_IFLNK: "link"}
_NUMBER = re.compile(r"[0-9]+")


def read(responder: Responder, path: str, offset: int, limit: int) -> Message:
    """Read part of a file, such as a job's log. A negative offset counts from the end.

    Anything other than a regular file reads as empty.
    """
    if not stat.S_ISREG(os.stat(path).st_mode):
        return {"size": 0, "offset": 0}
    with open_regular(path) as file:
        size = os.fstat(file.fileno()).st_size
        offset = max(0, size + offset) if offset < 0 else min(offset, size)
        data = os.pread(file.fileno(), limit, offset) if offset < size else b""
    return {"size": max(size, offset + len(data)), "offset": offset, "data": data}


def head(responder: Responder, path: str, limit: int) -> Message:
    """Read the start of a file, and report whether the user may write to it."""
    with open_regular(path) as file:
        return {"data": file.read(limit), "writable": os.access(path, os.W_OK)}


def send(responder: Responder, path: str, offset: int, length: int, inode: int) -> Message:
    """Stream a range of a file for a download. It fails if the file is no longer that inode."""
    with open_regular(path) as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise OSError(errno.EBUSY, "it has just been replaced")
        file.seek(offset)
        while length:
            data = file.read(min(length, CHUNK_BYTES))
            if not data:
                raise OSError(errno.EBUSY, "it has become shorter")
            responder.send({"more": True}, data)
            length -= len(data)
    return {}


def describe(responder: Responder, path: str) -> Message:
    """Describe a path. For a symbolic link, describe the target if that exists."""
    status = os.lstat(path)
    link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
    with suppress(OSError):
        status = os.stat(path)
    return {**_facts(status), "path": path, "link": link, "owner": name_for_uid(status.st_uid)}


def _facts(status: os.stat_result) -> Message:
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "special")
    return {
        "kind": kind,
        "size": status.st_size if kind == "file" else None,
        "modified": status.st_mtime,
        "mode": stat.filemode(status.st_mode),
        "inode": status.st_ino,
    }


def entries(
    responder: Responder, path: str, sort: str, hidden: bool, search: str, offset: int, limit: int
) -> Message:
    """List one page of a directory, with subdirectories first.

    When sorting by name, only the page's entries cost a `stat`. No link is followed and no mount
    point is touched, since either may lead to a hung mount.
    """
    matches: list[os.DirEntry[str]] = []
    hidden_count = 0
    search = search.casefold()
    with os.scandir(path) as listing:
        for entry in listing:
            responder.progress()
            if entry.name.startswith(DRAFT_PREFIX) and _remove_abandoned_draft(entry):
                continue
            if search not in entry.name.casefold():
                continue
            if entry.name.startswith(".") and not hidden:
                hidden_count += 1
            elif len(matches) < MAX_ENTRIES:
                matches.append(entry)
            else:
                raise OSError(errno.EFBIG, f"it has over {MAX_ENTRIES:,} entries; search by name")
    mounts = _mount_points_in(path)

    def facts(entry: os.DirEntry[str]) -> dict[str, Any]:
        responder.progress()
        if entry.name not in mounts:
            with suppress(OSError):
                return _facts(os.lstat(entry.path))
        return {"kind": "directory" if entry.is_dir(follow_symlinks=False) else "file"}

    field = sort.lstrip("-")
    is_reversed = sort.startswith("-")
    matches.sort(key=_natural_sort_key, reverse=is_reversed and field == "name")
    if field != "name":
        matches.sort(key=lambda entry: facts(entry).get(field) or 0, reverse=is_reversed)
    matches.sort(key=lambda entry: not entry.is_dir(follow_symlinks=False))
    rows = []
    for entry in matches[offset : offset + limit]:
        row = {**facts(entry), "path": entry.path}
        rows.append(row)
        if row["kind"] == "link":
            with suppress(OSError):
                row["link"] = os.readlink(entry.path)
    return {"entries": rows, "total": len(matches), "hidden": hidden_count}


def _natural_sort_key(entry: os.DirEntry[str]) -> tuple[str, str]:
    """Return a sort key by which run2 comes before run10."""
    return _NUMBER.sub(lambda number: number[0].zfill(20), entry.name.casefold()), entry.name


def _mount_points_in(path: str) -> set[str]:
    """Return the names of the mount points that are directly in a directory."""
    mount_points = []
    real = os.path.realpath(path)
    with suppress(OSError), open("/proc/self/mounts", "rb") as mounts:
        for line in mounts:
            mount_point = re.sub(
                rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), line.split(b" ")[1]
            )
            mount_points.append(os.path.split(os.fsdecode(mount_point)))
    return {name for directory, name in mount_points if directory == real}


def _remove_abandoned_draft(entry: os.DirEntry[str]) -> bool:
    """Remove a draft that an upload of this user's abandoned. Returns whether it was removed."""
    with suppress(OSError):
        status = entry.stat(follow_symlinks=False)
        is_stale = status.st_uid == os.getuid() and time.time() - status.st_ctime > DRAFT_SECONDS
        if is_stale and re.fullmatch("[0-9a-f]{32}", entry.name[len(DRAFT_PREFIX) :]):
            os.unlink(entry.path)
            return True
    return False
