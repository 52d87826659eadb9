"""The process that keeps an attempt's store, as the user, so that a hung mount stops only it.

It is told `!` when a checkpoint has been asked for, and at the end `k` to keep the last or `f` if
the task has finished. It answers in lines of JSON.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time

from ..launch import hooks
from ..protocol import LineReader, Message, encode
from ..util.accounts import Account
from .store import Store

POLL_SECONDS = 2.0  # A job may also save its state unasked.
CLOSE_POLL_SECONDS = 0.05


class CheckpointStoreWorker:
    def __init__(self, store: Store, account: Account) -> None:
        self._socket, theirs = socket.socketpair()
        self._reader = LineReader()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                hooks.fresh_signals()
                os.dup2(theirs.fileno(), 0)
                os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
                account.become()
                _serve(store)
            finally:
                os._exit(0)
        theirs.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def tell(self, word: bytes) -> None:
        with contextlib.suppress(OSError):  # `read` shows that it has gone.
            self._socket.send(word, socket.MSG_DONTWAIT)

    def read(self, seconds: float) -> list[Message] | None:
        """What it has said, or None if it has gone or stays silent for that long."""
        try:
            ready = select.select([self._socket], [], [], max(seconds, 0))[0]
            data = self._socket.recv(65536) if ready else b""
        except OSError:
            return None
        return self._reader.feed(data) if data else None


def _serve(store: Store) -> None:
    def say(**message: object) -> None:
        os.write(0, encode(message))

    try:
        store.open()
    except OSError as error:
        say(problem=f"cannot use {store.path}: {error.strerror}")
        return
    say(restart=store.restart)
    asked_at = -float("inf")
    while True:
        pause = CLOSE_POLL_SECONDS + (time.monotonic() - asked_at) / 10
        word = os.read(0, 1) if select.select([0], [], [], min(pause, POLL_SECONDS))[0] else None
        asked_at = time.monotonic() if word == b"!" else asked_at
        try:
            if store.commit():
                asked_at = -float("inf")
                say(saved=store.latest)
            if word in (b"k", b"f"):
                store.close(finished=word == b"f")
        except OSError as error:
            say(problem=f"cannot write to {store.path}: {error.strerror}")
        if word in (b"", b"k", b"f"):
            return
