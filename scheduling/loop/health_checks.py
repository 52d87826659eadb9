"""Asks nodes to run the site's health check, like Slurm's HealthCheckProgram, and to check disks.

A node that has connected or been resumed, or whose check has changed, takes no jobs until the check
has passed. After that it is checked at intervals. The agent reports a failed check with a reason to
drain the node. The checks then go on, if the site wants a node resumed when one passes. A node that
was drained for a full disk is resumed once it reports free space.
"""

import math
import secrets
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from nodes.agent.protocol import CHECK_DISK_SPACE, DISK_FULL_SUFFIX
from nodes.models import Node
from scheduling.config.cluster_config import ClusterConfig
from scheduling.loop.node_manager import NodeManager

POLL_SECONDS = 1  # Between searches for health checks that are due.
DISK_CHECK_SECONDS = 4  # A full disk is thus checked once in each of the leader's heartbeats.


@dataclass
class _NodeHealth:
    """The state of one node's checks since it connected. Times are monotonic."""

    command: str = ""  # The check that the node must pass. Empty while it takes no jobs anyway.
    check_id: str = ""  # A pass counts only if the agent's reply has this id.
    has_passed: bool = False
    is_recovering: bool = False  # The node is drained, and a pass resumes it.
    requested_at: float = -math.inf
    disk_requested_at: float = -math.inf


class HealthChecker:
    """Requests checks when they are due, and marks nodes as `unchecked` until they pass."""

    def __init__(self, node_manager: NodeManager, config: ClusterConfig) -> None:
        self.node_manager = node_manager
        self._health: defaultdict[int, _NodeHealth] = defaultdict(_NodeHealth)  # By node id.
        self._nodes_with_full_disks: dict[int, Node] = {}
        self._changed: set[int] = set()  # The nodes that the next pass must reconsider.
        self.apply_config(config)

    def apply_config(self, config: ClusterConfig, changed: Collection[int] | None = None) -> None:
        """Have the next pass reconsider the nodes that a new config has changed, or all of them."""
        if changed is None:
            self._next_poll_at = 0.0
            changed = {*config.nodes, *self._health, *self._nodes_with_full_disks}
        self._changed.update(changed)
        for node_id in changed:
            self._nodes_with_full_disks.pop(node_id, None)
            if not (node := config.nodes.get(node_id)):
                self._health.pop(node_id, None)
            elif node.drained and node.comment.endswith(DISK_FULL_SUFFIX):
                self._nodes_with_full_disks[node_id] = node

    def on_connected(self, node_id: int) -> None:
        """Have a newly connected node checked afresh."""
        self._health[node_id] = _NodeHealth()
        self._changed.add(node_id)

    def on_check_passed(self, node_id: int, check_id: str) -> None:
        """Let a node take jobs, unless the reply is to a check that has since been replaced."""
        health = self._health[node_id]
        if check_id == health.check_id:
            health.has_passed = True
            self._mark_unchecked(node_id, False)
            if health.is_recovering:
                health.is_recovering = False
                self.node_manager.resume_after_passed_check(node_id)

    def request_due_checks(self, config: ClusterConfig) -> None:
        """Send the checks that are due. Call it before jobs start, since it marks nodes too."""
        now = time.monotonic()
        for node in self._nodes_with_full_disks.values():
            self._request_disk_check(node, now)
        connections = self.node_manager.connections
        node_ids = sorted(self._changed)
        self._changed.clear()
        if now >= self._next_poll_at:
            self._next_poll_at = now + POLL_SECONDS if config.site.health_check else math.inf
            node_ids = list(connections)
        for node_id in node_ids:
            if node_id in connections and connections[node_id].incarnation:
                self._request_health_check(config.nodes[node_id], config, now)

    def unchecked_nodes(self, config: ClusterConfig) -> frozenset[int]:
        """Return the ids of the nodes in service that take no jobs until their check passes."""
        if not config.site.health_check:
            return frozenset()
        pending = frozenset(
            node_id
            for node_id, health in self._health.items()
            if health.command and not (health.has_passed or health.is_recovering)
        )
        return pending - self.node_manager.disconnected

    def _request_disk_check(self, node: Node, now: float) -> None:
        health = self._health[node.pk]
        is_connected = node.pk not in self.node_manager.disconnected
        if is_connected and now - health.disk_requested_at >= DISK_CHECK_SECONDS:
            health.disk_requested_at = now
            message = {"type": CHECK_DISK_SPACE, "scratch": node.scratch}
            self.node_manager.send_to_node(node.pk, message)

    def _request_health_check(self, node: Node, config: ClusterConfig, now: float) -> None:
        site = config.site
        health = self._health[node.pk]
        needs_check = bool(site.health_check) and node.cpus != 0  # With no cores it runs no jobs.
        is_recovering = site.health_check_resumes and node.awaits_passing_check
        command = site.health_check if needs_check and (is_recovering or not node.drained) else ""
        if command != health.command or is_recovering != health.is_recovering:
            has_just_failed = is_recovering and command == health.command
            health.command = command
            health.is_recovering = is_recovering
            health.check_id = secrets.token_hex(8)
            health.has_passed = False
            health.requested_at = now if has_just_failed else -math.inf
        self._mark_unchecked(node.pk, needs_check and not health.has_passed)
        if command and now - health.requested_at >= site.health_check_interval_seconds:
            health.requested_at = now
            message = {
                "type": "check",
                "command": command,
                "variables": {"FAIRWAY_NODE": node.name},
                "id": health.check_id,
                "seconds": site.script_time_limit_seconds,
            }
            self.node_manager.send_to_node(node.pk, message)

    def _mark_unchecked(self, node_id: int, is_unchecked: bool) -> None:
        if self.node_manager.connections[node_id].facts.get("unchecked", False) != is_unchecked:
            self.node_manager.publish_facts(node_id, {"unchecked": is_unchecked})
