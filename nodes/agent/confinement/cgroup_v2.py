"""Confinement by cgroup v2.

A cgroup that enables controllers for its children may hold no process, unless it is the root. So a
daemon that has a delegated scope moves to a leaf in it, and its jobs' cgroups lie beside that leaf:

    fairway-agent-….scope
        fairway-agent        the daemon and its shepherds
        fairway-SPOOL-N      attempt N, with the job's limits
            main             its script, and all else that is in no step
            stepM-K          a step
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Sequence

from . import cgroupfs, devices
from .base import CgroupBackend, JobCgroup
from .cgroupfs import CgroupPath, read, read_counters, write

LEAF = "fairway-agent"
MAIN = "main"


def occupy_scope() -> None:
    """Move this process to a leaf of its cgroup, and enable the controllers that jobs need.

    Call this only in a cgroup that was delegated to this process alone.
    """
    if scope := cgroupfs.own_cgroups().get(cgroupfs.UNIFIED):
        available = read(f"{scope.directory}/cgroup.controllers").split()
        if "memory" in available:
            os.mkdir(f"{scope.directory}/{LEAF}", 0o755)
            write(f"{scope.directory}/{LEAF}/cgroup.procs", 0)
            wanted = (f"+{name}" for name in ("memory", "cpuset", "pids") if name in available)
            write(f"{scope.directory}/cgroup.subtree_control", " ".join(wanted))


class CgroupV2(CgroupBackend):
    """The cgroup v2 backend. Jobs' cgroups are created in `parent`."""

    kind = "cgroup v2"

    def __init__(self, parent: CgroupPath, *, has_cpuset: bool) -> None:
        self.parent = parent
        self.has_cpuset = has_cpuset

    @classmethod
    def detect(cls, probe_name: str) -> CgroupV2 | None:
        """Return this backend if the agent can create v2 cgroups with a memory limit here."""
        parent = cgroupfs.own_cgroups().get(cgroupfs.UNIFIED)
        if not parent:
            return None
        if os.path.basename(parent.directory) == LEAF:
            parent = parent._replace(directory=os.path.dirname(parent.directory))
        try:
            enabled = read(f"{parent.directory}/cgroup.subtree_control").split()
        except OSError:
            return None
        backend = cls(parent, has_cpuset="cpuset" in enabled)
        if "memory" not in enabled or not backend.can_create_cgroup(probe_name):
            return None
        backend.denies_devices = True  # So that the next probe tries to attach a device filter.
        backend.denies_devices = backend.can_create_cgroup(probe_name, [os.devnull])
        return backend

    def job_cgroup(self, name: str) -> JobCgroup:
        return _JobCgroupV2(name, self)


class _JobCgroupV2(JobCgroup):
    """One attempt's v2 cgroup."""

    def __init__(self, name: str, backend: CgroupV2) -> None:
        self.name = name
        self.backend = backend
        self.leaf = MAIN  # Where processes enter. A step's cgroup is itself a leaf.

    @functools.cached_property
    def directory(self) -> str:
        """The cgroup's directory. `create` sets this, so only another process has to search."""
        return self.backend.parent.find(self.name)

    def create(self, cpus: list[int], mem_bytes: int, denied_devices: Sequence[str] = ()) -> None:
        self.directory = f"{self.backend.parent.directory}/{self.name}"
        try:
            os.mkdir(self.directory, 0o755)
        # A killed daemon left it behind, and its device filter must not stay.
        except FileExistsError:
            self.remove()
            os.mkdir(self.directory, 0o755)
        self.restrict(0, cpus, mem_bytes, denied_devices if self.backend.denies_devices else ())
        write(f"{self.directory}/cgroup.subtree_control", "+memory")
        os.mkdir(f"{self.directory}/{MAIN}", 0o755)
        with contextlib.suppress(FileNotFoundError):  # Not in every kernel.
            write(f"{self.directory}/{MAIN}/memory.oom.group", 1)

    def create_step(self, name: str, may_deny_devices: bool) -> JobCgroup:
        if self.backend.has_cpuset:
            write(f"{self.directory}/cgroup.subtree_control", "+cpuset")
        step = _JobCgroupV2(name, self.backend)
        step.directory = f"{self.directory}/{name}"
        step.leaf = "."
        step.cpus = self.cpus
        os.mkdir(step.directory, 0o755)
        return step

    def restrict(self, pid: int, cpus: list[int], mem_bytes: int, denied: Sequence[str]) -> None:
        if cpus:
            self.cpus = cpus
            if self.backend.has_cpuset:
                write(f"{self.directory}/cpuset.cpus", ",".join(map(str, cpus)))
            elif pid:
                os.sched_setaffinity(pid, cpus)
        if mem_bytes:
            write(f"{self.directory}/memory.max", mem_bytes)
            with contextlib.suppress(FileNotFoundError):  # The kernel does not account for swap.
                write(f"{self.directory}/memory.swap.max", 0)
        if denied:
            devices.deny(self.directory, [devices.numbers(path) for path in denied])

    def limit_processes(self, most: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # The controller is not delegated.
            write(f"{self.directory}/pids.max", most)

    def reached_process_limit(self) -> bool:
        return cgroupfs.refused_forks(self.directory) > 0

    def enter(self) -> None:
        self._move_in(0)

    def adopt(self, pid: int, find_marked: Callable[[], list[int]]) -> None:
        self._move_in(pid)

    def _move_in(self, pid: int) -> None:
        write(f"{self.directory}/{self.leaf}/cgroup.procs", pid)
        if not self.backend.has_cpuset:
            os.sched_setaffinity(pid, self.cpus)

    def pids(self) -> list[int]:
        return cgroupfs.subtree_pids(self.directory)

    def cpu_seconds(self) -> float:
        return read_counters(f"{self.directory}/cpu.stat")["usage_usec"] / 1e6

    def resident_bytes(self) -> int:
        stat = read_counters(f"{self.directory}/memory.stat")
        return stat["anon"] + stat["shmem"]

    def peak_ceiling_bytes(self) -> int | None:
        try:
            return int(read(f"{self.directory}/memory.peak"))
        except FileNotFoundError:  # Before Linux 5.19.
            return None

    def over_memory(self) -> bool:
        return read_counters(f"{self.directory}/{self.leaf}/memory.events").get("oom_kill", 0) > 0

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
        # Linux before 5.14 has no cgroup.kill. Frozen processes cannot fork, and in v2 they can be
        # killed.
        except OSError:
            self._set_frozen(True)
            self.send_signal(signal.SIGKILL)
            self._set_frozen(False)

    def remove(self) -> None:
        cgroupfs.remove(self.directory)
