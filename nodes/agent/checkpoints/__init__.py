"""An attempt's checkpoints: when they are due, asking for them, and reporting how that went."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable

from ..confinement.base import send_to
from ..launch import hooks
from ..launch.job_process import Launcher, LaunchError
from ..protocol import Checkpointing, Message
from ..state.spool import Spool
from .criu import Criu
from .store import Store
from .store_worker import CheckpointStoreWorker

OPEN_SECONDS = 120
PERIODIC = "periodic"


class Checkpoints:
    """For the job's first node. Times are the attempt's running time, so suspension is left out."""

    def __init__(
        self, rules: Checkpointing, launcher: Launcher, spool: Spool, *, has_criu: bool
    ) -> None:
        self.rules, self.launcher, self.spool = rules, launcher, spool
        self.attempt = launcher.order["attempt"]
        self.store = Store(launcher.users_path(rules["directory"]), self.attempt)
        self.clerk: CheckpointStoreWorker | None = None
        self.criu: Criu | None = None
        if has_criu and rules["method"] == "criu" and rules["key"]:
            self.criu = Criu(rules, launcher, spool.images(self.attempt))
        self.count = 0
        self.occasion = ""  # Of the one that is awaited.
        self._deadline = math.inf
        self._next_periodic = rules["interval_seconds"] or math.inf
        self._last_walltime = 0
        self._problem = ""
        self._ended: dict[int, int] | None = None  # Children, while the script's pid is unknown.

    def open(self) -> Message:
        """Give the job its variables. Returns what the report of its start should say."""
        clerk = CheckpointStoreWorker(self.store, self.launcher.account)
        silence = {"problem": f"{self.store.path} does not answer"}
        if problem := (answer := (clerk.read(OPEN_SECONDS) or [silence])[0]).get("problem"):
            send_to([clerk.pid], signal.SIGKILL)
            if self.rules["has_one"]:  # To begin again would throw its work away.
                raise LaunchError(f"its checkpoint is out of reach: {problem}")
            return {"restored": "", "checkpoint_problem": problem}
        if self.rules["has_one"] and not answer["restart"] and self.launcher.order.get("cautious"):
            send_to([clerk.pid], signal.SIGKILL)  # Another node may see it.
            raise LaunchError("its checkpoint is not on this node", doubtful=True)
        self.clerk, self.store.restart = clerk, answer["restart"]
        if self.rules["method"] == "signal":
            self.launcher.order["environment"].update(
                FAIRWAY_CHECKPOINT_DIR=self.store.next,
                FAIRWAY_RESTART_DIR=self.store.restart,
                FAIRWAY_RESTARTED=str(int(bool(self.store.restart))),
            )
        return {"restored": self.store.restart}

    def restore(
        self, wait_for: Callable[[hooks.Subprocess], int | None], result: Message
    ) -> tuple[int, int | None]:
        """The pid of a script that CRIU has brought back, or 0; and its status, if it has ended."""
        if self.rules["method"] != "criu" or not self.store.restart:
            return 0, None
        if not self.criu:  # To begin again would throw its work away.
            raise LaunchError("its checkpoint cannot be restored on this node, which has no CRIU")
        self._ended = {}
        status = wait_for(self.criu.start_restore(self.store.restart))
        ended, self._ended = self._ended, None
        if problem := self.criu.end_restore(status):
            problem = f"the checkpoint {self.store.restart} cannot be used: {problem}"
            self.launcher.warning = f"the job starts from the beginning, for {problem}"
            result.update(restored="", restore_problem=problem)
            return 0, None
        result.update(self.criu.outputs())
        return self.criu.script, ended.get(self.criu.script)

    def script_began(self, pid: int, result: Message) -> None:
        if self.criu:
            self.criu.script = pid
            self.criu.streams = {name: result[name] for name in ("stdout", "stderr")}

    def child_ended(self, pid: int, status: int | None) -> None:
        if self._ended is not None:
            self._ended[pid] = status or 0
        elif self.criu and self.criu.worker and self.criu.worker.pid == pid:
            if (problem := self.criu.end_dump(status)) and self.occasion:
                self._fail(problem)
            elif self.clerk:
                self.clerk.tell(b"!")

    def take(self, occasion: str, ran: float) -> None:
        """Ask for one, unless one is on its way. `occasion` stays set until the answer."""
        was_awaited, self.occasion = self.occasion, occasion
        if was_awaited:
            return
        self._deadline = ran + self.rules["time_limit_seconds"]
        if not self.clerk:
            self._fail(f"{self.store.path} is out of reach")
        elif problem := self._ask():
            self._fail(problem)
        else:
            self.clerk.tell(b"!")

    def _ask(self) -> str:
        if self.rules["method"] == "criu":
            return self.criu.start_dump(self.store.next) if self.criu else "this node has no CRIU"
        names: list[str] = []
        with contextlib.suppress(OSError):
            names = os.listdir(self.launcher.places["jobdir"])
        # The user wrote these names, so only the job's own processes are believed.
        enlisted = [pid for pid in self.launcher.job_cgroup.pids() if f"checkpoint.{pid}" in names]
        send_to(enlisted, signal.Signals[f"SIG{self.rules['signal']}"])
        return "" if enlisted else "no process of the job has made $FAIRWAY_JOB_DIR/checkpoint.PID"

    def keep_time(self, ran: float, walltime: int | None) -> float:
        """Do what is due, and return the running time at which something is next due."""
        if self.occasion and ran >= self._deadline:
            self._fail(f"it was not done within {self.rules['time_limit_seconds']} s")
        if walltime and ran >= self._last_due(walltime):
            self._last_walltime = walltime
            self.take("walltime", ran)
        if ran >= self._next_periodic:
            self._next_periodic = ran + self.rules["interval_seconds"]
            self.take(self.occasion or PERIODIC, ran)
        deadline = self._deadline if self.occasion else math.inf
        return min(self._last_due(walltime), self._next_periodic, deadline)

    def _last_due(self, walltime: int | None) -> float:
        if not walltime or walltime == self._last_walltime:
            return math.inf
        return walltime - min(self.rules["time_limit_seconds"], walltime / 5)

    def is_taking_last(self, ran: float, walltime: int | None) -> bool:
        """Whether the one before the end of the walltime is due, or on its way."""
        return self.occasion == "walltime" or ran >= self._last_due(walltime)

    def hear(self, seconds: float = 0) -> None:
        """Take in what the clerk says."""
        if not self.clerk:
            return
        if (messages := self.clerk.read(seconds)) is None:
            send_to([self.clerk.pid], signal.SIGKILL)
            self.clerk = None
        for message in messages or ():
            if "problem" in message:
                self._fail(message["problem"])
            else:
                self.count, self._problem = self.count + 1, ""
                saved = {"count": self.count, "directory": message["saved"], "at": time.time()}
                self.spool.announce(self._report(saved))

    def close(self, *, finished: bool) -> None:
        """A job may save its state as its last act, so the clerk looks once more."""
        if self.criu:
            if (worker := self.criu.worker) and not finished:  # It may be storing the images.
                self.child_ended(worker.pid, worker.wait(self.rules["time_limit_seconds"]))
            self.criu.close()
        deadline = time.monotonic() + self.rules["time_limit_seconds"]
        if self.clerk:
            self.clerk.tell(b"f" if finished else b"k")
        while self.clerk:
            self.hear(deadline - time.monotonic())

    def _fail(self, problem: str) -> None:
        report = self._report({"problem": problem})
        if report["occasion"] != PERIODIC or problem != self._problem:
            self.spool.tell(report)
        self._problem = problem

    def _report(self, outcome: Message) -> Message:
        occasion, self.occasion = self.occasion or PERIODIC, ""
        return {"type": "checkpoint", "attempt": self.attempt, "occasion": occasion, **outcome}
