"""Keeping forked processes running."""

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
    """The id of a child that does this, and does not outlive this process."""
    db.connections.close_all()
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        processes.die_with_parent()
        os.register_at_fork(after_in_child=processes.die_with_parent)
        os.setpgid(0, 0)  # Ctrl-C reaches only the parent, which stops each in good order.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        if os.getppid() == parent:
            work()
    except SystemExit as error:
        if error.code:
            process_records.note_failure(error)
    except Exception as error:
        process_records.note_failure(error)
        log.exception("a service failed")
    finally:
        os._exit(0)


class Supervisor:
    """Forked services, by the part that each serves. One that ends is started again."""

    def __init__(self, services: Mapping[str, Callable[[], object]]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        self._services = services
        self._running = {self._start(part): part for part in services}

    def _start(self, part: str) -> int:
        def serve() -> None:
            process_records.begin(part)
            self._services[part]()

        return fork(serve)

    def poll(self, seconds: float) -> bool:
        """Wait that long at most. Returns False when told to stop."""
        # Python's sigtimedwait makes up a signal if this process is stopped past its timeout.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        if signal.sigwait(_SIGNALS) not in (signal.SIGCHLD, signal.SIGALRM):
            return False
        for pid in list(self._running):
            has_ended, status = os.waitpid(pid, os.WNOHANG)
            if has_ended:
                part = self._running.pop(pid)
                if os.WIFSIGNALED(status):
                    process_records.note_signal(part, pid, os.WTERMSIG(status))
                log.error("a service ended, and is started again: %s", part)
                time.sleep(0.5)
                self._running[self._start(part)] = part
        return True

    def stop(self) -> None:
        for pid in self._running:
            os.kill(pid, signal.SIGTERM)
        deadline, left = time.monotonic() + STOP_SECONDS, set(self._running)
        while left := {pid for pid in left if not os.waitpid(pid, os.WNOHANG)[0]}:
            if time.monotonic() > deadline:
                for pid in left:
                    os.kill(pid, signal.SIGKILL)
            signal.sigtimedwait({signal.SIGCHLD}, 0.1)
