"""Many connections, called lines, over one SSH channel. Both ends of the channel run this.

A line ends in one of two ways, and a session must tell them apart: its far end closed it (`END`),
or something on the way broke (`DROP`, or the loss of the whole trunk).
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

OPEN, DATA, END, DROP, PING = range(5)
HEADER = struct.Struct("!BII")  # Kind, line, length.
PIECE_BYTES = 1 << 16
MAX_UNREAD_BYTES = 64 << 20  # Sessions keep far below this by themselves.
MAX_LINES = 20_000
LINGER_SECONDS = 30


class StreamEndpoint(Protocol):
    async def read(self) -> bytes:
        """Nothing once the far end has closed. Raises ConnectionError if the way has broken."""

    async def write(self, data: bytes) -> None: ...
    def finish(self) -> None:
        """Say that no more will be written."""

    def drop(self) -> None: ...


class Socket:
    """A process on this machine. However it leaves, it counts as having closed."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self) -> bytes:
        try:
            return await self._reader.read(PIECE_BYTES)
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
    def __init__(self, tunnel: Tunnel, number: int) -> None:
        self._trunk, self._number = tunnel, number
        self._received: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._unread = 0

    def take(self, data: bytes | None) -> None:
        self._received.put_nowait(data)
        self._unread += len(data or b"")
        if data and self._unread > MAX_UNREAD_BYTES:
            self.drop()

    async def read(self) -> bytes:
        if (data := await self._received.get()) is None:
            raise ConnectionResetError
        self._unread -= len(data)
        return data

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), PIECE_BYTES):
            await self._trunk.send(DATA, self._number, data[start : start + PIECE_BYTES])

    def finish(self) -> None:
        self._trunk.send(END, self._number)

    def drop(self) -> None:
        if self._trunk.lines.pop(self._number, None):
            self._trunk.send(DROP, self._number)
            self.take(None)


async def splice(one: StreamEndpoint, other: StreamEndpoint) -> None:
    """Carry bytes both ways until both have closed, or either has broken."""

    async def carry(source: StreamEndpoint, sink: StreamEndpoint) -> bool:
        try:
            while data := await source.read():
                await sink.write(data)
        except ConnectionError:
            return False
        sink.finish()
        return True

    ways = [asyncio.ensure_future(carry(*ends)) for ends in ((one, other), (other, one))]
    try:
        if await next(asyncio.as_completed(ways)):
            await asyncio.wait(ways, timeout=LINGER_SECONDS)
    finally:
        for way in ways:
            way.cancel()
        one.drop()
        other.drop()


class Tunnel:
    """`receive` and `send_all` block, so each has a thread. `receive` raises after a silence."""

    def __init__(
        self,
        receive: Callable[[int], bytes],
        send_all: Callable[[bytes], object],
        answer: Callable[[Stream, Message], Awaitable[None]],
        first_number: int,  # Odd at one end, and even at the other.
    ) -> None:
        self.lines: dict[int, Stream] = {}
        self._receive, self._send_all, self._answer = receive, send_all, answer
        self._numbers = itertools.count(first_number, 2)
        self._loop, self._sender = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        self._broken = asyncio.Event()
        self._pending = bytearray()
        self._answering: set[asyncio.Future[None]] = set()

    def open(self, header: Message) -> Stream:
        number = next(self._numbers)
        line = self.lines[number] = Stream(self, number)
        self.send(OPEN, number, encode(header))
        if self._broken.is_set():
            line.drop()
        return line

    def send(self, kind: int, number: int, data: bytes = b"") -> asyncio.Future[None]:
        frame = HEADER.pack(kind, number, len(data)) + data
        return self._loop.run_in_executor(self._sender, self._write, frame)

    def _write(self, frame: bytes) -> None:
        try:
            self._send_all(frame)
        except Exception:  # Whatever the channel raises, the trunk is lost.
            self._loop.call_soon_threadsafe(self._broken.set)

    async def run(self, idle_seconds: float = float("inf")) -> None:
        """Until the channel breaks, or has had no line for that long."""
        threading.Thread(target=self._read, daemon=True).start()
        self._used_at = self._loop.time()
        while not self._broken.is_set():
            if self.lines:
                self._used_at = self._loop.time()
            elif self._loop.time() - self._used_at > idle_seconds:
                break
            self.send(PING, 0)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._broken.wait(), PING_SECONDS)
        self._broken.set()
        for line in list(self.lines.values()):
            line.drop()

    def _read(self) -> None:
        with contextlib.suppress(Exception):
            while data := self._receive(1 << 20):
                self._loop.call_soon_threadsafe(self._take, data)
        self._loop.call_soon_threadsafe(self._broken.set)

    def _take(self, data: bytes) -> None:
        self._pending += data
        try:
            while len(self._pending) >= HEADER.size and not self._broken.is_set():
                kind, number, length = HEADER.unpack_from(self._pending)
                if kind > PING or length > PIECE_BYTES:
                    raise ValueError
                if len(self._pending) < (end := HEADER.size + length):
                    return
                payload = bytes(self._pending[HEADER.size : end])
                del self._pending[:end]
                self._dispatch(kind, number, payload)
        except ValueError:
            self._broken.set()

    def _dispatch(self, kind: int, number: int, payload: bytes) -> None:
        if kind == OPEN and (number in self.lines or len(self.lines) >= MAX_LINES):
            self.send(DROP, number)
        elif kind == OPEN:
            opened = self.lines[number] = Stream(self, number)
            self._used_at = self._loop.time()
            self._answering.add(
                task := asyncio.ensure_future(self._answer(opened, json.loads(payload)))
            )
            task.add_done_callback(self._answering.discard)
            task.add_done_callback(lambda _: opened.drop())
        elif kind == DROP and number in self.lines:
            self.lines.pop(number).take(None)
        elif line := self.lines.get(number):
            line.take(payload)
