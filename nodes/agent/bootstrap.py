"""Creates the spool, and prints as JSON where the agent's archive belongs.

This file is sent as text to `python3 -c` before the archive is on the node, so it can import
nothing from the agent. Its arguments are the spool's path (empty for the default), a name for a
default spool, and the archive's file name.
"""

import json
import os
import stat
import sys


def ensure_private_directory(path: str, mode: int, owner: int) -> None:
    """Create a directory if it is missing, and exit unless only `owner` or root can write to it.

    Whoever can write there can run code as the agent.
    """
    if not os.path.isdir(path):
        os.makedirs(path, mode=mode, exist_ok=True)
        os.chown(path, owner, -1)
    for status in (os.lstat(path), os.stat(path)):
        writable = not stat.S_ISLNK(status.st_mode) and status.st_mode & 0o022
        if status.st_uid not in (0, owner) or writable:
            sys.exit(f"{path} must belong to the agent's account, and be writable by no other")


def main(spool: str, name: str, archive: str) -> None:
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit("the agent needs Python 3.9 or later")
    uid = os.getuid()
    login_uid = int(os.environ.get("FAIRWAY_LOGIN_UID", uid))
    if not spool:
        spool = f"/var/spool/fairway/{name}" if uid == 0 else f"/var/tmp/fairway-{uid}-{name}"
    os.umask(0o022)
    try:
        ensure_private_directory(spool, 0o711, uid)
        ensure_private_directory(f"{spool}/code", 0o700, login_uid)
    except OSError as error:
        sys.exit(f"cannot make the spool {spool}: {error.strerror}")
    path = f"{spool}/code/{archive}"
    disk = os.statvfs(spool)
    if not os.path.exists(path) and disk.f_blocks and disk.f_bavail * disk.f_frsize < 1024**2:
        sys.exit(f"the disk of {spool} is full")
    answer = {
        "spool": spool,
        "path": path,
        "present": os.path.exists(path),
        "python": sys.executable,
        "sudo": login_uid != uid,
    }
    print("\n" + json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
