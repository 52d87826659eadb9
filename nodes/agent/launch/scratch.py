"""Creating and removing an attempt's private directories.

`tmpdir` is the job's TMPDIR. `jobdir` is beside it, and holds the script and the node lists. A job
with a private /tmp has a third for that.
"""

from __future__ import annotations

import contextlib
import os
import stat

from ..util.accounts import Account

CLEAN_UP_SECONDS = 3600
# rm alone fails on a directory that the job made read-only.
_REMOVE_SCRIPT = 'chmod -R u+rwX -- "$1"; rm -rf --one-file-system -- "$1"'


def private_tmp(jobdir: str) -> str:
    return f"{jobdir}.tmp"


def make(
    tmpdir: str, jobdir: str, account: Account, shared: bool, has_private_tmp: bool = False
) -> None:
    """Create the directories for the account.

    If `shared`, they may already exist: another of the job's nodes may have created TMPDIR on a
    file system that both nodes mount.
    """
    root = os.path.dirname(tmpdir)
    if not os.path.isdir(root):
        os.makedirs(root, mode=0o755, exist_ok=True)
    # In a world-writable directory they are created as the user, since a shared file system may
    # squash root.
    is_world_writable = os.stat(root).st_mode & stat.S_IWOTH
    with account.impersonate() if is_world_writable else contextlib.nullcontext():
        for path in (tmpdir, jobdir, *[private_tmp(jobdir)] * has_private_tmp):
            try:
                os.mkdir(path, 0o700)
            except FileExistsError:
                status = os.lstat(path)
                is_own = status.st_uid == account.uid or not is_world_writable
                if not (shared and is_own and stat.S_ISDIR(status.st_mode)):
                    raise
            if not is_world_writable:
                os.chown(path, account.uid, account.gid, follow_symlinks=False)


def open_directories(*paths: str) -> list[int]:
    """Open directories, and return the descriptors.

    Removing an open directory is quick, because the wait for the disk moves to when it is closed.
    """
    held = []
    for path in paths:
        with contextlib.suppress(OSError):
            held.append(os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW))
    return held


def remove(tmpdir: str, jobdir: str, account: Account) -> None:
    """Remove the directories. Their contents are touched with the user's rights alone."""
    used = remove_if_unused(tmpdir, jobdir, account, [])
    if not _try_rmdir(private_tmp(jobdir)):
        used.append(private_tmp(jobdir))
    for path in used:
        remove_as_user(path, account)
        _try_rmdir(path)


def remove_if_unused(tmpdir: str, jobdir: str, account: Account, job_files: list[str]) -> list[str]:
    """Remove each directory that has only the agent's `job_files`, and return the others."""
    with account.impersonate():
        for name in job_files:
            with contextlib.suppress(OSError):
                os.unlink(f"{jobdir}/{name}")
    paths = [jobdir] if _is_used_by_first_node(tmpdir, jobdir, account) else [tmpdir, jobdir]
    return [path for path in paths if not _try_rmdir(path)]


def _is_used_by_first_node(tmpdir: str, jobdir: str, account: Account) -> bool:
    """Return whether TMPDIR is shared with the job's first node, and so must stay.

    That node may not have staged it out yet, or may be keeping it after a failed stage-out.
    """
    try:
        return jobdir != f"{tmpdir}.job" and os.lstat(f"{tmpdir}.job").st_uid == account.uid
    except OSError:
        return False


def _try_rmdir(path: str) -> bool:
    try:
        os.rmdir(path)
    except OSError:
        return not os.path.lexists(path)
    return True


def remove_as_user(path: str, account: Account) -> None:
    """Delete a directory's contents as the user, and the directory too if the user may."""

    def action() -> None:
        if os.path.islink(path):
            os.unlink(path)
        else:
            os.execve(
                "/bin/sh", ["sh", "-c", _REMOVE_SCRIPT, "sh", path], {"PATH": "/usr/bin:/bin"}
            )

    account.run(action, CLEAN_UP_SECONDS)
