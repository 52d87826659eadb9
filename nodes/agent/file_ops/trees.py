"""The file operations that delete, move and pack whole trees. None of them follows a link."""

from __future__ import annotations

import encodings.cp437  # noqa: F401  (zipfile may want it when the user cannot read Python's files.)
import errno
import io
import os
import pwd
import shutil
import stat
import tarfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from ..protocol import Message
from . import CHUNK_BYTES
from .opening import open_directory, open_regular
from .responder import Responder
from .writing import draft_path

PROBLEMS_FILE = "NOT-INCLUDED.txt"  # Lists, in a packed archive, what could not be read.


def _refuse_if_home(path: str) -> None:
    """Refuse a path that is or contains the user's home. A link at `path` is not followed."""
    home = pwd.getpwuid(os.getuid()).pw_dir
    parent, name = os.path.split(path)
    real = os.path.join(os.path.realpath(parent), name).rstrip("/")
    if any(f"{each}/".startswith(f"{real}/") for each in (home, os.path.realpath(home))):
        raise OSError(errno.EPERM, "your home directory would go with it")


def delete(responder: Responder, path: str, recursive: bool) -> Message:
    """Delete a file or an empty directory or, if `recursive`, a tree."""
    _refuse_if_home(path)
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode) and not recursive:
        os.rmdir(path)
    # Checked first, or the directory would be emptied and then could not be removed.
    elif not os.access(os.path.dirname(path), os.W_OK):
        raise OSError(errno.EACCES, "you may not change the directory that it is in")
    else:
        _remove(responder, path, None, status.st_dev)
    return {}


def _remove(responder: Responder, name: str, parent: int | None, device: int) -> None:
    responder.progress()
    status = os.lstat(name, dir_fd=parent)
    if not stat.S_ISDIR(status.st_mode):
        os.unlink(name, dir_fd=parent)
        return
    if status.st_dev != device:
        raise OSError(errno.EBUSY, "another file system is mounted inside it")
    directory = open_directory(name, parent)
    try:
        for child in _list_names(responder, directory):
            with suppress(FileNotFoundError):
                _remove(responder, child, directory, device)
    finally:
        os.close(directory)
    os.rmdir(name, dir_fd=parent)


def _list_names(responder: Responder, directory: int) -> list[str]:
    names = []
    with os.scandir(directory) as listing:
        for entry in listing:
            responder.progress()
            names.append(entry.name)
    return sorted(names)


def move(responder: Responder, path: str, to: str, replace: bool) -> Message:
    """Move or rename a path, into `to` if that is a directory.

    A relative `to` starts from the directory of `path`.
    """
    _refuse_if_home(path)
    status = os.lstat(path)
    is_into = to.endswith("/")
    to = os.path.normpath(os.path.join(os.path.dirname(path), to))
    if to != path and (is_into or os.path.isdir(to)):
        to = os.path.join(to, os.path.basename(path))
    if to == path:
        return {"path": to}
    if to.startswith(f"{path}/"):
        raise OSError(errno.EINVAL, "it cannot go inside itself")
    if not os.path.isdir(os.path.dirname(to)):
        raise OSError(errno.ENOENT, "the directory that it should go to does not exist")
    if os.path.lexists(to) and not replace:
        raise OSError(errno.EEXIST, "")
    try:
        os.rename(path, to)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _move_across_file_systems(responder, path, status, to, replace)
    return {"path": to}


def _move_across_file_systems(
    responder: Responder, path: str, status: os.stat_result, to: str, replace: bool
) -> None:
    """Copy a tree to a draft, rename the draft, and only then delete the original."""
    if not os.access(os.path.dirname(path), os.W_OK):
        raise OSError(errno.EACCES, "you may not change the directory that it is in")
    draft = draft_path(to)
    try:
        _copy(responder, path, draft)
        if os.path.lexists(to) and not replace:
            raise OSError(errno.EEXIST, "")
        os.rename(draft, to)
    finally:
        with suppress(OSError):
            _remove(responder, draft, None, os.lstat(draft).st_dev)
    # If `path` has changed, `to` was the same place on another mount, and the copy is now there.
    if os.path.samestat(os.lstat(path), status):
        _remove(responder, path, None, status.st_dev)


def _copy(responder: Responder, path: str, to: str) -> None:
    responder.progress()
    if os.path.islink(path):
        os.symlink(os.readlink(path), to)
    elif os.path.isdir(path):
        os.mkdir(to, 0o700)
        for name in os.listdir(path):
            _copy(responder, f"{path}/{name}", f"{to}/{name}")
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_DSYNC
        with open_regular(path) as source, open(os.open(to, flags, 0o600), "wb") as sink:
            while data := source.read(32 * CHUNK_BYTES):
                sink.write(data)
                responder.progress()
    shutil.copystat(path, to, follow_symlinks=False)


