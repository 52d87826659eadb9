"""The session protocol, between a client and the session host that runs a command inside a job.

A session outlives the connections that carry it. They pass through the gateway, and a restart of
that must not end a month-long MPI job. So each side counts the frames that it has received, and on
a new connection the other side sends the rest again.

Bytes travel on numbered channels: 0, 1 and 2 are the standard streams, and the others are
connections to an X server. Control messages travel as JSON objects, called notes. A channel sends
at most `WINDOW` bytes beyond what the other side has written out, so a stalled reader holds up
neither the other channels nor the notes.

A browser is a client too (static/fairway/session.js), and loses its counts when it is reloaded. The
session host then accepts it as a new client and picks a new id, and both sides restart at 0.
"""

from __future__ import annotations

import _socket
import contextlib
import json
import os
import select
import stat
import struct
from collections import deque

TYPE_CHECKING = False  # Importing `typing` would slow every step.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    Note = dict[str, Any]
    Watch = tuple[int, int, Callable[[int], None]]  # A descriptor, poll events, and their handler.

# The kinds of frame. Only NOTE, DATA, END and WRITTEN are counted and sent again.
HELLO = 0  # Opens a connection, with the sender's count of received frames and its id.
RECEIVED = 1  # Acknowledges frames, with that count.
NOTE = 2
DATA = 3
END = 4  # A channel's source has ended.
WRITTEN = 5  # This many bytes of a channel have been written out, so as many more may be sent.
REPLACED = 6  # The last frame on a connection that a newer one has replaced.
HEADER = struct.Struct("!BII")  # The kind, the channel's number, and the length of the data.
COUNT = struct.Struct("!Q")
WINDOW = 1 << 20
# The first byte of a connection says what it is for: see keeper.py. A command's has only its HELLO.
FOR_MANAGER = b"M"
FOR_STEP = b"S"
FOR_SATTACH = b"A"


def poll_once(watches: Iterable[Watch], seconds: float) -> None:
    """Wait for events, for that long at most, and call the handlers of those that occurred."""
    watches = list(watches)
    masks: dict[int, int] = {}
    for descriptor, events, _ in watches:
        masks[descriptor] = masks.get(descriptor, 0) | events
    poll = select.poll()
    for descriptor, events in masks.items():
        poll.register(descriptor, events)
    ready = dict(poll.poll(max(seconds, 0) * 1000))
    errors_and_hang_ups = ~(select.POLLIN | select.POLLOUT)  # Every handler gets these.
    for descriptor, events, handler in watches:
        if occurred := ready.get(descriptor, 0) & (events | errors_and_hang_ups):
            handler(occurred)


class Channel:
    """One byte stream of a session.

    What is read from the descriptor `source` is sent, and what arrives is written to `sink`.
    """

    def __init__(self, source: int | None = None, sink: int | None = None) -> None:
        self.source, self.sink = source, sink
        self.credit = WINDOW  # How many more bytes may be sent.
        self.unwritten = bytearray()  # Received, and waiting for the sink.
        self.has_ended = False  # The other side has sent all.
        self.is_wanted = True  # The other side's sink has not failed.
        self.write_error: OSError | None = None

    def receive(self, data: bytes) -> None:
        """Queue data from the other side for the sink."""
        self.unwritten += data

    def on_read(self, data: bytes) -> None:
        """Handle data that has been read from the source and is about to be sent."""

    def writable_count(self, max_bytes: int) -> int:
        """Return how many of the unwritten bytes to write next."""
        return min(len(self.unwritten), max_bytes)

    def on_written(self, count: int) -> None:
        """Drop the bytes that the sink has taken."""
        del self.unwritten[:count]

    def close_sink(self) -> None:
        """Close the sink. Called once, when the other side has sent all or a write has failed."""

    def close_source(self) -> None:
        """Close the source. Called once, when it has ended or its data is no longer wanted."""


class LineBufferedChannel(Channel):
    """A channel that writes whole lines, for a sink that other channels write to as well."""

    def writable_count(self, max_bytes: int) -> int:
        if whole := self.unwritten.rfind(b"\n", 0, max_bytes) + 1:
            return whole
        is_due = self.has_ended or len(self.unwritten) >= max_bytes
        return super().writable_count(max_bytes) if is_due else 0


