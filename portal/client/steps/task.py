"""One task of a step: its process, from the fork to the exec of its program, and its epilog."""

from __future__ import annotations

import contextlib
import os
import resource

from .. import task_environment
from ..keeper import restore_signals
from ..server_connection import print_error, write
from . import paths
from .binding import mask
from .usage import TaskUsage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from ..keeper import Keeper
    from ..session import Note

# When a step passes its memory limit, the kernel is to kill a task and not the host beside it.
_OOM_SCORE = b"500"


class Task:
    """A task on this node. `streams` has the descriptors that become its 0, 1 and 2."""

    def __init__(self, request: Note, local_id: int, environment: dict[str, str]) -> None:
        self._request = request
        self._local_id = local_id
        granted = request["part"]["tasks"][local_id]
        self.rank: int = granted["rank"]
        self.program: Note = request["programs"][granted["group"]]
        self.application: int = granted["group"]  # MPI's number for the task's program.
        self.command = self._find_command()
        self.environment = {**environment, "SLURM_PROCID": str(self.rank)}
        self.environment["SLURM_LOCALID"] = str(local_id)
        self.streams = [-1, -1, -1]
        self.cpus: set[int] | None = None
        self.pmi_socket = -1
        self.has_terminal = False
        self.pid = 0
        self.code: int | None = None  # Its exit code, or minus the signal that killed it.
        self.usage = TaskUsage(self.rank)

    def path(self, template: str) -> str:
        request = self._request
        return paths.expand(
            template, request["number"], self.rank, request["place"], request["node"]
        )

    def start(self, keeper: Keeper) -> None:
        self.pid = os.fork()
        if self.pid == 0:
            self._become(keeper)
        if not self.has_terminal:
            with contextlib.suppress(OSError):  # It does so too; either may be first.
                os.setpgid(self.pid, self.pid)

    def start_epilog(self) -> int:
        """Start the program of --task-epilog, and return its process id."""
        if (pid := os.fork()) == 0:
            try:
                restore_signals()
                os.dup2(os.open(os.devnull, os.O_RDWR), 0)
                os.dup2(0, 1)
                os.chdir(self.program["directory"] or ".")
                self.environment["SLURM_TASK_PID"] = str(self.pid)
                self._execute([self._request["settings"]["task_epilog"]])
            finally:
                os._exit(1)
        return pid

    def _become(self, keeper: Keeper) -> NoReturn:
        request, settings = self._request, self._request["settings"]
        failure = "cannot start the task:"
        try:
            restore_signals()
            for descriptor, stream in enumerate(self.streams):
                os.dup2(stream, descriptor)
            self._detach()
            if request["part"]["mem_bytes"]:
                with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb") as file:
                    file.write(_OOM_SCORE)
            self._bind()
            failure = "cannot enter"
            if directory := self.program["directory"]:
                if self.program.get("container", "") is not None or os.path.isdir(directory):
                    os.chdir(directory)
                self.environment["PWD"] = directory
            failure = "cannot read"
            if settings["stdin"]["path"]:
                os.dup2(os.open(self.path(settings["stdin"]["path"]), os.O_RDONLY), 0)
            self.environment["SLURM_TASK_PID"] = str(os.getpid())
            failure = "cannot run the task prolog"
            if settings["task_prolog"]:
                self._run_prolog(settings["task_prolog"])
            failure = "execve():"
            command = self.command
            task_environment.prepare_intel_ranks(command, request["environment"], self.environment)
            self._pass_pmi_socket()
            resource.setrlimit(resource.RLIMIT_NOFILE, keeper.open_files_limit)
            task_environment.set_umask_and_limits(request["caller"])
            self._enter_or_leave_container(command)
            self._execute(command)
        except OSError as error:
            print_error(f"error: {failure} {error.filename or ''}: {error.strerror}", "srun")
            os._exit(error.errno or 1)
        finally:
            os._exit(1)

    def _enter_or_leave_container(self, command: list[str]) -> None:
        """Run the command in the program's container, if it has one. None means srun's own."""
        image = self.program.get("container", "")
        beside = (self._request["programs"][t["group"]] for t in self._request["part"]["tasks"])
        if image == "" and any(program.get("container") for program in beside):
            from ..container import prepare_mpi

            prepare_mpi(self.environment)
        if image != "" or "FAIRWAY_JOB_CONTAINER" in self.environment:
            from .. import container

            if image is None:
                image = container.enclosing_image(self.environment)
            if not image:
                container.leave(self.environment)
                return
            if "/" not in command[0] and os.path.isfile(command[0]):  # As `_execute` would find it.
                self.environment["APPTAINERENV_APPEND_PATH"] = os.getcwd()
                self.environment["PATH"] += f":{os.getcwd()}"
            container.execute(image, command, self.environment, self.environment["PWD"])

    def _detach(self) -> None:
        """Lead a process group, so that a signal for the task reaches what it has started."""
        if self.has_terminal:
            from ..terminals import make_controlling

            os.setsid()
            make_controlling(0)
        else:
            os.setpgid(0, 0)

    def _pass_pmi_socket(self) -> None:
        """Give the socket a number that is below any limit, and that scripts leave alone."""
        if self.pmi_socket >= 0:
            import fcntl

            # Every other descriptor above 2 is closed by the exec.
            wanted = int(self.environment["PMI_FD"])
            os.dup2(fcntl.fcntl(self.pmi_socket, fcntl.F_DUPFD_CLOEXEC, wanted + 1), wanted)

    def _bind(self) -> None:
        if self.cpus:
            os.sched_setaffinity(0, self.cpus)
        where = f"{self._request['node']}, task {self.rank:2} {self._local_id:2} [{os.getpid()}]"
        if self.program["cpu_binding"]["is_verbose"]:
            kind, action = ("MASK", " set") if self.cpus else ("NONE", "")
            line = f"cpu-bind={kind} - {where}: mask {mask(os.sched_getaffinity(0))}{action}\n"
            write(2, line.encode())
        if self.program["gpu_binding"]["is_verbose"]:
            cards = self.environment.get("CUDA_VISIBLE_DEVICES", "")
            write(2, f"gpu-bind - {where}: CUDA_VISIBLE_DEVICES={cards}\n".encode())

    def _run_prolog(self, path: str) -> None:
        """Run the program of --task-prolog, and obey its lines `export`, `unset` and `print`."""
        import subprocess

        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        program = path if "/" in path or not os.path.exists(path) else f"./{path}"
        done = subprocess.run([program], env=self.environment, **streams)  # type: ignore[call-overload]
        for line in os.fsdecode(done.stdout).splitlines():
            verb, _, rest = line.strip().partition(" ")
            name, equals, value = rest.strip().partition("=")
            if verb == "export" and name and equals:
                self.environment[name.strip()] = value
            elif verb == "unset":
                self.environment.pop(name, None)
            elif verb == "print":
                write(1, os.fsencode(f"{rest}\n"))
        if done.returncode:
            print_error(f"error: TaskProlog failed status={done.returncode}", "srun")
            os._exit(1)

    def _find_command(self) -> list[str]:
        """Return the task's command. With --multi-prog, that of the first line with its rank."""
        command: list[str] = list(self.program["command"])
        if destination := self._request["settings"]["broadcast_to"]:
            command[0] = self.path(destination)
        index = self.rank - self.program["first_rank"]
        for line, (ranges, words) in enumerate(self.program["commands_by_rank"]):
            offset = 0
            for first, last in ranges:
                if first <= index <= last:
                    rank, place = str(index), str(offset + index - first)
                    filled = [word.replace("\0t", rank).replace("\0o", place) for word in words]
                    self.application += line
                    return filled + command[1:]
                offset += last - first + 1
        return command

    def _execute(self, command: list[str]) -> None:
        """Run a command, which is looked for in srun's PATH even if that is not exported."""
        paths_known = (self.environment.get("PATH"), self._request["environment"].get("PATH"))
        search_path = ":".join(filter(None, paths_known))
        task_environment.execute(command, self.environment, search_path)
