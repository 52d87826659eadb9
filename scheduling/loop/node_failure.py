"""Decides when a silent node has failed, so that its jobs are treated as lost.

A node has failed once it has been silent for the site's grace time and, if the site has a `fence`
command, that command has succeeded for the node. While most of a large site is silent, the fault is
more likely the controller's, so only drained nodes count as failed.
"""

import logging
import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

from nodes.models import Node
from scheduling.config.cluster_config import ClusterConfig
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.node_manager import NodeManager

log = logging.getLogger(__name__)
MIN_NODES_FOR_MASS_OUTAGE = 8  # Counting only the nodes in service.
FENCE_RETRY_SECONDS = 60


class _FenceCommand(NamedTuple):
    """A run of the site's fence command for one node."""

    process: "subprocess.Popen[bytes]"
    started_at: float


class NodeFailureDetector:
    """Watches the silent nodes that have jobs, and fences them without blocking the loop."""

    def __init__(self, active_jobs: ActiveJobs, node_manager: NodeManager) -> None:
        self.active_jobs = active_jobs
        self.node_manager = node_manager
        self._fence_commands: dict[int, _FenceCommand] = {}  # By node id.
        self._retry_at: dict[int, float] = {}  # By node id, after a fence command has failed.
        self._was_mass_outage = False

    def find_failed_nodes(self, config: ClusterConfig) -> list[int]:
        """Return the ids of the failed nodes that have jobs, and start fencing any that need it."""
        silent = self.node_manager.silent_for(config.site.node_grace_seconds)
        runs_on_host = self.active_jobs.resource_map.on_host
        overdue = {node_id for node_id in silent if runs_on_host.get(node_id)}
        if not overdue:
            self._was_mass_outage = False
        elif self._is_mass_outage(config):
            overdue = {node_id for node_id in overdue if config.nodes[node_id].drained}
        for node_id in self._fence_commands.keys() - overdue:  # It came back during its fencing.
            if self._fence_commands[node_id].process.poll() is not None:
                del self._fence_commands[node_id]
        if not config.site.fence:
            return sorted(overdue)
        return [pk for pk in sorted(overdue) if self._poll_fence(config.nodes[pk], config)]

    def _is_mass_outage(self, config: ClusterConfig) -> bool:
        """Return whether most of a large site is silent, and log the start of such an outage.

        The fault is then more likely with the controller or its network than with the nodes.
        """
        in_service = [node_id for node_id, node in config.nodes.items() if not node.drained]
        total = len(in_service)
        silent = len(self.node_manager.disconnected.intersection(in_service))
        is_outage = total >= MIN_NODES_FOR_MASS_OUTAGE and silent > total / 2
        if is_outage and not self._was_mass_outage:
            log.warning("%d of %d nodes are silent, so no job is given up", silent, total)
        self._was_mass_outage = is_outage
        return is_outage

    def _poll_fence(self, node: Node, config: ClusterConfig) -> bool:
        """Start or check a node's fence command, and return whether it has succeeded."""
        now = time.monotonic()
        command = self._fence_commands.get(node.pk)
        if not command:
            if now >= self._retry_at.get(node.pk, 0):
                process = _start_fence_command(config.site.fence, node)
                self._fence_commands[node.pk] = _FenceCommand(process, now)
            return False
        status = command.process.poll()
        if status is None:
            if now - command.started_at > config.site.script_time_limit_seconds:
                with suppress(OSError):
                    os.killpg(command.process.pid, signal.SIGKILL)
            return False
        del self._fence_commands[node.pk]
        if status != 0:
            self._retry_at[node.pk] = now + FENCE_RETRY_SECONDS
            problem = f"the fence command failed with status {status}, so its jobs are kept"
            Node.objects.filter(pk=node.pk).update(last_error=problem)
            log.error("node %s: %s", node, problem)
        return status == 0


def _start_fence_command(command: str, node: Node) -> "subprocess.Popen[bytes]":
    log.warning("fencing node %s", node)
    # Fairway's own variables hold the passwords of the database and the mail server.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("FAIRWAY_")
    }
    return subprocess.Popen(
        ["/bin/sh", "-c", command],
        env={**environment, "FAIRWAY_NODE": node.name},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
