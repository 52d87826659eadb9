"""Persistent links to the agents, for a single-threaded caller.

Each link has a thread that connects and reads and one that writes, so no node can block the
caller, who selects on `fileno()` and then takes `messages()`. Besides the agent's own messages
there is `down`. An order is sent only on the connection whose `welcome` the caller last took:
what was meant for an earlier one is dropped, since the caller settles all at each welcome.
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

LONGEST_PAUSE_SECONDS = 10
MANY_LINKS = 100  # With more, each is pinged half as often: pings are all that idle links cost.
Outbox = queue.SimpleQueue[bytes | None]


class _LedError(NodeError):
    """The node is well, and follows another leader of this site."""


class _Link(threading.Thread):
    def __init__(
        self, target: Target, epoch: int, deliver: Callable[["_Link", list[Message]], None]
    ) -> None:
        super().__init__(name=f"link {target.owner}", daemon=True)
        self.target, self.epoch, self.deliver = target, epoch, deliver
        self.closed = threading.Event()
        self.stream: Stream | None = None
        self.pause, self.ping_seconds = 0.1, protocol.PING_SECONDS

    def run(self) -> None:
        while not self.closed.is_set():
            try:
                self._converse()
            except Exception as error:  # Whatever went wrong, the node is tried again.
                problem = "no heartbeat" if isinstance(error, TimeoutError) else str(error)
                down = {"type": "down", "message": problem or type(error).__name__}
                down["offered_key"] = getattr(error, "offered", "")
                self.deliver(self, [{**down, "is_led": isinstance(error, _LedError)}])
            self.closed.wait(self.pause)
            self.pause = min(self.pause * 2, LONGEST_PAUSE_SECONDS)

    def _converse(self) -> None:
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
                if not (data := stream.recv(1 << 20)):
                    raise NodeError(stream.complaint() or "the connection was closed")
                try:
                    messages = reader.feed(data)
                except ValueError:
                    raise NodeError(f"its login shell prints text: {data[:80]!r}") from None
                for message in messages:
                    if message["type"] == "refused":
                        raise (_LedError if message.get("is_led") else NodeError)(
                            message["message"]
                        )
                    if message["type"] == "welcome":
                        message["outbox"], self.pause = outbox, 0.1
                self.deliver(self, messages)

    def close(self) -> None:
        self.closed.set()
        if self.stream:
            threading.Thread(target=self.stream.close, daemon=True).start()

    def _write(self, stream: Stream, outbox: Outbox) -> None:
        """Send what is queued, and a ping every few seconds so that each side hears the other."""
        ping, ping_at = protocol.encode({"type": "ping"}), time.monotonic() + self.ping_seconds
        with suppress(*transport.FAILURES):
            while True:
                if (quiet := ping_at - time.monotonic()) <= 0:
                    stream.sendall(ping)
                    ping_at = time.monotonic() + self.ping_seconds
                    continue
                with suppress(queue.Empty):
                    if (data := outbox.get(timeout=quiet)) is None:
                        return
                    stream.sendall(data)
        stream.close()


class Links:
    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._links: dict[int, _Link] = {}
        self._outboxes: dict[int, Outbox] = {}
        self._received: deque[tuple[int, _Link, list[Message]]] = deque()
        self._signal = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def fileno(self) -> int:
        return self._signal

    def keep(self, targets: Mapping[int, Target]) -> set[int]:
        """Hold links to just these nodes. Returns those whose link was closed."""
        descriptors.allow(2 * len(targets) + 256)
        stale = {node for node, link in self._links.items() if targets.get(node) != link.target}
        for node in stale:
            self._links.pop(node).close()
            self._outboxes.pop(node, None)
        for node in targets.keys() - self._links.keys():

            def deliver(link: _Link, messages: list[Message], node: int = node) -> None:
                self._received.append((node, link, messages))
                os.eventfd_write(self._signal, 1)

            self._links[node] = _Link(targets[node], self._epoch, deliver)
            self._links[node].start()
        for link in self._links.values():
            link.ping_seconds = protocol.PING_SECONDS * (2 if len(targets) > MANY_LINKS else 1)
        return stale

    def messages(self) -> Iterator[tuple[int, Message]]:
        with suppress(BlockingIOError):
            os.eventfd_read(self._signal)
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
        if outbox := self._outboxes.get(node):
            outbox.put(b"".join(map(protocol.encode, messages)))
