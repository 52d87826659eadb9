"""Reports on a project's usage: totals by user, queue and month, and a row for each job.

Totals are read from the ledger's daily sums, so they cost little however many jobs ran.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple

from django.contrib.auth.models import User
from django.db.models import Count, Min, QuerySet, Sum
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
    jobs = jobs.select_related("owner").defer("spec_json")
    return list(jobs.order_by("-idle_core_seconds")[:count])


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

    Rows are read a few at a time, so that memory stays flat and no transaction is held open.
    """
    for entries in _in_batches(query.charges, "job"):
        yield from _rows(query.project, entries, "job")
    for entries in _in_batches(query.charges.filter(job=None), "id"):
        yield from _rows(query.project, entries, "id")


def _in_batches(entries: QuerySet[Charge], column: str) -> Iterator[QuerySet[Charge]]:
    """Split the entries by ranges of a column. Those with the same value stay together."""
    rest = entries.filter(**{f"{column}__gt": 0})
    while ends := list(rest.order_by(column).values_list(column)[JOBS_PER_QUERY:][:1]):
        [(last,)] = ends
        yield rest.filter(**{f"{column}__lte": last})
        rest = entries.filter(**{f"{column}__gt": last})
    yield rest


def _rows(project: Project, entries: QuerySet[Charge], column: str) -> list[JobRow]:
    """Return a row for each value of the column, with the queue and day of its first entry.

    The database adds the entries up, since one array can have millions.
    """
    groups = entries.values_list(column).order_by(column)
    sums = Min("id"), Count("attempt", distinct=True), Sum("core_seconds"), Sum("gpu_seconds")
    totals = list(groups.annotate(*sums))
    firsts = Charge.objects.filter(id__in=[first_id for _, first_id, *_ in totals]).values_list(
        "id", "job", "user__username", "job__name", "queue", "job__state", "day"
    )
    facts = {entry[0]: entry[1:] for entry in firsts}
    notes = defaultdict(list)
    reasons = entries.exclude(reason="").values_list(column, "reason").annotate(first=Min("id"))
    for key, reason, _ in reasons.order_by("first"):
        notes[key].append(reason)
    rows = []
    for key, first_id, runs, core_seconds, gpu_seconds in totals:
        job, user, name, queue, state, day = facts[first_id]
        rows.append(
            JobRow(
                project=project.name,
                job=job,
                user=user,
                name=name or "",
                queue=queue,
                state=state or "",
                day=day,
                runs=runs,
                core_seconds=core_seconds,
                gpu_seconds=gpu_seconds,
                note="; ".join(notes[key]),
            )
        )
    return rows
