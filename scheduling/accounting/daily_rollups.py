"""Daily rollups for the admins' overview: what ran on each day, and how runs ended on each node.

The rollups count what really ran, so refunds and reservations are left out. They follow the ledger,
which only grows and does so in the order of its ids, so each entry is read once. A task does that
each minute, an import does it as it goes, and the overview first reads the few that are left.
"""

from collections import defaultdict
from dataclasses import asdict, dataclass, fields
from datetime import date
from typing import NamedTuple

from django.db import transaction
from django.db.models import Max

from nodes.models import Node
from scheduling.accounting import days
from scheduling.db.bulk_upsert import write
from scheduling.models import Attempt, Capacity, Charge, DailyRollup, RollupCursor
from scheduling.models.ledger import seconds_of_entry

TASK = "scheduling.accounting.daily_rollups.update_rollups"
BATCH_SIZE = 2000  # Entries whose sums are written in one transaction.
MAX_ENTRIES_PER_UPDATE = 200_000  # A few seconds' work, since other tasks wait for the worker.
# Besides a non-zero exit status, these causes may be a node's fault. Limits and users cause others.
_FAILURE_CAUSES = ("signal", "launch", "stagein", "stageout")
_WHOLE_SITE = ""  # The `node` of the rollup that has the site's usage.


class SiteCapacity(NamedTuple):
    """The size of the whole site."""

    cores: int
    gpus: int


@dataclass
class _Totals:
    """The fields of `DailyRollup` that are added up."""

    core_seconds: int = 0
    gpu_seconds: int = 0
    runs: int = 0
    failures: int = 0


def capacity() -> SiteCapacity:
    """Return the cores and GPUs of today's nodes."""
    nodes = list(Node.objects.exclude(cpus=0))
    return SiteCapacity(
        cores=sum(node.schedulable_cpus for node in nodes),
        gpus=sum(node.total_gpus for node in nodes),
    )


def update_rollups() -> None:
    """Record any change in capacity, and roll up new entries. django-q2 runs this each minute."""
    current = capacity()
    recorded = Capacity.objects.order_by("day").values_list("cores", "gpus").last()
    if current.cores and current != recorded:
        Capacity.objects.update_or_create(day=days.today(), defaults=current._asdict())
    catch_up(MAX_ENTRIES_PER_UPDATE)


def catch_up(max_entries: int) -> int:
    """Add at most so many unread ledger entries to the rollups. Return about how many are left."""
    newest_id = Charge.objects.aggregate(id=Max("id"))["id"] or 0
    goal_id = min(newest_id, _last_rolled_up_id() + max_entries)
    while (done_id := _last_rolled_up_id()) < goal_id:
        last_id = min(done_id + BATCH_SIZE, goal_id)
        rollups = _roll_up(done_id, last_id)
        with transaction.atomic():
            RollupCursor.objects.get_or_create(pk=1)
            # If the cursor has moved, another process has added these entries meanwhile.
            if RollupCursor.objects.filter(entry=done_id).update(entry=last_id):
                write(rollups, sums=tuple(field.name for field in fields(_Totals)))
    return max(newest_id - done_id, 0)


def _last_rolled_up_id() -> int:
    return RollupCursor.objects.filter(pk=1).values_list("entry", flat=True).first() or 0


def _roll_up(after_id: int, last_id: int) -> list[DailyRollup]:
    """Return what this range of ledger entries adds to the rollups."""
    node_names = dict(Node.objects.values_list("pk", "name"))
    in_range = Charge.objects.filter(id__gt=after_id, id__lte=last_id).exclude(attempt=None)
    entries = in_range.values_list(
        "attempt", "day", "core_seconds", "running_seconds", "is_last", "weight", named=True
    )
    # The attempts are read by id, since for a join PostgreSQL would read every attempt there is.
    rows = Attempt.objects.filter(pk__in={entry.attempt for entry in entries}).values_list(
        "pk",
        "dispatched_at",
        "started_at",
        "ended_at",
        "node",
        "cause",
        "exit_code",
        "ncpus",
        "ngpus",
        named=True,
    )
    attempts = {row.pk: row for row in rows}
    totals = defaultdict[tuple[date, str], _Totals](_Totals)
    for entry in entries:
        attempt = attempts[entry.attempt]
        seconds = seconds_of_entry(entry.running_seconds, entry.core_seconds, attempt.ncpus)
        seconds_by_day = {entry.day: seconds}
        if entry.weight is None:  # An entry of an earlier release stands for a whole attempt.
            start = (attempt.started_at or attempt.dispatched_at).timestamp()
            end = (attempt.ended_at or attempt.dispatched_at).timestamp()
            seconds_by_day = {part.day: part.seconds for part in days.divide(seconds, start, end)}
        for day, seconds_that_day in seconds_by_day.items():
            # This is the capacity that was in use, whatever it was charged.
            site = totals[day, _WHOLE_SITE]
            site.core_seconds += attempt.ncpus * seconds_that_day
            site.gpu_seconds += attempt.ngpus * seconds_that_day
        if entry.is_last and attempt.node in node_names:
            node = totals[max(seconds_by_day), node_names[attempt.node]]
            node.runs += 1
            if attempt.cause in _FAILURE_CAUSES or (attempt.cause == "exit" and attempt.exit_code):
                node.failures += 1
    return [DailyRollup(day=day, node=name, **asdict(sums)) for (day, name), sums in totals.items()]
