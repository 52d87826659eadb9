"""A process of the job, from the fork to the exec: its script, or the keeper of a session.

Each page that it touches on the way is copied, which is most of what a start costs. So it does
little, and with the plainest means.
"""

from __future__ import annotations

import os
from typing import NoReturn

from ..confinement import JobCgroup
from ..host import mounts
from ..protocol import LaunchRequest, Message, Output, encode
from ..util import rawfiles
from ..util.accounts import Account
from . import hooks, rlimits

DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
SCRIPT_NAME = "script"
PROFILE_SECONDS = 60
HARVESTED_NICE = 19
# What a process has from its node, and not from whoever started it on another.
_OF_THE_NODE = ("TMPDIR", "FAIRWAY_JOB_DIR", "FAIRWAY_JOB_BIN", "CUDA_VISIBLE_DEVICES")


class LaunchError(Exception):
    """The job has not begun. `facts` are for the report: see docs/agent-protocol.md."""

    def __init__(self, message: str, **facts: object) -> None:
        super().__init__(message)
        self.facts: Message = {"message": message, **facts}


class doing:
    """A context in which a failure becomes an error that says what could not be done."""

    def __init__(self, what: str, error_class: type[Exception] = LaunchError) -> None:
        self.what, self.error_class = what, error_class

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, (OSError, ValueError)):
            why = getattr(error, "strerror", None) or error
            raise self.error_class(f"cannot {self.what}: {why}") from None


class needing(doing):
    """As `doing`, for work on a path. The error also says if the node is at fault for that."""

    def __init__(self, what: str, path: str, kind: str = "directory") -> None:
        super().__init__(what)
        self.path, self.kind = path, kind

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            super().__exit__(kind, error, trace)
        except LaunchError as failure:
            if isinstance(error, OSError) and mounts.is_withheld(self.path):
                failure.facts["lacks"] = self.kind
            raise


