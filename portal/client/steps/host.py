"""The step host: the parent of a step's tasks on one node, as slurmstepd is in Slurm.

It starts the tasks, serves their streams and MPI, signals them, and measures them. The shepherd has
put it into the step's cgroup, and kills whatever is left there once it exits.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

from .. import task_environment
from ..server_connection import original_environment
from ..session import FOR_SATTACH, Session, poll_once
from . import usage, variables
from .binding import BindingError
from .mpi import MpiOffer
from .resources import NodeResources
from .sattach import Watchers
from .task import Task
from .task_input import TaskInput
from .task_output import TaskOutput

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import NoReturn

    from ..keeper import Connection, Keeper
    from ..session import Note, Watch
    from ..x11 import ForwardedDisplay

FIRST_SAMPLE_SECONDS = 0.2  # The interval then doubles.
SAMPLE_SECONDS = 5
REPORT_SECONDS = 30
NEWSWORTHY_GROWTH = 1.1  # A peak of memory that has grown by this factor is reported at once.
EXITS_SECONDS = 0.05  # Tasks that end within this time are reported together, after their output.
WATCHER_SECONDS = 2  # How long the last output waits for a client of sattach.
_NEVER = float("inf")
# Slurm's words for the causes of a stop. `limit` is the step's own time limit.
_REASONS = {
    "limit": " DUE TO TIME LIMIT",
    "walltime": " DUE TO TIME LIMIT",
    "requeue": " DUE TO JOB REQUEUE",
}


class StepHost:
    """One step on this node. Its clock counts only the time for which the job is not suspended."""

    def __init__(self, keeper: Keeper, job_directory: str) -> None:
        self._keeper = keeper
        self._job_directory = job_directory
        self._session = Session(self._on_note)
        self._has_srun = False
        self._watchers = Watchers(self._pass_typed_input, self._on_note)
        self._request: Note = {}
        self._tasks: list[Task] = []
        self._running: dict[int, Task] = {}  # By the id of the task's process, or of its epilog's.
        self._unreported_exits: list[Note] = []
        self._input: TaskInput | None = None
        self._output: TaskOutput | None = None
        self._mpi: MpiOffer | None = None
        self._display: ForwardedDisplay | None = None
        self._terminal: int | None = None
        self._stop_cause = ""
        self._clock = 0.0
        self._timers: dict[Callable[[], None], float] = {}  # When each is due, by its method.
        self._reported: Note = {"at": 0, "total_rss": 0}
        self._has_ended = self._has_finished = False
        keeper.on_message = self._on_shepherd_message
        keeper.allow_many_files()
        os.setsid()

    def run(self) -> NoReturn:
        session = self._session
        while not (session.has_hung_up or self._keeper.has_lost_shepherd):
            watches = list(self._watches())
            seconds = min(min(self._timers.values(), default=_NEVER) - self._clock, SAMPLE_SECONDS)
            began = time.monotonic()
            poll_once(watches, seconds)
            # A wait that took far longer than it should have was a suspension.
            self._clock += min(time.monotonic() - began, max(seconds, 0) + 1)
            self._reap()
            self._run_timers()
            self._finish_if_done()
            is_delivered = session.is_delivered and self._watchers.are_done
            if self._has_finished and is_delivered:
                break
        self._kill()
        if self._mpi:
            self._mpi.pmix.close()
        os._exit(0)

    def _watches(self) -> Iterator[Watch]:
        # The shepherd's messages come first, since they give the cause of a task's end.
        yield from self._keeper.watches(self._accept)
        for source in (self._input, self._output, self._mpi, self._display, self._watchers):
            if source:
                yield from source.watches()
        yield from self._session.watches()

    def _accept(self, connection: Connection) -> None:
        if connection.purpose != FOR_SATTACH:
            self._has_srun = True
            self._session.connect(connection.socket, is_direct=connection.is_direct)
            return
        self._watchers.accept(connection)
        if not self._has_srun:  # The step's own host has gone, and this one was started in vain.
            self._watchers.finish(0)
            self._has_finished = True

    def _on_note(self, note: Note) -> None:
        if "start" in note:
            self._start(note["start"])
        elif "signal" in note:
            self._signal(note["signal"])
        elif "terminate" in note:
            self._terminate(note["terminate"])
        elif "size" in note:
            if self._terminal:
                from ..terminals import set_size

                set_size(self._terminal, note["size"])
        elif self._mpi:
            self._mpi.on_note(note)

    def _pass_typed_input(self, data: bytes) -> None:
        channel = self._session.channels.get(0)
        if channel and not channel.has_ended:
            channel.receive(data)

    # Starting

    def _start(self, request: Note) -> None:
        self._request = request
        settings = request["settings"]
        try:
            self._start_tasks()
        except BindingError as error:
            self._fail(str(error))
        except OSError as error:
            what = f"cannot write to {error.filename}" if error.filename else "cannot start a task"
            self._fail(f"{what}: {error.strerror}")
        self._schedule(self._sample, FIRST_SAMPLE_SECONDS)
        if limit := settings["time_limit_seconds"]:
            self._schedule(self._on_time_limit, limit)
            if warning := settings["warning"]:
                number = signal.Signals[f"SIG{warning['signal']}"]
                self._schedule(
                    lambda: self._signal(number), max(limit - warning["seconds"], limit / 2)
                )

    def _start_tasks(self) -> None:
        request, session = self._request, self._session
        node_environment = original_environment()
        tmpdir = task_environment.job_tmpdir(node_environment)
        session.channels[0] = self._input = TaskInput(session, tmpdir)
        self._output = TaskOutput(session, request, self._watchers.on_data)
        os.umask(request["caller"]["umask"])
        resources = NodeResources(self._keeper, request, node_environment)
        entered, warning = task_environment.enter_directory(request, self._job_directory, tmpdir)
        if warning and all(each.get("container", "") is None for each in request["programs"]):
            entered, warning = request["directory"], ""  # It may be one of the container's.
        self._warn(warning)
        shared = {"PWD": entered}
        if request["x11"]:
            from ..x11 import ForwardedDisplay

            self._display = ForwardedDisplay(session, request["x11"], os.environ["FAIRWAY_JOB_DIR"])
            shared.update(self._display.variables)
        if request["settings"]["mpi"] != "none":
            self._mpi = MpiOffer(request, session, node_environment["FAIRWAY_JOB_DIR"])
        environments = {}
        for local_id, granted in enumerate(request["part"]["tasks"]):
            group, program = granted["group"], request["programs"][granted["group"]]
            if group not in environments:
                environments[group] = variables.of_node(request, program, node_environment) | shared
                self._warn(task_environment.make_tmpdir(environments[group], tmpdir))
            task = Task(request, local_id, environments[group])
            task.cpus, share = resources.share_of(local_id, program)
            task.environment.update(share)
            self._tasks.append(task)
        for task in self._tasks:
            self._start_task(task, self._input, self._output)

    def _warn(self, warning: str) -> None:
        if warning:
            self._session.send(2, os.fsencode(f"fairway: {warning}\n"))

    def _start_task(self, task: Task, task_input: TaskInput, output: TaskOutput) -> None:
        stdin = self._request["settings"]["stdin"]
        if "size" in self._request and task.rank == 0:
            from .. import terminals

            self._terminal, tasks_end = terminals.open_terminal(self._request["size"])
            self._session.channels[0] = terminals.Keyboard(sink=self._terminal)
            output.add_terminal(self._terminal)
            task.streams = [tasks_end] * 3
            task.has_terminal = True
        else:
            is_reader = stdin["rank"] in (None, task.rank) and not stdin["path"]
            is_reader &= not self._request["settings"]["has_terminal"]
            reader = task_input.add_reader() if is_reader else os.open(os.devnull, os.O_RDONLY)
            task.streams = [reader, *output.add_task(task)]
        if self._mpi:
            self._mpi.add_task(task)
        task.start(self._keeper)
        self._running[task.pid] = task
        for descriptor in {*task.streams, task.pmi_socket} - {-1}:
            os.close(descriptor)
        if not self._keeper.can_message_shepherd:  # Such a shepherd finds tasks by these files.
            with contextlib.suppress(OSError):
                os.mknod(f"{os.environ['FAIRWAY_JOB_DIR']}/rank.{task.pid}")

    # Signals

    def _signal(self, number: int) -> None:
        for pid in self._running:
            from ..container import signal_group

            with contextlib.suppress(OSError):
                signal_group(pid, number)

    def _kill(self) -> None:
        """Kill the tasks and all that they have started, which this process has adopted."""
        self._signal(signal.SIGKILL)
        server = self._mpi.pmix.server_pid if self._mpi else 0
        for pid in set(usage.descendants(os.getpid())) - {server}:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _terminate(self, first: int) -> None:
        """Send a `first` signal, and SIGKILL after the site's delay."""
        if first == signal.SIGKILL:
            self._kill()
            return
        self._signal(signal.SIGCONT)
        self._signal(first)
        if self._terminal:  # An interactive shell ignores the gentler signals.
            self._signal(signal.SIGHUP)
        self._schedule(self._kill, self._request["settings"]["kill_delay_seconds"])

    def _fail(self, problem: str) -> None:
        self._session.send_note(problem=problem, exit_code=1)
        self._kill()

    def _on_shepherd_message(self, message: Note) -> None:
        """Handle the news that this step is to be killed, or that the job is being signalled."""
        self._on_stopped(message["cause"])
        if "step" in message:
            self._session.send_note(is_killed=True)
            self._kill()
        elif self._terminal:
            self._signal(signal.SIGHUP)

    def _on_stopped(self, cause: str) -> None:
        """Tell srun why the tasks are being ended, in the words that users search logs for."""
        if self._stop_cause or not self._running:
            return
        self._stop_cause = cause
        step_id, node = f"{self._request['job']}.{self._request['number']}", self._request["node"]
        text = f"*** STEP {step_id} ON {node} CANCELLED AT {time.strftime('%FT%T')}"
        text += f"{_REASONS.get(cause, '')} ***"
        if cause == "memory":
            text = f"Detected 1 oom-kill event(s) in StepId={step_id}, on {node}. "
            text += "The step was killed for using more than its memory."
            self._kill()
        self._session.send_note(stopped=cause, text=f"slurmstepd: error: {text}")

    # Timers

    def _schedule(self, action: Callable[[], None], seconds: float) -> None:
        """Have an action done after this long, unless it is scheduled already."""
        self._timers.setdefault(action, self._clock + seconds)

    def _run_timers(self) -> None:
        for action in [action for action, due in self._timers.items() if due <= self._clock]:
            del self._timers[action]
            action()
        for source in (self._input, self._output):
            if source and source.problem:
                self._fail(source.problem)
                source.problem = ""

    def _on_time_limit(self) -> None:
        self._on_stopped("limit")
        self._terminate(signal.SIGTERM)

    def _sample(self) -> None:
        if not self._running:
            return
        for pid, task in self._running.items():
            if pid == task.pid:
                task.usage.sample(pid)
        self._schedule(self._sample, min(self._clock, SAMPLE_SECONDS))
        figures = usage.summarise(task.usage for task in self._tasks)
        is_due = self._clock >= min(2 * self._reported["at"], self._reported["at"] + REPORT_SECONDS)
        has_grown = figures["total_rss"] > self._reported["total_rss"] * NEWSWORTHY_GROWTH
        if (is_due or has_grown) and self._session.is_established:
            self._session.send_note(usage=figures)
            self._reported = {**figures, "at": self._clock}

    # Ending

    def _reap(self) -> None:
        ended = []
        with contextlib.suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, resources = child
                task = self._running.get(pid)
                if task and task.code is None:
                    task.code = os.waitstatus_to_exitcode(status)
                    task.usage.finish(resources)
                    ended.append(task)
                elif task:  # It was the task's epilog.
                    del self._running[pid]
        if not ended:
            return
        if self._keeper.ask_shepherd(type="check").get("is_over_memory"):
            self._on_stopped("memory")
        for task in ended:
            del self._running[task.pid]
            if self._mpi:
                self._mpi.on_task_ended(task)
            state = self._mpi.state.state_of(task.rank) if self._mpi else "unused"
            self._unreported_exits.append({"rank": task.rank, "code": task.code, "mpi": state})
            if self._request["settings"]["task_epilog"]:
                self._running[task.start_epilog()] = task
        self._schedule(self._report_exits, EXITS_SECONDS)

    def _report_exits(self) -> None:
        if self._unreported_exits:
            self._session.send_note(exits=self._unreported_exits)
            self._unreported_exits = []

    def _finish_if_done(self) -> None:
        """Once the last task has ended, pass on the rest of the output, and finish."""
        if not self._request or self._has_finished:
            return
        if not (self._running or self._has_ended):
            self._has_ended = True
            self._kill()
        if self._output and self._has_ended:
            self._output.drain()
        if self._has_ended and (not self._output or self._output.is_drained):
            self._report_exits()
            if self._tasks:
                self._session.send_note(usage=usage.summarise(task.usage for task in self._tasks))
            codes = (task.code or 0 for task in self._tasks)
            status = max((code if code >= 0 else 128 - code for code in codes), default=1)
            self._session.send_note(status=status)
            self._watchers.finish(status)
            self._schedule(self._watchers.dismiss, WATCHER_SECONDS)
            self._has_finished = True
