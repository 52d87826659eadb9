"""Short programs that run beside a job: the site's scripts, and the copying of its files."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import NoReturn

KEPT_BYTES = 1000
SCRIPT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def fresh_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def _nameless_file() -> int:
    """Not every build of Python has memfd_create."""
    path = f"/dev/shm/fairway-{os.urandom(8).hex()}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


class Subprocess:
    """A child in a process group of its own. Its output goes to memory, so it never blocks."""

    def __init__(self, become: Callable[[], object]) -> None:
        self._streams = [_nameless_file() for _ in range(2)]
        self.pid = os.fork()
        if self.pid == 0:
            self._be(become)

    def _be(self, become: Callable[[], object]) -> NoReturn:
        try:
            fresh_signals()
            os.setsid()
            for descriptor, stream in enumerate(self._streams, 1):
                os.dup2(stream, descriptor)
            become()
        except BaseException as error:
            os.write(2, os.fsencode(str(error)))
        finally:
            os._exit(127)

    def kill(self) -> None:
        for send in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                send(self.pid, signal.SIGKILL)

    def wait(self, seconds: float) -> int | None:
        """Its wait status, or None if it took too long and was killed."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                return status
            time.sleep(0.005)
        self.kill()
        return None

    def output(self, most: int = KEPT_BYTES) -> list[str]:
        """The ends of its stdout and its stderr. Call it once."""
        texts = []
        for stream in self._streams:
            data = os.pread(stream, most, max(os.fstat(stream).st_size - most, 0))
            texts.append(data.decode(errors="replace").strip())
            os.close(stream)
        return texts


def start_script(command: str, variables: dict[str, str]) -> Subprocess:
    """As the agent's own account, and with no variable that a user chose the name of."""
    environment = {"PATH": SCRIPT_PATH, **variables}
    return Subprocess(lambda: os.execve("/bin/sh", ["sh", "-c", command], environment))


def complaint(what: str, script: Subprocess, status: int | None, seconds: int) -> str:
    """Why the script counts as failed, or nothing."""
    out, error = script.output()
    if status == 0:
        return ""
    how = f"took more than {seconds} s"
    if status is not None:
        code = os.waitstatus_to_exitcode(status)
        how = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
    said = (error or out).rpartition("\n")[2][:200]
    return f"the {what} {how}" + (f": {said}" if said else "")
