"""Reading jobs together with their tasks and attempts, in three queries."""

from collections.abc import Iterable

from django.db.models import QuerySet

from scheduling.models import Attempt, Job, Task


def with_live_tasks(jobs: QuerySet[Job]) -> dict[int, Job]:
    """Each job gets `live`, and each active task its `attempt`."""
    found = {job.id: job for job in jobs}
    for job in found.values():
        job.live = []
    for task in tasks_of(found, jobs, ended_at=None):
        task.job.live.append(task)
    return found


def tasks_of(found: dict[int, Job], jobs: QuerySet[Job], **only: object) -> list[Task]:
    """The tasks of `found`, which came from `jobs`, each with its open or final attempt."""
    if not found:
        return []
    ids: Iterable[Job | int] = list(found) if len(found) < 500 else jobs
    rows = Task.objects.filter(job__in=ids, **only)
    tasks = {task.pk: task for task in rows.order_by("job", "first_index") if task.job_id in found}
    for task in tasks.values():
        task.job = found[task.job_id]
    if any(task.runs or task.cause for task in tasks.values()):
        attempts = Attempt.objects.filter(job__in=ids)
        if only == {"ended_at": None}:
            attempts = attempts.filter(ended_at=None)
        elif only:
            attempts = attempts.filter(task__in=rows)
        for attempt in attempts.order_by("id"):
            if (owner := tasks.get(attempt.task_id)) and attempt.ended_at == owner.ended_at:
                attempt.task, attempt.job, owner.attempt = owner, owner.job, attempt
    return list(tasks.values())
