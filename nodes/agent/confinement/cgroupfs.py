"""The cgroup file systems, in what their two versions have in common."""

from __future__ import annotations

import errno
import os
import time
from typing import NamedTuple

from ..util import rawfiles

UNIFIED = ""  # The v2 hierarchy, which /proc/self/cgroup lists with no controller.
_GONE = (errno.ENOENT, errno.ENODEV)


class Place(NamedTuple):
    """A cgroup's directory, and the top of its hierarchy."""

    directory: str
    mount_point: str

    def find(self, name: str) -> str:
        """The cgroup of that name: beneath this one, or wherever an earlier daemon made it.

        A name holds the spool's id, so the cgroup that has it is ours.
        """
        beneath = f"{self.directory}/{name}"
        if not os.path.isdir(beneath):
            for parent, names, _ in os.walk(self.mount_point):
                if name in names:
                    return f"{parent}/{name}"
        return beneath


def own_places() -> dict[str, Place]:
    """This process's cgroup, for each mounted v1 controller and for UNIFIED."""
    own = {}
    for line in read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own.update(dict.fromkeys(controllers.split(","), path))
    found = {}
    for line in read("/proc/self/mountinfo").splitlines():
        fields = line.split(" ")
        (root, mount_point), (kind, _, options) = fields[3:5], fields[-3:]
        mounted = {"cgroup": options.split(","), "cgroup2": [UNIFIED]}.get(kind, [])
        for controller in own.keys() & mounted:
            inside = os.path.relpath(own[controller], root)
            # Either is outside what we can see: of the mount, or of the cgroup namespace.
            if not inside.startswith("..") and not own[controller].startswith("/.."):
                found[controller] = Place(os.path.normpath(f"{mount_point}/{inside}"), mount_point)
    return found


def read(path: str) -> str:
    return os.fsdecode(rawfiles.read(path))


def write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def counters(path: str) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, read(path).splitlines())}


def refused_forks(directory: str) -> int:
    try:
        return counters(f"{directory}/pids.events")["max"]
    except FileNotFoundError:
        return 0


def is_gone(error: OSError) -> bool:
    """systemd removes the cgroups of a scope as soon as its last process has ended."""
    return error.errno in _GONE


def members(directory: str) -> list[int]:
    try:
        return [int(pid) for pid in read(f"{directory}/cgroup.procs").split()]
    except OSError as error:
        # A threaded cgroup lists no processes; the cgroup above it has them.
        if is_gone(error) or error.errno == errno.EOPNOTSUPP:
            return []
        raise


def subtree(directory: str) -> list[str]:
    """A cgroup and those that a privileged job has made inside it, innermost first."""
    return [path for path, _, _ in os.walk(directory, topdown=False)]


def remove(directory: str) -> None:
    """Remove a cgroup if it is there, waiting for dying processes to leave it."""
    doomed = [directory]
    for _ in range(500):
        try:
            for path in doomed:
                os.rmdir(path)
            return
        except OSError as error:
            if error.errno != errno.EBUSY:
                return
        time.sleep(0.01)
        doomed = subtree(directory)
