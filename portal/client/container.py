"""Running a job's script, a task or a remote command under Apptainer, for --container.

Fairway's commands work inside any image that has /bin/sh. The node's Python is bound at
/.fairway/host, and scripts that run the real commands with it are bound over their directory.

A command that is started from inside a container, by srun or by an MPI's launcher, runs in the same
image, with its caller's variables and directories. `_STATE` carries what that needs.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys

from .server_connection import original_environment, print_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any, NoReturn

COMMANDS_DIRECTORY = "client/container-bin"  # Beside `bin`.
COMMAND_SCRIPT = """\
#!/bin/sh
eval "exec $FAIRWAY_JOB_PYTHON" '-ISXutf8 "/.fairway/bin/${0##*/}" "$@"'
"""
_HOST = "/.fairway/host"
_STATE = "FAIRWAY_JOB_CONTAINER"
_USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"
# These mean something else inside, so `_STATE` keeps the values that they had on the host.
_OF_HOST = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
# The image's own settings do not override these.
_OF_JOB = ("TMPDIR", "CUDA_VISIBLE_DEVICES")
# Apptainer's own, and those that no image sets. It passes the latter on without being told to.
_NOT_FORCED = ("APPTAINER", "SINGULARITY", "SLURM", "PBS_", "SGE_", "FAIRWAY_", "PMI")
_SHARED_DIRECTORIES = ("PBS_O_WORKDIR", "SGE_O_WORKDIR", "SLURM_SUBMIT_DIR")
_NODE_DIRECTORIES = ("FAIRWAY_JOB_DIR", "FAIRWAY_JOB_TMPDIR", "TMPDIR")
_CHECKPOINT_DIRECTORIES = ("FAIRWAY_CHECKPOINT_DIR", "FAIRWAY_RESTART_DIR")
# The image's own must not be covered. Apptainer binds the last four itself.
_SYSTEM_DIRECTORIES = {
    *("/", "/bin", "/etc", "/lib", "/lib64", "/opt", "/run", "/sbin", "/usr", "/usr/bin", "/var"),
    *("/dev", "/proc", "/sys", "/tmp"),
}
# Without its setuid starter, Apptainer gives each task a user namespace of its own. MPI ranks can
# then open neither each other's memory nor each other's descriptors.
_FOR_SEPARATE_USER_NAMESPACES = {
    "UCX_POSIX_USE_PROC_LINK": "n",
    "UCX_MODULES": "^cma",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_smsc": "^cma",
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "FI_SHM_DISABLE_CMA": "1",
}


def main() -> None:
    """Run `fairway-container IMAGE COMMAND ...`, by which the agent starts a job's own command."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
        signal.signal(number, signal.SIG_DFL)
    image, *command = sys.argv[1:]
    environment = original_environment()
    execute(image, command, environment, environment.get("PWD") or os.getcwd())


def _state(environment: dict[str, str]) -> dict[str, Any]:
    return dict(json.loads(environment.get(_STATE, "{}")))


def enclosing_image(environment: dict[str, str]) -> str:
    """Return the image of the container that these variables come from, or ""."""
    return str(_state(environment).get("image", ""))


def leave(environment: dict[str, str]) -> None:
    """Change a caller's variables from a container's back to the host's, if they are those."""
    state = _state(environment)
    environment.pop(_STATE, "")
    if state and environment.pop("APPTAINER_CONTAINER", ""):
        environment.pop("SINGULARITY_CONTAINER", None)
        for name in _OF_HOST:
            environment.pop(name, None)
        environment.update(state["host"] | environment)
        environment["PATH"] = f"{environment['FAIRWAY_JOB_BIN']}:{environment.get('PATH', '')}"


def execute(image: str, command: list[str], variables: dict[str, str], directory: str) -> NoReturn:
    """Replace this process with a command in a container, or exit with a message.

    If the caller is in the same image, `directory` may be one that only the image has.
    """
    image = os.path.expanduser(image) if image.startswith("~/") else image
    outer = _state(variables)
    is_same = outer.get("image") == image
    environment = dict(variables)
    leave(environment)
    runtime = _find_runtime(outer.get("runtime", ""), environment)
    if image.startswith("/"):
        try:
            os.stat(image)
        except OSError as error:
            _fail(f"cannot use the container image {image}: {error.strerror}", environment)
    shared: list[str] = outer["directories"] if is_same else [directory]
    shared.extend(filter(None, map(environment.get, _SHARED_DIRECTORIES)))
    host = {name: value for name, value in environment.items() if _is_for_host(name)}
    state = {"image": image, "runtime": runtime, "directories": sorted(set(shared)), "host": host}
    python_directories, python = _host_python()
    environment.update({_STATE: json.dumps(state), "FAIRWAY_JOB_PYTHON": python})
    keeps_all = is_same and "APPTAINER_CONTAINER" in variables  # Not after --export=NONE.
    _set_variables(environment, variables if keeps_all else {}, runtime)
    arguments = [runtime, "--quiet", "exec", "--no-eval", "--no-mount=cwd", f"--pwd={directory}"]
    if environment.get("CUDA_VISIBLE_DEVICES"):
        arguments.append("--nv")
    arguments += _mount_options(shared, python_directories, environment)
    try:
        os.execve(runtime, [*arguments, image, *command], environment)
    except OSError as error:
        _fail(f"cannot run {runtime}: {error.strerror}", environment)


def _is_for_host(name: str) -> bool:
    """Apptainer passes none of its own settings in, yet steps need them. Passwords stay outside."""
    return name in _OF_HOST or (name.startswith("APPTAINER_") and "PASS" not in name)


def _fail(problem: str, environment: dict[str, str]) -> NoReturn:
    print_error(f"error: {environment['FAIRWAY_JOB_NODE']}: {problem}", "fairway")
    os._exit(127)


