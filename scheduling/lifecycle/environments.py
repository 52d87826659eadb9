"""Erasing a job's environment variables, which may hold secrets, some days after the job's end.

The variables are stored only in the job's payload. A payload that has lost any has the key
"erased", and its job is never run again, since it would run with a different environment.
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
BATCH_CHARACTERS = 2_000_000  # A row is written anew whole, with its script.
# PBS and Grid Engine give every job these copies of HOME, PATH and the like.
_KEPT_PREFIXES = ("PBS_O_", "SGE_O_")
_EXPORT_OPTION = "SLURM_EXPORT_ENV"  # The text of sbatch's --export.


def without_variables(launch_json: str, script: str) -> str:
    """Return a payload's `launch_json` without its variables, except those the script shows."""
    launch = read_launch(launch_json)
    if "damaged" in launch:
        return json.dumps(launch | {"damaged": True, "erased": True})

    def is_in_script(name: str, value: str) -> bool:
        if name == _EXPORT_OPTION:
            return value.upper() in ("NONE", "NIL") or value in script
        return any(f"{name}={quote}{value}" in script for quote in ("", "'", '"'))

    exported = launch["environment"]
    named = launch.get("named", {})  # The variables that the job's options set by name.
    kept = {
        "environment": {
            name: value for name, value in exported.items() if name.startswith(_KEPT_PREFIXES)
        },
        "named": {name: value for name, value in named.items() if is_in_script(name, value)},
    }
    if kept == {"environment": exported, "named": named}:
        return launch_json
    return json.dumps(launch | kept | {"erased": True})


def erase_ended_before(moment: datetime) -> Iterator[None]:
    """Erase the environments of the jobs that ended before `moment`.

    This yields after each batch, so that the caller can pause or stop. It writes under
    the scheduler lock, so that no job is requeued between the check and the write.
    """
    due = Payload.objects.filter(erased_at=None, job__ended_at__lt=moment).order_by("pk")
    last_id = 0
    while ids := list(due.filter(pk__gt=last_id).values_list("pk", flat=True)[:BATCH_SIZE]):
        new_json = {}
        characters = 0
        for last_id in ids:
            row = Payload.objects.get(pk=last_id)
            new_json[row.pk] = without_variables(row.launch_json, row.script)
            characters += len(row.launch_json) + len(row.script)
            if characters > BATCH_CHARACTERS:
                break
        with scheduler_lock(), connection.cursor() as cursor:
            still_due = set(due.filter(pk__in=new_json).values_list("pk", flat=True))
            now = connection.ops.adapt_datetimefield_value(timezone.now())
            cursor.executemany(
                f"UPDATE {Payload._meta.db_table} SET erased_at = %s, launch_json = %s"
                " WHERE job_id = %s",
                [(now, text, pk) for pk, text in new_json.items() if pk in still_due],
            )
        yield
    if last_id and connection.vendor == "sqlite" and not connection.in_atomic_block:
        _empty_write_ahead_log()


def _empty_write_ahead_log() -> None:
    """Empty SQLite's write-ahead log, whose old pages may still hold the erased variables.

    This does not wait for readers to finish, because that would hold up the loop.
    """
    with connection.cursor() as cursor:
        timeout = cursor.execute("PRAGMA busy_timeout").fetchone()[0]
        cursor.execute("PRAGMA busy_timeout = 0")
        try:
            cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            cursor.execute(f"PRAGMA busy_timeout = {timeout}")


def is_erased(job: Job) -> bool:
    """Return whether the job has lost any of its variables."""
    return bool(job.ended_at) and "erased" in job.payload.launch


def check_not_erased(job: Job) -> None:
    """Refuse to run a job again if its environment has been erased."""
    if is_erased(job):
        message = (
            f"the environment of job {job.id} was erased after its end, so it cannot run again as "
            "it was; submit it anew, or copy it in the portal"
        )
        raise RequestError(ErrorCode.UNSUPPORTED, message, str(job.id))
