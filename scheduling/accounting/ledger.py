"""Shares and budgets: two readings of one ledger.

An attempt is charged its granted cores times its whole seconds of running time, suspension
excluded, to the day on which it started. Allocations count that as it is, and fair share lets it
decay.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import F, Q, Sum
from django.utils import timezone

from scheduling.accounting.waits import BANDS, band_of
from scheduling.models import Allocation, Attempt, Charge, Membership, Project, Usage
from scheduling.models.writing import write
from scheduling.planner import fair_tree
from scheduling.planner.cluster import BOUNDLESS, Owner
from scheduling.site_view import SiteView

_REMEMBERED = timedelta(days=730)  # Far enough back for the start of the longest job.
_RECENT = timedelta(weeks=12)
_SUMS: tuple[str, ...] = ("core_seconds", "gpu_seconds", "weight", "runs", "wait_seconds")
_SUMS += tuple(band.column for band in BANDS)
_EPOCH = date(1970, 1, 1)


def _stamp(day: date) -> int:
    return (day - _EPOCH).days * 86400


def _weight(attempt: Attempt, seconds: float, end: datetime, at: float) -> float:
    return attempt.ncpus * fair_tree.weight(end.timestamp() - seconds, end.timestamp(), at)


def today() -> date:
    """The books keep the site's time, whatever zone a page is shown in."""
    return timezone.localdate(timezone=timezone.get_default_timezone())


def day_of(attempt: Attempt) -> date:
    return timezone.localdate(attempt.dispatched_at, timezone.get_default_timezone())


def weight_on(attempt: Attempt, day: date) -> float:
    end = attempt.ended_at or attempt.dispatched_at
    return _weight(attempt, attempt.running_seconds, end, _stamp(day))


def add_to_jobs(attempts: Iterable[Attempt]) -> None:
    """For attempts that have just ended, before their jobs are written."""
    for attempt in attempts:
        attempt.job.core_seconds += (held := attempt.ncpus * attempt.charged_seconds)
        if attempt.cpu_seconds:  # Else its node was lost before it had reported any.
            attempt.job.idle_core_seconds += max(int(held - attempt.cpu_seconds), 0)


def charge(attempts: Iterable[Attempt]) -> None:
    """Call with the turn, for attempts that have just ended and been written."""
    entries = []
    for attempt in (a for a in attempts if a.ended_at and (a.started_at or a.running_seconds)):
        job, task, seconds = attempt.job, attempt.task, attempt.charged_seconds
        entry = Charge(project_id=job.project_id, user_id=job.owner_id, job=job, attempt=attempt)
        entry.queue, entry.day = attempt.queue, day_of(attempt)
        entry.core_seconds, entry.gpu_seconds = attempt.ncpus * seconds, attempt.ngpus * seconds
        if task.runs <= 1:
            free = max(filter(None, (job.submitted_at, job.not_before, task.freed_at)))
            entry.wait_seconds = max(int((attempt.dispatched_at - free).total_seconds()), 0)
        entries.append((entry, weight_on(attempt, entry.day)))
    enter(entries)


def enter(entries: Sequence[tuple[Charge, float]]) -> None:
    """Call with the turn. Each entry comes with its weight in fair share."""
    sums = defaultdict[tuple[int, int, date, str], dict[str, Any]](lambda: dict.fromkeys(_SUMS, 0))
    for entry, weight in entries:
        total = sums[entry.project_id, entry.user_id, entry.day, entry.queue]
        total["core_seconds"] += entry.core_seconds
        total["gpu_seconds"] += entry.gpu_seconds
        total["weight"] += weight
        total["runs"] += entry.attempt_id is not None
        if entry.wait_seconds is not None:
            total["wait_seconds"] += entry.wait_seconds
            total[band_of(entry.wait_seconds).column] += 1
    write(entry for entry, _ in entries)
    rows = (
        Usage(project_id=project, user_id=user, day=day, queue=queue, **figures)
        for (project, user, day, queue), figures in sums.items()
    )
    write(rows, sums=_SUMS)


