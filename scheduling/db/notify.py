"""Wake-ups between a controller's processes.

Whoever changes jobs wakes the scheduler: with NOTIFY on PostgreSQL, and with a datagram on a Unix
socket on SQLite. The scheduler passes nodes' tunnel requests to the gateway on a second socket.
"""

import os
import socket
from contextlib import AbstractContextManager, suppress

from django.conf import settings
from django.db import connection, transaction

from nodes.agent.state.spool import short_path
from scheduling.db import prepared_queries

CHANNEL = "fairway_loop"
# The file names of the two sockets, in the site's private directory.
WAKEUP_SOCKET = "wake"
_TUNNEL_REQUEST_SOCKET = "ring"


def wake_scheduler() -> None:
    """Wake the scheduler when the current transaction commits."""
    if connection.vendor == "postgresql":
        prepared_queries.run(f"NOTIFY {CHANNEL}")
    else:
        transaction.on_commit(_send_datagram)


def _send_datagram(name: str = WAKEUP_SOCKET, data: bytes = b"!") -> None:
    # If no scheduler is listening, nothing is lost: the next one to start reads everything.
    with suppress(OSError), _address(name) as address, datagram_socket() as sender:
        sender.sendto(data, address)


def request_tunnel(node_id: int) -> None:
    """Ask this host's gateway to open a tunnel to a node, which repeats its request until then."""
    _send_datagram(_TUNNEL_REQUEST_SOCKET, b"%d" % node_id)


def listen_for_tunnel_requests() -> socket.socket:
    """Return the socket on which the gateway receives the ids of nodes that need a tunnel."""
    listener = datagram_socket()
    bind(listener, _TUNNEL_REQUEST_SOCKET)
    return listener


def datagram_socket() -> socket.socket:
    """Return a new, non-blocking Unix datagram socket."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _address(name: str) -> AbstractContextManager[str]:
    return short_path(str(settings.PRIVATE_DIR / name))


def bind(listener: socket.socket, name: str) -> None:
    """Bind a socket to a name in the private directory, replacing any file left there."""
    with _address(name) as address:
        with suppress(FileNotFoundError):
            os.unlink(address)
        listener.bind(address)
