"""An array's exit status, which is the highest of its finished tasks', after a requeue."""

from django.db.models import F

from scheduling.models import Attempt, Job

_FIELDS = (
    "ended_at",
    "cause",
    "stop_cause",
    "signal",
    "exit_code",
    "task__ended_at",
    "task__cause",
)


def recompute(job: Job) -> None:
    """Base the job's exit status only on the tasks that stay finished after a requeue.

    The status cannot rise, so the search ends at the first task that still has the old one.
    """
    live_ids = [task.pk for task in job.live_tasks]
    attempts = Attempt.objects.filter(job=job, ended_at=F("task__ended_at"))
    attempts = attempts.exclude(task__in=live_ids).select_related("task").only(*_FIELDS)
    seen_task_ids = set()
    highest = None
    for attempt in attempts.order_by("-id").iterator(chunk_size=100):
        if attempt.task_id in seen_task_ids or not attempt.accounts_for(attempt.task):
            continue
        seen_task_ids.add(attempt.task_id)
        status = attempt.exit_status
        if status is not None and (highest is None or status > highest):
            highest = status
        if highest == job.exit_status:
            break
    job.exit_status = highest
    job.aborted_count = min(job.aborted_count, job.failed_count + job.cancelled_count)
