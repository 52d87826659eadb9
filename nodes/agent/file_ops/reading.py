"""Looking at files and directories."""

from __future__ import annotations

import errno
import os
import re
import stat
import time
from contextlib import suppress
from typing import Any

from ..protocol import Message
from ..util.accounts import name_of
from . import DRAFT, PIECE_BYTES, Wire, open_plain

MAX_ENTRIES = 1_000_000
DRAFT_SECONDS = 24 * 3600
_KINDS = {stat.S_IFDIR: "directory", stat.S_IFREG: "file", stat.S_IFLNK: "link"}
_NUMBER = re.compile(r"[0-9]+")


def read(wire: Wire, path: str, offset: int, limit: int) -> Message:
    """A negative offset is from the end. What is not a plain file is empty."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        return {"size": 0, "offset": 0}
    with open_plain(path) as file:
        size = os.fstat(file.fileno()).st_size
        offset = max(0, size + offset) if offset < 0 else min(offset, size)
        data = os.pread(file.fileno(), limit, offset) if offset < size else b""
    return {"size": max(size, offset + len(data)), "offset": offset, "data": data}


def head(wire: Wire, path: str, limit: int) -> Message:
    with open_plain(path) as file:
        return {"data": file.read(limit), "writable": os.access(path, os.W_OK)}


def send(wire: Wire, path: str, offset: int, length: int, inode: int) -> Message:
    with open_plain(path) as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise OSError(errno.EBUSY, "it has just been replaced")
        file.seek(offset)
        while length:
            if not (data := file.read(min(length, PIECE_BYTES))):
                raise OSError(errno.EBUSY, "it has become shorter")
            wire.send({"more": True}, data)
            length -= len(data)
    return {}


def describe(wire: Wire, path: str) -> Message:
    """Of what a link leads to, if it leads anywhere."""
    status = os.lstat(path)
    link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
    with suppress(OSError):
        status = os.stat(path)
    return {**_facts(status), "path": path, "link": link, "owner": name_of(status.st_uid)}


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
    wire: Wire, path: str, sort: str, hidden: bool, search: str, offset: int, limit: int
) -> Message:
    """One page, directories first. In order of name, only that page's entries cost a `stat`.

    No link is followed and no mount point is touched, since either may lead to a hung mount.
    """
    found, concealed, search = list["os.DirEntry[str]"](), 0, search.casefold()
    with os.scandir(path) as listing:
        for entry in listing:
            wire.progress()
            if (entry.name.startswith(DRAFT) and _sweep(entry)) or (
                search not in entry.name.casefold()
            ):
                continue
            if entry.name.startswith(".") and not hidden:
                concealed += 1
            elif len(found) < MAX_ENTRIES:
                found.append(entry)
            else:
                raise OSError(errno.EFBIG, f"it has over {MAX_ENTRIES:,} entries; search by name")
    mounts = _mounted_in(path)

    def facts(entry: os.DirEntry[str]) -> dict[str, Any]:
        wire.progress()
        if entry.name not in mounts:
            with suppress(OSError):
                return _facts(os.lstat(entry.path))
        return {"kind": "directory" if entry.is_dir(follow_symlinks=False) else "file"}

    field, is_reversed = sort.lstrip("-"), sort.startswith("-")
    found.sort(key=_natural, reverse=is_reversed and field == "name")
    if field != "name":
        found.sort(key=lambda entry: facts(entry).get(field) or 0, reverse=is_reversed)
    found.sort(key=lambda entry: not entry.is_dir(follow_symlinks=False))
    rows = []
    for entry in found[offset : offset + limit]:
        rows.append(row := {**facts(entry), "path": entry.path})
        if row["kind"] == "link":
            with suppress(OSError):
                row["link"] = os.readlink(entry.path)
    return {"entries": rows, "total": len(found), "hidden": concealed}


def _natural(entry: os.DirEntry[str]) -> tuple[str, str]:
    """So that run2 comes before run10."""
    return _NUMBER.sub(lambda number: number[0].zfill(20), entry.name.casefold()), entry.name


def _mounted_in(path: str) -> set[str]:
    places, real = [], os.path.realpath(path)
    with suppress(OSError), open("/proc/self/mounts", "rb") as mounts:
        for line in mounts:
            place = re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), line.split(b" ")[1])
            places.append(os.path.split(os.fsdecode(place)))
    return {name for directory, name in places if directory == real}


def _sweep(entry: os.DirEntry[str]) -> bool:
    """Remove what an upload of this user's left behind long ago."""
    with suppress(OSError):
        status = entry.stat(follow_symlinks=False)
        is_stale = status.st_uid == os.getuid() and time.time() - status.st_ctime > DRAFT_SECONDS
        if is_stale and re.fullmatch("[0-9a-f]{32}", entry.name[len(DRAFT) :]):
            os.unlink(entry.path)
            return True
    return False
