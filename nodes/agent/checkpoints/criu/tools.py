"""Running CRIU and tar, and the system calls for namespaces that Python 3.9 lacks."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence

from ...launch import hooks

NEW_MOUNTS, NEW_PIDS = 0x20000, 0x20000000
BIND, RECURSIVE, SLAVE, NOSUID_NODEV_NOEXEC = 0x1000, 0x4000, 0x80000, 2 | 4 | 8
_OPTIONS = ["--no-default-config", "--manage-cgroups=ignore", "--file-locks", "--cpu-cap=ins"]
_libc = ctypes.CDLL(None, use_errno=True)


class RefusedError(Exception):
    """This job cannot be saved, or this checkpoint cannot be restored."""


class ObstacleError(Exception):
    """This node cannot do it now. That says nothing against the job or its checkpoint."""


def find(program: str) -> str:
    return shutil.which(program, path=hooks.SCRIPT_PATH) or ""


def call(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def mount(source: str, target: str, kind: str, flags: int) -> None:
    call("mount", source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), None)


@contextlib.contextmanager
def children_in(namespace: str | None) -> Iterator[None]:
    """Fork into the pid namespace at that path, or into a new one."""
    own = os.open("/proc/self/ns/pid", os.O_RDONLY)
    if namespace:
        call("setns", os.open(namespace, os.O_RDONLY), NEW_PIDS)
    else:
        call("unshare", NEW_PIDS)
    try:
        yield
    finally:
        call("setns", own, NEW_PIDS)


def start(command: Sequence[str], prepare: Callable[[], object], log: str) -> int:
    """A child that is in a session of its own, and writes its complaints to `log`."""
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


def start_criu(work: str, arguments: Sequence[str], prepare: Callable[[], object]) -> int:
    places = ["--images-dir", f"{work}/images", "--work-dir", work]
    return start(["criu", *arguments, *places, *_OPTIONS, "-v1"], prepare, f"{work}/criu.log")


def finish(pid: int, log: str, what: str) -> None:
    """Wait for a child, and raise its first complaint if it has failed."""
    if (code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) == 0:
        return
    lines: list[str] = []
    with contextlib.suppress(OSError), open(log, errors="replace") as file:
        lines = file.read(1 << 16).splitlines()
    # CRIU also calls it an error when the kernel lacks something that the job does not use.
    lines = [line for line in lines if not re.search(r"Diag module missing|^Warn", line)]
    said = re.sub(r"^.*?Error \(.*?\): ", "", lines[0]) if lines else f"status {code}"
    raise RefusedError(f"{what}: {said[:300]}")


def need_room(directory: str, needed_bytes: int) -> None:
    """A full spool would take the node out of service."""
    if needed_bytes > 0.9 * shutil.disk_usage(directory).free:
        raise ObstacleError(f"the node's spool has no room for {needed_bytes >> 20} MB of images")
