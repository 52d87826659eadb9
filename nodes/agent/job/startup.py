"""A shepherd's steps from the job's cgroup to the start of its script. See shepherd.py."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Callable

from ..checkpoints import Checkpoints
from ..confinement.base import default_process_limit
from ..host import mounts
from ..launch import hooks
from ..launch.errors import LaunchError, LaunchStep
from ..launch.private_tmp import PrivateTmp
from ..protocol import Checkpointing, Predecessor, add_payload
from ..state import payloads
from ..util import accounts
from . import fencing
from .sessions import MAIN_SESSION, SessionListener
from .shepherd_base import EndedEarlyError, NodeFaultError, ShepherdBase
from .steps import is_step_session
from .supervisor import POLL_SECONDS, SuspendReason, become_subreaper

LAUNCH_SECONDS = 120
MIN_LAUNCH_SECONDS = 3  # A launch gets this long, however short the walltime is.
# The exit codes of the child that checks a directory.
_DIRECTORY_OK = 0
_NODE_LACKS_DIRECTORY = 1
_DIRECTORY_MAY_BE_UNMOUNTED = 3


class StartUp(ShepherdBase):
    """Prepares and launches the job. Every wait obeys a cancel."""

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
            raise EndedEarlyError if self.stopping else NodeFaultError(problem)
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
            raise EndedEarlyError
        if self._has_private_tmp():
            self._make_private_tmp()
        with LaunchStep("make a socket in the spool", NodeFaultError):
            path = self.spool.session_socket(request["attempt"])
            self.session_listener = SessionListener(path, launcher.account.uid, self._start_keeper)
            launcher.node_values["socket"] = self.session_listener.direct_name
        if not self.may_go:
            self.spool.announce({"type": "ready", "attempt": request["attempt"]})
        self._handle_events(0)  # A job that was stopped during its set-up must not start.
        while not self.stopping:
            if self.may_go and SuspendReason.CUT_OFF not in self.suspend_reasons:
                break
            self._handle_events(None)
        if self.stopping:
            raise EndedEarlyError

    def _has_private_tmp(self) -> bool:
        """Only root can mount. CRIU can save neither the namespace nor the files in it."""
        if not self.request.get("private_tmp"):
            return False
        checkpoints = self.request["checkpoint"]
        return os.getuid() == 0 and not (checkpoints and checkpoints["method"] == "criu")

    def _make_private_tmp(self) -> None:
        launcher = self.launcher
        with LaunchStep("make a mount namespace for the job", NodeFaultError):
            launcher.private_tmp = PrivateTmp()

        def mount() -> None:
            os.write(1, os.fsencode(" and ".join(launcher.mount_private_tmp(self.spool.path))))
            os._exit(0)

        began = time.monotonic()
        mounter = hooks.Subprocess(mount)
        status = self._wait_for(mounter, LAUNCH_SECONDS, interruptible=True)
        self._charge(time.monotonic() - began)
        shared, problem = mounter.output()
        if self.stopping:
            raise EndedEarlyError
        if status != 0:
            problem = problem or "the job's directories do not answer"
            raise LaunchError(f"cannot give the job its own /tmp: {problem}")
        if shared:
            launcher.tmp_warning = f"the job shares the node's {shared}, since it keeps files there"

    def _add_payload(self, key: str) -> None:
        """Wait until the daemon has fetched a large payload, and complete the request with it."""
        path = payloads.path(self.spool.path, key)
        self._wait_until(
            lambda: self.stopping or bool(self.payload_problem) or os.path.exists(path), math.inf
        )
        if self.stopping:
            raise EndedEarlyError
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
            raise EndedEarlyError if self.stopping else NodeFaultError(problem)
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
            raise EndedEarlyError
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
            raise EndedEarlyError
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
            raise EndedEarlyError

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
        except (LaunchError, EndedEarlyError) as error:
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

    def _start_keeper(self, name: str, group: str, connections: int) -> int:
        """Fork the keeper of a session, and return its pid.

        A job that is being stopped may still run steps, to save its work, but nothing else.
        """
        step = self.steps.new_keeper(name) if is_step_session(name) else None
        if self.stopping and not step:
            return 0
        is_main = name == MAIN_SESSION and self.request["interactive"] and not self.pid
        if (pid := os.fork()) == 0:
            os.close(self.control_fifo)
            self.launcher.open_files_limit = self.steps.open_files_limit
            if not step:
                self.launcher.exec_keeper(connections, is_main, group)
            become_subreaper()
            messages = step.keepers_end.fileno()
            self.launcher.exec_keeper(connections, False, group, messages, step.cgroup)
        if step:
            self.steps.on_started(step, pid)
        if is_main:
            self.pid = pid
            self.statuses[pid] = None
        return pid
