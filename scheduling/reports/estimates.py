"""When a job should start: the loop's forecast for those that wait, and a trial for a new one."""

import logging
from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db import DatabaseError
from django.utils import timezone

from scheduling import planner_input
from scheduling.accounting import days, ledger, member_caps, reservation_charges
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.jobspec import Submission
from scheduling.lifecycle import dependencies, loading, task_reasons
from scheduling.lifecycle.admission import Admitted
from scheduling.lifecycle.submit import check_queued_limits, start_time
from scheduling.models import Dependency, ForecastCache, Job, SchedulerState
from scheduling.planner import fair_tree
from scheduling.planner.backlog import Backlog, PendingJob, lead_seconds
from scheduling.planner.cluster import WEEK, Owner
from scheduling.planner.forecast import PlannedStart, forecast
from scheduling.planner.limits import Members
from scheduling.planner.search import Snapshot

log = logging.getLogger(__name__)
MAX_COMPETING_JOBS = 2000  # The oldest waiting jobs that a trial reckons with.


class StartEstimate(NamedTuple):
    start: datetime | None = None
    protected: bool = False
    advice: str = ""
    is_hopeless: bool = False  # Its dependency can never be met.
    not_until: str = ""  # What someone must do before it can start.

    @classmethod
    def of(cls, planned_start: PlannedStart, not_before: datetime | None) -> "StartEstimate":
        start = datetime.fromtimestamp(planned_start.start, UTC) if planned_start.start else None
        return cls(start and max(start, not_before or start), *planned_start[1:])


class Priority(NamedTuple):
    """In points. Jobs of an urgent queue go first whatever theirs."""

    age: float
    fair_share: float
    queue: int
    own: int

    @property
    def total(self) -> int:
        return round(sum(self))


class StartEstimator:
    def __init__(self, config: ClusterConfig) -> None:
        self.config, self._row = config, ForecastCache.objects.get()
        self.factors = {Owner(user, project): factor for user, project, factor in self._row.factors}

    def factor(self, job: Job) -> float:
        return float(self.factors.get(self.config.owner(job.owner_id, job.project_id), 0))

    def priority(self, job: Job, now: datetime) -> Priority:
        policy, queue = (
            self.config.cluster.policy,
            self.config.queues[self.config.queue_names[job.queue_id]],
        )
        weeks = job.age(now) / WEEK
        fair_share = self.factor(job) * policy.fair_share_points
        return Priority(
            weeks * policy.age_points, fair_share, queue.priority, min(job.spec.priority, 0)
        )

    def of(self, job: Job) -> StartEstimate:
        if job.state not in ("queued", "running"):
            return StartEstimate()
        if found := self._row.planned_starts.get(str(job.id)):
            return StartEstimate.of(PlannedStart(*found), job.not_before)
        if job.not_before and job.not_before > timezone.now():
            return StartEstimate(job.not_before)
        if job.state != "queued" or job.wait_code in (
            "",
            "never",
            "queue",
            "unavailable",
            "allocation",
            "membership",
        ):
            return StartEstimate()
        queue, curve = self.config.queues[self.config.queue_names[job.queue_id]], self._row.curve
        lead = lead_seconds(self.config.cluster, self.factor(job), queue.priority, queue.urgent)
        position = bisect_left(
            curve, [planner_input.waiting_since(job, self.config, timezone.now()) - lead]
        )
        return StartEstimate.of(
            PlannedStart(curve[min(position, len(curve) - 1)][1] if curve else None), None
        )


class DryRun(NamedTuple):
    reason: str  # Empty if it would start now.
    start_estimate: StartEstimate = StartEstimate()


def dry_run(
    submission: Submission, admitted: Admitted, owner: User, config: ClusterConfig
) -> DryRun:
    """What would become of a job if it were submitted now. Refuses as a submission would."""
    check_queued_limits(owner, [admitted], SchedulerState.objects.get(), config)
    new = Job(id=0, owner=owner, project=admitted.project, not_before=start_time(admitted.spec))
    new.set_spec(admitted.spec)
    awaited = dependencies.preview(new, submission.conditions or ())
    try:
        return _held_back(new, awaited, bool(submission.hold)) or _planned(new, config)
    except Exception as error:
        if isinstance(error, DatabaseError):
            raise
        log.exception("the start of a job of %s could not be estimated", owner)
        return DryRun("Fairway could not work out when it would start")


def _held_back(job: Job, awaited: list[Dependency], is_held: bool) -> DryRun | None:
    """What would keep all of its tasks from the planner."""
    own = job.spec.indices
    unmet, hopeless = dependencies.verdict(awaited, own)
    if not own - hopeless:
        return DryRun(dependencies.explain_unsatisfiable(awaited), StartEstimate(is_hopeless=True))
    if is_held:
        return DryRun("Once you release it")
    if not own - unmet:
        targets = sorted({d.target_id for d in awaited if d.target_id and d.unsettled})[:5]
        names = ", ".join(map(str, targets))
        return DryRun(f"After job {names}" if targets else "Once its dependencies are met")
    for each in (d for d in awaited if d.target_id and d.count):  # Some time after another's start.
        began = Job.objects.get(id=each.target_id or 0).started_at or timezone.now()
        due = began + timedelta(seconds=each.count)
        job.not_before = max(due, job.not_before or due)
    return None


def _planned(new: Job, config: ClusterConfig) -> DryRun:
    now = timezone.now()
    rivals = Job.objects.filter(ended_at=None, state__in=("queued", "running")).order_by("id")[
        :MAX_COMPETING_JOBS
    ]
    jobs = {
        job: task_reasons.startable_tasks(job) for job in loading.with_live_tasks(rivals).values()
    }
    running, owners = (
        planner_input.open_attempts(),
        {config.owner(j.owner_id, j.project_id) for j in (*jobs, new)},
    )
    factors = fair_tree.factors(ledger.shares(config, running, owners, now).standings())
    backlog = Backlog(config.cluster, factors)
    for job, tasks in (*jobs.items(), (new, 1)):
        if tasks:
            since = planner_input.waiting_since(job, config, now)
            backlog.put(planner_input.to_job_class(job, config), PendingJob(since, job.id, tasks))
    balances = reservation_charges.balances(today := days.today())
    members = Members(member_caps.spent(today), member_caps.non_members(owners))
    snapshot = Snapshot(
        planner_input.to_resource_map(running, config, now),
        planner_input.available_nodes(),
        balances,
        members,
    )
    found = forecast(snapshot, backlog, stamp := int(now.timestamp()), also=0)
    for error in found.errors[:1]:
        log.error("some reasons or estimates could not be worked out", exc_info=error)
    planned_start, not_before = found.planned_starts[0], new.not_before
    why = found.reasons[backlog.entries[0][0].job_class]
    reason = "" if planned_start.start == stamp else why.text
    if reason and why.until:
        return DryRun(reason, StartEstimate(advice=planned_start.advice, not_until=why.until))
    if not_before and not_before > now:
        reason = f"Waiting until {timezone.localtime(not_before):%Y-%m-%d %H:%M:%S %Z}"
    return DryRun(reason, StartEstimate.of(planned_start, not_before))