class _FrameWriter(io.RawIOBase):
    """A file object that sends whatever is written to it as `more` frames."""

    def __init__(self, responder: Responder) -> None:
        self.responder = responder
        self.has_failed = False

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        # After a failure, the archive's trailer would make it look complete.
        if not self.has_failed:
            self.responder.send({"more": True}, bytes(data))
        return len(data)


def _walk(
    responder: Responder, name: str, parent: int | None, label: str, problems: list[str]
) -> Iterator[tuple[str, os.stat_result, BinaryIO]]:
    """Yield each entry's name in the archive, its status, and its content.

    The content of a link is its target. Entries that cannot be read are added to `problems`.
    """
    responder.progress()
    try:
        status = os.lstat(name, dir_fd=parent)
        if stat.S_ISLNK(status.st_mode):
            yield label, status, io.BytesIO(os.fsencode(os.readlink(name, dir_fd=parent)))
        elif stat.S_ISDIR(status.st_mode):
            directory = open_directory(name, parent)
            try:
                yield label, status, io.BytesIO()
                for child in _list_names(responder, directory):
                    yield from _walk(responder, child, directory, f"{label}/{child}", problems)
            finally:
                os.close(directory)
        else:
            with open_regular(name, os.O_NOFOLLOW, parent) as file:
                yield label, os.fstat(file.fileno()), file
    except OSError as error:
        if parent is None:
            raise
        problems.append(f"{label}: {error.strerror}\n")


def pack(responder: Responder, path: str, kind: str) -> Message:
    """Send a directory as a `zip` or a `tar`, with a list of what could not be read."""
    label = os.path.basename(path) or "root"
    problems: list[str] = []
    raw = _FrameWriter(responder)
    out = io.BufferedWriter(raw, CHUNK_BYTES)

    def walk_tree() -> Iterator[tuple[str, os.stat_result, BinaryIO]]:
        yield from _walk(responder, os.path.realpath(path), None, label, problems)
        if text := os.fsencode("".join(problems)):
            fields = (stat.S_IFREG | 0o644, 0, 0, 1, 0, 0, len(text), 0, int(time.time()), 0)
            yield PROBLEMS_FILE, os.stat_result(fields), io.BytesIO(text)

    archive = (
        zipfile.ZipFile(out, "w")
        if kind == "zip"
        else tarfile.open(fileobj=out, mode="w|", format=tarfile.GNU_FORMAT)  # noqa: SIM115
    )
    try:
        for member in walk_tree():
            if isinstance(archive, zipfile.ZipFile):
                _add_to_zip(responder, archive, *member)
            else:
                _add_to_tar(archive, *member)
    except BaseException:
        raw.has_failed = True
        raise
    finally:
        archive.close()
        out.close()
    return {}


def _add_to_zip(
    responder: Responder,
    archive: zipfile.ZipFile,
    name: str,
    status: os.stat_result,
    content: BinaryIO,
) -> None:
    name = os.fsencode(name).decode(errors="backslashreplace").replace("\\", "%")
    if stat.S_ISDIR(status.st_mode):
        name += "/"
    # The zip format can store only the years from 1980 to 2107.
    moment = time.localtime(min(max(status.st_mtime, 315_700_000), 4_300_000_000))
    info = zipfile.ZipInfo(name, moment[:6])
    info.external_attr = status.st_mode << 16
    info.file_size = status.st_size
    info.compress_type = zipfile.ZIP_DEFLATED
    with archive.open(info, "w") as member:
        left = status.st_size  # Stop at this size, in case the file is still growing.
        while left:
            data = content.read(min(left, CHUNK_BYTES))
            if not data:
                break
            left -= member.write(data)
            responder.progress()


def _add_to_tar(
    archive: tarfile.TarFile, name: str, status: os.stat_result, content: BinaryIO
) -> None:
    info = tarfile.TarInfo(name)
    info.mode = stat.S_IMODE(status.st_mode)
    info.mtime = int(status.st_mtime)
    info.uid = status.st_uid
    info.gid = status.st_gid
    if stat.S_ISDIR(status.st_mode):
        info.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        info.type = tarfile.SYMTYPE
        info.linkname = os.fsdecode(content.read())
    else:
        info.size = status.st_size
    archive.addfile(info, content)