class Launcher:
    """`places` has the attempt's `tmpdir`, `jobdir`, `bin` and the three lists of its GPUs."""

    def __init__(
        self, order: LaunchRequest, account: Account, job_cgroup: JobCgroup, places: dict[str, str]
    ) -> None:
        self.order, self.account, self.job_cgroup = order, account, job_cgroup
        self.places = {**places, "home": account.home, "uid": str(account.uid)}
        self.places.update(gid=str(account.gid), stdin=os.devnull, stdout="", stderr="")
        self.places["workdir"] = self.users_path(order["workdir"])
        self.keeps_output = False  # In the job's directory, until it is copied back.
        self.warning = ""  # For the error file, before the script's first line.
        self.mark = 0  # See rlimits.new_mark.
        self.profile_limits: rlimits.Limits = {}

    def users_path(self, path: str) -> str:
        return os.path.join(self.account.home, self.account.expand(path))

    def write_files(self) -> None:
        files = {**self.order["files"], f"jobdir/{SCRIPT_NAME}": self.order["script"]}
        with self.account.borrowed():
            for name, content in files.items():
                place, _, leaf = name.partition("/")
                data = content.encode("utf-8", "surrogateescape")
                rawfiles.write(f"{self.places[place]}/{leaf}", data, os.O_EXCL, 0o700)

    def become_script(self, report: int) -> NoReturn:
        """`report` gets the output paths, each with a NUL, then any error as JSON.

        The exec closes it.
        """
        try:
            os.setsid()
            self._enter()
            workdir = self.places["workdir"]
            with needing(f"enter the working directory {workdir}", workdir):
                os.chdir(workdir)
            self._open_streams()
            self._check_submit_dir()
            if tmpdir := self.order.get("named_tmpdir"):
                try:
                    os.makedirs(tmpdir, 0o700, exist_ok=True)
                except OSError as error:
                    self.order["named_tmpdir"] = ""
                    why = f"cannot make TMPDIR {tmpdir}: {error.strerror}; using the job's own"
                    os.write(2, os.fsencode(f"Warning: {why}\n"))
            if self.warning:
                os.write(2, os.fsencode(f"Warning: {self.warning}\n"))
            os.write(report, _raw(f"{self.places['stdout']}\0{self.places['stderr']}\0"))
            self._execute(self._script_command(), self.order["login"])
        except BaseException as error:
            facts = getattr(error, "facts", {"message": str(error) or repr(error)})
            os.write(report, encode(facts))
        finally:
            os._exit(127)

    def become_keeper(self, connections: int, is_main: bool, group: str) -> NoReturn:
        """A main session runs the job's own command. Any other is told what to run."""
        try:
            os.dup2(connections, 0)
            self.account = self.account.in_group(group) or self.account
            self._enter()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(1, 2)
            command = [f"{self.places['bin']}/fairway-keeper", self.places["workdir"]]
            if is_main:
                command += [*self._interpreter(), *self.order["arguments"]]
            self._execute(command, is_main and self.order["login"])
        finally:
            os._exit(127)

    def become_copier(self, direction: str) -> None:
        """Outside the job's limits. It asks the controller to stage the files, and waits."""
        self.account.become()
        kept = [self.places["jobdir"]] * self.keeps_output
        command = [f"{self.places['bin']}/fairway-stage", direction, self.places["workdir"], *kept]
        variables = {"FAIRWAY_JOB_ATTEMPT": str(self.order["attempt"])}
        os.execve(command[0], command, {**variables, "FAIRWAY_JOB_DIR": self.places["jobdir"]})

    def _enter(self) -> None:
        with doing("enter the job's cgroup"):
            self.job_cgroup.enter()
        if self.order["harvested"]:
            os.nice(HARVESTED_NICE)
        if self.mark:
            rlimits.set_mark(self.mark)
        rlimits.raise_hard_limits()
        self.account.become()
        os.umask(self.order["umask"])
        self.places["pid"] = str(os.getpid())

    def _shell(self) -> str:
        """Sites often deny logins on nodes by the shell; that is no reason to deny jobs."""
        shell = self.account.shell
        return "/bin/sh" if shell.endswith(("/nologin", "/false")) else shell

    def _interpreter(self) -> list[str]:
        return self.order["interpreter"] or [self._shell()]

    def _script_command(self) -> list[str]:
        interpreter, script = self._interpreter(), f"{self.places['jobdir']}/{SCRIPT_NAME}"
        shell = os.path.basename(interpreter[-2]) if len(interpreter) > 1 else ""
        if shell in ("bash", "sh", "zsh") and interpreter[-1] in ("-l", "--login"):
            # Some systems' /etc/profile sets PATH afresh, which would lose srun and the rest.
            interpreter = [*interpreter, "-c", 'PATH=$FAIRWAY_JOB_BIN:$PATH; . "$0"']
        return [*interpreter, script, *self.order["arguments"]]

    def _execute(self, command: list[str], login: bool) -> None:
        environment = self._environment({})
        if login:
            environment = self._environment(self._login_variables(environment))
        with doing("set the job's limits"):
            rlimits.apply(self.order, self.profile_limits)
        program = command[0]
        with needing(f"run {program}", os.path.join("/usr/bin", program), "program"):
            # os.execvpe imports a module, which this user may have no right to read.
            if "/" not in program:
                found = (f"{directory}/{program}" for directory in environment["PATH"].split(":"))
                program = next((path for path in found if os.access(path, os.X_OK)), program)
            os.execve(program, command, environment)

    def _open_streams(self) -> None:
        order, places = self.order, self.places

        def resolve(output: Output, stream: str) -> str:
            if self.keeps_output and output["path"] != os.devnull:
                return f"{places['jobdir']}/{stream}"
            start = self.users_path(order["workdir"])
            path = os.path.join(start, self.account.expand(output["path"]))
            if path.endswith("/") or os.path.isdir(path):
                return os.path.join(path, output["name_in_directory"])
            return path

        def attach(path: str, descriptor: int) -> None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if order["append"] else os.O_TRUNC)
            with needing(f"write to {path}", os.path.dirname(path)):
                try:
                    opened = os.open(path, flags, 0o666)
                except FileNotFoundError:
                    self._make_directory(os.path.dirname(path))
                    opened = os.open(path, flags, 0o666)
            os.dup2(opened, descriptor)

        places["stdout"] = places["stderr"] = resolve(order["stdout"], "stdout")
        if order["stderr"] and order["stderr"] != order["stdout"]:
            places["stderr"] = resolve(order["stderr"], "stderr")
        attach(places["stdout"], 1)
        if places["stderr"] == places["stdout"]:
            os.dup2(1, 2)
        else:
            attach(places["stderr"], 2)
        places["stdin"] = os.path.join(places["workdir"], self.account.expand(order["stdin"]))
        with needing(f"read {places['stdin']}", os.path.dirname(places["stdin"])):
            os.dup2(os.open(places["stdin"], os.O_RDONLY), 0)

    def _check_submit_dir(self) -> None:
        """A script whose `cd $PBS_O_WORKDIR` fails goes on in the wrong directory."""
        order = self.order
        if not (order.get("submit_dir") and order["cautious"]) or self.keeps_output:
            return
        if os.path.isdir(path := self.users_path(order["submit_dir"])):
            return
        if order["names_submit_dir"] or mounts.may_be_unmounted(path):
            lacks = "directory" if mounts.is_withheld(path) else ""
            raise LaunchError(f"the submit directory {path} is missing", lacks=lacks, doubtful=True)

    def _make_directory(self, path: str) -> None:
        """Not on this node's own disk, in place of a file system that is not mounted."""
        problem = f"cannot make the directory {path}"
        lacks = "directory" if mounts.is_withheld(path) else ""
        if point := mounts.unmounted(path):
            raise LaunchError(f"{problem}: nothing is mounted on {point}", lacks=lacks)
        own = (self.places["workdir"], self.account.home)
        point = mounts.possible_mount_point(path, own) if self.order.get("cautious") else ""
        if point and os.access(point, os.W_OK):
            problem += f": {point} may be a mount point with nothing mounted on it"
            raise LaunchError(problem, lacks=lacks, doubtful=True)
        os.makedirs(path, exist_ok=True)

    def _environment(self, base: dict[str, str]) -> dict[str, str]:
        order, account, places = self.order, self.account, self.places
        environment = {"HOME": account.home, "SHELL": account.shell, "PATH": DEFAULT_PATH, **base}
        environment.update(order["environment"])
        environment.update(USER=account.name, LOGNAME=account.name, PWD=places["workdir"])
        tmpdir = order.get("named_tmpdir") or places["tmpdir"]
        environment.update(TMPDIR=tmpdir, FAIRWAY_JOB_DIR=places["jobdir"])
        environment.update(FAIRWAY_JOB_BIN=places["bin"], FAIRWAY_JOB_ATTEMPT=str(order["attempt"]))
        environment["FAIRWAY_JOB_TMPDIR"] = places["tmpdir"]  # To tell when TMPDIR is changed.
        own = [*_OF_THE_NODE, *order["own_variables"]]
        if order["node_gpus"]:
            environment["CUDA_VISIBLE_DEVICES"] = places["cuda_devices"]
            environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # In another, those are other cards.
            own.append("CUDA_DEVICE_ORDER")
            environment["FAIRWAY_JOB_GPU_NUMBERS"] = places["gpu_numbers"]  # For srun.
        environment["FAIRWAY_JOB_OWN"] = " ".join(own)
        for name, (place, suffix) in order["node_environment"].items():
            environment[name] = places[place] + suffix
        if places["bin"] not in environment["PATH"].split(":"):
            environment["PATH"] = f"{places['bin']}:{environment['PATH']}"
        return environment

    def _login_variables(self, environment: dict[str, str]) -> dict[str, str]:
        """Only bash exports functions, such as `module`, so a bash script gets those from bash."""
        found, self.profile_limits = self._after_login(self._shell(), environment)
        is_bash = "bash" in map(os.path.basename, self._interpreter()[:2])
        if is_bash and os.path.basename(self._shell()) != "bash" and os.path.exists("/bin/bash"):
            of_bash, _ = self._after_login("/bin/bash", environment)
            found.update((name, of_bash[name]) for name in of_bash if name.startswith("BASH_FUNC_"))
        return found

    def _after_login(
        self, shell: str, environment: dict[str, str]
    ) -> tuple[dict[str, str], rlimits.Limits]:
        path = f"{self.places['jobdir']}/environment"
        dump = '/bin/cat /proc/self/environ /proc/self/limits > "$FAIRWAY_JOB_DIR/environment"'

        def log_in() -> None:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.execve(shell, [f"-{os.path.basename(shell)}", "-c", dump], environment)

        profile = hooks.Subprocess(log_in)
        status = profile.wait(PROFILE_SECONDS)
        try:
            with open(path, "rb") as file:
                *items, limits = os.fsdecode(file.read()).split("\0")
            os.unlink(path)
        except OSError:
            why = hooks.complaint("login shell", profile, status, PROFILE_SECONDS)
            why = why or "your profile ends the login shell"
            os.write(2, os.fsencode(f"Warning: the job has no login environment: {why}\n"))
            return {}, {}
        pairs = (item.partition("=") for item in items)
        variables = {name: value for name, _, value in pairs if name not in ("", "_", "SHLVL")}
        return variables, rlimits.parse(limits)


def _raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
