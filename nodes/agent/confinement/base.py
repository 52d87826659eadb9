"""The interface that every kind of confinement has."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import signal
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
PROCESSES_PER_CORE, MIN_PROCESSES = 2048, 8192


class Memory(NamedTuple):
    resident_bytes: int
    virtual_bytes: int


class JobCgroup(abc.ABC):
    """The processes of one attempt."""

    @abc.abstractmethod
    def create(self, cpus: list[int], mem_bytes: int, denied_devices: Sequence[str] = ()) -> None:
        """Set the limits up. Called in the shepherd.

        The job can neither open nor make the character devices that `denied_devices` are paths
        of, under any name, where the confiner `denies_devices`.
        """

    @abc.abstractmethod
    def limit_processes(self, most: int) -> None:
        """Allow so many processes and threads, where that can be done. Called after `create`."""

    @abc.abstractmethod
    def reached_process_limit(self) -> bool:
        """Whether a fork was refused for that limit, or would have been with cgroups."""

    def over_process_limit(self) -> bool:
        """Whether the job has passed that limit, because nothing could refuse its forks."""
        return False

    @abc.abstractmethod
    def enter(self) -> None:
        """Move the caller in: any single-threaded child of the shepherd, before it drops root."""

    @abc.abstractmethod
    def pids(self) -> list[int]:
        """Every living process inside."""

    @abc.abstractmethod
    def cpu_seconds(self) -> float:
        """CPU time used so far, ended processes included."""

    @abc.abstractmethod
    def resident_bytes(self) -> int:
        """Memory in use now, without the page cache."""

    @abc.abstractmethod
    def over_memory(self) -> bool:
        """Whether the job has passed its memory limit."""

    def peak_ceiling_bytes(self) -> int | None:
        """A figure that the job's memory is known never to have passed."""
        return None

    @abc.abstractmethod
    def remove(self) -> None:
        """Undo `create`, as far as it got."""

    def virtual_bytes(self) -> int:
        return memory_of(self.pids()).virtual_bytes

    def send(self, number: int) -> None:
        send_to(self.pids(), number)

    def suspend(self) -> None:
        # A process may fork between the listing and the signal, so repeat until none is new.
        stopped: set[int] = set()
        while fresh := set(self.pids()) - stopped:
            send_to(fresh, signal.SIGSTOP)
            stopped |= fresh

    def freeze(self) -> None:
        """Suspend it so that only `resume` continues it, where that can be done."""
        self.suspend()

    def resume(self) -> None:
        self.send(signal.SIGCONT)

    def kill(self) -> None:
        """Return once no process is left. One stuck in the kernel keeps its CPUs booked."""
        pause = 0.001
        while self.pids():
            self._kill_once()
            time.sleep(pause)
            pause = min(pause * 2, 1)

    def _kill_once(self) -> None:
        self.send(signal.SIGKILL)


class CgroupBackend(abc.ABC):
    """One means of confinement, as found on this node."""

    kind: str
    denies_devices = False

    @abc.abstractmethod
    def job_cgroup(self, name: str) -> JobCgroup:
        """The enclosure of that name, whether or not it has been created, and by whom."""

    def passes_trial(self, name: str, denied_devices: Sequence[str] = ()) -> bool:
        """Whether an enclosure can be made. No process enters it."""
        probe = self.job_cgroup(name)
        try:
            probe.create(sorted(os.sched_getaffinity(0)), 1 << 30, denied_devices)
        except OSError:
            return False
        finally:
            probe.remove()
        return True


def default_process_limit(ncpus: int) -> int:
    """Far more than a job needs, and at most half of what the node can have."""
    return min(max(PROCESSES_PER_CORE * ncpus, MIN_PROCESSES), _node_process_limit() // 2)


@functools.cache
def _node_process_limit() -> int:
    limits = [1 << 22]
    for name in ("pid_max", "threads-max"):
        with contextlib.suppress(OSError), open(f"/proc/sys/kernel/{name}", "rb") as file:
            limits.append(int(file.read()))
    return min(limits)


def send_to(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def with_variable(entry: str) -> list[int]:
    """The processes that were started with this NAME=VALUE in their environment."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if os.fsencode(entry) in file.read().split(b"\0"):
                found.append(int(pid))
    return found


def memory_of(pids: Iterable[int]) -> Memory:
    virtual = resident = 0
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/statm") as file:
            size, pages = map(int, file.read().split()[:2])
            virtual += size
            resident += pages
    return Memory(resident * PAGE_BYTES, virtual * PAGE_BYTES)
