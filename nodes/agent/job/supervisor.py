"""The shepherd's event loop, which waits for child processes, control messages and timers.

It enforces the walltime, sends signals, suspends and stops the job, and reports usage. It has one
thread. shepherd.py has the sequence of steps.
"""

from __future__ import annotations

import ctypes
import enum
import math
import os
import resource
import select
import signal
import time
from collections.abc import Callable

from ..checkpoints import Checkpoints
from ..confinement import JobCgroup
from ..confinement.base import signal_pids, without_container_runtime
from ..launch import hooks
from ..protocol import LaunchRequest, LineReader, Message
from ..state.spool import Spool
from .fencing import StopFileWatcher
from .resource_usage import UsageMeter
from .sessions import BROWSER_ATTACH_SECONDS, SessionListener
from .steps import Steps

ATTACH_SECONDS = 30  # How long an interactive job waits for its client.
POLL_SECONDS = 1.0
SUSPENDED_POLL_SECONDS = 2.0
# More CPU time than this shows that a suspended job is running again.
SUSPENDED_CPU_SECONDS = 0.05
USAGE_SECONDS = 30.0
PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


class SuspendReason(enum.Enum):
    """Why a job is suspended. Its walltime and its charge run on only for USER."""

    USER = enum.auto()  # The job's own user asked for it.
    CONTROLLER = enum.auto()  # An admin or preemption did.
    WORKSTATION_OWNER = enum.auto()
    CUT_OFF = enum.auto()  # Neither the controller nor the file systems answer: see fencing.py.


