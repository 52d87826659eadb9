"""The health check of the database, the loop's heartbeat and this controller's processes.

A query to an unreachable database can hang for minutes. So the query runs in a thread of its own,
which all callers share and none waits long for.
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
RETRY_SECONDS = 10  # A probe that has hung for this long is abandoned for a new one.


class _Probe(threading.Thread):
    """A thread that queries the database once. Until it succeeds, `parts` reports a failure."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.began = time.monotonic()
        self.parts = {"database": "failing", "loop": "unknown"}
        self.remote_faults: list[processes.Fault] = []
        self.start()

    def run(self) -> None:
        with suppress(db.Error):
            heartbeat = SchedulerState.objects.values_list("listening_at", flat=True).first()
            is_alive = heartbeat and (timezone.now() - heartbeat).total_seconds() <= HUNG_SECONDS
            if is_alive:
                self.remote_faults = [fault for _, fault in controllers.other_controllers_faults()]
            self.parts = {"database": "ok", "loop": "ok" if is_alive else "failing"}
        db.connections.close_all()


_lock = threading.Lock()
_probe: _Probe | None = None


def report() -> tuple[dict[str, str], dict[str, str]]:
    """Return each part's status (ok, failing or unknown), and the causes of process faults."""
    probe = _probe_database()
    local_parts = processes.running_parts()
    # Another controller's fault counts only if this one relies on that part. Otherwise a load
    # balancer would drop a healthy controller.
    relied_on = set(processes.PARTS["scheduler"]).difference(local_parts)
    faults = [fault for fault in probe.remote_faults if fault.part in relied_on]
    faults += processes.faults(local_parts)
    statuses = probe.parts | {fault.part: "failing" for fault in faults}
    if probe.parts["database"] != "ok":  # Then the loop's status stays unknown.
        statuses |= probe.parts
    return statuses, {fault.part: fault.summary for fault in faults}


def _probe_database() -> _Probe:
    """Start a probe or share the running one, and wait for it until its timeout."""
    global _probe
    with _lock:
        if not (_probe and _probe.is_alive() and time.monotonic() < _probe.began + RETRY_SECONDS):
            _probe = _Probe()
        probe = _probe
    probe.join(max(probe.began + TIMEOUT_SECONDS - time.monotonic(), 0))
    return probe
