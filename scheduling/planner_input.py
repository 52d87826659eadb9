"""Jobs and attempts as the planner's plain data."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from nodes.models import Node
from scheduling.config.cluster_config import SiteView
from scheduling.core.errors import Refusal
from scheduling.core.jobspec import JobSpec
from scheduling.core.states import State
from scheduling.models import Attempt, Job
from scheduling.planner.backlog import Kind
from scheduling.planner.cluster import FOR_EVER, Amounts, Cluster
from scheduling.planner.errors import handling
from scheduling.planner.matching import Need, bound_memory, need_of
from scheduling.planner.resource_map import Board, Run
from scheduling.planner.resource_request import demand_of


def key_of(attempt: Attempt) -> tuple[int, int]:
    return attempt.job.id, attempt.task.first_index


def run_of(attempt: Attempt, view: SiteView, now: datetime) -> Run:
    with handling(attempt.job_id, key_of(attempt)):
        return _run_of(attempt, view, now)


def _run_of(attempt: Attempt, view: SiteView, now: datetime) -> Run:
    job, state, cluster = attempt.job, attempt.task.state, view.cluster
    seconds, stamp = attempt.walltime_seconds or FOR_EVER, int(now.timestamp())
    left = max(seconds - int(attempt.elapsed_seconds(now, state == State.SUSPENDED)), 0)
    end = stamp + left
    if state == State.EXITING:
        end = min(end, stamp + view.site.kill_delay_seconds)
    elif state == State.SUSPENDED and not (attempt.preempted or attempt.is_suspended_by_choice):
        end = stamp + FOR_EVER  # Nobody knows until when.
    queue, yields = cluster.queues.get(attempt.queue), attempt.preempt_how
    if queue and not (yields or queue.urgent or job.spec.reservation or state == State.EXITING):
        cannot_be_requeued = queue.preemption == "requeue" and not job.spec.rerunnable
        yields = "cancel" if cannot_be_requeued else queue.preemption
    return Run(
        key=key_of(attempt),
        job=job.id,
        owner=view.owner(job.owner_id, job.project_id),
        queue=attempt.queue,
        parts=tuple((part["node"], cluster.vector(part["amounts"])) for part in attempt.placement),
        cores=attempt.ncpus,
        seconds=seconds,
        started=int(attempt.dispatched_at.timestamp()),
        end=end,
        reservation=job.spec.reservation,
        yields="" if attempt.preempted and state == State.EXITING else yields,
        stop_at=int(attempt.preempt_at.timestamp()) if attempt.preempt_at else None,
        seconds_left=left if attempt.preempted else None,
        charged=attempt.charged_so_far,
    )


def kind_of(job: Job, view: SiteView, detour: dict[str, Any] | None = None) -> Kind:
    shape, cluster = job.shape, view.cluster
    need = _need(shape, cluster)
    if detour:
        avoid, to = set(detour["avoid"]), set(detour["to"])
        avoided = (h.id for h in cluster.hosts if h.name in avoid or (to and h.name not in to))
        need = need_of(cluster, replace(need.demand, avoided=frozenset(avoided)))
    owner, may_be_cut = view.owner(job.owner_id, job.project_id), bool(shape.reservation)
    seconds = job.walltime_seconds or FOR_EVER
    return Kind(need, owner, seconds, may_be_cut and shape.walltime_is_default)


def _need(shape: JobSpec, cluster: Cluster) -> Need:
    if known := cluster.memo.get(key := ("shape", id(shape))):
        return known[0]  # type: ignore[no-any-return]
    try:
        demand = demand_of(shape, cluster.resources)
    except Refusal:  # An admin has removed a resource that it asks for, so nothing suits it.
        chunks = [replace(chunk, resources={}) for chunk in shape.chunks]
        demand = demand_of(
            replace(shape, chunks=chunks, job_resources={}, node_resources={}, queues=[]), {}
        )
    bound_memory(cluster)
    need = need_of(cluster, demand)
    cluster.memo[key] = need, shape  # While the shape is kept, no other can have its id.
    return need


def waiting_since(job: Job, view: SiteView, now: datetime) -> float:
    """When it would have been submitted to have its age now, had nothing held it back.

    A job with a negative priority of its own counts as that many points younger.
    """
    since = (job.ageing_since or now).timestamp() - job.age_seconds
    return since + view.cluster.policy.seconds(max(-job.shape.priority, 0))


def open_attempts() -> list[Attempt]:
    return list(Attempt.objects.filter(ended_at=None).select_related("job", "task"))


def board_of(attempts: list[Attempt], view: SiteView, now: datetime) -> Board:
    board = Board(view.cluster)
    for attempt in attempts:
        board.put(run_of(attempt, view, now))
    return board


def available_nodes() -> dict[int, Amounts]:
    """As the loop last wrote it down."""
    return {node.pk: node.facts for node in Node.objects.exclude(cpus=0) if not node.problem}
