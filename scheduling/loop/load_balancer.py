"""Moving work off nodes that stay overloaded.

Such a node takes no new job, and gives up one task for each `overload_time`. No task is moved for
this reason twice, so none goes back and forth, even if it is the cause of the load itself.
"""

import logging
import time

from nodes.models import Node
from scheduling import planner_input
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.states import State
from scheduling.execution import launch_requests
from scheduling.lifecycle import migration
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt
from scheduling.planner.search import Search, Snapshot

log = logging.getLogger(__name__)
POLL_SECONDS = 2
MAX_SECONDS_AT_RISK = 3600  # Of work that a move would lose if its last checkpoint failed.


class LoadBalancer:
    def __init__(self, active_jobs: ActiveJobs, node_manager: NodeManager) -> None:
        self.active_jobs, self.node_manager = active_jobs, node_manager
        self._due: dict[int, float] = {}
        self._looked_at = 0.0

    def poll(self, changes: JobChangeSet) -> bool:
        """Returns whether a node has become overloaded, or ceased to be."""
        site, now, changed = changes.config.site, time.monotonic(), False
        if not (site.overload or self._due) or now - self._looked_at < POLL_SECONDS:
            return False
        self._looked_at = now
        for pk, node in changes.config.nodes.items():
            is_marked = self.node_manager.contacts[pk].facts.get("overloaded", False)
            if not site.overload or self._load(node) <= site.overload:
                self._due.pop(pk, None)
                is_overloaded = False
            elif is_overloaded := now >= self._due.setdefault(pk, now + site.overload_seconds):
                self._due[pk] = now + site.overload_seconds
                self._relieve(changes, node, site.overload)
            else:
                continue
            if is_overloaded != is_marked:
                self.node_manager.learn(pk, {"overloaded": is_overloaded})
                changed = True
        return changed

    def _load(self, node: Node) -> float:
        """For each core, and for each of the jobs that may share one."""
        contact = self.node_manager.contacts[node.pk]
        if not contact.incarnation:
            return 0
        return float(contact.facts["load"] / contact.facts["cpus"] / node.jobs_per_core)

    def _relieve(self, changes: JobChangeSet, node: Node, overload: float) -> None:
        config = changes.config
        calm = {
            pk: facts
            for pk, facts in self.node_manager.available(config).items()
            if self._load(config.nodes[pk]) < overload * 0.75
        }
        search = Search(Snapshot(self.active_jobs.resource_map, calm), int(changes.now.timestamp()))
        busy = [other.name for pk, other in config.nodes.items() if pk not in calm]
        candidates = filter(_may_move, self.active_jobs.on_node(node.pk))
        for attempt in sorted(candidates, key=lambda attempt: _at_risk(attempt, changes)):
            if not _fits_elsewhere(attempt, search, config):
                continue
            if _at_risk(attempt, changes) <= MAX_SECONDS_AT_RISK:
                attempt.task.balanced = True
                migration.move(
                    changes, attempt.task, f"Moved from {node}, which is overloaded", busy
                )
                self.active_jobs.book(attempt, changes.now)
                self.node_manager.send_to_job_nodes(
                    attempt, *launch_requests.desired_state_messages(attempt)
                )
                return
            if migration.checkpointing_of(attempt, config):  # If that works, it may move next time.
                migration.checkpoint().run(changes, attempt.task)


def _fits_elsewhere(attempt: Attempt, search: Search, config: ClusterConfig) -> bool:
    try:
        job_class = planner_input.to_job_class(
            attempt.job, config, migration.constraint_of(attempt.task, config)
        )
        candidates = search.snapshot.usable(job_class.resolved)
        return any(search.fit_now(attempt.job_id, job_class, candidate) for candidate in candidates)
    except Exception:  # It can stay where it is.
        log.exception("cannot tell whether job %d could move", attempt.job_id)
        return False


def _may_move(attempt: Attempt) -> bool:
    spec, task = attempt.job.spec, attempt.task
    is_settled = task.state == State.RUNNING and not (task.balanced or attempt.preempt_at)
    return is_settled and spec.rerunnable and not spec.reservation


def _at_risk(attempt: Attempt, changes: JobChangeSet) -> float:
    return (changes.now - (attempt.checkpointed_at or attempt.dispatched_at)).total_seconds()
