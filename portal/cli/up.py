"""`fairway up`: prepare the site, then keep its three services running."""

import fcntl
import logging
import os
import shlex
import signal
import socket
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from django import db
from django.conf import settings
from django.contrib.auth.models import User
from django.urls import get_resolver
from django.utils import timezone

from nodes.models import Node
from portal import home, switchboard
from portal.cli import CommandError, admin, launchers, loading, serving, stopped
from scheduling.lifecycle.turn import take_turn
from scheduling.loop import host
from scheduling.models import Turn
from scheduling.models.jobs import spec_adapter
from scheduling.sitefile import applying, schema, trial

log = logging.getLogger(__name__)
LOCK_SECONDS = 3  # The processes of a site that was killed a moment ago may still be leaving.
READY_SECONDS = 120
STOP_SECONDS = 10
_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGALRM}


def run(options: Namespace) -> None:
    # All that can be refused comes before anything is changed.
    with admin.reading(options.site):
        site_file = schema.read(options.site) if options.site else None
        _lock_home()
        web = serving.listen(options.host, options.port)
        admin.migrate()
        with take_turn():
            if site_file:
                applying.apply(site_file)
            operator = trial.make_operator()
            trial.fill_gaps(operator, has_site_file=site_file is not None)
    if site_file:
        admin.warn_of_contradictions()
    launchers.install()
    _record_address(web)
    commands, lines = map(serving.listen_for_commands, (home.SOCKET, home.LINES))
    with loading():  # Once, for every process that is forked below.
        _ = get_resolver().url_patterns
        spec_adapter()

    def service(serve: Callable[[], object], *unused: socket.socket) -> Callable[[], None]:
        def run_alone() -> None:
            for listener in unused:
                listener.close()
            serve()

        return run_alone

    began = timezone.now()
    children = Children(
        service(host.run_cluster, web, commands, lines),
        service(lambda: serving.WebServer(web, commands).run(), lines),
        service(lambda: switchboard.run(lines), web, commands),
    )
    try:
        if _wait_until_ready(children, began):
            _announce(operator)
            db.connections.close_all()
            watch = stopped.Watch()
            while children.tend(stopped.LOOK_SECONDS):
                watch.look()
    finally:
        children.stop()
        home.SOCKET.unlink(missing_ok=True)
        home.LINES.unlink(missing_ok=True)


def _lock_home() -> None:
    lock = os.open(home.PRIVATE / "up.lock", os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.05)
    raise CommandError(f"Fairway is already running from {home.HOME}, at {home.address()}")


def _record_address(listener: socket.socket) -> None:
    name, port = listener.getsockname()[:2]
    if name in ("0.0.0.0", "::"):
        name = socket.gethostname()
    name = f"[{name}]" if ":" in name else name
    settings.ALLOWED_HOSTS.append(name)
    home.ADDRESS.write_text(f"http://{name}:{port}\n")


def _wait_until_ready(children: "Children", began: datetime) -> bool:
    """False if told to stop first."""
    while not Turn.objects.filter(listening_at__gt=began).exists():
        if not children.tend(0.05):
            return False
        if (timezone.now() - began).total_seconds() > READY_SECONDS:
            raise CommandError(f"the scheduling loop did not start; see {home.LOGS}")
    return True


def _announce(operator: User) -> None:
    lines = [f"The node {n} takes no jobs: {n.problem}" for n in Node.objects.all() if n.problem]
    lines += [
        f"Fairway is ready at {home.address()}/",
        f"Sign in as {operator.username}, once, with {admin.login_link(operator)}",
        f'For qsub, sbatch and the rest: export PATH={shlex.quote(str(home.COMMANDS))}:"$PATH"',
    ]
    print("\n".join(lines), flush=True)


class Children:
    """Forked services. One that ends is started again, and none outlives this process."""

    def __init__(self, *services: Callable[[], object]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        self._running = {self._start(service): service for service in services}

    def _start(self, service: Callable[[], object]) -> int:
        db.connections.close_all()
        parent = os.getpid()
        if pid := os.fork():
            return pid
        try:
            host.die_with_parent()
            os.register_at_fork(after_in_child=host.die_with_parent)
            os.setpgid(0, 0)  # Ctrl-C reaches only the parent, which stops each in good order.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            if os.getppid() == parent:
                service()
        except Exception:
            log.exception("a service failed")
        finally:
            os._exit(0)

    def tend(self, seconds: float) -> bool:
        """Wait that long at most. Returns False when told to stop."""
        # Python's sigtimedwait makes up a signal if this process is stopped past its timeout.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        if signal.sigwait(_SIGNALS) not in (signal.SIGCHLD, signal.SIGALRM):
            return False
        for pid in list(self._running):
            if os.waitpid(pid, os.WNOHANG)[0]:
                service = self._running.pop(pid)
                log.error("a service ended, and is started again")
                time.sleep(0.5)
                self._running[self._start(service)] = service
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
