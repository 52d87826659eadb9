"""Confinement by cgroup v1. A job's cgroups lie directly beneath the agent's own."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import time
from collections.abc import Sequence

from . import cgroupfs, devices
from .base import CgroupBackend, JobCgroup
from .cgroupfs import Place, counters, read, write

CONTROLLERS = ("memory", "cpuset", "cpuacct", "freezer")


def own_places() -> dict[str, Place]:
    """For each mounted v1 controller that we use, this process's cgroup."""
    places = cgroupfs.own_places()
    return {name: places[name] for name in (*CONTROLLERS, "devices", "pids") if name in places}


class CgroupV1(CgroupBackend):
    kind = "cgroup v1"

    def __init__(self, parents: dict[str, Place]) -> None:
        self.parents = parents
        self.limits_processes = "pids" in parents and os.access(parents["pids"].directory, os.W_OK)
        self.memory_nodes = read(f"{parents['cpuset'].directory}/cpuset.mems").strip()

    @classmethod
    def detect(cls, probe_name: str) -> CgroupV1 | None:
        parents = own_places()
        if not parents.keys() >= set(CONTROLLERS):
            return None
        try:
            cgroup_backend = cls(parents)
            # Under a list of allowed devices, the kernel ignores a denial that a wildcard covers.
            allowed = "devices" in parents and read(f"{parents['devices'].directory}/devices.list")
        except OSError:
            return None
        cgroup_backend.denies_devices = allowed == "a *:* rwm\n"
        if cgroup_backend.denies_devices and cgroup_backend.passes_trial(probe_name, [os.devnull]):
            return cgroup_backend
        cgroup_backend.denies_devices = False
        return cgroup_backend if cgroup_backend.passes_trial(probe_name) else None

    def job_cgroup(self, name: str) -> JobCgroup:
        return _Cgroups(name, self)


class _Cgroups(JobCgroup):
    def __init__(self, name: str, cgroup_backend: CgroupV1) -> None:
        self.name, self.cgroup_backend = name, cgroup_backend

    @functools.cached_property
    def paths(self) -> dict[str, str]:
        """By controller, some of which may share one. Looked for only if not created here."""
        return {c: parent.find(self.name) for c, parent in self.cgroup_backend.parents.items()}

    def create(self, cpus: list[int], mem_bytes: int, denied_devices: Sequence[str] = ()) -> None:
        parents = self.cgroup_backend.parents
        denies = denied_devices and self.cgroup_backend.denies_devices
        used = (*CONTROLLERS, "devices") if denies else CONTROLLERS
        self.paths = paths = {c: f"{parents[c].directory}/{self.name}" for c in used}
        for directory in set(paths.values()):
            with contextlib.suppress(FileExistsError):
                os.mkdir(directory, 0o755)
        write(f"{paths['cpuset']}/cpuset.mems", self.cgroup_backend.memory_nodes)
        write(f"{paths['cpuset']}/cpuset.cpus", ",".join(map(str, cpus)))
        write(f"{paths['memory']}/memory.limit_in_bytes", mem_bytes)
        try:
            write(f"{paths['memory']}/memory.memsw.limit_in_bytes", mem_bytes)
        except FileNotFoundError:  # The kernel does not account for swap, so allow none.
            write(f"{paths['memory']}/memory.swappiness", 0)
        if denies:
            for major, minor in map(devices.numbers, denied_devices):
                write(f"{paths['devices']}/devices.deny", f"c {major}:{minor} rwm")

    def limit_processes(self, most: int) -> None:
        if self.cgroup_backend.limits_processes:
            self.paths["pids"] = f"{self.cgroup_backend.parents['pids'].directory}/{self.name}"
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.paths["pids"], 0o755)
            write(f"{self.paths['pids']}/pids.max", most)

    def reached_process_limit(self) -> bool:
        return "pids" in self.paths and cgroupfs.refused_forks(self.paths["pids"]) > 0

    def enter(self) -> None:
        # Writing 0 to `tasks` skips a global lock that costs 10 ms by any other way in.
        for directory in set(self.paths.values()):
            write(f"{directory}/tasks", 0)

    def pids(self) -> list[int]:
        return cgroupfs.members(self.paths["freezer"])

    def cpu_seconds(self) -> float:
        return int(read(f"{self.paths['cpuacct']}/cpuacct.usage")) / 1e9

    def resident_bytes(self) -> int:
        stat = counters(f"{self.paths['memory']}/memory.stat")
        return stat["total_rss"] + stat.get("total_shmem", 0)

    def peak_ceiling_bytes(self) -> int:
        return int(read(f"{self.paths['memory']}/memory.max_usage_in_bytes"))

    def over_memory(self) -> bool:
        return counters(f"{self.paths['memory']}/memory.oom_control").get("oom_kill", 0) > 0

    def freeze(self) -> None:
        write(f"{self.paths['freezer']}/freezer.state", "FROZEN")

    def resume(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            write(f"{self.paths['freezer']}/freezer.state", "THAWED")
        super().resume()

    def _kill_once(self) -> None:
        # Frozen processes cannot fork away from the signal, but they die only once thawed.
        state = f"{self.paths['freezer']}/freezer.state"
        for _ in range(200):
            write(state, "FROZEN")  # Rewritten each time: a fork can leave it FREEZING for good.
            if read(state).strip() == "FROZEN":
                break
            time.sleep(0.001)
        self.send(signal.SIGKILL)
        write(state, "THAWED")

    def remove(self) -> None:
        for directory in set(self.paths.values()):
            cgroupfs.remove(directory)
