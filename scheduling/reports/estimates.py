"""Start estimates and priorities of waiting jobs, read from the loop's latest forecast."""

import logging
from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db import DatabaseError
from django.utils import timezone

from scheduling import planner_input
from scheduling.accounting import budget_loader, days, ledger
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.jobspec import Submission
from scheduling.core.wait_reasons import WITHOUT_ESTIMATE
from scheduling.lifecycle import dependencies, loading, task_reasons
from scheduling.lifecycle.admission import Admitted
from scheduling.lifecycle.submit import check_queued_limits, start_time
from scheduling.models import Dependency, ForecastCache, Job, Queue, SchedulerState
from scheduling.planner import fair_tree
from scheduling.planner.backlog import Backlog, PendingJob
from scheduling.planner.cluster import Owner
from scheduling.planner.forecast import PlannedStart, forecast
from scheduling.planner.priority import Priority, head_start_seconds, priority
from scheduling.planner.search import Snapshot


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


class StartEstimator:
    """Answers for any number of jobs from one reading of the forecast."""

    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self._forecast = ForecastCache.objects.get()
        rows = self._forecast.factors
        self.factors = {Owner(user, project): factor for user, project, factor in rows}

    def factor(self, job: Job) -> float:
        """Return the fair-share factor of the job's owner in its project."""
        return float(self.factors.get(self.config.owner(job.owner_id, job.project_id), 0))

    def priority(self, job: Job, now: datetime) -> Priority:
        return priority(
            self.config.cluster.policy,
            age_seconds=job.age(now),
            fair_share_factor=self.factor(job),
            queue_priority=self._queue(job).priority,
            own_priority=job.spec.priority,
        )

    def of(self, job: Job) -> StartEstimate:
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

    def _queue(self, job: Job) -> Queue:
        return self.config.queues[self.config.queue_names[job.queue_id]]

    def _rank(self, job: Job) -> float:
        queue, policy = self._queue(job), self.config.cluster.policy
        head_start = head_start_seconds(policy, self.factor(job), queue.priority, queue.urgent)
        return planner_input.effective_arrival(job, self.config, timezone.now()) - head_start


log = logging.getLogger(__name__)
MAX_COMPETING_JOBS = 2000  # Only this many of the oldest unfinished jobs are taken into account.
_NEW_JOB_ID = 0


class DryRun(NamedTuple):
    reason: str  # Empty if it would start now.
    start_estimate: StartEstimate = StartEstimate()


def dry_run(
    submission: Submission, admitted: Admitted, owner: User, config: ClusterConfig
) -> DryRun:
    """Say what would become of a job. Raises `RequestError` where a submission would."""
    check_queued_limits(owner, [admitted], SchedulerState.objects.get(), config)
    not_before = start_time(admitted.spec)
    job = Job(id=_NEW_JOB_ID, owner=owner, project=admitted.project, not_before=not_before)
    job.set_spec(admitted.spec)
    awaited = dependencies.preview(job, submission.conditions or ())
    try:
        if blocked := _why_ineligible(job, awaited, is_held=bool(submission.hold)):
            return blocked
        _add_dependency_delays(job, awaited)
        return _forecast_with(job, config)
    except DatabaseError:
        raise
    except Exception:
        log.exception("the start of a job of %s could not be estimated", owner)
        return DryRun("Fairway could not work out when it would start")


def _why_ineligible(job: Job, awaited: list[Dependency], *, is_held: bool) -> DryRun | None:
    """Find what would keep all of the job's tasks out of the backlog."""
    indices = job.spec.indices
    unmet, hopeless = dependencies.verdict(awaited, indices)
    if not indices - hopeless:
        return DryRun(dependencies.explain_unsatisfiable(awaited), StartEstimate(is_hopeless=True))
    if is_held:
        return DryRun("Once you release it")
    if not indices - unmet:
        targets = sorted({d.target_id for d in awaited if d.target_id and d.unsettled})[:5]
        names = ", ".join(map(str, targets))
        return DryRun(f"After job {names}" if targets else "Once its dependencies are met")
    return None


def _add_dependency_delays(job: Job, awaited: list[Dependency]) -> None:
    """Apply Slurm's `after:ID+MINUTES`, which waits for some time after another job's start."""
    for dependency in awaited:
        if dependency.target_id and dependency.count:
            began = Job.objects.get(id=dependency.target_id).started_at or timezone.now()
            due = began + timedelta(seconds=dependency.count)
            job.not_before = max(due, job.not_before or due)


def _forecast_with(job: Job, config: ClusterConfig) -> DryRun:
    now = timezone.now()
    snapshot, backlog = _planner_state_with(job, config, now)
    result = forecast(snapshot, backlog, int(now.timestamp()), also=job.id)
    if result.errors:
        log.error("some reasons or estimates could not be worked out", exc_info=result.errors[0])
    planned = result.planned_starts[job.id]
    class_queue, _ = backlog.by_job[job.id]
    reason = result.reasons[class_queue.job_class]
    text = "" if planned.start == int(now.timestamp()) else reason.text
    if text and reason.until:
        return DryRun(text, StartEstimate(advice=planned.advice, not_until=reason.until))
    if job.not_before and job.not_before > now:
        text = f"Waiting until {timezone.localtime(job.not_before):%Y-%m-%d %H:%M:%S %Z}"
    return DryRun(text, StartEstimate.from_planned(planned, job.not_before))


def _planner_state_with(new: Job, config: ClusterConfig, now: datetime) -> tuple[Snapshot, Backlog]:
    """Read from the database what the loop has in memory, and add the new job to the backlog."""
    unfinished = Job.objects.filter(ended_at=None, state__in=("queued", "running")).order_by("id")
    competing = loading.with_live_tasks(unfinished[:MAX_COMPETING_JOBS]).values()
    startable = {job: task_reasons.startable_tasks(job) for job in competing} | {new: 1}
    owners = {config.owner(job.owner_id, job.project_id) for job in startable}
    running = planner_input.open_attempts()
    factors = fair_tree.factors(ledger.shares(config, running, owners, now).standings())
    backlog = Backlog(config.cluster, factors)
    for job, tasks in startable.items():
        if tasks:
            pending = PendingJob(planner_input.effective_arrival(job, config, now), job.id, tasks)
            backlog.put(planner_input.to_job_class(job, config), pending)
    snapshot = Snapshot(
        planner_input.to_resource_map(running, config, now),
        planner_input.available_nodes(),
        budget_loader.load(days.today(), owners),
    )
    return snapshot, backlog
