"""What really ran on each day, and how runs ended on each node.

Refunds and reservations do not count here. These sums follow the ledger, which is only added to and
in the order of its ids, so each entry is read once: by a task that runs each minute or, if it comes
first, for the overview.
"""

from collections import defaultdict
from datetime import date

from django.db import transaction
from django.db.models import Max

from nodes.models import Node
from nodes.user_io import channels
from scheduling.accounting import days
from scheduling.core import charging
from scheduling.core.size import Size
from scheduling.db.bulk_upsert import write
from scheduling.models import Attempt, Capacity, Charge, DailyRollup, RollupCursor

TASK = "scheduling.accounting.daily_rollups.keep_up"
BATCH_SIZE = 10_000
AT_ONE_GO = 20 * BATCH_SIZE  # Some seconds' work: the same worker sends the mail.
_SUMS = ("core_seconds", "gpu_seconds", "runs", "failures")
# The ends that a node may be to blame for, beside an exit status. Limits and users cause the rest.
_FAILURES = ("signal", "launch", "stagein", "stageout")


def capacity() -> tuple[int, int]:
    """The cores and GPUs of today's nodes."""
    nodes = list(Node.objects.exclude(cpus=0))
    cores = sum((node.total_cpus or 0) * node.jobs_per_core for node in nodes)
    return cores, sum(node.total_gpus for node in nodes)


def keep_up() -> None:
    cores, gpus = capacity()
    if cores and Capacity.objects.order_by("day").values_list("cores", "gpus").last() != (
        cores,
        gpus,
    ):
        Capacity.objects.update_or_create(day=days.today(), defaults={"cores": cores, "gpus": gpus})
    catch_up(until=_mark() + AT_ONE_GO)


def _mark() -> int:
    return RollupCursor.objects.filter(pk=1).values_list("entry", flat=True).first() or 0


def catch_up(until: int | None = None) -> None:
    newest = Charge.objects.aggregate(id=Max("id"))["id"] or 0
    newest = min(newest, until or newest)
    while (done := _mark()) < newest:
        if newest - done > BATCH_SIZE:
            channels.release_worker_slot()
        upto = min(done + BATCH_SIZE, newest)
        rows = _sums(done, upto)
        with transaction.atomic():
            RollupCursor.objects.get_or_create(pk=1)
            if RollupCursor.objects.filter(entry=done).update(entry=upto):  # Else another has.
                write(rows, sums=_SUMS)


def _sums(after: int, upto: int) -> list[DailyRollup]:
    names = dict(Node.objects.values_list("pk", "name"))
    sums = defaultdict[tuple[date, str], list[float]](lambda: [0] * len(_SUMS))
    facts: tuple[str, ...] = (
        "dispatched_at",
        "started_at",
        "ended_at",
        "node",
        "cause",
        "exit_code",
    )
    facts += ("ncpus", "mem_bytes", "ngpus")
    entries = Charge.objects.filter(id__gt=after, id__lte=upto).exclude(attempt=None)
    rows = entries.values_list("attempt", "day", "core_seconds", "is_last", "weight")
    # By their ids, since for a join PostgreSQL would read every attempt that there is.
    attempts = Attempt.objects.filter(pk__in={row[0] for row in rows}).values_list("pk", *facts)
    known = {pk: rest for pk, *rest in attempts}
    for pk, day, charged, is_last, weight in rows:
        sent, start, end, node, cause, code, *amounts = known[pk]
        size = Size(*amounts)  # What ran is counted, whatever it was charged.
        seconds = charging.seconds_paid_for(size, charged)
        parts = [(day, seconds)]
        if weight is None:  # It stands for a whole attempt.
            period = (start or sent).timestamp(), (end or sent).timestamp()
            parts = [part[:2] for part in days.divide(seconds, *period)]
        for day, part in parts:
            total = sums[day, ""]
            total[0] += size.cores * part
            total[1] += size.gpus * part
        if is_last and node in names:
            (total := sums[day, names[node]])[2] += 1
            total[3] += cause in _FAILURES or (cause == "exit" and bool(code))
    return [
        DailyRollup(day=day, node=node, **dict(zip(_SUMS, figures, strict=True)))
        for (day, node), figures in sums.items()
    ]
