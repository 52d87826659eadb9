"""Watches a process's use of the scheduler lock, and publishes it for metrics.py.

Each process counts its own holds in memory (scheduling/db/lock_holds.py), and a thread adds those
counts to two small tables now and then. So a hold costs no write, and any web server can report
on every process of every controller.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from django import db
from django.db import transaction
from django.db.models import F
from django.utils import timezone
from django.utils.deprecation import MiddlewareMixin

from portal.models import LockBucket, LongHold
from scheduling.config import audit
from scheduling.db import lock_holds, lock_watcher, locking

PUBLISH_SECONDS = 15
RECENT = timedelta(minutes=15)  # A long hold is listed for this long.


def start(*_: object, **__: object) -> threading.Event:
    """Start this process's two threads. Call it after the last fork, which they would not survive.

    Publishing has a thread of its own because, on SQLite, it waits for the hold that is watched.
    It stops when the returned event is set.
    """
    lock_holds.take_totals()  # They were inherited, and each child would publish them again.
    # The threads inherit this mask, which leaves every signal to the process's other threads.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=lock_watcher.watch, daemon=True).start()
    stop = threading.Event()
    threading.Thread(target=_keep_publishing, args=[stop], name="publisher", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return stop


@contextmanager
def watching_subcommand(name: str) -> Iterator[None]:
    """Watch the holds of a `fairway` subcommand, and publish them when it ends."""
    stop = start()
    locking.defer_ctrl_z()
    try:
        with lock_holds.operation(f"fairway {name}", audit.unix_account):
            yield
    finally:
        stop.set()
        publish()


class RouteMiddleware(MiddlewareMixin):
    """Attributes a request's holds to its route, such as `/jobs/<int:pk>/`, and to its user.

    The audit log's middleware, which is around this one, ends the attribution.
    """

    def process_view(self, request: Any, *_: object) -> None:
        route = f"/{request.resolver_match.route}"
        lock_holds.set_operation(route, lambda: request.user)  # The API authenticates only later.


def _keep_publishing(stop: threading.Event) -> None:
    while not stop.wait(PUBLISH_SECONDS):
        publish()
        db.connections.close_all()


def publish() -> None:
    """Add this process's new counts to the tables. If the database fails, they are dropped."""
    totals = lock_holds.take_totals()
    if not totals.counts:
        return
    with suppress(db.Error, OSError), transaction.atomic():
        buckets = sorted(totals.counts)  # In one order, so that two processes cannot deadlock.
        new_rows = [LockBucket(**bucket._asdict()) for bucket in buckets]
        LockBucket.objects.bulk_create(new_rows, ignore_conflicts=True)
        for bucket in buckets:
            LockBucket.objects.filter(**bucket._asdict()).update(
                count=F("count") + totals.counts[bucket],
                seconds=F("seconds") + totals.seconds[bucket],
            )
        if totals.long_holds:
            LongHold.objects.filter(published_at__lt=timezone.now() - RECENT).delete()
            LongHold.objects.bulk_create(LongHold(**hold._asdict()) for hold in totals.long_holds)
