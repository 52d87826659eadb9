"""Whether the database answers, the loop beats, and this controller's processes run.

A database that is cut off can leave a query waiting for minutes, so the question is put by a
thread of its own, which all callers share and none waits long for.
"""

import threading
import time
from contextlib import suppress

from django import db
from django.utils import timezone

from portal.monitoring import controllers, processes
from scheduling.db.election import HUNG_SECONDS
from scheduling.models import SchedulerState

TIMEOUT_SECONDS = 2
RETRY_SECONDS = 10  # After which a probe that hangs is given up for a new one.


class _Probe(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.began, self.parts = time.monotonic(), {"database": "failing", "loop": "unknown"}
        self.elsewhere: list[processes.Trouble] = []
        self.start()

    def run(self) -> None:
        with suppress(db.Error):
            beat = SchedulerState.objects.values_list("listening_at", flat=True).first()
            beats = beat and (timezone.now() - beat).total_seconds() <= HUNG_SECONDS
            if beats:
                self.elsewhere = [trouble for _, trouble in controllers.of_others()]
            self.parts = {"database": "ok", "loop": "ok" if beats else "failing"}
        db.connections.close_all()


_lock = threading.Lock()
_probe: _Probe | None = None


def report() -> tuple[dict[str, str], dict[str, str]]:
    """Whether each part is ok, failing or unknown; and why, where a process is at fault."""
    probe, own = _ask_database(), processes.running_parts()
    # A load balancer must not lose this controller for another's fault, unless it depends on it.
    needed = set(processes.PARTS["scheduler"]).difference(own)
    troubles = [t for t in probe.elsewhere if t.part in needed] + processes.troubles(own)
    parts = dict.fromkeys((trouble.part for trouble in troubles), "failing")
    parts = probe.parts | parts | (probe.parts if probe.parts["database"] != "ok" else {})
    return parts, {trouble.part: trouble.summary for trouble in troubles}


def _ask_database() -> _Probe:
    global _probe
    with _lock:
        if not (_probe and _probe.is_alive() and time.monotonic() < _probe.began + RETRY_SECONDS):
            _probe = _Probe()
        probe = _probe
    probe.join(max(probe.began + TIMEOUT_SECONDS - time.monotonic(), 0))
    return probe
