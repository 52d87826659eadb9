"""The admins' overview of the whole site over a period.

It reads only daily sums and the running jobs, so it costs little however many jobs have run.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta

from django.db.models import Count, Min, Q, Sum
from django.utils import timezone

from scheduling.accounting import daily_rollups, ledger
from scheduling.accounting.days import divide, midnight, today
from scheduling.accounting.waits import BANDS
from scheduling.cluster.node_health import FailingNode, failing_nodes
from scheduling.core import charging
from scheduling.models import Attempt, Capacity, DailyRollup, Job, Mail, Project, Usage

MAX_DAYS = 3660
MAX_NEW_ENTRIES = 10_000  # Of the ledger, that one visit adds to the daily sums.


@dataclass
class Utilisation:
    """The core-seconds and GPU-seconds that were used, and those that the site had."""

    core_seconds: float
    gpu_seconds: float
    core_capacity_seconds: float
    gpu_capacity_seconds: float

    @property
    def utilisation(self) -> float:
        return self.core_seconds / self.core_capacity_seconds if self.core_capacity_seconds else 0

    @property
    def gpu_utilisation(self) -> float:
        return self.gpu_seconds / self.gpu_capacity_seconds if self.gpu_capacity_seconds else 0


@dataclass
class DayUtilisation(Utilisation):
    """The utilisation of one day."""

    day: date
    seconds: float  # The day's length. For today it is the time so far.


@dataclass
class QueueWaits:
    """How long tasks waited in a queue. `bands` has the counts for accounting/waits.py's bands."""

    name: str
    started: int
    mean_wait_seconds: float | None
    bands: dict[str, int]
    queued_now: int


@dataclass
class ProjectUse:
    """A project's part of the site's use, beside its part of the fair-share weights."""

    name: str
    core_seconds: float
    part_of_use: float
    shares: int
    part_of_shares: float


@dataclass
class PendingMail:
    """The mail that has not been sent yet."""

    count: int
    oldest_at: datetime | None
    last_error: str


@dataclass
class Overview:
    """Everything that the overview page and its API route show."""

    since: date
    until: date
    cores: int
    gpus: int
    total: Utilisation
    days: list[DayUtilisation]
    queues: list[QueueWaits]
    projects: list[ProjectUse]  # The largest first.
    failing_nodes: list[FailingNode]
    mail: PendingMail
    uncounted_entries: int  # Of the ledger, which utilisation and failing nodes still lack.

    @property
    def mean_wait_seconds(self) -> float:
        waited = sum(queue.started * (queue.mean_wait_seconds or 0) for queue in self.queues)
        return waited / (sum(queue.started for queue in self.queues) or 1)


def build_overview(since: date, until: date) -> Overview:
    """Return the overview for the days from `since` to `until`, both included."""
    uncounted_entries = daily_rollups.catch_up(MAX_NEW_ENTRIES)
    now = timezone.now()
    cores, gpus = daily_rollups.capacity()
    days = {day.day: day for day in _empty_days(since, until, cores, gpus, now)}
    rollups = DailyRollup.objects.filter(day__range=(since, until), node="")
    for day, core_seconds, gpu_seconds in rollups.values_list("day", "core_seconds", "gpu_seconds"):
        days[day].core_seconds = core_seconds
        days[day].gpu_seconds = gpu_seconds
    uncharged = _add_running_attempts(days, now)
    total = Utilisation(
        core_seconds=sum(day.core_seconds for day in days.values()),
        gpu_seconds=sum(day.gpu_seconds for day in days.values()),
        core_capacity_seconds=sum(day.core_capacity_seconds for day in days.values()),
        gpu_capacity_seconds=sum(day.gpu_capacity_seconds for day in days.values()),
    )
    return Overview(
        since=since,
        until=until,
        cores=cores,
        gpus=gpus,
        total=total,
        days=list(days.values()),
        queues=_queue_waits(since, until),
        projects=_project_use(since, until, uncharged),
        failing_nodes=failing_nodes(since, until),
        mail=pending_mail(),
        uncounted_entries=uncounted_entries,
    )


