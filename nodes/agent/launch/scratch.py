"""An attempt's two private directories: TMPDIR, and one beside it for the script and node lists."""

from __future__ import annotations

import contextlib
import os
import stat

from ..util.accounts import Account

CLEAN_UP_SECONDS = 3600
# rm alone fails on a directory that the job made read-only.
_EMPTY = 'chmod -R u+rwX -- "$1"; rm -rf --one-file-system -- "$1"'


def make(tmpdir: str, jobdir: str, account: Account, shared: bool) -> None:
    """If `shared`, another of the job's nodes may have made TMPDIR, on a file system of both."""
    root = os.path.dirname(tmpdir)
    if not os.path.isdir(root):
        os.makedirs(root, mode=0o755, exist_ok=True)
    # Where anyone may write, the user makes them: a shared file system may squash root.
    open_to_all = os.stat(root).st_mode & stat.S_IWOTH
    with account.borrowed() if open_to_all else contextlib.nullcontext():
        for path in (tmpdir, jobdir):
            try:
                os.mkdir(path, 0o700)
            except FileExistsError:
                found = os.lstat(path)
                is_own = found.st_uid == account.uid or not open_to_all
                if not (shared and is_own and stat.S_ISDIR(found.st_mode)):
                    raise
            if not open_to_all:
                os.chown(path, account.uid, account.gid, follow_symlinks=False)


def hold(*paths: str) -> list[int]:
    """Descriptors of directories. Removing one then leaves the wait for the disk to its closing."""
    held = []
    for path in paths:
        with contextlib.suppress(OSError):
            held.append(os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW))
    return held


def remove(tmpdir: str, jobdir: str, account: Account, job_files: list[str]) -> None:
    """Remove both directories. Their contents are touched with the user's rights alone."""
    with account.borrowed():
        for name in job_files:
            with contextlib.suppress(OSError):
                os.unlink(f"{jobdir}/{name}")
    for path in (jobdir,) if _is_first_nodes(tmpdir, jobdir, account) else (tmpdir, jobdir):
        if not _removed(path):
            empty(path, account)
            _removed(path)


def _is_first_nodes(tmpdir: str, jobdir: str, account: Account) -> bool:
    """In a shared root, the job's first node may have yet to stage TMPDIR out, or be keeping it."""
    try:
        return jobdir != f"{tmpdir}.job" and os.lstat(f"{tmpdir}.job").st_uid == account.uid
    except OSError:
        return False


def _removed(path: str) -> bool:
    try:
        os.rmdir(path)
    except OSError:
        return not os.path.lexists(path)
    return True


def empty(path: str, account: Account) -> None:
    def action() -> None:
        if os.path.islink(path):
            os.unlink(path)
        else:
            os.execve("/bin/sh", ["sh", "-c", _EMPTY, "sh", path], {"PATH": "/usr/bin:/bin"})

    account.run(action, CLEAN_UP_SECONDS)
