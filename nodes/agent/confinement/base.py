"""The interface that every confinement backend implements, and helpers that they share."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..util import rawfiles

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
PROCESSES_PER_CORE = 2048
MIN_PROCESSES = 8192


class Memory(NamedTuple):
    """The total memory of some processes."""

    resident_bytes: int
    virtual_bytes: int


class JobCgroup(abc.ABC):
    """The processes of one attempt, with their limits and usage counters."""

    @abc.abstractmethod
    def create(self, cpus: list[int], mem_bytes: int, denied_devices: Sequence[str] = ()) -> None:
        """Create the cgroup with these limits. The shepherd calls this.

        If the backend `denies_devices`, the job can neither open nor create the character devices
        at the paths in `denied_devices`, under any name.
        """

    @abc.abstractmethod
    def create_step(self, name: str, may_deny_devices: bool) -> JobCgroup:
        """Create and return a cgroup inside this one, for a step. It starts with all of the job's.

        A step's processes count as the job's too. One that the kernel kills for memory makes only
        the step `over_memory`.
        """

    @abc.abstractmethod
    def restrict(self, pid: int, cpus: list[int], mem_bytes: int, denied: Sequence[str]) -> None:
        """Narrow a step's cgroup, which has only the process `pid`. What is empty or 0 stays."""

    @abc.abstractmethod
    def limit_processes(self, max_processes: int) -> None:
        """Limit the number of processes and threads, if possible. Call this after `create`."""

    @abc.abstractmethod
    def reached_process_limit(self) -> bool:
        """Return whether that limit refused a fork, or would have done so with cgroups."""

    def over_process_limit(self) -> bool:
        """Return whether the job is over that limit, which can happen only without cgroups."""
        return False

    @abc.abstractmethod
    def enter(self) -> None:
        """Move the calling process in. It must be a single-threaded child of the shepherd.

        Call this before dropping root.
        """

    @abc.abstractmethod
    def adopt(self, pid: int, find_marked: Callable[[], list[int]]) -> None:
        """Move in a process that does not descend from the shepherd, such as an ssh session's.

        Without cgroups, what it starts is known only by `find_marked`.
        """

    @abc.abstractmethod
    def pids(self) -> list[int]:
        """Return the pids of the job's living processes."""

    @abc.abstractmethod
    def cpu_seconds(self) -> float:
        """Return the CPU time used so far, including that of processes that have ended."""

    @abc.abstractmethod
    def resident_bytes(self) -> int:
        """Return the memory in use now, without the page cache."""

    @abc.abstractmethod
    def over_memory(self) -> bool:
        """Return whether the job has exceeded its memory limit."""

    def peak_ceiling_bytes(self) -> int | None:
        """Return an upper bound on the job's peak memory, if the kernel records one."""
        return None

    @abc.abstractmethod
    def remove(self) -> None:
        """Undo `create`, even if that failed part of the way."""

    def virtual_bytes(self) -> int:
        return total_memory(self.pids()).virtual_bytes

    def send_signal(self, number: int) -> None:
        signal_pids(self.pids(), number)

    def suspend(self) -> None:
        """Stop every process with SIGSTOP."""
        # A process may fork between the listing and the signal, so repeat until none is new.
        stopped: set[int] = set()
        while new_pids := set(self.pids()) - stopped:
            signal_pids(new_pids, signal.SIGSTOP)
            stopped |= new_pids

    def freeze(self) -> None:
        """Suspend the job so that only `resume` continues it, if the backend can."""
        self.suspend()

    def resume(self) -> None:
        self.send_signal(signal.SIGCONT)

    def kill(self, seconds: float = math.inf) -> bool:
        """Kill every process, and wait up to `seconds`. Returns whether none is left.

        A process that is stuck in the kernel, as on a hung mount, dies only when that call returns.
        """
        deadline = time.monotonic() + seconds
        pause = 0.001
        while self.pids():
            if time.monotonic() > deadline:
                return False
            self._kill_once()
            time.sleep(pause)
            pause = min(pause * 2, 1)
        return True

    def _kill_once(self) -> None:
        self.send_signal(signal.SIGKILL)


class CgroupBackend(abc.ABC):
    """One kind of confinement, as detected on this node. It creates the `JobCgroup` objects."""

    kind: str
    denies_devices = False

    @abc.abstractmethod
    def job_cgroup(self, name: str) -> JobCgroup:
        """Return the cgroup of that name. It need not exist, or may be an earlier daemon's."""

    def can_create_cgroup(self, name: str, denied_devices: Sequence[str] = ()) -> bool:
        """Test whether a cgroup can be created. No process enters it, and it is removed again."""
        probe = self.job_cgroup(name)
        try:
            probe.create(sorted(os.sched_getaffinity(0)), 1 << 30, denied_devices)
        except OSError:
            return False
        finally:
            probe.remove()
        return True


def default_process_limit(ncpus: int) -> int:
    """Return a limit far above what a job needs, and at most half of the node's own limit."""
    return min(max(PROCESSES_PER_CORE * ncpus, MIN_PROCESSES), _node_process_limit() // 2)


@functools.cache
def _node_process_limit() -> int:
    limits = [1 << 22]
    for name in ("pid_max", "threads-max"):
        with contextlib.suppress(OSError), open(f"/proc/sys/kernel/{name}", "rb") as file:
            limits.append(int(file.read()))
    return min(limits)


def signal_pids(pids: Iterable[int], number: int) -> None:
    """Send a signal to processes, skipping those that have gone or may not be signalled."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def without_container_runtime(pids: Iterable[int], number: int) -> list[int]:
    """Return the processes that a signal for all of them should be sent to.

    Apptainer would pass the signal on to a program that has had it already. Its FUSE helpers would
    die of it, and take the image's files from a program that is saving its work.
    """
    if number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT):
        return list(pids)
    return [pid for pid in pids if not _is_container_runtime(pid)]


def _is_container_runtime(pid: int) -> bool:
    with contextlib.suppress(OSError):
        # The name comes first, because reading the arguments waits for a process that is stuck.
        name = rawfiles.read(f"/proc/{pid}/comm")
        if b"fuse" in name:
            return b"\0/dev/fd/" in rawfiles.read(f"/proc/{pid}/cmdline")
        if name.startswith(b"starter"):
            return rawfiles.read(f"/proc/{pid}/cmdline").startswith(b"Apptainer runtime parent")
    return False


def descendants(pid: int) -> list[int]:
    """Return the ids of a process and of all that descend from it."""
    found = [pid]
    for parent in found:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                with open(f"/proc/{parent}/task/{thread}/children") as file:
                    found += map(int, file.read().split())
    return found


def pids_with_variable(entry: str) -> list[int]:
    """Return the pids of the processes that were started with this NAME=VALUE entry."""
    pids = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if os.fsencode(entry) in file.read().split(b"\0"):
                pids.append(int(pid))
    return pids


def total_memory(pids: Iterable[int]) -> Memory:
    """Return the summed memory of processes. Shared pages count once for each process."""
    virtual = resident = 0
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/statm") as file:
            size, pages = map(int, file.read().split()[:2])
            virtual += size
            resident += pages
    return Memory(resident * PAGE_BYTES, virtual * PAGE_BYTES)
