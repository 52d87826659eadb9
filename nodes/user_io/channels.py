"""The web server's pool of channels for file operations.

At the far end of each channel is a process on a node that runs as one user. Channels are kept
between requests, and closed when idle. One user may have only a few of them, so a hung mount of
that user's delays nobody else. Before a thread waits for long, it releases its worker slot in the
web server.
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

MAX_PER_CONNECTION = 8  # sshd allows a connection ten sessions by default.
MAX_PER_NODE = 64  # Counted separately for long operations and for the others.
MAX_PER_USER = 4
MAX_LONG_PER_USER = 8
MAX_WAITING = 60  # The requests that may wait for one user's channels.
IDLE_SECONDS = 30
# A channel is not reused after this, so that a change to a user's groups takes effect.
MAX_AGE_SECONDS = 300
SHORT_WAIT_SECONDS = 0.25  # A thread releases its worker slot before it waits longer than this.
RETRY_SECONDS = 5
MAX_FRAME_BYTES = 64 * 1024**2

_slot_releaser: Callable[[], bool] | None = None


def register_slot_releaser(releaser: Callable[[], bool]) -> None:
    """Set the function that `release_worker_slot` calls in this process.

    The web server's thread pool is in portal/server, a layer above this package, so
    it cannot be imported here. Each web worker registers the pool's function as it starts.
    """
    global _slot_releaser
    _slot_releaser = releaser


def release_worker_slot() -> bool:
    """Let another thread take this one's slot in the web server, before a long wait.

    Returns False if too many threads are waiting already. Any other process has no slots, and there
    this does nothing.
    """
    return _slot_releaser() if _slot_releaser else True


class FileOperationError(NodeError):
    """A file operation failed.

    `code` is the name of an errno, or ACCOUNT, STUCK, BUSY or AWAY. AWAY means that the node could
    not be reached, so nothing was done.
    """

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class ChannelKey(NamedTuple):
    """What a channel is for. Requests with equal keys share channels."""

    target: Target
    account: str
    allow_system: bool
    # For operations that may take hours, which must not delay the others.
    is_long: bool = False  # For transfers and other slow work, which have a quota of their own.


@dataclass(eq=False)
class _SharedConnection:
    """A connection to a node, and the number of channels on it."""

    connection: Connection
    target: Target
    channel_count: int = 0
    is_usable: bool = True  # New channels may be opened on it.


def prepare_to_wait() -> None:
    """Release this thread's worker slot before a long wait, or raise BUSY if that is refused."""
    if not release_worker_slot():
        raise FileOperationError("the portal is waiting for too many nodes and transfers", "BUSY")


class Channel:
    """A stream to one user's `files` process on a node, which carries one operation at a time."""

    stream: Stream | None = None
    shared: _SharedConnection | None = None

    def __init__(self, key: ChannelKey) -> None:
        self.key = key
        self.is_free = False
        self.is_slow = True  # It is being opened, or its current operation is slow to answer.
        self.uses = 0
        self.opened_at = self.used_at = time.monotonic()
        self._pending = bytearray()

    def send(self, request: Message, data: bytes = b"") -> None:
        assert self.stream
        if len(data) > 16384:
            prepare_to_wait()
        self.stream.settimeout(SILENCE_SECONDS)
        self.stream.sendall(encode({**request, "bytes": len(data)}))
        for start in range(0, len(data), 1 << 17):  # Paramiko copies the rest at each packet.
            self.stream.sendall(data[start : start + (1 << 17)])

    def receive(self) -> tuple[Message, bytes]:
        """Return the next frame's header and data."""
        while b"\n" not in self._pending:
            self._fill()
        end = self._pending.index(b"\n") + 1
        header = json.loads(self._pending[:end])
        while len(self._pending) < end + header["bytes"]:
            self._fill()
        data = bytes(self._pending[end : end + header["bytes"]])
        del self._pending[: end + len(data)]
        return header, data

    def _fill(self) -> None:
        assert self.stream
        self.stream.settimeout(SILENCE_SECONDS if self.is_slow else SHORT_WAIT_SECONDS)
        try:
            data = self.stream.recv(1 << 20)
        except TimeoutError:
            if self.is_slow:
                raise
            self.is_slow = True
            prepare_to_wait()
            return
        if not data or len(self._pending) > MAX_FRAME_BYTES:
            raise EOFError(self.stream.read_stderr() or "it ended the connection")
        self._pending += data


