"""The loop's connections to the nodes: their state, and the messages that wait to be sent.

A node's *facts* are its hardware, load and free memory as its agent reports them, together with
marks such as `overloaded`. They are kept in memory, and saved in `Node.facts` for other processes.
"""

import json
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from django.db.models import QuerySet

from nodes.agent.protocol import DISK_FULL_SUFFIX, Message
from nodes.control.links import Links
from nodes.models import Node
from nodes.ssh.transport import Target
from scheduling.cluster import node_access
from scheduling.config import audit
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import printable
from scheduling.db import prepared_queries
from scheduling.execution import launch_requests
from scheduling.models import Attempt, Site
from scheduling.planner.cluster import Amounts

log = logging.getLogger(__name__)
SAVE_FACTS_SECONDS = 30  # How often a node's routine reports are saved.
MAX_COMMENT_CHARACTERS = 300
_FAILED_CHECK = "the health check "  # How the agent's reason for draining then begins.
_VOLATILE_FACTS = {"load", "mem_free", "swap_free"}  # A change in these needs no new config.
_SAVE_FACTS = f"UPDATE {Node._meta.db_table} SET facts = %s WHERE id = %s"


@dataclass
class NodeConnection:
    """The state of the link to one node. Times are monotonic."""

    incarnation: str = ""  # The ids of the node's boot and spool. Empty while it is disconnected.
    facts: Message = field(default_factory=dict)
    facts_saved_at: float = 0
    # The lambda looks the clock up at each call, so that a test can replace it.
    silent_since: float = field(default_factory=lambda: time.monotonic())
    has_been_tried: bool = False  # A try to connect has succeeded or failed.
    error: str = ""  # Why the last try failed.
    # The rules that were last sent, where None means no harvesting. Empty until any are sent.
    harvest_rules: Message | None = field(default_factory=dict)
    ssh_rules: Message | None = None  # Likewise, but None until any are sent, if the node has none.
    # A *stray* is an attempt that the scheduler has ended, and that the node has yet to kill.
    strays: set[int] = field(default_factory=set)


def _update_with_audit(nodes: QuerySet[Node], **values: object) -> int:
    """Update nodes, with the scheduler named in the audit log, and return how many there were."""
    with audit.attributed_to("scheduler", lambda: audit.SYSTEM_ACTOR):
        return audit.update(nodes, **values)