class Session:
    """One side of a session. The owner calls `poll_once` on `watches()` to move the data."""

    def __init__(self, on_note: Callable[[Note], None]) -> None:
        self.channels: dict[int, Channel] = {}
        self.connection: _socket.socket | None = None
        self.is_established = False  # The peer's HELLO has arrived on this connection.
        self.has_hung_up = False  # The peer closed the connection on purpose.
        self.has_peer_changed = False  # A peer with another id answered, and was refused.
        # If this is set, a peer with another id is accepted in place of the old one.
        self.on_new_client: Callable[[], None] | None = None
        self._on_note = on_note
        self._is_direct = False
        self._own_id = os.urandom(8)
        self._peer_id = b""
        self._unacknowledged: deque[bytes] = deque()
        self._acknowledged = self._received = 0
        self._incoming, self._outgoing = bytearray(), bytearray()

    @property
    def is_delivered(self) -> bool:
        """Whether the peer has acknowledged every frame."""
        return not self._unacknowledged

    @property
    def undelivered_frames(self) -> int:
        return len(self._unacknowledged)

    def connect(
        self, connection: _socket.socket, preface: bytes = b"", *, is_direct: bool = False
    ) -> None:
        """Continue on a new connection. `preface` is sent first, to say where it is to go.

        A connection that `is_direct` passes through no tunnel, so only the peer can close it.
        """
        if self.connection and self.on_new_client:
            with contextlib.suppress(OSError):
                self.connection.send(self._outgoing + _frame(REPLACED, 0, b""))
        self.disconnect()
        connection.setblocking(False)
        self.connection = connection
        self._is_direct = is_direct
        # If the peer may be a new client, this side's HELLO depends on the peer's.
        if not (self.on_new_client and self._peer_id):
            self._outgoing += preface + self._hello()

    def _hello(self) -> bytes:
        return _frame(HELLO, 0, COUNT.pack(self._received) + self._own_id)

    def disconnect(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None
        self.is_established = False
        self._incoming, self._outgoing = bytearray(), bytearray()

    def send_note(self, **note: object) -> None:
        self._send(NOTE, 0, json.dumps(note).encode())

    def send(self, number: int, data: bytes) -> None:
        """Send data on the channel of that number."""
        self.channels[number].credit -= len(data)
        self._send(DATA, number, data)

    def end(self, number: int) -> None:
        """Say that a channel with no source will send no more."""
        self._send(END, number)

    def grant(self, number: int, count: int) -> None:
        """Let the peer send `count` more bytes on a channel."""
        self._send(WRITTEN, number, COUNT.pack(count))

    def _send(self, kind: int, number: int, data: bytes = b"") -> None:
        frame = _frame(kind, number, data)
        self._unacknowledged.append(frame)
        if self.is_established:
            self._outgoing += frame

    def watches(self) -> Iterator[Watch]:
        """Yield what to poll for now. On the way, close or drop the channels that have finished."""
        for number, channel in list(self.channels.items()):
            if channel.has_ended and not channel.unwritten and channel.sink is not None:
                self._close_sink(channel)
            if channel.source is not None and channel.credit > 0:
                yield channel.source, select.POLLIN, lambda _, n=number: self.read(n)  # type: ignore[misc]
            if channel.sink is not None and channel.writable_count(select.PIPE_BUF):
                yield channel.sink, select.POLLOUT, lambda _, n=number: self.write(n)  # type: ignore[misc]
            elif number > 2 and channel.sink is None and channel.source is None:
                del self.channels[number]
        if self.connection:
            events = select.POLLIN | (select.POLLOUT if self._outgoing else 0)
            yield self.connection.fileno(), events, self._exchange

    # Channels

    def read(self, number: int, *, last: bool = False) -> None:
        """Read once from a channel's source, and send the data.

        With `last`, send all that a non-blocking source has now, up to a limit, and end the
        channel.
        """
        channel = self.channels[number]
        while channel.source is not None:
            try:
                data = os.read(channel.source, 1 << 16)
            except BlockingIOError:
                if not last:
                    return
                data = b""
            except OSError:  # A terminal gives EIO once its last process has closed it.
                data = b""
            if data:
                channel.on_read(data)
                self.send(number, data)
            if not data or channel.credit < -WINDOW:
                self._send(END, number)
                channel.close_source()
                channel.source = None
            if not last:
                return

    def write(self, number: int) -> None:
        """Write as much to a channel's sink as that takes without a wait."""
        channel = self.channels[number]
        if channel.sink is None:
            return
        written = 0
        try:
            # A standard stream is shared with other programs, so it must stay blocking. Unless it
            # is a file, only a write of PIPE_BUF bytes is sure to fit when poll allows one.
            may_block = os.get_blocking(channel.sink)
            may_block &= not stat.S_ISREG(os.fstat(channel.sink).st_mode)
            max_bytes = select.PIPE_BUF if may_block else 2 * WINDOW
            poll = select.poll()
            poll.register(channel.sink, select.POLLOUT)
            while (count := channel.writable_count(max_bytes)) and poll.poll(0):
                count = os.write(channel.sink, channel.unwritten[:count])
                channel.on_written(count)
                written += count
        except BlockingIOError:
            pass
        except OSError as error:
            channel.write_error = error
            self._close_sink(channel)
            self.send_note(unwanted=number)
        if written:
            self.grant(number, written)

    def _close_sink(self, channel: Channel) -> None:
        channel.close_sink()
        channel.sink = None
        channel.unwritten = bytearray()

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
            self._process_frames()
        else:
            # The tunnel endpoint closes one direction if the peer hung up, and both if the link
            # broke. With no events registered, poll reports only the second.
            poll = select.poll()
            poll.register(self.connection.fileno(), 0)
            self.has_hung_up = self._is_direct or not poll.poll(0)
            self.disconnect()

    def _process_frames(self) -> None:
        """Handle each complete frame that has arrived, and acknowledge the counted ones."""
        must_acknowledge = False
        while len(self._incoming) >= HEADER.size:
            kind, number, length = HEADER.unpack_from(self._incoming)
            end = HEADER.size + length
            if len(self._incoming) < end:
                break
            data = bytes(self._incoming[HEADER.size : end])
            del self._incoming[:end]
            if kind == HELLO:
                self._on_hello(COUNT.unpack_from(data)[0], data[COUNT.size :])
            elif kind == RECEIVED:
                self._drop_acknowledged(COUNT.unpack_from(data)[0])
            elif kind != REPLACED:
                self._received += 1
                must_acknowledge = True
                self._dispatch(kind, number, data)
        if must_acknowledge and self.connection:
            self._outgoing += _frame(RECEIVED, 0, COUNT.pack(self._received))

    def _on_hello(self, peer_received: int, peer_id: bytes) -> None:
        """Establish the connection, and send again the frames that the peer has not received."""
        if self.on_new_client and self._peer_id:
            if self._peer_id != peer_id:  # A new client: both sides start again from 0.
                self._unacknowledged.clear()
                self._acknowledged = self._received = peer_received = 0
                self._own_id = os.urandom(8)
                self._peer_id = peer_id
                self.on_new_client()
            self._outgoing += self._hello()
        if self._peer_id not in (b"", peer_id):
            self.has_peer_changed = True
            self.disconnect()
            return
        self._drop_acknowledged(peer_received)
        self._peer_id = peer_id
        self.is_established = True
        self._outgoing += b"".join(self._unacknowledged)

    def _drop_acknowledged(self, peer_received: int) -> None:
        while self._acknowledged < peer_received and self._unacknowledged:
            self._unacknowledged.popleft()
            self._acknowledged += 1

    def _dispatch(self, kind: int, number: int, data: bytes) -> None:
        if kind == NOTE:
            note = json.loads(data)
            if "unwanted" not in note:
                self._on_note(note)
                return
            # The peer's sink has closed. Close the source, so that its writer gets SIGPIPE.
            if channel := self.channels.get(note["unwanted"]):
                channel.is_wanted = False
                if channel.source is not None:
                    channel.close_source()
                    channel.source = None
        elif channel := self.channels.get(number):
            if kind == WRITTEN:
                channel.credit += COUNT.unpack(data)[0]
            elif kind == END:
                channel.has_ended = True
            elif channel.sink is not None:
                channel.receive(data)


def _frame(kind: int, number: int, data: bytes) -> bytes:
    return HEADER.pack(kind, number, len(data)) + data
