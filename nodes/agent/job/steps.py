"""The shepherd's part in job steps: their cgroups, their signals and their records.

The work of a step is done by processes of the job's owner (portal/client/steps). A step host gets a
cgroup of its own inside the job's. It and the step manager each have a socket to the shepherd, for
one JSON object to a packet. They can only narrow what the job has, so nothing in them is trusted.

    from a host     confine   the step's number, and its cores, GPUs and memory on this node
    from a host     check     asks whether the step has passed its memory
    from a manager  record    all that is known of a step; one that has ended has a `cause`
    to both         stop      the job, or with `step` that step, is being ended
"""

from __future__ import annotations

import contextlib
import json
import math
import re
import resource
import signal
import socket
import time
from collections.abc import Callable

from ..confinement import JobCgroup
from ..confinement.base import signal_pids, without_container_runtime
from ..protocol import MAX_RECORDED_STEPS, LaunchRequest, Message, encode
from ..state.spool import Spool
from ..util import descriptors

MANAGER_SESSION = "steps"
_HOST_SESSION = re.compile(r"step\d+", re.A)
HOST_BYTES = 16 << 20  # A step's limit on memory is raised by this, for its host.
MAX_MESSAGE_BYTES = 1 << 15
USAGE_SECONDS = 0.5  # A running step's record is passed on this often at most.
KILL_SECONDS = 0.1  # What outlives SIGKILL by this long is left until the job's end.


def is_step_session(name: str) -> bool:
    return name == MANAGER_SESSION or bool(_HOST_SESSION.fullmatch(name))


class StepKeeper:
    """A step host, which has a `cgroup` unless there is a `problem`, or the step manager."""

    def __init__(self) -> None:
        self.socket, self.keepers_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.setblocking(False)
        self.pid = 0
        self.cgroup: JobCgroup | None = None
        self.problem = ""
        self.number: int | None = None  # The step's, once its host has been confined.
        self.has_own_limit = self.is_over_memory = False

    def send(self, message: Message) -> None:
        with contextlib.suppress(OSError):
            self.socket.send(encode(message))


