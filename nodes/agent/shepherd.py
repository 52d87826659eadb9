"""The process that sees one attempt through and writes its result to the spool.

It needs neither the daemon nor a link: it enforces the walltime itself, and by the time that it
records the end, every process is dead and the cgroups and TMPDIR are gone.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import resource
import select
import signal
import time

from . import accounts, launch, scratch
from .confinement import Enclosure
from .confinement.base import send_to, with_variable
from .protocol import LineReader, Message, Order, encode
from .spool import Spool

LAUNCH_SECONDS = 120
NOTE_SECONDS = 30
LOOK_SECONDS = 1.0
USAGE_SECONDS = 30.0
PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


class Shepherd:
    def __init__(
        self, spool: Spool, order: Order, claim: Message, enclosure: Enclosure, control: int
    ) -> None:
        self.spool, self.order, self.enclosure, self.control = spool, order, enclosure, control
        self.tmpdir, self.cpus = claim["tmpdir"], claim["cpus"]
        self.result: Message = {"type": "ended", "attempt": order["attempt"], "cause": ""}
        self.orders = LineReader()
        self.pid = 0
        self.status: int | None = None
        self.has_children = True
        self.began = time.monotonic()
        self.suspended_since: float | None = None
        self.suspended_seconds = 0.0
        self.kill_at = math.inf
        self.early_signals = sorted(order["early_signals"], key=lambda s: s["seconds_before"])
        self.peak_resident = self.peak_virtual = 0

    def run(self) -> None:
        order = self.order
        _prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        account = None
        try:
            account = accounts.look_up(order["account"], order["allow_system_account"])
            self._launch(account)
        except (accounts.AccountError, launch.LaunchError) as error:
            self.result.update(cause=self.result["cause"] or "launch", message=str(error))
        else:
            self._watch()
        if self.pid:
            self._kill_and_measure()
        self.enclosure.remove()
        if account:
            self._leave_note(account)
            names = [name.partition("/")[2] for name in order["files"]]
            scratch.remove(self.tmpdir, account, [launch.SCRIPT_NAME, *names])
        record_end(self.spool, self.result)

    def _launch(self, account: accounts.Account) -> None:
        with launch.doing("make the job's cgroup"):
            self.enclosure.create(self.cpus, self.order["mem_bytes"])
        with launch.doing(f"make {self.tmpdir}"):
            scratch.make(self.tmpdir, account)
        with launch.doing("start a process"):
            reading, writing = os.pipe()
            self.pid = os.fork()
        if self.pid == 0:
            os.close(self.control)
            launch.become_job(self.order, account, self.enclosure, self.tmpdir, writing)
        os.close(writing)
        reader = LineReader()
        while True:
            if not select.select([reading], [], [], LAUNCH_SECONDS)[0]:
                raise launch.LaunchError("the job's directory or output files do not answer")
            if not (data := os.read(reading, 65536)):
                break
            for line in reader.feed(data):
                if "error" in line:
                    raise launch.LaunchError(line["error"])
                self.result.update(line)
        self.began = time.monotonic()
        self.result["started_at"] = time.time()
        started = {**self.result, "type": "started"}
        with contextlib.suppress(OSError):  # A full disk must not cost a running job.
            self.spool.record(self.order["attempt"], started)
        self._tell_daemon(started)

    def _watch(self) -> None:
        """Return when the script has ended or, if it was told to stop, when its time is up."""
        next_look, next_usage = LOOK_SECONDS, 2 * LOOK_SECONDS
        while True:
            walltime = self.order["walltime_seconds"]
            self._reap()
            stopping = self.kill_at < math.inf
            # After a stop, children get the whole delay to save their work, though the shell died.
            if self.status is not None and not (stopping and self.has_children):
                return
            if time.monotonic() >= self.kill_at:
                return
            ran = self._running_seconds()
            if ran >= next_look:
                next_look = ran + LOOK_SECONDS * (1 if ran < 60 else 5)
                if self.enclosure.over_memory():
                    self.result["cause"] = self.result["cause"] or "memory"
                    return
                self.peak_resident = max(self.peak_resident, self.enclosure.resident_bytes())
                self.peak_virtual = max(self.peak_virtual, self.enclosure.virtual_bytes())
            if ran >= next_usage:
                next_usage = ran + min(ran, USAGE_SECONDS)
                self._tell_daemon(
                    {"type": "usage", "attempt": self.order["attempt"], **self._use()}
                )
            due = next_look
            if walltime is not None and not stopping:
                due = min(due, self._keep_walltime(walltime, ran))
            timeout = max(0, min(due - ran, self.kill_at - time.monotonic()))
            if self.suspended_since is not None:
                timeout = USAGE_SECONDS
            ready = select.select([self.control, self.child_ended], [], [], timeout)[0]
            if self.child_ended in ready:
                os.read(self.child_ended, 4096)
            if self.control in ready:
                for message in self.orders.feed(os.read(self.control, 65536)):
                    self._obey(message)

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
        if message["type"] == "stop":
            self._reap()
            if self.status is None:
                self._stop(message["cause"])
        elif message["type"] == "walltime":
            self.order["walltime_seconds"] = message["seconds"]
        elif message["type"] == "signal":
            self._signal(message["signal"], message["scope"])
        elif message["type"] == "resume":
            self._resume()
        elif message["type"] == "suspend" and self.suspended_since is None:
            if self.kill_at == math.inf:
                self.enclosure.suspend()
                self.suspended_since = time.monotonic()

    def _resume(self) -> None:
        if self.suspended_since is not None:
            self.suspended_seconds += time.monotonic() - self.suspended_since
            self.suspended_since = None
            self.enclosure.resume()

    def _stop(self, cause: str) -> None:
        if self.kill_at == math.inf:
            self.result["cause"] = cause
            self.kill_at = time.monotonic() + self.order["kill_delay_seconds"]
            self._signal(self.order["stop_signal"], "all")
            self._resume()

    def _signal(self, name: str, scope: str) -> None:
        """Signal `all` processes, the `script` alone, or the process groups of srun's `steps`."""
        number = signal.Signals[f"SIG{name}"]
        if scope == "all":
            self.enclosure.send(number)
        elif scope == "script":
            send_to([self.pid] if self.status is None else [], number)
        else:
            # The user wrote these names, so only the job's own processes are believed.
            with contextlib.suppress(OSError):
                signed_in = set(os.listdir(scratch.job_directory(self.tmpdir)))
                pids = self.enclosure.pids()
                send_to([pid for pid in pids if f"rank.{_group_of(pid)}" in signed_in], number)

    def _reap(self) -> None:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self.status = ended[1]
        except ChildProcessError:
            self.has_children = False

    def _running_seconds(self) -> float:
        return (self.suspended_since or time.monotonic()) - self.began - self.suspended_seconds

    def _use(self) -> Message:
        # The kernel's peak includes the page cache, and the largest process may not be the only
        # one, so the truth lies between the two; samples narrow it down.
        largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        resident = max(self.peak_resident, largest)
        resident = min(resident, self.enclosure.peak_ceiling_bytes() or resident)
        return {
            "cpu_seconds": round(self.enclosure.cpu_seconds(), 3),
            "running_seconds": round(self._running_seconds(), 3),
            "peak_mem_bytes": resident,
            "peak_vmem_bytes": max(self.peak_virtual, resident),
        }

    def _kill_and_measure(self) -> None:
        if self.status is None:
            os.kill(self.pid, signal.SIGKILL)
        self.enclosure.kill()
        status = os.waitpid(self.pid, 0)[1] if self.status is None else self.status
        self._reap()
        if "started_at" in self.result:
            if not self.result["cause"] and self.enclosure.over_memory():
                self.result["cause"] = "memory"
            code = os.waitstatus_to_exitcode(status)
            self.result.update({"exit_code": code} if code >= 0 else {"signal": -code})
            self.result.update(self._use())

    def _leave_note(self, account: accounts.Account) -> None:
        """Tell the user, in the error file, why the system ended the job."""
        cause = self.result["cause"]
        note = self.order["notes"].get(cause, "").replace("{now}", time.strftime("%FT%T"))
        note = note.replace("{ran}", str(round(self.result.get("running_seconds", 0))))
        if cause == "launch":
            note = f"The job could not start: {self.result['message']}"
        if note and "stderr" in self.result:

            def append() -> None:
                file = os.open(self.result["stderr"], os.O_RDWR | os.O_APPEND | os.O_NONBLOCK)
                size = os.fstat(file).st_size
                unfinished = size and os.pread(file, 1, size - 1) != b"\n"
                line = note.encode("utf-8", "surrogateescape")
                os.write(file, (b"\n" if unfinished else b"") + line + b"\n")

            account.run(append, NOTE_SECONDS)

    def _tell_daemon(self, message: Message) -> None:
        """Best effort: a daemon that starts later reads the journal."""
        line = encode(message)
        if len(line) > select.PIPE_BUF:  # Only shorter writes are kept whole.
            line = encode({"type": "reread", "attempt": message["attempt"]})
        with contextlib.suppress(OSError):
            news = os.open(self.spool.news, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(news, line)
            finally:
                os.close(news)


def _group_of(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except OSError:
        return 0


def salvage(spool: Spool, attempt: int, enclosure: Enclosure, message: str) -> None:
    """Clean up after a shepherd that left no result, and record the attempt as lost."""
    journal = spool.read(attempt)
    enclosure.kill()
    enclosure.remove()
    if claim := journal.get("claim"):
        # Without cgroups, the job's processes were known only as the shepherd's descendants.
        mark = f"FAIRWAY_JOB_DIR={scratch.job_directory(claim['tmpdir'])}"
        while strays := with_variable(mark):
            send_to(strays, signal.SIGKILL)
            time.sleep(0.01)
        with contextlib.suppress(accounts.AccountError):
            scratch.remove(claim["tmpdir"], accounts.look_up(claim["account"], True), [])
    result = {**journal.get("started", {}), "type": "ended", "attempt": attempt}
    record_end(spool, {**result, "cause": "lost", "message": message})


def record_end(spool: Spool, result: Message) -> None:
    """Write the result, waiting for room if the disk is full."""
    result["ended_at"] = time.time()
    while True:
        try:
            spool.record(result["attempt"], result, sync=True)
            return
        except FileNotFoundError:  # The spool was removed, so nobody will ask.
            return
        except OSError:
            time.sleep(5)
