"""The loop's side of the nodes: their links, their condition, and what is to be said to them."""

import json
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from django.db.models import QuerySet

from nodes.agent.protocol import UNTIL_DISK_SPACE, Message
from nodes.control.links import Links
from nodes.models import Node
from scheduling.config import audit
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import printable
from scheduling.db import prepared_queries
from scheduling.models import Attempt
from scheduling.planner.cluster import Amounts

log = logging.getLogger(__name__)
_CHANGING = {"load", "mem_free", "swap_free"}
_SAVE_FACTS = f"UPDATE {Node._meta.db_table} SET facts = %s WHERE id = %s"
LOAD_SECONDS = 30
ROOM_SECONDS = 4  # Between looks at a full disk: once in each of the leader's heartbeats.


@dataclass
class NodeConnection:
    incarnation: str = ""  # Empty while the node is not connected.
    facts: Message = field(default_factory=dict)
    silent_since: float = field(default_factory=lambda: time.monotonic())
    tried: bool = False
    error: str = ""
    saved_at: float = 0
    check: str = ""  # The health check that it must pass; empty while it takes no jobs anyway.
    check_id: str = ""  # A pass counts only if its check was asked for with this.
    has_passed: bool = False
    checked_at: float = -math.inf
    harvest_rules: Message | None = field(default_factory=dict)  # As last sent; empty until then.
    looked_at: float = -math.inf
    strays: set[int] = field(default_factory=set)  # Attempts being stopped that are not ours.


def _set(nodes: QuerySet[Node], **values: object) -> int:
    with audit.through("scheduler", lambda: audit.SYSTEM_ACTOR):
        return audit.update(nodes, **values)


