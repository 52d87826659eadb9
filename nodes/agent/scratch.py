"""An attempt's two private directories: TMPDIR, and one beside it for the script and node lists."""

from __future__ import annotations

import contextlib
import os
import stat

from .accounts import Account

CLEAN_UP_SECONDS = 3600
# rm alone fails on a directory that the job made read-only.
_EMPTY = 'chmod -R u+rwX -- "$1"; rm -rf --one-file-system -- "$1"'


def job_directory(tmpdir: str) -> str:
    return f"{tmpdir}.job"


def make(tmpdir: str, account: Account) -> None:
    root = os.path.dirname(tmpdir)
    if not os.path.isdir(root):
        os.makedirs(root, mode=0o755, exist_ok=True)
    # Where anyone may write, the user makes them: a shared file system may squash root.
    open_to_all = os.stat(root).st_mode & stat.S_IWOTH
    for path in (tmpdir, job_directory(tmpdir)):
        if open_to_all:
            with account.borrowed():
                os.mkdir(path, 0o700)
        else:
            os.mkdir(path, 0o700)
            os.chown(path, account.uid, account.gid, follow_symlinks=False)


def remove(tmpdir: str, account: Account, job_files: list[str]) -> None:
    """Remove both directories. Their contents are touched with the user's rights alone."""
    jobdir = job_directory(tmpdir)
    with account.borrowed():
        for name in job_files:
            with contextlib.suppress(OSError):
                os.unlink(f"{jobdir}/{name}")
    for path in (tmpdir, jobdir):
        if not _removed(path):
            _empty(path, account)
            _removed(path)


def _removed(path: str) -> bool:
    with contextlib.suppress(OSError):
        os.rmdir(path)
    return not os.path.lexists(path)


def _empty(path: str, account: Account) -> None:
    def action() -> None:
        if os.path.islink(path):
            os.unlink(path)
        else:
            os.execve("/bin/sh", ["sh", "-c", _EMPTY, "sh", path], {"PATH": "/usr/bin:/bin"})

    account.run(action, CLEAN_UP_SECONDS)
