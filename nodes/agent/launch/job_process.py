"""Launching a job's process, from fork to exec: its script, or the host of a session.

This is where an sbatch or qsub option that acts on the job's process is applied, such as its
directory, output files, umask or priority. `Launcher._enter_job` runs for scripts and sessions
alike. Variables are in environment.py, and ulimits in rlimits.py. The option gets here from its
dialect's option table, such as scheduling/dialects/slurm/options.py, by way of
scheduling/core/jobspec.py, scheduling/execution/launch_requests.py and the `LaunchRequest` in
nodes/agent/protocol.py, whose docstring lists every step.

Each memory page that the child touches before the exec is copied, which is most of what a start
costs. So this code does little, and uses the plainest means.
"""

from __future__ import annotations

import os
import resource
import sys
from typing import NoReturn

from ..confinement import JobCgroup
from ..host import mounts
from ..protocol import LaunchRequest, Output, encode
from ..util import rawfiles
from ..util.accounts import Account
from . import rlimits, scratch
from .environment import build_environment, capture_login_profile
from .errors import LaunchError, LaunchStep, PathStep
from .private_tmp import PrivateTmp

SCRIPT_NAME = "script"
HARVESTED_NICE = 19
SESSION_HOST_PROGRAM = "fairway-keeper"  # The name under which the session host is installed.
CONTAINER_PROGRAM = "fairway-container"  # See portal/client/container.py.
# An image need not have the user's shell.
_SHELL_OR_SH = ["/bin/sh", "-c", '[ -x "$0" ] && exec "$0" "$@"; exec /bin/sh "$@"']


