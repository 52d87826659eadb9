"""Making and changing files. New content is written to a draft, which then takes the name."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..protocol import Message
from . import DRAFT, Wire, open_plain


def make(wire: Wire, path: str, kind: str) -> Message:
    if kind == "directory":
        os.mkdir(path)
    else:
        open(path, "xb").close()
    return {"path": path}


def draft_of(path: str, name: str = "") -> str:
    return os.path.join(os.path.dirname(path), DRAFT + (name or os.urandom(16).hex()))


@contextmanager
def _dropped_on_failure(draft: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        raise


def _replaced(path: str, replace: bool) -> os.stat_result | None:
    """The plain file that is about to be replaced."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "a directory has that name")
    if not replace:
        raise OSError(errno.EEXIST, "")
    if stat.S_ISLNK(status.st_mode):
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "a pipe, a socket or a device has that name")
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "the file is read-only")
    return status


def _inherit(file: int, path: str, old: os.stat_result) -> None:
    """Take the old file's group, mode and access list."""
    mode = stat.S_IMODE(old.st_mode) & 0o777
    try:
        os.fchown(file, -1, old.st_gid)
    except OSError:  # Another group must not gain what that one had.
        mode &= ~0o070 | (mode << 3)
    with suppress(OSError):
        os.removexattr(file, "system.posix_acl_access")  # The directory's default.
    with suppress(OSError):
        for name in os.listxattr(path):
            with suppress(OSError):
                os.setxattr(file, name, os.getxattr(path, name))
    with suppress(PermissionError):  # Some file systems have no modes.
        os.fchmod(file, mode)


def write(
    wire: Wire, path: str, upload: str, offset: int, size: int, replace: bool, data: bytes = b""
) -> Message:
    """A piece of an upload of `size` bytes. It may be sent again, but must leave no gap."""
    draft, end = draft_of(path, upload), offset + len(data)
    with _dropped_on_failure(draft):
        old = _replaced(path, replace)
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        if not offset:
            discard(wire, path, upload)
            flags |= os.O_CREAT | os.O_EXCL
        elif not os.path.lexists(draft):
            raise OSError(errno.EBUSY, "the start of this upload is not there; begin it again")
        with open(os.open(draft, flags, 0o600 if old else 0o666), "wb") as file:
            if os.fstat(file.fileno()).st_size < offset:
                raise OSError(errno.EBUSY, "a part of this upload is missing; begin it again")
            file.seek(offset)
            file.write(data)
            file.flush()
            if end == size:
                file.truncate()
                if old:
                    _inherit(file.fileno(), path, old)
            if end == size or end >> 25 != offset >> 25:  # Every 32 MB, so that none takes long.
                os.fsync(file.fileno())
        if end == size:
            _publish(draft, path, replace)
    return {"path": path}


def _publish(draft: str, path: str, replace: bool) -> None:
    if not replace:
        try:
            os.link(draft, path)  # Unlike a rename, it fails if the name has just been taken.
            return os.unlink(draft)
        except OSError:  # Or the file system has no hard links.
            _replaced(path, False)
    os.rename(draft, path)


def discard(wire: Wire, path: str, upload: str) -> Message:
    with suppress(FileNotFoundError):
        os.unlink(draft_of(path, upload))
    return {}


def save(wire: Wire, path: str, old_size: int, data: bytes = b"") -> Message:
    """`data` is what the file must still hold, followed by what it is to hold."""
    path, before, after = os.path.realpath(path), data[:old_size], data[old_size:]

    def check() -> None:
        with open_plain(path) as file:
            if file.read(old_size + 1) != before:
                raise OSError(errno.EBUSY, "it has been changed since you opened it")

    check()
    old = _replaced(path, True)
    is_own = old and old.st_uid == os.getuid() and old.st_gid in (os.getgid(), *os.getgroups())
    if old and is_own and old.st_nlink == 1 and os.access(os.path.dirname(path), os.W_OK):
        with _dropped_on_failure(draft := draft_of(path)):
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(after)
                file.flush()
                _inherit(file.fileno(), path, old)
                os.fsync(file.fileno())
            check()
            os.rename(draft, path)
    else:  # A new file would lose its owner, its group or its other names.
        _overwrite(path, before, after)
    return {}


def _overwrite(path: str, old: bytes, new: bytes) -> None:
    """A full disk leaves the file as it was.

    What makes it longer is stored first, since NFS reports a full disk only at `fsync`. Where
    writing over old blocks also needs room, as with copy-on-write, the old text is put back.
    """
    with open(path, "r+b", buffering=0) as file:

        def store(data: bytes, offset: int) -> None:
            while offset < len(data):
                offset += os.pwrite(file.fileno(), data[offset:], offset)
            os.fsync(file.fileno())

        try:
            store(new, len(old))
        except OSError:
            file.truncate(len(old))
            raise
        try:
            store(new[: len(old)], 0)
        except OSError as error:
            try:
                file.truncate(len(old))
                store(old, 0)
            except OSError:
                text = (
                    f"{error.strerror}, and the file may be damaged: keep your text and save again"
                )
                raise OSError(errno.EIO, text) from None
            raise
        file.truncate(len(new))
        os.fsync(file.fileno())
