"""Confinement by cgroup v1. A job's cgroups lie directly beneath the agent's own."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import time
from collections.abc import Sequence

from .base import Confiner, Enclosure

CONTROLLERS = ("memory", "cpuset", "cpuacct", "freezer")


def _read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read().decode()


def _write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def _field(path: str, name: str) -> int:
    return int(dict(map(str.split, _read(path).splitlines())).get(name, 0))


def own_directories() -> dict[str, str]:
    """For each mounted v1 controller that we use, the directory of this process's cgroup."""
    own = {}
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own.update(dict.fromkeys(controllers.split(","), path))
    found = {}
    for line in _read("/proc/self/mountinfo").splitlines():
        fields = line.split()
        if fields[-3] == "cgroup":
            root, mount_point = fields[3:5]
            for controller in set(fields[-1].split(",")).intersection(CONTROLLERS):
                inside = os.path.relpath(own[controller], root)
                if not inside.startswith(".."):
                    found[controller] = os.path.normpath(f"{mount_point}/{inside}")
    return found


class CgroupV1(Confiner):
    kind = "cgroup v1"

    def __init__(self, parents: dict[str, str]) -> None:
        self.parents = parents
        self.memory_nodes = _read(f"{parents['cpuset']}/cpuset.mems").strip()

    @classmethod
    def detect(cls, probe_name: str) -> CgroupV1 | None:
        parents = own_directories()
        if set(parents) != set(CONTROLLERS):
            return None
        try:
            confiner = cls(parents)
            probe = confiner.enclosure(probe_name)
            try:
                probe.create(sorted(os.sched_getaffinity(0)), 1 << 30)
            finally:
                probe.remove()
        except OSError:
            return None
        return confiner

    def enclosure(self, name: str) -> Enclosure:
        return _Cgroups({c: f"{path}/{name}" for c, path in self.parents.items()}, self)


class _Cgroups(Enclosure):
    def __init__(self, paths: dict[str, str], confiner: CgroupV1) -> None:
        self.memory, self.cpuset, self.cpuacct, self.freezer = (paths[c] for c in CONTROLLERS)
        self.directories = set(paths.values())  # Controllers may share a hierarchy.
        self.memory_nodes = confiner.memory_nodes

    def create(self, cpus: list[int], mem_bytes: int, denied_devices: Sequence[str] = ()) -> None:
        for directory in self.directories:
            with contextlib.suppress(FileExistsError):
                os.mkdir(directory, 0o755)
        _write(f"{self.cpuset}/cpuset.mems", self.memory_nodes)
        _write(f"{self.cpuset}/cpuset.cpus", ",".join(map(str, cpus)))
        _write(f"{self.memory}/memory.limit_in_bytes", mem_bytes)
        try:
            _write(f"{self.memory}/memory.memsw.limit_in_bytes", mem_bytes)
        except FileNotFoundError:  # The kernel does not account for swap, so allow none.
            _write(f"{self.memory}/memory.swappiness", 0)

    def enter(self) -> None:
        # Writing 0 to `tasks` skips a global lock that costs 10 ms by any other way in.
        for directory in self.directories:
            _write(f"{directory}/tasks", 0)

    def pids(self) -> list[int]:
        try:
            return [int(pid) for pid in _read(f"{self.freezer}/cgroup.procs").split()]
        except FileNotFoundError:
            return []

    def cpu_seconds(self) -> float:
        return int(_read(f"{self.cpuacct}/cpuacct.usage")) / 1e9

    def resident_bytes(self) -> int:
        stat = f"{self.memory}/memory.stat"
        return _field(stat, "total_rss") + _field(stat, "total_shmem")

    def peak_ceiling_bytes(self) -> int:
        return int(_read(f"{self.memory}/memory.max_usage_in_bytes"))

    def over_memory(self) -> bool:
        return _field(f"{self.memory}/memory.oom_control", "oom_kill") > 0

    def _kill_once(self) -> None:
        # Frozen processes cannot fork away from the signal, but they die only once thawed.
        state = f"{self.freezer}/freezer.state"
        for _ in range(200):
            _write(state, "FROZEN")  # Rewritten each time: a fork can leave it FREEZING for good.
            if _read(state).strip() == "FROZEN":
                break
            time.sleep(0.001)
        self.send(signal.SIGKILL)
        _write(state, "THAWED")

    def remove(self) -> None:
        for directory in self.directories:
            for _ in range(500):
                try:
                    os.rmdir(directory)
                except OSError as error:
                    if error.errno == errno.EBUSY:  # A dying process has yet to leave.
                        time.sleep(0.01)
                        continue
                break
