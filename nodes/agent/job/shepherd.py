"""The shepherd: the process that runs one attempt on one node, and records the result.

It needs neither the daemon nor a link. It enforces the walltime itself, and by the time that it
records the end, every process is dead and the cgroups and TMPDIR are gone.

    set up -> prepare -> ready -> go -> run -> stage out -> epilog -> end

To set up, it looks the account up and creates TMPDIR: see setup_lock.py. To prepare, it creates the
cgroup, waits for a large payload, runs the prolog, stops any predecessors, and stages files in. Any
time that the job's owner could prolong counts as walltime. Only its children touch the owner's
paths, so it reads its messages whatever they are stuck on.

Only a job on several nodes waits for `go`, and only its first node runs the script.

This file has the sequence of steps. supervisor.py has the event loop that runs while a step waits.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import socket
import time
from collections.abc import Callable

from ..checkpoints import Checkpoints
from ..confinement import JobCgroup
from ..confinement.base import default_process_limit
from ..host import disk_space, mounts
from ..launch import hooks, job_process, scratch
from ..launch.errors import LaunchError, LaunchStep
from ..protocol import Checkpointing, Predecessor, add_payload
from ..state import payloads
from ..state.spool import Spool
from ..util import accounts
from . import failed_stageout, fencing, setup_lock, shepherd_pool
from .sessions import MAIN_SESSION, SessionListener, session_group
from .supervisor import POLL_SECONDS, Supervisor, SuspendReason, adopt_orphans

LAUNCH_SECONDS = 120
MIN_LAUNCH_SECONDS = 3  # A launch gets this long, however short the walltime is.
FREE_LAUNCH_SECONDS = 5  # A launch that fails within this time is not charged.
KILL_SECONDS = 2  # A process that outlives SIGKILL by this long is stuck in the kernel.
MAX_STUCK_BYTES = 100 * 1024**2  # Stuck processes with more memory than this keep the job open.
# How long the attempt waits for a small write to its user's files, and for the removal of its
# directories. After that, the work goes on in the background.
WRITE_WAIT_SECONDS = 2
REMOVAL_WAIT_SECONDS = 10
RECENT_SECONDS = 1  # A scratch directory that answered this recently is taken to answer still.
MAX_OVERTIME_SECONDS = 3600  # How far staging out may run past the walltime.
UNLIMITED_STAGING_SECONDS = 86400  # The limit on staging for a job with no walltime.
# The exit codes of the child that checks a directory.
_DIRECTORY_OK = 0
_NODE_LACKS_DIRECTORY = 1
_DIRECTORY_MAY_BE_UNMOUNTED = 3


class NodeFaultError(Exception):
    """The job could not start, and the node is at fault."""


class _EndedEarlyError(Exception):
    """The attempt ended before the job started. The shepherd's result already has the cause."""


def serve(
    spool: Spool,
    job_cgroup_for: Callable[[int], JobCgroup],
    first: shepherd_pool.Assignment,
    offer_fd: int,
) -> None:
    """Run one attempt after another, until one leaves a process or a descriptor behind.

    Between attempts, this process waits as an idle shepherd: see shepherd_pool.py.
    """
    child_ended = adopt_orphans()
    offer_sender = socket.socket(fileno=offer_fd)
    idle_descriptors = _count_descriptors() - 1  # Without the attempt's control FIFO.
    assignment: shepherd_pool.Assignment | None = first
    while assignment:
        request, claim, control_fifo = assignment
        job_cgroup = job_cgroup_for(request["attempt"])
        Shepherd(spool, request, claim, job_cgroup, control_fifo, child_ended).run()
        if _has_children() or _count_descriptors() != idle_descriptors:
            return
        assignment = shepherd_pool.wait_for_assignment(offer_sender)


def _count_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


