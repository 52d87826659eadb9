"""The scheduler lock: one row that every writer of job state locks first.

Whoever holds it sees all that was committed before, and nothing changes meanwhile. So the loop can
trust its memory once it has emptied the inbox, and no two writers can deadlock.

Waiters are served in the order of their arrival, so work that takes the lock again and again lets
everyone else in between. On SQLite, db/sqlite/writer_queue.py sees to that.
"""

import inspect
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from django.db import transaction
from django.db.models import BooleanField, QuerySet
from django.db.models.expressions import RawSQL

from scheduling.db import lock_holds
from scheduling.db.prepared_queries import on_postgresql, prepared
from scheduling.models import SchedulerState

QUEUE_LOCK = 0x5455524E  # The key of the advisory lock: "TURN" in ASCII.
# PostgreSQL gives a free row to whoever asks first, which may be the one that has just released it.
# It hands an advisory lock to the longest waiter, so writers take that on their way to the row.
# Update the row only under the scheduler lock: going round the queue could deadlock with it.
_AFTER_QUEUEING = RawSQL(f"pg_advisory_xact_lock({QUEUE_LOCK}) IS NOT NULL", [], BooleanField())
_deferred_signals: set[signal.Signals] = set()


@prepared
def _select_state_for_update() -> QuerySet[SchedulerState]:
    rows = SchedulerState.objects.select_for_update()
    return rows.filter(_AFTER_QUEUEING) if on_postgresql() else rows


def defer_ctrl_z() -> None:
    """Have Ctrl-Z stop this command only between its holds, or it would stop the whole site."""
    _deferred_signals.add(signal.SIGTSTP)


def _calling_function() -> FrameType:
    """Return the frame that takes the lock, passing over any context managers in between."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name == "__enter__"
    ):
        frame = frame.f_back
    return frame


@contextmanager
def scheduler_lock() -> Iterator[SchedulerState]:
    """Open a transaction, wait for the scheduler lock, and yield the locked row.

    The outermost use in a thread is timed, and is attributed as db/lock_holds.py describes.
    """
    thread_id = threading.get_ident()
    if thread_id in lock_holds.holds_by_thread:
        with transaction.atomic():
            yield _select_state_for_update()[0]
        return
    hold = lock_holds.holds_by_thread[thread_id] = lock_holds.Hold(_calling_function())
    failure = None
    try:
        if _deferred_signals:
            signal.pthread_sigmask(signal.SIG_BLOCK, _deferred_signals)
        # SQLite has no row locks; there the transaction begins by taking the database's write lock.
        with transaction.atomic():
            scheduler_state = _select_state_for_update()[0]
            hold.mark_taken()
            yield scheduler_state
    except BaseException as error:
        failure = type(error)
        raise
    finally:
        del lock_holds.holds_by_thread[thread_id]
        lock_holds.record_end(hold, failure)
        if _deferred_signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _deferred_signals)
