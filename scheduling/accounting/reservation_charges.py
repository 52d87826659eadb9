"""Charging a project for its lead's reservation: the cores and GPUs that no job in it used.

The jobs in a reservation are charged like any others, so the two kinds of charge together pay for
all that was held. What a reservation may still cost is a reserved charge on the project's balance.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from django.db.models import F, QuerySet

from scheduling.accounting import balances, days, ledger
from scheduling.config.audit import SYSTEM_ACTOR
from scheduling.core import charging
from scheduling.core.charging import NO_COST, Cost, Rate
from scheduling.models import Attempt, Charge, Project, Reservation
from scheduling.planner.cluster import UNLIMITED


class _Run(NamedTuple):
    """An attempt inside a reservation, which pays for its own part of it."""

    start: float
    end: float
    rate: Rate


class _IdlePeriod(NamedTuple):
    """One day's part of one occurrence of a reservation, and the cost of what no job used in it."""

    day: date
    cost: Cost
    end: float


def not_fully_charged() -> QuerySet[Reservation]:
    """Return the approved reservations that a project has not yet been charged for in full."""
    owing = Reservation.objects.filter(approved=True, charged_until__lt=F("ends_at"))
    return owing.select_related("project")


def _runs_in(reservation: Reservation, *, include_running: bool) -> list[_Run]:
    """Return the attempts that ran in the part of the reservation that is not yet charged."""
    since = reservation.charged_until
    if not (reservation.pk and since):
        return []
    attempts = Attempt.objects.filter(reservation=reservation.pk).exclude(ended_at__lt=since)
    rows = attempts.values_list(
        "started_at", "ended_at", "running_seconds", "ncpus", "billing", "ngpus"
    )
    runs = []
    for started_at, ended_at, running_seconds, cores, billing, gpus in rows:
        if started_at and (ended_at or include_running):
            start = started_at.timestamp()
            end = start + int(running_seconds) if ended_at else UNLIMITED
            runs.append(_Run(start, end, Rate(cores if billing is None else billing, gpus)))
    return runs


def _rate(reservation: Reservation) -> Rate:
    return Rate(reservation.paid_cores, reservation.gpus)


def _idle_periods(
    reservation: Reservation, until: float, runs: Sequence[_Run]
) -> Iterator[_IdlePeriod]:
    """Yield the periods from the reservation's last charge up to `until`."""
    since = reservation.charged_until.timestamp() if reservation.charged_until else 0
    rate = _rate(reservation)
    last_run_end = max((run.end for run in runs), default=0)
    for opens, closes in reservation.times:
        start = max(opens, since)
        end = min(closes, until)
        if start < end:
            for period in days.between(start, end):
                runs_then = runs if period.start < last_run_end else ()
                yield _IdlePeriod(period.day, _idle_cost(rate, period, runs_then), period.end)


def _idle_cost(rate: Rate, period: days.DayPeriod, runs: Sequence[_Run]) -> Cost:
    """Return the cost of the period at that rate, less what the runs pay for themselves."""
    held = [(rate, period.end - period.start)]
    for run in runs:
        overlap = min(period.end, run.end) - max(period.start, run.start)
        if overlap > 0:
            held.append((run.rate, -overlap))
    cost = charging.total_cost(held)
    return Cost(max(cost.core_seconds, 0), max(cost.gpu_seconds, 0))


def future_charges(reservation: Reservation, until: float = UNLIMITED) -> list[balances.DayCharge]:
    """Return the most that the reservation, with its project's jobs in it, can still cost."""
    periods = _idle_periods(reservation, until, _runs_in(reservation, include_running=False))
    project = str(reservation.project)
    return [balances.DayCharge(project, period.day, period.cost) for period in periods]


