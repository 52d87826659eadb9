"""The pool of idle shepherds, which have finished an attempt and wait for another.

For a short job, most of the cost of a new shepherd is copying the daemon's pages after the fork. An
idle shepherd has already paid that. It offers itself by sending the daemon one end of a socket
pair, and exits when that end is closed, so no idle shepherd outlives the daemon.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import socket
import time
from typing import NamedTuple

from ..protocol import LaunchRequest, Message

MAX_IDLE_SHEPHERDS = 64
WAIT_SECONDS = 2
MAX_BYTES = 100_000  # A larger launch request goes to a new shepherd, which inherits it by fork.


class Assignment(NamedTuple):
    """An attempt, as the daemon gives it to a shepherd."""

    request: LaunchRequest
    claim: Message
    control_fifo: int  # The descriptor from which the shepherd reads messages.


class _IdleShepherd(NamedTuple):
    """A shepherd that has offered itself, and the daemon's end of its socket pair."""

    since: float
    connection: socket.socket


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class ShepherdPool:
    """The daemon's side of the pool. Shepherds inherit `offer_sender`."""

    def __init__(self) -> None:
        self.offer_receiver, self.offer_sender = _socket_pair()
        self._idle: list[_IdleShepherd] = []  # The longest idle comes first.

    def accept_offer(self) -> None:
        """Add a shepherd to the pool. Call this when `offer_receiver` is readable."""
        _, descriptors, _, _ = socket.recv_fds(self.offer_receiver, 1, 1)
        for descriptor in descriptors:
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, descriptor)
            connection.setblocking(False)
            self._idle.append(_IdleShepherd(time.monotonic(), connection))

    def assign(self, request: LaunchRequest, claim: Message, control_fifo: int) -> bool:
        """Give an attempt to an idle shepherd. Returns False if no shepherd has received it."""
        data = marshal.dumps((dict(request), claim))
        while self._idle and len(data) <= MAX_BYTES:
            # Sending fails if that shepherd has been killed, and then the next one is tried.
            with self._idle.pop().connection as connection, contextlib.suppress(OSError):
                socket.send_fds(connection, [data], [control_fifo])
                return True
        return False

    def trim(self, keep: int) -> None:
        """Dismiss shepherds that have been idle too long or are too many, but leave `keep`."""
        cutoff = time.monotonic() - WAIT_SECONDS
        while len(self._idle) > keep:
            if self._idle[0].since >= cutoff and len(self._idle) <= MAX_IDLE_SHEPHERDS:
                break
            self._idle.pop(0).connection.close()


def wait_for_assignment(offer_sender: socket.socket) -> Assignment | None:
    """Offer this shepherd to the daemon, and wait. Returns None if the shepherd is dismissed."""
    daemon_end, shepherd_end = _socket_pair()
    with shepherd_end, contextlib.suppress(OSError):
        with daemon_end:
            socket.send_fds(offer_sender, [b"."], [daemon_end.fileno()])
        data, descriptors, _, _ = socket.recv_fds(shepherd_end, MAX_BYTES, 1)
        if descriptors:
            os.set_inheritable(descriptors[0], False)
            request, claim = marshal.loads(data)
            return Assignment(request, claim, descriptors[0])
    return None
