"""The `link` command, which the controller runs over SSH to reach the daemon.

It starts the daemon if necessary, passes its stdin and stdout to the daemon, and then waits in
order to keep the SSH session open.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import sys
import time

from ..state import attempt_history
from ..state.spool import FORMAT, Spool, short_path
from . import systemd_scope

START_SECONDS = systemd_scope.START_SECONDS + 10


def connect_to_daemon(spool_path: str, build: str) -> None:
    """Hand stdin and stdout to a daemon of this build, and wait until the daemon drops them."""
    # `_detach` ran this process to be the daemon.
    if descriptors := systemd_scope.inherited_descriptors():
        _, listener_fd = descriptors
        _run_daemon(spool_path, socket.socket(fileno=listener_fd), build, in_scope=True)
        return
    # Check the format first, so that a daemon that cannot read the spool never replaces one that
    # can, or touches its jobs.
    spool_format = Spool(spool_path).identity()["format"]
    if spool_format > FORMAT:
        sys.exit(
            f"the spool {spool_path} was written by a newer release: "
            f"it has the format {spool_format}, and this release reads up to {FORMAT}"
        )
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        no_daemon = contextlib.suppress(FileNotFoundError, ConnectionError)
        with socket.socket(socket.AF_UNIX) as daemon, no_daemon:
            with short_path(f"{spool_path}/socket") as address:
                daemon.connect(address)
            socket.send_fds(daemon, [build.encode()], [0, 1])
            if daemon.recv(2):
                _wait_until_dropped(daemon, spool_path)
                return
        if not _start_daemon(spool_path, build):
            time.sleep(0.05)
    sys.exit(f"the agent did not start; see {spool_path}/agent.log")


def _wait_until_dropped(daemon: socket.socket, spool_path: str) -> None:
    """Wait until the daemon closes the socket. The SSH session lasts as long as this process.

    The process becomes a shell, which needs a tenth of Python's memory to wait.
    """
    os.dup2(daemon.fileno(), 0)
    attempt_history.mark_as_linked(spool_path)
    with contextlib.suppress(OSError):
        os.execve("/bin/sh", ["sh", "-c", "read -r _; exit 0", "fairway-link", spool_path], {})
    daemon.recv(1)


def _start_daemon(spool_path: str, build: str) -> bool:
    """Start the daemon, or return False if another daemon holds the spool's lock.

    The new daemon's socket is already listening when this returns.
    """
    lock = os.open(spool_path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        os.umask(0o077)
        with (
            socket.socket(socket.AF_UNIX) as listener,
            short_path(f"{spool_path}/socket") as address,
        ):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
            listener.bind(address)
            listener.listen()
            if (child := os.fork()) == 0:
                _detach(spool_path, lock, listener, build)
        os.waitpid(child, 0)
        return True
    finally:
        os.close(lock)


def _detach(spool_path: str, lock: int, listener: socket.socket, build: str) -> None:
    """Leave the SSH session, start the daemon as an orphan process, and exit."""
    try:
        os.setsid()
        os.chdir("/")
        log = os.open(f"{spool_path}/agent.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        # Jobs would otherwise inherit the signals that the controller or sshd ignored.
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if systemd_scope.is_offered() and systemd_scope.rerun_in_scope([lock, listener.fileno()]):
            return
        if os.fork() == 0:
            _run_daemon(spool_path, listener, build, in_scope=False)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _run_daemon(spool_path: str, listener: socket.socket, build: str, *, in_scope: bool) -> None:
    # Imported here, so that a link to a running daemon starts quickly.
    from ..confinement.cgroup_v2 import occupy_scope
    from .server import Daemon

    if in_scope:
        # The new Python interpreter has changed these two signals again.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        try:
            occupy_scope()
        except OSError as error:
            print(f"cannot divide the agent's scope: {error}", file=sys.stderr, flush=True)
    Daemon(Spool(spool_path), listener, build).run()
