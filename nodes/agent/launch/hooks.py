"""Helper processes that run beside a job, such as the prolog, epilog and health check."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from ..util import descriptors

MAX_OUTPUT_BYTES = 1000
SCRIPT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def reset_signals() -> None:
    """Undo the shepherd's signal handling in a child that it has forked."""
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def _anonymous_file() -> int:
    """Open an unlinked file in memory. Not every build of Python has memfd_create."""
    path = f"/dev/shm/fairway-{os.urandom(8).hex()}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


class CapturedOutput(NamedTuple):
    """The last part of what a `Subprocess` wrote."""

    stdout: str
    stderr: str


class Subprocess:
    """A child that calls `run` in a new process group. `run` must exec or exit.

    The child's output goes to files in memory, so writing it never blocks. It has none of its
    parent's other descriptors, so a child that hangs does not make a shepherd seem alive.
    """

    def __init__(self, run: Callable[[], object]) -> None:
        self._streams = [_anonymous_file() for _ in range(2)]
        self.pid = os.fork()
        if self.pid == 0:
            self._run_child(run)

    def _run_child(self, run: Callable[[], object]) -> NoReturn:
        try:
            reset_signals()
            os.setsid()
            for descriptor, stream in enumerate(self._streams, 1):
                os.dup2(stream, descriptor)
            descriptors.close_from(3)
            run()
        except BaseException as error:
            os.write(2, os.fsencode(str(error)))
        finally:
            os._exit(127)

    def kill(self) -> None:
        """Kill the child's process group, and the child itself in case it has no group yet."""
        for send in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                send(self.pid, signal.SIGKILL)

    def wait(self, seconds: float) -> int | None:
        """Return the child's wait status, or kill it and return None after `seconds`."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                return status
            time.sleep(0.005)
        self.kill()
        return None

    def output(self, max_bytes: int = MAX_OUTPUT_BYTES) -> CapturedOutput:
        """Return the last `max_bytes` of stdout and of stderr, and close both. Call this once."""
        texts = []
        for stream in self._streams:
            data = os.pread(stream, max_bytes, max(os.fstat(stream).st_size - max_bytes, 0))
            texts.append(data.decode(errors="replace").strip())
            os.close(stream)
        return CapturedOutput(*texts)


def start_script(command: str, variables: dict[str, str]) -> Subprocess:
    """Start one of the site's scripts as the agent's own account.

    No name in `variables` may be chosen by a user.
    """
    environment = {"PATH": SCRIPT_PATH, **variables}
    return Subprocess(lambda: os.execve("/bin/sh", ["sh", "-c", command], environment))


def describe_failure(what: str, script: Subprocess, status: int | None, seconds: int) -> str:
    """Return why a script counts as failed, or "" if it succeeded. This consumes its output."""
    out, error = script.output()
    if status == 0:
        return ""
    how = f"took more than {seconds} s"
    if status is not None:
        code = os.waitstatus_to_exitcode(status)
        how = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
    last_line = (error or out).rpartition("\n")[2][:200]
    return f"the {what} {how}" + (f": {last_line}" if last_line else "")