def _empty_days(
    since: date, until: date, cores_now: int, gpus_now: int, now: datetime
) -> Iterator[DayUtilisation]:
    """Yield each day with the capacity that the site had then, and no use."""
    earlier = Capacity.objects.filter(day__lt=today()).order_by("day")
    sizes = [*earlier.values_list("day", "cores", "gpus"), (today(), cores_now, gpus_now)]
    change_days = [day for day, _, _ in sizes]
    for offset in range((until - since).days + 1):
        day = since + timedelta(days=offset)
        end = min(midnight(day + timedelta(days=1)), now.timestamp())
        seconds = max(end - midnight(day), 0)
        _, cores, gpus = sizes[max(bisect_right(change_days, day) - 1, 0)]
        yield DayUtilisation(0.0, 0.0, cores * seconds, gpus * seconds, day, seconds)


def _add_running_attempts(days: dict[date, DayUtilisation], now: datetime) -> dict[int, float]:
    """Add the running time that is not yet in the ledger, and return its cost by project id."""
    uncharged = defaultdict[int, float](float)
    running = Attempt.objects.filter(ended_at=None).exclude(started_at=None)
    running = running.select_related("job", "task").only(
        "billing",
        *("job__project", "task__state", "ncpus", "mem_bytes", "ngpus"),
        *("started_at", "ended_at", "measured_at", "running_seconds"),
        *("suspended_by", "preempted", "displaced", "charged_so_far", "charged_until"),
    )
    for attempt in running.iterator():
        seconds = round(ledger.uncharged_seconds(attempt, now))
        for day, part, _ in divide(seconds, ledger.uncharged_since(attempt), now.timestamp()):
            if day in days:
                days[day].core_seconds += attempt.ncpus * part
                days[day].gpu_seconds += attempt.ngpus * part
                uncharged[attempt.job.project_id] += charging.cost(attempt.rate, part).core_seconds
    return uncharged


def _queue_waits(since: date, until: date) -> list[QueueWaits]:
    sums = [Sum(name) for name in ("wait_seconds", *(band.column for band in BANDS))]
    rows = Usage.objects.filter(day__range=(since, until)).values_list("queue").annotate(*sums)
    waits = {name: (seconds, *counts) for name, seconds, *counts in rows if any(counts)}
    queued = Job.objects.filter(ended_at=None, state="queued").values_list("queue__name")
    waiting = Counter(dict(queued.annotate(Count("id"))))
    queues = []
    for name in sorted({*waits, *waiting}):
        seconds, *counts = map(int, waits.get(name, [0] * len(sums)))
        bands = {band.key: count for band, count in zip(BANDS, counts, strict=True)}
        mean = seconds / sum(counts) if any(counts) else None
        queues.append(QueueWaits(name, sum(counts), mean, bands, waiting[name]))
    return queues


def _project_use(since: date, until: date, uncharged: dict[int, float]) -> list[ProjectUse]:
    rows = Usage.objects.filter(day__range=(since, until)).values_list("project")
    charged = dict(rows.annotate(Sum("core_seconds")))
    used = {p: charged.get(p.pk, 0) + uncharged.get(p.pk, 0) for p in Project.objects.all()}
    all_use = sum(max(seconds, 0) for seconds in used.values())
    all_shares = sum(project.shares for project in used) or 1
    return [
        ProjectUse(
            project.name, seconds, seconds / all_use, project.shares, project.shares / all_shares
        )
        for project, seconds in sorted(used.items(), key=lambda item: -item[1])
        if seconds > 0
    ]


def pending_mail() -> PendingMail:
    """Return how much mail is unsent, since when, and the latest error."""
    due = Mail.objects.filter(~Q(due_at=None))
    summary = due.aggregate(count=Count("id"), oldest=Min("created_at"))
    error = due.exclude(error="").order_by("-due_at").values_list("error", flat=True).first()
    return PendingMail(summary["count"], summary["oldest"], error or "")
