"""The process that sees an attempt through on one node, and writes its result to the spool.

It needs neither the daemon nor a link: it enforces the walltime itself, and by the time that it
records the end, every process is dead and the cgroups and TMPDIR are gone.

    prepare -> ready -> go -> run -> stage out -> epilog -> end

To prepare, it makes the cgroup and TMPDIR, runs the prolog, has its predecessors
stopped, and stages files in. Whatever time the job's owner can draw out counts as walltime.

Only a job on several nodes waits for `go`. On all but its first node, no script is run.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable

from ..checkpoints import Checkpoints
from ..confinement import JobCgroup
from ..confinement.base import default_process_limit
from ..host import disk_space, mounts
from ..launch import hooks, job_process, scratch
from ..protocol import Checkpointing, Predecessor
from ..state.spool import Spool
from ..util import accounts, rawfiles
from . import failed_stageout, fencing, shepherd_pool
from .sessions import MAIN, SessionListener, group_of
from .supervisor import POLL_SECONDS, Supervisor, adopt_orphans

LAUNCH_SECONDS = 120
MIN_LAUNCH_SECONDS = 10  # However short the walltime is.
FREE_LAUNCH_SECONDS = 5  # For a launch that fails.
NOTE_SECONDS = 30
MAX_OVERTIME_SECONDS = 3600  # For staging out.
UNLIMITED_STAGING_SECONDS = 86400  # For a job with no walltime.
_DOUBT = 3  # An exit status: a directory is missing, and the node need not be at fault.


class NodeFaultError(Exception):
    """The node is at fault, and the job has not begun."""


class _EndedError(Exception):
    """The attempt ends before it has begun. Its result has the cause."""


def serve(
    spool: Spool, enclosure_of: Callable[[int], JobCgroup], first: shepherd_pool.Work, desk: int
) -> None:
    """One attempt after another, until one leaves a process or a descriptor behind."""
    child_ended, daemon = adopt_orphans(), socket.socket(fileno=desk)
    descriptors = _count_descriptors() - 1  # The control FIFO is the attempt's.
    work: shepherd_pool.Work | None = first
    while work:
        order, claim, control = work
        Shepherd(spool, order, claim, enclosure_of(order["attempt"]), control, child_ended).run()
        is_clean = not _has_children() and _count_descriptors() == descriptors
        work = shepherd_pool.offer(daemon) if is_clean else None


def _count_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _is_in_disk_wait(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return rawfiles.read(f"/proc/{pid}/stat").rpartition(b") ")[2].startswith(b"D")
    return False


class Shepherd(Supervisor):
    launcher: job_process.Launcher

    def run(self) -> None:
        self.removed: list[int] = []  # Its directories, held until the end has been reported.
        try:
            account, warning = accounts.for_job(self.order)
        except accounts.AccountError as error:
            lacks = "account" if isinstance(error, accounts.MissingAccountError) else ""
            self.result.update(cause="launch", message=str(error), lacks=lacks)
        else:
            places = {name: self.claim[name] for name in ("tmpdir", "jobdir", "bin", "gpus")}
            places["cuda_devices"] = self.claim["cuda_devices"]
            places["gpu_numbers"] = ",".join(map(str, self.claim["gpu_numbers"]))
            self.launcher = job_process.Launcher(self.order, account, self.job_cgroup, places)
            self.launcher.warning, self.launcher.mark = warning, self.claim["mark"]
            self._see_through()
            self._clean_up(account)
        self.spool.record_end(self.result)
        os.close(self.control)  # At this the daemon reports the end.
        self.spool.sync(self.order["attempt"])
        for directory in self.removed:
            os.close(directory)

    def _see_through(self) -> None:
        order = self.order
        if order.get("stop_token") and order["shared_files"]:
            self.watch = fencing.Watch(self.spool.path, order, self.launcher.account, self.control)
        try:
            self._prepare()
            self._begin()
        except job_process.LaunchError as error:
            self.result.update(error.facts, cause=self.result["cause"] or "launch")
        except NodeFaultError as error:
            full = disk_space.complaint(self.spool.path, self.order["scratch"])
            self.result.update(cause="node", message=str(error), drain=full or str(error))
        except _EndedError:
            pass
        else:
            self._watch()
        if self.door:
            self.door.close()
            self.door = None
            self._kill_and_measure()
        if self.watch:
            self.watch.close()
            self.watch = None
        if self.checkpoints:
            self._close_checkpoints(self.checkpoints)
        self.job_cgroup.remove()

    # Before

    def _prepare(self) -> None:
        order, claim, launcher = self.order, self.claim, self.launcher
        if "fault" in claim:
            raise NodeFaultError(claim["fault"])
        with job_process.doing("make the job's cgroup", NodeFaultError):
            self.job_cgroup.create(claim["cpus"], order["mem_bytes"], claim["denied"])
            self.process_limit = order.get("max_processes") or default_process_limit(order["ncpus"])
            self.job_cgroup.limit_processes(self.process_limit)
        with job_process.doing(f"make {claim['tmpdir']}", NodeFaultError):
            scratch.make(claim["tmpdir"], claim["jobdir"], launcher.account, order["nodes"] > 1)
            launcher.write_files()
        if problem := self._run_script("prolog", order["prolog"], may_be_stopped=True):
            raise _EndedError if self.stopping else NodeFaultError(problem)
        if order.get("predecessors") and order["shared_files"]:
            self._stop_predecessors()
        launcher.keeps_output = self._lacks_users_files()
        if launcher.keeps_output or order["sandbox"]:
            launcher.places["workdir"] = claim["tmpdir"]
        elif order.get("cautious") and (order["position"] or order["interactive"]):
            self._check_directory("working", launcher.places["workdir"])
            if order.get("submit_dir"):
                self._check_directory("submit", launcher.users_path(order["submit_dir"]))
        if order["stages_in"] and (problem := self._stage("in")):
            self.result.update({} if self.stopping else {"cause": "stagein", "message": problem})
            raise _EndedError
        with job_process.doing("make a socket in the spool", NodeFaultError):
            self.door = SessionListener(self.spool.door(order["attempt"]), self._start_keeper)
        if not self.may_go:
            self.spool.announce({"type": "ready", "attempt": order["attempt"]})
        while not self.stopping and (not self.may_go or "cut off" in self.halts):
            self._listen(None)
        if self.stopping:
            raise _EndedError

    def _stop_predecessors(self) -> None:
        by_account: dict[tuple[str, bool], list[Predecessor]] = {}
        for each in self.order["predecessors"]:
            by_account.setdefault((each["account"], each["allow_system_account"]), []).append(each)
        for (name, may_be_system), earlier in by_account.items():
            try:
                account = accounts.look_up(name, may_be_system)
            except accounts.AccountError:
                if self.order["cautious"]:
                    problem = "cannot stop a job that it depends on without that job's account"
                    raise job_process.LaunchError(problem, doubtful=True) from None
            else:
                self._stop_as(account, earlier)

    def _stop_as(self, account: accounts.Account, earlier: list[Predecessor]) -> None:
        stopper = hooks.Subprocess(lambda: fencing.stop_predecessors(earlier, account))
        seconds = fencing.KILL_SECONDS + fencing.FILE_SECONDS
        status = self._wait_for(
            stopper, seconds, may_be_stopped=True, until=lambda: self.may_proceed
        )
        errors = stopper.output()[1]
        if self.may_proceed:
            account.run(lambda: fencing.withdraw(earlier, account), fencing.FILE_SECONDS)
        elif self.stopping:
            raise _EndedError
        elif status != 0:
            is_own = account.name == self.launcher.account.name  # Another user's paths are private.
            why = (is_own and errors) or "its directories do not answer"
            raise job_process.LaunchError(f"cannot tell an earlier run to stop: {why}")

    def _check_directory(self, kind: str, path: str) -> None:
        """Where no script is launched, and so nothing else would notice that it is missing."""

        def look() -> None:
            self.launcher.account.become()
            if os.path.isdir(path):
                os._exit(0)
            os._exit(1 if mounts.is_withheld(path) else _DOUBT * mounts.may_be_unmounted(path))

        looker = hooks.Subprocess(look)
        status = self._wait_for(looker, LAUNCH_SECONDS, may_be_stopped=True)
        looker.output()
        if status != 0 and not self.stopping:
            problem = f"the {kind} directory {path} is missing, or does not answer"
            is_doubt = status is not None and os.waitstatus_to_exitcode(status) == _DOUBT
            raise job_process.LaunchError(
                problem, lacks="" if is_doubt else "directory", doubtful=True
            )

    def _lacks_users_files(self) -> bool:
        order, launcher = self.order, self.launcher
        if not order["shared_files"] or not order["expected_directories"]:
            return not order["shared_files"]

        def look() -> None:
            launcher.account.become()
            paths = map(launcher.users_path, order["expected_directories"])
            os._exit(not all(map(os.path.isdir, paths)))

        return self._wait_for(hooks.Subprocess(look), LAUNCH_SECONDS, may_be_stopped=True) != 0

    def _begin(self) -> None:
        started_at = time.time()
        self.meter.start(self.result.get("running_seconds", 0))
        if self.order["position"] == 0 and not self.order["interactive"]:
            self._launch()
        if self.is_halted:  # It was suspended while it had no process.
            self.job_cgroup.suspend()
        self.result["started_at"] = started_at
        self.spool.announce({**self.result, "type": "started"})

    def _launch(self) -> None:
        try:
            if rules := self.order["checkpoint"]:
                self._start_with_checkpoints(rules)
            else:
                self._start_script()
        except (job_process.LaunchError, _EndedError) as error:
            ran, walltime = self.meter.running_seconds(), self.order["walltime_seconds"]
            is_nodes_fault = getattr(error, "facts", {}).get("lacks") == "directory"
            if ran > FREE_LAUNCH_SECONDS and not is_nodes_fault:
                self.result["running_seconds"] = round(min(ran, walltime or ran), 3)
            raise

    def _start_with_checkpoints(self, rules: Checkpointing) -> None:
        def wait_for(restorer: hooks.Subprocess) -> int | None:
            return self._wait_for(restorer, rules["time_limit_seconds"], may_be_stopped=True)

        checkpoints = Checkpoints(rules, self.launcher, self.spool, has_criu=self.claim["criu"])
        self.checkpoints = checkpoints
        self.result.update(checkpoints.open())
        try:
            self.pid, status = checkpoints.restore(wait_for, self.result)
        except job_process.LaunchError as error:
            raise _EndedError if self.stopping else error from None
        if self.pid:
            self.statuses[self.pid] = status
        else:
            self._start_script()
            checkpoints.script_began(self.pid, self.result)

    def _start_script(self) -> None:
        with job_process.doing("start a process", NodeFaultError):
            reading, writing = os.pipe()
            self.pid = os.fork()
        if self.pid == 0:
            os.close(self.control)
            self.launcher.become_script(writing)
        self.statuses[self.pid] = None
        os.close(writing)
        try:
            self._hear_launcher(reading)
        finally:
            os.close(reading)

    def _hear_launcher(self, reading: int) -> None:
        """A job that has its files open, and is slow in its login shell, counts as started."""
        said, walltime = b"", self.order["walltime_seconds"] or math.inf
        deadline = time.monotonic() + min(max(walltime, MIN_LAUNCH_SECONDS), LAUNCH_SECONDS)
        while is_waiting := not self.stopping and time.monotonic() < deadline:
            if not select.select([reading], [], [], POLL_SECONDS)[0]:
                self._listen(0)
                if said and self.meter.running_seconds() >= walltime:
                    break
            elif data := os.read(reading, 65536):
                said += data
            else:
                break
        *paths, error = said.decode("utf-8", "surrogatepass").split("\0")
        self.result.update(zip(("stdout", "stderr"), paths))
        if error:
            raise job_process.LaunchError(**json.loads(error))
        if paths or is_waiting:
            return
        if self.stopping:
            raise _EndedError
        problem = "the job's directory, input or output files do not answer"
        if _is_in_disk_wait(self.pid):
            raise job_process.LaunchError(problem, lacks="directory")
        raise job_process.LaunchError(f"{problem}; is one of them a named pipe?", final=True)

    def _start_keeper(self, name: str, connections: int) -> int:
        is_main = name == MAIN and self.order["interactive"] and not self.pid
        if (pid := os.fork()) == 0:
            os.close(self.control)
            self.launcher.become_keeper(connections, is_main, group_of(name))
        if is_main:
            self.pid, self.statuses[pid] = pid, None
        return pid

    # Before and after

    def _run_script(self, what: str, command: str, *, may_be_stopped: bool) -> str:
        """Returns how it failed."""
        if not command:
            return ""
        seconds, places = self.order["script_seconds"], self.launcher.places
        variables = {f"FAIRWAY_JOB_{name.upper()}": places[name] for name in ("tmpdir", "gpus")}
        variables["FAIRWAY_JOB_EXIT_CODE"] = str(self.result.get("exit_code", ""))
        script = hooks.start_script(command, {**self.order["script_environment"], **variables})
        status = self._wait_for(script, seconds, may_be_stopped=may_be_stopped)
        return hooks.complaint(what, script, status, seconds)

    def _stage(self, direction: str) -> str:
        """Returns what could not be copied.

        Beyond the free seconds, the time counts as walltime, except while the controller is away.
        Staging out may pass the end of the walltime by as long again, so that results come home.
        """
        ran = self.result.get("running_seconds", 0)
        counted = -float(self.order.get("free_staging_seconds") or 0)
        walltime = self.order["walltime_seconds"] or ran + UNLIMITED_STAGING_SECONDS
        left, looked_at = max(walltime - ran, 0), time.monotonic()
        limit = left + min(walltime, MAX_OVERTIME_SECONDS) * (direction == "out")

        def is_late() -> bool:
            nonlocal counted, looked_at
            before, looked_at = looked_at, time.monotonic()
            if not fencing.is_cut_off(self.spool.path):
                counted += looked_at - before
            return bool(counted >= limit)

        copier = hooks.Subprocess(lambda: self.launcher.become_copier(direction))
        status = self._wait_for(copier, math.inf, may_be_stopped=direction == "in", until=is_late)
        if counted > 0:
            self.result["running_seconds"] = round(ran + min(counted, left), 3)
        answer, errors = copier.output(1 << 16)
        with contextlib.suppress(ValueError):
            copied = json.loads(answer)
            self.result.update(
                {n: copied[n] for n in {"stdout", "stderr", "output_host"} & {*copied}}
            )
        if status is None and counted >= limit:
            return "the copying did not end within the job's walltime"
        return "" if status == 0 else errors.rpartition("\n")[2][:2000] or "the copying was ended"

    # After

    def _kill_and_measure(self) -> None:
        if self.pid and self.status is None:
            os.kill(self.pid, signal.SIGKILL)
        self.job_cgroup.kill()
        if self.pid and self.status is None:
            self._note_end(*os.wait4(self.pid, 0))
        self._reap()
        if "started_at" not in self.result:
            return
        result = self.result
        if result["cause"] in ("", "done") and self.job_cgroup.over_memory():
            result["cause"] = "memory"
        if self.status is not None:
            code = os.waitstatus_to_exitcode(self.status)
            result.update({"exit_code": code} if code >= 0 else {"signal": -code})
            if self.order["interactive"] and code == -signal.SIGHUP:
                result["cause"] = result["cause"] or "hangup"
        if self.job_cgroup.reached_process_limit():
            result["process_limit"] = self.process_limit
        result.update(self.meter.use())

    def _close_checkpoints(self, checkpoints: Checkpoints) -> None:
        result, count = self.result, checkpoints.count
        has_succeeded = not result["cause"] and result.get("exit_code") == 0
        checkpoints.close(finished=has_succeeded and not self.stop_order)
        # Asked for a last checkpoint, a job may well save its state and exit.
        if self.stop_order and not (has_succeeded and checkpoints.count == count):
            result["cause"] = result["cause"] or self.stop_order["cause"]
        result["finished"] = has_succeeded and not result["cause"]

    def _clean_up(self, account: accounts.Account) -> None:
        order, claim, result = self.order, self.claim, self.result
        self._leave_note(account)
        has_output = self.launcher.keeps_output and "stdout" in result
        if has_output or (order["stages_out"] and "started_at" in result):
            where = [self.launcher.places["workdir"], *[claim["jobdir"]] * has_output]
            self.spool.announce({**result, "type": "staging", "directories": where})
            if problem := self._stage("out"):
                result["kept"] = failed_stageout.note(self.spool.path, claim, problem, where)
        if problem := self._run_script("epilog", order["epilog"], may_be_stopped=False):
            result.setdefault("drain", problem)
        if "kept" not in result:
            names = [name.partition("/")[2] for name in order["files"]]
            self.removed = scratch.hold(claim["tmpdir"], claim["jobdir"])
            scratch.remove(
                claim["tmpdir"], claim["jobdir"], account, [job_process.SCRIPT_NAME, *names]
            )

    def _leave_note(self, account: accounts.Account) -> None:
        """Tell the user, in the error file, why the system ended the job."""
        cause = self.result["cause"]
        note = self.order["notes"].get(cause, "").replace("{now}", time.strftime("%FT%T"))
        note = note.replace("{ran}", str(round(self.result.get("running_seconds", 0))))
        if cause == "launch":
            note = f"The job could not start: {self.result.get('message')}"
        if most := self.result.get("process_limit"):
            note = f"The job reached its limit of {most} processes and threads\n{note}".strip()
        if note and "stderr" in self.result:

            def append() -> None:
                file = os.open(self.result["stderr"], os.O_RDWR | os.O_APPEND | os.O_NONBLOCK)
                size = os.fstat(file).st_size
                unfinished = size and os.pread(file, 1, size - 1) != b"\n"
                line = note.encode("utf-8", "surrogateescape")
                os.write(file, (b"\n" if unfinished else b"") + line + b"\n")

            account.run(append, NOTE_SECONDS)