def _find_runtime(callers: str, environment: dict[str, str]) -> str:
    search_path = f"{environment.get('PATH', '')}:{_USUAL_PATH}".split(":")
    for path in (callers, *(f"{each}/apptainer" for each in search_path if each.startswith("/"))):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    _fail("--container needs Apptainer, and there is no `apptainer` on the job's PATH", environment)


def prepare_mpi(environment: dict[str, str], runtime: str = "") -> None:
    """Set what an MPI rank needs if it, or another rank of its step, is in a container."""
    programs = os.path.dirname(os.path.realpath(runtime or _find_runtime("", environment)))
    if not os.path.exists(f"{programs}/../libexec/apptainer/bin/starter-suid"):
        for name, value in _FOR_SEPARATE_USER_NAMESPACES.items():
            environment.setdefault(name, value)
        # UCX would then use TCP within a node, and with that MPICH 4.0 can hang in MPI_Finalize.
        has_many_tasks = environment.get("SLURM_STEP_NUM_TASKS", "1") != "1"
        if has_many_tasks and environment.get("SLURM_JOB_NUM_NODES") == "1":
            environment.setdefault("UCX_TLS", "^tcp")


def _set_variables(environment: dict[str, str], callers: dict[str, str], runtime: str) -> None:
    """Add the variables by which Apptainer is told what to set inside the container."""
    programs = os.path.dirname(os.path.realpath(runtime))
    prepare_mpi(environment, runtime)
    inside = callers | {name: environment[name] for name in _OF_JOB if name in environment}
    for name, value in inside.items():
        if name.isidentifier() and not (name in ("HOME", "PWD") or name.startswith(_NOT_FORCED)):
            environment.setdefault(f"APPTAINERENV_{name}", value)
    if not callers:
        first = (environment["FAIRWAY_JOB_BIN"], environment.get("APPTAINERENV_PREPEND_PATH"))
        environment["APPTAINERENV_PREPEND_PATH"] = ":".join(filter(None, first))
    # Apptainer would list our mounts in these, and a job submitted from inside would inherit them.
    for name in ("APPTAINER_BIND", "SINGULARITY_BIND"):
        environment[f"APPTAINERENV_{name}"] = environment.get(name, "")
    # Its helpers, such as squashfuse, may be installed beside it.
    environment["PATH"] = f"{environment.get('PATH', _USUAL_PATH)}:{programs}"


def _mount_options(
    shared: list[str], python_directories: list[str], environment: dict[str, str]
) -> list[str]:
    commands = environment["FAIRWAY_JOB_BIN"]
    root = os.path.dirname(commands)
    paths = [root, *shared, *filter(None, map(environment.get, _NODE_DIRECTORIES))]
    # Each checkpoint is renamed once it is complete, so the directory above is bound.
    paths += map(os.path.dirname, filter(None, map(environment.get, _CHECKPOINT_DIRECTORIES)))
    # A link in one bound directory may lead out of it.
    spellings = {spell(path) for path in paths for spell in (os.path.abspath, os.path.realpath)}
    own = _outermost(filter(os.path.isdir, spellings - _SYSTEM_DIRECTORIES))
    options = [_mount(path, path) for path in own]
    options += [f"{_mount(path, _HOST + path)},ro" for path in python_directories]
    options.append(f"{_mount(commands, '/.fairway/bin')},ro")
    return [*options, f"{_mount(f'{root}/{COMMANDS_DIRECTORY}', commands)},ro"]


def _mount(source: str, target: str) -> str:
    """Return a --mount option. Unlike --bind, it is CSV, and so can hold any path."""
    fields = (field.replace('"', '""') for field in (f"src={source}", f"dst={target}"))
    return '--mount=type=bind,"{}","{}"'.format(*fields)


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in sorted(paths):
        if not any(path.startswith(f"{above}/") for above in kept):
            kept.append(path)
    return kept


def _host_python() -> tuple[list[str], str]:
    """Return the directories that this Python needs, and the shell words that run it from `_HOST`.

    It is run by the node's own dynamic loader, so the image's C library does not matter.
    """
    from shlex import join

    with open("/proc/self/maps") as lines:
        mapped = {line[line.find("/") :].rstrip("\n") for line in lines if ".so" in line}
    python, prefix = os.path.realpath(sys.executable), os.path.realpath(sys.base_prefix)
    libraries = sorted({*map(os.path.dirname, mapped), f"{prefix}/lib"})
    words = [_HOST + python]
    for path in mapped:
        if os.path.basename(path).startswith(("ld-", "ld64.")):
            search_path = ":".join(_HOST + directory for directory in libraries)
            words[:0] = [_HOST + path.removesuffix(" (deleted)"), "--library-path", search_path]
    directories = filter(os.path.isdir, {prefix, os.path.dirname(python), *libraries})
    return _outermost(directories), join(words)


def signal_group(leader: int, number: int) -> None:
    """Signal a process group, so that each program in it gets the signal once.

    If Apptainer leads the group, it would pass the signal on a second time, and its FUSE helpers
    would die of it and take the image's files with them. So these are left out, as they are by
    `without_container_runtime` in the agent.
    """
    if number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT) or not _is_runtime(leader):
        os.killpg(leader, number)
        return
    from .steps.usage import descendants

    for pid in descendants(os.getpid()):
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == leader and not _is_runtime(pid):
                os.kill(pid, number)


def _is_runtime(pid: int) -> bool:
    def read(name: str) -> bytes:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
        return b""

    # The name comes first, because reading the arguments waits for a process that is stuck.
    if b"fuse" in (program := read("comm")):
        return b"\0/dev/fd/" in read("cmdline")
    return program.startswith(b"starter") and read("cmdline").startswith(b"Apptainer runtime")
