"""The whole site over a period, for its admins. It costs little however many jobs have run."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from operator import itemgetter

from django.db.models import Count, Min, Q, Sum
from django.utils import timezone

from scheduling.accounting import daily_rollups, ledger
from scheduling.accounting.days import divide, midnight, today
from scheduling.accounting.waits import BANDS
from scheduling.cluster.node_health import FailingNode, failing
from scheduling.core import charging
from scheduling.models import Attempt, Capacity, DailyRollup, Job, Mail, Project, Usage

MAX_DAYS = 3660


@dataclass
class Use:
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
class Day(Use):
    day: date
    seconds: float  # Today has only those so far.


@dataclass
class QueueWaits:
    name: str
    started: int
    mean_wait_seconds: float | None
    bands: dict[str, int]
    queued_now: int


@dataclass
class ProjectUse:
    name: str
    core_seconds: float
    part_of_use: float
    shares: int
    part_of_shares: float


@dataclass
class PendingMail:
    count: int
    oldest_at: datetime | None
    last_error: str


@dataclass
class Overview:
    since: date
    until: date
    cores: int
    gpus: int
    total: Use
    days: list[Day]
    queues: list[QueueWaits]
    projects: list[ProjectUse]  # The largest first.
    failing_nodes: list[FailingNode]
    mail: PendingMail

    @property
    def mean_wait_seconds(self) -> float:
        waited = sum(queue.started * (queue.mean_wait_seconds or 0) for queue in self.queues)
        return waited / (sum(queue.started for queue in self.queues) or 1)


def overview(since: date, until: date) -> Overview:
    daily_rollups.catch_up()
    now, (cores, gpus) = timezone.now(), daily_rollups.capacity()
    earlier = Capacity.objects.filter(day__lt=today()).order_by("day")
    sizes = [*earlier.values_list("day", "cores", "gpus"), (today(), cores, gpus)]
    used = {since + timedelta(days=n): [0.0, 0.0] for n in range((until - since).days + 1)}
    ended = DailyRollup.objects.filter(day__range=(since, until), node="")
    for day, *amounts in ended.values_list("day", "core_seconds", "gpu_seconds"):
        used[day] = amounts
    unbilled: dict[int, float] = {}
    running = Attempt.objects.filter(ended_at=None).exclude(started_at=None)
    running = running.select_related("job", "task").only(
        *("job__project", "task__state", "ncpus", "mem_bytes", "ngpus"),
        *("started_at", "ended_at", "measured_at", "running_seconds"),
        *("suspended_by", "preempted", "displaced", "charged_so_far", "charged_until"),
    )
    for attempt in running:
        seconds, project = round(ledger.uncharged_seconds(attempt, now)), attempt.job.project_id
        for day, part, _ in divide(seconds, ledger.uncharged_since(attempt), now.timestamp()):
            if day in used:
                used[day][0] += attempt.ncpus * part
                used[day][1] += attempt.ngpus * part
                unbilled[project] = (
                    unbilled.get(project, 0) + charging.cost(attempt.size, part).core_seconds
                )
    days = []
    for day, (core_seconds, gpu_seconds) in used.items():
        end = min(midnight(day + timedelta(days=1)), now.timestamp())
        length = max(end - midnight(day), 0)
        _, had, cards = sizes[max(bisect_right(sizes, day, key=itemgetter(0)) - 1, 0)]
        days.append(Day(core_seconds, gpu_seconds, had * length, cards * length, day, length))
    total = Use(*(sum(getattr(day, name) for day in days) for name in Use.__annotations__))
    queues, projects = _queues(since, until), _projects(since, until, unbilled)
    nodes_failing = failing(since, until)
    return Overview(
        since, until, cores, gpus, total, days, queues, projects, nodes_failing, pending_mail()
    )


def _queues(since: date, until: date) -> list[QueueWaits]:
    sums = [Sum(name) for name in ("wait_seconds", *(band.column for band in BANDS))]
    rows = Usage.objects.filter(day__range=(since, until)).values_list("queue").annotate(*sums)
    waits = {name: figures for name, *figures in rows if any(figures[1:])}
    queued = Job.objects.filter(ended_at=None, state="queued").values_list("queue__name")
    waiting, found = Counter(dict(queued.annotate(Count("id")))), []
    for name in sorted({*waits, *waiting}):
        seconds, *counts = map(int, waits.get(name, [0] * len(sums)))
        bands = {band.key: count for band, count in zip(BANDS, counts, strict=True)}
        mean = seconds / sum(counts) if any(counts) else None
        found.append(QueueWaits(name, sum(counts), mean, bands, waiting[name]))
    return found


def _projects(since: date, until: date, unbilled: dict[int, float]) -> list[ProjectUse]:
    rows = Usage.objects.filter(day__range=(since, until)).values_list("project")
    charged = dict(rows.annotate(Sum("core_seconds")))
    used = {p: charged.get(p.pk, 0) + unbilled.get(p.pk, 0) for p in Project.objects.all()}
    all_use, all_shares = sum(max(n, 0) for n in used.values()), sum(p.shares for p in used) or 1
    return [
        ProjectUse(project.name, own, own / all_use, project.shares, project.shares / all_shares)
        for project, own in sorted(used.items(), key=lambda item: -item[1])
        if own > 0
    ]


def pending_mail() -> PendingMail:
    due = Mail.objects.filter(~Q(due_at=None))
    found = due.aggregate(count=Count("id"), oldest=Min("created_at"))
    error = due.exclude(error="").order_by("-due_at").values_list("error", flat=True).first()
    return PendingMail(found["count"], found["oldest"], error or "")
