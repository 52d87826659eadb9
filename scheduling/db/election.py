"""Electing the one scheduler that leads: by an advisory lock on PostgreSQL, or a file on SQLite."""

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
from scheduling.db.notify import CHANNEL, bind, datagram_socket

log = logging.getLogger(__name__)
LEADER_LOCK = 0x46414952
HUNG_SECONDS = 20  # Without a heartbeat, after which a standby deposes the leader.
FIRST_BEAT_SECONDS = 120  # A new leader has every unfinished job to read first.
KEEP_ALIVE_SECONDS = 4  # Poolers and firewalls drop a connection that only listens.
_LEADERS_LOCK = (
    f"locktype = 'advisory' AND granted AND objid = {LEADER_LOCK}"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)


class LeaderLock(Protocol):
    """The leader's seat. It is given up when the process ends."""

    def try_to_lead(self) -> bool: ...
    def fileno(self) -> int: ...
    def drain(self) -> None:
        """Forget the wake-ups so far. Raises if the seat has been lost."""


class _PostgresLeaderLock:
    def __init__(self) -> None:
        self._connection = connection.get_new_connection(connection.get_connection_params())
        self._connection.autocommit = True
        self._connection.execute(POSTGRESQL_SESSION)
        self.fileno = self._connection.fileno
        self._seen: tuple[object, ...] = ()
        self._deadline = self._used_at = 0.0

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
            self._watch_leader()
        return bool(has_won)

    def _watch_leader(self) -> None:
        """One that hangs, or is cut off from the database, keeps its lock until it is ended."""
        seen = self._connection.execute(
            f"SELECT pid, listening_at FROM pg_locks, scheduling_turn WHERE {_LEADERS_LOCK}"
        ).fetchone()
        if seen and seen != self._seen:
            is_new = bool(self._seen) and seen[0] != self._seen[0]
            self._seen = seen
            self._deadline = time.monotonic() + (FIRST_BEAT_SECONDS if is_new else HUNG_SECONDS)
        elif seen and time.monotonic() > self._deadline:
            log.warning("the leader's heartbeat has stopped, so it is deposed")
            self._connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                " WHERE pid = %s OR application_name = %s",
                [seen[0], f"fairway leader {seen[0]}"],
            )

    def drain(self) -> None:
        if time.monotonic() - self._used_at > KEEP_ALIVE_SECONDS:
            self._used_at = time.monotonic()
            self._connection.execute("SELECT 1")
        list(self._connection.notifies(timeout=0))


class _FileLeaderLock:
    def __init__(self) -> None:
        self._lock = os.open(settings.PRIVATE_DIR / "leader.lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._socket = datagram_socket()
        self.fileno = self._socket.fileno

    def try_to_lead(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        bind(self._socket, "wake")
        return True

    def drain(self) -> None:
        with suppress(BlockingIOError):
            while True:
                self._socket.recv(1)


def has_leader() -> bool:
    """On any controller of a site that has PostgreSQL."""
    if connection.vendor != "postgresql":
        return False
    return bool(prepared_queries.run(f"SELECT 1 FROM pg_locks WHERE {_LEADERS_LOCK}"))


def open_leader_lock() -> LeaderLock:
    return _PostgresLeaderLock() if connection.vendor == "postgresql" else _FileLeaderLock()
