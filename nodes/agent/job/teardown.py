"""A shepherd's steps after its job has ended: kill, measure, stage out and clean up."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

from ..checkpoints import Checkpoints
from ..launch import job_process, scratch
from . import failed_stageout
from .shepherd_base import WRITE_WAIT_SECONDS, ShepherdBase

KILL_SECONDS = 2  # A process that outlives SIGKILL by this long is stuck in the kernel.
MAX_STUCK_BYTES = 100 * 1024**2  # Stuck processes with more memory than this keep the job open.
REMOVAL_WAIT_SECONDS = 10  # Removing the job's directories then goes on in the background.
RECENT_SECONDS = 1  # A scratch directory that answered this recently is taken to answer still.


class Teardown(ShepherdBase):
    """Ends what is left of the job, and completes its result."""

    has_stuck_processes: bool
    removed_directories: list[int]
    set_up_at: float

    def _kill_and_measure(self) -> None:
        """Kill the job's remaining processes, and add its exit status and usage to the result."""
        if self.pid and self.status is None:
            os.kill(self.pid, signal.SIGKILL)
        self._kill_processes()
        if self.pid and self.status is None and not self.has_stuck_processes:
            self._on_child_ended(*os.wait4(self.pid, 0))
        self._reap()
        self.steps.close()
        if "started_at" not in self.result:
            return
        result = self.result
        is_over_memory = self.steps.passed_job_memory or self.job_cgroup.over_memory()
        if result["cause"] in ("", "done") and is_over_memory:
            result["cause"] = "memory"
        if self.status is not None:
            code = os.waitstatus_to_exitcode(self.status)
            result.update({"exit_code": code} if code >= 0 else {"signal": -code})
            if self.request["interactive"] and code == -signal.SIGHUP:
                result["cause"] = result["cause"] or "hangup"
        elif self.pid:  # It is stuck, and dies of the signal when it wakes.
            result["signal"] = int(signal.SIGKILL)
        if self.job_cgroup.reached_process_limit():
            result["process_limit"] = self.process_limit
        result.update(self.meter.figures())

    def _kill_processes(self) -> None:
        """Kill the job's processes, and wait for them as long as they hold memory or GPUs.

        A process that is stuck in the kernel will never run again, so it needs no core. Waiting
        for it would let a hung mount keep the job, and its cores, for ever.
        """
        may_hold_gpus = self.request["ngpus"] and "started_at" in self.result
        while not self.job_cgroup.kill(KILL_SECONDS):
            if not may_hold_gpus and self.job_cgroup.resident_bytes() <= MAX_STUCK_BYTES:
                self.has_stuck_processes = True
                return

    def _close_checkpoints(self, checkpoints: Checkpoints) -> None:
        def wait_until(is_done: Callable[[], bool]) -> None:
            self._wait_until(
                lambda: is_done() or time.monotonic() >= self.abandon_files_at, seconds
            )

        began = time.monotonic()
        seconds = checkpoints.settings["time_limit_seconds"]
        if self.is_cancelled and not self.pending_stop:
            seconds = min(seconds, max(self.request["kill_delay_seconds"], WRITE_WAIT_SECONDS))
        result = self.result
        count = checkpoints.count
        has_succeeded = not result["cause"] and result.get("exit_code") == 0
        checkpoints.close(wait_until, finished=has_succeeded and not self.pending_stop)
        self._charge(time.monotonic() - began)
        # A job that was asked for a last checkpoint may save its state and exit with 0, which does
        # not mean that it has finished.
        if self.pending_stop and not (has_succeeded and checkpoints.count == count):
            result["cause"] = result["cause"] or self.pending_stop["cause"]
        result["finished"] = has_succeeded and not result["cause"]

    def _clean_up(self) -> None:
        """Stage files out, run the epilog, and remove the job's directories."""
        request = self.request
        claim = self.claim
        result = self.result
        self._append_end_note()
        has_output = self.launcher.keeps_output and "stdout" in result
        if has_output or (request["stages_out"] and "started_at" in result):
            directories = [self.launcher.node_values["workdir"]]
            if has_output:
                directories.append(claim["jobdir"])
            self.spool.announce({**result, "type": "staging", "directories": directories})
            if problem := self._stage("out"):
                result["kept"] = failed_stageout.record(
                    self.spool.path, claim, problem, directories
                )
        if problem := self._run_hook("epilog", request["epilog"], interruptible=False):
            result.setdefault("drain", problem)
        if "kept" not in result:
            self._remove_directories()

    def _remove_directories(self) -> None:
        """Remove the job's directories. A child does so, unless it is sure to be quick."""
        paths = (self.claim["tmpdir"], self.claim["jobdir"])
        account = self.launcher.account
        is_recent = time.monotonic() - self.set_up_at < RECENT_SECONDS
        if is_recent and not self.request.get("private_tmp"):
            names = [name.partition("/")[2] for name in self.request["files"]]
            self.removed_directories = scratch.open_directories(*paths)
            if not scratch.remove_if_unused(*paths, account, [job_process.SCRIPT_NAME, *names]):
                return
        self._run_in_background(lambda: scratch.remove(*paths, account), REMOVAL_WAIT_SECONDS)

    def _append_end_note(self) -> None:
        """Append to the job's error file why the system ended the job."""
        cause = self.result["cause"]
        note = self.request["notes"].get(cause, "").replace("{now}", time.strftime("%FT%T"))
        note = note.replace("{ran}", str(round(self.result.get("running_seconds", 0))))
        if cause == "launch":
            note = f"The job could not start: {self.result.get('message')}"
        if limit := self.result.get("process_limit"):
            note = f"The job reached its limit of {limit} processes and threads\n{note}".strip()
        if note and "stderr" in self.result:

            def append() -> None:
                file = os.open(self.result["stderr"], os.O_RDWR | os.O_APPEND | os.O_NONBLOCK)
                size = os.fstat(file).st_size
                unfinished = size and os.pread(file, 1, size - 1) != b"\n"
                line = note.encode("utf-8", "surrogateescape")
                os.write(file, (b"\n" if unfinished else b"") + line + b"\n")

            self._write_as(self.launcher.account, append)
