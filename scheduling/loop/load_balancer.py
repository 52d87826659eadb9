"""Migrates tasks off nodes that stay overloaded.

Such a node takes no new job, and loses one task in each `overload_time`. No task is moved for this
reason twice, so none goes back and forth, even if it is itself the cause of the load.
"""

import logging
import time
from datetime import datetime

from nodes.models import Node
from scheduling import planner_input
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.states import State
from scheduling.lifecycle import migration
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt
from scheduling.planner.search import Search, Snapshot

log = logging.getLogger(__name__)
POLL_SECONDS = 2
MAX_SECONDS_AT_RISK = 3600  # The most work that a move may lose if its last checkpoint fails.
MAX_DESTINATION_LOAD = 0.75  # As a fraction of the site's `overload` threshold.


class LoadBalancer:
    """Compares each node's load with the site's `overload` threshold, if one is set."""

    def __init__(self, active_jobs: ActiveJobs, node_manager: NodeManager) -> None:
        self.active_jobs = active_jobs
        self.node_manager = node_manager
        self._next_move_at: dict[int, float] = {}  # For each node that is above the threshold.
        self._polled_at = 0.0

    def poll(self, changes: JobChangeSet) -> bool:
        """Move any tasks that are due, and return whether a node's `overloaded` mark changed."""
        site = changes.config.site
        now = time.monotonic()
        if not (site.overload or self._next_move_at) or now - self._polled_at < POLL_SECONDS:
            return False
        self._polled_at = now
        has_changed = False
        for node_id, node in changes.config.nodes.items():
            if not site.overload or self._load(node) <= site.overload:
                self._next_move_at.pop(node_id, None)
                has_changed |= self._mark_overloaded(node_id, False)
                continue
            move_at = self._next_move_at.setdefault(node_id, now + site.overload_seconds)
            if now >= move_at:
                self._next_move_at[node_id] = now + site.overload_seconds
                self._move_one_task(changes, node, site.overload)
                has_changed |= self._mark_overloaded(node_id, True)
        return has_changed

    def _mark_overloaded(self, node_id: int, is_overloaded: bool) -> bool:
        """Set a node's `overloaded` mark, and return whether that changed it."""
        if self.node_manager.connections[node_id].facts.get("overloaded", False) == is_overloaded:
            return False
        self.node_manager.publish_facts(node_id, {"overloaded": is_overloaded})
        return True

    def _load(self, node: Node) -> float:
        """Return a node's load average per core, and per job that may share a core."""
        connection = self.node_manager.connections[node.pk]
        if not connection.incarnation:
            return 0
        return float(connection.facts["load"] / connection.facts["cpus"] / node.jobs_per_core)

    def _move_one_task(self, changes: JobChangeSet, node: Node, threshold: float) -> None:
        """Move the task with the least work at risk, among those that fit on a quieter node."""
        config = changes.config
        destinations = {
            node_id: facts
            for node_id, facts in self.node_manager.available(config).items()
            if self._load(config.nodes[node_id]) < threshold * MAX_DESTINATION_LOAD
        }
        snapshot = Snapshot(self.active_jobs.resource_map, destinations)
        search = Search(snapshot, int(changes.now.timestamp()))
        avoided = [other.name for other in config.nodes.values() if other.pk not in destinations]
        movable = filter(_may_move, self.active_jobs.attempts_on_node(node.pk))
        for attempt in sorted(movable, key=lambda each: _seconds_at_risk(each, changes.now)):
            if not _fits_elsewhere(attempt, search, config):
                continue
            if _seconds_at_risk(attempt, changes.now) <= MAX_SECONDS_AT_RISK:
                attempt.task.balanced = True
                text = f"Moved from {node}, which is overloaded"
                migration.move(changes, attempt.task, text, avoided)
                self.active_jobs.put_attempt(attempt, changes.now)
                self.node_manager.send_desired_state(attempt)
                return
            if migration.checkpointing_of(attempt, config):
                # If this checkpoint succeeds, little will be at risk when the next move is due.
                migration.checkpoint().run(changes, attempt.task)


def _may_move(attempt: Attempt) -> bool:
    task = attempt.task
    if task.state != State.RUNNING or task.balanced or attempt.preempt_at:
        return False
    return attempt.job.spec.rerunnable and not attempt.job.spec.reservation


def _fits_elsewhere(attempt: Attempt, search: Search, config: ClusterConfig) -> bool:
    try:
        constraint = migration.constraint_of(attempt.task, config)
        job_class = planner_input.to_job_class(attempt.job, config, constraint)
        candidates = search.snapshot.usable(job_class.resolved)
        return any(search.fit_now(attempt.job_id, job_class, candidate) for candidate in candidates)
    except Exception:  # The task can stay where it is, so this need not end the pass.
        log.exception("cannot determine whether job %d could move", attempt.job_id)
        return False


def _seconds_at_risk(attempt: Attempt, now: datetime) -> float:
    """Return how long an attempt has worked since its last checkpoint, or else since its start."""
    return (now - (attempt.checkpointed_at or attempt.dispatched_at)).total_seconds()
