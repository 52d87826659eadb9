"""Forks the processes of a controller's services, and restarts any that ends."""

import logging
import os
import signal
import time
from collections.abc import Callable, Mapping

from django import db

from scheduling import process_records
from scheduling.core import processes

log = logging.getLogger(__name__)
STOP_SECONDS = 10
_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGALRM}


def fork(work: Callable[[], object]) -> int:
    """Run `work` in a child that does not outlive this process, and return the child's id."""
    db.connections.close_all()
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        processes.die_with_parent()
        os.register_at_fork(after_in_child=processes.die_with_parent)
        os.setpgid(0, 0)  # Ctrl-C then reaches only the parent, which stops each child cleanly.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        if os.getppid() == parent:
            work()
    except SystemExit as error:
        if error.code:
            process_records.record_failure(error)
    except Exception as error:
        process_records.record_failure(error)
        log.exception("a service failed")
    finally:
        os._exit(0)


class Supervisor:
    """Keeps one child process running for each part. `services` has each part's main function."""

    def __init__(self, services: Mapping[str, Callable[[], object]]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        self._services = services
        self._running = {self._start(part): part for part in services}

    def _start(self, part: str) -> int:
        def serve() -> None:
            process_records.register(part)
            self._services[part]()

        return fork(serve)

    def poll(self, seconds: float) -> bool:
        """Wait that long at most, and restart ended children. Returns False on a signal to stop."""
        # A timer is used because Python's sigtimedwait returns a false signal if this process is
        # stopped past its timeout.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        received = signal.sigwait(_SIGNALS)
        if received not in (signal.SIGCHLD, signal.SIGALRM):
            log.info("stopping, on %s", signal.Signals(received).name)
            return False
        for pid in list(self._running):
            has_ended, status = os.waitpid(pid, os.WNOHANG)
            if has_ended:
                part = self._running.pop(pid)
                if os.WIFSIGNALED(status):
                    process_records.record_signal(part, pid, os.WTERMSIG(status))
                log.error("a service ended, and is started again: %s", part)
                time.sleep(0.5)
                self._running[self._start(part)] = part
        return True

    def stop(self) -> None:
        """Send the children SIGTERM, and SIGKILL after `STOP_SECONDS`, and wait for them."""
        for pid in self._running:
            os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + STOP_SECONDS
        alive = set(self._running)
        while alive := {pid for pid in alive if not os.waitpid(pid, os.WNOHANG)[0]}:
            if time.monotonic() > deadline:
                for pid in alive:
                    os.kill(pid, signal.SIGKILL)
            signal.sigtimedwait({signal.SIGCHLD}, 0.1)
