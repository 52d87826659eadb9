"""Suggesting the memory and walltime to ask for next time, from what a job has used."""

import math

from django.db.models import Max

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.units import GB, MB
from scheduling.models import Attempt, Job
from scheduling.planner.cluster import MEM

MARGIN = 1.5  # A suggestion is this many times what a successful run used.
OVERSIZED_FACTOR = 2.5  # A request counts as oversized from this many times the suggestion.
MIN_MEMORY = 256 * MB
MIN_WALLTIME = 600
MIN_SAVING_BYTES = GB
MIN_SAVING_SECONDS = 1800


def _round_up(amount: float, step: int) -> int:
    return math.ceil(amount / step) * step


def round_memory(size: float) -> int:
    """Round a size up to a figure that a person would type."""
    if size > GB:
        return _round_up(size, GB)
    return _round_up(size, 128 * MB if size > 500 * MB else 50 * MB)


def round_walltime(seconds: float) -> int:
    """Round a duration up to a whole hour, quarter of an hour or minute, by its length."""
    if seconds > 7200:
        return _round_up(seconds, 3600)
    return _round_up(seconds, 900 if seconds > 1800 else 60)


def more_memory(attempt: Attempt, config: ClusterConfig) -> int | None:
    """Suggest memory after a kill for memory, or None if the queue's nodes have no more.

    The suggestion is twice as much, since a job that was killed shows only that it needs more.
    """
    hosts = config.hosts_of(config.queue_names[attempt.job.queue_id])
    sizes = sorted((host.capacity.get(MEM, 0) for host in hosts), reverse=True)
    available = sum(sizes[: len(attempt.placement)]) // MB * MB
    suggested = min(round_memory(2 * attempt.mem_bytes), available)
    return suggested if suggested > attempt.mem_bytes else None


def more_walltime(attempt: Attempt, config: ClusterConfig) -> int | None:
    """Suggest twice the walltime, up to the queue's maximum. Return None if the job had that."""
    queue = config.queues[config.queue_names[attempt.job.queue_id]]
    current = attempt.request.walltime_seconds or attempt.walltime_seconds or 0
    suggested = round_walltime(2 * current)
    suggested = min(suggested, queue.max_walltime_seconds or suggested)
    return suggested if suggested > current else None


class ResourceAdvice:
    """The peak memory and longest run of a completed job, and a smaller request that would do.

    `mem_bytes` and `walltime_seconds` are None where a change is not worth suggesting.
    """

    def __init__(self, job: Job, attempt: Attempt, config: ClusterConfig) -> None:
        maxima = job.attempts.aggregate(
            memory=Max("peak_mem_bytes"), seconds=Max("running_seconds"), runs=Max("task__runs")
        )
        self.peak_mem_bytes = maxima["memory"]
        self.running_seconds = maxima["seconds"]
        # A very short job that took the site's defaults is not worth advice.
        is_short = self.running_seconds < 60

        # The peak is a sum over the nodes, and nearly all of it may have been on one.
        node_count = len(attempt.placement)
        memory = round_memory(max(MARGIN * self.peak_mem_bytes, MIN_MEMORY) * node_count)
        is_known = self.peak_mem_bytes and not (is_short and job.spec.mem_is_default)
        saves = _is_worth_reducing(attempt.mem_bytes, memory, MIN_SAVING_BYTES)
        self.mem_bytes = memory if is_known and saves else None

        queue_minimum = config.queues[config.queue_names[job.queue_id]].min_walltime_seconds or 0
        seconds = round_walltime(max(MARGIN * self.running_seconds, MIN_WALLTIME, queue_minimum))
        # With several runs, a later one may have continued where an earlier one stopped.
        is_known = maxima["runs"] == 1 and not (is_short and job.spec.walltime_is_default)
        saves = _is_worth_reducing(job.walltime_seconds or 0, seconds, MIN_SAVING_SECONDS)
        self.walltime_seconds = seconds if is_known and saves else None


def _is_worth_reducing(requested: int, suggested: int, min_saving: int) -> bool:
    return requested >= OVERSIZED_FACTOR * suggested and requested - suggested >= min_saving
