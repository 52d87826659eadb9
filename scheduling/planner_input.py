"""Jobs and attempts as the planner's plain data."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from nodes.models import Node
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.core.states import State
from scheduling.models import Attempt, Job
from scheduling.planner.backlog import JobClass
from scheduling.planner.cluster import INFINITE_SECONDS, Amounts, Cluster
from scheduling.planner.errors import handling
from scheduling.planner.matching import ResolvedRequest, resolve, trim_cache
from scheduling.planner.resource_map import ResourceMap, RunningJob
from scheduling.planner.resource_request import to_resource_request


def run_key(attempt: Attempt) -> tuple[int, int]:
    return attempt.job.id, attempt.task.first_index


def to_running_job(attempt: Attempt, config: ClusterConfig, now: datetime) -> RunningJob:
    with handling(attempt.job_id, run_key(attempt)):
        return _to_running_job(attempt, config, now)


def _to_running_job(attempt: Attempt, config: ClusterConfig, now: datetime) -> RunningJob:
    job, state, cluster = attempt.job, attempt.task.state, config.cluster
    seconds, stamp = attempt.walltime_seconds or INFINITE_SECONDS, int(now.timestamp())
    left = max(seconds - int(attempt.elapsed_seconds(now, state == State.SUSPENDED)), 0)
    end = stamp + left
    if state == State.EXITING:
        end = min(end, stamp + config.site.kill_delay_seconds)
    elif state == State.SUSPENDED and not (attempt.preempted or attempt.is_suspended_by_choice):
        end = stamp + INFINITE_SECONDS  # Nobody knows until when.
    queue, preempt_mode = cluster.queues.get(attempt.queue), attempt.preempt_how
    if queue and not (
        preempt_mode or queue.urgent or job.spec.reservation or state == State.EXITING
    ):
        cannot_be_requeued = queue.preemption == "requeue" and not job.spec.rerunnable
        preempt_mode = "cancel" if cannot_be_requeued else queue.preemption
    return RunningJob(
        key=run_key(attempt),
        job=job.id,
        owner=config.owner(job.owner_id, job.project_id),
        queue=attempt.queue,
        parts=tuple((part["node"], cluster.vector(part["amounts"])) for part in attempt.placement),
        cores=attempt.ncpus,
        seconds=seconds,
        started=int(attempt.dispatched_at.timestamp()),
        end=end,
        reservation=job.spec.reservation,
        preempt_mode="" if attempt.preempted and state == State.EXITING else preempt_mode,
        stop_at=int(attempt.preempt_at.timestamp()) if attempt.preempt_at else None,
        seconds_left=left if attempt.preempted else None,
        charged=attempt.charged_so_far,
    )


def to_job_class(
    job: Job, config: ClusterConfig, migration_constraint: dict[str, Any] | None = None
) -> JobClass:
    shape, cluster = job.shape, config.cluster
    resolved = _resolve_shape(shape, cluster)
    if migration_constraint:
        avoid, to = set(migration_constraint["avoid"]), set(migration_constraint["to"])
        avoided = (h.id for h in cluster.hosts if h.name in avoid or (to and h.name not in to))
        resolved = resolve(cluster, replace(resolved.request, avoided=frozenset(avoided)))
    owner, may_be_shortened = config.owner(job.owner_id, job.project_id), bool(shape.reservation)
    seconds = job.walltime_seconds or INFINITE_SECONDS
    return JobClass(resolved, owner, seconds, may_be_shortened and shape.walltime_is_default)


def _resolve_shape(shape: JobSpec, cluster: Cluster) -> ResolvedRequest:
    if known := cluster.memo.get(key := ("shape", id(shape))):
        return known[0]  # type: ignore[no-any-return]
    try:
        request = to_resource_request(shape, cluster.resources)
    except RequestError:  # An admin has removed a resource that it asks for, so nothing suits it.
        chunks = [replace(chunk, resources={}) for chunk in shape.chunks]
        request = to_resource_request(
            replace(shape, chunks=chunks, job_resources={}, node_resources={}, queues=[]), {}
        )
    trim_cache(cluster)
    resolved = resolve(cluster, request)
    cluster.memo[key] = resolved, shape  # While the shape is kept, no other can have its id.
    return resolved


def waiting_since(job: Job, config: ClusterConfig, now: datetime) -> float:
    """When it would have been submitted to have its age now, had nothing held it back.

    A job with a negative priority of its own counts as that many points younger.
    """
    since = (job.ageing_since or now).timestamp() - job.age_seconds
    return since + config.cluster.policy.seconds(max(-job.shape.priority, 0))


def open_attempts() -> list[Attempt]:
    return list(Attempt.objects.filter(ended_at=None).select_related("job", "task"))


def to_resource_map(attempts: list[Attempt], config: ClusterConfig, now: datetime) -> ResourceMap:
    resource_map = ResourceMap(config.cluster)
    for attempt in attempts:
        resource_map.put(to_running_job(attempt, config, now))
    return resource_map


def available_nodes() -> dict[int, Amounts]:
    """As the loop last wrote it down."""
    return {node.pk: node.facts for node in Node.objects.exclude(cpus=0) if not node.problem}
