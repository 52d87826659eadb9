"""The scheduler's persistent links to the agents, with a single-threaded interface.

Each link has one thread that connects and reads, and one that writes, so no node can block the
caller. The caller selects on `fileno()` and then takes `messages()`. Besides the agent's own
messages, those include `down` when a link fails.

A message is sent only on the connection whose `welcome` the caller took last. Messages for an
earlier connection are dropped, since the caller reconciles the node's state at each `welcome`.
"""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress

from nodes.agent import protocol
from nodes.agent.protocol import Message
from nodes.agent.util import descriptors
from nodes.ssh import transport
from nodes.ssh.transport import NodeError, Stream, Target

MIN_RETRY_SECONDS = 0.1
MAX_RETRY_SECONDS = 10
# Above this many links, each is pinged half as often, since pings are the only cost of an idle one.
MANY_LINKS = 100
Outbox = queue.SimpleQueue[bytes | None]  # The data to send on one connection. None closes it.


class _OtherLeaderError(NodeError):
    """The node is healthy, but is linked to another leader of this site."""


class _Link(threading.Thread):
    """The thread that keeps one node connected, and passes its messages to `deliver`."""

    def __init__(
        self, target: Target, epoch: int, deliver: Callable[["_Link", list[Message]], None]
    ) -> None:
        super().__init__(name=f"link {target.owner}", daemon=True)
        self.target = target
        self.epoch = epoch
        self.deliver = deliver
        self.closed = threading.Event()
        self.stream: Stream | None = None
        self.retry_seconds = MIN_RETRY_SECONDS
        self.ping_seconds = protocol.PING_SECONDS

    def run(self) -> None:
        while not self.closed.is_set():
            try:
                self._run_connection()
            except Exception as error:  # Whatever went wrong, the node is tried again.
                problem = "no heartbeat" if isinstance(error, TimeoutError) else str(error)
                down = {
                    "type": "down",
                    "message": problem or type(error).__name__,
                    "offered_key": getattr(error, "offered", ""),
                    "is_led": isinstance(error, _OtherLeaderError),
                }
                self.deliver(self, [down])
            self.closed.wait(self.retry_seconds)
            self.retry_seconds = min(self.retry_seconds * 2, MAX_RETRY_SECONDS)

    def _run_connection(self) -> None:
        """Connect, send `hello`, and read messages until the connection fails or is closed."""
        with ExitStack() as stack:
            connection = transport.connect(self.target)
            stack.callback(connection.close)
            stream = self.stream = connection.run_agent("link", connection.spool)
            stack.callback(stream.close)
            outbox: Outbox = queue.SimpleQueue()
            stack.callback(outbox.put, None)
            hello = {"protocol": protocol.VERSION, "owner": self.target.owner, "epoch": self.epoch}
            outbox.put(protocol.encode({"type": "hello", **hello}))
            threading.Thread(target=self._write, args=(stream, outbox), daemon=True).start()
            reader = protocol.LineReader()
            while not self.closed.is_set():
                data = stream.recv(1 << 20)
                if not data:
                    raise NodeError(stream.read_stderr() or "the connection was closed")
                try:
                    messages = reader.feed(data)
                except ValueError:
                    raise NodeError(f"its login shell prints text: {data[:80]!r}") from None
                for message in messages:
                    if message["type"] == "refused":
                        error_class = _OtherLeaderError if message.get("is_led") else NodeError
                        raise error_class(message["message"])
                    if message["type"] == "welcome":
                        message["outbox"] = outbox
                        self.retry_seconds = MIN_RETRY_SECONDS
                self.deliver(self, messages)

    def close(self) -> None:
        self.closed.set()
        if self.stream:
            threading.Thread(target=self.stream.close, daemon=True).start()

    def _write(self, stream: Stream, outbox: Outbox) -> None:
        """Send what is queued, and a ping every few seconds so that neither side times out."""
        ping = protocol.encode({"type": "ping"})
        ping_at = time.monotonic() + self.ping_seconds
        with suppress(*transport.FAILURES):
            while True:
                until_ping = ping_at - time.monotonic()
                if until_ping <= 0:
                    stream.sendall(ping)
                    ping_at = time.monotonic() + self.ping_seconds
                    continue
                with suppress(queue.Empty):
                    data = outbox.get(timeout=until_ping)
                    if data is None:
                        return
                    stream.sendall(data)
        stream.close()


class Links:
    """The links to all nodes, by node id."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._links: dict[int, _Link] = {}
        self._outboxes: dict[int, Outbox] = {}
        self._received: deque[tuple[int, _Link, list[Message]]] = deque()
        self._eventfd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def fileno(self) -> int:
        """Return a descriptor that is readable when messages have arrived."""
        return self._eventfd

    def set_targets(self, targets: Mapping[int, Target]) -> set[int]:
        """Open and close links to match `targets`. Returns the nodes whose link was closed."""
        descriptors.raise_limit(2 * len(targets) + 256)
        stale = {node for node, link in self._links.items() if targets.get(node) != link.target}
        for node in stale:
            self._links.pop(node).close()
            self._outboxes.pop(node, None)
        for node in targets.keys() - self._links.keys():

            def deliver(link: _Link, messages: list[Message], node: int = node) -> None:
                self._received.append((node, link, messages))
                os.eventfd_write(self._eventfd, 1)

            self._links[node] = _Link(targets[node], self._epoch, deliver)
            self._links[node].start()
        for link in self._links.values():
            link.ping_seconds = protocol.PING_SECONDS * (2 if len(targets) > MANY_LINKS else 1)
        return stale

    def messages(self) -> Iterator[tuple[int, Message]]:
        """Yield the messages that have arrived, each with its node's id."""
        with suppress(BlockingIOError):
            os.eventfd_read(self._eventfd)
        for _ in range(len(self._received)):
            node, link, messages = self._received.popleft()
            if self._links.get(node) is link:
                for message in messages:
                    if message["type"] == "welcome":
                        self._outboxes[node] = message.pop("outbox")
                    elif message["type"] == "down":
                        self._outboxes.pop(node, None)
                    yield node, message

    def send(self, node: int, messages: list[Message]) -> None:
        """Queue messages for a node. They are dropped if the node is not connected."""
        if outbox := self._outboxes.get(node):
            outbox.put(b"".join(map(protocol.encode, messages)))