def become_subreaper() -> None:
    """Make this process the parent of its orphaned descendants, also after an exec."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def adopt_orphans() -> int:
    """Become a subreaper, and return a descriptor that is readable when any child has ended."""
    become_subreaper()
    child_ended, wakeup_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)
    # These signals are caught and not ignored, so that exec resets them at no cost to the child.
    for number in (signal.SIGCHLD, signal.SIGPIPE):
        signal.signal(number, lambda *_: None)
    return child_ended


class Supervisor:
    """The state of one attempt, and the handling of every event while the shepherd waits."""

    def __init__(
        self,
        spool: Spool,
        request: LaunchRequest,
        claim: Message,
        job_cgroup: JobCgroup,
        control_fifo: int,
        child_ended: int,
    ) -> None:
        """`child_ended` is the descriptor that `adopt_orphans` returns."""
        self.child_ended = child_ended
        self.spool = spool
        self.request = request
        self.claim = claim
        self.job_cgroup = job_cgroup
        self.control_fifo = control_fifo
        self.result: Message = {"type": "ended", "attempt": request["attempt"], "cause": ""}
        self.control_reader = LineReader()
        self.session_listener: SessionListener | None = None
        self.pid = 0  # The script, or the session host of an interactive job.
        # The wait status of each child that is waited for, or None while it runs.
        self.statuses: dict[int, int | None] = {}
        self.has_children = False
        self.may_go = request["nodes"] == 1
        self.steps = Steps(spool, request, claim, job_cgroup)
        self.meter = UsageMeter(job_cgroup, self.steps)
        self.suspend_reasons: set[SuspendReason] = set()
        self.is_suspended = False
        self.suspended_cpu_seconds: float | None = None
        self.stop_watcher: StopFileWatcher | None = None
        # The controller has confirmed that the predecessors have ended.
        self.may_proceed = False
        self.payload_problem = ""  # Why the daemon could not store a large payload.
        self.checkpoints: Checkpoints | None = None
        # A `stop` message that is waiting for a last checkpoint.
        self.pending_stop: Message | None = None
        self.kill_at = math.inf
        self.is_cancelled = False
        # When a cancel that came during the clean-up ends the wait for the user's files.
        self.abandon_files_at = math.inf
        self.early_signals = sorted(request["early_signals"], key=lambda s: s["seconds_before"])

    @property
    def status(self) -> int | None:
        """The wait status of the job's main process, or None if it has not ended."""
        return self.statuses.get(self.pid)

    @property
    def stopping(self) -> bool:
        """Whether the job has been asked to stop, and is killed at `kill_at`."""
        return self.kill_at < math.inf

    def _handle_events(self, seconds: float | None, *others: int) -> list[int]:
        """Wait up to `seconds` for a message, a session or the end of a child, and handle it.

        The wait also ends when one of the `others` is readable. Returns the readable descriptors.
        """
        handlers = self.steps.watches()
        if self.session_listener and not self.is_suspended:
            handlers.update(self.session_listener.watches())
        sources = [self.control_fifo, self.child_ended, *others, *handlers]
        store_worker = self.checkpoints.store_worker if self.checkpoints else None
        if store_worker:
            sources.append(store_worker.fileno())
        if self.stop_watcher:
            seconds = min(math.inf if seconds is None else seconds, self.stop_watcher.seconds_left)
        poll = select.poll()
        for source in sources:
            poll.register(source, select.POLLIN)
        milliseconds = None if seconds is None else max(seconds, 0) * 1000
        ready = [source for source, _ in poll.poll(milliseconds)]
        if self.child_ended in ready:
            os.read(self.child_ended, 4096)
        self._reap()
        for source in handlers.keys() & ready:
            handlers[source]()
        if self.checkpoints and store_worker and store_worker.fileno() in ready:
            self.checkpoints.read_store_messages()
        if self.control_fifo in ready:
            for message in self.control_reader.feed(os.read(self.control_fifo, 65536)):
                self._handle_message(message)
        if self.stop_watcher:
            self._apply_fencing(self.stop_watcher)
        return ready

    def _apply_fencing(self, stop_watcher: StopFileWatcher) -> None:
        """Kill the job if a stop file was found, and suspend it while none can be checked for."""
        stop_watcher.poll()
        if stop_watcher.has_stop_file:
            self.result["message"] = "it was given up while this node was cut off"
            self._kill_now("lost")
        elif stop_watcher.is_isolated != (SuspendReason.CUT_OFF in self.suspend_reasons):
            self._set_suspend_reason(SuspendReason.CUT_OFF, stop_watcher.is_isolated)

    def _wait_until(self, is_done: Callable[[], bool], seconds: float) -> None:
        """Handle events until `is_done`, which is called at least every second, or `seconds`."""
        deadline = time.monotonic() + seconds
        while not is_done() and (left := deadline - time.monotonic()) > 0:
            self._handle_events(min(left, POLL_SECONDS))

    def _wait_for(
        self,
        child: hooks.Subprocess,
        seconds: float,
        *,
        interruptible: bool,
        until: Callable[[], bool] = lambda: False,
    ) -> int | None:
        """Handle events until a child ends, and return its wait status.

        The child is killed, and None returned, after `seconds`, when `until` returns true (it is
        called every second), or when the job is stopped if the wait is `interruptible`.
        """
        self.statuses[child.pid] = None

        def is_over() -> bool:
            has_ended = self.statuses[child.pid] is not None
            return has_ended or (interruptible and self.stopping) or until()

        self._wait_until(is_over, seconds)
        if self.statuses[child.pid] is None:
            child.kill()
        return self.statuses.pop(child.pid)

    def _run_in_background(self, action: Callable[[], object], wait_seconds: float) -> None:
        """Run `action` in a child, which goes on alone if it takes more than `wait_seconds`."""

        def run() -> None:
            action()
            os._exit(0)

        child = hooks.Subprocess(run)
        self.statuses[child.pid] = None
        self._wait_until(lambda: self.statuses[child.pid] is not None, wait_seconds)
        del self.statuses[child.pid]
        child.output()

    def _supervise(self) -> None:
        """Handle events and timers until the job has ended, or must be killed.

        The timers count the job's running time, so they pause when its walltime does.
        """
        began = self.meter.running_seconds()
        next_sample = began + POLL_SECONDS
        next_report = began + 2 * POLL_SECONDS
        attach_timeout = (
            BROWSER_ATTACH_SECONDS if self.request.get("in_browser") else ATTACH_SECONDS
        )
        while True:
            walltime = self.request["walltime_seconds"]
            stopping = self.stopping
            self._reap()
            if self._has_ended() or time.monotonic() >= self.kill_at:
                return
            ran = self.meter.running_seconds()
            if self.request["interactive"] and not self.pid and ran - began > attach_timeout:
                self._stop("hangup")
            if ran >= next_sample:
                next_sample = ran + POLL_SECONDS * (1 if ran < 60 else 5)
                self.steps.enforce_memory()
                if self.job_cgroup.over_memory():
                    self.result["cause"] = self.result["cause"] or "memory"
                    return
                if self.job_cgroup.over_process_limit():
                    return
                self.meter.sample()
            if ran >= next_report:
                next_report = ran + min(ran, USAGE_SECONDS)
                usage = {
                    "type": "usage",
                    "attempt": self.request["attempt"],
                    **self.meter.figures(),
                }
                self.spool.notify_daemon(usage)
            due = next_sample
            if self.suspend_reasons:
                self._apply_suspension()
                self._enforce_suspension()
            if self.checkpoints and not stopping and not self.is_suspended:
                due = min(due, self.checkpoints.run_timers(ran, walltime))
                if self.pending_stop and not self.checkpoints.occasion:
                    self._stop(self.pending_stop["cause"])
                    continue
            if walltime is not None and not stopping:
                due = min(due, self._enforce_walltime(walltime, ran))
            timeout = max(0, min(due - ran, self.kill_at - time.monotonic()))
            self._handle_events(SUSPENDED_POLL_SECONDS if self.meter.is_paused else timeout)

    def _has_ended(self) -> bool:
        """Return whether the script has ended or, after a stop, every process of the job.

        After a stop, children get the whole kill delay to save their work, even if the shell died.
        """
        if not self.stopping:
            return self.status is not None
        if not self.has_children:
            return True
        # The checkpoint store's worker is a child too, but is not part of the job.
        return bool(self.checkpoints) and not self.job_cgroup.pids()

    def _enforce_walltime(self, walltime: int, ran: float) -> float:
        """Send the early signals that are due, and stop the job at its walltime.

        Returns the running time at which something is next due.
        """
        while self.early_signals:
            due: float = walltime - self.early_signals[-1]["seconds_before"]
            if due <= 0:  # The warning is longer than the walltime. Let the job set its trap first.
                due = min(walltime / 2, 30)
            due = min(due, walltime)
            if ran < due:
                return due
            early = self.early_signals.pop()
            self._signal(early["signal"], early["scope"])
        if ran >= walltime:
            self._stop("walltime")
        return walltime

    def _handle_message(self, message: Message) -> None:
        """Act on a message from the controller or the daemon."""
        kind = message["type"]
        # The controller repeats a `stop`, so only the first cancel and a forced one are news.
        is_cancel = kind == "stop" and message["cause"] == "cancelled"
        is_new_cancel = is_cancel and (message.get("at_once") or not self.is_cancelled)
        self.is_cancelled |= is_cancel
        # The job has ended, and only the clean-up is left.
        if "started_at" in self.result and not self.session_listener:
            if is_new_cancel:
                delay = 0 if message.get("at_once") else self.request["kill_delay_seconds"]
                self.abandon_files_at = time.monotonic() + delay
            return
        if kind == "stop" and message.get("at_once"):
            self._kill_now(message["cause"])
        elif kind == "stop" and self.status is None and not self.stopping:
            if self.checkpoints and message.get("checkpoint") and "started_at" in self.result:
                if not self.pending_stop:
                    self.pending_stop = message
                    self._apply_suspension()
                    self.checkpoints.request_checkpoint("stop", self.meter.running_seconds())
            else:
                self._stop(message["cause"])
            if "message" in message:
                self.result["message"] = message["message"]
        elif kind == "checkpoint" and self.checkpoints and not self.stopping:
            self.checkpoints.request_checkpoint("asked", self.meter.running_seconds())
        elif kind == "payload":
            self.payload_problem = message.get("problem", "")
        elif kind == "go":
            self.may_go = True
        elif kind == "proceed":
            self.may_proceed = True
        elif kind == "walltime":
            self.request["walltime_seconds"] = message["seconds"]
        elif kind == "signal" and self.session_listener:
            self._signal(message["signal"], message["scope"], message.get("step"))
        elif kind in ("suspend", "resume"):
            self.suspend_reasons -= {SuspendReason.CONTROLLER, SuspendReason.USER}
            if kind == "suspend":
                by_user = message.get("by_choice")
                self.suspend_reasons.add(
                    SuspendReason.USER if by_user else SuspendReason.CONTROLLER
                )
            self._apply_suspension()
        elif kind == "owner" and self.request["harvested"]:
            self._set_suspend_reason(SuspendReason.WORKSTATION_OWNER, message["state"] != "away")

    def _set_suspend_reason(self, reason: SuspendReason, applies: bool) -> None:
        if applies:
            self.suspend_reasons.add(reason)
        else:
            self.suspend_reasons.discard(reason)
        self._apply_suspension()

    def _apply_suspension(self) -> None:
        """Suspend or resume the job and its clock, to match `suspend_reasons`.

        A job that is being stopped, or soon will be, runs so that it can save its work.
        """
        reasons = set() if self.stopping or self.pending_stop else self.suspend_reasons
        ran = self.meter.running_seconds()
        walltime = self.request["walltime_seconds"]
        if self.checkpoints and self.checkpoints.is_taking_last(ran, walltime):
            reasons = reasons - {SuspendReason.USER}
        pauses_clock = bool(reasons - {SuspendReason.USER})
        if pauses_clock != self.meter.is_paused:
            if pauses_clock:
                self.meter.pause()
            else:
                self.meter.resume()
            self.suspended_cpu_seconds = None
        if bool(reasons) != self.is_suspended:
            self.is_suspended = bool(reasons)
            if "started_at" not in self.result:  # Until then, only CRIU can be in the cgroup.
                return
            if self.is_suspended:
                self.job_cgroup.suspend()
            else:
                self.job_cgroup.resume()

    def _enforce_suspension(self) -> None:
        """Freeze a suspended job that is using CPU time.

        Its user can send it SIGCONT, and would then compute without being charged.
        """
        if self.meter.is_paused:
            used = self.job_cgroup.cpu_seconds()
            if self.suspended_cpu_seconds is None:
                self.suspended_cpu_seconds = used
            elif used > self.suspended_cpu_seconds + SUSPENDED_CPU_SECONDS:
                self.suspended_cpu_seconds = used
                self.job_cgroup.freeze()

    def _kill_now(self, cause: str) -> None:
        """Kill the job without the kill delay, since its task may be about to run elsewhere."""
        self.result["cause"] = self.result["cause"] or cause
        self.kill_at = min(self.kill_at, time.monotonic())

    def _stop(self, cause: str) -> None:
        """Send the job its stop signal, and set the time at which it is killed.

        The cause `done` is for the other nodes of a job whose script has ended, and has no delay.
        """
        if not self.stopping:
            self.result["cause"] = cause
            delay = 0 if cause == "done" else self.request["kill_delay_seconds"]
            self.kill_at = time.monotonic() + delay
            if self.session_listener:
                self.steps.announce_stop(cause)
                self._signal(self.request["stop_signal"], "all")
                self._apply_suspension()

    def _signal(self, name: str, scope: str, step: int | None = None) -> None:
        """Signal `all` processes, the `script` alone, or those of all `steps` or of one `step`."""
        number = signal.Signals[f"SIG{name}"]
        if scope == "all":
            signal_pids(without_container_runtime(self.job_cgroup.pids(), number), number)
        elif scope == "script":
            if self.pid and self.status is None:
                signal_pids([self.pid], number)
        else:
            self.steps.send_signal(number, step)

    def _reap(self) -> None:
        """Collect every child that has ended, and update `has_children`."""
        self.has_children = True
        try:
            while True:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
                if not pid:
                    break
                self._on_child_ended(pid, status, usage)
        except ChildProcessError:
            self.has_children = False

    def _on_child_ended(self, pid: int, status: int, usage: resource.struct_rusage) -> None:
        if self.stop_watcher and pid == self.stop_watcher.pid:
            self.stop_watcher.on_check_ended(status)
            return
        self.meter.record_process_peak(usage.ru_maxrss * 1024, self.steps.on_child_ended(pid))
        if pid in self.statuses and self.statuses[pid] is None:
            self.statuses[pid] = status
        if self.session_listener:
            self.session_listener.forget(pid)
        if self.checkpoints:
            self.checkpoints.child_ended(pid, status)
