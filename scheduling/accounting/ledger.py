"""Shares and budgets: two readings of one ledger.

core/charging.py has the formula for an attempt's whole seconds of running time.
Each day gets the part that ran on it, once that day or the attempt has ended.
Allocations count that as it is, and fair share lets it decay.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from datetime import date, datetime, timedelta
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from django.db.models import F, Q, Sum

from scheduling.accounting import days
from scheduling.accounting.waits import BANDS, band_of
from scheduling.config.audit import SYSTEM_ACTOR
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import charging
from scheduling.core.charging import Cost
from scheduling.core.states import State
from scheduling.db.bulk_upsert import write
from scheduling.models import Allocation, Attempt, Charge, Membership, Project, Usage
from scheduling.planner import fair_tree
from scheduling.planner.cluster import UNLIMITED, Owner

_REMEMBERED = timedelta(days=730)  # Far enough back for the start of the longest job.
_RECENT = timedelta(weeks=12)
_SUMS: tuple[str, ...] = ("core_seconds", "gpu_seconds", "weight", "runs", "wait_seconds")
_SUMS += tuple(band.column for band in BANDS)
_EPOCH = date(1970, 1, 1)


def _stamp(day: date) -> int:
    return (day - _EPOCH).days * 86400


def _weight(core_seconds: float, seconds: float, end: float, at: float) -> float:
    """Decay a charge that was spread evenly over the `seconds` before `end`."""
    return core_seconds / seconds * fair_tree.weight(end - seconds, end, at) if seconds else 0


def weight_on(day: date, core_seconds: float, seconds: float, end: float) -> float:
    """Return what such a charge counts for in fair share, as a day's sum stores it."""
    return _weight(core_seconds, seconds, end, _stamp(day))


def idle_core_seconds(attempt: Attempt) -> int:
    """Return the time for which an ended attempt held cores and did not use them."""
    if not attempt.cpu_seconds:  # Its node was lost before it had reported any.
        return 0
    return max(int(attempt.ncpus * attempt.charged_seconds - attempt.cpu_seconds), 0)


def add_to_jobs(attempts: Iterable[Attempt]) -> None:
    """For attempts that have just ended, before their jobs are written."""
    for attempt in attempts:
        attempt.job.core_seconds += charging.cost(
            attempt.size, attempt.charged_seconds
        ).core_seconds
        attempt.job.idle_core_seconds += idle_core_seconds(attempt)


def uncharged_since(attempt: Attempt) -> float:
    """In Unix time."""
    return (attempt.charged_until or attempt.started_at or attempt.dispatched_at).timestamp()


def uncharged_seconds(attempt: Attempt, now: datetime) -> float:
    elapsed = attempt.elapsed_seconds(now, attempt.task.state == State.SUSPENDED)
    return max(elapsed - attempt.charged_so_far, 0)


def charge(attempts: Iterable[Attempt]) -> None:
    """Call with the turn, for attempts that have just ended and been written."""
    entries, lost = [], []
    for attempt in attempts:
        if attempt.ended_at and (attempt.started_at or attempt.running_seconds):
            entries += _entries(attempt, attempt.charged_seconds, attempt.ended_at.timestamp())
            entries[-1].is_last = True
            lost += [attempt] * attempt.lost_by_site
    enter(entries)
    enter(_refunds(lost))


def charge_so_far(parts: Iterable[tuple[Attempt, int]], until: datetime) -> None:
    """Enter what open attempts had run by a midnight. Call with the turn, and then write them."""
    entries = []
    for attempt, seconds in parts:
        entries += _entries(attempt, seconds, until.timestamp())
        attempt.charged_so_far, attempt.charged_until = seconds, until
    enter(entries)


def _entries(attempt: Attempt, seconds: int, until: float) -> list[Charge]:
    """Those that bring the attempt's charge up to `seconds`."""
    job, task, since, entries = attempt.job, attempt.task, uncharged_since(attempt), []
    if (more := seconds - attempt.charged_so_far) < 0:  # Its node's last word was lower.
        since = until = since - 1
    for day, part, end in days.divide(more, since, until):
        entry = Charge(project_id=job.project_id, user_id=job.owner_id, job=job, attempt=attempt)
        entry.queue, entry.day, entry.is_first, entry.is_last = attempt.queue, day, False, False
        entry.core_seconds, entry.gpu_seconds = charging.cost(attempt.size, part)
        entry.weight = weight_on(day, entry.core_seconds, part, end)
        entries.append(entry)
    if not attempt.charged_until:
        entries[0].is_first = True
        if task.runs <= 1:
            free = max(filter(None, (job.submitted_at, job.not_before, task.freed_at)))
            entries[0].wait_seconds = max(int((attempt.dispatched_at - free).total_seconds()), 0)
    return entries


