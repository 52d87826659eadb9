"""Access to the cgroup file systems, as far as it is the same for v1 and v2."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from typing import NamedTuple

from ..util import rawfiles

UNIFIED = ""  # The v2 hierarchy, which /proc/self/cgroup lists with no controller.
_GONE = (errno.ENOENT, errno.ENODEV)


class CgroupPath(NamedTuple):
    """A cgroup's directory, and the mount point of its hierarchy."""

    directory: str
    mount_point: str

    def find(self, name: str) -> str:
        """Return the directory of the cgroup `name`, beneath this cgroup or anywhere else.

        An earlier daemon may have created it in another scope. The name contains the spool's id, so
        any cgroup of that name is this agent's.
        """
        beneath = f"{self.directory}/{name}"
        if not os.path.isdir(beneath):
            for parent, names, _ in os.walk(self.mount_point):
                if name in names:
                    return f"{parent}/{name}"
        return beneath


def own_cgroups() -> dict[str, CgroupPath]:
    """Return this process's cgroup for each mounted v1 controller, and for UNIFIED."""
    paths = {}
    for line in read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    cgroups = {}
    for line in read("/proc/self/mountinfo").splitlines():
        fields = line.split(" ")
        root, mount_point = fields[3:5]
        kind, _, options = fields[-3:]
        mounted = {"cgroup": options.split(","), "cgroup2": [UNIFIED]}.get(kind, [])
        for controller in paths.keys() & mounted:
            inside = os.path.relpath(paths[controller], root)
            # Skip a cgroup that lies outside the mount, or outside the cgroup namespace.
            if not inside.startswith("..") and not paths[controller].startswith("/.."):
                cgroups[controller] = CgroupPath(
                    os.path.normpath(f"{mount_point}/{inside}"), mount_point
                )
    return cgroups


def read(path: str) -> str:
    return os.fsdecode(rawfiles.read(path))


def write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def read_counters(path: str) -> dict[str, int]:
    """Parse a file whose lines each have a name and a number."""
    return {name: int(value) for name, value in map(str.split, read(path).splitlines())}


def refused_forks(directory: str) -> int:
    """Return how many forks the cgroup's limit on processes has refused."""
    try:
        return read_counters(f"{directory}/pids.events")["max"]
    except FileNotFoundError:
        return 0


def is_gone(error: OSError) -> bool:
    """Return whether an error means that the cgroup no longer exists.

    systemd removes the cgroups of a scope as soon as its last process has ended.
    """
    return error.errno in _GONE


def member_pids(directory: str) -> list[int]:
    try:
        return [int(pid) for pid in read(f"{directory}/cgroup.procs").split()]
    except OSError as error:
        # A threaded cgroup lists no processes; the cgroup above it has them.
        if is_gone(error) or error.errno == errno.EOPNOTSUPP:
            return []
        raise


def subtree(directory: str) -> list[str]:
    """Return a cgroup and those inside it, innermost first."""
    with contextlib.suppress(OSError):
        if os.stat(directory).st_nlink == 2:  # It has no directory in it, and listing it is slow.
            return [directory]
    return [path for path, _, _ in os.walk(directory, topdown=False)]


def subtree_pids(directory: str) -> list[int]:
    return [pid for path in subtree(directory) for pid in member_pids(path)]


def remove(directory: str) -> None:
    """Remove a cgroup if it is there, waiting for dying processes to leave it."""
    for _ in range(500):
        try:
            for path in subtree(directory):
                os.rmdir(path)
            return
        except OSError as error:
            if error.errno != errno.EBUSY:
                return
        time.sleep(0.01)
