"""Stand-ins for the nodes' agents and the links to them, as docs/agent-protocol.md describes them.

No script is executed: a run lasts until the test ends it, the scheduler stops it, or its walltime
is over. Staging, checkpoints, health checks and fencing of predecessors are not modelled. A test
can read those requests in `StandInNode.received`, and answer them with `StandInNode.report`.
"""

import math
import signal
import time
from collections import deque

FACTS = {
    "arch": "x86_64",
    "confinement": "cgroup v2",
    "cpus": 1,
    "gpus": 0,
    "load": 0,
    "mem_total": 1 << 40,
    "mem_free": 1 << 40,
    "swap_total": 0,
    "swap_free": 0,
}


class Run:
    """One attempt on one node. `request` is the `start` message that the scheduler sent."""

    def __init__(self, node, request):
        self.node = node
        self.request = request
        self.attempt_id = request["attempt"]
        self.walltime_seconds = request["walltime_seconds"]
        self.started_at = None
        self.is_suspended = False
        self.signals = []  # The name and scope of each signal that was sent to it.
        self._counted_seconds = 0
        self._counting_since = None

    @property
    def running_seconds(self):
        if self._counting_since is None:
            return self._counted_seconds
        return self._counted_seconds + time.monotonic() - self._counting_since

    @property
    def deadline(self):
        """The monotonic time at which its walltime is over."""
        if self._counting_since is None or self.walltime_seconds is None:
            return math.inf
        return self._counting_since + self.walltime_seconds - self._counted_seconds

    def start(self):
        if self.started_at is None:
            self.started_at = self.node.wall_time()
            self._counting_since = time.monotonic()
            self.node.report("started", attempt=self.attempt_id, started_at=self.started_at)

    def suspend(self, by_choice):
        """The walltime runs on if the job's own user chose to suspend it."""
        self.is_suspended = True
        self._set_counting(by_choice)

    def resume(self):
        self.is_suspended = False
        self._set_counting(True)

    def _set_counting(self, is_counting):
        if self.started_at is not None:
            self._counted_seconds = self.running_seconds
            self._counting_since = time.monotonic() if is_counting else None

    def end(self, cause="", **fields):
        """Report the end. The fields are those of an `ended` message, such as `exit_code`."""
        result = {"attempt": self.attempt_id, "cause": cause, "ended_at": self.node.wall_time()}
        if self.started_at is not None:
            result |= {"started_at": self.started_at, "running_seconds": self.running_seconds}
        result |= fields
        del self.node.runs[self.attempt_id]
        self.node.results[self.attempt_id] = result
        self.node.report("ended", **result)


class StandInNode:
    """One node's agent. Its runs go on while it has no link, as under real shepherds."""

    run_class = Run

    def __init__(self, node_id, inbox):
        self.id = node_id
        self.facts = {**FACTS, "hostname": f"host{node_id}"}
        self.runs = {}  # By attempt id.
        self.results = {}  # By attempt id, until the scheduler has them forgotten.
        self.received = []  # Every message that has reached it.
        self.is_silent = False
        self.ignored_types = set()  # Of messages that it receives and does not act on.
        self.clock_error_seconds = 0  # How far its clock is ahead of the controller's.
        self._inbox = inbox
        self._boots = 1

    @property
    def incarnation(self):
        return f"boot {self._boots}"

    def wall_time(self):
        return time.time() + self.clock_error_seconds

    def report(self, message_type, **fields):
        """Send a message to the scheduler. A silent node's messages are lost."""
        if not self.is_silent:
            self._inbox.append((self.id, {"type": message_type, **fields}))

    def go_silent(self):
        """Break the link, and keep it broken until `reconnect`."""
        self.is_silent = True
        self.connect()

    def reconnect(self):
        self.is_silent = False
        self.connect()

    def reboot(self):
        """Lose all runs, and connect as a new incarnation. Results in the spool survive."""
        self.go_silent()
        self.runs.clear()
        self._boots += 1
        self.reconnect()

    def connect(self):
        """Answer a new link: with a welcome and the state of every attempt, or with a failure."""
        if self.is_silent:
            down = {"type": "down", "message": "no route to host", "offered_key": ""}
            self._inbox.append((self.id, down))
            return
        self.report(
            "welcome",
            incarnation=self.incarnation,
            facts=dict(self.facts),
            attempts=[*self.runs, *self.results],
        )
        for run in self.runs.values():
            if run.request["nodes"] > 1:
                self.report("ready", attempt=run.attempt_id)
            if run.started_at is not None:
                self.report("started", attempt=run.attempt_id, started_at=run.started_at)
        for result in self.results.values():
            self.report("ended", **result)

    def receive(self, message):
        if self.is_silent:
            return
        self.received.append(message)
        if message["type"] in self.ignored_types:
            return
        if message["type"] == "start":
            self._launch(message)
        elif message["type"] == "forget":
            for attempt_id in message["attempts"]:
                self.results.pop(attempt_id, None)
        elif run := self.runs.get(message.get("attempt")):
            self._control(run, message)

    def _launch(self, request):
        attempt_id = request["attempt"]
        if attempt_id in self.runs or attempt_id in self.results:
            return
        run = self.runs[attempt_id] = self.run_class(self, request)
        if request["nodes"] == 1:
            run.start()
        else:
            self.report("ready", attempt=attempt_id)

    def _control(self, run, message):
        match message["type"]:
            case "go":
                run.start()
            case "stop":
                number = signal.SIGKILL if message.get("at_once") else signal.SIGTERM
                run.end(message["cause"], signal=int(number))
            case "suspend":
                run.suspend(by_choice=bool(message.get("by_choice")))
            case "resume":
                run.resume()
            case "walltime":
                run.walltime_seconds = message["seconds"]
            case "signal":
                run.signals.append((message["signal"], message["scope"]))


class StandInLinks:
    """All the stand-in nodes, behind the interface of `nodes.control.links.Links`."""

    def __init__(self):
        self.nodes = {}  # By node id.
        self.overrun_seconds = 0  # How long a run takes to die at the end of its walltime.
        self._inbox = deque()
        self._linked = set()

    # What the scheduler calls

    def open(self, epoch):
        """Serve a new scheduler. Messages that the last one had not read are lost."""
        self._linked.clear()
        self._inbox.clear()
        return self

    def set_targets(self, targets):
        closed = self._linked - targets.keys()
        for node_id in sorted(targets.keys() - self._linked):
            self.node(node_id).connect()
        self._linked = set(targets)
        return closed

    def messages(self):
        while self._inbox:
            yield self._inbox.popleft()

    def send(self, node_id, messages):
        for message in messages:
            self.node(node_id).receive(message)

    # What the test calls, mostly through `Loop`

    def node(self, node_id):
        if node_id not in self.nodes:
            self.nodes[node_id] = StandInNode(node_id, self._inbox)
        return self.nodes[node_id]

    @property
    def runs(self):
        return [run for node in self.nodes.values() for run in node.runs.values()]

    @property
    def has_messages(self):
        return bool(self._inbox)

    @property
    def next_deadline(self):
        """The next time at which a run dies of its walltime."""
        return min((run.deadline for run in self.runs), default=math.inf) + self.overrun_seconds

    def enforce_walltimes(self):
        for run in self.runs:
            if run.deadline + self.overrun_seconds <= time.monotonic():
                run.end("walltime", signal=int(signal.SIGKILL))

    def report_usage(self):
        for run in self.runs:
            if run.started_at is not None:
                run.node.report(
                    "usage", attempt=run.attempt_id, running_seconds=run.running_seconds
                )
