"""A web worker's idle database connections, which any of its threads may borrow.

Django gives each thread a connection of its own. Here a request has one only while it runs, so that
hundreds can wait for their turn without using up the database's connections or opening new ones.
"""

import threading
import time

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper

IDLE_SECONDS = 10  # A connection is then closed, since a pooler may need it.

_lock = threading.Lock()
_spares: list[tuple[float, BaseDatabaseWrapper]] = []  # With the time at which each was put back.


def borrow() -> None:
    """Give this thread the most recently used connection, which has its statements prepared."""
    if not connections.all(initialized_only=True):
        with _lock:
            if _spares:
                connections[DEFAULT_DB_ALIAS] = _spares.pop()[1]


def put_back() -> None:
    """Make this thread's connection a spare, unless it is in a transaction.

    The thread must not be reading from one of its cursors.
    """
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            del connections[connection.alias]
            if connection.connection is not None:
                if not connection.allow_thread_sharing:
                    connection.inc_thread_sharing()
                with _lock:
                    _spares.append((time.monotonic(), connection))


def close_idle() -> None:
    """Close the connections that have long been idle, apart from the next to be used."""
    with _lock:
        while len(_spares) > 1 and _spares[0][0] < time.monotonic() - IDLE_SECONDS:
            _spares.pop(0)[1].close()
