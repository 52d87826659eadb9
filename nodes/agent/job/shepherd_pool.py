"""Shepherds that have finished an attempt, and wait for another.

Most of what a short job costs a new shepherd is the copying of the daemon's pages, which a spare
has behind it. A spare offers itself by sending the daemon one end of a socket. It leaves when that
end is closed, so none outlives the daemon.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import socket
import time

from ..protocol import LaunchRequest, Message

MAX_SPARES = 64
WAIT_SECONDS = 2
MAX_BYTES = 100_000  # A larger order goes to a new shepherd, which is born knowing it.

Work = tuple[
    LaunchRequest, Message, int
]  # With the claim, and the reading end of the control FIFO.


def _pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class ShepherdPool:
    """The daemon's side. Shepherds inherit `desk`, and their offers come out of `offers`."""

    def __init__(self) -> None:
        self.offers, self.desk = _pair()
        self._waiting: list[tuple[float, socket.socket]] = []  # Since when; the longest first.

    def hear_offer(self) -> None:
        for descriptor in socket.recv_fds(self.offers, 1, 1)[1]:
            line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, descriptor)
            line.setblocking(False)
            self._waiting.append((time.monotonic(), line))

    def give(self, order: LaunchRequest, claim: Message, control: int) -> bool:
        """Whether a spare has been given the attempt. If not, none has heard of it."""
        data = marshal.dumps((dict(order), claim))
        while self._waiting and len(data) <= MAX_BYTES:
            with self._waiting.pop()[1] as line, contextlib.suppress(OSError):  # It was killed.
                socket.send_fds(line, [data], [control])
                return True
        return False

    def dismiss(self, but: int) -> None:
        """Those that have waited in vain, or are too many."""
        waiting, long_ago = self._waiting, time.monotonic() - WAIT_SECONDS
        while len(waiting) > but and (waiting[0][0] < long_ago or len(waiting) > MAX_SPARES):
            waiting.pop(0)[1].close()


def offer(desk: socket.socket) -> Work | None:
    """The shepherd's side: wait for an attempt, or to be dismissed."""
    theirs, ours = _pair()
    with ours, contextlib.suppress(OSError):
        with theirs:
            socket.send_fds(desk, [b"."], [theirs.fileno()])
        data, descriptors, _, _ = socket.recv_fds(ours, MAX_BYTES, 1)
        if descriptors:
            os.set_inheritable(descriptors[0], False)
            order, claim = marshal.loads(data)
            return order, claim, descriptors[0]
    return None
