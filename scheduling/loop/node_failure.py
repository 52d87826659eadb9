"""When a silent node's jobs are given up for lost."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from nodes.models import Node
from scheduling.config.cluster_config import ClusterConfig
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.node_manager import NodeManager

log = logging.getLogger(__name__)
LARGE_SITE = 8  # Nodes in service.
FENCE_RETRY_SECONDS = 60


class _Fencing(NamedTuple):
    process: "subprocess.Popen[bytes]"
    began: float


class NodeFailureDetector:
    def __init__(self, active_jobs: ActiveJobs, node_manager: NodeManager) -> None:
        self.active_jobs, self.node_manager = active_jobs, node_manager
        self._fencings: dict[int, _Fencing] = {}
        self._retry_at: dict[int, float] = {}
        self._is_holding_back = False

    def nodes(self, config: ClusterConfig) -> Iterator[int]:
        """Those that have been silent for the grace time and, if the site can, been fenced."""
        overdue = set(self.node_manager.silent_for(config.site.node_grace_seconds))
        overdue = {node for node in overdue if self.active_jobs.resource_map.on_host.get(node)}
        if self._holds_back(config, bool(overdue)):
            overdue = {node for node in overdue if config.nodes[node].drained}
        for node in [node for node in self._fencings if node not in overdue]:
            if self._fencings[node].process.poll() is not None:  # It came back meanwhile.
                del self._fencings[node]
        for node in sorted(overdue):
            if not config.site.fence or self._is_fenced(config.nodes[node], config):
                yield node

    def _holds_back(self, config: ClusterConfig, matters: bool) -> bool:
        """If most of a large site is silent, the fault is more likely here than on the nodes."""
        nodes = [pk for pk, node in config.nodes.items() if not node.drained] if matters else []
        silent = sum(not self.node_manager.contacts[pk].incarnation for pk in nodes)
        holds = len(nodes) >= LARGE_SITE and silent > len(nodes) / 2
        if holds and not self._is_holding_back:
            log.warning("%d of %d nodes are silent, so no job is given up", silent, len(nodes))
        self._is_holding_back = holds
        return holds

    def _is_fenced(self, node: Node, config: ClusterConfig) -> bool:
        now = time.monotonic()
        if not (fencing := self._fencings.get(node.pk)):
            if now >= self._retry_at.get(node.pk, 0):
                self._fencings[node.pk] = _Fencing(_start(config.site.fence, node), now)
            return False
        if (status := fencing.process.poll()) is None:
            if now - fencing.began > config.site.script_time_limit_seconds:
                with suppress(OSError):
                    os.killpg(fencing.process.pid, signal.SIGKILL)
            return False
        del self._fencings[node.pk]
        if status:
            self._retry_at[node.pk] = now + FENCE_RETRY_SECONDS
            problem = f"the fence command failed with status {status}, so its jobs are kept"
            Node.objects.filter(pk=node.pk).update(last_error=problem)
            log.error("node %s: %s", node, problem)
        return not status


def _start(command: str, node: Node) -> "subprocess.Popen[bytes]":
    log.warning("fencing node %s", node)
    # Fairway's own variables hold the passwords of the database and the mail server.
    environment = {n: value for n, value in os.environ.items() if not n.startswith("FAIRWAY_")}
    return subprocess.Popen(
        ["/bin/sh", "-c", command],
        env={**environment, "FAIRWAY_NODE": node.name},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
