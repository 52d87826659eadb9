"""Confinement without cgroups: CPU affinity, and a watchdog for memory and processes.

The shepherd is a subreaper, so even a process that forks twice stays its descendant. A job can
widen its own affinity, and can pass either limit between two looks.
"""

from __future__ import annotations

import math
import mmap
import os
import resource
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .base import CgroupBackend, JobCgroup, memory_of

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
Status = list[bytes]  # The fields of /proc/PID/stat, from the state on.
_STATE, _PARENT, _TICKS, _CHILDRENS_TICKS, _BORN = 0, 1, slice(11, 15), slice(13, 15), 19
_THREADS = 17
_SLOT, _SLOTS = struct.Struct("qqq"), 128
_PIDS_IN_A_TICK = 10_000


class Plain(CgroupBackend):
    kind = "none"

    def job_cgroup(self, name: str) -> JobCgroup:
        return _Descendants()


def _status(pid: int) -> Status:
    """Empty if the process has gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def _families() -> dict[int, dict[int, Status]]:
    """Every process, by its parent."""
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
        return memory_of([pid]).resident_bytes


def _reaped_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class _Entry(NamedTuple):
    """A process that has entered. Entries sort by age."""

    born: int
    pid: int
    earlier_ticks: int  # Used by the children that the shepherd had reaped by then.


def _is_older(born: int, pid: int, entry: _Entry) -> bool:
    """Births are known to a tick. Within one, pids rise, unless they start again from below."""
    return born < entry.born or (born == entry.born and 0 < entry.pid - pid < _PIDS_IN_A_TICK)


class _Descendants(JobCgroup):
    """The shepherd's descendants, but for a prolog's: those older than any that has entered."""

    def __init__(self) -> None:
        # Shared with the children. Those who enter together have different slots, so need no lock.
        self.slots: mmap.mmap | None = None
        self.most_processes, self.had_too_many = math.inf, False

    def create(self, cpus: list[int], mem_bytes: int, denied_devices: Sequence[str] = ()) -> None:
        self.cpus, self.mem_bytes = cpus, mem_bytes
        self.slots = mmap.mmap(-1, _SLOTS * _SLOT.size)
        self.earlier_seconds = _reaped_seconds()  # Of earlier attempts, and finer than ticks.

    def limit_processes(self, most: int) -> None:
        self.most_processes = most

    def reached_process_limit(self) -> bool:
        return self.had_too_many

    def over_process_limit(self) -> bool:
        count = sum(int(status[_THREADS]) for status in self._inside().values())
        self.had_too_many |= count > self.most_processes
        return self.had_too_many

    def enter(self) -> None:
        os.sched_setaffinity(0, self.cpus)
        pid = os.getpid()
        offset = pid % _SLOTS * _SLOT.size
        if self.slots and not any(_SLOT.unpack_from(self.slots, offset)):
            ticks = sum(map(int, _status(os.getppid())[_CHILDRENS_TICKS]))
            _SLOT.pack_into(self.slots, offset, *_Entry(int(_status(pid)[_BORN]), pid, ticks))

    def _first(self) -> _Entry | None:
        entries = filter(any, _SLOT.iter_unpack(self.slots or b""))
        return min(map(_Entry._make, entries), default=None)

    def _inside(self) -> dict[int, Status]:
        if not (first := self._first()):
            return {}
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return {}
        found, families, parents = {}, _families(), [os.getpid()]
        while parents:
            for pid, status in families.pop(parents.pop(), {}).items():
                if not _is_older(int(status[_BORN]), pid, first):
                    found[pid] = status
                    parents.append(pid)
        return found

    def pids(self) -> list[int]:
        return [pid for pid, status in self._inside().items() if status[_STATE] != b"Z"]

    def cpu_seconds(self) -> float:
        if not (first := self._first()):
            return 0
        earlier = max(self.earlier_seconds, first.earlier_ticks / TICKS_PER_SECOND)
        ticks = sum(sum(map(int, status[_TICKS])) for status in self._inside().values())
        return _reaped_seconds() - earlier + ticks / TICKS_PER_SECOND

    def resident_bytes(self) -> int:
        pids = self.pids()
        resident = memory_of(pids).resident_bytes
        # That sum counts shared pages once for each process; the exact figure is dearer to get.
        return sum(map(_proportional_bytes, pids)) if resident > self.mem_bytes else resident

    def over_memory(self) -> bool:
        return self.resident_bytes() > self.mem_bytes

    def remove(self) -> None:
        """There is nothing to undo."""