class NodeManager:
    def __init__(self, links: Links) -> None:
        self.links = links
        self.contacts: dict[int, NodeConnection] = {}
        self._unsent: defaultdict[int, list[Message]] = defaultdict(list)
        self.unconnected: set[int] = set()
        self._has_changed = False
        self._available: dict[int, Amounts] | None = None  # Until a node's condition changes.
        self._full: list[Node] = []
        self._check_at = 0.0
        Node.objects.update(connected=False)

    def follow(self, config: ClusterConfig) -> None:
        """Keep a link to each of the site's nodes."""
        closed = self.links.keep({pk: n.target(config.site.key) for pk, n in config.nodes.items()})
        Node.objects.filter(pk__in=closed).update(connected=False)
        kept = {pk: contact for pk, contact in self.contacts.items() if pk not in closed}
        self.contacts = {pk: kept.get(pk) or NodeConnection() for pk in config.nodes}
        self.unconnected = {pk for pk, contact in self.contacts.items() if not contact.incarnation}
        self._full = [
            n for n in config.nodes.values() if n.drained and n.comment.endswith(UNTIL_DISK_SPACE)
        ]
        self._available, self._check_at = None, 0
        for node in config.nodes.values():
            self._set_harvest(node)

    def _set_harvest(self, node: Node) -> None:
        contact, rules = self.contacts[node.pk], node.harvest_rules
        if contact.incarnation and rules != contact.harvest_rules:
            contact.harvest_rules = rules
            contact.facts.pop("owner", None)
            self.send_to_node(node.pk, {"type": "harvest", "rules": rules})

    def welcomed(self, node: Node, message: Message) -> None:
        facts = message["facts"]
        self.contacts[node.pk] = NodeConnection(message["incarnation"], facts, tried=True)
        self.unconnected.discard(node.pk)
        self._available, self._check_at = None, 0
        changes = {"connected": True, "facts": facts, "last_error": "", "offered_key": ""}
        Node.objects.filter(pk=node.pk).update(**changes)
        log.info("node %s is connected", node, extra={"node": node})
        self._set_harvest(node)
        if any(facts[name] != node.facts.get(name) for name in facts.keys() - _CHANGING):
            self._has_changed = True

    def changed_a_node(self) -> bool:
        """Whether, since the last call, a node has become other than the site's view has it."""
        found, self._has_changed = self._has_changed, False
        return found

    def drain(self, node_id: int, why: str) -> None:
        comment = printable(why[:1].upper() + why[1:])[:300]
        in_service = Node.objects.filter(pk=node_id, drained=False)
        if _set(in_service, drained=True, comment=comment, last_fault=comment):
            log.warning("node %s is drained: %s", Node.objects.get(pk=node_id), comment)
            self._has_changed = True

    def has_room(self, node_id: int) -> None:
        waiting = Node.objects.filter(pk=node_id, drained=True, comment__endswith=UNTIL_DISK_SPACE)
        if _set(waiting, drained=False, comment=""):
            log.info("node %s has room again", Node.objects.get(pk=node_id))
            self._has_changed = True

    def _look_for_room(self, now: float) -> None:
        for node in self._full:
            contact = self.contacts[node.pk]
            if contact.incarnation and now - contact.looked_at >= ROOM_SECONDS:
                contact.looked_at = now
                self.send_to_node(node.pk, {"type": "look", "scratch": node.scratch})

    def check_health(self, config: ClusterConfig) -> None:
        """Call before jobs are started. A node that has connected or been resumed, or whose check
        has changed, takes none until it has passed. After that it is checked at intervals."""
        site, now = config.site, time.monotonic()
        self._look_for_room(now)
        if now < self._check_at:
            return
        self._check_at = now + 1 if site.health_check else math.inf
        for pk, contact in self.contacts.items():
            if not contact.incarnation:
                continue
            node = config.nodes[pk]
            command = site.health_check if node.cpus != 0 else ""
            if contact.check != (wanted := "" if node.drained else command):
                contact.check, contact.check_id = wanted, secrets.token_hex(8)
                contact.has_passed, contact.checked_at = False, -math.inf
            self._mark_unchecked(pk, bool(command) and not contact.has_passed)
            if wanted and now - contact.checked_at >= site.health_check_interval_seconds:
                contact.checked_at = now
                check = {"id": contact.check_id, "seconds": site.script_time_limit_seconds}
                variables = {"FAIRWAY_NODE": node.name}
                self.send_to_node(
                    pk, {"type": "check", "command": wanted, "variables": variables, **check}
                )

    def passed_check(self, node_id: int, check_id: str) -> None:
        if check_id == (contact := self.contacts[node_id]).check_id:
            contact.has_passed = True
            self._mark_unchecked(node_id, False)

    def _mark_unchecked(self, node_id: int, is_unchecked: bool) -> None:
        if self.contacts[node_id].facts.get("unchecked", False) != is_unchecked:
            self.learn(node_id, {"unchecked": is_unchecked})

    def unchecked(self, config: ClusterConfig) -> frozenset[int]:
        """The nodes in service that take no jobs until their health check has passed."""
        contacts = self.contacts.items() if config.site.health_check else ()
        return frozenset(pk for pk, c in contacts if c.incarnation and c.check and not c.has_passed)

    def lost_link(self, node: Node, message: Message) -> None:
        contact, error = self.contacts[node.pk], printable(message["message"])
        if contact.incarnation:
            contact.incarnation, contact.silent_since = "", time.monotonic()
            self.unconnected.add(node.pk)
            self._available = None
        if message.get("is_led"):  # It is not silent, so it is neither fenced nor given up.
            contact.silent_since = math.inf
        else:
            contact.silent_since = min(contact.silent_since, time.monotonic())
        self._unsent.pop(node.pk, None)
        if error != contact.error:
            changes = {
                "connected": False,
                "last_error": error,
                "offered_key": message["offered_key"],
            }
            Node.objects.filter(pk=node.pk).update(**changes)
            log.warning("node %s is not connected: %s", node, error, extra={"node": node})
        contact.tried, contact.error = True, error

    def heard(self, node_id: int, facts: Message) -> None:
        contact = self.contacts[node_id]
        contact.facts.update(facts)
        if time.monotonic() - contact.saved_at > LOAD_SECONDS:
            contact.saved_at = time.monotonic()
            prepared_queries.run(_SAVE_FACTS, [json.dumps(contact.facts), node_id])

    def learn(self, node_id: int, facts: Message) -> None:
        """Facts that others must see at once."""
        self.contacts[node_id].saved_at, self._available = -math.inf, None
        self.heard(node_id, facts)

    def add_stray(self, node_id: int, attempt: int) -> None:
        if contact := self.contacts.get(node_id):
            contact.strays.add(attempt)
            self._available = None

    def stray_ended(self, node_id: int, attempt: int) -> None:
        if attempt in (strays := self.contacts[node_id].strays):
            strays.remove(attempt)
            self._available = None

    def available(self, config: ClusterConfig) -> dict[int, Amounts]:
        if self._available is None:
            self._available = {
                pk: contact.facts
                for pk, contact in self.contacts.items()
                if contact.incarnation and pk in config.cluster.sizes
                if not config.nodes[pk].objection(contact.facts)
                if not (contact.strays and config.nodes[pk].total_gpus)  # They may hold its GPUs.
            }
        return self._available

    def silent_for(self, seconds: float) -> Iterator[int]:
        """The time counts only while this leader has been listening."""
        since = time.monotonic() - seconds
        for pk in self.unconnected:
            if (contact := self.contacts[pk]).tried and contact.silent_since <= since:
                yield pk

    def send_to_node(self, node_id: int, *messages: Message) -> None:
        """Kept until the pass has committed."""
        self._unsent[node_id] += messages

    def send_to_job_nodes(self, attempt: Attempt, *messages: Message) -> None:
        for node_id in attempt.node_ids:
            self.send_to_node(node_id, *messages)

    def flush(self) -> None:
        for node_id, messages in self._unsent.items():  # Tidying up can wait for the starts.
            self.links.send(node_id, sorted(messages, key=lambda said: said["type"] == "forget"))
        self._unsent.clear()
