"""A controller's two services, the web server and the scheduler, as children of this process."""

import fcntl
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from django import db
from django.urls import get_resolver
from django.utils import timezone

from portal import home, switchboard
from portal.cli import CommandError, launchers, loading, serving, stopped
from portal.cli.children import Children
from scheduling.loop import host
from scheduling.models import Turn
from scheduling.models.jobs import spec_adapter

LOCK_SECONDS = 3  # The processes of a site that was killed a moment ago may still be leaving.
READY_SECONDS = 120


def claim(service: str) -> None:
    """A home has one of each service."""
    lock = os.open(home.LOCKS[service], os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.05)
    raise CommandError(f"Fairway is already running from {home.HOME}, at {home.address()}")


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
        began = timezone.now()
        services, listeners, awaited = [], list(web), dict[str, Callable[[], bool]]()
        if web:
            launchers.install()
            commands, lines = map(serving.listen_for_commands, (home.SOCKET, home.LINES))
            for path in (home.SOCKET, home.LINES):
                stack.callback(path.unlink, missing_ok=True)
            listeners += [commands, lines]
            services.append(_alone(lambda: serving.WebServer(*web, commands).run(), lines))
            services.append(_alone(lambda: switchboard.run(lines), *web, commands))
            awaited["web server"] = lambda: serving.answers(home.SOCKET)
        if scheduler:
            services.insert(0, _alone(host.run_cluster, *listeners))
            awaited["scheduling loop"] = Turn.objects.filter(listening_at__gt=began).exists
        with loading():  # Once, for every process that is forked below.
            _ = get_resolver().url_patterns
            spec_adapter()
        stack.callback((children := Children(*services)).stop)
        for name, is_ready in awaited.items():
            while not is_ready():
                if not children.tend(0.05):
                    return
                if (timezone.now() - began).total_seconds() > READY_SECONDS:
                    raise CommandError(f"the {name} did not start; see {home.LOGS}")
        announce()
        db.connections.close_all()
        watch = stopped.Watch()
        while children.tend(stopped.LOOK_SECONDS):
            watch.look()
