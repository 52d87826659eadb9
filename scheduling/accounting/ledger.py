"""Writing the ledger: the entries that charge projects, and the daily sums of those entries.

The charge formula is not here but in scheduling/core/charging.py. This module decides when the
formula is applied, and to which seconds. An attempt is charged for its whole seconds of running
time, and each day gets an entry for its part, once that day or the attempt has ended.

Entries are only ever added, and only under the scheduler lock. balances.py counts them against
allocations at their full value, and fair_share.py counts their weight, which decays.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from itertools import groupby
from operator import attrgetter
from typing import Any

from django.db.models import Sum

from scheduling.accounting import days
from scheduling.accounting.waits import BANDS, band_of
from scheduling.config.audit import SYSTEM_ACTOR
from scheduling.core import charging
from scheduling.core.charging import Cost
from scheduling.core.states import State
from scheduling.db.bulk_upsert import write
from scheduling.models import Attempt, Charge, Usage
from scheduling.planner import fair_tree

# The fields of `Usage` that add up the entries of one member, day and queue.
_SUMMED_FIELDS = (
    "core_seconds",
    "gpu_seconds",
    "weight",
    "runs",
    "wait_seconds",
    *(band.column for band in BANDS),
)
_UNIX_EPOCH = date(1970, 1, 1)


def charge(attempts: Iterable[Attempt]) -> None:
    """Charge attempts that have just ended and been saved, and refund work that the site lost."""
    entries: list[Charge] = []
    lost = []
    for attempt in attempts:
        if attempt.ended_at and (attempt.started_at or attempt.running_seconds):
            entries += _new_entries(attempt, attempt.charged_seconds, attempt.ended_at.timestamp())
            entries[-1].is_last = True
            if attempt.lost_by_site:
                lost.append(attempt)
    write_entries(entries)
    write_entries(_refunds_for_lost_work(lost))


def charge_so_far(seconds_run: Iterable[tuple[Attempt, int]], until: datetime) -> None:
    """Charge running attempts for the seconds that each had run by the midnight `until`.

    The caller must then save the attempts.
    """
    entries = []
    for attempt, seconds in seconds_run:
        entries += _new_entries(attempt, seconds, until.timestamp())
        attempt.charged_so_far = seconds
        attempt.charged_until = until
    write_entries(entries)


def write_entries(entries: Sequence[Charge]) -> None:
    """Add entries to the ledger, and to its daily sums in `Usage`."""
    sums = defaultdict[tuple[int, int, date, str], dict[str, Any]](
        lambda: dict.fromkeys(_SUMMED_FIELDS, 0)
    )
    for entry in entries:
        total = sums[entry.project_id, entry.user_id, entry.day, entry.queue]
        total["core_seconds"] += entry.core_seconds
        total["gpu_seconds"] += entry.gpu_seconds
        total["weight"] += entry.weight
        if entry.attempt_id is not None and entry.is_first:
            total["runs"] += 1
        if entry.wait_seconds is not None:
            total["wait_seconds"] += entry.wait_seconds
            total[band_of(entry.wait_seconds).column] += 1
    write(entries)
    rows = (
        Usage(project_id=project_id, user_id=user_id, day=day, queue=queue, **figures)
        for (project_id, user_id, day, queue), figures in sums.items()
    )
    write(rows, sums=_SUMMED_FIELDS)


def add_to_jobs(attempts: Iterable[Attempt]) -> None:
    """Add attempts that have just ended to their jobs' totals. Call before saving the jobs."""
    for attempt in attempts:
        cost = charging.cost(attempt.rate, attempt.charged_seconds)
        attempt.job.core_seconds += cost.core_seconds
        attempt.job.idle_core_seconds += idle_core_seconds(attempt)


def idle_core_seconds(attempt: Attempt) -> int:
    """Return the time for which an ended attempt held cores unused. This is not a charge."""
    if not attempt.cpu_seconds:  # Its node was lost before it had reported any.
        return 0
    return max(int(attempt.ncpus * attempt.charged_seconds - attempt.cpu_seconds), 0)


def uncharged_since(attempt: Attempt) -> float:
    """Return the Unix time from which the attempt has not yet been charged."""
    return (attempt.charged_until or attempt.started_at or attempt.dispatched_at).timestamp()


