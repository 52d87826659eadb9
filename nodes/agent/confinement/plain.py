"""Confinement without cgroups: CPU affinity, and a memory watchdog.

The shepherd is a subreaper, so even a process that forks twice stays its descendant. A job can
widen its own affinity, and can pass its memory limit between two looks.
"""

from __future__ import annotations

import contextlib
import os
import resource
from collections import defaultdict
from collections.abc import Sequence

from .base import Confiner, Enclosure, memory_of

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


class Plain(Confiner):
    kind = "none"

    def enclosure(self, name: str) -> Enclosure:
        return _Descendants()


def _descendants() -> dict[int, list[bytes]]:
    """The fields of /proc/PID/stat, from the state on, for every descendant of this process."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return {}
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:
            if fields := file.read().rpartition(b")")[2].split():
                children[int(fields[1])].append((int(name), fields))
    found, parents = {}, [os.getpid()]
    while parents:
        for pid, fields in children.pop(parents.pop(), []):
            found[pid] = fields
            parents.append(pid)
    return found


def _proportional_bytes(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/smaps_rollup") as lines:
            return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))
    except OSError:
        return memory_of([pid]).resident_bytes


class _Descendants(Enclosure):
    def create(self, cpus: list[int], mem_bytes: int, denied_devices: Sequence[str] = ()) -> None:
        self.cpus, self.mem_bytes = cpus, mem_bytes

    def enter(self) -> None:
        os.sched_setaffinity(0, self.cpus)

    def pids(self) -> list[int]:
        return [pid for pid, fields in _descendants().items() if fields[0] != b"Z"]

    def cpu_seconds(self) -> float:
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        ticks = sum(sum(map(int, fields[11:15])) for fields in _descendants().values())
        return ended.ru_utime + ended.ru_stime + ticks / TICKS_PER_SECOND

    def resident_bytes(self) -> int:
        pids = self.pids()
        resident = memory_of(pids).resident_bytes
        # That sum counts shared pages once for each process; the exact figure is dearer to get.
        return sum(map(_proportional_bytes, pids)) if resident > self.mem_bytes else resident

    def over_memory(self) -> bool:
        return self.resident_bytes() > self.mem_bytes

    def remove(self) -> None:
        """There is nothing to undo."""
