"""Waking the loop, and being its one leader: by PostgreSQL's means, or on SQLite by files.

The loop wakes the switchboard by the same kind of file.
"""

import fcntl
import logging
import os
import socket
import time
from contextlib import AbstractContextManager, suppress
from typing import Protocol

from django.conf import settings
from django.db import connection, transaction

from nodes.agent.state.spool import short_path
from scheduling.db import prepared_queries
from scheduling.db.connections import POSTGRESQL_SESSION

log = logging.getLogger(__name__)
CHANNEL = "fairway_loop"
LEADER_LOCK = 0x46414952
HUNG_SECONDS = 20  # Without a heartbeat, after which a standby deposes the leader.
FIRST_BEAT_SECONDS = 120  # A new leader has every unfinished job to read first.
KEEP_ALIVE_SECONDS = 4  # Poolers and firewalls drop a connection that only listens.
_LEADERS_LOCK = (
    f"locktype = 'advisory' AND granted AND objid = {LEADER_LOCK}"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)


def wake_scheduler() -> None:
    """The loop wakes when the current transaction commits."""
    if connection.vendor == "postgresql":
        prepared_queries.run(f"NOTIFY {CHANNEL}")
    else:
        transaction.on_commit(_send_datagram)


def _send_datagram(name: str = "wake", data: bytes = b"!") -> None:
    # With no loop listening there is nothing to do: the next one reads everything.
    with suppress(OSError), _address(name) as address, _datagram_socket() as sender:
        sender.sendto(data, address)


def request_tunnel(node_id: int) -> None:
    """Have this host's switchboard open a trunk to a node. The node rings until one is open."""
    _send_datagram("ring", b"%d" % node_id)


def listen_for_tunnel_requests() -> socket.socket:
    _bind(bell := _datagram_socket(), "ring")
    return bell


def _datagram_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _address(name: str) -> AbstractContextManager[str]:
    return short_path(str(settings.PRIVATE_DIR / name))


def _bind(listener: socket.socket, name: str) -> None:
    with _address(name) as address:
        with suppress(FileNotFoundError):
            os.unlink(address)
        listener.bind(address)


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
        self._socket = _datagram_socket()
        self.fileno = self._socket.fileno

    def try_to_lead(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        _bind(self._socket, "wake")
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
