"""Admins' corrections and refunds. Each is a new ledger entry with a reason; none is edited."""

from datetime import date

from django.contrib.auth.models import User
from django.db.models import Max, QuerySet, Sum

from scheduling.accounting import days, ledger
from scheduling.config import cluster_config
from scheduling.config.settings_log import Part
from scheduling.core import charging
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.db.locking import scheduler_lock
from scheduling.models import Charge, Job, Project

MAX_SECONDS = 10**14
MAX_REASON_CHARACTERS = 300


def _checked_signature(author: User, reason: str) -> dict[str, str]:
    """Return an entry's `author` and `reason`, which must be an admin and a text."""
    if not author.is_superuser:
        raise RequestError(ErrorCode.PERMISSION, "only an admin may correct the ledger")
    if not reason.strip():
        raise RequestError(ErrorCode.VALUE, "a correction needs a reason")
    return {"author": author.username, "reason": printable(reason.strip())[:MAX_REASON_CHARACTERS]}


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
    """Charge a member an amount, or give it back if it is negative.

    `day` decides which allocation the amount counts against, and is today by default.
    """
    today = days.today()
    day = day or today
    if not 0 < max(abs(core_seconds), abs(gpu_seconds)) <= MAX_SECONDS:
        raise RequestError(ErrorCode.VALUE, "the amount is zero, or beyond reason")
    if not date(1970, 1, 1) <= day <= today:
        raise RequestError(ErrorCode.VALUE, "the day must not lie in the future, or before 1970")
    entry = Charge(
        project=project,
        user=user,
        day=day,
        core_seconds=core_seconds,
        gpu_seconds=gpu_seconds,
        weight=core_seconds,
        **_checked_signature(author, reason),
    )
    with scheduler_lock():
        ledger.write_entries([entry])
        cluster_config.announce_change(Part.BUDGETS)  # This makes the loop reread its budgets.
    return entry


def refund(job: Job, *, reason: str, author: User) -> list[Charge]:
    """Give back all of a job's charges that are not yet refunded, on the days they were made."""
    signature = _checked_signature(author, reason)
    # A large array has too many entries to add up under the lock. That is done again there only if
    # the job has got another meanwhile.
    last_id = Charge.objects.aggregate(id=Max("id"))["id"] or 0
    entries = _refund_entries(job, signature)
    with scheduler_lock():
        if Charge.objects.filter(id__gt=last_id, project=job.project_id, job=job).exists():
            entries = _refund_entries(job, signature)
        if not entries:
            message = f"job {job.id} has no charge to give back"
            raise RequestError(ErrorCode.STATE, message, str(job.id))
        ledger.write_entries(entries)
        cluster_config.announce_change(Part.BUDGETS)
    return entries


def _refund_entries(job: Job, signature: dict[str, str]) -> list[Charge]:
    charges = Charge.objects.filter(project=job.project_id, job=job)
    sums = charges.values_list("day", "queue").annotate(Sum("core_seconds"), Sum("gpu_seconds"))
    return [
        Charge(
            project_id=job.project_id,
            user_id=job.owner_id,
            job=job,
            day=day,
            queue=queue,
            core_seconds=-core_seconds,
            gpu_seconds=-gpu_seconds,
            weight=-_net_weight(charges.filter(day=day, queue=queue)),
            **signature,
        )
        for day, queue, core_seconds, gpu_seconds in sums.order_by("day", "queue")
        if core_seconds or gpu_seconds
    ]


def _net_weight(charges: QuerySet[Charge]) -> float:
    """Return what these entries together count for in fair share."""
    total: float = charges.aggregate(weight=Sum("weight", default=0))["weight"]
    # Entries of earlier releases store no weight. Each stands for a whole attempt, and counts
    # unless a later refund, which also has no weight, has taken it back.
    unweighted = charges.filter(weight=None)
    last_refund_id = unweighted.filter(attempt=None).aggregate(last=Max("id"))["last"] or 0
    for entry in unweighted.filter(id__gt=last_refund_id).select_related("attempt").iterator():
        attempt = entry.attempt
        if attempt and attempt.ended_at:
            seconds = attempt.running_seconds
            cost = charging.cost(attempt.rate, seconds)
            total += ledger.weight_on(entry.day, cost, seconds, attempt.ended_at.timestamp())
    return total
