"""Confinement without cgroups: CPU affinity, and a memory watchdog.

The shepherd is a subreaper, so even a process that forks twice stays its descendant. A job can
widen its own affinity, and can pass its memory limit between two looks.
"""

from __future__ import annotations

import json
import mmap
import os
import resource
from collections import defaultdict
from collections.abc import Sequence

from .base import Confiner, Enclosure, memory_of

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
Status = list[bytes]  # The fields of /proc/PID/stat, from the state on.
_STATE, _PARENT, _TICKS, _CHILDRENS_TICKS, _BORN = 0, 1, slice(11, 15), slice(13, 15), 19
_SHARED_BYTES, _MOST_OUTSIDERS = 1 << 16, 2000


class Plain(Confiner):
    kind = "none"

    def enclosure(self, name: str) -> Enclosure:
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


def _children(parent: int) -> dict[int, Status]:
    try:
        with open(f"/proc/{parent}/task/{parent}/children") as file:
            return {
                pid: status for pid in map(int, file.read().split()) if (status := _status(pid))
            }
    except FileNotFoundError:  # The kernel was built without that file.
        return _families()[parent]


def _proportional_bytes(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/smaps_rollup") as lines:
            return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))
    except OSError:
        return memory_of([pid]).resident_bytes


class _Descendants(Enclosure):
    """The shepherd's descendants, but for those that it had when the first process entered."""

    def __init__(self) -> None:
        self.page: mmap.mmap | None = None  # On which the first to enter tells the shepherd.

    def create(self, cpus: list[int], mem_bytes: int, denied_devices: Sequence[str] = ()) -> None:
        self.cpus, self.mem_bytes, self.shepherd = cpus, mem_bytes, os.getpid()
        self.page = mmap.mmap(-1, _SHARED_BYTES)

    def enter(self) -> None:
        os.sched_setaffinity(0, self.cpus)
        if self.page and not self.page[0]:
            others = [(p, int(s[_BORN])) for p, s in _children(self.shepherd).items()]
            others = [other for other in others if other[0] != os.getpid()][:_MOST_OUTSIDERS]
            ticks = sum(map(int, _status(self.shepherd)[_CHILDRENS_TICKS]))
            text = json.dumps([ticks, others]).encode()
            self.page[1 : 1 + len(text)] = text
            self.page[0] = 1

    def _before(self) -> tuple[int, list[list[int]]] | None:
        """What a prolog has left: the ticks that it used, and the pid and birth of each child."""
        if not self.page or not self.page[0]:
            return None
        ticks, outsiders = json.loads(self.page[1 : self.page.find(b"\0")])
        return ticks, outsiders

    def _inside(self) -> dict[int, Status]:
        if not (before := self._before()):
            return {}
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return {}
        found, families, parents = {}, _families(), [self.shepherd]
        while parents:
            for pid, status in families.pop(parents.pop(), {}).items():
                if [pid, int(status[_BORN])] not in before[1]:
                    found[pid] = status
                    parents.append(pid)
        return found

    def pids(self) -> list[int]:
        return [pid for pid, status in self._inside().items() if status[_STATE] != b"Z"]

    def cpu_seconds(self) -> float:
        if not (before := self._before()):
            return 0
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        ticks = sum(sum(map(int, status[_TICKS])) for status in self._inside().values())
        return ended.ru_utime + ended.ru_stime + (ticks - before[0]) / TICKS_PER_SECOND

    def resident_bytes(self) -> int:
        pids = self.pids()
        resident = memory_of(pids).resident_bytes
        # That sum counts shared pages once for each process; the exact figure is dearer to get.
        return sum(map(_proportional_bytes, pids)) if resident > self.mem_bytes else resident

    def over_memory(self) -> bool:
        return self.resident_bytes() > self.mem_bytes

    def remove(self) -> None:
        """There is nothing to undo."""
