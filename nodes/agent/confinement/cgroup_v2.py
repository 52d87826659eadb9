"""Confinement by cgroup v2.

A cgroup that hands controllers to its children may hold no process, unless it is the root. So a
daemon that has a delegated scope moves to a leaf in it, and its jobs lie beside that leaf:

    fairway-agent-….scope
        fairway-agent        the daemon and its shepherds
        fairway-SPOOL-N      attempt N
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Sequence

from . import cgroupfs, devices
from .base import CgroupBackend, JobCgroup
from .cgroupfs import Place, counters, read, write

LEAF = "fairway-agent"


def occupy_scope() -> None:
    """Make this process's cgroup ready for jobs. Only for one that was delegated to it alone."""
    if scope := cgroupfs.own_places().get(cgroupfs.UNIFIED):
        offered = read(f"{scope.directory}/cgroup.controllers").split()
        if "memory" in offered:
            os.mkdir(f"{scope.directory}/{LEAF}", 0o755)
            write(f"{scope.directory}/{LEAF}/cgroup.procs", 0)
            wanted = (f"+{name}" for name in ("memory", "cpuset", "pids") if name in offered)
            write(f"{scope.directory}/cgroup.subtree_control", " ".join(wanted))


class CgroupV2(CgroupBackend):
    kind = "cgroup v2"

    def __init__(self, parent: Place, *, has_cpuset: bool) -> None:
        self.parent, self.has_cpuset = parent, has_cpuset

    @classmethod
    def detect(cls, probe_name: str) -> CgroupV2 | None:
        if not (parent := cgroupfs.own_places().get(cgroupfs.UNIFIED)):
            return None
        if os.path.basename(parent.directory) == LEAF:
            parent = parent._replace(directory=os.path.dirname(parent.directory))
        try:
            handed_down = read(f"{parent.directory}/cgroup.subtree_control").split()
        except OSError:
            return None
        cgroup_backend = cls(parent, has_cpuset="cpuset" in handed_down)
        if "memory" not in handed_down or not cgroup_backend.passes_trial(probe_name):
            return None
        cgroup_backend.denies_devices = True
        cgroup_backend.denies_devices = cgroup_backend.passes_trial(probe_name, [os.devnull])
        return cgroup_backend

    def job_cgroup(self, name: str) -> JobCgroup:
        return _Cgroup(name, self)


class _Cgroup(JobCgroup):
    def __init__(self, name: str, cgroup_backend: CgroupV2) -> None:
        self.name, self.cgroup_backend = name, cgroup_backend

    @functools.cached_property
    def directory(self) -> str:
        """Looked for only if this process has not created it."""
        return self.cgroup_backend.parent.find(self.name)

    def create(self, cpus: list[int], mem_bytes: int, denied_devices: Sequence[str] = ()) -> None:
        self.directory, self.cpus = f"{self.cgroup_backend.parent.directory}/{self.name}", cpus
        try:
            os.mkdir(self.directory, 0o755)
        except FileExistsError:  # Left by a daemon that was killed; its filter must not stay.
            self.remove()
            os.mkdir(self.directory, 0o755)
        if self.cgroup_backend.has_cpuset:
            write(f"{self.directory}/cpuset.cpus", ",".join(map(str, cpus)))
        write(f"{self.directory}/memory.max", mem_bytes)
        for name, value in (("swap.max", 0), ("oom.group", 1)):
            with contextlib.suppress(FileNotFoundError):  # Not in every kernel.
                write(f"{self.directory}/memory.{name}", value)
        if denied_devices and self.cgroup_backend.denies_devices:
            devices.deny(self.directory, [devices.numbers(path) for path in denied_devices])

    def limit_processes(self, most: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # The controller is not delegated.
            write(f"{self.directory}/pids.max", most)

    def reached_process_limit(self) -> bool:
        return cgroupfs.refused_forks(self.directory) > 0

    def enter(self) -> None:
        write(f"{self.directory}/cgroup.procs", 0)
        if not self.cgroup_backend.has_cpuset:
            os.sched_setaffinity(0, self.cpus)

    def pids(self) -> list[int]:
        return [pid for path in cgroupfs.subtree(self.directory) for pid in cgroupfs.members(path)]

    def cpu_seconds(self) -> float:
        return counters(f"{self.directory}/cpu.stat")["usage_usec"] / 1e6

    def resident_bytes(self) -> int:
        stat = counters(f"{self.directory}/memory.stat")
        return stat["anon"] + stat["shmem"]

    def peak_ceiling_bytes(self) -> int | None:
        try:
            return int(read(f"{self.directory}/memory.peak"))
        except FileNotFoundError:  # Before Linux 5.19.
            return None

    def over_memory(self) -> bool:
        return counters(f"{self.directory}/memory.events").get("oom_kill", 0) > 0

    def freeze(self) -> None:
        self.suspend()
        self._set_frozen(True)

    def resume(self) -> None:
        self._set_frozen(False)
        super().resume()

    def _set_frozen(self, is_frozen: bool) -> None:
        with contextlib.suppress(OSError):  # Before Linux 5.2.
            write(f"{self.directory}/cgroup.freeze", int(is_frozen))

    def _kill_once(self) -> None:
        try:
            write(f"{self.directory}/cgroup.kill", 1)
        except OSError:  # Before Linux 5.14. Frozen processes cannot fork, and here they can die.
            self._set_frozen(True)
            self.send(signal.SIGKILL)
            self._set_frozen(False)

    def remove(self) -> None:
        cgroupfs.remove(self.directory)
