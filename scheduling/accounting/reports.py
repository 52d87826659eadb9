"""Reading the ledger. Sums come from the daily sums, so they cost little however many jobs ran."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from django.contrib.auth.models import User
from django.db.models import QuerySet, Sum
from django.utils import timezone

from scheduling.accounting.waits import BANDS, Band
from scheduling.models import Charge, Job, Project, Usage

JOBS_AT_ONCE = 2000


@dataclass(frozen=True)
class UsageQuery:
    """A part of a project's books. Both days belong to it."""

    project: Project
    since: date | None = None
    until: date | None = None
    user: str = ""
    queue: str = ""

    def _lookups(self) -> dict[str, Any]:
        given = {"project": self.project, "day__gte": self.since, "day__lte": self.until}
        given |= {"user__username": self.user, "queue": self.queue}  # type: ignore[dict-item]
        return {name: value for name, value in given.items() if value}

    @property
    def charges(self) -> QuerySet[Charge]:
        return Charge.objects.filter(**self._lookups())

    @property
    def days(self) -> QuerySet[Usage]:
        return Usage.objects.filter(**self._lookups())


@dataclass
class Figures:
    core_seconds: int = 0
    gpu_seconds: int = 0
    runs: int = 0

    def add(self, core_seconds: float, gpu_seconds: float, runs: int) -> None:
        self.core_seconds += round(core_seconds)
        self.gpu_seconds += round(gpu_seconds)
        self.runs += runs


@dataclass
class Report:
    total: Figures
    by_user: dict[str, Figures]  # The largest first, as are the queues.
    by_queue: dict[str, Figures]
    by_month: dict[date, Figures]  # In order, with the months between in which nothing ran.
    waits: dict[Band, int]
    mean_wait_seconds: float | None


def report(extract: UsageQuery) -> Report:
    sums = [Sum(name) for name in ("core_seconds", "gpu_seconds", "runs")]
    waits = [Sum(name) for name in ("wait_seconds", *(band.column for band in BANDS))]
    total, waited = Figures(), [0] * len(waits)
    users, queues = defaultdict[int, Figures](Figures), defaultdict[str, Figures](Figures)
    for user, queue, *row in extract.days.values_list("user", "queue").annotate(*sums, *waits):
        for figures in (total, users[user], queues[queue]):
            figures.add(*row[:3])
        waited = [int(so_far + more) for so_far, more in zip(waited, row[3:], strict=True)]
    months = defaultdict[date, Figures](Figures)
    for day, *row in extract.days.values_list("day").annotate(*sums):
        months[day.replace(day=1)].add(*row)
    names = dict(User.objects.filter(pk__in=users).values_list("pk", "username"))
    return Report(
        total,
        _largest_first({names[user]: figures for user, figures in users.items()}),
        _largest_first(queues),
        {month: months[month] for month in _months(min(months), max(months))} if months else {},
        dict(zip(BANDS, waited[1:], strict=True)),
        waited[0] / sum(waited[1:]) if any(waited[1:]) else None,
    )


def _largest_first(groups: dict[str, Figures]) -> dict[str, Figures]:
    return dict(sorted(groups.items(), key=lambda item: (-item[1].core_seconds, item[0])))


def _months(first: date, last: date) -> Iterator[date]:
    while first <= last:
        yield first
        first = last_day(first) + timedelta(days=1)


def last_day(month: date) -> date:
    return (month.replace(day=28) + timedelta(days=4)).replace(day=1) - timedelta(days=1)


def most_wasteful(extract: UsageQuery, count: int = 10) -> list[Job]:
    """By the core time that they held and did not use, among jobs that began in the period."""
    jobs = Job.objects.filter(project=extract.project, idle_core_seconds__gt=0)
    for lookup, day, after in (("gte", extract.since, 0), ("lt", extract.until, 1)):
        if day:
            midnight = datetime.combine(day, time(), timezone.get_default_timezone())
            jobs = jobs.filter(**{f"started_at__{lookup}": midnight + timedelta(days=after)})
    if extract.user:
        jobs = jobs.filter(owner__username=extract.user)
    if extract.queue:
        jobs = jobs.filter(queue__name=extract.queue)
    return list(jobs.select_related("owner").order_by("-idle_core_seconds")[:count])


class JobRow(NamedTuple):
    """A job's charges, less its refunds; or a correction, or a reservation's idle time."""

    project: str
    job: int | None
    user: str
    name: str
    queue: str
    state: str
    day: date
    runs: int
    core_seconds: int
    gpu_seconds: int
    note: str


def job_rows(extract: UsageQuery) -> Iterator[JobRow]:
    """A few at a time, so that memory stays flat and no transaction is held open meanwhile."""
    names = ("job", "user__username", "job__name", "queue", "job__state", "day", "attempt")
    charges = extract.charges.values_list(*names, "core_seconds", "gpu_seconds", "reason")
    project, after = extract.project.name, 0
    while True:
        ahead = extract.charges.filter(job__gt=after).order_by("job").values_list("job", flat=True)
        last = next(iter(ahead[JOBS_AT_ONCE : JOBS_AT_ONCE + 1]), None)
        some = charges.filter(job__gt=after, **({"job__lte": last} if last else {}))
        for _, group in groupby(some.order_by("job", "id").iterator(JOBS_AT_ONCE), itemgetter(0)):
            runs, cores, gpus, reasons, about = set(), 0, 0, [], ()
            for entry in group:
                about, (attempt, core_seconds, gpu_seconds, reason) = about or entry[:6], entry[6:]
                runs.add(attempt)
                cores, gpus = cores + core_seconds, gpus + gpu_seconds
                reasons += [reason] * bool(reason and reason not in reasons)
            figures = len(runs - {None}), cores, gpus
            yield JobRow._make((project, *about, *figures, "; ".join(reasons)))
        if not last:
            break
        after = last
    for _, user, _, queue, _, day, _, *amounts in charges.filter(job=None).order_by("id"):
        yield JobRow._make((project, None, user, "", queue, "", day, 0, *amounts))
