"""The process that maintains an attempt's checkpoint store.

It is a separate process so that it can run as the user, and so that a hung mount does not block the
shepherd. It receives one-byte commands, and answers in lines of JSON.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import socket
import time

from ..launch import hooks
from ..protocol import LineReader, Message, encode
from ..util import descriptors
from ..util.accounts import Account
from .store import Store

MAX_POLL_SECONDS = 2.0  # The worker always polls, since a job may save its state unrequested.
MIN_POLL_SECONDS = 0.05  # Just after a request.

# The commands.
CHECKPOINT_REQUESTED = b"!"
CLOSE_AND_KEEP = b"k"  # Keep the last checkpoint.
CLOSE_AND_DELETE = b"f"  # The task has finished.


class CheckpointStoreWorker:
    """The shepherd's handle on the worker. Creating it forks the worker."""

    def __init__(self, store: Store, account: Account) -> None:
        self._socket, theirs = socket.socketpair()
        self._reader = LineReader()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                hooks.reset_signals()
                os.dup2(theirs.fileno(), 0)
                descriptors.close_from(3)
                account.become()
                _serve(store)
            finally:
                os._exit(0)
        theirs.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, command: bytes) -> None:
        with contextlib.suppress(OSError):  # If the worker has gone, `read` will show that.
            self._socket.send(command, socket.MSG_DONTWAIT)

    def read(self) -> list[Message] | None:
        """Return the worker's messages, or None if it has gone or has sent nothing."""
        try:
            data = self._socket.recv(65536, socket.MSG_DONTWAIT)
        except OSError:
            return None
        return self._reader.feed(data) if data else None


def _serve(store: Store) -> None:
    def reply(**message: object) -> None:
        os.write(0, encode(message))  # Standard input is a socket to the shepherd.

    try:
        store.open()
    except OSError as error:
        reply(problem=f"cannot use {store.path}: {error.strerror}")
        return
    reply(restart=store.restart)
    requested_at = -math.inf
    while True:
        # Poll less often as the last request gets older.
        pause = min(MIN_POLL_SECONDS + (time.monotonic() - requested_at) / 10, MAX_POLL_SECONDS)
        command = os.read(0, 1) if select.select([0], [], [], pause)[0] else None
        if command == CHECKPOINT_REQUESTED:
            requested_at = time.monotonic()
        is_closing = command in (CLOSE_AND_KEEP, CLOSE_AND_DELETE)
        try:
            if store.commit():
                requested_at = -math.inf
                reply(saved=store.latest)
            if is_closing:
                store.close(finished=command == CLOSE_AND_DELETE)
        except OSError as error:
            reply(problem=f"cannot write to {store.path}: {error.strerror}")
        if is_closing or command == b"":  # An empty read means that the shepherd has gone.
            return
