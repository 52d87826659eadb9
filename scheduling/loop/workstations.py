"""Harvested nodes: their jobs stand still while the owner is back, and leave if the owner stays.

The node suspends them by itself, at once. Here that is written down and carried to a job's other
nodes.
"""

from scheduling import picture
from scheduling.lifecycle import moving, suspension
from scheduling.lifecycle.batch import Batch
from scheduling.loop import orders
from scheduling.loop.fleet import Fleet
from scheduling.loop.live import Live
from scheduling.models import Attempt
from scheduling.planner.errors import handling


def follow_owners(batch: Batch, live: Live, fleet: Fleet) -> None:
    for attempt in [a for a in live.harvesting.values() if a.pk and not a.stop_cause]:
        with handling(attempt.job_id, picture.key_of(attempt)):
            if _follow(batch, attempt, fleet):
                batch.touch(attempt.job, attempt, attempt.task)
                live.book(attempt, batch.now)
                fleet.tell(attempt, *orders.standing(attempt))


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
        moving.move(batch, task, why, avoid=())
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
