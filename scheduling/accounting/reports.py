"""Reports on a project's usage: totals by user, queue and month, and a row for each job.

Totals are read from the ledger's daily sums, so they cost little however many jobs ran.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from django.contrib.auth.models import User
from django.db.models import QuerySet, Sum
from django.utils import timezone

from scheduling.accounting.waits import BANDS, Band
from scheduling.models import Charge, Job, Project, Usage

JOBS_PER_QUERY = 2000


@dataclass(frozen=True)
class UsageQuery:
    """A selection from a project's ledger. The period includes both `since` and `until`."""

    project: Project
    since: date | None = None
    until: date | None = None
    user: str = ""
    queue: str = ""

    def _lookups(self) -> dict[str, Any]:
        lookups = {
            "project": self.project,
            "day__gte": self.since,
            "day__lte": self.until,
            "user__username": self.user,
            "queue": self.queue,
        }
        return {name: value for name, value in lookups.items() if value}

    @property
    def charges(self) -> QuerySet[Charge]:
        """The selected ledger entries."""
        return Charge.objects.filter(**self._lookups())

    @property
    def days(self) -> QuerySet[Usage]:
        """The daily sums of the selected entries."""
        return Usage.objects.filter(**self._lookups())


@dataclass
class Figures:
    """The totals in one line of a report."""

    core_seconds: int = 0
    gpu_seconds: int = 0
    runs: int = 0

    def add(self, core_seconds: float, gpu_seconds: float, runs: int) -> None:
        self.core_seconds += round(core_seconds)
        self.gpu_seconds += round(gpu_seconds)
        self.runs += runs


@dataclass
class Report:
    """The totals of a `UsageQuery`, and how long its tasks waited to start."""

    total: Figures
    by_user: dict[str, Figures]  # The largest first, as are the queues.
    by_queue: dict[str, Figures]
    by_month: dict[date, Figures]  # In order, with the months between in which nothing ran.
    waits: dict[Band, int]  # The number of tasks in each band.
    mean_wait_seconds: float | None


def report(query: UsageQuery) -> Report:
    """Add up the selected usage."""
    sums = [Sum("core_seconds"), Sum("gpu_seconds"), Sum("runs")]
    wait_sums = [Sum("wait_seconds"), *(Sum(band.column) for band in BANDS)]
    total = Figures()
    by_user_id = defaultdict[int, Figures](Figures)
    by_queue = defaultdict[str, Figures](Figures)
    waits = dict.fromkeys(BANDS, 0)
    total_wait_seconds = 0
    rows = query.days.values_list("user", "queue").annotate(*sums, *wait_sums)
    for user_id, queue, core_seconds, gpu_seconds, runs, wait_seconds, *band_counts in rows:
        for figures in (total, by_user_id[user_id], by_queue[queue]):
            figures.add(core_seconds, gpu_seconds, runs)
        total_wait_seconds += int(wait_seconds)
        for band, count in zip(BANDS, band_counts, strict=True):
            waits[band] += int(count)

    by_month = defaultdict[date, Figures](Figures)
    for day, core_seconds, gpu_seconds, runs in query.days.values_list("day").annotate(*sums):
        by_month[day.replace(day=1)].add(core_seconds, gpu_seconds, runs)
    months = list(_months(min(by_month), max(by_month))) if by_month else []

    names = dict(User.objects.filter(pk__in=by_user_id).values_list("pk", "username"))
    wait_count = sum(waits.values())
    return Report(
        total=total,
        by_user=_largest_first({names[pk]: figures for pk, figures in by_user_id.items()}),
        by_queue=_largest_first(by_queue),
        by_month={month: by_month[month] for month in months},
        waits=waits,
        mean_wait_seconds=total_wait_seconds / wait_count if wait_count else None,
    )


def _largest_first(groups: dict[str, Figures]) -> dict[str, Figures]:
    names = sorted(groups, key=lambda name: (-groups[name].core_seconds, name))
    return {name: groups[name] for name in names}


def _months(first: date, last: date) -> Iterator[date]:
    while first <= last:
        yield first
        first = last_day(first) + timedelta(days=1)


def last_day(month: date) -> date:
    """Return the last day of the month that a date is in."""
    return (month.replace(day=28) + timedelta(days=4)).replace(day=1) - timedelta(days=1)


def most_wasteful(query: UsageQuery, count: int = 10) -> list[Job]:
    """Return the jobs with the most idle core time, among those that started in the period."""
    jobs = Job.objects.filter(project=query.project, idle_core_seconds__gt=0)
    if query.since:
        jobs = jobs.filter(started_at__gte=_start_of(query.since))
    if query.until:
        jobs = jobs.filter(started_at__lt=_start_of(query.until) + timedelta(days=1))
    if query.user:
        jobs = jobs.filter(owner__username=query.user)
    if query.queue:
        jobs = jobs.filter(queue__name=query.queue)
    return list(jobs.select_related("owner").order_by("-idle_core_seconds")[:count])


def _start_of(day: date) -> datetime:
    return datetime.combine(day, time(), timezone.get_default_timezone())


class JobRow(NamedTuple):
    """A job's charges less its refunds, or a correction, or a reservation's idle time.

    The fields are the columns of the CSV export, so users see their names.
    """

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


def job_rows(query: UsageQuery) -> Iterator[JobRow]:
    """Yield a row for each job, and then one for each entry that belongs to no job.

    Jobs are read a few at a time, so that memory stays flat and no transaction is held open.
    """
    entries = query.charges.values_list(
        "job",
        "user__username",
        "job__name",
        "job__state",
        "queue",
        "day",
        "attempt",
        "core_seconds",
        "gpu_seconds",
        "reason",
        named=True,
    )
    after_job = 0
    while True:
        ids = query.charges.filter(job__gt=after_job).order_by("job").values_list("job", flat=True)
        last_job = next(iter(ids[JOBS_PER_QUERY : JOBS_PER_QUERY + 1]), None)
        page = entries.filter(job__gt=after_job).order_by("job", "id")
        if last_job:
            page = page.filter(job__lte=last_job)
        for _, of_one_job in groupby(page, attrgetter("job")):
            yield _to_row(query.project, list(of_one_job))
        if not last_job:
            break
        after_job = last_job
    for entry in entries.filter(job=None).order_by("id"):
        yield _to_row(query.project, [entry])


def _to_row(project: Project, entries: list[Any]) -> JobRow:
    """Add up the entries of one row. Its queue and day are those of the first entry."""
    first = entries[0]
    return JobRow(
        project=project.name,
        job=first.job,
        user=first.user__username,
        name=first.job__name or "",
        queue=first.queue,
        state=first.job__state or "",
        day=first.day,
        runs=len({entry.attempt for entry in entries} - {None}),
        core_seconds=sum(entry.core_seconds for entry in entries),
        gpu_seconds=sum(entry.gpu_seconds for entry in entries),
        note="; ".join(dict.fromkeys(entry.reason for entry in entries if entry.reason)),
    )
