"""Converts jobs and attempts from the database into the planner's plain data."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

from nodes.models import Node
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.core.states import State
from scheduling.models import Attempt, Job
from scheduling.planner import admin_points, gpu_choice, priority
from scheduling.planner.backlog import JobClass
from scheduling.planner.cluster import GPUS, INFINITE_SECONDS, Amounts, Cluster, Vector
from scheduling.planner.errors import handling
from scheduling.planner.matching import ResolvedRequest, resolve
from scheduling.planner.resource_map import ResourceMap, RunningJob
from scheduling.planner.resource_request import to_resource_request

ATTEMPTS_PER_READ = 500


def run_key(attempt: Attempt) -> tuple[int, int]:
    """Identify an open attempt on the resource map. A new one has no primary key yet."""
    return attempt.job.id, attempt.task.first_index


def to_running_job(attempt: Attempt, config: ClusterConfig, now: datetime) -> RunningJob:
    """Describe an open attempt as it is now. An exception is raised as a `JobError`."""
    with handling(attempt.job_id, run_key(attempt)):
        job, cluster = attempt.job, config.cluster
        walltime = attempt.walltime_seconds or INFINITE_SECONDS
        elapsed = attempt.elapsed_seconds(now, attempt.task.state == State.SUSPENDED)
        seconds_left = max(walltime - int(elapsed), 0)
        return RunningJob(
            key=run_key(attempt),
            job=job.id,
            owner=config.owner(job.owner_id, job.project_id),
            queue=attempt.queue,
            parts=tuple((part["node"], _held(part, cluster)) for part in attempt.placement),
            cores=attempt.ncpus,
            seconds=walltime,
            started=int(attempt.dispatched_at.timestamp()),
            end=int(now.timestamp()) + _seconds_until_end(attempt, seconds_left, config),
            reservation=job.spec.reservation,
            preempt_mode=_preempt_mode(attempt, cluster),
            stop_at=int(attempt.preempt_at.timestamp()) if attempt.preempt_at else None,
            seconds_left=seconds_left if attempt.preempted else None,
            charged=attempt.charged_so_far,
            billing=attempt.billing,
            charge_factor=attempt.charge_factor,
            leader=job.leader_id if job.het_size else 0,
            qos=job.qos,
        )


def _held(part: dict[str, Any], cluster: Cluster) -> Vector:
    amounts = part["amounts"]
    if cluster.mixed_gpus and GPUS in amounts:
        amounts = gpu_choice.as_held_on(cluster.index.by_id.get(part["node"]), amounts)
    return cluster.vector(amounts)


def described_otherwise(
    attempts: Iterable[Attempt], old: ClusterConfig, new: ClusterConfig
) -> list[Attempt]:
    """Return the attempts for which `to_running_job` reads a setting that has changed."""

    def preemption(config: ClusterConfig) -> set[tuple[str, str]]:
        return {(q.name, q.preemption) for q in config.cluster.queues.values()}

    queues = {name for name, _ in preemption(old) ^ preemption(new)}
    qos = {rule.name for rule in {*old.cluster.qos.values()} ^ {*new.cluster.qos.values()}}
    has_new_delay = old.site.kill_delay_seconds != new.site.kill_delay_seconds
    return [
        attempt
        for attempt in (attempts if queues or qos or has_new_delay else ())
        if attempt.queue in queues
        or attempt.job.qos in qos
        or (has_new_delay and attempt.task.state == State.EXITING)
    ]


def _seconds_until_end(attempt: Attempt, walltime_left: int, config: ClusterConfig) -> int:
    state = attempt.task.state
    if state == State.EXITING:
        return min(walltime_left, config.site.kill_delay_seconds)
    if state == State.SUSPENDED and not (attempt.preempted or attempt.is_suspended_by_choice):
        return INFINITE_SECONDS  # Its clock has stopped, and nobody knows when it will resume.
    return walltime_left


def _preempt_mode(attempt: Attempt, cluster: Cluster) -> str:
    if attempt.task.state == State.EXITING:
        return "" if attempt.preempted else attempt.preempt_how
    if attempt.preempt_how or attempt.queue not in cluster.queues:
        return attempt.preempt_how
    spec = attempt.job.spec
    return cluster.queue_rule(attempt.queue, spec.qos).preempt_mode(
        is_rerunnable=spec.rerunnable, is_in_reservation=bool(spec.reservation)
    )


def to_job_class(
    job: Job, config: ClusterConfig, migration_constraint: dict[str, Any] | None = None
) -> JobClass:
    """Return a job's class. A migrating task has a class of its own, which leaves out nodes."""
    shape, cluster = job.shape, config.cluster
    resolved = _resolve_shape(shape, cluster)
    if migration_constraint:
        avoid, to = set(migration_constraint["avoid"]), set(migration_constraint["to"])
        avoided = (h.id for h in cluster.hosts if h.name in avoid or (to and h.name not in to))
        resolved = resolve(cluster, replace(resolved.request, avoided=frozenset(avoided)))
    return JobClass(
        resolved,
        config.owner(job.owner_id, job.project_id),
        job.walltime_seconds or INFINITE_SECONDS,
        may_be_shortened=bool(shape.reservation) and shape.walltime_is_default,
    )


def _resolve_shape(shape: JobSpec, cluster: Cluster) -> ResolvedRequest:
    """Resolve a job's shape. Like jobs share one shape object, so its id is the cache's key."""
    key = ("shape", id(shape), cluster.reservations.get(shape.reservation))
    cached: tuple[ResolvedRequest, JobSpec] | None = cluster.cache.get(key)
    if cached:
        return cached[0]
    try:
        request = to_resource_request(shape, cluster.resources)
    except RequestError:  # An admin has removed a resource that it asks for, so nothing suits it.
        chunks = [replace(chunk, resources={}) for chunk in shape.chunks]
        nowhere = replace(shape, chunks=chunks, job_resources={}, node_resources={}, queues=[])
        request = to_resource_request(nowhere, {})
    cluster.trim_cache()
    resolved = resolve(cluster, request)
    cluster.cache[key] = resolved, shape  # While the shape is kept, no other can have its id.
    return resolved


def effective_arrival(job: Job, config: ClusterConfig, now: datetime) -> float:
    """Return a job's own part of its rank. Time for which it was held does not count as age."""
    eligible_since = (job.ageing_since or now).timestamp() - job.age_seconds
    if points := job.shape.admin_points:
        eligible_since -= admin_points.head_start(config.cluster.policy, points)
    return priority.effective_arrival(config.cluster.policy, eligible_since, job.shape.priority)


def open_attempts(after_id: int = 0) -> Iterator[Attempt]:
    """Yield the open attempts with higher ids, a few at a time.

    Neighbouring tasks of an array share one `Job`, so its spec is not read and parsed for each.
    """
    attempts = Attempt.objects.filter(ended_at=None)
    attempts = attempts.filter(id__gt=after_id) if after_id else attempts.order_by("job")
    return attempts.select_related("task").prefetch_related("job").iterator(ATTEMPTS_PER_READ)


def to_resource_map(
    attempts: Iterable[Attempt], config: ClusterConfig, now: datetime
) -> ResourceMap:
    resource_map = ResourceMap(config.cluster)
    for attempt in attempts:
        resource_map.put(to_running_job(attempt, config, now))
    return resource_map


def available_nodes() -> dict[int, Amounts]:
    """Return the nodes that take jobs, with their facts, as the loop last stored them."""
    return {node.pk: node.facts for node in Node.objects.exclude(cpus=0) if not node.problem}
