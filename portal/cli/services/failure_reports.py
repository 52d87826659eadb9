"""Telling whoever runs a service, its log and the other controllers when a part of it fails."""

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
from portal.monitoring.processes import TITLES, Trouble

log = logging.getLogger(__name__)
PUBLISHING_SECONDS = 10


def say(text: str) -> None:
    with suppress(OSError):  # The terminal may have gone, or its file's disk be full.
        print(f"fairway: {text}", file=sys.stderr, flush=True)


class Reporter:
    def __init__(self, parts: Sequence[str]) -> None:
        self._parts, self._said = parts, dict[str, str]()
        self._published, self._published_at, self._publisher = list[Trouble](), 0.0, 0

    def report(self, troubles: list[Trouble]) -> None:
        for trouble in troubles:
            if self._said.get(trouble.part) != trouble.summary:
                log.error("the %s", trouble)
                say(f"the {trouble}; see {home.LOGS}")
        standing = {trouble.part: trouble.summary for trouble in troubles}
        for part in self._said.keys() - standing.keys():
            log.info("the %s is running", TITLES[part])
            say(f"the {TITLES[part]} is running")
        self._said = standing
        if db.connection.vendor == "postgresql":  # With SQLite there is no other controller.
            self._publish(troubles)

    def _publish(self, troubles: list[Trouble]) -> None:
        """In a process of its own, since this one must go on while the database hangs."""
        if self._publisher and not os.waitpid(self._publisher, os.WNOHANG)[0]:
            return
        self._publisher = 0
        is_due = troubles and time.monotonic() > self._published_at + controllers.REPEAT_SECONDS
        if is_due or bool(troubles) != bool(self._published):

            def publish() -> None:
                signal.alarm(PUBLISHING_SECONDS)
                with suppress(db.Error):
                    controllers.publish(self._parts, troubles)

            self._published, self._published_at = troubles, time.monotonic()
            self._publisher = supervisor.fork(publish)
