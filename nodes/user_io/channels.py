"""The web server's pool of channels to nodes. At the far end of each is one user's process.

Channels are kept between requests, and end when idle. One user may have only a few of them, so a
hung mount of theirs holds up nobody else. A thread says so before it waits for long.
"""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from nodes.agent.protocol import SILENCE_SECONDS, Message, encode
from nodes.ssh import transport
from nodes.ssh.transport import Connection, NodeError, Stream, Target

PER_CONNECTION = 8  # sshd allows a connection ten sessions by default.
PER_NODE = 64  # Of each kind, long and not.
PER_USER = 4
LONG_PER_USER = 8
MAX_WAITING = 60  # For one user's channels.
IDLE_SECONDS = 30
LIFE_SECONDS = 300  # So that a change to a user's groups takes effect.
PROMPT_SECONDS = 0.25
RETRY_SECONDS = 5
MAX_FRAME_BYTES = 64 * 1024**2

# The web server sets this. It is false if too many threads are waiting already.
release_worker_slot: Callable[[], bool] = lambda: True  # noqa: E731


class FileOperationError(NodeError):
    """`code` is an errno's name, or ACCOUNT, STUCK, BUSY or AWAY. After AWAY, nothing was done."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class Key(NamedTuple):
    target: Target
    account: str
    allow_system: bool
    is_long: bool = False  # For errands that may take hours, which must not hold up the others.


@dataclass(eq=False)
class _Link:
    connection: Connection
    target: Target
    channels: int = 0
    is_sound: bool = True


def expect_wait() -> None:
    if not release_worker_slot():
        raise FileOperationError("the portal is waiting for too many nodes and transfers", "BUSY")


class Channel:
    stream: Stream | None = None
    link: _Link | None = None

    def __init__(self, key: Key) -> None:
        self.key, self.is_free, self.is_late, self.uses = key, False, True, 0
        self.opened = self.used = time.monotonic()
        self._pending = bytearray()

    def send(self, request: Message, data: bytes = b"") -> None:
        assert self.stream
        if len(data) > 16384:
            expect_wait()
        self.stream.settimeout(SILENCE_SECONDS)
        self.stream.sendall(encode({**request, "bytes": len(data)}))
        for start in range(0, len(data), 1 << 17):  # Paramiko copies the rest at each packet.
            self.stream.sendall(data[start : start + (1 << 17)])

    def receive(self) -> tuple[Message, bytes]:
        while (end := self._pending.find(b"\n") + 1) == 0:
            self._fill()
        header = json.loads(self._pending[:end])
        while len(self._pending) < end + header["bytes"]:
            self._fill()
        data = bytes(self._pending[end : end + header["bytes"]])
        del self._pending[: end + len(data)]
        return header, data

    def _fill(self) -> None:
        assert self.stream
        self.stream.settimeout(SILENCE_SECONDS if self.is_late else PROMPT_SECONDS)
        try:
            data = self.stream.recv(1 << 20)
        except TimeoutError:
            if self.is_late:
                raise
            self.is_late = True
            return expect_wait()
        if not data or len(self._pending) > MAX_FRAME_BYTES:
            raise EOFError(self.stream.complaint() or "it ended the connection")
        self._pending += data


class Pool:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._channels, self._links = list[Channel](), list[_Link]()
        self._waiting = list[Key]()
        self._connecting = dict[Target, threading.Lock]()
        self._failures = dict[Target | Key, tuple[float, str, str]]()
        self._is_swept = False

    def take(self, key: Key) -> Channel:
        with self._changed:
            self._refuse_if_failed(key)
            channel = self._claim(key)
            is_late = any(each.is_late for each in self._channels if each.key == key)
        if not (channel or is_late):
            channel = self._await(key, PROMPT_SECONDS)
        if not channel:
            expect_wait()
            if not (channel := self._await(key, 2 if key.is_long else SILENCE_SECONDS)):
                raise FileOperationError("too many requests for files are under way", "BUSY")
        if not channel.stream:
            try:
                expect_wait()
                self._open(channel)
            except BaseException:
                self.drop(channel)
                raise
        channel.uses, channel.is_late = channel.uses + 1, False
        return channel

    def give_back(self, channel: Channel) -> None:
        with self._changed:
            channel.is_free, channel.is_late, channel.used = True, False, time.monotonic()
            if channel.used - channel.opened > LIFE_SECONDS:
                self.drop(channel)
            self._changed.notify_all()

    def drop(self, channel: Channel, *, blame_link: bool = False) -> None:
        """A link that is blamed takes no new channel. Those at work on it may still finish."""
        with self._changed:
            self._channels.remove(channel)
            if blame_link and channel.link:
                channel.link.is_sound = False
                for idle in [c for c in self._channels if c.link is channel.link and c.is_free]:
                    self.drop(idle)
            self._changed.notify_all()
        # A process in a hung mount, or a dead peer, can make closing take long.
        threading.Thread(target=self._close, args=(channel,), daemon=True).start()

    def _close(self, channel: Channel) -> None:
        if channel.stream:
            channel.stream.close()
        if link := channel.link:
            with self._changed:
                link.channels -= 1
                if link.channels:
                    return
                self._links.remove(link)
            link.connection.close()

    def _refuse_if_failed(self, key: Key) -> None:
        for culprit in (key.target, key):
            until, message, code = self._failures.get(culprit, (0, "", ""))
            if time.monotonic() < until:
                raise FileOperationError(message, code)

    def _await(self, key: Key, seconds: float) -> Channel | None:
        with self._changed:
            if self._waiting.count(key) >= MAX_WAITING:
                return None
            self._waiting.append(key)
            try:
                return self._changed.wait_for(lambda: self._claim(key), seconds)
            finally:
                self._waiting.remove(key)

    def _claim(self, key: Key) -> Channel | None:
        """A free channel of the user's, or a place for a new one."""
        alike = [
            c for c in self._channels if c.key.is_long == key.is_long and c.key.target == key.target
        ]
        own = [channel for channel in alike if channel.key == key]
        if free := next((channel for channel in own if channel.is_free), None):
            free.is_free = False
            return free
        if len(own) >= (LONG_PER_USER if key.is_long else PER_USER):
            return None
        if len(alike) >= PER_NODE:
            if not (idle := [channel for channel in alike if channel.is_free]):
                return None
            self.drop(min(idle, key=lambda channel: channel.used))
        self._channels.append(channel := Channel(key))
        if not self._is_swept:
            self._is_swept = True
            threading.Thread(target=self._sweep, daemon=True).start()
        return channel

    def _sweep(self) -> None:
        while True:
            time.sleep(IDLE_SECONDS / 6)
            with self._changed:
                long_ago = time.monotonic() - IDLE_SECONDS
                for channel in [c for c in self._channels if c.is_free and c.used < long_ago]:
                    self.drop(channel)
                if not self._channels:
                    self._is_swept = False
                    return

    def _open(self, channel: Channel) -> None:
        key = channel.key
        hello = {"account": key.account, "allow_system_account": key.allow_system}
        while True:
            link, is_new = self._join(channel)
            try:
                channel.stream = channel.stream or link.connection.run_agent("files")
                channel.send({**hello, "long": key.is_long})
                answer = channel.receive()[0]
                break
            except transport.FAILURES as error:
                link.is_sound = False
                if is_new:
                    raise self._failed(key, silence(error), "AWAY") from error
                # A kept connection has died unnoticed, or this sshd allows fewer sessions.
                spent = Channel(key)
                spent.stream, spent.link = channel.stream, link
                channel.stream = channel.link = None
                self._close(spent)
        if "error" in answer:
            raise self._failed(key, answer["error"], answer["code"])

    def _join(self, channel: Channel) -> tuple[_Link, bool]:
        """Give it a place on a connection, and say whether that is a new one.

        On a new one it gets its stream at once, before others can take all the sessions.
        """
        target = channel.key.target
        with self._connecting.setdefault(target, threading.Lock()):
            with self._changed:
                self._refuse_if_failed(channel.key)
                for link in self._links:
                    if link.target == target and link.is_sound and link.channels < PER_CONNECTION:
                        channel.link, link.channels = link, link.channels + 1
                        return link, False
            try:
                channel.link = new = _Link(transport.connect(target), target, 1, is_sound=False)
                with self._changed:
                    self._links.append(new)
                channel.stream = new.connection.run_agent("files")
            except transport.FAILURES as error:
                raise self._failed(target, silence(error), "AWAY") from error
            new.is_sound = True
            return new, True

    def _failed(self, culprit: Target | Key, message: str, code: str) -> FileOperationError:
        """For a while, others get the same answer at once."""
        self._failures[culprit] = (time.monotonic() + RETRY_SECONDS, message, code)
        return FileOperationError(message, code)


def silence(error: BaseException) -> str:
    return f"the node does not answer ({str(error) or 'timed out'})"
