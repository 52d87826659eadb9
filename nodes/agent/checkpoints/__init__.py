"""An attempt's checkpoints: when they are due, requesting them, and reporting the outcome.

With the method `signal` the job saves its own state, and with `criu` the agent saves it (criu/).
Either way the files go to the task's store (store.py), which a worker process maintains as the user
(store_worker.py).
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable

from ..confinement.base import signal_pids
from ..launch import hooks
from ..launch.errors import LaunchError
from ..launch.job_process import Launcher
from ..protocol import Checkpointing, Message
from ..state.spool import Spool
from .criu import Criu
from .store import Store
from .store_worker import (
    CHECKPOINT_REQUESTED,
    CLOSE_AND_DELETE,
    CLOSE_AND_KEEP,
    CheckpointStoreWorker,
)

PERIODIC = "periodic"


class Checkpoints:
    """The checkpoints of one attempt, as managed by the shepherd on the job's first node.

    Times, such as `ran`, are the attempt's running time in seconds, so suspension is left out.
    """

    def __init__(
        self, settings: Checkpointing, launcher: Launcher, spool: Spool, *, has_criu: bool
    ) -> None:
        self.settings = settings
        self.launcher = launcher
        self.spool = spool
        self.attempt = launcher.request["attempt"]
        self.store = Store(launcher.user_path(settings["directory"]), self.attempt)
        self.store_worker: CheckpointStoreWorker | None = None
        self.criu: Criu | None = None
        if has_criu and settings["method"] == "criu" and settings["key"]:
            self.criu = Criu(settings, launcher, spool.images_path(self.attempt))
        self.count = 0
        self.occasion = ""  # Why the checkpoint in progress was requested, or "" if none is.
        self._deadline = math.inf
        self._next_periodic = settings["interval_seconds"] or math.inf
        self._last_walltime = 0
        self._last_problem = ""
        # The wait statuses of children that end during a restore, when the script's pid is not
        # known.
        self._ended_during_restore: dict[int, int] | None = None

    def open(self, wait_until_readable: Callable[[int], object]) -> Message:
        """Open the store, and set the job's variables. Returns entries for the `started` report."""
        store_worker = CheckpointStoreWorker(self.store, self.launcher.account)
        wait_until_readable(store_worker.fileno())
        messages = store_worker.read()
        answer = messages[0] if messages else {"problem": f"{self.store.path} does not answer"}
        if problem := answer.get("problem"):
            signal_pids([store_worker.pid], signal.SIGKILL)
            if self.settings["has_one"]:  # Starting from the beginning would lose the job's work.
                raise LaunchError(f"its checkpoint is out of reach: {problem}")
            return {"restored": "", "checkpoint_problem": problem}
        if (
            self.settings["has_one"]
            and not answer["restart"]
            and self.launcher.request.get("cautious")
        ):
            signal_pids([store_worker.pid], signal.SIGKILL)  # Another node may see the checkpoint.
            raise LaunchError("its checkpoint is not on this node", doubtful=True)
        self.store_worker = store_worker
        self.store.restart = answer["restart"]
        if self.settings["method"] == "signal":
            self.launcher.request["environment"].update(
                FAIRWAY_CHECKPOINT_DIR=self.store.next,
                FAIRWAY_RESTART_DIR=self.store.restart,
                FAIRWAY_RESTARTED="1" if self.store.restart else "0",
            )
        return {"restored": self.store.restart}

    def restore(
        self, wait_for: Callable[[hooks.Subprocess], int | None], result: Message
    ) -> tuple[int, int | None]:
        """Restore the job from its CRIU checkpoint, if it has one.

        Returns the script's pid, or 0 if the script must start from the beginning, and the script's
        wait status if it has already ended.
        """
        if self.settings["method"] != "criu" or not self.store.restart:
            return 0, None
        if not self.criu:  # Starting from the beginning would lose the job's work.
            raise LaunchError("its checkpoint cannot be restored on this node, which has no CRIU")
        self._ended_during_restore = {}
        status = wait_for(self.criu.start_restore(self.store.restart))
        ended = self._ended_during_restore
        self._ended_during_restore = None
        if problem := self.criu.end_restore(status):
            problem = f"the checkpoint {self.store.restart} cannot be used: {problem}"
            self.launcher.warning = f"the job starts from the beginning, for {problem}"
            result.update(restored="", restore_problem=problem)
            return 0, None
        result.update(self.criu.outputs())
        return self.criu.script_pid, ended.get(self.criu.script_pid)

    def script_began(self, pid: int, result: Message) -> None:
        """Record the pid and output files of a script that started from the beginning."""
        if self.criu:
            self.criu.script_pid = pid
            self.criu.streams = {name: result[name] for name in ("stdout", "stderr")}

    def child_ended(self, pid: int, status: int | None) -> None:
        """Handle the end of any child of the shepherd, which may be CRIU's worker."""
        if self._ended_during_restore is not None:
            self._ended_during_restore[pid] = status or 0
        elif self.criu and self.criu.worker and self.criu.worker.pid == pid:
            problem = self.criu.end_dump(status)
            if problem and self.occasion:
                self._fail(problem)
            elif self.store_worker:
                self.store_worker.send(CHECKPOINT_REQUESTED)

    def request_checkpoint(self, occasion: str, ran: float) -> None:
        """Request a checkpoint, unless one is in progress. `occasion` stays set until it ends."""
        is_in_progress = bool(self.occasion)
        self.occasion = occasion
        if is_in_progress:
            return
        self._deadline = ran + self.settings["time_limit_seconds"]
        if not self.store_worker:
            self._fail(f"{self.store.path} is out of reach")
        elif problem := self._trigger():
            self._fail(problem)
        else:
            self.store_worker.send(CHECKPOINT_REQUESTED)

    def _trigger(self) -> str:
        """Start CRIU, or signal the job. Returns why that was not possible, or ""."""
        if self.settings["method"] == "criu":
            return self.criu.start_dump(self.store.next) if self.criu else "this node has no CRIU"
        names: list[str] = []
        with contextlib.suppress(OSError):
            names = os.listdir(self.launcher.node_values["jobdir"])
        # A process asks for the signal by creating `checkpoint.PID`. The user can create any such
        # file, so only processes of the job are signalled.
        subscribers = [
            pid for pid in self.launcher.job_cgroup.pids() if f"checkpoint.{pid}" in names
        ]
        signal_pids(subscribers, signal.Signals[f"SIG{self.settings['signal']}"])
        return (
            "" if subscribers else "no process of the job has made $FAIRWAY_JOB_DIR/checkpoint.PID"
        )

    def run_timers(self, ran: float, walltime: int | None) -> float:
        """Request or time out checkpoints as due. Returns when something is next due."""
        if self.occasion and ran >= self._deadline:
            self._fail(f"it was not done within {self.settings['time_limit_seconds']} s")
        if walltime and ran >= self._last_due(walltime):
            self._last_walltime = walltime
            self.request_checkpoint("walltime", ran)
        if ran >= self._next_periodic:
            self._next_periodic = ran + self.settings["interval_seconds"]
            self.request_checkpoint(self.occasion or PERIODIC, ran)
        deadline = self._deadline if self.occasion else math.inf
        return min(self._last_due(walltime), self._next_periodic, deadline)

    def _last_due(self, walltime: int | None) -> float:
        """Return when the last checkpoint before the end of the walltime is due."""
        if not walltime or walltime == self._last_walltime:
            return math.inf
        return walltime - min(self.settings["time_limit_seconds"], walltime / 5)

    def is_taking_last(self, ran: float, walltime: int | None) -> bool:
        """Return whether the last checkpoint before the walltime is due or in progress."""
        return self.occasion == "walltime" or ran >= self._last_due(walltime)

    def read_store_messages(self) -> None:
        """Handle the store worker's messages. A worker that has sent none is killed."""
        if not self.store_worker:
            return
        messages = self.store_worker.read()
        if messages is None:
            signal_pids([self.store_worker.pid], signal.SIGKILL)
            self.store_worker = None
        for message in messages or ():
            if "problem" in message:
                self._fail(message["problem"])
            else:
                self.count += 1
                self._last_problem = ""
                saved = {"count": self.count, "directory": message["saved"], "at": time.time()}
                self.spool.announce(self._conclude(saved))

    def close(self, wait_until: Callable[[Callable[[], bool]], object], *, finished: bool) -> None:
        """Close the store, deleting its checkpoints if the task has `finished`.

        A job may save its state just before it exits, so the worker first checks for a new
        checkpoint. `wait_until` handles the shepherd's events until a condition holds, or gives up.
        """
        if criu := self.criu:
            if not finished:  # The worker may still be storing the images.
                wait_until(lambda: not criu.worker)
                if criu.worker:
                    criu.worker.kill()
                    self.child_ended(criu.worker.pid, None)
            criu.close()
        if self.store_worker:
            self.store_worker.send(CLOSE_AND_DELETE if finished else CLOSE_AND_KEEP)
            wait_until(lambda: not self.store_worker)
        while self.store_worker:
            self.read_store_messages()

    def _fail(self, problem: str) -> None:
        """Report a failed checkpoint, unless it is a periodic one that failed like the last."""
        report = self._conclude({"problem": problem})
        if report["occasion"] != PERIODIC or problem != self._last_problem:
            self.spool.notify_daemon(report)
        self._last_problem = problem

    def _conclude(self, outcome: Message) -> Message:
        """Return the report of the checkpoint in progress, and mark it as ended."""
        occasion = self.occasion or PERIODIC
        self.occasion = ""
        return {"type": "checkpoint", "attempt": self.attempt, "occasion": occasion, **outcome}
