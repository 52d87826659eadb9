"""Shares and budgets: two readings of one ledger.

An attempt is charged its granted cores times its running time, suspension excluded, to the day on
which it started. Allocations count that as it is, and fair share lets it decay.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple

from django.db.models import Sum
from django.utils import timezone

from scheduling.models import Allocation, Attempt, Membership, Project, Usage
from scheduling.models.writing import write
from scheduling.planner import fair_tree
from scheduling.planner.cluster import BOUNDLESS, Owner
from scheduling.site_view import SiteView

_REMEMBERED = timedelta(days=730)  # Far enough back for the start of the longest job.
_EPOCH = date(1970, 1, 1)


def _stamp(day: date) -> int:
    return (day - _EPOCH).days * 86400


def _weight(attempt: Attempt, seconds: float, end: datetime, at: float) -> float:
    return attempt.ncpus * fair_tree.weight(end.timestamp() - seconds, end.timestamp(), at)


def charge(attempts: Iterable[Attempt]) -> None:
    """Call with the turn, for attempts that have just ended."""
    sums: defaultdict[tuple[int, int, date], list[float]] = defaultdict(lambda: [0, 0, 0])
    for attempt in attempts:
        if (seconds := attempt.running_seconds) and attempt.ended_at:
            day = timezone.localdate(attempt.dispatched_at, timezone.get_default_timezone())
            total = sums[attempt.job.project_id, attempt.job.owner_id, day]
            total[0] += attempt.ncpus * seconds
            total[1] += attempt.ngpus * seconds
            total[2] += _weight(attempt, seconds, attempt.ended_at, _stamp(day))
    names = ("core_seconds", "gpu_seconds", "weight")
    rows = (
        Usage(project_id=project, user_id=user, day=day, **dict(zip(names, figures, strict=True)))
        for (project, user, day), figures in sums.items()
    )
    write(rows, sums=names)


def balances(today: date) -> dict[str, tuple[int, int]]:
    """Core-seconds and GPU-seconds left, for each project that has or had an allocation."""
    allocations, days = defaultdict(list), defaultdict(list)
    for allocation in Allocation.objects.select_related("project"):
        allocations[allocation.project].append(allocation)
    rows = Usage.objects.filter(project__in=allocations).values_list("project", "day")
    for project, *row in rows.annotate(Sum("core_seconds"), Sum("gpu_seconds")).order_by("day"):
        days[project].append(row)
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
        spans = ((n, allocations[n].starts_on, allocations[n].ends_on) for n in order)
        return [n for n, start, end in spans if (start or day) <= day <= (end or day)]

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
    for user, project, day, weight in rows.values_list("user", "project", "day", "weight"):
        age = now.timestamp() - _stamp(day)
        usage[view.owner(user, project)] += weight * 0.5 ** (age / fair_tree.HALF_LIFE)
    for attempt in running:
        seconds = attempt.elapsed_seconds(now, attempt.task.state == "suspended")
        owner = view.owner(attempt.job.owner_id, attempt.job.project_id)
        usage[owner] += _weight(attempt, seconds, now, now.timestamp())
    members = dict.fromkeys((*usage, *waiting), 1)
    for user, project, count in Membership.objects.values_list("user", "project", "shares"):
        members[view.owner(user, project)] = count
    return Shares(dict(Project.objects.values_list("name", "shares")), members, dict(usage))
