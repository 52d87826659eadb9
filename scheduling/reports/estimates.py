"""Start estimates and priorities of waiting jobs, read from the loop's latest forecast."""

from bisect import bisect_left
from datetime import UTC, datetime
from typing import NamedTuple, Protocol

from django.utils import timezone

from scheduling import planner_input
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.jobspec import JobSpec
from scheduling.core.size import Size
from scheduling.core.wait_reasons import WITHOUT_ESTIMATE
from scheduling.models import ForecastCache, Job, Queue
from scheduling.planner.cluster import NO_QOS, Owner
from scheduling.planner.forecast import PlannedStart
from scheduling.planner.priority import (
    Priority,
    capped_arrival,
    earliest_counted,
    owner_head_start,
    priority,
    request_head_start,
)


class StartEstimate(NamedTuple):
    """When a job should start, and what would bring that forward."""

    start: datetime | None = None
    protected: bool = False  # It has a backfill reservation, so no later job will delay it.
    advice: str = ""
    is_hopeless: bool = False  # Its dependency can never be met.
    not_until: str = ""  # What someone must do before it can start.

    @classmethod
    def from_planned(cls, planned: PlannedStart, not_before: datetime | None) -> "StartEstimate":
        start = datetime.fromtimestamp(planned.start, UTC) if planned.start else None
        if start and not_before:
            start = max(start, not_before)
        return cls(start, planned.protected, planned.advice)


class RankedJob(Protocol):
    """What a priority is computed from. Both a `Job` and a listing's light row have it."""

    @property
    def owner_id(self) -> int: ...
    @property
    def project_id(self) -> int: ...
    @property
    def queue_id(self) -> int: ...
    @property
    def ncpus(self) -> int: ...
    @property
    def mem_bytes(self) -> int: ...
    @property
    def ngpus(self) -> int: ...
    @property
    def spec(self) -> JobSpec: ...
    def age(self, now: datetime) -> float: ...


def _size(job: RankedJob) -> Size:
    return Size(job.ncpus, job.mem_bytes, job.ngpus)


class StartEstimator:
    """Answers for any number of jobs from one reading of the forecast."""

    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self._forecast = ForecastCache.objects.get()
        rows = self._forecast.factors
        self.factors = {Owner(user, project): factor for user, project, factor in rows}

    def factor(self, job: RankedJob) -> float:
        """Return the fair-share factor of the job's owner in its project."""
        return float(self.factors.get(self.config.owner(job.owner_id, job.project_id), 0))

    def priority(self, job: RankedJob, now: datetime) -> Priority:
        return priority(
            self.config.cluster.policy,
            age_seconds=job.age(now),
            fair_share_factor=self.factor(job),
            queue_priority=self._queue(job).priority,
            qos_priority=self._qos_priority(job),
            size=_size(job),
            own_priority=job.spec.priority,
        )._replace(admin=job.spec.admin_points)

    def estimate(self, job: Job) -> StartEstimate:
        """Return the estimate for the job's next task."""
        if job.state not in ("queued", "running"):
            return StartEstimate()
        if planned := self._forecast.planned_starts.get(str(job.id)):
            return StartEstimate.from_planned(PlannedStart(*planned), job.not_before)
        if job.not_before and job.not_before > timezone.now():
            return StartEstimate(job.not_before)
        curve = self._forecast.curve
        has_estimate = job.wait_code and job.wait_code not in WITHOUT_ESTIMATE
        if job.state != "queued" or not has_estimate or not curve:
            return StartEstimate()
        _, start = curve[min(bisect_left(curve, [self._rank(job)]), len(curve) - 1)]
        return StartEstimate.from_planned(PlannedStart(start), None)

    def _queue(self, job: RankedJob) -> Queue:
        return self.config.queues[self.config.queue_names[job.queue_id]]

    def _qos_priority(self, job: RankedJob) -> int:
        return self.config.cluster.qos.get(job.spec.qos, NO_QOS).priority

    def _rank(self, job: Job) -> float:
        queue, policy = self._queue(job), self.config.cluster.policy
        now = timezone.now()
        arrival = planner_input.effective_arrival(job, self.config, now)
        earliest = earliest_counted(policy, now.timestamp())
        arrival = capped_arrival(policy, arrival, job.shape.priority, earliest)
        tier = self.config.cluster.queue_rule(queue.name, job.qos).tier
        of_request = request_head_start(
            policy, queue.priority, _size(job), tier, self._qos_priority(job)
        )
        return arrival - of_request - owner_head_start(policy, self.factor(job))
