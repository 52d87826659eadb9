"""Moving work off nodes that stay overloaded.

Such a node takes no new job, and gives up one task for each `overload_time`. No task is moved for
this reason twice, so none goes back and forth, even if it is the cause of the load itself.
"""

import logging
import time

from nodes.models import Node
from scheduling import planner_input
from scheduling.config.cluster_config import SiteView
from scheduling.core.states import State
from scheduling.execution import launch_requests
from scheduling.lifecycle import migration
from scheduling.lifecycle.change_set import Batch
from scheduling.loop.active_jobs import Live
from scheduling.loop.node_manager import Fleet
from scheduling.models import Attempt
from scheduling.planner.search import Search, Snapshot

log = logging.getLogger(__name__)
LOOK_SECONDS = 2
MOST_SECONDS_AT_RISK = 3600  # Of work that a move would lose if its last checkpoint failed.


class Balancer:
    def __init__(self, live: Live, fleet: Fleet) -> None:
        self.live, self.fleet = live, fleet
        self._due: dict[int, float] = {}
        self._looked_at = 0.0

    def tend(self, batch: Batch) -> bool:
        """Returns whether a node has become overloaded, or ceased to be."""
        site, now, changed = batch.view.site, time.monotonic(), False
        if not (site.overload or self._due) or now - self._looked_at < LOOK_SECONDS:
            return False
        self._looked_at = now
        for pk, node in batch.view.nodes.items():
            is_marked = self.fleet.contacts[pk].facts.get("overloaded", False)
            if not site.overload or self._load(node) <= site.overload:
                self._due.pop(pk, None)
                is_overloaded = False
            elif is_overloaded := now >= self._due.setdefault(pk, now + site.overload_seconds):
                self._due[pk] = now + site.overload_seconds
                self._relieve(batch, node, site.overload)
            else:
                continue
            if is_overloaded != is_marked:
                self.fleet.learn(pk, {"overloaded": is_overloaded})
                changed = True
        return changed

    def _load(self, node: Node) -> float:
        """For each core, and for each of the jobs that may share one."""
        contact = self.fleet.contacts[node.pk]
        if not contact.incarnation:
            return 0
        return float(contact.facts["load"] / contact.facts["cpus"] / node.jobs_per_core)

    def _relieve(self, batch: Batch, node: Node, overload: float) -> None:
        view = batch.view
        calm = {
            pk: facts
            for pk, facts in self.fleet.available(view).items()
            if self._load(view.nodes[pk]) < overload * 0.75
        }
        search = Search(Snapshot(self.live.board, calm), int(batch.now.timestamp()))
        busy = [other.name for pk, other in view.nodes.items() if pk not in calm]
        candidates = filter(_may_move, self.live.on_node(node.pk))
        for attempt in sorted(candidates, key=lambda attempt: _at_risk(attempt, batch)):
            if not _fits_elsewhere(attempt, search, view):
                continue
            if _at_risk(attempt, batch) <= MOST_SECONDS_AT_RISK:
                attempt.task.balanced = True
                migration.move(batch, attempt.task, f"Moved from {node}, which is overloaded", busy)
                self.live.book(attempt, batch.now)
                self.fleet.tell(attempt, *launch_requests.standing(attempt))
                return
            if migration.checkpointing_of(attempt, view):  # If that works, it may move next time.
                migration.checkpoint().run(batch, attempt.task)


def _fits_elsewhere(attempt: Attempt, search: Search, view: SiteView) -> bool:
    try:
        kind = planner_input.kind_of(attempt.job, view, migration.way_of(attempt.task, view))
        choices = search.snapshot.usable(kind.need)
        return any(search.at_once(attempt.job_id, kind, choice) for choice in choices)
    except Exception:  # It can stay where it is.
        log.exception("cannot tell whether job %d could move", attempt.job_id)
        return False


def _may_move(attempt: Attempt) -> bool:
    spec, task = attempt.job.spec, attempt.task
    is_settled = task.state == State.RUNNING and not (task.balanced or attempt.preempt_at)
    return is_settled and spec.rerunnable and not spec.reservation


def _at_risk(attempt: Attempt, batch: Batch) -> float:
    return (batch.now - (attempt.checkpointed_at or attempt.dispatched_at)).total_seconds()
