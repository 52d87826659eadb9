"""Erasing the variables that a job was given, which may be secrets, some days after its end.

They are stored only in the job's payload. What is erased leaves the key `erased` there, and such
a job is never run again: it would run with another environment than it had.
"""

import json
from collections.abc import Iterator
from datetime import datetime

from django.db import connection
from django.utils import timezone

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.db.locking import scheduler_lock
from scheduling.models import Job, Payload
from scheduling.models.jobs import read_launch

BATCH_SIZE = 100
# PBS and Grid Engine give every job these copies of HOME, PATH and the like.
_NOT_EXPORTED = ("PBS_O_", "SGE_O_")
_EXPORT_OPTION = "SLURM_EXPORT_ENV"  # The text of sbatch's --export.


def erased(launch_json: str, script: str) -> str:
    """A payload's `launch_json` without its variables, but for those that the script gives away."""
    launch = read_launch(launch_json)
    if "damaged" in launch:
        return json.dumps(launch | {"damaged": True, "erased": True})

    def is_in_script(name: str, value: str) -> bool:
        if name == _EXPORT_OPTION:
            return value.upper() in ("NONE", "NIL") or value in script
        return any(f"{name}={quote}{value}" in script for quote in ("", "'", '"'))

    exported, named = launch["environment"], launch.get("named", {})
    kept = {
        "environment": {n: v for n, v in exported.items() if n.startswith(_NOT_EXPORTED)},
        "named": {n: v for n, v in named.items() if is_in_script(n, v)},
    }
    if kept == {"environment": exported, "named": named}:
        return launch_json
    return json.dumps(launch | kept | {"erased": True})


def erase_ended_before(moment: datetime) -> Iterator[None]:
    """It yields after each few jobs. It takes the turn, so no job is requeued meanwhile."""
    due = Payload.objects.filter(erased_at=None, job__ended_at__lt=moment).order_by("pk")
    last = 0
    while ids := list(due.filter(pk__gt=last).values_list("pk", flat=True)[:BATCH_SIZE]):
        last, some = ids[-1], due.filter(pk__in=ids)
        texts = [(erased(row.launch_json, row.script), row.pk) for row in some.all()]
        with scheduler_lock(), connection.cursor() as cursor:
            still_due = set(some.values_list("pk", flat=True))
            now = connection.ops.adapt_datetimefield_value(timezone.now())
            cursor.executemany(
                f"UPDATE {Payload._meta.db_table} SET erased_at = %s, launch_json = %s"
                " WHERE job_id = %s",
                [(now, text, pk) for text, pk in texts if pk in still_due],
            )
        yield
    if last and connection.vendor == "sqlite" and not connection.in_atomic_block:
        _empty_write_ahead_log()


def _empty_write_ahead_log() -> None:
    """It may hold old pages. To wait for a reader would hold up the loop, so this does not."""
    with connection.cursor() as cursor:
        patience = cursor.execute("PRAGMA busy_timeout").fetchone()[0]
        cursor.execute("PRAGMA busy_timeout = 0")
        try:
            cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            cursor.execute(f"PRAGMA busy_timeout = {patience}")


def is_erased(job: Job) -> bool:
    return bool(job.ended_at) and "erased" in job.payload.launch


def check_kept(job: Job) -> None:
    """Call before a job is run again."""
    if is_erased(job):
        message = (
            f"the environment of job {job.id} was erased after its end, so it cannot run again as "
            "it was; submit it anew, or copy it in the portal"
        )
        raise RequestError(ErrorCode.UNSUPPORTED, message, str(job.id))
