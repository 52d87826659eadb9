"""The links between a leader and the nodes, with the faults that the real transport allows.

A link is a stream, so its messages arrive in order, though perhaps late. They are lost only when
the connection breaks, and the two ends need not learn of that at the same time.
"""

import time
from collections import deque

from nodes.agent import protocol


class Stream:
    """One direction of a connection. Messages travel in their real encoding."""

    def __init__(self):
        self.delayed_until = 0.0  # In monotonic time.
        self._messages = deque()
        self._reader = protocol.LineReader()

    def __bool__(self):
        return bool(self._messages)

    @property
    def has_arrivals(self):
        return bool(self._messages) and time.monotonic() >= self.delayed_until

    def send(self, message):
        self._messages.append(protocol.encode(message))

    def arrivals(self, limit=None):
        """Yield the messages that arrive now, or only the first few."""
        if self.has_arrivals:
            for _ in range(len(self._messages))[:limit]:
                yield from self._reader.feed(self._messages.popleft())

    def repeat(self, random):
        """Send one of the messages twice in a row, and return whether there was one to choose."""
        positions = [i for i, data in enumerate(self._messages) if b'"type":"welcome"' not in data]
        if positions:
            position = random.choice(positions)
            self._messages.insert(position, self._messages[position])
        return bool(positions)


class Connection:
    """One connection, from the leader's `hello` until the leader learns that it has broken."""

    def __init__(self, node):
        self.node = node
        self.to_node = Stream()
        self.to_leader = Stream()
        self.down_at = None  # Once it has broken: the monotonic time at which the leader notices.

    def deliver_to_node(self, limit=None):
        if self.down_at is None:
            for message in self.to_node.arrivals(limit):
                self.node.receive(message)

    def cut(self, noticed_after_seconds=0):
        """Break the connection, and lose the messages that are on their way."""
        if self.down_at is None:
            self.down_at = time.monotonic() + noticed_after_seconds
            if self.node.connection is self:
                self.node.connection = None


class SimulatedLinks:
    """One leader's links, behind the interface of `nodes.control.links.Links`."""

    def __init__(self, epoch, find_node):
        self.epoch = epoch
        self.connections = {}  # By node id, for every target. None while it is not connected.
        self._find_node = find_node
        self._received = deque()  # Each is a node's id, the connection and a message.
        self._welcomed = {}  # By node id: the connection whose `welcome` the leader took last.
        self._failures = {}  # By node id: why the last try to connect failed.

    # What the scheduler calls

    def set_targets(self, targets):
        closed = self.connections.keys() - targets.keys()
        for node_id in sorted(closed):
            self._welcomed.pop(node_id, None)
            if connection := self.connections.pop(node_id):
                connection.cut()
        for node_id in sorted(targets):
            self.connections.setdefault(node_id, None)
        return closed

    def messages(self):
        while self._received:
            node_id, connection, message = self._received.popleft()
            if node_id not in self.connections:
                continue
            if message["type"] == "welcome":
                self._welcomed[node_id] = connection
            elif message["type"] == "down":
                self._welcomed.pop(node_id, None)
            yield node_id, message

    def send(self, node_id, messages):
        if connection := self._welcomed.get(node_id):
            for message in messages:
                connection.to_node.send(message)

    # What the simulation calls

    @property
    def open_connections(self):
        return [each for each in self.connections.values() if each and each.down_at is None]

    @property
    def has_messages(self):
        """Whether any message can be delivered or read at this moment."""
        return bool(self._received) or any(
            each.to_node.has_arrivals or each.to_leader.has_arrivals
            for each in self.open_connections
        )

    def exchange(self, node_id, limit=None):
        """Connect to a node if need be, and deliver what is on its way in both directions."""
        connection = self.connections[node_id]
        if connection and connection.down_at is not None:
            if time.monotonic() < connection.down_at:
                return
            connection = self.connections[node_id] = None
            self._report_down(node_id, "the connection was closed")
        if connection := connection or self._connect(node_id):
            connection.deliver_to_node(limit)
            for message in connection.to_leader.arrivals(limit):
                self._received.append((node_id, connection, message))

    def _connect(self, node_id):
        node = self._find_node(node_id)
        if node.is_cut_off:
            self._report_down(node_id, "no route to host")
        elif self.epoch < node.epoch:
            problem = "a newer leader has spoken to this node"
            self._report_down(node_id, problem, is_led=bool(node.connection))
        else:
            self._failures.pop(node_id, None)
            self.connections[node_id] = Connection(node)
            node.accept(self.connections[node_id], self.epoch)
        return self.connections[node_id]

    def _report_down(self, node_id, problem, is_led=False):
        down = {"type": "down", "message": problem, "offered_key": "", "is_led": is_led}
        if down != self._failures.get(node_id):
            self._failures[node_id] = down
            self._received.append((node_id, None, down))
