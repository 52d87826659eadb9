"""Runs a controller's two services, the web server and the scheduler, as supervised children.

The web service is gunicorn and the gateway. The scheduler service is the django-q2 cluster, whose
workers run the loop and the background tasks.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from django import db
from django.urls import get_resolver
from django.utils import timezone
from django_q.signals import post_spawn

from portal import gateway
from portal.cli import CommandError, admin, launchers, loading_without_gc
from portal.cli.services import failure_reports, gunicorn_app, watchdog
from portal.cli.services.supervisor import Supervisor
from portal.config import home
from portal.monitoring import lock_monitor, processes
from portal.sign_on import directory_sync
from scheduling import process_records
from scheduling.loop import qcluster
from scheduling.models import SchedulerState
from scheduling.models.jobs import spec_adapter

LOCK_SECONDS = 3  # The processes of a site that was killed a moment ago may still be exiting.
READY_SECONDS = 120
SILENT_SECONDS = 15  # After this long, a slow start prints what it is waiting for.


def lock_service(service: str) -> int:
    """Take the lock that lets a home run only one copy of a service, and return its descriptor.

    The lock lasts until the descriptor is closed.
    """
    lock = os.open(home.LOCKS[service], os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        time.sleep(0.05)
    raise CommandError(f"Fairway is already running from {home.HOME}, at {home.address()}")


def refuse_if_running(*services: str) -> None:
    for service in services:
        os.close(lock_service(service))


def migrate_and_lock(*services: str) -> None:
    """Migrate the database, and then lock these services.

    The order matters, since a database is not migrated while a service of its home is locked.
    """
    waiting = "the database is slow to answer, is being migrated, or is locked by another process"
    timer = threading.Timer(SILENT_SECONDS, failure_reports.print_status, [waiting])
    timer.start()
    try:
        admin.migrate()
    finally:
        timer.cancel()
        timer.join()
    for service in services:
        lock_service(service)


def _closing_first(serve: Callable[[], object], *unused: socket.socket) -> Callable[[], None]:
    """Wrap a child's main function, so that it first closes the sockets of other children."""

    def run_child() -> None:
        for listener in unused:
            listener.close()
        serve()

    return run_child


def run(
    announce: Callable[[], None], *, scheduler: bool, web: Sequence[socket.socket] = ()
) -> None:
    """Run the services until a signal stops them, and call `announce` once they are ready.

    The web service runs if `web` has the portal's listening sockets.
    """
    with ExitStack() as stack:
        began = timezone.now()
        listeners = list(web)
        parts = list(processes.PARTS["scheduler"]) if scheduler else []
        services: dict[str, Callable[[], object]] = {}
        readiness_checks: dict[str, Callable[[], bool]] = {}
        if web:
            parts += processes.PARTS["web"]
            launchers.install()
            commands = gunicorn_app.listen_on_unix_socket(home.SOCKET)
            streams = gunicorn_app.listen_on_unix_socket(home.GATEWAY_SOCKET)
            for path in (home.SOCKET, home.GATEWAY_SOCKET):
                stack.callback(path.unlink, missing_ok=True)
            listeners += [commands, streams]
            services["web"] = _closing_first(
                lambda: gunicorn_app.WebServer(*web, commands).run(), streams
            )
            services["gateway"] = _closing_first(lambda: gateway.run(streams), *web, commands)
            readiness_checks["web"] = lambda: gunicorn_app.is_serving(home.SOCKET)
        if scheduler:
            directory_sync.update_schedule()
            post_spawn.connect(lock_monitor.start)  # In each worker, before one becomes the loop.
            services = {"tasks": _closing_first(qcluster.run_cluster, *listeners), **services}
            readiness_checks["loop"] = SchedulerState.objects.filter(listening_at__gt=began).exists
        with loading_without_gc():  # Load these once, for every process that is forked below.
            _ = get_resolver().url_patterns
            spec_adapter()
        for part in parts:
            process_records.clear(part)
        supervisor = Supervisor(services)
        stack.callback(supervisor.stop)
        reporter = failure_reports.Reporter(parts)
        if not _wait_until_ready(supervisor, parts, readiness_checks, reporter):
            return
        announce()
        db.connections.close_all()
        watch = watchdog.Watchdog()
        while supervisor.poll(watchdog.POLL_SECONDS):
            watch.poll()
            reporter.report(processes.faults(parts))


def _wait_until_ready(
    supervisor: Supervisor,
    parts: Sequence[str],
    readiness_checks: dict[str, Callable[[], bool]],
    reporter: failure_reports.Reporter,
) -> bool:
    """Wait until all parts work at the same time. Returns False if a signal stops the wait."""
    began = time.monotonic()
    while supervisor.poll(0.05):
        faults = processes.faults(parts)
        for part in readiness_checks.keys() - {fault.part for fault in faults}:
            # The parts that use the database report its errors themselves.
            with suppress(db.Error):
                if readiness_checks[part]():
                    del readiness_checks[part]
                    continue
            faults.append(processes.Fault(part, "does not answer"))
        waited = time.monotonic() - began
        if not (faults or any(map(processes.has_just_died, parts))):
            reporter.report([])
            return True
        if waited > READY_SECONDS:
            reason = "; ".join(f"the {fault}" for fault in faults) or "its processes keep dying"
            raise CommandError(f"it did not start: {reason}; see {home.LOGS}")
        reporter.report([fault for fault in faults if fault.error or waited > SILENT_SECONDS])
    return False
