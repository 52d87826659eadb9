"""What a shepherd does both before and after its job: the site's scripts, staging and charging."""

from __future__ import annotations

import contextlib
import json
import math
import signal
import time
from collections.abc import Callable

from ..launch import hooks, job_process
from ..protocol import Message
from ..util import accounts
from . import fencing, ssh_sessions
from .supervisor import Supervisor

FREE_LAUNCH_SECONDS = 5  # A launch that fails within this time is not charged.
# A small write to a user's files goes on in the background after this long.
WRITE_WAIT_SECONDS = 2
MAX_OVERTIME_SECONDS = 3600  # How far staging out may run past the walltime.
UNLIMITED_STAGING_SECONDS = 86400  # The limit on staging for a job with no walltime.


class NodeFaultError(Exception):
    """The job could not start, and the node is at fault."""


class EndedEarlyError(Exception):
    """The attempt ended before the job started. The shepherd's result already has the cause."""


class ShepherdBase(Supervisor):
    """The base of `StartUp` and `Teardown`."""

    launcher: job_process.Launcher
    process_limit: int

    def _handle_message(self, message: Message) -> None:
        if message["type"] != "ssh":
            super()._handle_message(message)
            return
        state = ssh_sessions.SUSPENDED if self.is_suspended else ssh_sessions.RUNNING
        if self.stopping or not self.session_listener:
            state = ssh_sessions.NOT_RUNNING
        ssh_sessions.answer(self.spool, message, state, self.launcher)

    def _write_as(self, account: accounts.Account, write: Callable[[], object]) -> None:
        """Make a small change to a user's files, without letting a hung mount delay the attempt."""

        def write_as_user() -> None:
            signal.alarm(fencing.FILE_SECONDS)
            account.become()
            write()

        self._run_in_background(write_as_user, WRITE_WAIT_SECONDS)

    def _charge(self, seconds: float) -> None:
        """Count a wait that the job's owner could have prolonged as walltime, unless brief."""
        if seconds > FREE_LAUNCH_SECONDS:
            ran = self.result.get("running_seconds", 0) + seconds
            walltime = self.request["walltime_seconds"]
            self.result["running_seconds"] = round(min(ran, walltime or ran), 3)

    def _run_hook(self, what: str, command: str, *, interruptible: bool) -> str:
        """Run the prolog or the epilog, if the site has one. Returns how it failed, or ""."""
        if not command:
            return ""
        seconds = self.request["script_seconds"]
        variables = {
            "FAIRWAY_JOB_TMPDIR": self.launcher.node_values["tmpdir"],
            "FAIRWAY_JOB_GPUS": self.launcher.node_values["gpus"],
            "FAIRWAY_JOB_EXIT_CODE": str(self.result.get("exit_code", "")),
        }
        script = hooks.start_script(command, {**self.request["script_environment"], **variables})
        status = self._wait_for(script, seconds, interruptible=interruptible)
        return hooks.describe_failure(what, script, status, seconds)

    def _stage(self, direction: str) -> str:
        """Stage files `in` or `out`. Returns what could not be copied, or "".

        Beyond the free seconds, the time counts as walltime, except while the controller is
        unreachable. Staging out may run past the walltime by up to another walltime, and an hour at
        most, so that results are not lost. A cancelled job gets only the free seconds, or the kill
        delay if it is cancelled during the copy.
        """
        ran = self.result.get("running_seconds", 0)
        counted = -float(self.request.get("free_staging_seconds") or 0)
        walltime = self.request["walltime_seconds"] or ran + UNLIMITED_STAGING_SECONDS
        left = max(walltime - ran, 0)
        limit = left
        if direction == "out":
            limit = 0 if self.is_cancelled else left + min(walltime, MAX_OVERTIME_SECONDS)
        polled_at = time.monotonic()

        def is_late() -> bool:
            nonlocal counted, polled_at
            now = time.monotonic()
            if not fencing.is_cut_off(self.spool.path):
                counted += now - polled_at
            polled_at = now
            return bool(counted >= limit) or now >= self.abandon_files_at

        copier = hooks.Subprocess(lambda: self.launcher.exec_staging(direction))
        status = self._wait_for(copier, math.inf, interruptible=direction == "in", until=is_late)
        if counted > 0:
            self.result["running_seconds"] = round(ran + min(counted, left), 3)
        answer, errors = copier.output(1 << 16)
        with contextlib.suppress(ValueError):
            copied = json.loads(answer)
            for key in {"stdout", "stderr", "output_host"}.intersection(copied):
                self.result[key] = copied[key]
        if status is None and self.is_cancelled:
            self.result["cause"] = self.result["cause"] or "cancelled"
            return "the job was cancelled before the copying ended"
        if status is None and counted >= limit:
            return "the copying did not end within the job's walltime"
        if status == 0:
            return ""
        return errors.rpartition("\n")[2][:2000] or "the copying was ended"
