"""How a shepherd waits: on its children, its orders and its clocks. It has one thread."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import resource
import select
import signal
import time
from collections.abc import Callable

from ..checkpoints import Checkpoints
from ..confinement import JobCgroup
from ..confinement.base import send_to
from ..launch import hooks
from ..protocol import LaunchRequest, LineReader, Message
from ..state.spool import Spool
from .fencing import Watch
from .resource_usage import UsageMeter
from .sessions import BROWSER_SECONDS, SessionListener

ATTACH_SECONDS = 30  # For the client of an interactive job to come.
POLL_SECONDS = 1.0
HALTED_POLL_SECONDS = 2.0
HALTED_CPU_SECONDS = 0.05  # More than this shows that a suspended job has been continued.
USAGE_SECONDS = 30.0
PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> int:
    """Returns a descriptor that the end of any child makes readable."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # Caught and not ignored, so that an exec restores them with no work of the child's.
    for number in (signal.SIGCHLD, signal.SIGPIPE):
        signal.signal(number, lambda *_: None)
    return child_ended


class Supervisor:
    def __init__(
        self,
        spool: Spool,
        order: LaunchRequest,
        claim: Message,
        job_cgroup: JobCgroup,
        control: int,
        child_ended: int,
    ) -> None:
        """`child_ended` is the descriptor that `adopt_orphans` returns."""
        self.child_ended = child_ended
        self.spool, self.order, self.claim = spool, order, claim
        self.job_cgroup, self.control = job_cgroup, control
        self.result: Message = {"type": "ended", "attempt": order["attempt"], "cause": ""}
        self.orders = LineReader()
        self.door: SessionListener | None = None
        self.pid = 0  # The script, or the keeper of an interactive job.
        self.statuses: dict[int, int | None] = {}  # Of the children that are waited for.
        self.has_children = False
        self.may_go = order["nodes"] == 1
        self.meter = UsageMeter(job_cgroup)
        # Why it is suspended: by its user's `choice`, by another `order`, for a workstation's
        # `owner`, or while it is `cut off`. Only for the first do its walltime and charge run on.
        self.halts: set[str] = set()
        self.is_halted = False
        self.halted_cpu_seconds: float | None = None
        self.watch: Watch | None = None
        self.may_proceed = False  # Its predecessors are known to have ended.
        self.checkpoints: Checkpoints | None = None
        self.stop_order: Message | None = None  # One that waits for a last checkpoint.
        self.kill_at = math.inf
        self.early_signals = sorted(order["early_signals"], key=lambda s: s["seconds_before"])

    @property
    def status(self) -> int | None:
        return self.statuses.get(self.pid)

    @property
    def stopping(self) -> bool:
        return self.kill_at < math.inf

    def _listen(self, seconds: float | None) -> None:
        """Wait that long at most for an order, a session or the end of a child."""
        sources = [self.control, self.child_ended]
        if self.door and not self.stopping and not self.is_halted:
            sources.append(self.door.fileno())
        if clerk := self.checkpoints and self.checkpoints.clerk:
            sources.append(clerk.fileno())
        if self.watch:
            seconds = min(math.inf if seconds is None else seconds, self.watch.seconds_left)
        ready = select.select(sources, [], [], seconds)[0]
        if self.child_ended in ready:
            os.read(self.child_ended, 4096)
        self._reap()
        if self.door and self.door.fileno() in ready:
            self.door.answer()
        if self.checkpoints and clerk and clerk.fileno() in ready:
            self.checkpoints.hear()
        if self.control in ready:
            for message in self.orders.feed(os.read(self.control, 65536)):
                self._obey(message)
        if self.watch:
            self._follow_watch(self.watch)

    def _follow_watch(self, watch: Watch) -> None:
        watch.poll()
        if watch.has_order:
            self.result["message"] = "it was given up while this node was cut off"
            self._kill_now("lost")
        elif watch.is_unsure != ("cut off" in self.halts):
            self.halts ^= {"cut off"}
            self._follow_halts()

    def _wait_for(
        self,
        child: hooks.Subprocess,
        seconds: float,
        *,
        may_be_stopped: bool,
        until: Callable[[], bool] = bool,
    ) -> int | None:
        """Its wait status, or None if it was killed. `until` is asked every second."""
        self.statuses[child.pid], deadline = None, time.monotonic() + seconds
        while self.statuses[child.pid] is None:
            left = deadline - time.monotonic()
            if left <= 0 or (may_be_stopped and self.stopping) or until():
                child.kill()
                break
            self._listen(min(left, POLL_SECONDS))
        return self.statuses.pop(child.pid)

    def _watch(self) -> None:
        """Return when the script has ended or, if it was told to stop, when its time is up."""
        began = self.meter.running_seconds()
        next_look, next_usage = began + POLL_SECONDS, began + 2 * POLL_SECONDS
        while True:
            walltime, stopping = self.order["walltime_seconds"], self.stopping
            self._reap()
            # After a stop, children get the whole delay to save their work, though the shell died.
            if not self._has_processes() if stopping else self.status is not None:
                return
            if time.monotonic() >= self.kill_at:
                return
            ran = self.meter.running_seconds()
            patience = BROWSER_SECONDS if self.order.get("in_browser") else ATTACH_SECONDS
            if self.order["interactive"] and not self.pid and ran - began > patience:
                self._stop("hangup")
            if ran >= next_look:
                next_look = ran + POLL_SECONDS * (1 if ran < 60 else 5)
                if self.job_cgroup.over_memory():
                    self.result["cause"] = self.result["cause"] or "memory"
                    return
                if self.job_cgroup.over_process_limit():
                    return
                self.meter.sample()
            if ran >= next_usage:
                next_usage = ran + min(ran, USAGE_SECONDS)
                usage = {"type": "usage", "attempt": self.order["attempt"], **self.meter.use()}
                self.spool.tell(usage)
            due = next_look
            if self.halts:
                self._follow_halts()
                self._keep_halted()
            if self.checkpoints and not stopping and not self.is_halted:
                due = min(due, self.checkpoints.keep_time(ran, walltime))
                if self.stop_order and not self.checkpoints.occasion:
                    self._stop(self.stop_order["cause"])
                    continue
            if walltime is not None and not stopping:
                due = min(due, self._keep_walltime(walltime, ran))
            timeout = max(0, min(due - ran, self.kill_at - time.monotonic()))
            self._listen(HALTED_POLL_SECONDS if self.meter.is_paused else timeout)

    def _has_processes(self) -> bool:
        """The clerk of its checkpoints is a child too, but no part of the job."""
        return self.has_children and (not self.checkpoints or bool(self.job_cgroup.pids()))

    def _keep_walltime(self, walltime: int, ran: float) -> float:
        """Send what is due, and return the running time at which something is next due."""
        while self.early_signals:
            due: float = walltime - self.early_signals[-1]["seconds_before"]
            # A warning that is longer than the walltime still lets the job set its trap first.
            if ran < (due := min(due if due > 0 else min(walltime / 2, 30), walltime)):
                return due
            early = self.early_signals.pop()
            self._signal(early["signal"], early["scope"])
        if ran >= walltime:
            self._stop("walltime")
        return walltime

    def _obey(self, message: Message) -> None:
        kind = message["type"]
        if "started_at" in self.result and not self.door:  # It is over, but for the cleaning up.
            return
        if kind == "stop" and message.get("at_once"):
            self._kill_now(message["cause"])
        elif kind == "stop" and self.status is None and not self.stopping:
            if self.checkpoints and message.get("checkpoint"):
                if not self.stop_order:
                    self.stop_order = message
                    self._follow_halts()
                    self.checkpoints.take("stop", self.meter.running_seconds())
            else:
                self._stop(message["cause"])
            self.result.update({"message": message["message"]} if "message" in message else {})
        elif kind == "checkpoint" and self.checkpoints and not self.stopping:
            self.checkpoints.take("asked", self.meter.running_seconds())
        elif kind == "go":
            self.may_go = True
        elif kind == "proceed":
            self.may_proceed = True
        elif kind == "walltime":
            self.order["walltime_seconds"] = message["seconds"]
        elif kind == "signal" and self.door:
            self._signal(message["signal"], message["scope"])
        elif kind in ("suspend", "resume"):
            self.halts -= {"order", "choice"}
            if kind == "suspend":
                self.halts.add("choice" if message.get("by_choice") else "order")
            self._follow_halts()
        elif kind == "owner" and self.order["harvested"]:
            (self.halts.discard if message["state"] == "away" else self.halts.add)("owner")
            self._follow_halts()

    def _follow_halts(self) -> None:
        """A job that is being stopped, or soon will be, runs so that it can save its work."""
        halts = set() if self.stopping or self.stop_order else self.halts
        ran, walltime = self.meter.running_seconds(), self.order["walltime_seconds"]
        if self.checkpoints and self.checkpoints.is_taking_last(ran, walltime):
            halts = halts - {"choice"}
        if bool(halts - {"choice"}) != self.meter.is_paused:
            (self.meter.resume if self.meter.is_paused else self.meter.pause)()
            self.halted_cpu_seconds = None
        if bool(halts) != self.is_halted:
            self.is_halted = bool(halts)
            if "started_at" in self.result:  # Before that, only CRIU may be in there.
                (self.job_cgroup.suspend if halts else self.job_cgroup.resume)()

    def _keep_halted(self) -> None:
        """Its user can send it SIGCONT, and would then compute for free."""
        if self.meter.is_paused:
            used = self.job_cgroup.cpu_seconds()
            if self.halted_cpu_seconds is None:
                self.halted_cpu_seconds = used
            elif used > self.halted_cpu_seconds + HALTED_CPU_SECONDS:
                self.halted_cpu_seconds = used
                self.job_cgroup.freeze()

    def _kill_now(self, cause: str) -> None:
        """For an attempt that has been given up, since its task may be about to run again."""
        self.result["cause"] = self.result["cause"] or cause
        self.kill_at = min(self.kill_at, time.monotonic())

    def _stop(self, cause: str) -> None:
        """`done` is for the other nodes of a job whose script has ended."""
        if not self.stopping:
            self.result["cause"] = cause
            self.kill_at = time.monotonic() + self.order["kill_delay_seconds"] * (cause != "done")
            if self.door:
                self._signal(self.order["stop_signal"], "all")
                self._follow_halts()

    def _signal(self, name: str, scope: str) -> None:
        """Signal `all` processes, the `script` alone, or the process groups of srun's `steps`."""
        number = signal.Signals[f"SIG{name}"]
        if scope == "all":
            self.job_cgroup.send(number)
        elif scope == "script":
            send_to([self.pid] if self.pid and self.status is None else [], number)
        else:
            # The user wrote these names, so only the job's own processes are believed.
            with contextlib.suppress(OSError):
                signed_in = set(os.listdir(self.claim["jobdir"]))
                pids = self.job_cgroup.pids()
                send_to([pid for pid in pids if f"rank.{_group_of(pid)}" in signed_in], number)

    def _reap(self) -> None:
        self.has_children = True
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                self._note_end(*ended)
        except ChildProcessError:
            self.has_children = False

    def _note_end(self, pid: int, status: int, usage: resource.struct_rusage) -> None:
        if self.watch and pid == self.watch.pid:
            return self.watch.look_ended(status)
        self.meter.note_process(usage.ru_maxrss * 1024)
        if self.statuses.get(pid, 0) is None:
            self.statuses[pid] = status
        if self.door:
            self.door.forget(pid)
        if self.checkpoints:
            self.checkpoints.child_ended(pid, status)


def _group_of(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except OSError:
        return 0
