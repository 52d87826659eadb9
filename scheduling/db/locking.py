"""The scheduler lock: one row that every writer of job state locks first.

Whoever holds it sees all that was committed before, and nothing changes meanwhile. So the loop can
trust its memory once it has emptied the inbox, and no two writers can deadlock.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction
from django.db.models import QuerySet

from scheduling.db.prepared_queries import prepared
from scheduling.models import SchedulerState


@prepared
def _select_state_for_update() -> QuerySet[SchedulerState]:
    return SchedulerState.objects.select_for_update()


@contextmanager
def scheduler_lock() -> Iterator[SchedulerState]:
    """Open a transaction, wait for the scheduler lock, and yield the locked row."""
    # SQLite has no row locks; there the transaction begins by taking the database's write lock.
    with transaction.atomic():
        yield _select_state_for_update()[0]
