"""Harvested nodes: their jobs stand still while the owner is back, and leave if the owner stays.

The node suspends them by itself, at once. Here that is written down and carried to a job's other
nodes.
"""

from scheduling import planner_input
from scheduling.execution import launch_requests
from scheduling.lifecycle import migration, suspension
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Attempt
from scheduling.planner.errors import handling


def follow_owners(
    changes: JobChangeSet, active_jobs: ActiveJobs, node_manager: NodeManager
) -> None:
    for attempt in [a for a in active_jobs.harvesting.values() if a.pk and not a.stop_cause]:
        with handling(attempt.job_id, planner_input.run_key(attempt)):
            if _follow(changes, attempt, node_manager):
                changes.mark_dirty(attempt.job, attempt, attempt.task)
                active_jobs.book(attempt, changes.now)
                node_manager.send_to_job_nodes(
                    attempt, *launch_requests.desired_state_messages(attempt)
                )


def _follow(changes: JobChangeSet, attempt: Attempt, node_manager: NodeManager) -> bool:
    """Returns whether anything changed. Of a node that is not connected nothing is assumed."""
    task, nodes = attempt.task, changes.config.nodes
    facts = {
        nodes[pk].name: node_manager.contacts[pk].facts
        for pk in attempt.node_ids
        if pk in nodes and nodes[pk].harvest
    }
    states = {name: found.get("owner") for name, found in facts.items()}
    if taken := [name for name, state in states.items() if state == "staying"]:
        why = f"Moved from {taken[0]}, as {facts[taken[0]]['owner_sign']}"
        migration.move(changes, task, why, avoid=())
    elif taken := [name for name, state in states.items() if state == "back"]:
        if attempt.displaced:
            return False
        why = f"Suspended on {taken[0]}, as {facts[taken[0]]['owner_sign']}"
        suspension.impose(changes, task, why, displaced=True)
    elif attempt.displaced and None not in states.values():
        suspension.lift(changes, task, displaced=False)
    else:
        return False
    return True
