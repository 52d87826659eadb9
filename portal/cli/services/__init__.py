"""A controller's two services, the web server and the scheduler, as children of this process."""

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

from portal import gateway
from portal.cli import CommandError, admin, launchers, loading
from portal.cli.services import failure_reports, gunicorn_app, watchdog
from portal.cli.services.supervisor import Supervisor
from portal.config import home
from portal.monitoring import processes
from scheduling import process_records
from scheduling.loop import qcluster
from scheduling.models import SchedulerState
from scheduling.models.jobs import spec_adapter

LOCK_SECONDS = 3  # The processes of a site that was killed a moment ago may still be leaving.
READY_SECONDS = 120
SILENT_SECONDS = 15  # After which a slow start says what it is waiting for.


def claim(service: str) -> int:
    """A home has one of each service. The claim lasts until the descriptor is closed."""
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
        os.close(claim(service))


def migrate_and_claim(*services: str) -> None:
    """In this order, since a database is not migrated while a service of its home is claimed."""
    waiting = "the database is slow to answer, is being migrated, or is locked by another process"
    (timer := threading.Timer(SILENT_SECONDS, failure_reports.say, [waiting])).start()
    try:
        admin.migrate()
    finally:
        timer.cancel()
        timer.join()
    for service in services:
        claim(service)


def _alone(serve: Callable[[], object], *unused: socket.socket) -> Callable[[], None]:
    def run_alone() -> None:
        for listener in unused:
            listener.close()
        serve()

    return run_alone


def run(
    announce: Callable[[], None], *, scheduler: bool, web: Sequence[socket.socket] = ()
) -> None:
    """Until told to stop. `web` has the portal's sockets, if this is to serve them."""
    with ExitStack() as stack:
        began, listeners = timezone.now(), list(web)
        parts = [*processes.PARTS["scheduler"] * scheduler, *processes.PARTS["web"] * bool(web)]
        services, proofs = dict[str, Callable[[], object]](), dict[str, Callable[[], bool]]()
        if web:
            launchers.install()
            commands, lines = map(gunicorn_app.listen_for_commands, (home.SOCKET, home.LINES))
            for path in (home.SOCKET, home.LINES):
                stack.callback(path.unlink, missing_ok=True)
            listeners += [commands, lines]
            services["web"] = _alone(lambda: gunicorn_app.WebServer(*web, commands).run(), lines)
            services["switchboard"] = _alone(lambda: gateway.run(lines), *web, commands)
            proofs["web"] = lambda: gunicorn_app.answers(home.SOCKET)
        if scheduler:
            services = {"tasks": _alone(qcluster.run_cluster, *listeners), **services}
            proofs["loop"] = SchedulerState.objects.filter(listening_at__gt=began).exists
        with loading():  # Once, for every process that is forked below.
            _ = get_resolver().url_patterns
            spec_adapter()
        for part in parts:
            process_records.forget(part)
        stack.callback((children := Supervisor(services)).stop)
        reporter = failure_reports.Reporter(parts)
        if not _await(children, parts, proofs, reporter):
            return
        announce()
        db.connections.close_all()
        watch = watchdog.Watchdog()
        while children.poll(watchdog.POLL_SECONDS):
            watch.look()
            reporter.report(processes.troubles(parts))


def _await(
    children: Supervisor,
    parts: Sequence[str],
    proofs: dict[str, Callable[[], bool]],
    reporter: failure_reports.Reporter,
) -> bool:
    """Until all parts work at once. Returns False when told to stop."""
    began = time.monotonic()
    while children.poll(0.05):
        troubles = processes.troubles(parts)
        for part in proofs.keys() - {trouble.part for trouble in troubles}:
            with suppress(db.Error):  # The parts that need the database say what is wrong with it.
                if proofs[part]():
                    del proofs[part]
                    continue
            troubles.append(processes.Trouble(part, "does not answer"))
        waited = time.monotonic() - began
        if not (troubles or any(map(processes.has_just_died, parts))):
            reporter.report([])
            return True
        if waited > READY_SECONDS:
            why = "; ".join(f"the {trouble}" for trouble in troubles) or "its processes keep dying"
            raise CommandError(f"it did not start: {why}; see {home.LOGS}")
        reporter.report([t for t in troubles if t.error or waited > SILENT_SECONDS])
    return False