class NodeManager:
    """Tracks which nodes are connected and can take jobs, and buffers the messages for them."""

    def __init__(self, links: Links) -> None:
        self.links = links
        self.connections: dict[int, NodeConnection] = {}  # By node id, for every node.
        self.disconnected: set[int] = set()
        # The nodes whose rows no longer match the cluster config. The scheduler empties it.
        self.changed_nodes: set[int] = set()
        self._targets: dict[int, Target] = {}
        self._site: Site | None = None
        self._unsent: defaultdict[int, list[Message]] = defaultdict(list)
        # By node id, the `welcome` messages that have arrived and still wait for a pass.
        self._unhandled_welcomes: Counter[int] = Counter()
        self._available: dict[int, Amounts] = {}
        self._unsure: set[int] = set()  # The nodes whose entry in that may be out of date.
        Node.objects.update(connected=False)

    # Connections

    def apply_config(self, config: ClusterConfig, changed: Collection[int] | None = None) -> None:
        """Keep a link to each node of the cluster config, and close any other link.

        If `changed` is given, only the nodes with those ids differ from the last config.
        """
        if changed is None or len(config.nodes) != len(self._targets):
            changed = self._targets.keys() | config.nodes.keys()
        have_targets_changed = False
        for node_id in changed:
            if node := config.nodes.get(node_id):
                target = node.target(config.site.key)
                have_targets_changed |= target != self._targets.get(node_id)
                self._targets[node_id] = target
            elif self._targets.pop(node_id, None):
                have_targets_changed = True
        if have_targets_changed:
            self._set_links(config)
        self._unsure.update(changed)
        for node_id in sorted(config.nodes.keys() & changed):
            self._send_harvest_rules(config.nodes[node_id])
        old_site, self._site = self._site, config.site
        is_same = old_site and node_access.have_same_rules(old_site, config.site)
        for node_id in config.nodes.keys() & changed if is_same else config.nodes:
            self._send_ssh_rules(config.nodes[node_id])

    def _set_links(self, config: ClusterConfig) -> None:
        closed = self.links.set_targets(self._targets)
        Node.objects.filter(pk__in=closed).update(connected=False)
        kept = {pk: connection for pk, connection in self.connections.items() if pk not in closed}
        self.connections = {pk: kept.get(pk) or NodeConnection() for pk in config.nodes}
        self.disconnected = {pk for pk in config.nodes if not self.connections[pk].incarnation}

    def on_connected(self, node: Node, welcome: Message) -> None:
        """Start a new connection from an agent's `welcome` message."""
        facts = welcome["facts"]
        connection = NodeConnection(welcome["incarnation"], facts, has_been_tried=True)
        self.connections[node.pk] = connection
        self.disconnected.discard(node.pk)
        self._unsure.add(node.pk)
        row = Node.objects.filter(pk=node.pk)
        row.update(connected=True, facts=facts, last_error="", offered_key="")
        log.info("node %s is connected", node, extra={"node": node})
        self._send_harvest_rules(node)
        connection.ssh_rules = {} if facts.pop("has_ssh_rules", False) else None
        self._send_ssh_rules(node)
        if any(facts[name] != node.facts.get(name) for name in facts.keys() - _VOLATILE_FACTS):
            self.changed_nodes.add(node.pk)

    def on_disconnected(self, node: Node, message: Message) -> None:
        """Record that a link was lost, or that another try to connect has failed."""
        connection = self.connections[node.pk]
        if connection.incarnation:
            connection.incarnation = ""
            connection.silent_since = time.monotonic()
            self.disconnected.add(node.pk)
            self._unsure.add(node.pk)
        if message.get("is_led"):
            # Another leader has the node. It is not silent, so it is neither fenced nor given up.
            connection.silent_since = math.inf
        else:
            connection.silent_since = min(connection.silent_since, time.monotonic())
        self._unsent.pop(node.pk, None)
        error = printable(message["message"])
        if error != connection.error:
            row = Node.objects.filter(pk=node.pk)
            row.update(connected=False, last_error=error, offered_key=message["offered_key"])
            log.warning("node %s is not connected: %s", node, error, extra={"node": node})
        connection.has_been_tried = True
        connection.error = error

    def has_tried_all_nodes(self) -> bool:
        """Return whether every node has either connected or failed to."""
        return all(self.connections[node_id].has_been_tried for node_id in self.disconnected)

    def silent_for(self, seconds: float) -> Iterator[int]:
        """Yield the ids of the nodes that have been silent this long under the present leader."""
        cutoff = time.monotonic() - seconds
        for node_id in self.disconnected:
            connection = self.connections[node_id]
            is_silent = connection.has_been_tried and not self._unhandled_welcomes[node_id]
            if is_silent and connection.silent_since <= cutoff:
                yield node_id

    def _send_harvest_rules(self, node: Node) -> None:
        """Send a workstation the rules for detecting its owner, unless it already has them."""
        connection = self.connections[node.pk]
        rules = node.harvest_rules
        if connection.incarnation and rules != connection.harvest_rules:
            connection.harvest_rules = rules
            connection.facts.pop("owner", None)
            self._unsure.add(node.pk)
            self.send_to_node(node.pk, {"type": "harvest", "rules": rules})

    def _send_ssh_rules(self, node: Node) -> None:
        """Send a node the rules for users' ssh, or withdraw them, if that changes anything."""
        connection = self.connections[node.pk]
        if connection.incarnation and self._site:
            rules = node_access.ssh_rules(node, self._site)
            if rules != connection.ssh_rules:
                connection.ssh_rules = rules
                connection.facts.pop("ssh_problem", None)
                self.send_to_node(node.pk, {"type": "ssh_rules", "rules": rules})

    # Availability

    def available(self, config: ClusterConfig) -> dict[int, Amounts]:
        """Return the facts of the nodes that can take jobs now, by node id."""
        if self._unsure:
            self._available = self._available.copy()  # A forecast may be using the old one.
            for node_id in self._unsure:
                connection = self.connections.get(node_id)
                if connection and _can_take_jobs(node_id, connection, config):
                    self._available[node_id] = connection.facts
                else:
                    self._available.pop(node_id, None)
            self._unsure.clear()
        return self._available

    def update_facts(self, node_id: int, facts: Message) -> None:
        """Record a routine report of a node's facts, and save them if that is due."""
        connection = self.connections[node_id]
        is_news = facts.get("ssh_problem") != connection.facts.get("ssh_problem")
        connection.facts.update(facts)
        is_due = time.monotonic() - connection.facts_saved_at > SAVE_FACTS_SECONDS
        if is_due or (is_news and "ssh_problem" in facts):
            self._save_facts(node_id)

    def publish_facts(self, node_id: int, facts: Message) -> None:
        """Record and save at once some facts that affect whether a node can take jobs."""
        self.connections[node_id].facts.update(facts)
        self._unsure.add(node_id)
        self._save_facts(node_id)

    def _save_facts(self, node_id: int) -> None:
        connection = self.connections[node_id]
        connection.facts_saved_at = time.monotonic()
        prepared_queries.run(_SAVE_FACTS, [json.dumps(connection.facts), node_id])

    def update_node(self, node_id: int, **values: object) -> None:
        """Change a node's row, in the scheduler's name."""
        if _update_with_audit(Node.objects.filter(pk=node_id), **values):
            self.changed_nodes.add(node_id)

    def drain(self, node_id: int, reason: str) -> None:
        """Drain a faulty node. A node that is already drained keeps its comment."""
        comment = printable(reason[:1].upper() + reason[1:])[:MAX_COMMENT_CHARACTERS]
        failed_check = reason.startswith(_FAILED_CHECK)
        row = Node.objects.filter(pk=node_id)
        values = {"comment": comment, "last_fault": comment, "failed_check": failed_check}
        if _update_with_audit(row.filter(drained=False), drained=True, **values):
            log.warning("node %s is drained: %s", row.get(), comment)
            self.changed_nodes.add(node_id)
        elif not failed_check and any(node.awaits_passing_check for node in row):
            # A passing check says nothing about this second fault, so that becomes the reason.
            self.update_node(node_id, **values)

    def resume_after_passed_check(self, node_id: int) -> None:
        """Resume a node, if its health check is still the only reason why it is drained."""
        if (node := Node.objects.get(pk=node_id)).awaits_passing_check:
            log.info("node %s has passed its health check again", node)
            self.update_node(node_id, drained=False, comment="", failed_check=False)

    def resume_after_full_disk(self, node_id: int) -> None:
        """Resume a node, if a full disk is still the reason why it is drained."""
        drained = Node.objects.filter(pk=node_id, drained=True, comment__endswith=DISK_FULL_SUFFIX)
        if _update_with_audit(drained, drained=False, comment=""):
            log.info("node %s has disk space again", Node.objects.get(pk=node_id))
            self.changed_nodes.add(node_id)

    def add_stray(self, node_id: int, attempt_id: int) -> None:
        """Record that a node may still be running an attempt that the scheduler has ended."""
        if connection := self.connections.get(node_id):
            connection.strays.add(attempt_id)
            self._unsure.add(node_id)

    def remove_stray(self, node_id: int, attempt_id: int) -> None:
        """Record that a node has reported the end of such an attempt."""
        strays = self.connections[node_id].strays
        if attempt_id in strays:
            strays.remove(attempt_id)
            self._unsure.add(node_id)

    # Messages

    def receive(self) -> Iterator[tuple[int, Message]]:
        """Yield the new messages, each with its node's id. Call `mark_handled` for each in turn."""
        for node_id, message in self.links.messages():
            if message["type"] == "welcome":
                self._unhandled_welcomes[node_id] += 1
            yield node_id, message

    def mark_handled(self, node_id: int, message: Message) -> None:
        if message["type"] == "welcome":
            self._unhandled_welcomes[node_id] -= 1

    def send_to_node(self, node_id: int, *messages: Message) -> None:
        """Buffer messages for a node until `flush`."""
        self._unsent[node_id] += messages

    def send_to_job_nodes(self, attempt: Attempt, *messages: Message) -> None:
        """Buffer the same messages for each of an attempt's nodes."""
        for node_id in attempt.node_ids:
            self.send_to_node(node_id, *messages)

    def send_desired_state(self, attempt: Attempt) -> None:
        """Buffer the messages that stop, suspend or resume an attempt, or set its walltime."""
        self.send_to_job_nodes(attempt, *launch_requests.desired_state_messages(attempt))

    def flush(self) -> None:
        """Send the buffered messages. Call it only after the pass has committed.

        Messages are dropped if the node has a new connection that no pass has seen yet. They are
        meant for the old one, and a launch would make the new one's list of attempts untrue.
        """
        for node_id, messages in self._unsent.items():
            if self._unhandled_welcomes[node_id]:
                continue
            # `forget` goes last, so that no start waits while the agent deletes old results.
            messages.sort(key=lambda message: message["type"] == "forget")
            self.links.send(node_id, messages)
        self._unsent.clear()


def _can_take_jobs(node_id: int, connection: NodeConnection, config: ClusterConfig) -> bool:
    if not connection.incarnation or node_id not in config.cluster.sizes:
        return False
    node = config.nodes[node_id]
    if connection.strays and node.total_gpus:  # The strays may still hold the GPUs.
        return False
    return not node.unavailable_reason(connection.facts)
