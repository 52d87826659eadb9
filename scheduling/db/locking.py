"""The scheduler lock: one row that every writer of job state locks first.

Whoever holds it sees all that was committed before, and nothing changes meanwhile. So the loop can
trust its memory once it has emptied the inbox, and no two writers can deadlock.

Waiters are served in the order of their arrival, so work that takes the lock again and again lets
everyone else in between. On SQLite, db/sqlite/writer_queue.py sees to that.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction
from django.db.models import BooleanField, QuerySet
from django.db.models.expressions import RawSQL

from scheduling.db.prepared_queries import on_postgresql, prepared
from scheduling.models import SchedulerState

QUEUE_LOCK = 0x5455524E  # The key of the advisory lock: "TURN" in ASCII.
# PostgreSQL gives a free row to whoever asks first, which may be the one that has just released it.
# It hands an advisory lock to the longest waiter, so writers take that on their way to the row.
_AFTER_QUEUEING = RawSQL(f"pg_advisory_xact_lock({QUEUE_LOCK}) IS NOT NULL", [], BooleanField())


def state_row() -> QuerySet[SchedulerState]:
    """Return the lock's row, as a queryset that waits its turn.

    Use it to update the row where the lock may not be held. A plain update would take the row ahead
    of the queue, and could then deadlock with the first waiter.
    """
    rows = SchedulerState.objects.all()
    return rows.filter(_AFTER_QUEUEING) if on_postgresql() else rows


@prepared
def _select_state_for_update() -> QuerySet[SchedulerState]:
    return state_row().select_for_update()


@contextmanager
def scheduler_lock() -> Iterator[SchedulerState]:
    """Open a transaction, wait for the scheduler lock, and yield the locked row."""
    # SQLite has no row locks; there the transaction begins by taking the database's write lock.
    with transaction.atomic():
        yield _select_state_for_update()[0]
