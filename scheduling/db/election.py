"""Leader election: which of a site's scheduler processes runs the loop.

The leader holds an advisory lock on PostgreSQL, or a file lock on SQLite. The same object receives
the wake-ups that db/notify.py sends.
"""

import fcntl
import logging
import os
import time
from contextlib import suppress
from typing import Protocol

from django.conf import settings
from django.db import connection

from scheduling.db import prepared_queries
from scheduling.db.connections import POSTGRESQL_SESSION
from scheduling.db.notify import CHANNEL, WAKEUP_SOCKET, bind, datagram_socket
from scheduling.models import SchedulerState

log = logging.getLogger(__name__)
LEADER_LOCK = 0x46414952  # The key of the advisory lock: "FAIR" in ASCII.
HUNG_SECONDS = 20  # A standby deposes a leader that has had no heartbeat for this long.
FIRST_BEAT_SECONDS = 120  # A new leader has every unfinished job to read first.
KEEP_ALIVE_SECONDS = 4  # Poolers and firewalls drop a connection that only listens.
_IS_LEADER_LOCK = (
    f"locktype = 'advisory' AND granted AND objid = {LEADER_LOCK}"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)


class LeaderLock(Protocol):
    """The lock that makes a scheduler the leader. It is released when the process ends."""

    def try_to_lead(self) -> bool:
        """Take the lock if it is free, and return whether this process now holds it."""

    def fileno(self) -> int:
        """Return a descriptor that becomes readable when a wake-up arrives."""

    def drain(self) -> None:
        """Discard the wake-ups received so far. Raise an error if the lock has been lost."""


class _PostgresLeaderLock:
    """An advisory lock on a connection of its own, which also listens for NOTIFY."""

    def __init__(self) -> None:
        self._connection = connection.get_new_connection(connection.get_connection_params())
        self._connection.autocommit = True
        self._connection.execute(POSTGRESQL_SESSION)
        self.fileno = self._connection.fileno
        self._last_heartbeat: tuple[object, ...] = ()
        self._leader_pid: int | None = None
        self._deadline = 0.0
        self._used_at = 0.0

    def try_to_lead(self) -> bool:
        # The server is asked for its process id, since a pooler makes up the one that libpq has.
        query = "SELECT pg_try_advisory_lock(%s), pg_backend_pid()"
        has_won, pid = self._connection.execute(query, [LEADER_LOCK]).fetchone()
        if has_won:
            self._connection.execute(f"LISTEN {CHANNEL}")
            name = f"fairway leader {pid}"
            with connection.cursor() as cursor:  # So that a standby can end this connection too.
                cursor.execute("SELECT set_config('application_name', %s, false)", [name])
        else:
            self._depose_leader_if_hung()
        return bool(has_won)

    def _depose_leader_if_hung(self) -> None:
        """End the leader's connections if its heartbeat has stopped.

        A leader that hangs, or is cut off from the database, would otherwise keep the lock.
        """
        table = SchedulerState._meta.db_table
        heartbeat = self._connection.execute(
            f"SELECT pid, listening_at FROM pg_locks, {table} WHERE {_IS_LEADER_LOCK}"
        ).fetchone()
        if not heartbeat:
            return
        pid, _ = heartbeat
        if heartbeat != self._last_heartbeat:
            is_new_leader = self._leader_pid not in (None, pid)
            timeout = FIRST_BEAT_SECONDS if is_new_leader else HUNG_SECONDS
            self._leader_pid = pid
            self._last_heartbeat = heartbeat
            self._deadline = time.monotonic() + timeout
        elif time.monotonic() > self._deadline:
            log.warning("the leader's heartbeat has stopped, so it is deposed")
            self._connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                " WHERE pid = %s OR application_name = %s",
                [pid, f"fairway leader {pid}"],
            )

    def drain(self) -> None:
        if time.monotonic() - self._used_at > KEEP_ALIVE_SECONDS:
            self._used_at = time.monotonic()
            self._connection.execute("SELECT 1")
        list(self._connection.notifies(timeout=0))


class _FileLeaderLock:
    """A file lock for SQLite, with a datagram socket for wake-ups."""

    def __init__(self) -> None:
        self._lock = os.open(settings.PRIVATE_DIR / "leader.lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._socket = datagram_socket()
        self.fileno = self._socket.fileno

    def try_to_lead(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        bind(self._socket, WAKEUP_SOCKET)
        return True

    def drain(self) -> None:
        with suppress(BlockingIOError):
            while True:
                self._socket.recv(1)


def has_leader() -> bool:
    """Return whether any controller of a PostgreSQL site leads. On SQLite this is always false."""
    if connection.vendor != "postgresql":
        return False
    return bool(prepared_queries.run(f"SELECT 1 FROM pg_locks WHERE {_IS_LEADER_LOCK}"))


def open_leader_lock() -> LeaderLock:
    """Return the leader lock that suits the site's database. The lock is not yet taken."""
    return _PostgresLeaderLock() if connection.vendor == "postgresql" else _FileLeaderLock()