def uncharged_seconds(attempt: Attempt, now: datetime) -> float:
    """Return the running time of an open attempt that is not yet in the ledger."""
    elapsed = attempt.elapsed_seconds(now, attempt.task.state == State.SUSPENDED)
    return max(elapsed - attempt.charged_so_far, 0)


def weight_time(day: date) -> int:
    """Return the Unix time to which a day's stored weights are decayed: its midnight in UTC."""
    return (day - _UNIX_EPOCH).days * 86400


def weight_at(at: float, cost: Cost, seconds: float, end: float) -> float:
    """Return a charge's fair-share weight at a time, if it ran for the `seconds` before `end`."""
    if not seconds:
        return 0
    return cost.core_seconds / seconds * fair_tree.weight(end - seconds, end, at)


def weight_on(day: date, cost: Cost, seconds: float, end: float) -> float:
    """Return a charge's fair-share weight as an entry of that day stores it."""
    return weight_at(weight_time(day), cost, seconds, end)


def _new_entries(attempt: Attempt, total_seconds: int, until: float) -> list[Charge]:
    """Return an entry for each day, which together bring the attempt's charge up to the total."""
    job = attempt.job
    since = uncharged_since(attempt)
    new_seconds = total_seconds - attempt.charged_so_far
    if new_seconds < 0:
        # The node's final figure is lower than what was charged at midnight. The difference is
        # given back on the day before that midnight.
        since = until = since - 1
    entries = []
    charged = attempt.charged_so_far
    for part in days.divide(new_seconds, since, until):
        cost = charging.cost(attempt.rate, part.seconds, after=charged)
        charged += part.seconds
        entry = Charge(
            project_id=job.project_id,
            user_id=job.owner_id,
            job=job,
            attempt=attempt,
            queue=attempt.queue,
            day=part.day,
            is_first=False,
            is_last=False,
            core_seconds=cost.core_seconds,
            gpu_seconds=cost.gpu_seconds,
            running_seconds=part.seconds,
            weight=weight_on(part.day, cost, part.seconds, part.end),
        )
        entries.append(entry)
    if not attempt.charged_until:
        entries[0].is_first = True
        if attempt.task.runs <= 1:
            entries[0].wait_seconds = _wait_seconds(attempt)
    return entries


def _wait_seconds(attempt: Attempt) -> int:
    """Return how long the task waited from when it was free to start."""
    job = attempt.job
    free_since = max(filter(None, (job.submitted_at, job.not_before, attempt.task.freed_at)))
    return max(int((attempt.dispatched_at - free_since).total_seconds()), 0)


def _refunds_for_lost_work(lost: Sequence[Attempt]) -> list[Charge]:
    """Give back what each attempt ran since its last checkpoint, from its latest day backwards."""
    refunds: list[Charge] = []
    for job, attempts in groupby(sorted(lost, key=attrgetter("job_id")), attrgetter("job")):
        # An admin may have refunded part of the job while it ran, and nothing is refunded twice.
        job_entries = Charge.objects.filter(project=job.project_id, job=job)
        sums = job_entries.values_list("day", "queue").annotate(Sum("core_seconds"))
        refundable = {(day, queue): core_seconds for day, queue, core_seconds in sums}
        for attempt in attempts:
            lost_seconds = attempt.charged_seconds - attempt.saved_seconds
            for entry in Charge.objects.filter(attempt=attempt).order_by("-day", "-id"):
                entry.attempt = attempt
                seconds = min(lost_seconds, entry.seconds)
                lost_seconds -= seconds
                key = entry.day, entry.queue
                # A rate need not be whole, so dividing by it could cut a full refund short.
                if entry.cores_charged and round(entry.cores_charged * seconds) > refundable[key]:
                    seconds = min(seconds, int(refundable[key] // entry.cores_charged))
                if seconds and entry.seconds:
                    refund = _refund_of(entry, seconds / entry.seconds)
                    refundable[key] += refund.core_seconds
                    refunds.append(refund)
    return refunds


def _refund_of(entry: Charge, fraction: float) -> Charge:
    """Return an entry that takes back a fraction of another, at the rate that it was charged."""
    return Charge(
        project_id=entry.project_id,
        user_id=entry.user_id,
        job_id=entry.job_id,
        day=entry.day,
        queue=entry.queue,
        core_seconds=-round(entry.core_seconds * fraction),
        gpu_seconds=-round(entry.gpu_seconds * fraction),
        weight=-(entry.weight or 0) * fraction,
        author=SYSTEM_ACTOR,
        reason="The site lost this work",
    )
