"""Reports a failing part of a service: on stderr, in the log, and to the other controllers."""

import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from django import db

from portal.cli.services import supervisor
from portal.config import home
from portal.monitoring import controllers
from portal.monitoring.processes import TITLES, Fault

log = logging.getLogger(__name__)
PUBLISH_TIMEOUT_SECONDS = 10


def print_status(text: str) -> None:
    with suppress(OSError):  # The terminal may have gone, or its file's disk be full.
        print(f"fairway: {text}", file=sys.stderr, flush=True)


class Reporter:
    """Reports each fault once when it starts or changes, and once when it ends."""

    def __init__(self, parts: Sequence[str]) -> None:
        self._parts = parts
        self._reported: dict[str, str] = {}  # The summary of each part's fault.
        self._published: list[Fault] = []
        self._published_at = 0.0
        self._publisher_pid = 0

    def report(self, faults: list[Fault]) -> None:
        for fault in faults:
            if self._reported.get(fault.part) != fault.summary:
                log.error("the %s", fault)
                print_status(f"the {fault}; see {home.LOGS}")
        current = {fault.part: fault.summary for fault in faults}
        for part in self._reported.keys() - current.keys():
            log.info("the %s is running", TITLES[part])
            print_status(f"the {TITLES[part]} is running")
        self._reported = current
        if db.connection.vendor == "postgresql":  # With SQLite there is no other controller.
            self._publish(faults)

    def _publish(self, faults: list[Fault]) -> None:
        """Write the faults to the database, from a child process.

        The supervisor must go on working while the database hangs.
        """
        if self._publisher_pid:
            has_ended, _ = os.waitpid(self._publisher_pid, os.WNOHANG)
            if not has_ended:
                return
        self._publisher_pid = 0
        is_due = faults and time.monotonic() > self._published_at + controllers.REPEAT_SECONDS
        if is_due or bool(faults) != bool(self._published):

            def publish() -> None:
                signal.alarm(PUBLISH_TIMEOUT_SECONDS)
                with suppress(db.Error):
                    controllers.publish(self._parts, faults)

            self._published = faults
            self._published_at = time.monotonic()
            self._publisher_pid = supervisor.fork(publish)
