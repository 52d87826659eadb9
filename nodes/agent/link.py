"""What the controller runs over SSH: it hands its stdin and stdout to the daemon, then waits."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import sys
import time

from .spool import Spool

START_SECONDS = 20


def _address(directory: int) -> str:
    """A socket's path may be 107 bytes long at most; this one is short wherever the spool is."""
    return f"/proc/self/fd/{directory}/socket"


def join(spool_path: str, build: str) -> None:
    directory = os.open(spool_path, os.O_RDONLY)
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        no_daemon = contextlib.suppress(FileNotFoundError, ConnectionError)
        with socket.socket(socket.AF_UNIX) as daemon, no_daemon:
            daemon.connect(_address(directory))
            socket.send_fds(daemon, [build.encode()], [0, 1])
            if daemon.recv(2):
                daemon.recv(1)  # Returns when the daemon drops the link.
                return
        if not _start_daemon(spool_path, build):
            time.sleep(0.05)
    sys.exit(f"the agent did not start; see {spool_path}/agent.log")


def _start_daemon(spool_path: str, build: str) -> bool:
    """Start the daemon, unless another holds the spool. Its socket listens on return."""
    lock = os.open(spool_path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        os.umask(0o077)
        with socket.socket(socket.AF_UNIX) as listener:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_address(lock))
            listener.bind(_address(lock))
            listener.listen()
            if (child := os.fork()) == 0:
                _be_daemon(spool_path, listener, build)
        os.waitpid(child, 0)
        return True
    finally:
        os.close(lock)


def _be_daemon(spool_path: str, listener: socket.socket, build: str) -> None:
    try:
        os.setsid()
        if os.fork():
            return
        os.chdir("/")
        log = os.open(f"{spool_path}/agent.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        # What the controller or sshd ignored, jobs would inherit.
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        from .daemon import Daemon  # The link itself stays small and quick without it.

        Daemon(Spool(spool_path), listener, build).run()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)