class Shepherd(Supervisor):
    """Takes one attempt through its steps, from preparation to clean-up."""

    launcher: job_process.Launcher

    def run(self) -> None:
        """Run the attempt, and record its result in the spool."""
        # Descriptors of the removed directories. Closing them waits for the disk, so it is done
        # after the end has been reported.
        self.removed_directories: list[int] = []
        self.has_stuck_processes = False
        try:
            self._set_up()
        except accounts.AccountError as error:
            lacks = "account" if isinstance(error, accounts.MissingAccountError) else ""
            self.result.update(cause="launch", message=str(error), lacks=lacks)
            is_ours = setup_lock.acquire(self.control_fifo)
        else:
            if is_ours := setup_lock.acquire(self.control_fifo):
                self._run_job()
                self._clean_up()
            else:
                scratch.remove(self.claim["tmpdir"], self.claim["jobdir"], self.launcher.account)
        if is_ours:
            self.spool.record_end(self.result)
        os.close(self.control_fifo)  # This makes the daemon report the end.
        self.spool.sync(self.request["attempt"])
        for directory in self.removed_directories:
            os.close(directory)
        if self.has_stuck_processes:
            self.job_cgroup.kill()
            self.job_cgroup.remove()

    def _set_up(self) -> None:
        """Look the account up, and create the job's directories. `_prepare` reports a fault."""
        claim = self.claim
        account, warning = accounts.for_job(self.request)
        node_values = {name: claim[name] for name in ("tmpdir", "jobdir", "bin", "gpus")}
        node_values["cuda_devices"] = claim["cuda_devices"]
        node_values["gpu_numbers"] = ",".join(map(str, claim["gpu_numbers"]))
        self.launcher = job_process.Launcher(self.request, account, self.job_cgroup, node_values)
        self.launcher.warning = warning
        self.launcher.mark = claim["mark"]
        try:
            with LaunchStep(f"make {claim['tmpdir']}", NodeFaultError):
                is_shared = self.request["nodes"] > 1
                scratch.make(claim["tmpdir"], claim["jobdir"], account, shared=is_shared)
                self.launcher.write_files()
        except NodeFaultError as error:
            claim.setdefault("fault", str(error))
        self.set_up_at = time.monotonic()

    def _run_job(self) -> None:
        """Prepare, start and supervise the job, then kill what is left and remove its cgroup."""
        request = self.request
        if request.get("stop_token") and request["shared_files"]:
            self.stop_watcher = fencing.StopFileWatcher(
                self.spool.path, request, self.launcher.account, self.control_fifo
            )
        try:
            self._prepare()
            self._start_job()
        except LaunchError as error:
            self.result.update(error.facts, cause=self.result["cause"] or "launch")
        except NodeFaultError as error:
            disk_problem = disk_space.drain_reason(self.spool.path, self.request["scratch"])
            self.result.update(cause="node", message=str(error), drain=disk_problem or str(error))
        except _EndedEarlyError:
            pass
        else:
            self._supervise()
        if self.session_listener:
            self.session_listener.close()
            self.session_listener = None
            self._kill_and_measure()
        if stop_watcher := self.stop_watcher:
            self.stop_watcher = None
            stop_watcher.close()
            if stop_watcher.has_stop_file:
                self._write_as(self.launcher.account, stop_watcher.confirm_stop)
        if self.checkpoints:
            self._close_checkpoints(self.checkpoints)
        if not self.has_stuck_processes:
            self.job_cgroup.remove()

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

    # Before the job starts

    def _prepare(self) -> None:
        """Do everything that must come before the start, and wait for `go`."""
        request = self.request
        claim = self.claim
        launcher = self.launcher
        if "fault" in claim:
            raise NodeFaultError(claim["fault"])
        with LaunchStep("make the job's cgroup", NodeFaultError):
            self.job_cgroup.create(claim["cpus"], request["mem_bytes"], claim["denied"])
            limit = request.get("max_processes") or default_process_limit(request["ncpus"])
            self.process_limit = limit
            self.job_cgroup.limit_processes(self.process_limit)
        if key := request.get("payload_key"):
            self._add_payload(key)
        if problem := self._run_hook("prolog", request["prolog"], interruptible=True):
            raise _EndedEarlyError if self.stopping else NodeFaultError(problem)
        if request.get("predecessors") and request["shared_files"]:
            self._stop_predecessors()
        launcher.keeps_output = self._lacks_user_files()
        if launcher.keeps_output or request["sandbox"]:
            launcher.node_values["workdir"] = claim["tmpdir"]
        elif request.get("cautious") and (request["position"] or request["interactive"]):
            self._check_directory("working", launcher.node_values["workdir"])
            if request.get("submit_dir"):
                self._check_directory("submit", launcher.user_path(request["submit_dir"]))
        problem = self._stage("in") if request["stages_in"] else ""
        if problem:
            if not self.stopping:
                self.result.update(cause="stagein", message=problem)
            raise _EndedEarlyError
        with LaunchStep("make a socket in the spool", NodeFaultError):
            path = self.spool.session_socket(request["attempt"])
            self.session_listener = SessionListener(path, self._start_session_host)
        if not self.may_go:
            self.spool.announce({"type": "ready", "attempt": request["attempt"]})
        self._handle_events(0)  # A job that was stopped during its set-up must not start.
        while not self.stopping:
            if self.may_go and SuspendReason.CUT_OFF not in self.suspend_reasons:
                break
            self._handle_events(None)
        if self.stopping:
            raise _EndedEarlyError

    def _add_payload(self, key: str) -> None:
        """Wait until the daemon has fetched a large payload, and complete the request with it."""
        path = payloads.path(self.spool.path, key)
        self._wait_until(
            lambda: self.stopping or bool(self.payload_problem) or os.path.exists(path), math.inf
        )
        if self.stopping:
            raise _EndedEarlyError
        if self.payload_problem:
            raise NodeFaultError(self.payload_problem)
        with LaunchStep("write the job's script", NodeFaultError):
            fields = payloads.read(self.spool.path, key)

            def write() -> None:
                self.launcher.write_script(fields["script"])
                os._exit(0)

            writer = hooks.Subprocess(write)
        status = self._wait_for(writer, LAUNCH_SECONDS, interruptible=True)
        if problem := hooks.describe_failure(
            "writing of the script", writer, status, LAUNCH_SECONDS
        ):
            raise _EndedEarlyError if self.stopping else NodeFaultError(problem)
        fields["script"] = ""  # The shepherd would otherwise hold it as long as the job runs.
        add_payload(self.request, fields)

    def _stop_predecessors(self) -> None:
        """Stop the earlier attempts that may still run on unreachable nodes. See fencing.py."""
        by_account: dict[tuple[str, bool], list[Predecessor]] = {}
        for predecessor in self.request["predecessors"]:
            key = (predecessor["account"], predecessor["allow_system_account"])
            by_account.setdefault(key, []).append(predecessor)
        for (name, allow_system), predecessors in by_account.items():
            try:
                account = accounts.look_up(name, allow_system)
            except accounts.AccountError:
                if self.request["cautious"]:
                    problem = "cannot stop a job that it depends on without that job's account"
                    raise LaunchError(problem, doubtful=True) from None
            else:
                self._stop_predecessors_as(account, predecessors)

    def _stop_predecessors_as(
        self, account: accounts.Account, predecessors: list[Predecessor]
    ) -> None:
        stopper = hooks.Subprocess(lambda: fencing.stop_predecessors(predecessors, account))
        seconds = fencing.KILL_SECONDS + fencing.FILE_SECONDS
        status = self._wait_for(
            stopper, seconds, interruptible=True, until=lambda: self.may_proceed
        )
        errors = stopper.output().stderr
        if self.may_proceed:
            self._write_as(account, lambda: fencing.remove_stop_files(predecessors, account))
        elif self.stopping:
            raise _EndedEarlyError
        elif status != 0:
            is_own = account.name == self.launcher.account.name  # Another user's paths are private.
            reason = (is_own and errors) or "its directories do not answer"
            raise LaunchError(f"cannot tell an earlier run to stop: {reason}")

    def _check_directory(self, kind: str, path: str) -> None:
        """Raise LaunchError if a directory is missing and another node may have it.

        This is for nodes that launch no script, where nothing else would notice.
        """

        def check() -> None:
            self.launcher.account.become()
            if os.path.isdir(path):
                os._exit(_DIRECTORY_OK)
            if mounts.is_node_at_fault(path):
                os._exit(_NODE_LACKS_DIRECTORY)
            if mounts.may_be_unmounted(path):
                os._exit(_DIRECTORY_MAY_BE_UNMOUNTED)
            os._exit(_DIRECTORY_OK)  # It is missing, but nothing suggests a missing mount.

        code = self._run_check(check)
        if code != _DIRECTORY_OK:
            problem = f"the {kind} directory {path} is missing, or does not answer"
            lacks = "directory" if code == _NODE_LACKS_DIRECTORY else ""
            raise LaunchError(problem, lacks=lacks, doubtful=True)

    def _run_check(self, check: Callable[[], None]) -> int | None:
        """Run a check of the user's directories in a child, and return its exit code.

        If it hangs, the code is `_NODE_LACKS_DIRECTORY`, or None if its user may be the cause.
        """
        checker = hooks.Subprocess(check)
        self.statuses[checker.pid] = None
        self.meter.start(earlier := self.result.get("running_seconds", 0))
        began = time.monotonic()

        def is_over() -> bool:
            return self.statuses[checker.pid] is not None or self._is_launch_over(began)

        self._wait_until(is_over, math.inf)
        status = self.statuses.pop(checker.pid)
        code = None if status is None else os.waitstatus_to_exitcode(status)
        if status is None:
            if mounts.is_node_at_fault_for_hang(checker.pid, self.launcher.account.uid):
                code = _NODE_LACKS_DIRECTORY
            checker.kill()
        checker.output()
        if code != _NODE_LACKS_DIRECTORY:
            self._charge(self.meter.running_seconds() - earlier)
        if self.stopping:
            raise _EndedEarlyError
        return code

    def _is_past_walltime(self) -> bool:
        walltime = self.request["walltime_seconds"] or math.inf
        return self.meter.running_seconds() >= max(walltime, MIN_LAUNCH_SECONDS)

    def _is_launch_over(self, began: float) -> bool:
        """Return whether to stop waiting for a step of the launch that `began` at that time."""
        is_late = time.monotonic() - began >= LAUNCH_SECONDS
        return self.stopping or is_late or self._is_past_walltime()

    def _wait_until_readable(self, descriptor: int, began: float) -> bool:
        """Handle events until a child has written to a descriptor, or the launch is over."""
        while not self._is_launch_over(began):
            if descriptor in self._handle_events(POLL_SECONDS, descriptor):
                return True
        return False

    def _end_if_stopped_or_past_walltime(self, problem: str) -> None:
        """End an attempt that is still launching, if it was stopped or has used its walltime."""
        if self._is_past_walltime() and not self.stopping:
            self._stop("walltime")
            self.result["message"] = problem
        if self.stopping:
            raise _EndedEarlyError

    def _lacks_user_files(self) -> bool:
        request = self.request
        launcher = self.launcher
        if not request["shared_files"] or not request["expected_directories"]:
            return not request["shared_files"]

        def check() -> None:
            launcher.account.become()
            paths = map(launcher.user_path, request["expected_directories"])
            os._exit(
                _DIRECTORY_OK if all(map(os.path.isdir, paths)) else _DIRECTORY_MAY_BE_UNMOUNTED
            )

        return self._run_check(check) != _DIRECTORY_OK

    def _start_job(self) -> None:
        """Start the clock and, on the first node of a batch job, the script. Report `started`."""
        started_at = time.time()
        self.meter.start(self.result.get("running_seconds", 0))
        if self.request["position"] == 0 and not self.request["interactive"]:
            self._launch()
        if self.is_suspended:  # The job was suspended before it had any process.
            self.job_cgroup.suspend()
        self.result["started_at"] = started_at
        self.spool.announce({**self.result, "type": "started"})

    def _launch(self) -> None:
        """Start or restore the script. A slow failure is charged, unless the node is at fault."""
        try:
            if settings := self.request["checkpoint"]:
                self._start_with_checkpoints(settings)
            else:
                self._start_script()
        except (LaunchError, _EndedEarlyError) as error:
            if getattr(error, "facts", {}).get("lacks") != "directory":
                self._charge(self.meter.running_seconds() - self.result.get("running_seconds", 0))
            raise

    def _start_with_checkpoints(self, settings: Checkpointing) -> None:
        def wait_for(restorer: hooks.Subprocess) -> int | None:
            seconds = settings["time_limit_seconds"]
            return self._wait_for(
                restorer, seconds, interruptible=True, until=self._is_past_walltime
            )

        checkpoints = Checkpoints(settings, self.launcher, self.spool, has_criu=self.claim["criu"])
        self.checkpoints = checkpoints
        began = time.monotonic()
        try:
            self.result.update(checkpoints.open(lambda fd: self._wait_until_readable(fd, began)))
            self._end_if_stopped_or_past_walltime("its checkpoint directory did not answer")
            self.pid, status = checkpoints.restore(wait_for, self.result)
        except LaunchError as error:
            self._end_if_stopped_or_past_walltime(str(error))
            raise
        if self.pid:
            self.statuses[self.pid] = status
        else:
            self._start_script()
            checkpoints.script_began(self.pid, self.result)

    def _start_script(self) -> None:
        with LaunchStep("start a process", NodeFaultError):
            read_end, write_end = os.pipe()
            self.pid = os.fork()
        if self.pid == 0:
            os.close(self.control_fifo)
            self.launcher.exec_script(write_end)
        self.statuses[self.pid] = None
        os.close(write_end)
        try:
            self._wait_for_exec(read_end)
        finally:
            os.close(read_end)

    def _wait_for_exec(self, read_end: int) -> None:
        """Wait until the script's process has called exec, or raise the error that it reports.

        A job that has opened its output files, and is only slow in its login shell, counts as
        started.
        """
        received = b""
        began = time.monotonic()
        while (is_readable := self._wait_until_readable(read_end, began)) and (
            data := os.read(read_end, 65536)
        ):
            received += data
        *paths, error = received.decode("utf-8", "surrogatepass").split("\0")
        self.result.update(zip(("stdout", "stderr"), paths))
        if error:
            raise LaunchError(**json.loads(error))
        if paths or (is_readable and not self.stopping):
            return
        problem = "the job's directory, input or output files do not answer"
        if mounts.is_node_at_fault_for_hang(self.pid, self.launcher.account.uid):
            raise LaunchError(problem, lacks="directory")
        problem += "; is one of them a named pipe?"
        self._end_if_stopped_or_past_walltime(problem)
        raise LaunchError(problem, final=True)

    def _start_session_host(self, name: str, connections: int) -> int:
        """Fork the session host for a session, and return its pid."""
        is_main = name == MAIN_SESSION and self.request["interactive"] and not self.pid
        if (pid := os.fork()) == 0:
            os.close(self.control_fifo)
            self.launcher.exec_session_host(connections, is_main, session_group(name))
        if is_main:
            self.pid = pid
            self.statuses[pid] = None
        return pid

    # The site's scripts, and file staging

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

    # After the job ends

    def _kill_and_measure(self) -> None:
        """Kill the job's remaining processes, and add its exit status and usage to the result."""
        if self.pid and self.status is None:
            os.kill(self.pid, signal.SIGKILL)
        self._kill_processes()
        if self.pid and self.status is None and not self.has_stuck_processes:
            self._on_child_ended(*os.wait4(self.pid, 0))
        self._reap()
        if "started_at" not in self.result:
            return
        result = self.result
        if result["cause"] in ("", "done") and self.job_cgroup.over_memory():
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
        if time.monotonic() - self.set_up_at < RECENT_SECONDS:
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
