"""Deleting, moving and packing whole directories. None of them follows a link."""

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
from . import PIECE_BYTES, Wire, open_directory, open_plain
from .writing import draft_of

LEFT_OUT = "NOT-INCLUDED.txt"


def _spare_home(path: str) -> None:
    """`path` itself may be a link, which is not followed."""
    home, (parent, name) = pwd.getpwuid(os.getuid()).pw_dir, os.path.split(path)
    real = os.path.join(os.path.realpath(parent), name).rstrip("/")
    if any(f"{each}/".startswith(f"{real}/") for each in (home, os.path.realpath(home))):
        raise OSError(errno.EPERM, "your home directory would go with it")


def delete(wire: Wire, path: str, recursive: bool) -> Message:
    _spare_home(path)
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode) and not recursive:
        os.rmdir(path)
    elif not os.access(os.path.dirname(path), os.W_OK):  # Else it would be emptied, and stay.
        raise OSError(errno.EACCES, "you may not change the directory that it is in")
    else:
        _remove(wire, path, None, status.st_dev)
    return {}


def _remove(wire: Wire, name: str, parent: int | None, device: int) -> None:
    wire.progress()
    status = os.lstat(name, dir_fd=parent)
    if not stat.S_ISDIR(status.st_mode):
        return os.unlink(name, dir_fd=parent)
    if status.st_dev != device:
        raise OSError(errno.EBUSY, "another file system is mounted inside it")
    directory = open_directory(name, parent)
    try:
        for child in _names(wire, directory):
            with suppress(FileNotFoundError):
                _remove(wire, child, directory, device)
    finally:
        os.close(directory)
    os.rmdir(name, dir_fd=parent)


def _names(wire: Wire, directory: int) -> list[str]:
    names = []
    with os.scandir(directory) as listing:
        for entry in listing:
            wire.progress()
            names.append(entry.name)
    return sorted(names)


def move(wire: Wire, path: str, to: str, replace: bool) -> Message:
    """Into `to` if that is a directory. A relative `to` starts beside `path`."""
    _spare_home(path)
    status, is_into = os.lstat(path), to.endswith("/")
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
        if not os.access(os.path.dirname(path), os.W_OK):
            raise OSError(errno.EACCES, "you may not change the directory that it is in") from None
        draft = draft_of(to)
        try:
            _copy(wire, path, draft)
            if os.path.lexists(to) and not replace:
                raise OSError(errno.EEXIST, "") from None
            os.rename(draft, to)
        finally:
            with suppress(OSError):
                _remove(wire, draft, None, os.lstat(draft).st_dev)
        if os.path.samestat(os.lstat(path), status):  # Else `to` was its name on another mount.
            _remove(wire, path, None, status.st_dev)
    return {"path": to}


def _copy(wire: Wire, path: str, to: str) -> None:
    wire.progress()
    if os.path.islink(path):
        os.symlink(os.readlink(path), to)
    elif os.path.isdir(path):
        os.mkdir(to, 0o700)
        for name in os.listdir(path):
            _copy(wire, f"{path}/{name}", f"{to}/{name}")
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_DSYNC
        with open_plain(path) as source, open(os.open(to, flags, 0o600), "wb") as sink:
            while data := source.read(32 * PIECE_BYTES):
                sink.write(data)
                wire.progress()
    shutil.copystat(path, to, follow_symlinks=False)


class _Out(io.RawIOBase):
    def __init__(self, wire: Wire) -> None:
        self.wire, self.has_failed = wire, False

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if not self.has_failed:  # Else the archive's end would make it look whole.
            self.wire.send({"more": True}, bytes(data))
        return len(data)


def _walk(
    wire: Wire, name: str, parent: int | None, label: str, problems: list[str]
) -> Iterator[tuple[str, os.stat_result, BinaryIO]]:
    """Each thing's name in the archive, its status and its content: for a link, its target."""
    wire.progress()
    try:
        status = os.lstat(name, dir_fd=parent)
        if stat.S_ISLNK(status.st_mode):
            yield label, status, io.BytesIO(os.fsencode(os.readlink(name, dir_fd=parent)))
        elif stat.S_ISDIR(status.st_mode):
            directory = open_directory(name, parent)
            try:
                yield label, status, io.BytesIO()
                for child in _names(wire, directory):
                    yield from _walk(wire, child, directory, f"{label}/{child}", problems)
            finally:
                os.close(directory)
        else:
            with open_plain(name, os.O_NOFOLLOW, parent) as file:
                yield label, os.fstat(file.fileno()), file
    except OSError as error:
        if parent is None:
            raise
        problems.append(f"{label}: {error.strerror}\n")


def pack(wire: Wire, path: str, kind: str) -> Message:
    """Send a directory as a `zip` or a `tar`, with a list of what could not be read."""
    label, problems = os.path.basename(path) or "root", list[str]()
    out = io.BufferedWriter(raw := _Out(wire), PIECE_BYTES)

    def members() -> Iterator[tuple[str, os.stat_result, BinaryIO]]:
        yield from _walk(wire, os.path.realpath(path), None, label, problems)
        if text := os.fsencode("".join(problems)):
            fields = (stat.S_IFREG | 0o644, 0, 0, 1, 0, 0, len(text), 0, int(time.time()), 0)
            yield LEFT_OUT, os.stat_result(fields), io.BytesIO(text)

    archive = (
        zipfile.ZipFile(out, "w")
        if kind == "zip"
        else tarfile.open(fileobj=out, mode="w|", format=tarfile.GNU_FORMAT)  # noqa: SIM115
    )
    try:
        for member in members():
            if isinstance(archive, zipfile.ZipFile):
                _add_to_zip(wire, archive, *member)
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
    wire: Wire, archive: zipfile.ZipFile, name: str, status: os.stat_result, content: BinaryIO
) -> None:
    name = os.fsencode(name).decode(errors="backslashreplace").replace("\\", "%")
    moment = time.localtime(min(max(status.st_mtime, 315_700_000), 4_300_000_000))  # Zip's years.
    info = zipfile.ZipInfo(name + "/" * stat.S_ISDIR(status.st_mode), moment[:6])
    info.external_attr, info.file_size = status.st_mode << 16, status.st_size
    info.compress_type = zipfile.ZIP_DEFLATED
    with archive.open(info, "w") as member:
        left = status.st_size  # A log that is still growing must have an end.
        while left and (data := content.read(min(left, PIECE_BYTES))):
            left -= member.write(data)
            wire.progress()


def _add_to_tar(
    archive: tarfile.TarFile, name: str, status: os.stat_result, content: BinaryIO
) -> None:
    info = tarfile.TarInfo(name)
    info.mode, info.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    info.uid, info.gid = status.st_uid, status.st_gid
    if stat.S_ISDIR(status.st_mode):
        info.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        info.type, info.linkname = tarfile.SYMTYPE, os.fsdecode(content.read())
    else:
        info.size = status.st_size
    archive.addfile(info, content)
