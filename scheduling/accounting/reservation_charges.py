"""What a project pays for its lead's reservation: the cores and GPUs that no job in it used.

The jobs in it are charged as any others, so together they pay for all that was held. What is still
to be charged is set aside of the project's balance.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from django.db.models import F, QuerySet

from scheduling.accounting import days, ledger
from scheduling.config.audit import SYSTEM_ACTOR
from scheduling.core import charging
from scheduling.core.charging import NO_COST, Cost, Rate
from scheduling.core.size import Size
from scheduling.models import Attempt, Charge, Project, Reservation
from scheduling.planner.cluster import UNLIMITED


class _Run(NamedTuple):
    """An attempt inside a reservation, which pays for its own part of it."""

    start: float
    end: float
    rate: Rate


def unsettled() -> QuerySet[Reservation]:
    owing = Reservation.objects.filter(approved=True, charged_until__lt=F("ends_at"))
    return owing.select_related("project")


def _jobs(reservation: Reservation, *, running_too: bool) -> list[_Run]:
    if not (reservation.pk and (since := reservation.charged_until)):
        return []
    attempts = Attempt.objects.filter(reservation=reservation.pk).exclude(ended_at__lt=since)
    runs = []
    rows = attempts.values_list(
        "started_at", "ended_at", "running_seconds", "ncpus", "mem_bytes", "ngpus"
    )
    for started_at, ended_at, seconds, cores, mem_bytes, gpus in rows:
        if started_at and (ended_at or running_too):
            start = started_at.timestamp()
            end = start + int(seconds) if ended_at else UNLIMITED
            runs.append(_Run(start, end, charging.rate(Size(cores, mem_bytes, gpus))))
    return runs


def _rate(reservation: Reservation) -> Rate:
    return charging.rate(reservation.size._replace(cores=reservation.paid_cores))


def _idle(
    reservation: Reservation, until: float, runs: Sequence[_Run]
) -> Iterator[tuple[date, int, int, float]]:
    """For each day's part of each occurrence: core-seconds, GPU-seconds, and where it ends."""
    since = reservation.charged_until.timestamp() if reservation.charged_until else 0
    rate = _rate(reservation)
    last_end = max((run.end for run in runs), default=0)
    for opens, closes in reservation.times:
        if max(opens, since) < min(closes, until):
            for day, start, end in days.between(max(opens, since), min(closes, until)):
                cores, gpus = rate.cores * (end - start), rate.gpus * (end - start)
                for run in runs if start < last_end else ():
                    overlap = max(min(end, run.end) - max(start, run.start), 0)
                    cores -= run.rate.cores * overlap
                    gpus -= run.rate.gpus * overlap
                yield day, max(round(cores), 0), max(round(gpus), 0), end


def future_charges(
    reservation: Reservation, until: float = UNLIMITED
) -> list[tuple[str, date, int, int]]:
    """The most that it can still cost, with its project's jobs in it, for `ledger.balances`."""
    parts = _idle(reservation, until, _jobs(reservation, running_too=False))
    return [(str(reservation.project), day, cores, gpus) for day, cores, gpus, _ in parts]


def reserved_charges(today: date, only: Project | None = None) -> dict[str, Cost]:
    """By project. Days after the end of today's allocations are left to later ones."""
    found = defaultdict[str, Cost](Cost)
    for reservation in unsettled().filter(project=only) if only else unsettled():
        assert reservation.project
        ends = [a.ends_on for a in reservation.project.allocations.all() if a.covers(today)]
        last = max((end or date.max for end in ends), default=date.max)
        until = days.midnight(last + timedelta(days=1)) if last < date.max else UNLIMITED
        for name, _, cores, gpus in future_charges(reservation, until):
            found[name] = found[name].plus(Cost(cores, gpus))
    for name, cost in _run_and_uncharged(only):
        found[name] = found[name].plus(cost)
    return dict(found)


def _run_and_uncharged(only: Project | None) -> Iterator[tuple[str, Cost]]:
    """What a project's jobs have run in time for which its reservation is charged, and they not."""
    running = Attempt.objects.filter(ended_at=None, reservation__isnull=False).exclude(
        started_at=None
    )
    paid = Reservation.objects.filter(pk__in=running.values("reservation")).exclude(project=None)
    for reservation in paid.filter(project=only) if only else paid:
        assert reservation.charged_until
        for attempt in running.filter(reservation=reservation.pk, job__project=reservation.project):
            seconds = reservation.charged_until.timestamp() - ledger.uncharged_since(attempt)
            seconds = max(round(seconds), 0)
            yield str(reservation.project), charging.cost(attempt.size, seconds)


def balances(today: date) -> dict[str, Cost]:
    """What is left for jobs outside their project's reservations."""
    aside = reserved_charges(today)
    return {
        name: balance.minus(aside.get(name, NO_COST))
        for name, balance in ledger.balances(today).items()
    }


def charge(reservation: Reservation, until: float) -> None:
    """Call with the turn."""
    assert reservation.project_id
    entries: dict[date, Charge] = {}
    for day, cores, gpus, end in _idle(reservation, until, _jobs(reservation, running_too=True)):
        if cores or gpus:
            entry = entries.setdefault(day, _entry(reservation, day))
            entry.core_seconds += cores
            entry.gpu_seconds += gpus
            seconds = cores / (_rate(reservation).cores or 1)
            weight = ledger.weight_on(day, cores, seconds, end)
            entry.weight = (entry.weight or 0) + weight
    ledger.enter([*entries.values()])
    reservation.charged_until = datetime.fromtimestamp(until, UTC)
    Reservation.objects.filter(pk=reservation.pk).update(charged_until=reservation.charged_until)


def _entry(reservation: Reservation, day: date) -> Charge:
    entry = Charge(project_id=reservation.project_id, user_id=reservation.owner_id, day=day)
    entry.core_seconds = entry.gpu_seconds = 0
    entry.queue, entry.reservation, entry.author = reservation.queue, reservation.pk, SYSTEM_ACTOR
    entry.reason = f"Reserved as {reservation.name or reservation}, and used by no job"
    return entry


def charge_finished_periods(now: float) -> float:
    """Each day and each occurrence, once it has ended. Returns when the next occurrence ends."""
    midnight, next_end = days.midnight(days.day_at(now)), float(UNLIMITED)
    for reservation in unsettled():
        assert reservation.charged_until
        ends = [end for _, end in reservation.times]
        until = max([midnight, *(end for end in ends if end <= now)])
        if until > reservation.charged_until.timestamp():
            charge(reservation, until)
        next_end = min([next_end, *(end for end in ends if end > now)])
    return next_end
