"""Confinement by cgroup v1. A job's cgroups lie directly beneath the agent's own."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable, Sequence

from . import cgroupfs, devices
from .base import CgroupBackend, JobCgroup
from .cgroupfs import CgroupPath, read, read_counters, write

CONTROLLERS = ("memory", "cpuset", "cpuacct", "freezer")


def _own_v1_cgroups() -> dict[str, CgroupPath]:
    """Return this process's cgroup for each mounted v1 controller that the agent uses."""
    cgroups = cgroupfs.own_cgroups()
    return {name: cgroups[name] for name in (*CONTROLLERS, "devices", "pids") if name in cgroups}


class CgroupV1(CgroupBackend):
    """The cgroup v1 backend. `parents` has the agent's own cgroup for each controller."""

    kind = "cgroup v1"

    def __init__(self, parents: dict[str, CgroupPath]) -> None:
        self.parents = parents
        self.limits_processes = "pids" in parents and os.access(parents["pids"].directory, os.W_OK)
        self.memory_nodes = read(f"{parents['cpuset'].directory}/cpuset.mems").strip()

    @classmethod
    def detect(cls, probe_name: str) -> CgroupV1 | None:
        """Return this backend if the agent can create v1 cgroups here."""
        parents = _own_v1_cgroups()
        if not parents.keys() >= set(CONTROLLERS):
            return None
        try:
            backend = cls(parents)
            # Devices can be denied only if all are allowed to begin with. Under an allow list, the
            # kernel ignores a denial that a wildcard covers.
            allowed = "devices" in parents and read(f"{parents['devices'].directory}/devices.list")
        except OSError:
            return None
        backend.denies_devices = allowed == "a *:* rwm\n"
        if backend.denies_devices and backend.can_create_cgroup(probe_name, [os.devnull]):
            return backend
        backend.denies_devices = False
        return backend if backend.can_create_cgroup(probe_name) else None

    def job_cgroup(self, name: str) -> JobCgroup:
        return _JobCgroupV1(name, self)


class _JobCgroupV1(JobCgroup):
    """One attempt's cgroups, one in each v1 hierarchy."""

    def __init__(self, name: str, backend: CgroupV1) -> None:
        self.name = name
        self.backend = backend
        self.shared_paths: list[str] = []  # For a step: those of its job's cgroups that it joins.

    @functools.cached_property
    def paths(self) -> dict[str, str]:
        """The cgroup's directory for each controller. Several controllers may share one.

        `create` sets this attribute, so only another process has to search for the directories.
        """
        return {
            controller: parent.find(self.name)
            for controller, parent in self.backend.parents.items()
        }

    def create(self, cpus: list[int], mem_bytes: int, denied_devices: Sequence[str] = ()) -> None:
        parents = self.backend.parents
        denies = denied_devices and self.backend.denies_devices
        used = (*CONTROLLERS, "devices") if denies else CONTROLLERS
        paths = {controller: f"{parents[controller].directory}/{self.name}" for controller in used}
        self._make(paths, ",".join(map(str, cpus)))
        self.restrict(0, [], mem_bytes, denied_devices if denies else ())

    def _make(self, paths: dict[str, str], cpus: str) -> None:
        self.paths = paths
        self.cpus = cpus
        for directory in set(paths.values()):
            with contextlib.suppress(FileExistsError):
                os.mkdir(directory, 0o755)
        write(f"{paths['cpuset']}/cpuset.mems", self.backend.memory_nodes)
        write(f"{paths['cpuset']}/cpuset.cpus", cpus)

    def create_step(self, name: str, may_deny_devices: bool) -> JobCgroup:
        if may_deny_devices and "devices" not in self.paths:  # The job has all of the node's.
            self.paths["devices"] = f"{self.backend.parents['devices'].directory}/{self.name}"
            os.makedirs(self.paths["devices"], 0o755, exist_ok=True)
        with contextlib.suppress(OSError):  # From Linux 5.11 on, it is always so.
            write(f"{self.paths['memory']}/memory.use_hierarchy", 1)
        own = {self.paths[c] for c in ("memory", "cpuset", "freezer", "devices") if c in self.paths}
        step = _JobCgroupV1(name, self.backend)
        step.shared_paths = list(set(self.paths.values()) - own)
        step._make(
            {c: f"{path}/{name}" for c, path in self.paths.items() if path in own}, self.cpus
        )
        return step

    def restrict(self, pid: int, cpus: list[int], mem_bytes: int, denied: Sequence[str]) -> None:
        paths = self.paths
        if cpus:
            write(f"{paths['cpuset']}/cpuset.cpus", ",".join(map(str, cpus)))
        if mem_bytes:
            write(f"{paths['memory']}/memory.limit_in_bytes", mem_bytes)
            try:
                write(f"{paths['memory']}/memory.memsw.limit_in_bytes", mem_bytes)
            except FileNotFoundError:  # The kernel does not account for swap, so allow none.
                write(f"{paths['memory']}/memory.swappiness", 0)
        for major, minor in map(devices.numbers, denied):
            write(f"{paths['devices']}/devices.deny", f"c {major}:{minor} rwm")

    def limit_processes(self, most: int) -> None:
        if self.backend.limits_processes:
            self.paths["pids"] = f"{self.backend.parents['pids'].directory}/{self.name}"
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.paths["pids"], 0o755)
            write(f"{self.paths['pids']}/pids.max", most)

    def reached_process_limit(self) -> bool:
        return "pids" in self.paths and cgroupfs.refused_forks(self.paths["pids"]) > 0

    def enter(self) -> None:
        # Writing 0 to `tasks` avoids a global lock, which costs 10 ms with any other method.
        for directory in {*self.paths.values(), *self.shared_paths}:
            write(f"{directory}/tasks", 0)

    def adopt(self, pid: int, find_marked: Callable[[], list[int]]) -> None:
        for directory in set(self.paths.values()):
            write(f"{directory}/cgroup.procs", pid)

    def pids(self) -> list[int]:
        return cgroupfs.subtree_pids(self.paths["freezer"])

    def cpu_seconds(self) -> float:
        return int(read(f"{self.paths['cpuacct']}/cpuacct.usage")) / 1e9

    def resident_bytes(self) -> int:
        stat = read_counters(f"{self.paths['memory']}/memory.stat")
        return stat["total_rss"] + stat.get("total_shmem", 0)

    def peak_ceiling_bytes(self) -> int:
        return int(read(f"{self.paths['memory']}/memory.max_usage_in_bytes"))

    def over_memory(self) -> bool:
        return read_counters(f"{self.paths['memory']}/memory.oom_control").get("oom_kill", 0) > 0

    def freeze(self) -> None:
        write(f"{self.paths['freezer']}/freezer.state", "FROZEN")

    def resume(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            write(f"{self.paths['freezer']}/freezer.state", "THAWED")
        super().resume()

    def _kill_once(self) -> None:
        # A frozen process cannot fork to escape the signal, but dies only once it is thawed.
        state = f"{self.paths['freezer']}/freezer.state"
        for _ in range(200):
            write(state, "FROZEN")  # Rewritten each time: a fork can leave it FREEZING for good.
            if read(state).strip() == "FROZEN":
                break
            time.sleep(0.001)
        self.send_signal(signal.SIGKILL)
        write(state, "THAWED")

    def remove(self) -> None:
        for directory in set(self.paths.values()):
            cgroupfs.remove(directory)
