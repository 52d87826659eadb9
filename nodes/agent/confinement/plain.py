"""Confinement without cgroups: CPU affinity, and polling of memory and process counts.

The shepherd is a subreaper, so even a process that forks twice stays its descendant. A job can
widen its own affinity, and can exceed either limit between two polls.
"""

from __future__ import annotations

import math
import mmap
import os
import resource
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .base import CgroupBackend, JobCgroup, descendants, total_memory

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
Status = list[bytes]  # The fields of /proc/PID/stat, from the state on.
_STATE = 0
_PARENT = 1
_TICKS = slice(11, 15)  # User and system time, of the process and of its reaped children.
_CHILDRENS_TICKS = slice(13, 15)
_THREADS = 17
_START_TICK = 19
_SLOT = struct.Struct("qqq")  # One `_Entry`.
_SLOTS = 128
_MAX_PIDS_PER_TICK = 10_000  # More pids than the kernel gives out in one clock tick.


class Plain(CgroupBackend):
    """The backend for a node on which the agent can create no cgroups."""

    kind = "none"

    def job_cgroup(self, name: str) -> JobCgroup:
        return _Descendants()


def _status(pid: int) -> Status:
    """Return the fields of a process's stat file, or an empty list if the process has gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def _processes_by_parent() -> dict[int, dict[int, Status]]:
    """Return the status of every process, grouped by the pid of its parent."""
    children: dict[int, dict[int, Status]] = defaultdict(dict)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if status := _status(pid):
            children[int(status[_PARENT])][pid] = status
    return children


def _proportional_bytes(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/smaps_rollup") as lines:
            return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))
    except OSError:
        return total_memory([pid]).resident_bytes


def _ticks(processes: dict[int, Status]) -> int:
    return sum(sum(map(int, status[_TICKS])) for status in processes.values())


def _reaped_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class _Entry(NamedTuple):
    """A process that has called `enter`. Entries sort from the oldest to the newest."""

    start_tick: int
    pid: int
    earlier_ticks: int  # The CPU time of the children that the shepherd had reaped by then.


def _is_older(start_tick: int, pid: int, entry: _Entry) -> bool:
    """Return whether a process started before the entry's process.

    Start times are known only to a tick. Within one tick, pids rise unless they wrap around.
    """
    return start_tick < entry.start_tick or (
        start_tick == entry.start_tick and 0 < entry.pid - pid < _MAX_PIDS_PER_TICK
    )


class _Descendants(JobCgroup):
    """An attempt's processes, taken to be the shepherd's descendants.

    Processes that are older than the first one to call `enter`, such as a prolog's, are left out.
    """

    def __init__(self) -> None:
        # Memory that is shared with the children. Processes that enter at the same time use
        # different slots, so they need no lock.
        self.slots: mmap.mmap | None = None
        self.max_processes = math.inf
        self.had_too_many = False
        self.find_marked: Callable[[], list[int]] | None = None  # Set once a process is adopted.
        # The CPU time of adopted processes: of those last seen, and of all that have ended.
        self.adopted_ticks = self.ended_adopted_ticks = 0

    def create(self, cpus: list[int], mem_bytes: int, denied_devices: Sequence[str] = ()) -> None:
        self.cpus = cpus
        self.mem_bytes: float = mem_bytes
        self.slots = mmap.mmap(-1, _SLOTS * _SLOT.size)
        # The CPU time of this shepherd's earlier attempts, more exact than in ticks.
        self.earlier_seconds = _reaped_seconds()

    def create_step(self, name: str, may_deny_devices: bool) -> JobCgroup:
        return _StepDescendants(self)

    def restrict(self, pid: int, cpus: list[int], mem_bytes: int, denied: Sequence[str]) -> None:
        if cpus:
            os.sched_setaffinity(pid, cpus)
        self.mem_bytes = mem_bytes or self.mem_bytes

    def limit_processes(self, max_processes: int) -> None:
        self.max_processes = max_processes

    def reached_process_limit(self) -> bool:
        return self.had_too_many

    def over_process_limit(self) -> bool:
        count = sum(int(status[_THREADS]) for status in self._job_processes().values())
        self.had_too_many |= count > self.max_processes
        return self.had_too_many

    def enter(self) -> None:
        os.sched_setaffinity(0, self.cpus)
        pid = os.getpid()
        offset = pid % _SLOTS * _SLOT.size
        if self.slots and not any(_SLOT.unpack_from(self.slots, offset)):
            ticks = sum(map(int, _status(os.getppid())[_CHILDRENS_TICKS]))
            _SLOT.pack_into(self.slots, offset, *_Entry(int(_status(pid)[_START_TICK]), pid, ticks))

    def adopt(self, pid: int, find_marked: Callable[[], list[int]]) -> None:
        os.sched_setaffinity(pid, self.cpus)
        self.find_marked = find_marked

    def _first_entry(self) -> _Entry | None:
        entries = filter(any, _SLOT.iter_unpack(self.slots or b""))
        return min(map(_Entry._make, entries), default=None)

    def _job_processes(self) -> dict[int, Status]:
        own = self._own_processes()
        return {**own, **self._adopted_processes(own)} if self.find_marked else own

    def _adopted_processes(self, own: dict[int, Status]) -> dict[int, Status]:
        """Return the marked processes that are not the shepherd's, and count their CPU time."""
        assert self.find_marked
        strangers = set(self.find_marked()) - own.keys()
        # One of the shepherd's own may have been forked since those were listed.
        strangers -= set(descendants(os.getpid()))
        adopted = {pid: status for pid in strangers if (status := _status(pid))}
        ticks = _ticks(adopted)
        self.ended_adopted_ticks += max(self.adopted_ticks - ticks, 0)
        self.adopted_ticks = ticks
        return adopted

    def _own_processes(self) -> dict[int, Status]:
        first = self._first_entry()
        if not first:
            return {}
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return {}
        processes = {}
        by_parent = _processes_by_parent()
        parents = [os.getpid()]
        while parents:
            for pid, status in by_parent.pop(parents.pop(), {}).items():
                if not _is_older(int(status[_START_TICK]), pid, first):
                    processes[pid] = status
                    parents.append(pid)
        return processes

    def pids(self) -> list[int]:
        return [pid for pid, status in self._job_processes().items() if status[_STATE] != b"Z"]

    def cpu_seconds(self) -> float:
        ticks = _ticks(self._job_processes()) + self.ended_adopted_ticks
        first = self._first_entry()
        if not first:
            return ticks / TICKS_PER_SECOND
        earlier = max(self.earlier_seconds, first.earlier_ticks / TICKS_PER_SECOND)
        return _reaped_seconds() - earlier + ticks / TICKS_PER_SECOND

    def resident_bytes(self) -> int:
        pids = self.pids()
        resident = total_memory(pids).resident_bytes
        # That sum counts shared pages once for each process. The exact figure is slow to get, so it
        # is read only when the job seems to be over its limit.
        return sum(map(_proportional_bytes, pids)) if resident > self.mem_bytes else resident

    def over_memory(self) -> bool:
        return self.resident_bytes() > self.mem_bytes

    def remove(self) -> None:
        """There is nothing to undo."""


class _StepDescendants(_Descendants):
    """A step's processes, taken to be its host and what descends from that."""

    def __init__(self, job: _Descendants) -> None:
        super().__init__()
        self.job = job
        self.host_pid = 0
        self.mem_bytes = math.inf

    def enter(self) -> None:
        self.job.enter()

    def restrict(self, pid: int, cpus: list[int], mem_bytes: int, denied: Sequence[str]) -> None:
        super().restrict(pid, cpus, mem_bytes, denied)
        self.host_pid = pid

    def _job_processes(self) -> dict[int, Status]:
        host = _status(self.host_pid)
        if not host or int(host[_PARENT]) != os.getpid():
            return {}
        return {pid: status for pid in descendants(self.host_pid) if (status := _status(pid))}
