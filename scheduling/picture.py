"""Jobs and attempts as the planner's plain data."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from nodes.models import Node
from scheduling.models import Attempt, Job
from scheduling.planner.backlog import Kind
from scheduling.planner.board import Board, Run
from scheduling.planner.cluster import FOR_EVER, Amounts
from scheduling.planner.demand import demand_of
from scheduling.planner.matching import need_of
from scheduling.refusals import Refusal
from scheduling.site_view import SiteView
from scheduling.states import State


def key_of(attempt: Attempt) -> tuple[int, int]:
    return attempt.job.id, attempt.task.first_index


def run_of(attempt: Attempt, view: SiteView, now: datetime) -> Run:
    job, state, cluster = attempt.job, attempt.task.state, view.cluster
    seconds, stamp = attempt.walltime_seconds or FOR_EVER, int(now.timestamp())
    left = max(seconds - int(attempt.elapsed_seconds(now, state == State.SUSPENDED)), 0)
    end = stamp + left
    if state == State.EXITING:
        end = min(end, stamp + view.site.kill_delay_seconds)
    elif state == State.SUSPENDED and not attempt.preempted:  # Nobody knows until when.
        end = stamp + FOR_EVER
    queue, yields = cluster.queues.get(attempt.queue), attempt.preempt_how
    if queue and not (yields or queue.urgent or job.spec.reservation or state == State.EXITING):
        yields = (
            "" if queue.preemption == "requeue" and not job.spec.rerunnable else queue.preemption
        )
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
    )


def kind_of(job: Job, view: SiteView, detour: dict[str, Any] | None = None) -> Kind:
    spec, cluster = job.spec, view.cluster
    try:
        demand = demand_of(spec, cluster.resources)
    except Refusal:  # An admin has removed a resource that it asks for, so nothing suits it.
        chunks = [replace(chunk, resources={}) for chunk in spec.chunks]
        demand = demand_of(
            replace(spec, chunks=chunks, job_resources={}, node_resources={}, queues=[]), {}
        )
    if detour:
        avoid, to = set(detour["avoid"]), set(detour["to"])
        avoided = (h.id for h in cluster.hosts if h.name in avoid or (to and h.name not in to))
        demand = replace(demand, avoided=frozenset(avoided))
    owner, may_be_cut = view.owner(job.owner_id, job.project_id), bool(spec.reservation)
    seconds = job.walltime_seconds or FOR_EVER
    return Kind(need_of(cluster, demand), owner, seconds, may_be_cut and spec.walltime_is_default)


def waiting_since(job: Job, view: SiteView) -> float:
    """A job with a negative priority of its own counts as that many points younger."""
    return job.submitted_at.timestamp() + view.cluster.policy.seconds(max(-job.spec.priority, 0))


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
