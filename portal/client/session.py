"""A conversation between a client and a keeper, which outlives the connections that carry it.

Its way leads through the portal, and a restart of that must not end a month-long MPI job. So each
side counts the frames that it has received, and on a new connection is sent the rest again.

Bytes travel on numbered channels: 0, 1 and 2 are the standard streams, and the others are
connections to an X server. A channel sends no more than `WINDOW` beyond what the other side has
written out, so a reader that stalls holds up neither the other channels nor the notes.

A browser is a client too (static/fairway/session.js), and forgets its counts when it is reloaded.
So a keeper may welcome a stranger: it then takes a new name, and both sides count from nothing.
"""

from __future__ import annotations

import _socket
import contextlib
import json
import os
import select
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

HELLO, RECEIVED, NOTE, DATA, END, WRITTEN = range(6)  # The first two are not counted.
REPLACED = 6  # Nor is this: the last word on a connection whose place another has taken.
HEADER, COUNT = struct.Struct("!BII"), struct.Struct("!Q")
WINDOW = 1 << 20
Note = dict[str, Any]
Watch = tuple[int, int, Callable[[int], None]]  # A descriptor, events, and what to do on them.


def serve(watches: Iterable[Watch], seconds: float) -> None:
    """Wait that long at most, and do what can be done."""
    watches, masks = list(watches), dict[int, int]()
    for descriptor, events, _ in watches:
        masks[descriptor] = masks.get(descriptor, 0) | events
    poll = select.poll()
    for descriptor, events in masks.items():
        poll.register(descriptor, events)
    ready = dict(poll.poll(max(seconds, 0) * 1000))
    for descriptor, events, action in watches:
        if found := ready.get(descriptor, 0) & (events | ~(select.POLLIN | select.POLLOUT)):
            action(found)


class Channel:
    """What is read from `source` is sent, and what comes is written to `sink`."""

    def __init__(self, source: int | None = None, sink: int | None = None) -> None:
        self.source, self.sink = source, sink
        self.room, self.unwritten, self.has_ended = WINDOW, bytearray(), False

    def take(self, data: bytes) -> None:
        self.unwritten += data

    def sending(self, data: bytes) -> None:
        """Called with all that is read from the source."""

    def portion(self, most: int) -> int:
        """How much of what is unwritten to write next."""
        return min(len(self.unwritten), most)

    def close_sink(self) -> None:
        """Called once, when the other side has sent all, or the sink takes no more."""

    def close_source(self) -> None:
        """Called once, when it has no more to give."""


class Lines(Channel):
    """For a sink that others write to as well, so that no line is cut in two."""

    def portion(self, most: int) -> int:
        if whole := self.unwritten.rfind(b"\n", 0, most) + 1:
            return whole
        is_due = self.has_ended or len(self.unwritten) >= most
        return super().portion(most) * is_due


