"""Running CRIU and tar."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence

from ...launch import hooks
from ...util.namespaces import CLONE_NEWPID, call_libc

_OPTIONS = ["--no-default-config", "--manage-cgroups=ignore", "--file-locks", "--cpu-cap=ins"]


class RefusedError(Exception):
    """This job cannot be saved, or this checkpoint cannot be restored."""


class NodeUnableError(Exception):
    """This node cannot dump or restore now, though the job and its checkpoint may be sound."""


def find(program: str) -> str:
    """Return the path of a system program, or ""."""
    return shutil.which(program, path=hooks.SCRIPT_PATH) or ""


@contextlib.contextmanager
def pid_namespace_for_children(namespace: str | None) -> Iterator[None]:
    """Make the forks in a block go into the pid namespace at that path, or a new one if None."""
    own = os.open("/proc/self/ns/pid", os.O_RDONLY)
    if namespace:
        call_libc("setns", os.open(namespace, os.O_RDONLY), CLONE_NEWPID)
    else:
        call_libc("unshare", CLONE_NEWPID)
    try:
        yield
    finally:
        call_libc("setns", own, CLONE_NEWPID)


def start(command: Sequence[str], prepare: Callable[[], object], log: str) -> int:
    """Start a command in a new session, with its output in `log`, and return its pid.

    `prepare` runs in the child just before the exec.
    """
    if (pid := os.fork()) == 0:
        try:
            os.setsid()
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), 2)
            os.dup2(2, 1)
            prepare()
            os.execve(find(command[0]) or command[0], [*command], {"PATH": hooks.SCRIPT_PATH})
        except BaseException as error:
            os.write(2, os.fsencode(f"cannot run {command[0]}: {error}\n"))
        finally:
            os._exit(127)
    return pid


def start_criu(work_dir: str, arguments: Sequence[str], prepare: Callable[[], object]) -> int:
    directories = ["--images-dir", f"{work_dir}/images", "--work-dir", work_dir]
    return start(
        ["criu", *arguments, *directories, *_OPTIONS, "-v1"], prepare, f"{work_dir}/criu.log"
    )


def finish(pid: int, log: str, what: str) -> None:
    """Wait for a command. If it failed, raise RefusedError with the first error in its log."""
    _, status = os.waitpid(pid, 0)
    code = os.waitstatus_to_exitcode(status)
    if code == 0:
        return
    lines: list[str] = []
    with contextlib.suppress(OSError), open(log, errors="replace") as file:
        lines = file.read(1 << 16).splitlines()
    # CRIU also calls it an error when the kernel lacks something that the job does not use.
    lines = [line for line in lines if not re.search(r"Diag module missing|^Warn", line)]
    first_error = re.sub(r"^.*?Error \(.*?\): ", "", lines[0]) if lines else f"status {code}"
    raise RefusedError(f"{what}: {first_error[:300]}")


def require_disk_space(directory: str, needed_bytes: int) -> None:
    """Raise ObstacleError unless the images fit, since a full spool would drain the node."""
    if needed_bytes > 0.9 * shutil.disk_usage(directory).free:
        raise NodeUnableError(f"the node's spool has no room for {needed_bytes >> 20} MB of images")
