"""When a job should start: the loop's forecast for those that wait, and a trial for a new one."""

from bisect import bisect_left
from datetime import UTC, datetime
from typing import NamedTuple

from django.contrib.auth.models import User
from django.utils import timezone

from scheduling import picture
from scheduling.accounting import caps, ledger
from scheduling.dialects.spec import Submission
from scheduling.lifecycle import finding, loading, reasons
from scheduling.lifecycle.admission import Admitted
from scheduling.lifecycle.submitting import start_time
from scheduling.models import Job, Outlook
from scheduling.planner import fair_tree
from scheduling.planner.backlog import Backlog, Waiter, lead_seconds
from scheduling.planner.cluster import WEEK, Owner
from scheduling.planner.forecast import Prospect, forecast
from scheduling.planner.limits import Members
from scheduling.planner.search import Snapshot
from scheduling.site_view import SiteView

RIVALS = 2000  # The oldest waiting jobs that a trial reckons with.


class Expectation(NamedTuple):
    start: datetime | None = None
    protected: bool = False
    advice: str = ""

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
        weeks = max((now - job.submitted_at).total_seconds(), 0) / WEEK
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
        position = bisect_left(curve, [picture.waiting_since(job, self.view) - lead])
        return Expectation.of(
            Prospect(curve[min(position, len(curve) - 1)][1] if curve else None), None
        )


class Trial(NamedTuple):
    reason: str  # Empty if it would start now.
    expectation: Expectation


def try_submission(
    submission: Submission, admitted: Admitted, owner: User, view: SiteView
) -> Trial:
    """As `try_out`, unless a hold or a dependency would keep the job from the planner."""
    conditions = [found for found in submission.conditions or () if not found.mirrored]
    refs = [condition.job for condition in conditions if condition.job]
    found = finding.find_all(refs)
    if None in found and admitted.spec.dialect != "sge":  # Grid Engine passes over such ids.
        raise finding.unknown(refs[found.index(None)])
    targets = finding.unfinished().filter(id__in=[each.job_id for each in found if each])
    if submission.hold:
        return Trial("Once you release it", Expectation())
    if waited_for := targets.order_by("id").values_list("id", flat=True)[:5]:
        return Trial(f"After job {', '.join(map(str, waited_for))}", Expectation())
    if len(refs) < len(conditions):
        return Trial("Once its dependencies are met", Expectation())
    return try_out(admitted, owner, view)


def try_out(admitted: Admitted, owner: User, view: SiteView) -> Trial:
    """What the planner would say of the job if it were submitted now."""
    now = timezone.now()
    new = Job(id=0, owner=owner, project=admitted.project, submitted_at=now)
    new.set_spec(admitted.spec)
    rivals = Job.objects.filter(ended_at=None, state__in=("queued", "running")).order_by("id")[
        :RIVALS
    ]
    jobs = {job: reasons.startable(job) for job in loading.with_live_tasks(rivals).values()}
    running, owners = (
        picture.open_attempts(),
        {view.owner(j.owner_id, j.project_id) for j in (*jobs, new)},
    )
    factors = fair_tree.factors(ledger.shares(view, running, owners, now).standings())
    backlog = Backlog(view.cluster, factors)
    for job, tasks in (*jobs.items(), (new, 1)):
        if tasks:
            backlog.put(
                picture.kind_of(job, view), Waiter(picture.waiting_since(job, view), job.id, tasks)
            )
    balances = ledger.balances(today := ledger.today())
    members = Members(caps.spent(today), caps.outsiders(owners))
    snapshot = Snapshot(
        picture.board_of(running, view, now), picture.available_nodes(), balances, members
    )
    found = forecast(snapshot, backlog, stamp := int(now.timestamp()), also=0)
    prospect, not_before = found.prospects[0], start_time(admitted.spec)
    reason = "" if prospect.start == stamp else found.reasons[backlog.entries[0][0].kind].text
    if not_before and not_before > now:
        reason = f"Waiting until {timezone.localtime(not_before):%Y-%m-%d %H:%M:%S %Z}"
    return Trial(reason, Expectation.of(prospect, not_before))