class Conversation:
    def __init__(self, hear: Callable[[Note], None]) -> None:
        self.channels: dict[int, Channel] = {}
        self.connection: _socket.socket | None = None
        self.is_greeted = False  # On this connection.
        self.has_hung_up = False  # The other side closed it, and meant to.
        self.is_with_stranger = False  # The other side is not the one that it was.
        self.welcome: Callable[[], None] | None = None  # Called for a stranger, who then stays.
        self._hear, self._own_name, self._their_name = hear, os.urandom(8), b""
        self._unconfirmed: deque[bytes] = deque()
        self._confirmed = self._received = 0
        self._incoming, self._outgoing = bytearray(), bytearray()

    @property
    def is_delivered(self) -> bool:
        return not self._unconfirmed

    def connect(self, connection: _socket.socket, preface: bytes = b"") -> None:
        if self.connection and self.welcome:
            with contextlib.suppress(OSError):
                self.connection.send(self._outgoing + _frame(REPLACED, 0, b""))
        self.disconnect()
        connection.setblocking(False)
        self.connection = connection
        if not (self.welcome and self._their_name):  # Otherwise it must first hear who has come.
            self._outgoing += preface + self._hello()

    def _hello(self) -> bytes:
        return _frame(HELLO, 0, COUNT.pack(self._received) + self._own_name)

    def disconnect(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection, self.is_greeted = None, False
        self._incoming, self._outgoing = bytearray(), bytearray()

    def tell(self, **note: object) -> None:
        self._send(NOTE, 0, json.dumps(note).encode())

    def send(self, number: int, data: bytes) -> None:
        self.channels[number].room -= len(data)
        self._send(DATA, number, data)

    def _send(self, kind: int, number: int, data: bytes = b"") -> None:
        self._unconfirmed.append(frame := _frame(kind, number, data))
        if self.is_greeted:
            self._outgoing += frame

    def watches(self) -> Iterator[Watch]:
        for number, channel in list(self.channels.items()):
            if channel.has_ended and not channel.unwritten and channel.sink is not None:
                self._close_sink(channel)
            if channel.source is not None and channel.room > 0:
                yield channel.source, select.POLLIN, lambda _, n=number: self.read(n)  # type: ignore[misc]
            if channel.sink is not None and channel.portion(select.PIPE_BUF):
                yield channel.sink, select.POLLOUT, lambda _, n=number: self._write(n)  # type: ignore[misc]
            elif number > 2 and channel.sink is None and channel.source is None:
                del self.channels[number]
        if self.connection:
            events = select.POLLIN | (select.POLLOUT if self._outgoing else 0)
            yield self.connection.fileno(), events, self._exchange

    # Channels

    def read(self, number: int, *, last: bool = False) -> None:
        """With `last`, take what a source that does not block has now, and end it."""
        channel = self.channels[number]
        while channel.source is not None:
            try:
                data = os.read(channel.source, 1 << 16)
            except BlockingIOError:
                if not last:
                    return
                data = b""
            except OSError:  # A terminal says so when its last user has gone.
                data = b""
            if data:
                channel.sending(data)
                self.send(number, data)
            if not data or channel.room < -WINDOW:
                self._send(END, number)
                channel.close_source()
                channel.source = None
            if not last:
                return

    def _write(self, number: int) -> None:
        channel = self.channels[number]
        if channel.sink is None:
            return
        try:
            # A standard stream is shared with other programs, so it cannot be made not to block.
            most = select.PIPE_BUF if os.get_blocking(channel.sink) else 1 << 16
            count = os.write(channel.sink, channel.unwritten[: channel.portion(most)])
        except BlockingIOError:
            return
        except OSError:
            self._close_sink(channel)
            self.tell(unwanted=number)
            return
        del channel.unwritten[:count]
        self._send(WRITTEN, number, COUNT.pack(count))

    def _close_sink(self, channel: Channel) -> None:
        channel.close_sink()
        channel.sink, channel.unwritten = None, bytearray()

    # The connection

    def _exchange(self, events: int) -> None:
        if not self.connection:
            return
        with contextlib.suppress(OSError):
            if events & select.POLLOUT:
                del self._outgoing[: self.connection.send(self._outgoing)]
        try:
            data = self.connection.recv(1 << 20)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._incoming += data
            self._take_frames()
        else:  # A gate passes a hang-up on by closing one direction, and a break by closing both.
            poll = select.poll()
            poll.register(self.connection.fileno(), 0)
            self.has_hung_up = not poll.poll(0)
            self.disconnect()

    def _take_frames(self) -> None:
        has_news = False
        while len(self._incoming) >= HEADER.size:
            kind, number, length = HEADER.unpack_from(self._incoming)
            if len(self._incoming) < (end := HEADER.size + length):
                break
            data = bytes(self._incoming[HEADER.size : end])
            del self._incoming[:end]
            if kind == HELLO and self.welcome and self._their_name:
                if self._their_name != data[COUNT.size :]:
                    self._unconfirmed.clear()
                    self._confirmed = self._received = 0
                    self._own_name, self._their_name = os.urandom(8), data[COUNT.size :]
                    data = COUNT.pack(0) + self._their_name
                    self.welcome()
                self._outgoing += self._hello()
            if kind == HELLO and self._their_name not in (b"", data[COUNT.size :]):
                self.is_with_stranger = True
                self.disconnect()
            elif kind in (HELLO, RECEIVED):
                while self._confirmed < COUNT.unpack_from(data)[0] and self._unconfirmed:
                    self._unconfirmed.popleft()
                    self._confirmed += 1
                if kind == HELLO:
                    self._their_name, self.is_greeted = data[COUNT.size :], True
                    self._outgoing += b"".join(self._unconfirmed)
            elif kind != REPLACED:
                self._received, has_news = self._received + 1, True
                self._take(kind, number, data)
        if has_news and self.connection:
            self._outgoing += _frame(RECEIVED, 0, COUNT.pack(self._received))

    def _take(self, kind: int, number: int, data: bytes) -> None:
        if kind == NOTE and "unwanted" in (note := json.loads(data)):
            if (channel := self.channels.get(note["unwanted"])) and channel.source is not None:
                channel.close_source()  # So that whoever writes to it learns, as from a pipe.
                channel.source = None
        elif kind == NOTE:
            self._hear(note)
        elif channel := self.channels.get(number):
            if kind == WRITTEN:
                channel.room += COUNT.unpack(data)[0]
            elif kind == END:
                channel.has_ended = True
            elif channel.sink is not None:
                channel.take(data)


def _frame(kind: int, number: int, data: bytes) -> bytes:
    return HEADER.pack(kind, number, len(data)) + data
