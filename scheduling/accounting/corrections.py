"""Putting the books right. Nothing is edited: each correction is a new entry, with a reason."""

from datetime import date

from django.contrib.auth.models import User
from django.db.models import Max, QuerySet, Sum

from scheduling.accounting import days, ledger
from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.db.locking import scheduler_lock
from scheduling.models import Charge, Job, Project

MAX_SECONDS = 10**14


def _signed(author: User, reason: str) -> dict[str, str]:
    if not author.is_superuser:
        raise RequestError(ErrorCode.PERMISSION, "only an admin may correct the ledger")
    if not reason.strip():
        raise RequestError(ErrorCode.VALUE, "a correction needs a reason")
    return {"author": author.username, "reason": printable(reason.strip())[:300]}


def correct(
    project: Project,
    user: User,
    core_seconds: int,
    gpu_seconds: int = 0,
    *,
    reason: str,
    author: User,
    day: date | None = None,
) -> Charge:
    """A negative amount gives hours back. The day decides which allocation has them."""
    today = days.today()
    if not 0 < max(abs(core_seconds), abs(gpu_seconds)) <= MAX_SECONDS:
        raise RequestError(ErrorCode.VALUE, "the amount is zero, or beyond reason")
    if not date(1970, 1, 1) <= (day or today) <= today:
        raise RequestError(ErrorCode.VALUE, "the day must not lie in the future, or before 1970")
    entry = Charge(project=project, user=user, day=day or today, **_signed(author, reason))
    entry.core_seconds, entry.gpu_seconds, entry.weight = core_seconds, gpu_seconds, core_seconds
    with scheduler_lock():
        ledger.enter([entry])
        cluster_config.announce_change()
    return entry


def refund(job: Job, *, reason: str, author: User) -> list[Charge]:
    """All that the job has been charged and not yet been given back, on the days of its charges."""
    signature = _signed(author, reason)
    with scheduler_lock():
        own = Charge.objects.filter(project=job.project_id, job=job)
        sums = own.values_list("day", "queue").annotate(Sum("core_seconds"), Sum("gpu_seconds"))
        entries = []
        for day, queue, cores, gpus in sums.order_by("day", "queue"):
            if cores or gpus:
                entry = Charge(
                    project_id=job.project_id, user_id=job.owner_id, job=job, **signature
                )
                entry.day, entry.queue = day, queue
                entry.core_seconds, entry.gpu_seconds = -cores, -gpus
                entry.weight = -_weight_of(own.filter(day=day, queue=queue))
                entries.append(entry)
        if not entries:
            raise RequestError(
                ErrorCode.STATE, f"job {job.id} has no charge to give back", str(job.id)
            )
        ledger.enter(entries)
        cluster_config.announce_change()
    return entries


def _weight_of(charges: QuerySet[Charge]) -> float:
    """What they still count for in fair share."""
    total: float = charges.aggregate(weight=Sum("weight", default=0))["weight"]
    # An entry with no weight is a whole attempt, unless a refund with none has taken it back.
    unweighed = charges.filter(weight=None)
    refunded_to = unweighed.filter(attempt=None).aggregate(last=Max("id"))["last"] or 0
    for entry in unweighed.filter(id__gt=refunded_to).select_related("attempt").iterator():
        if (run := entry.attempt) and run.ended_at:
            end = run.ended_at.timestamp()
            total += ledger.weight_on(entry.day, run.ncpus, run.running_seconds, end)
    return total