def reserved_charges(today: date, only: Project | None = None) -> dict[str, Cost]:
    """Return what each project's reservations hold back from its balance, by project name.

    Days after the end of today's allocations are left for later allocations to cover.
    """
    reserved = defaultdict[str, Cost](Cost)
    for reservation in not_fully_charged().filter(project=only) if only else not_fully_charged():
        assert reservation.project
        for future in future_charges(reservation, _end_of_allocations(reservation.project, today)):
            reserved[future.project] = reserved[future.project].plus(future.cost)
    for project, cost in _uncharged_runs(only):
        reserved[project] = reserved[project].plus(cost)
    return dict(reserved)


def _end_of_allocations(project: Project, today: date) -> float:
    """Return the Unix time at which the last of the allocations that cover today ends."""
    ends = [each.ends_on or date.max for each in project.allocations.all() if each.covers(today)]
    last_day = max(ends, default=date.max)
    return days.midnight(last_day + timedelta(days=1)) if last_day < date.max else UNLIMITED


def _uncharged_runs(only: Project | None) -> Iterator[tuple[str, Cost]]:
    """Yield what running jobs owe for time for which their reservation has been charged already.

    That time was left out of the reservation's charge, and is not yet in the jobs' own.
    """
    in_reservations = Attempt.objects.filter(ended_at=None, reservation__isnull=False)
    running = in_reservations.exclude(started_at=None)
    paid = Reservation.objects.filter(pk__in=running.values("reservation")).exclude(project=None)
    for reservation in paid.filter(project=only) if only else paid:
        assert reservation.charged_until
        for attempt in running.filter(reservation=reservation.pk, job__project=reservation.project):
            seconds = reservation.charged_until.timestamp() - ledger.uncharged_since(attempt)
            yield str(reservation.project), charging.cost(attempt.rate, max(round(seconds), 0))


def unreserved_balances(today: date, only: Project | None = None) -> dict[str, Cost]:
    """Return what each project has left for jobs outside its own reservations."""
    reserved = reserved_charges(today, only)
    return {
        project: balance.minus(reserved.get(project, NO_COST))
        for project, balance in balances.by_project(today, only).items()
    }


def charge(reservation: Reservation, until: float) -> None:
    """Charge for the reservation's idle time up to a Unix time. Call under the scheduler lock."""
    assert reservation.project_id
    core_rate = reservation.paid_cores
    entries: dict[date, Charge] = {}
    for period in _idle_periods(reservation, until, _runs_in(reservation, include_running=True)):
        if period.cost == NO_COST:
            continue
        entry = entries.setdefault(period.day, _empty_entry(reservation, period.day))
        entry.core_seconds += period.cost.core_seconds
        entry.gpu_seconds += period.cost.gpu_seconds
        # For fair share, the idle time counts as if the whole reservation was idle at the end.
        seconds = period.cost.core_seconds / (core_rate or 1)
        weight = ledger.weight_on(period.day, period.cost, seconds, period.end)
        entry.weight = (entry.weight or 0) + weight
    ledger.write_entries(list(entries.values()))
    reservation.charged_until = datetime.fromtimestamp(until, UTC)
    Reservation.objects.filter(pk=reservation.pk).update(charged_until=reservation.charged_until)


def _empty_entry(reservation: Reservation, day: date) -> Charge:
    return Charge(
        project_id=reservation.project_id,
        user_id=reservation.owner_id,
        reservation=reservation.pk,
        queue=reservation.queue,
        day=day,
        core_seconds=0,
        gpu_seconds=0,
        author=SYSTEM_ACTOR,
        reason=f"Reserved as {reservation.name or reservation}, and used by no job",
    )


def charge_finished_periods(now: float) -> float:
    """Charge for each day and occurrence that has ended. Return when the next occurrence ends."""
    last_midnight = days.midnight(days.day_at(now))
    next_end = float(UNLIMITED)
    for reservation in not_fully_charged():
        assert reservation.charged_until
        ends = [end for _, end in reservation.times]
        until = max([last_midnight, *(end for end in ends if end <= now)])
        if until > reservation.charged_until.timestamp():
            charge(reservation, until)
        next_end = min([next_end, *(end for end in ends if end > now)])
    return next_end
