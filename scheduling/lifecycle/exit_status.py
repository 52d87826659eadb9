"""An array's exit status, which is the highest of its finished tasks', after a requeue."""

from django.db.models import F

from scheduling.models import Attempt, Job


def recompute(job: Job) -> None:
    """Base the job's exit status only on the tasks that stay finished after a requeue.

    The status cannot rise, so the search ends at the first task that still has the old one.
    """
    live_ids = [task.pk for task in job.live_tasks]
    final_attempts = job.attempts.filter(ended_at=F("task__ended_at")).exclude(task__in=live_ids)
    ends = final_attempts.order_by("-id").values_list("cause", "signal", "exit_code")
    highest = None
    for cause, signal, code in ends.iterator(chunk_size=100):
        status = Attempt(cause=cause, signal=signal, exit_code=code).exit_status
        if status is not None and (highest is None or status > highest):
            highest = status
        if highest == job.exit_status:
            break
    job.exit_status = highest
    job.aborted_count = min(job.aborted_count, job.failed_count + job.cancelled_count)