class Steps:
    """The steps of one attempt on this node."""

    def __init__(
        self, spool: Spool, request: LaunchRequest, claim: Message, job_cgroup: JobCgroup
    ) -> None:
        self._spool = spool
        self._request = request
        self._claim = claim
        self._job_cgroup = job_cgroup
        self._keepers: dict[int, StepKeeper] = {}  # By process id.
        self._open_records: dict[int, Message] = {}  # By the step's number, as is the next.
        self._usage_sent_at: dict[int, float] = {}
        self._ended_numbers: set[int] = set()
        self.open_files_limit: tuple[int, int] | None = None  # Before it was raised.
        self.count = 0  # Of the keepers that have been started.
        self.passed_job_memory = False  # A step was killed for passing the job's own limit.

    # The keepers' processes

    def new_keeper(self, session: str) -> StepKeeper:
        """Prepare for the keeper of a step's session. Call `on_started` after the fork."""
        if not self.open_files_limit:
            self.open_files_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            descriptors.raise_limit()
        keeper = StepKeeper()
        self.count += 1
        if session != MANAGER_SESSION:
            may_deny = bool(self._claim.get("gpu_files"))
            try:
                keeper.cgroup = self._job_cgroup.create_step(f"{session}-{self.count}", may_deny)
            except OSError as error:
                keeper.problem = f"cannot make the step's cgroup: {error.strerror}"
        return keeper

    def on_started(self, keeper: StepKeeper, pid: int) -> None:
        keeper.pid = pid
        keeper.keepers_end.close()
        self._keepers[pid] = keeper

    def on_child_ended(self, pid: int) -> bool:
        """Clean up after a keeper, if the process was one. Returns whether it was a step host."""
        if not (keeper := self._keepers.pop(pid, None)):
            return False
        self._read(keeper)
        keeper.socket.close()
        if keeper.cgroup:
            self._is_over_memory(keeper)
            if keeper.cgroup.kill(KILL_SECONDS):
                keeper.cgroup.remove()
        return bool(keeper.cgroup)

    def close(self) -> None:
        """End the steps that were still running. Call this once the job's processes are dead."""
        for pid in list(self._keepers):
            self.on_child_ended(pid)
        for record in list(self._open_records.values()):
            self._store({**record, "cause": "cancelled", "signal": int(signal.SIGKILL)})
        if self.open_files_limit:  # The next job must not inherit the higher one.
            resource.setrlimit(resource.RLIMIT_NOFILE, self.open_files_limit)

    # Signals and memory

    def announce_stop(self, cause: str) -> None:
        for keeper in self._keepers.values():
            keeper.send({"type": "stop", "cause": cause})

    def send_signal(self, number: int, step: int | None) -> None:
        """Signal the processes of one step, or of all. A step that is to be killed is told why."""
        for keeper in self._keepers.values():
            if step is not None and number == signal.SIGKILL:
                if keeper.number == step or not keeper.cgroup:
                    keeper.send({"type": "stop", "cause": "cancelled", "step": step})
            elif keeper.cgroup and step in (None, keeper.number):
                pids = set(keeper.cgroup.pids()) - {keeper.pid}
                signal_pids(without_container_runtime(pids, number), number)

    def enforce_memory(self) -> None:
        """Have each step killed that has passed its memory, even if only one process was."""
        for keeper in self._keepers.values():
            if not keeper.is_over_memory and self._is_over_memory(keeper):
                keeper.send({"type": "stop", "cause": "memory"})

    def _is_over_memory(self, keeper: StepKeeper) -> bool:
        with contextlib.suppress(OSError):
            if keeper.cgroup and not keeper.is_over_memory and keeper.cgroup.over_memory():
                keeper.is_over_memory = True
                self.passed_job_memory |= not keeper.has_own_limit
        return keeper.is_over_memory

    def resident_bytes(self) -> int:
        return sum(each.cgroup.resident_bytes() for each in self._keepers.values() if each.cgroup)

    # Messages

    def watches(self) -> dict[int, Callable[[], None]]:
        return {
            keeper.socket.fileno(): lambda keeper=keeper: self._read(keeper)  # type: ignore[misc]
            for keeper in self._keepers.values()
            if keeper.socket.fileno() >= 0
        }

    def _read(self, keeper: StepKeeper) -> None:
        """Handle the messages that wait, up to a number that leaves time for the job's timers."""
        for _ in range(1000):
            try:
                if not (data := keeper.socket.recv(MAX_MESSAGE_BYTES)):
                    raise ConnectionResetError
            except BlockingIOError:
                return
            except OSError:
                keeper.socket.close()
                return
            with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
                self._handle(keeper, json.loads(data))

    def _handle(self, keeper: StepKeeper, message: Message) -> None:
        if message["type"] == "record":
            self._store(dict(message["record"]))
        elif message["type"] == "check":
            keeper.send({"answer": True, "is_over_memory": self._is_over_memory(keeper)})
        elif keeper.number is None:
            try:
                answer = self._confine(keeper, message)
            except (OSError, ArithmeticError) as error:
                answer = {"problem": f"cannot confine the step: {error}"}
            keeper.send({"answer": True, **answer})

    def _confine(self, keeper: StepKeeper, message: Message) -> Message:
        """Narrow a step's cgroup, and return what its host must know of the job's hardware."""
        if not keeper.cgroup:
            return {"problem": keeper.problem}
        keeper.number = int(message["number"])
        slots = self._claim["slots"]
        answer = {"slots": slots, "gpu_numa_nodes": self._claim.get("gpu_numa_nodes", [])}
        cpus = {cpu for core in message["cores"] or () for cpu in slots[core % len(slots)]}
        mem_bytes = max(int(message["mem_bytes"]), 0)
        keeper.has_own_limit = 0 < mem_bytes < self._request["mem_bytes"] - HOST_BYTES
        denied: set[str] = set()
        if (files := self._claim.get("gpu_files")) and (gpus := message["gpus"]) is not None:
            denied = set().union(*files) - set().union(*(files[gpu] for gpu in gpus))
            answer["cuda_names"] = _cuda_names(self._claim["cuda_devices"].split(","), gpus)
        limit = mem_bytes + HOST_BYTES if keeper.has_own_limit else 0
        keeper.cgroup.restrict(keeper.pid, sorted(cpus), limit, sorted(denied))
        return answer

    def _store(self, record: Message) -> None:
        """Write a step's start and its end to the spool, and pass its usage on in between."""
        number, now = int(record["number"]), time.time()
        if number in self._ended_numbers or not 0 <= number < MAX_RECORDED_STEPS:
            return
        earlier = self._open_records.pop(number, None)
        record.update(number=number, started_at=earlier["started_at"] if earlier else now)
        record["ended_at"] = now if "cause" in record else None
        report = {"type": "step", "attempt": self._request["attempt"], "record": record}
        if "cause" in record:
            self._ended_numbers.add(number)
            self._usage_sent_at.pop(number, None)
        else:
            self._open_records[number] = record
        if "cause" in record or not earlier:
            self._spool.announce_step(report)
        elif abs(now - self._usage_sent_at.get(number, -math.inf)) >= USAGE_SECONDS:
            self._usage_sent_at[number] = now
            self._spool.notify_daemon_if_short(report)


def _cuda_names(job_names: list[str], gpus: list[int]) -> list[str]:
    """Return CUDA's names for the job's GPUs in a step that can open only some of them.

    CUDA numbers the cards that a process can open from 0. A name that is no number stays.
    """
    numbered = sorted((int(job_names[gpu]), gpu) for gpu in gpus if job_names[gpu].isdigit())
    positions = {gpu: str(position) for position, (_, gpu) in enumerate(numbered)}
    return [
        positions.get(gpu, "") if name.isdigit() else name for gpu, name in enumerate(job_names)
    ]
