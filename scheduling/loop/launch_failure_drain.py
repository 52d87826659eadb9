"""Drains a node on which tasks keep failing to launch, when those tasks then start on other nodes.

A task that starts nowhere is no evidence against any node, so a mistyped path drains none. Nor does
anything that the job's owner could have arranged, such as a directory in one node's /tmp: the agent
then does not report that the node `lacks` something.
"""

import time
from collections import defaultdict
from typing import NamedTuple

from scheduling.config.cluster_config import ClusterConfig
from scheduling.lifecycle import launch_failures
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt

MIN_FAILED_TASKS = 3
FAILURE_EXPIRY_SECONDS = 86400
MAX_FAILURES_PER_NODE = 50
NODES_PER_DRAINED_NODE = 10  # At most one node in this many is drained for launch failures.
REASON = "Jobs that start on other nodes fail to launch here"
# The values of `lacks` in an agent's report, and how the drain reason describes each.
_LACKS = {
    "directory": "a directory is missing or does not answer, so check its mounts",
    "account": "a Unix account is missing",
    "program": "a shell or an interpreter is missing",
    "service": "its name service or its scratch directory does not answer",
}


class _Failure(NamedTuple):
    """A failed launch of a task that has since started on other nodes."""

    at: float
    user_id: int
    lacks: str
    failed_on: set[str]
    started_on: set[str]


class LaunchFailureDrainer:
    """Keeps each node's recent launch failures, and drains a node once they show it is faulty."""

    def __init__(self, node_manager: NodeManager) -> None:
        self.node_manager = node_manager
        self._failures: defaultdict[str, list[_Failure]] = defaultdict(list)  # By node name.
        self._config: ClusterConfig | None = None
        self._newly_drained: set[str] = set()  # The drains that `_config` does not show yet.

    def on_started(self, attempt: Attempt, config: ClusterConfig) -> None:
        """Count a task's failed launches against their nodes. Call it before they are cleared."""
        task = attempt.task
        if not task.failed_launches or not launch_failures.is_cautious(task):
            return
        if config is not self._config:
            self._config = config
            self._newly_drained = set()
        now = time.monotonic()
        drained = {node.name for node in config.nodes.values() if node.drained}
        drained |= self._newly_drained
        started_on = set(attempt.node_names)
        failed_on = set(launch_failures.failed_nodes(task)) - started_on
        lacks_by_node = {launch["node"]: launch["lacks"] for launch in task.failed_launches}
        for name, lacks in lacks_by_node.items():
            if name in started_on or name in drained:  # It is repaired, or will be when resumed.
                self._failures.pop(name, None)
            elif lacks in _LACKS:
                failures = [f for f in self._failures[name] if now - f.at < FAILURE_EXPIRY_SECONDS]
                failures.append(_Failure(now, attempt.job.owner_id, lacks, failed_on, started_on))
                self._failures[name] = failures[-MAX_FAILURES_PER_NODE:]
                if _is_faulty(failures, other_node_count=len(config.hosts_of(attempt.queue)) - 1):
                    self._drain(name, f"{_LACKS[lacks]} (see job {attempt.job_id})", config)

    def _drain(self, name: str, detail: str, config: ClusterConfig) -> None:
        """Drain a node, unless too many have been drained for this reason.

        If many nodes fail, they may differ by design. Tasks still avoid nodes where they failed.
        """
        nodes = {node.name: node for node in config.nodes.values()}
        drained = {node.name for node in nodes.values() if node.drained and REASON in node.comment}
        max_drained = max(len(nodes) // NODES_PER_DRAINED_NODE, 1)
        if name in nodes and len(drained | self._newly_drained | {name}) <= max_drained:
            self.node_manager.drain(nodes[name].pk, f"{REASON}: {detail}")
            self._newly_drained.add(name)
            del self._failures[name]


def _is_faulty(failures: list[_Failure], other_node_count: int) -> bool:
    """Return whether a node's failures make it the exception among the nodes of its queue.

    It is not if the tasks fail on most nodes, as when only one node has the files that they need.
    """
    failed_on = set().union(*(failure.failed_on for failure in failures))
    started_on = set().union(*(failure.started_on for failure in failures))
    if len(failures) < MIN_FAILED_TASKS or len(failed_on) > max(len(started_on) - 1, 1):
        return False
    if len({failure.user_id for failure in failures}) > 1:
        return True
    # Nodes often differ in their programs, so one user's choice of interpreter proves nothing.
    significant = [failure for failure in failures if failure.lacks != "program"]
    return len(significant) >= MIN_FAILED_TASKS and len(started_on) >= min(other_node_count, 2)