class Pool:
    """The channels of one web process, and the connections that carry them. It is thread-safe."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._channels: list[Channel] = []
        self._connections: list[_SharedConnection] = []
        self._waiting: list[ChannelKey] = []
        self._connecting: dict[Target, threading.Lock] = {}
        # For each recent failure: when to try again, the message, and the code.
        self._failures: dict[Target | ChannelKey, tuple[float, str, str]] = {}
        self._has_sweeper = False

    def take(self, key: ChannelKey) -> Channel:
        """Return an open channel for one operation, waiting for one if the user has no free one.

        Pass it to `release` or `drop` afterwards.
        """
        with self._changed:
            self._refuse_if_failed(key)
            channel = self._claim(key)
            is_slow = any(each.is_slow for each in self._channels if each.key == key)
        if not (channel or is_slow):
            channel = self._await(key, SHORT_WAIT_SECONDS)
        if not channel:
            prepare_to_wait()
            channel = self._await(key, 2 if key.is_long else SILENCE_SECONDS)
            if not channel:
                raise FileOperationError("too many requests for files are under way", "BUSY")
        if not channel.stream:
            try:
                prepare_to_wait()
                self._open(channel)
            except BaseException:
                self.drop(channel)
                raise
        channel.uses += 1
        channel.is_slow = False
        return channel

    def release(self, channel: Channel) -> None:
        """Make a channel available for another operation."""
        with self._changed:
            channel.is_free = True
            channel.is_slow = False
            channel.used_at = time.monotonic()
            if channel.used_at - channel.opened_at > MAX_AGE_SECONDS:
                self.drop(channel)
            self._changed.notify_all()

    def drop(self, channel: Channel, *, connection_failed: bool = False) -> None:
        """Close a channel.

        With `connection_failed`, its connection gets no new channel, though busy ones may still
        finish.
        """
        with self._changed:
            self._channels.remove(channel)
            if connection_failed and channel.shared:
                channel.shared.is_usable = False
                for idle in [c for c in self._channels if c.shared is channel.shared and c.is_free]:
                    self.drop(idle)
            self._changed.notify_all()
        # A process in a hung mount, or a dead peer, can make closing take long.
        threading.Thread(target=self._close, args=(channel,), daemon=True).start()

    def _close(self, channel: Channel) -> None:
        if channel.stream:
            channel.stream.close()
        if shared := channel.shared:
            with self._changed:
                shared.channel_count -= 1
                if shared.channel_count:
                    return
                self._connections.remove(shared)
            shared.connection.close()

    def _refuse_if_failed(self, key: ChannelKey) -> None:
        for subject in (key.target, key):
            until, message, code = self._failures.get(subject, (0, "", ""))
            if time.monotonic() < until:
                raise FileOperationError(message, code)

    def _await(self, key: ChannelKey, seconds: float) -> Channel | None:
        with self._changed:
            if self._waiting.count(key) >= MAX_WAITING:
                return None
            self._waiting.append(key)
            try:
                return self._changed.wait_for(lambda: self._claim(key), seconds)
            finally:
                self._waiting.remove(key)

    def _claim(self, key: ChannelKey) -> Channel | None:
        """Reserve a free channel of the user's, or a new unopened one. Returns None at a limit."""
        on_node = [
            c for c in self._channels if c.key.is_long == key.is_long and c.key.target == key.target
        ]
        own = [channel for channel in on_node if channel.key == key]
        if free := next((channel for channel in own if channel.is_free), None):
            free.is_free = False
            return free
        if len(own) >= (MAX_LONG_PER_USER if key.is_long else MAX_PER_USER):
            return None
        if len(on_node) >= MAX_PER_NODE:
            idle = [channel for channel in on_node if channel.is_free]
            if not idle:
                return None
            self.drop(min(idle, key=lambda channel: channel.used_at))
        channel = Channel(key)
        self._channels.append(channel)
        if not self._has_sweeper:
            self._has_sweeper = True
            threading.Thread(target=self._sweep, daemon=True).start()
        return channel

    def _sweep(self) -> None:
        """Close idle channels until none is left. This runs in a thread."""
        while True:
            time.sleep(IDLE_SECONDS / 6)
            with self._changed:
                cutoff = time.monotonic() - IDLE_SECONDS
                for channel in [c for c in self._channels if c.is_free and c.used_at < cutoff]:
                    self.drop(channel)
                if not self._channels:
                    self._has_sweeper = False
                    return

    def _open(self, channel: Channel) -> None:
        """Start the user's process for a new channel."""
        key = channel.key
        hello = {"account": key.account, "allow_system_account": key.allow_system}
        while True:
            shared, is_new = self._join(channel)
            try:
                channel.stream = channel.stream or shared.connection.run_agent("files")
                channel.send({**hello, "long": key.is_long})
                answer, _ = channel.receive()
                break
            except transport.FAILURES as error:
                shared.is_usable = False
                if is_new:
                    raise self._record_failure(key, no_answer_message(error), "AWAY") from error
                # A kept connection has died unnoticed, or this sshd allows fewer sessions.
                failed = Channel(key)
                failed.stream = channel.stream
                failed.shared = shared
                channel.stream = channel.shared = None
                self._close(failed)
        if "error" in answer:
            raise self._record_failure(key, answer["error"], answer["code"])

    def _join(self, channel: Channel) -> tuple[_SharedConnection, bool]:
        """Put a channel on a connection. Returns the connection, and whether it is a new one.

        On a new connection the channel gets its stream at once, before other threads can take all
        of the sessions that sshd allows.
        """
        target = channel.key.target
        with self._connecting.setdefault(target, threading.Lock()):
            with self._changed:
                self._refuse_if_failed(channel.key)
                for shared in self._connections:
                    if (
                        shared.target == target
                        and shared.is_usable
                        and shared.channel_count < MAX_PER_CONNECTION
                    ):
                        channel.shared = shared
                        shared.channel_count += 1
                        return shared, False
            try:
                channel.shared = new = _SharedConnection(
                    transport.connect(target), target, 1, is_usable=False
                )
                with self._changed:
                    self._connections.append(new)
                channel.stream = new.connection.run_agent("files")
            except transport.FAILURES as error:
                raise self._record_failure(target, no_answer_message(error), "AWAY") from error
            new.is_usable = True
            return new, True

    def _record_failure(
        self, subject: Target | ChannelKey, message: str, code: str
    ) -> FileOperationError:
        """Return an error, and record it so that like requests fail at once for a few seconds."""
        self._failures[subject] = (time.monotonic() + RETRY_SECONDS, message, code)
        return FileOperationError(message, code)


def no_answer_message(error: BaseException) -> str:
    """Return the message for a node that did not answer."""
    return f"the node does not answer ({str(error) or 'timed out'})"
