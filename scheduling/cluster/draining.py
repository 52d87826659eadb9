"""Taking nodes out of service, for a while or for good, and bringing them back."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from django.contrib.auth.models import User
from django.utils import timezone

from nodes.models import Node
from scheduling.config import audit, cluster_config
from scheduling.config.settings_log import Part
from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.db import slices
from scheduling.db.locking import scheduler_lock
from scheduling.dialects import hostlist
from scheduling.lifecycle import action_runner, migration
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Attempt, Queue, Reservation

NODES_PER_SLICE = 25  # That are drained or resumed in one hold of the scheduler lock.


def set_state_as_user(
    node_ids: Iterable[int], user: User, drained: bool | None, comment: str | None = None
) -> None:
    """Drain or resume nodes for a user, who must be an admin. See `set_drained`."""
    if not user.is_superuser:
        raise RequestError(ErrorCode.PERMISSION, "only an admin may change a node")
    set_drained(node_ids, drained, comment)


def set_drained(node_ids: Iterable[int], drained: bool | None, comment: str | None = None) -> None:
    """Drain or resume nodes, or change their comment.

    None leaves a value as it is, except that a node that is resumed loses its comment, and no
    longer waits to reboot. A node that an admin drains stays so, even if its health check passes.
    """
    changes: dict[str, object] = {} if drained is None else {"drained": drained}
    if drained is not None:
        changes["failed_check"] = False
    if drained is False:
        changes["reboot"] = {}
    if comment is not None or drained is False:
        changes["comment"] = printable(comment or "")[:300]
    for some_ids in slices.in_slices(list(node_ids), NODES_PER_SLICE):
        with scheduler_lock():
            audit.update(Node.objects.filter(pk__in=some_ids), **changes)
            cluster_config.announce_change(Part.NODES, some_ids)


def running_jobs_by_node(nodes: Iterable[Node]) -> dict[int, set[int]]:
    """Return the ids of the jobs with an open attempt on each node. Idle nodes are left out."""
    wanted = {node.pk for node in nodes}
    jobs = defaultdict(set)
    for job_id, placement in Attempt.objects.filter(ended_at=None).values_list("job", "placement"):
        for node_id in wanted.intersection(part["node"] for part in placement):
            jobs[node_id].add(job_id)
    return dict(jobs)


def migrate_jobs(nodes: Sequence[Node], actor: Actor) -> list[action_runner.Result]:
    """Migrate the running jobs off nodes that have been drained."""
    jobs = sorted(set().union(*running_jobs_by_node(nodes).values()))
    action = migration.migrate(off=[node.name for node in nodes])
    return action_runner.perform(action, [Selection(job_id) for job_id in jobs], actor)


def explain_not_removable(nodes: Iterable[Node]) -> str:
    """Return what prevents removing these nodes and what to do about it, or "" if nothing does.

    Hold the scheduler lock from this call until the nodes are deleted.
    """
    by_id = {node.pk: node for node in nodes}

    def names(ids: Iterable[int]) -> str:
        return hostlist.fold(sorted(by_id[pk].name for pk in ids))

    if jobs := running_jobs_by_node(by_id.values()):
        numbers = excerpt(", ".join(map(str, sorted(set().union(*jobs.values())))))
        return (
            f"jobs are running on {names(jobs)} ({numbers}): `fairway node drain {names(jobs)}`, "
            "then wait for them or cancel them"
        )
    for reservation in Reservation.objects.filter(approved=True, ends_at__gt=timezone.now()):
        if held := by_id.keys() & {part["node"] for part in reservation.placement}:
            return f"the reservation {reservation} holds {names(held)}: delete it first"
    for queue in Queue.objects.filter(nodes__in=list(by_id)).distinct():
        if not queue.nodes.exclude(pk__in=list(by_id)).exists():
            return (
                f"the queue {queue} would list no nodes, which means all of them: "
                "give it another node, or delete it"
            )
    return ""
