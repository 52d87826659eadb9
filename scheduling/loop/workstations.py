"""Harvested nodes: their jobs stand still while the owner is back, and leave if the owner stays.

The node suspends them by itself, at once. Here that is written down and carried to a job's other
nodes.
"""

from scheduling import planner_input
from scheduling.execution import launch_requests
from scheduling.lifecycle import migration, suspension
from scheduling.lifecycle.change_set import Batch
from scheduling.loop.active_jobs import Live
from scheduling.loop.node_manager import Fleet
from scheduling.models import Attempt
from scheduling.planner.errors import handling


def follow_owners(batch: Batch, live: Live, fleet: Fleet) -> None:
    for attempt in [a for a in live.harvesting.values() if a.pk and not a.stop_cause]:
        with handling(attempt.job_id, planner_input.key_of(attempt)):
            if _follow(batch, attempt, fleet):
                batch.touch(attempt.job, attempt, attempt.task)
                live.book(attempt, batch.now)
                fleet.tell(attempt, *launch_requests.standing(attempt))


def _follow(batch: Batch, attempt: Attempt, fleet: Fleet) -> bool:
    """Returns whether anything changed. Of a node that is not connected nothing is assumed."""
    task, nodes = attempt.task, batch.view.nodes
    facts = {
        nodes[pk].name: fleet.contacts[pk].facts
        for pk in attempt.node_ids
        if pk in nodes and nodes[pk].harvest
    }
    states = {name: found.get("owner") for name, found in facts.items()}
    if taken := [name for name, state in states.items() if state == "staying"]:
        why = f"Moved from {taken[0]}, as {facts[taken[0]]['owner_sign']}"
        migration.move(batch, task, why, avoid=())
    elif taken := [name for name, state in states.items() if state == "back"]:
        if attempt.displaced:
            return False
        why = f"Suspended on {taken[0]}, as {facts[taken[0]]['owner_sign']}"
        suspension.impose(batch, task, why, displaced=True)
    elif attempt.displaced and None not in states.values():
        suspension.lift(batch, task, displaced=False)
    else:
        return False
    return True
