"""The file operations that create and change files.

New content is written to a draft file, which is renamed once it is complete.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..protocol import Message
from . import DRAFT_PREFIX
from .opening import open_regular
from .responder import Responder

SYNC_BYTES = 32 * 1024**2  # An upload is synced this often, so that no single sync takes long.


def make(responder: Responder, path: str, kind: str) -> Message:
    """Create an empty `file` or `directory`."""
    if kind == "directory":
        os.mkdir(path)
    else:
        open(path, "xb").close()
    return {"path": path}


def draft_path(path: str, name: str = "") -> str:
    """Return the path of a draft beside `path`. Without an id in `name`, a random one is used."""
    return os.path.join(os.path.dirname(path), DRAFT_PREFIX + (name or os.urandom(16).hex()))


@contextmanager
def _deleted_on_failure(draft: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        with suppress(OSError):
            os.unlink(draft)
        raise


def _check_destination(path: str, replace: bool) -> os.stat_result | None:
    """Check that `path` may be written, and return the status of the regular file there, if any."""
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


def _copy_permissions(file: int, path: str, old: os.stat_result) -> None:
    """Give an open draft the group, mode and extended attributes of the file that it replaces."""
    mode = stat.S_IMODE(old.st_mode) & 0o777
    try:
        os.fchown(file, -1, old.st_gid)
    # The draft keeps another group, which gets no more rights than everyone else had.
    except OSError:
        mode &= ~0o070 | (mode << 3)
    with suppress(OSError):
        # Drop the ACL that the draft got from its directory.
        os.removexattr(file, "system.posix_acl_access")
    with suppress(OSError):
        for name in os.listxattr(path):
            with suppress(OSError):
                os.setxattr(file, name, os.getxattr(path, name))
    with suppress(PermissionError):  # Some file systems have no modes.
        os.fchmod(file, mode)


def write(
    responder: Responder,
    path: str,
    upload: str,
    offset: int,
    size: int,
    replace: bool,
    data: bytes = b"",
) -> Message:
    """Write one chunk of an upload of `size` bytes, and publish the file after the last one.

    A chunk may be sent again, but must not leave a gap.
    """
    draft = draft_path(path, upload)
    end = offset + len(data)
    with _deleted_on_failure(draft):
        old = _check_destination(path, replace)
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        if not offset:
            discard(responder, path, upload)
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
                    _copy_permissions(file.fileno(), path, old)
            if end == size or end // SYNC_BYTES != offset // SYNC_BYTES:
                os.fsync(file.fileno())
        if end == size:
            _publish(draft, path, replace)
    return {"path": path}


def _publish(draft: str, path: str, replace: bool) -> None:
    if not replace:
        try:
            os.link(draft, path)  # Unlike a rename, it fails if the name has just been taken.
            os.unlink(draft)
            return
        except OSError:  # The name is taken, or the file system has no hard links.
            _check_destination(path, replace=False)
    os.rename(draft, path)


def discard(responder: Responder, path: str, upload: str) -> Message:
    """Delete the draft of an upload."""
    with suppress(FileNotFoundError):
        os.unlink(draft_path(path, upload))
    return {}


def save(responder: Responder, path: str, old_size: int, data: bytes = b"") -> Message:
    """Replace a file's content from the editor, unless the file has changed since it was read.

    `data` is the `old_size` bytes that the file must still hold, followed by the new content.
    """
    path = os.path.realpath(path)
    before = data[:old_size]
    after = data[old_size:]

    def check() -> None:
        with open_regular(path) as file:
            if file.read(old_size + 1) != before:
                raise OSError(errno.EBUSY, "it has been changed since you opened it")

    check()
    old = _check_destination(path, replace=True)
    is_own = old and old.st_uid == os.getuid() and old.st_gid in (os.getgid(), *os.getgroups())
    if old and is_own and old.st_nlink == 1 and os.access(os.path.dirname(path), os.W_OK):
        draft = draft_path(path)
        with _deleted_on_failure(draft):
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(after)
                file.flush()
                _copy_permissions(file.fileno(), path, old)
                os.fsync(file.fileno())
            check()
            os.rename(draft, path)
    else:  # A new file would lose its owner, its group or its other names.
        _overwrite(path, before, after)
    return {}


def _overwrite(path: str, old: bytes, new: bytes) -> None:
    """Rewrite a file in place, in such a way that a full disk leaves it as it was.

    The part beyond the old end is stored first, since NFS reports a full disk only at `fsync`.
    Where overwriting old blocks also needs disk space, as with copy-on-write, a failure puts the
    old content back.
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
