"""The process that sees one attempt through on one node, and writes its result to the spool.

It needs neither the daemon nor a link: it enforces the walltime itself, and by the time that it
records the end, every process is dead and the cgroups and TMPDIR are gone.

    prepare (cgroup, TMPDIR, prolog, stage in) -> ready -> go -> run -> stage out -> epilog -> end

Only a job on several nodes waits for `go`. On all but its first node, no script is run.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import math
import os
import select
import signal
import time

from . import accounts, hooks, launch, room, scratch
from .checkpoints import Checkpoints
from .confinement import Enclosure
from .confinement.base import send_to
from .meter import Meter
from .protocol import Checkpointing, LineReader, Message, Order
from .sessions import BROWSER_SECONDS, MAIN, Door
from .spool import Spool

LAUNCH_SECONDS = 120
ATTACH_SECONDS = 30  # For the client of an interactive job to come.
NOTE_SECONDS = 30
LOOK_SECONDS = 1.0
USAGE_SECONDS = 30.0
PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


class NodeFaultError(Exception):
    """The node is at fault, and the job has not begun."""


class _EndedError(Exception):
    """The attempt ends before it has begun. Its result has the cause."""


class Shepherd:
    launcher: launch.Launcher

    def __init__(
        self, spool: Spool, order: Order, claim: Message, enclosure: Enclosure, control: int
    ) -> None:
        self.spool, self.order, self.claim = spool, order, claim
        self.enclosure, self.control = enclosure, control
        self.result: Message = {"type": "ended", "attempt": order["attempt"], "cause": ""}
        self.orders = LineReader()
        self.door: Door | None = None
        self.pid = 0  # The script, or the keeper of an interactive job.
        self.statuses: dict[int, int | None] = {}  # Of the children that are waited for.
        self.has_children = False
        self.may_go = order["nodes"] == 1
        self.meter = Meter(enclosure)
        self.halts: set[str] = set()  # Why it is suspended: by an `order`, or for the `owner`.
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

    def run(self) -> None:
        _prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        try:
            account = accounts.look_up(self.order["account"], self.order["allow_system_account"])
        except accounts.AccountError as error:
            self.result.update(cause="launch", message=str(error))
        else:
            places = {name: self.claim[name] for name in ("tmpdir", "jobdir", "bin", "gpus")}
            self.launcher = launch.Launcher(self.order, account, self.enclosure, places)
            self._see_through()
            self._clean_up(account)
        self.spool.record_end(self.result)

    def _see_through(self) -> None:
        try:
            self._prepare()
            self._begin()
        except launch.LaunchError as error:
            self.result.update(cause=self.result["cause"] or "launch", message=str(error))
        except NodeFaultError as error:
            full = room.complaint(self.spool.path, self.order["scratch"])
            self.result.update(cause="node", message=str(error), drain=full or str(error))
        except _EndedError:
            pass
        else:
            self._watch()
        if self.door:
            self.door.close()
            self.door = None
            self._kill_and_measure()
        if self.checkpoints:
            self._close_checkpoints(self.checkpoints)
        self.enclosure.remove()

    # Before

    def _prepare(self) -> None:
        order, claim, launcher = self.order, self.claim, self.launcher
        if "fault" in claim:
            raise NodeFaultError(claim["fault"])
        with launch.doing("make the job's cgroup", NodeFaultError):
            self.enclosure.create(claim["cpus"], order["mem_bytes"], claim["denied"])
        with launch.doing(f"make {claim['tmpdir']}", NodeFaultError):
            scratch.make(claim["tmpdir"], claim["jobdir"], launcher.account, order["nodes"] > 1)
            launcher.write_files()
        if problem := self._run_script("prolog", order["prolog"], may_be_stopped=True):
            raise _EndedError if self.stopping else NodeFaultError(problem)
        launcher.keeps_output = self._lacks_users_files()
        if launcher.keeps_output or order["sandbox"]:
            launcher.places["workdir"] = claim["tmpdir"]
        if order["stages_in"] and (problem := self._stage("in")):
            self.result.update({} if self.stopping else {"cause": "stagein", "message": problem})
            raise _EndedError
        with launch.doing("make a socket in the spool", NodeFaultError):
            self.door = Door(self.spool.door(order["attempt"]), self._start_keeper)
        if not self.may_go:
            self.spool.announce({"type": "ready", "attempt": order["attempt"]})
        while not (self.may_go or self.stopping):
            self._listen(None)
        if self.stopping:
            raise _EndedError

    def _lacks_users_files(self) -> bool:
        order, launcher = self.order, self.launcher
        if not order["shared_files"] or not order["expected_directories"]:
            return not order["shared_files"]

        def look() -> None:
            launcher.account.become()
            paths = map(launcher.users_path, order["expected_directories"])
            os._exit(not all(map(os.path.isdir, paths)))

        return self._wait_for(hooks.Aside(look), LAUNCH_SECONDS, may_be_stopped=True) != 0

    def _begin(self) -> None:
        if self.order["position"] == 0 and not self.order["interactive"]:
            if rules := self.order["checkpoint"]:
                self._start_with_checkpoints(rules)
            else:
                self._start_script()
        self.meter.start()
        if self.meter.is_paused:  # It was suspended while it had no process.
            self.enclosure.suspend()
        self.result["started_at"] = time.time()
        self.spool.announce({**self.result, "type": "started"})

    def _start_with_checkpoints(self, rules: Checkpointing) -> None:
        def wait_for(restorer: hooks.Aside) -> int | None:
            return self._wait_for(restorer, rules["time_limit_seconds"], may_be_stopped=True)

        checkpoints = Checkpoints(rules, self.launcher, self.spool, has_criu=self.claim["criu"])
        self.checkpoints = checkpoints
        self.result.update(checkpoints.open())
        try:
            self.pid, status = checkpoints.restore(wait_for, self.result)
        except launch.LaunchError as error:
            raise _EndedError if self.stopping else error from None
        if self.pid:
            self.statuses[self.pid] = status
        else:
            self._start_script()
            checkpoints.script_began(self.pid, self.result)

    def _start_script(self) -> None:
        with launch.doing("start a process", NodeFaultError):
            reading, writing = os.pipe()
            self.pid = os.fork()
        if self.pid == 0:
            os.close(self.control)
            self.launcher.become_script(writing)
        self.statuses[self.pid] = None
        os.close(writing)
        reader = LineReader()
        while True:
            if not select.select([reading], [], [], LAUNCH_SECONDS)[0]:
                raise launch.LaunchError("the job's directory or output files do not answer")
            if not (data := os.read(reading, 65536)):
                return
            for line in reader.feed(data):
                if "error" in line:
                    raise launch.LaunchError(line["error"])
                self.result.update(line)

    def _start_keeper(self, name: str, connections: int) -> int:
        is_main = name == MAIN and self.order["interactive"] and not self.pid
        if (pid := os.fork()) == 0:
            os.close(self.control)
            self.launcher.become_keeper(connections, is_main)
        if is_main:
            self.pid, self.statuses[pid] = pid, None
        return pid

    # Meanwhile

    def _listen(self, seconds: float | None) -> None:
        """Wait that long at most for an order, a session or the end of a child."""
        sources = [self.control, self.child_ended]
        if self.door and not self.stopping and not self.meter.is_paused:
            sources.append(self.door.fileno())
        if clerk := self.checkpoints and self.checkpoints.clerk:
            sources.append(clerk.fileno())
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

    def _wait_for(self, child: hooks.Aside, seconds: float, *, may_be_stopped: bool) -> int | None:
        self.statuses[child.pid], deadline = None, time.monotonic() + seconds
        while self.statuses[child.pid] is None:
            if (left := deadline - time.monotonic()) <= 0 or (may_be_stopped and self.stopping):
                child.kill()
                break
            self._listen(min(left, 3600))
        return self.statuses.pop(child.pid)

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
        """Returns what could not be copied. It takes as long as the controller is away."""
        copier = hooks.Aside(lambda: self.launcher.become_copier(direction))
        status = self._wait_for(copier, math.inf, may_be_stopped=direction == "in")
        answer, errors = copier.output(1 << 16)
        with contextlib.suppress(ValueError):
            copied = json.loads(answer)
            self.result.update(
                {n: copied[n] for n in {"stdout", "stderr", "output_host"} & {*copied}}
            )
        return "" if status == 0 else errors.rpartition("\n")[2][:2000] or "the copying was ended"

    def _watch(self) -> None:
        """Return when the script has ended or, if it was told to stop, when its time is up."""
        next_look, next_usage = LOOK_SECONDS, 2 * LOOK_SECONDS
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
            if self.order["interactive"] and not self.pid and ran > patience:
                self._stop("hangup")
            if ran >= next_look:
                next_look = ran + LOOK_SECONDS * (1 if ran < 60 else 5)
                if self.enclosure.over_memory():
                    self.result["cause"] = self.result["cause"] or "memory"
                    return
                self.meter.sample()
            if ran >= next_usage:
                next_usage = ran + min(ran, USAGE_SECONDS)
                usage = {"type": "usage", "attempt": self.order["attempt"], **self.meter.use()}
                self.spool.tell(usage)
            due = next_look
            if self.checkpoints and not stopping:
                due = min(due, self.checkpoints.keep_time(ran, walltime))
                if self.stop_order and not self.checkpoints.occasion:
                    self._stop(self.stop_order["cause"])
                    continue
            if walltime is not None and not stopping:
                due = min(due, self._keep_walltime(walltime, ran))
            timeout = max(0, min(due - ran, self.kill_at - time.monotonic()))
            self._listen(USAGE_SECONDS if self.meter.is_paused else timeout)

    def _has_processes(self) -> bool:
        """The clerk of its checkpoints is a child too, but no part of the job."""
        return self.has_children and (not self.checkpoints or bool(self.enclosure.pids()))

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
        if kind == "stop" and self.status is None and not self.stopping:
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
        elif kind == "walltime":
            self.order["walltime_seconds"] = message["seconds"]
        elif kind == "signal" and self.door:
            self._signal(message["signal"], message["scope"])
        elif kind in ("suspend", "resume"):
            (self.halts.add if kind == "suspend" else self.halts.discard)("order")
            self._follow_halts()
        elif kind == "owner" and self.order["harvested"]:
            (self.halts.discard if message["state"] == "away" else self.halts.add)("owner")
            self._follow_halts()

    def _follow_halts(self) -> None:
        """A job that is being stopped runs, so that it can save its work."""
        stands = bool(self.halts) and not (self.stopping or self.stop_order)
        if stands and not self.meter.is_paused:
            self.meter.pause()
            if "started_at" in self.result:  # Before that, only CRIU may be in there.
                self.enclosure.suspend()
        elif self.meter.is_paused and not stands:
            self.meter.resume()
            self.enclosure.resume()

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
            self.enclosure.send(number)
        elif scope == "script":
            send_to([self.pid] if self.pid and self.status is None else [], number)
        else:
            # The user wrote these names, so only the job's own processes are believed.
            with contextlib.suppress(OSError):
                signed_in = set(os.listdir(self.claim["jobdir"]))
                pids = self.enclosure.pids()
                send_to([pid for pid in pids if f"rank.{_group_of(pid)}" in signed_in], number)

    def _reap(self) -> None:
        self.has_children = True
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self.statuses.get(ended[0], 0) is None:
                    self.statuses[ended[0]] = ended[1]
                if self.door:
                    self.door.forget(ended[0])
                if self.checkpoints:
                    self.checkpoints.child_ended(*ended)
        except ChildProcessError:
            self.has_children = False

    # After

    def _kill_and_measure(self) -> None:
        if self.pid and self.status is None:
            os.kill(self.pid, signal.SIGKILL)
        self.enclosure.kill()
        if self.pid and self.status is None:
            self.statuses[self.pid] = os.waitpid(self.pid, 0)[1]
        self._reap()
        if "started_at" not in self.result:
            return
        result = self.result
        if result["cause"] in ("", "done") and self.enclosure.over_memory():
            result["cause"] = "memory"
        if self.status is not None:
            code = os.waitstatus_to_exitcode(self.status)
            result.update({"exit_code": code} if code >= 0 else {"signal": -code})
            if self.order["interactive"] and code == -signal.SIGHUP:
                result["cause"] = result["cause"] or "hangup"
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
                result["kept"] = {"problem": problem, "directories": where}
        if problem := self._run_script("epilog", order["epilog"], may_be_stopped=False):
            result.setdefault("drain", problem)
        if "kept" not in result:
            names = [name.partition("/")[2] for name in order["files"]]
            scratch.remove(claim["tmpdir"], claim["jobdir"], account, [launch.SCRIPT_NAME, *names])

    def _leave_note(self, account: accounts.Account) -> None:
        """Tell the user, in the error file, why the system ended the job."""
        cause = self.result["cause"]
        note = self.order["notes"].get(cause, "").replace("{now}", time.strftime("%FT%T"))
        note = note.replace("{ran}", str(round(self.result.get("running_seconds", 0))))
        if cause == "launch":
            note = f"The job could not start: {self.result.get('message')}"
        if note and "stderr" in self.result:

            def append() -> None:
                file = os.open(self.result["stderr"], os.O_RDWR | os.O_APPEND | os.O_NONBLOCK)
                size = os.fstat(file).st_size
                unfinished = size and os.pread(file, 1, size - 1) != b"\n"
                line = note.encode("utf-8", "surrogateescape")
                os.write(file, (b"\n" if unfinished else b"") + line + b"\n")

            account.run(append, NOTE_SECONDS)


def _group_of(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except OSError:
        return 0