def balances(
    today: date, only: Project | None = None, more: Iterable[tuple[str, date, int, int]] = ()
) -> dict[str, tuple[int, int]]:
    """Core-seconds and GPU-seconds left, for each project that has or had an allocation.

    `more` is charges to suppose as well: the project's name, the day and the two amounts.
    """
    allocations, days = defaultdict(list), defaultdict(list)
    for allocation in (only.allocations if only else Allocation.objects).select_related("project"):
        allocations[allocation.project].append(allocation)
    rows = Usage.objects.filter(project__in=allocations).values_list("project", "day")
    for project, *row in rows.annotate(Sum("core_seconds"), Sum("gpu_seconds")).order_by("day"):
        days[project].append(row)
    ids = {project.name: project.pk for project in allocations}
    for name, *row in more:
        days[ids.get(name, 0)].append(row)
    for charges in days.values():
        charges.sort(key=lambda charge: charge[0])
    return {
        project.name: (
            _left(
                own, [a.core_hours for a in own], [(d[0], d[1]) for d in days[project.pk]], today
            ),
            _left(own, [a.gpu_hours for a in own], [(d[0], d[2]) for d in days[project.pk]], today),
        )
        for project, own in allocations.items()
    }


def _left(
    allocations: list[Allocation],
    hours: Sequence[int | None],
    charges: list[tuple[date, float]],
    today: date,
) -> int:
    """A day's charge comes out of the allocations that cover it, the first to end first."""
    left: list[float] = [BOUNDLESS if amount is None else amount * 3600 for amount in hours]
    order = sorted(range(len(allocations)), key=lambda n: allocations[n].ends_on or date.max)

    def covering(day: date) -> list[int]:
        return [n for n in order if allocations[n].covers(day)]

    for day, seconds in charges:
        for position in (covers := covering(day)):
            taken = seconds if position == covers[-1] else min(seconds, max(left[position], 0))
            left[position], seconds = left[position] - taken, seconds - taken
    return int(sum(left[position] for position in covering(today)))


class Shares(NamedTuple):
    of_projects: dict[str, int]
    of_members: dict[Owner, int]
    usage: dict[Owner, float]  # Core-seconds, decayed to now.

    def standings(self) -> dict[Hashable, fair_tree.Standing]:
        return fair_tree.of_projects(self.of_projects, self.of_members, self.usage)


def shares(
    view: SiteView, running: Iterable[Attempt], waiting: Iterable[Owner], now: datetime
) -> Shares:
    """Running jobs count as they go. A user of an open project has one share in it."""
    usage: defaultdict[Owner, float] = defaultdict(float)
    rows = Usage.objects.filter(day__gt=now.date() - _REMEMBERED)
    # What is older counts for under a thousandth, unless it ran for weeks from that day.
    rows = rows.filter(Q(day__gt=now.date() - _RECENT) | Q(weight__gt=4 * F("core_seconds") + 1))
    for user, project, day, weight in rows.values_list("user", "project", "day", "weight"):
        age = now.timestamp() - _stamp(day)
        usage[view.owner(user, project)] += weight * 0.5 ** (age / fair_tree.HALF_LIFE)
    usage.update({owner: max(weight, 0) for owner, weight in usage.items()})  # After corrections.
    for attempt in running:
        seconds = attempt.elapsed_seconds(now, attempt.task.state == "suspended")
        owner = view.owner(attempt.job.owner_id, attempt.job.project_id)
        usage[owner] += _weight(attempt, seconds, now, now.timestamp())
    members = dict.fromkeys((*usage, *waiting), 1)
    for user, project, count in Membership.objects.values_list("user", "project", "shares"):
        members[view.owner(user, project)] = count
    return Shares(dict(Project.objects.values_list("name", "shares")), members, dict(usage))
