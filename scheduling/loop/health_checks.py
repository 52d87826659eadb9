"""Asks nodes to run the site's health check, like Slurm's HealthCheckProgram, and to check disks.

A node that has connected or been resumed, or whose check has changed, takes no jobs until the check
has passed. After that it is checked at intervals. The agent reports a failed check with a reason to
drain the node. A node that was drained for a full disk is resumed once it reports free space.
"""

import math
import secrets
import time
from collections import defaultdict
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
    requested_at: float = -math.inf
    disk_requested_at: float = -math.inf


class HealthChecker:
    """Requests checks when they are due, and marks nodes as `unchecked` until they pass."""

    def __init__(self, node_manager: NodeManager, config: ClusterConfig) -> None:
        self.node_manager = node_manager
        self._health: defaultdict[int, _NodeHealth] = defaultdict(_NodeHealth)  # By node id.
        self.apply_config(config)

    def apply_config(self, config: ClusterConfig) -> None:
        """Have the next pass reconsider every node under a new cluster config."""
        self._next_poll_at = 0.0
        self._nodes_with_full_disks = [
            node
            for node in config.nodes.values()
            if node.drained and node.comment.endswith(DISK_FULL_SUFFIX)
        ]
        for node_id in self._health.keys() - config.nodes.keys():
            del self._health[node_id]

    def on_connected(self, node_id: int) -> None:
        """Have a newly connected node checked afresh."""
        self._health[node_id] = _NodeHealth()
        self._next_poll_at = 0

    def on_check_passed(self, node_id: int, check_id: str) -> None:
        """Let a node take jobs, unless the reply is to a check that has since been replaced."""
        health = self._health[node_id]
        if check_id == health.check_id:
            health.has_passed = True
            self._mark_unchecked(node_id, False)

    def request_due_checks(self, config: ClusterConfig) -> None:
        """Send the checks that are due. Call it before jobs start, since it marks nodes too."""
        now = time.monotonic()
        for node in self._nodes_with_full_disks:
            self._request_disk_check(node, now)
        if now < self._next_poll_at:
            return
        self._next_poll_at = now + POLL_SECONDS if config.site.health_check else math.inf
        for node_id, connection in self.node_manager.connections.items():
            if connection.incarnation:
                self._request_health_check(config.nodes[node_id], config, now)

    def unchecked_nodes(self, config: ClusterConfig) -> frozenset[int]:
        """Return the ids of the nodes in service that take no jobs until their check passes."""
        if not config.site.health_check:
            return frozenset()
        pending = frozenset(
            node_id
            for node_id, health in self._health.items()
            if health.command and not health.has_passed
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
        command = site.health_check if needs_check and not node.drained else ""
        if command != health.command:
            health.command = command
            health.check_id = secrets.token_hex(8)
            health.has_passed = False
            health.requested_at = -math.inf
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
