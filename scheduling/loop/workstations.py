"""Suspends jobs on a harvested workstation while its owner is back, and moves them if that lasts.

The agent suspends its own part of a job at once. This module records the suspension, and extends it
to the job's other nodes.
"""

from scheduling import planner_input
from scheduling.lifecycle import migration, suspension
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt
from scheduling.planner.errors import handling


def yield_to_owners(
    changes: JobChangeSet, active_jobs: ActiveJobs, node_manager: NodeManager
) -> None:
    """Suspend, resume or move each attempt on workstations, to match their owners' activity."""
    for attempt in list(active_jobs.harvesting.values()):
        if not attempt.pk or attempt.stop_cause:
            continue
        with handling(attempt.job_id, planner_input.run_key(attempt)):
            if _update_attempt(changes, attempt, node_manager):
                changes.mark_dirty(attempt.job, attempt, attempt.task)
                active_jobs.put_attempt(attempt, changes.now)
                node_manager.send_desired_state(attempt)


def _update_attempt(changes: JobChangeSet, attempt: Attempt, node_manager: NodeManager) -> bool:
    """Apply the owners' activity to one attempt, and return whether the attempt changed.

    The attempt is not resumed while any of its workstations has yet to report on its owner.
    """
    nodes = changes.config.nodes
    facts = {
        nodes[node_id].name: node_manager.connections[node_id].facts
        for node_id in attempt.node_ids
        if node_id in nodes and nodes[node_id].harvest
    }
    owner_states = {name: facts[name].get("owner") for name in facts}
    for name, state in owner_states.items():
        if state == "staying":
            text = f"Moved from {name}, as {facts[name]['owner_sign']}"
            migration.move(changes, attempt.task, text, avoid=())
            return True
    for name, state in owner_states.items():
        if state == "back":
            if attempt.displaced:
                return False
            text = f"Suspended on {name}, as {facts[name]['owner_sign']}"
            suspension.suspend(changes, attempt.task, text, displaced=True)
            return True
    if attempt.displaced and None not in owner_states.values():
        suspension.unsuspend(changes, attempt.task, displaced=False)
        return True
    return False