def _refunds(lost: Sequence[Attempt]) -> list[Charge]:
    """Work that the site lost is given back: all of a run since its last checkpoint."""
    refunds: list[Charge] = []
    for job, attempts in groupby(sorted(lost, key=attrgetter("job_id")), attrgetter("job")):
        own = Charge.objects.filter(project=job.project_id, job=job)
        # An admin may have refunded some of it while it ran.
        sums = own.values_list("day", "queue").annotate(Sum("core_seconds"))
        unrefunded = {(day, queue): cores for day, queue, cores in sums}
        for attempt in attempts:
            seconds = attempt.charged_seconds - attempt.saved_seconds
            for entry in Charge.objects.filter(attempt=attempt).order_by("-day", "-id"):
                part = min(seconds, charging.seconds_paid_for(attempt.size, entry.core_seconds))
                seconds -= part
                key = entry.day, entry.queue
                part = min(part, charging.seconds_paid_for(attempt.size, unrefunded[key]))
                if part:
                    refund = _refund(entry, attempt, part)
                    unrefunded[key] += refund.core_seconds
                    refunds.append(refund)
    return refunds


def _refund(entry: Charge, attempt: Attempt, seconds: int) -> Charge:
    refund = Charge(project_id=entry.project_id, user_id=entry.user_id, job_id=entry.job_id)
    refund.day, refund.queue, refund.author = entry.day, entry.queue, SYSTEM_ACTOR
    refund.core_seconds, refund.gpu_seconds = charging.cost(attempt.size, -seconds)
    refund.weight = (entry.weight or 0) * refund.core_seconds / (entry.core_seconds or 1)
    refund.reason = "The site lost this work"
    return refund


def enter(entries: Sequence[Charge]) -> None:
    """Call with the turn."""
    sums = defaultdict[tuple[int, int, date, str], dict[str, Any]](lambda: dict.fromkeys(_SUMS, 0))
    for entry in entries:
        total = sums[entry.project_id, entry.user_id, entry.day, entry.queue]
        total["core_seconds"] += entry.core_seconds
        total["gpu_seconds"] += entry.gpu_seconds
        total["weight"] += entry.weight
        total["runs"] += entry.attempt_id is not None and entry.is_first
        if entry.wait_seconds is not None:
            total["wait_seconds"] += entry.wait_seconds
            total[band_of(entry.wait_seconds).column] += 1
    write(entries)
    rows = (
        Usage(project_id=project, user_id=user, day=day, queue=queue, **figures)
        for (project, user, day, queue), figures in sums.items()
    )
    write(rows, sums=_SUMS)


def balances(
    today: date, only: Project | None = None, more: Iterable[tuple[str, date, int, int]] = ()
) -> dict[str, Cost]:
    """Core-seconds and GPU-seconds left, for each project that has or had an allocation.

    `more` is charges to suppose as well: the project's name, the day and the two amounts.
    """
    allocations, charged = defaultdict(list), defaultdict(list)
    for allocation in (only.allocations if only else Allocation.objects).select_related("project"):
        allocations[allocation.project].append(allocation)
    rows = Usage.objects.filter(project__in=allocations).values_list("project", "day")
    for project, *row in rows.annotate(Sum("core_seconds"), Sum("gpu_seconds")).order_by("day"):
        charged[project].append(row)
    ids = {project.name: project.pk for project in allocations}
    for name, *row in more:
        charged[ids.get(name, 0)].append(row)
    for charges in charged.values():
        charges.sort(key=lambda charge: charge[0])
    return {
        project.name: Cost(
            _left(
                own, [a.core_hours for a in own], [(d[0], d[1]) for d in charged[project.pk]], today
            ),
            _left(
                own, [a.gpu_hours for a in own], [(d[0], d[2]) for d in charged[project.pk]], today
            ),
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
    left: list[float] = [UNLIMITED if amount is None else amount * 3600 for amount in hours]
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

    def standings(self) -> dict[Hashable, fair_tree.FairShareRank]:
        return fair_tree.rank_projects(self.of_projects, self.of_members, self.usage)


def shares(
    config: ClusterConfig, running: Iterable[Attempt], waiting: Iterable[Owner], now: datetime
) -> Shares:
    """Running jobs count as they go. A user of an open project has one share in it."""
    usage: defaultdict[Owner, float] = defaultdict(float)
    rows = Usage.objects.filter(day__gt=now.date() - _REMEMBERED)
    # What is older counts for under a thousandth, unless it ran for weeks from that day.
    rows = rows.filter(Q(day__gt=now.date() - _RECENT) | Q(weight__gt=4 * F("core_seconds") + 1))
    for user, project, day, weight in rows.values_list("user", "project", "day", "weight"):
        age = now.timestamp() - _stamp(day)
        usage[config.owner(user, project)] += weight * fair_tree.decay(age)
    usage.update({owner: max(weight, 0) for owner, weight in usage.items()})  # After corrections.
    for attempt in running:
        owner, stamp = config.owner(attempt.job.owner_id, attempt.job.project_id), now.timestamp()
        seconds = uncharged_seconds(attempt, now)
        usage[owner] += _weight(charging.rate(attempt.size).cores * seconds, seconds, stamp, stamp)
    members = dict.fromkeys((*usage, *waiting), 1)
    for user, project, count in Membership.objects.values_list("user", "project", "shares"):
        members[config.owner(user, project)] = count
    return Shares(dict(Project.objects.values_list("name", "shares")), members, dict(usage))
