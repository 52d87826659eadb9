"""Multiplexing many streams over one SSH channel. Both ends of the tunnel run this code.

A stream ends in one of two ways, which a session must distinguish: the peer closed it (`END`), or
something in between failed (`DROP`, or the loss of the whole tunnel).
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import struct
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from ..protocol import PING_SECONDS, Message, encode

OPEN, DATA, END, DROP, PING = range(5)  # The kinds of frame.
# The kind of frame, the stream's number, and the payload's length.
HEADER = struct.Struct("!BII")
CHUNK_BYTES = 1 << 16
MAX_UNREAD_BYTES = 64 << 20  # Sessions have flow control, and stay far below this.
MAX_STREAMS = 20_000
LINGER_SECONDS = 30  # How long one direction may stay open after the other has closed.


class StreamEndpoint(Protocol):
    """One side of a two-way byte stream, which `splice` can join to another."""

    async def read(self) -> bytes:
        """Return the next bytes, or b"" once the peer has closed.

        Raises ConnectionError if the connection has failed.
        """

    async def write(self, data: bytes) -> None: ...
    def finish(self) -> None:
        """Signal to the peer that nothing more will be written."""

    def drop(self) -> None:
        """Abandon the stream in both directions."""


class SocketEndpoint:
    """A `StreamEndpoint` for a local process. Any disconnection counts as a normal close."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def read(self) -> bytes:
        try:
            return await self._reader.read(CHUNK_BYTES)
        except OSError:
            return b""

    async def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            with contextlib.suppress(OSError):
                self._writer.write(data)
                await self._writer.drain()

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.write_eof()

    def drop(self) -> None:
        self._writer.close()


class Stream:
    """A `StreamEndpoint` for one of the streams in a tunnel."""

    def __init__(self, tunnel: Tunnel, number: int) -> None:
        self._tunnel = tunnel
        self._number = number
        self._received: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._unread_bytes = 0

    def feed(self, data: bytes | None) -> None:
        """Queue data from the tunnel for `read`. b"" is a normal close, and None is a failure."""
        self._received.put_nowait(data)
        self._unread_bytes += len(data or b"")
        if data and self._unread_bytes > MAX_UNREAD_BYTES:
            self.drop()

    async def read(self) -> bytes:
        if (data := await self._received.get()) is None:
            raise ConnectionResetError
        self._unread_bytes -= len(data)
        return data

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            await self._tunnel.send(DATA, self._number, data[start : start + CHUNK_BYTES])

    def finish(self) -> None:
        self._tunnel.send(END, self._number)

    def drop(self) -> None:
        if self._tunnel.streams.pop(self._number, None):
            self._tunnel.send(DROP, self._number)
            self.feed(None)


async def splice(one: StreamEndpoint, other: StreamEndpoint) -> None:
    """Copy bytes in both directions until both endpoints have closed, or either has failed."""

    async def copy(source: StreamEndpoint, sink: StreamEndpoint) -> bool:
        try:
            while data := await source.read():
                await sink.write(data)
        except ConnectionError:
            return False
        sink.finish()
        return True

    directions = [asyncio.ensure_future(copy(*ends)) for ends in ((one, other), (other, one))]
    try:
        if await next(asyncio.as_completed(directions)):
            await asyncio.wait(directions, timeout=LINGER_SECONDS)
    finally:
        for direction in directions:
            direction.cancel()
        one.drop()
        other.drop()


class Tunnel:
    """One end of a tunnel, which opens streams and accepts those that the other end opens.

    `receive` and `send_all` block, so each runs in a thread. `receive` must raise or return b"" if
    the peer stays silent. `on_stream` is called with each stream that the peer opens, and its
    header.
    """

    def __init__(
        self,
        receive: Callable[[int], bytes],
        send_all: Callable[[bytes], object],
        on_stream: Callable[[Stream, Message], Awaitable[None]],
        first_number: int,  # Odd at one end, and even at the other.
    ) -> None:
        self.streams: dict[int, Stream] = {}
        self._receive = receive
        self._send_all = send_all
        self._on_stream = on_stream
        self._numbers = itertools.count(first_number, 2)
        self._loop = asyncio.get_running_loop()
        self._sender = ThreadPoolExecutor(1)
        self._broken = asyncio.Event()
        self._pending = bytearray()
        self._handlers: set[asyncio.Future[None]] = set()

    def open(self, header: Message) -> Stream:
        """Open a stream. The peer receives `header` with it."""
        number = next(self._numbers)
        stream = self.streams[number] = Stream(self, number)
        self.send(OPEN, number, encode(header))
        if self._broken.is_set():
            stream.drop()
        return stream

    def send(self, kind: int, number: int, data: bytes = b"") -> asyncio.Future[None]:
        frame = HEADER.pack(kind, number, len(data)) + data
        return self._loop.run_in_executor(self._sender, self._write, frame)

    def _write(self, frame: bytes) -> None:
        try:
            self._send_all(frame)
        except Exception:  # Whatever the channel raises, the tunnel is lost.
            self._loop.call_soon_threadsafe(self._broken.set)

    async def run(self, idle_seconds: float = float("inf")) -> None:
        """Serve until the channel fails, or has had no stream for `idle_seconds`."""
        threading.Thread(target=self._read, daemon=True).start()
        self._used_at = self._loop.time()
        while not self._broken.is_set():
            if self.streams:
                self._used_at = self._loop.time()
            elif self._loop.time() - self._used_at > idle_seconds:
                break
            self.send(PING, 0)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._broken.wait(), PING_SECONDS)
        self._broken.set()
        for stream in list(self.streams.values()):
            stream.drop()

    def _read(self) -> None:
        with contextlib.suppress(Exception):
            while data := self._receive(1 << 20):
                self._loop.call_soon_threadsafe(self._parse_frames, data)
        self._loop.call_soon_threadsafe(self._broken.set)

    def _parse_frames(self, data: bytes) -> None:
        """Dispatch every frame that these bytes complete. A malformed frame ends the tunnel."""
        self._pending += data
        try:
            while len(self._pending) >= HEADER.size and not self._broken.is_set():
                kind, number, length = HEADER.unpack_from(self._pending)
                if kind > PING or length > CHUNK_BYTES:
                    raise ValueError
                end = HEADER.size + length
                if len(self._pending) < end:
                    return
                payload = bytes(self._pending[HEADER.size : end])
                del self._pending[:end]
                self._dispatch(kind, number, payload)
        except ValueError:
            self._broken.set()

    def _dispatch(self, kind: int, number: int, payload: bytes) -> None:
        if kind == OPEN and (number in self.streams or len(self.streams) >= MAX_STREAMS):
            self.send(DROP, number)
        elif kind == OPEN:
            opened = self.streams[number] = Stream(self, number)
            self._used_at = self._loop.time()
            task = asyncio.ensure_future(self._on_stream(opened, json.loads(payload)))
            self._handlers.add(task)
            task.add_done_callback(self._handlers.discard)
            task.add_done_callback(lambda _: opened.drop())
        elif kind == DROP and number in self.streams:
            self.streams.pop(number).feed(None)
        elif stream := self.streams.get(number):
            stream.feed(payload)
