"""Measuring what a step's tasks use: on each node by sampling /proc, and then over all nodes."""

from __future__ import annotations

import contextlib
import os
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..session import Note

_PAGE_BYTES = resource.getpagesize()
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# Fields of /proc/PID/stat, counted from the state.
_TICKS = slice(11, 15)  # User and system time, of the process and of its reaped children.
_VIRTUAL_BYTES = 20
_RESIDENT_PAGES = 21
_INHERITED_SLACK_BYTES = 2 << 20  # What a task may add to the host's memory before its exec.


def descendants(pid: int) -> list[int]:
    """Return the ids of a process's children, of their children, and so on."""
    found = [pid]
    for parent in found:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                with open(f"/proc/{parent}/task/{thread}/children", "rb") as file:
                    found += map(int, file.read().split())
    return found[1:]


class TaskUsage:
    """The CPU time and peak memory of one task, with all of its processes."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.cpu_seconds = 0.0
        self.peak_resident = self.peak_virtual = 0

    def sample(self, pid: int) -> None:
        ticks = resident = virtual = 0
        for member in (pid, *descendants(pid)):
            with contextlib.suppress(OSError), open(f"/proc/{member}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                ticks += sum(map(int, fields[_TICKS]))
                resident += int(fields[_RESIDENT_PAGES]) * _PAGE_BYTES
                virtual += int(fields[_VIRTUAL_BYTES])
        self.cpu_seconds = max(self.cpu_seconds, ticks / _TICKS_PER_SECOND)
        self.peak_resident = max(self.peak_resident, resident)
        self.peak_virtual = max(self.peak_virtual, virtual)

    def finish(self, usage: resource.struct_rusage) -> None:
        """Add what the kernel reports of the ended task, which catches peaks between samples.

        The kernel's peak starts at the size of the process that forked the task, so a figure that
        is no higher says nothing.
        """
        self.cpu_seconds = max(self.cpu_seconds, usage.ru_utime + usage.ru_stime)
        inherited = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if usage.ru_maxrss * 1024 > inherited + _INHERITED_SLACK_BYTES:
            self.peak_resident = max(self.peak_resident, usage.ru_maxrss * 1024)
        self.peak_virtual = max(self.peak_virtual, self.peak_resident)


def summarise(tasks: Iterable[TaskUsage]) -> Note:
    """Return one node's figures. `max_rss` comes with minus the lowest rank that has it."""
    tasks = list(tasks)
    return {
        "cpu_seconds": sum(task.cpu_seconds for task in tasks),
        "min_cpu_seconds": min(task.cpu_seconds for task in tasks),
        "max_rss": max((task.peak_resident, -task.rank) for task in tasks),
        "total_rss": sum(task.peak_resident for task in tasks),
        "max_vmem": max(task.peak_virtual for task in tasks),
        "total_vmem": sum(task.peak_virtual for task in tasks),
    }


def combine(by_node: dict[int, Note]) -> Note:
    """Return the fields of a step's record, from the figures of each of its nodes."""
    if not by_node:
        return {}
    figures = by_node.values()
    (max_rss, minus_rank), node = max((each["max_rss"], node) for node, each in by_node.items())
    return {
        "cpu_seconds": round(sum(each["cpu_seconds"] for each in figures), 3),
        "min_cpu_seconds": round(min(each["min_cpu_seconds"] for each in figures), 3),
        "max_rss_bytes": max_rss,
        "max_rss_rank": -minus_rank,
        "max_rss_node": node,
        "total_rss_bytes": sum(each["total_rss"] for each in figures),
        "max_vmem_bytes": max(each["max_vmem"] for each in figures),
        "total_vmem_bytes": sum(each["total_vmem"] for each in figures),
    }
