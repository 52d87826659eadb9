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
from scheduling.config.cluster_config import SiteView
from scheduling.core.jobspec import Submission
from scheduling.lifecycle import dependencies, loading, task_reasons
from scheduling.lifecycle.admission import Admitted
from scheduling.lifecycle.submit import check_room, start_time
from scheduling.models import Dependency, Job, Outlook, Turn
from scheduling.planner import fair_tree
from scheduling.planner.backlog import Backlog, Waiter, lead_seconds
from scheduling.planner.cluster import WEEK, Owner
from scheduling.planner.forecast import Prospect, forecast
from scheduling.planner.limits import Members
from scheduling.planner.search import Snapshot

log = logging.getLogger(__name__)
RIVALS = 2000  # The oldest waiting jobs that a trial reckons with.


class Expectation(NamedTuple):
    start: datetime | None = None
    protected: bool = False
    advice: str = ""
    is_hopeless: bool = False  # Its dependency can never be met.
    not_until: str = ""  # What someone must do before it can start.

    @classmethod
    def of(cls, prospect: Prospect, not_before: datetime | None) -> "Expectation":
        start = datetime.fromtimestamp(prospect.start, UTC) if prospect.start else None
        return cls(start and max(start, not_before or start), *prospect[1:])


class Priority(NamedTuple):
    """In points. Jobs of an urgent queue go first whatever theirs."""

    age: float
    fair_share: float
    queue: int
    own: int

    @property
    def total(self) -> int:
        return round(sum(self))


class Reader:
    def __init__(self, view: SiteView) -> None:
        self.view, self._row = view, Outlook.objects.get()
        self.factors = {Owner(user, project): factor for user, project, factor in self._row.factors}

    def factor(self, job: Job) -> float:
        return float(self.factors.get(self.view.owner(job.owner_id, job.project_id), 0))

    def priority(self, job: Job, now: datetime) -> Priority:
        policy, queue = (
            self.view.cluster.policy,
            self.view.queues[self.view.queue_names[job.queue_id]],
        )
        weeks = job.age(now) / WEEK
        fair_share = self.factor(job) * policy.fair_share_points
        return Priority(
            weeks * policy.age_points, fair_share, queue.priority, min(job.spec.priority, 0)
        )

    def of(self, job: Job) -> Expectation:
        if job.state not in ("queued", "running"):
            return Expectation()
        if found := self._row.prospects.get(str(job.id)):
            return Expectation.of(Prospect(*found), job.not_before)
        if job.not_before and job.not_before > timezone.now():
            return Expectation(job.not_before)
        if job.state != "queued" or job.wait_code in (
            "",
            "never",
            "queue",
            "unavailable",
            "allocation",
            "membership",
        ):
            return Expectation()
        queue, curve = self.view.queues[self.view.queue_names[job.queue_id]], self._row.curve
        lead = lead_seconds(self.view.cluster, self.factor(job), queue.priority, queue.urgent)
        position = bisect_left(
            curve, [planner_input.waiting_since(job, self.view, timezone.now()) - lead]
        )
        return Expectation.of(
            Prospect(curve[min(position, len(curve) - 1)][1] if curve else None), None
        )


class Trial(NamedTuple):
    reason: str  # Empty if it would start now.
    expectation: Expectation = Expectation()


def try_submission(
    submission: Submission, admitted: Admitted, owner: User, view: SiteView
) -> Trial:
    """What would become of a job if it were submitted now. Refuses as a submission would."""
    check_room(owner, [admitted], Turn.objects.get(), view)
    new = Job(id=0, owner=owner, project=admitted.project, not_before=start_time(admitted.spec))
    new.set_spec(admitted.spec)
    awaited = dependencies.foresee(new, submission.conditions or ())
    try:
        return _held_back(new, awaited, bool(submission.hold)) or _planned(new, view)
    except Exception as error:
        if isinstance(error, DatabaseError):
            raise
        log.exception("the start of a job of %s could not be estimated", owner)
        return Trial("Fairway could not work out when it would start")


def _held_back(job: Job, awaited: list[Dependency], is_held: bool) -> Trial | None:
    """What would keep all of its tasks from the planner."""
    own = job.spec.indices
    unmet, hopeless = dependencies.verdict(awaited, own)
    if not own - hopeless:
        return Trial(dependencies.why_hopeless(awaited), Expectation(is_hopeless=True))
    if is_held:
        return Trial("Once you release it")
    if not own - unmet:
        targets = sorted({d.target_id for d in awaited if d.target_id and d.unsettled})[:5]
        names = ", ".join(map(str, targets))
        return Trial(f"After job {names}" if targets else "Once its dependencies are met")
    for each in (d for d in awaited if d.target_id and d.count):  # Some time after another's start.
        began = Job.objects.get(id=each.target_id or 0).started_at or timezone.now()
        due = began + timedelta(seconds=each.count)
        job.not_before = max(due, job.not_before or due)
    return None


def _planned(new: Job, view: SiteView) -> Trial:
    now = timezone.now()
    rivals = Job.objects.filter(ended_at=None, state__in=("queued", "running")).order_by("id")[
        :RIVALS
    ]
    jobs = {job: task_reasons.startable(job) for job in loading.with_live_tasks(rivals).values()}
    running, owners = (
        planner_input.open_attempts(),
        {view.owner(j.owner_id, j.project_id) for j in (*jobs, new)},
    )
    factors = fair_tree.factors(ledger.shares(view, running, owners, now).standings())
    backlog = Backlog(view.cluster, factors)
    for job, tasks in (*jobs.items(), (new, 1)):
        if tasks:
            since = planner_input.waiting_since(job, view, now)
            backlog.put(planner_input.kind_of(job, view), Waiter(since, job.id, tasks))
    balances = reservation_charges.balances(today := days.today())
    members = Members(member_caps.spent(today), member_caps.outsiders(owners))
    snapshot = Snapshot(
        planner_input.board_of(running, view, now),
        planner_input.available_nodes(),
        balances,
        members,
    )
    found = forecast(snapshot, backlog, stamp := int(now.timestamp()), also=0)
    for error in found.errors[:1]:
        log.error("some reasons or estimates could not be worked out", exc_info=error)
    prospect, not_before = found.prospects[0], new.not_before
    why = found.reasons[backlog.entries[0][0].kind]
    reason = "" if prospect.start == stamp else why.text
    if reason and why.until:
        return Trial(reason, Expectation(advice=prospect.advice, not_until=why.until))
    if not_before and not_before > now:
        reason = f"Waiting until {timezone.localtime(not_before):%Y-%m-%d %H:%M:%S %Z}"
    return Trial(reason, Expectation.of(prospect, not_before))