class Launcher:
    """Turns a child of the shepherd into a process of the job.

    `node_values` holds the values that only the node knows, which the request's `node_environment`
    can refer to. The caller supplies `tmpdir`, `jobdir`, `bin`, `socket`, `gpus`, `gpu_numbers` and
    `cuda_devices`. This class adds `home`, `uid`, `gid`, `pid`, `workdir`, `stdin`, `stdout` and
    `stderr`.
    """

    def __init__(
        self,
        request: LaunchRequest,
        account: Account,
        job_cgroup: JobCgroup,
        node_values: dict[str, str],
    ) -> None:
        self.request = request
        self.account = account
        self.job_cgroup = job_cgroup
        self.node_values = {**node_values, "home": account.home, "uid": str(account.uid)}
        self.node_values.update(gid=str(account.gid), stdin=os.devnull, stdout="", stderr="")
        self.node_values["workdir"] = self.user_path(request["workdir"])
        # Output goes to the job's directory on the node, until it is staged out.
        self.keeps_output = False
        self.warning = ""  # Written to the error file before the script starts.
        self.tmp_warning = ""  # Likewise: why the job has no private /tmp.
        self.private_tmp: PrivateTmp | None = None
        self.mark = 0  # See rlimits.new_mark.
        self.open_files_limit: tuple[int, int] | None = None  # If the shepherd has raised its own.

    def user_path(self, path: str) -> str:
        """Return the absolute form of a path that starts with `~` or is relative to the home."""
        return os.path.join(self.account.home, self.account.expand(path))

    def write_files(self) -> None:
        """Write the script and the request's other files into the job's directories."""
        files = self.request["files"]
        if not self.request.get("payload_key"):
            files = {**files, f"jobdir/{SCRIPT_NAME}": self.request["script"]}
        self._write(files)

    def write_script(self, script: str) -> None:
        """Write a script that was not in the request."""
        self._write({f"jobdir/{SCRIPT_NAME}": script})

    def _write(self, files: dict[str, str]) -> None:
        with self.account.impersonate():
            for name, content in files.items():
                directory_key, _, file_name = name.partition("/")
                data = content.encode("utf-8", "surrogateescape")
                rawfiles.write(
                    f"{self.node_values[directory_key]}/{file_name}", data, os.O_EXCL, 0o700
                )

    def exec_script(self, report_fd: int) -> NoReturn:
        """Set this child up, and replace it with the job's script.

        It writes the two output paths to `report_fd`, each followed by a NUL, and then any error as
        JSON. A successful exec closes `report_fd`.
        """
        try:
            os.setsid()
            self._enter_job(self.job_cgroup)
            workdir = self.node_values["workdir"]
            with PathStep(f"enter the working directory {workdir}", workdir):
                os.chdir(workdir)
            self._open_streams()
            self._check_submit_dir()
            self._make_named_tmpdir()
            for warning in filter(None, (self.warning, self.tmp_warning)):
                os.write(2, os.fsencode(f"Warning: {warning}\n"))
            paths = f"{self.node_values['stdout']}\0{self.node_values['stderr']}\0"
            os.write(report_fd, paths.encode("utf-8", "surrogatepass"))
            self._execute(self._in_container(self._script_command()), self.request["login"])
        except BaseException as error:
            facts = getattr(error, "facts", {"message": str(error) or repr(error)})
            os.write(report_fd, encode(facts))
        finally:
            os._exit(127)

    def exec_keeper(
        self,
        connections: int,
        is_main: bool,
        group: str,
        messages: int | None = None,
        step_cgroup: JobCgroup | None = None,
    ) -> NoReturn:
        """Set this child up, and replace it with the keeper of a session.

        The main session runs the job's own command. Any other gets its work from its client. A
        step's keeper has a socket for `messages` to the shepherd.
        """
        try:
            os.dup2(connections, 0)
            self.account = self.account.with_group(group) or self.account
            self._enter_job(step_cgroup or self.job_cgroup)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            os.dup2(messages or 2, 1)
            if self.open_files_limit:
                resource.setrlimit(resource.RLIMIT_NOFILE, self.open_files_limit)
            command = [
                f"{self.node_values['bin']}/{SESSION_HOST_PROGRAM}",
                self.node_values["workdir"],
            ]
            if is_main:
                command += self._in_container([*self._interpreter(), *self.request["arguments"]])
            self._execute(command, is_main and self.request["login"])
        finally:
            os._exit(127)

    def exec_staging(self, direction: str) -> None:
        """Replace this child with the command that asks the controller to stage files, and waits.

        It runs as the user, but outside the job's limits.
        """
        self.account.become()
        command = [
            f"{self.node_values['bin']}/fairway-stage",
            direction,
            self.node_values["workdir"],
        ]
        if self.keeps_output:
            command.append(self.node_values["jobdir"])
        variables = {"FAIRWAY_JOB_ATTEMPT": str(self.request["attempt"])}
        os.execve(command[0], command, {**variables, "FAIRWAY_JOB_DIR": self.node_values["jobdir"]})

    def mount_private_tmp(self, spool_path: str) -> list[str]:
        """In a child, mount the job's /tmp and /dev/shm. Returns those that stay the node's."""
        assert self.private_tmp
        request, node_values = self.request, self.node_values
        needed = [node_values[key] for key in ("tmpdir", "jobdir", "bin", "home", "workdir")]
        needed += [spool_path, sys.executable, *map(self.user_path, request["named_paths"])]
        if checkpoints := request["checkpoint"]:
            needed.append(self.user_path(checkpoints["directory"]))
        outputs = []
        os.umask(request["umask"])
        with self.account.impersonate():
            if checkpoints:  # The store is made later, and from outside the job.
                outputs.append(f"{needed[-1]}/next")
            if not (request["position"] or request["interactive"]):
                needed.append(self._stdin_path())
                outputs += self._output_paths()
        backing = scratch.private_tmp(node_values["jobdir"])
        return self.private_tmp.mount(self.account, backing, request["mem_bytes"], needed, outputs)

    def adopt(self, pid: int) -> None:
        """Make part of the job a process that the shepherd did not start, as far as root can."""
        if self.mark:
            rlimits.set_mark(self.mark, pid)
        self.job_cgroup.adopt(pid, lambda: rlimits.pids_with_mark(self.mark))
        if self.request["harvested"]:
            os.setpriority(os.PRIO_PROCESS, pid, HARVESTED_NICE)

    def _enter_job(self, cgroup: JobCgroup) -> None:
        """Join the job's cgroup or a step's, and take on its /tmp, priority, account and umask."""
        with LaunchStep("enter the job's cgroup"):
            cgroup.enter()
        if self.private_tmp:
            with LaunchStep("enter the job's mount namespace"):
                self.private_tmp.enter()
        if self.request["harvested"]:
            os.nice(HARVESTED_NICE)
        if self.mark:
            rlimits.set_mark(self.mark)
        rlimits.raise_hard_limits()
        self.account.become()
        os.umask(self.request["umask"])
        self.node_values["pid"] = str(os.getpid())

    def _make_named_tmpdir(self) -> None:
        """Create the TMPDIR that the request names, or warn and use the job's own directory."""
        if tmpdir := self.request.get("named_tmpdir"):
            try:
                os.makedirs(tmpdir, 0o700, exist_ok=True)
            except OSError as error:
                self.request["named_tmpdir"] = ""
                problem = f"cannot make TMPDIR {tmpdir}: {error.strerror}; using the job's own"
                os.write(2, os.fsencode(f"Warning: {problem}\n"))

    def _shell(self) -> str:
        """Return the account's shell, or /bin/sh if that shell only denies logins.

        Sites often deny logins on nodes in this way, and still want the account's jobs to run.
        """
        shell = self.account.shell
        return "/bin/sh" if shell.endswith(("/nologin", "/false")) else shell

    def _interpreter(self) -> list[str]:
        return self.request["interpreter"] or [self._shell()]

    def _in_container(self, command: list[str]) -> list[str]:
        """Return the command that runs this one in the job's container, if it has one."""
        if not (image := self.request.get("container")):
            return command
        if not self.request["interpreter"]:
            command = [*_SHELL_OR_SH, *command]
        program = f"{self.node_values['bin']}/{CONTAINER_PROGRAM}"
        return [program, self.account.expand(image), *command]

    def _script_command(self) -> list[str]:
        interpreter = self._interpreter()
        script = f"{self.node_values['jobdir']}/{SCRIPT_NAME}"
        shell = os.path.basename(interpreter[-2]) if len(interpreter) > 1 else ""
        if shell in ("bash", "sh", "zsh") and interpreter[-1] in ("-l", "--login"):
            # On some systems /etc/profile resets PATH, which would lose srun and the other
            # commands.
            interpreter = [*interpreter, "-c", 'PATH=$FAIRWAY_JOB_BIN:$PATH; . "$0"']
        return [*interpreter, script, *self.request["arguments"]]

    def _execute(self, command: list[str], login: bool) -> None:
        """Build the environment, set the resource limits, and exec the command."""
        environment = build_environment(self.request, self.account, self.node_values, base={})
        profile_limits: rlimits.Limits = {}
        if login:
            variables, profile_limits = capture_login_profile(
                self._shell(), self._interpreter(), environment, self.node_values["jobdir"]
            )
            environment = build_environment(
                self.request, self.account, self.node_values, base=variables
            )
        with LaunchStep("set the job's limits"):
            rlimits.apply(self.request, profile_limits)
        program = command[0]
        with PathStep(f"run {program}", os.path.join("/usr/bin", program), "program"):
            # PATH is searched here because os.execvpe imports a module, which this user may have no
            # right to read.
            if "/" not in program:
                candidates = (
                    f"{directory}/{program}" for directory in environment["PATH"].split(":")
                )
                program = next((path for path in candidates if os.access(path, os.X_OK)), program)
            os.execve(program, command, environment)

    def _stdin_path(self) -> str:
        return os.path.join(self.node_values["workdir"], self.account.expand(self.request["stdin"]))

    def _output_paths(self) -> tuple[str, str]:
        """Return the paths of the job's stdout and stderr. Call this with the user's rights."""
        request = self.request

        def resolve(output: Output, stream: str) -> str:
            if self.keeps_output and output["path"] != os.devnull:
                return f"{self.node_values['jobdir']}/{stream}"
            start = self.user_path(request["workdir"])
            path = os.path.join(start, self.account.expand(output["path"]))
            if path.endswith("/") or os.path.isdir(path):
                return os.path.join(path, output["name_in_directory"])
            return path

        stdout = resolve(request["stdout"], "stdout")
        if request["stderr"] and request["stderr"] != request["stdout"]:
            return stdout, resolve(request["stderr"], "stderr")
        return stdout, stdout

    def _open_streams(self) -> None:
        """Open the job's stdout, stderr and stdin as descriptors 1, 2 and 0."""
        request = self.request
        node_values = self.node_values

        def attach(path: str, descriptor: int) -> None:
            flags = (
                os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if request["append"] else os.O_TRUNC)
            )
            with PathStep(f"write to {path}", os.path.dirname(path)):
                try:
                    opened = os.open(path, flags, 0o666)
                except FileNotFoundError:
                    self._make_directory(os.path.dirname(path))
                    opened = os.open(path, flags, 0o666)
            os.dup2(opened, descriptor)

        node_values["stdout"], node_values["stderr"] = self._output_paths()
        attach(node_values["stdout"], 1)
        if node_values["stderr"] == node_values["stdout"]:
            os.dup2(1, 2)
        else:
            attach(node_values["stderr"], 2)
        node_values["stdin"] = self._stdin_path()
        with PathStep(f"read {node_values['stdin']}", os.path.dirname(node_values["stdin"])):
            os.dup2(os.open(node_values["stdin"], os.O_RDONLY), 0)

    def _check_submit_dir(self) -> None:
        """Fail a cautious launch if the submit directory is missing and the script may need it.

        A script whose `cd $PBS_O_WORKDIR` fails would go on in the wrong directory.
        """
        request = self.request
        if not (request.get("submit_dir") and request["cautious"]) or self.keeps_output:
            return
        path = self.user_path(request["submit_dir"])
        if os.path.isdir(path):
            return
        if request["names_submit_dir"] or mounts.may_be_unmounted(path):
            lacks = "directory" if mounts.is_node_at_fault(path) else ""
            raise LaunchError(f"the submit directory {path} is missing", lacks=lacks, doubtful=True)

    def _make_directory(self, path: str) -> None:
        """Create an output directory, unless its file system seems not to be mounted.

        The directory would otherwise end up on the node's own disk.
        """
        problem = f"cannot make the directory {path}"
        lacks = "directory" if mounts.is_node_at_fault(path) else ""
        if mount_point := mounts.missing_mount_point(path):
            raise LaunchError(f"{problem}: nothing is mounted on {mount_point}", lacks=lacks)
        own_directories = (self.node_values["workdir"], self.account.home)
        mount_point = (
            mounts.possible_mount_point(path, own_directories)
            if self.request.get("cautious")
            else ""
        )
        if mount_point and os.access(mount_point, os.W_OK):
            problem += f": {mount_point} may be a mount point with nothing mounted on it"
            raise LaunchError(problem, lacks=lacks, doubtful=True)
        os.makedirs(path, exist_ok=True)
