"""The size to ask for next time, from what a job has used."""

import math

from django.db.models import Max

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.units import GB, MB
from scheduling.models import Attempt, Job
from scheduling.planner.cluster import MEM

MARGIN = 1.5  # Over what a run that succeeded has used.
FAR_TOO_MUCH = 2.5  # Times the suggestion.
MIN_MEMORY, MIN_WALLTIME = 256 * MB, 600
WORTH_SAVING_BYTES, WORTH_SAVING_SECONDS = GB, 1800


def _up(amount: float, step: int) -> int:
    return math.ceil(amount / step) * step


def round_memory(size: float) -> int:
    return _up(size, GB if size > GB else 50 * MB if size <= 500 * MB else 128 * MB)


def round_walltime(seconds: float) -> int:
    return _up(seconds, 3600 if seconds > 7200 else 900 if seconds > 1800 else 60)


def more_memory(attempt: Attempt, config: ClusterConfig) -> int | None:
    """Twice as much, since a job that was killed shows only that it needs more. None if the
    queue's nodes have no more to give."""
    hosts = config.hosts_of(config.queue_names[attempt.job.queue_id])
    sizes = sorted((host.capacity.get(MEM, 0) for host in hosts), reverse=True)
    most = sum(sizes[: len(attempt.placement)]) // MB * MB
    wanted = min(round_memory(2 * attempt.mem_bytes), most)
    return wanted if wanted > attempt.mem_bytes else None


def more_walltime(attempt: Attempt, config: ClusterConfig) -> int | None:
    """Twice as long, or the most that the queue allows. None if it had that."""
    job = attempt.job
    had = attempt.request.walltime_seconds or attempt.walltime_seconds or 0
    wanted = round_walltime(2 * had)
    wanted = min(
        wanted, config.queues[config.queue_names[job.queue_id]].max_walltime_seconds or wanted
    )
    return wanted if wanted > had else None


class ResourceAdvice:
    """What the hungriest and the longest run of a completed job used, and what would have done."""

    def __init__(self, job: Job, attempt: Attempt, config: ClusterConfig) -> None:
        most = job.attempts.aggregate(
            peak=Max("peak_mem_bytes"), ran=Max("running_seconds"), runs=Max("task__runs")
        )
        self.peak_mem_bytes, self.running_seconds = most["peak"], most["ran"]
        # A moment's work with the site's defaults is no lesson in sizing.
        is_brief, spec = self.running_seconds < 60, job.spec
        # Peaks are summed over nodes, and nearly all of that may have been on one.
        memory = MARGIN * self.peak_mem_bytes * len(attempt.placement)
        memory = round_memory(max(memory, MIN_MEMORY * len(attempt.placement)))
        is_known = self.peak_mem_bytes and not (is_brief and spec.mem_is_default)
        saves = _saves(attempt.mem_bytes, memory, WORTH_SAVING_BYTES)
        self.mem_bytes = memory if is_known and saves else None

        least = config.queues[config.queue_names[job.queue_id]].min_walltime_seconds or 0
        seconds = round_walltime(max(MARGIN * self.running_seconds, MIN_WALLTIME, least))
        # A later run may have gone on from where an earlier one stopped.
        is_known = most["runs"] == 1 and not (is_brief and spec.walltime_is_default)
        saves = _saves(job.walltime_seconds or 0, seconds, WORTH_SAVING_SECONDS)
        self.walltime_seconds = seconds if is_known and saves else None


def _saves(asked: int, enough: int, worth: int) -> bool:
    return asked >= FAR_TOO_MUCH * enough and asked - enough >= worth
