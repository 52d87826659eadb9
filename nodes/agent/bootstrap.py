"""Makes the spool and says where the agent's archive belongs. Sent as text to `python3 -c`.

Arguments: the spool (or nothing), a name for a default spool, and the archive's file name.
"""

import json
import os
import stat
import sys


def private_directory(path: str, mode: int, owner: int) -> None:
    """Whoever can write here can run code as the agent, so nobody else may be able to."""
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
        private_directory(spool, 0o711, uid)
        private_directory(f"{spool}/code", 0o700, login_uid)
    except OSError as error:
        sys.exit(f"cannot make the spool {spool}: {error.strerror}")
    path = f"{spool}/code/{archive}"
    disk = os.statvfs(spool)
    if not os.path.exists(path) and disk.f_blocks and disk.f_bavail * disk.f_frsize < 1024**2:
        sys.exit(f"the disk of {spool} is full")
    found = {"spool": spool, "path": path, "present": os.path.exists(path)}
    print("\n" + json.dumps({**found, "python": sys.executable, "sudo": login_uid != uid}))


if __name__ == "__main__":
    main(*sys.argv[1:])
