"""Draining a node on which tasks keep failing to launch that then start on others.

A task that starts nowhere says nothing about nodes, so a bad path drains none. Nor does anything
that the job's owner could have arranged, such as a directory in one node's /tmp: the agent then
does not report that the node `lacks` something.
"""

import time
from collections import defaultdict
from typing import NamedTuple

from scheduling.config.cluster_config import ClusterConfig
from scheduling.lifecycle import launch_failures
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt

MIN_TASKS = 3
REMEMBERED_SECONDS = 86400
MAX_REMEMBERED = 50  # For each node.
NODES_FOR_EACH_DRAINED = 10
REASON = "Jobs that start on other nodes fail to launch here"
_LACKS = {
    "directory": "a directory is missing or does not answer, so check its mounts",
    "account": "a Unix account is missing",
    "program": "a shell or an interpreter is missing",
}


class _Failure(NamedTuple):
    """Of a task that has started since."""

    at: float
    user: int
    lacks: str
    failed_on: set[str]
    started_on: set[str]


class LaunchFailureDrainer:
    def __init__(self, node_manager: NodeManager) -> None:
        self.node_manager = node_manager
        self._failures: defaultdict[str, list[_Failure]] = defaultdict(list)
        self._drained: set[str] = set()  # Since the view was last read.
        self._view: ClusterConfig | None = None

    def note_start(self, attempt: Attempt, config: ClusterConfig) -> None:
        """Call before the task's failed launches are forgotten."""
        task, now = attempt.task, time.monotonic()
        if not task.failed_launches or not launch_failures.is_cautious(task):
            return
        if config is not self._view:
            self._view, self._drained = config, set()
        drained = self._drained | {node.name for node in config.nodes.values() if node.drained}
        started_on = set(attempt.node_names)
        failed_on = set(launch_failures.failed_nodes(task)) - started_on
        for name, lacks in {each["node"]: each["lacks"] for each in task.failed_launches}.items():
            if name in started_on or name in drained:  # It has been mended, or will have been.
                self._failures.pop(name, None)
            elif lacks in _LACKS:
                known = [f for f in self._failures[name] if now - f.at < REMEMBERED_SECONDS]
                known.append(_Failure(now, attempt.job.owner_id, lacks, failed_on, started_on))
                self._failures[name] = known[-MAX_REMEMBERED:]
                if _is_sick(known, others=len(config.hosts_of(attempt.queue)) - 1):
                    self._drain(name, f"{_LACKS[lacks]} (see job {attempt.job_id})", config)

    def _drain(self, name: str, why: str, config: ClusterConfig) -> None:
        """Many such nodes may differ by design, so only a few are drained. Tasks avoid the rest."""
        nodes = {node.name: node for node in config.nodes.values()}
        drained = {n for n, node in nodes.items() if node.drained and REASON in node.comment}
        most = max(len(nodes) // NODES_FOR_EACH_DRAINED, 1)
        if name in nodes and len(drained | self._drained | {name}) <= most:
            self.node_manager.drain(nodes[name].pk, f"{REASON}: {why}")
            self._drained.add(name)
            del self._failures[name]


def _is_sick(failures: list[_Failure], others: int) -> bool:
    """Whether the node is the exception among its queue's, and not the one that has the files."""
    failed_on = set().union(*(failure.failed_on for failure in failures))
    started_on = set().union(*(failure.started_on for failure in failures))
    if len(failures) < MIN_TASKS or len(failed_on) > max(len(started_on) - 1, 1):
        return False
    if len({failure.user for failure in failures}) > 1:
        return True
    # Nodes often differ in their programs, so one user's choice of interpreter proves nothing.
    telling = sum(failure.lacks != "program" for failure in failures)
    return telling >= MIN_TASKS and len(started_on) >= min(others, 2)
