"""Give each attempt that has been charged its entry in the ledger, and sum the days anew."""

import math
from collections import Counter, defaultdict
from datetime import date

from django.db import migrations
from django.utils import timezone

RATE = math.log(2) / (7 * 86400)
BANDS = {"minute": 60, "quarter": 900, "hour": 3600, "shift": 21600, "day": 86400, "longer": 2**62}


def fill(apps, schema_editor):
    Attempt, Charge, Job, Usage = (
        apps.get_model("scheduling", name) for name in ("Attempt", "Charge", "Job", "Usage")
    )
    days, jobs, seen, entries = defaultdict(Counter), defaultdict(Counter), set(), []
    ended = Attempt.objects.exclude(ended_at=None).exclude(started_at=None, running_seconds=0)
    for attempt in ended.select_related("job").order_by("id").iterator():
        job, seconds = attempt.job, int(attempt.running_seconds)
        day = timezone.localdate(attempt.dispatched_at, timezone.get_default_timezone())
        entry = Charge(project_id=job.project_id, user_id=job.owner_id, job=job, attempt=attempt)
        entry.queue, entry.day, entry.written_at = attempt.queue, day, attempt.ended_at
        entry.core_seconds, entry.gpu_seconds = attempt.ncpus * seconds, attempt.ngpus * seconds
        total = days[job.project_id, job.owner_id, day, attempt.queue]
        since_day = attempt.ended_at.timestamp() - (day - date(1970, 1, 1)).days * 86400
        weight = math.exp(since_day * RATE) * -math.expm1(-attempt.running_seconds * RATE) / RATE
        total.update(core_seconds=entry.core_seconds, gpu_seconds=entry.gpu_seconds, runs=1)
        total.update(weight=attempt.ncpus * weight)
        if attempt.task_id not in seen:
            seen.add(attempt.task_id)
            free = max(job.submitted_at, job.not_before or job.submitted_at)
            entry.wait_seconds = max(int((attempt.dispatched_at - free).total_seconds()), 0)
            band = next(name for name, most in BANDS.items() if entry.wait_seconds < most)
            total.update({"wait_seconds": entry.wait_seconds, f"waits_{band}": 1})
        if entry.core_seconds:
            idle = max(int(entry.core_seconds - attempt.cpu_seconds), 0) if attempt.cpu_seconds else 0
            jobs[job.id].update(core_seconds=entry.core_seconds, idle_core_seconds=idle)
        entries.append(entry)
        if len(entries) == 1000:
            Charge.objects.bulk_create(entries)
            entries = []
    Charge.objects.bulk_create(entries)
    for job_id, sums in jobs.items():
        Job.objects.filter(id=job_id).update(**sums)
    Usage.objects.all().delete()
    Usage.objects.bulk_create(
        (
            Usage(project_id=project, user_id=user, day=day, queue=queue, **sums)
            for (project, user, day, queue), sums in days.items()
        ),
        batch_size=1000,
    )


class Migration(migrations.Migration):
    dependencies = [("scheduling", "0008_ledger")]
    operations = [migrations.RunPython(fill)]
