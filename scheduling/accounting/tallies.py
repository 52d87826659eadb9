"""What really ran on each day, and how runs ended on each node.

The ledger charges a whole run to the day on which it began, which would show a month-long job as
one impossible day. These sums follow the ledger, which is only added to and in the order of its
ids, so each entry is read once: by a task that runs each minute or, if it comes first, for the
overview.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from functools import lru_cache

from django.db import transaction
from django.db.models import Max
from django.utils import timezone

from nodes import channels
from nodes.models import Node
from scheduling.models import Attempt, Charge, Tally, TallyMark
from scheduling.models.writing import write

TASK = "scheduling.accounting.tallies.keep_up"
AT_ONCE = 10_000
AT_ONE_GO = 20 * AT_ONCE  # Some seconds' work: the same worker sends the mail.
_SUMS = ("core_seconds", "gpu_seconds", "runs", "failures")
# The ends that a node may be to blame for, beside an exit status. Limits and users cause the rest.
_FAILURES = ("signal", "launch", "stagein", "stageout")


@lru_cache(4096)
def midnight(day: date) -> float:
    return datetime.combine(day, time(), timezone.get_default_timezone()).timestamp()


def spread(start: datetime, end: datetime) -> Iterator[tuple[date, float]]:
    """The site's days between two moments, each with its part of the whole."""
    day = start.astimezone(timezone.get_default_timezone()).date()
    first = at = start.timestamp()
    last = end.timestamp()
    while (boundary := midnight(day + timedelta(days=1))) < last:
        yield day, (boundary - at) / (last - first)
        day, at = day + timedelta(days=1), boundary
    yield day, (last - at) / (last - first) if last > first else 1


def keep_up() -> None:
    catch_up(until=_mark() + AT_ONE_GO)


def _mark() -> int:
    return TallyMark.objects.filter(pk=1).values_list("entry", flat=True).first() or 0


def catch_up(until: int | None = None) -> None:
    newest = Charge.objects.aggregate(id=Max("id"))["id"] or 0
    newest = min(newest, until or newest)
    while (done := _mark()) < newest:
        if newest - done > AT_ONCE:
            channels.step_aside()
        upto = min(done + AT_ONCE, newest)
        rows = _sums(done, upto)
        with transaction.atomic():
            TallyMark.objects.get_or_create(pk=1)
            if TallyMark.objects.filter(entry=done).update(entry=upto):  # Else another has.
                write(rows, sums=_SUMS)


def _sums(after: int, upto: int) -> list[Tally]:
    names = dict(Node.objects.values_list("pk", "name"))
    sums = defaultdict[tuple[date, str], list[float]](lambda: [0] * len(_SUMS))
    facts = ("dispatched_at", "started_at", "ended_at", "node", "cause", "exit_code")
    entries = Charge.objects.filter(id__gt=after, id__lte=upto)
    held = {pk: rest for pk, *rest in entries.values_list("attempt", "core_seconds", "gpu_seconds")}
    # By their ids, since for a join PostgreSQL would read every attempt that there is.
    attempts = Attempt.objects.filter(pk__in=held.keys() - {None}).values_list("pk", *facts)
    for pk, sent, start, end, node, cause, code in attempts:
        cores, gpus = held[pk]
        for day, part in spread(start or sent, end or sent):
            (total := sums[day, ""])[0] += cores * part
            total[1] += gpus * part
        if node in names:
            (total := sums[day, names[node]])[2] += 1
            total[3] += cause in _FAILURES or (cause == "exit" and bool(code))
    return [
        Tally(day=day, node=node, **dict(zip(_SUMS, figures, strict=True)))
        for (day, node), figures in sums.items()
    ]
