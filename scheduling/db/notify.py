"""Waking the loop, and being its one leader: by PostgreSQL's means, or on SQLite by files.

The loop wakes the switchboard by the same kind of file.
"""

import os
import socket
from contextlib import AbstractContextManager, suppress

from django.conf import settings
from django.db import connection, transaction

from nodes.agent.state.spool import short_path
from scheduling.db import prepared_queries

CHANNEL = "fairway_loop"


def wake_scheduler() -> None:
    """The loop wakes when the current transaction commits."""
    if connection.vendor == "postgresql":
        prepared_queries.run(f"NOTIFY {CHANNEL}")
    else:
        transaction.on_commit(_send_datagram)


def _send_datagram(name: str = "wake", data: bytes = b"!") -> None:
    # With no loop listening there is nothing to do: the next one reads everything.
    with suppress(OSError), _address(name) as address, datagram_socket() as sender:
        sender.sendto(data, address)


def request_tunnel(node_id: int) -> None:
    """Have this host's switchboard open a trunk to a node. The node rings until one is open."""
    _send_datagram("ring", b"%d" % node_id)


def listen_for_tunnel_requests() -> socket.socket:
    bind(bell := datagram_socket(), "ring")
    return bell


def datagram_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _address(name: str) -> AbstractContextManager[str]:
    return short_path(str(settings.PRIVATE_DIR / name))


def bind(listener: socket.socket, name: str) -> None:
    with _address(name) as address:
        with suppress(FileNotFoundError):
            os.unlink(address)
        listener.bind(address)
