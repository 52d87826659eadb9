"""Reading jobs together with their tasks and attempts, in three queries."""

from collections.abc import Callable, Iterable
from functools import partial

from django.db.models import QuerySet

from scheduling.db.prepared_queries import prepared
from scheduling.models import Attempt, Job, Task

_AT_ONCE = 10_000  # Ids in one query.


def with_live_tasks(jobs: QuerySet[Job]) -> dict[int, Job]:
    """Each job gets `live`, and each active task its `attempt`."""
    found = {job.id: job for job in jobs}
    _give_live_tasks(found, tasks_of(found, jobs, ended_at=None))
    return found


@prepared
def _jobs(ids: list[int]) -> QuerySet[Job]:
    return Job.objects.filter(id__in=ids)


@prepared
def _live_tasks(job_ids: list[int]) -> QuerySet[Task]:
    return Task.objects.filter(job__in=job_ids, ended_at=None).order_by("job", "first_index")


@prepared
def _open_attempts(job_ids: list[int]) -> QuerySet[Attempt]:
    return Attempt.objects.filter(job__in=job_ids, ended_at=None).order_by("id")


def by_ids(ids: Iterable[int]) -> list[Job]:
    """As `with_live_tasks`, and quicker for a few."""
    jobs, ordered = list[Job](), sorted(ids)
    for start in range(0, len(ordered), _AT_ONCE):
        some = ordered[start : start + _AT_ONCE]
        found = {job.id: job for job in _jobs(some)}
        jobs += _give_live_tasks(
            found, _join(found, _live_tasks(some), partial(_open_attempts, some))
        )
    return jobs


def tasks_of(found: dict[int, Job], jobs: QuerySet[Job], **only: object) -> list[Task]:
    """The tasks of `found`, which came from `jobs`, each with its open or final attempt."""
    if not found:
        return []
    ids: Iterable[Job | int] = list(found) if len(found) < 500 else jobs
    rows = Task.objects.filter(job__in=ids, **only)

    def attempts() -> QuerySet[Attempt]:
        of_jobs = Attempt.objects.filter(job__in=ids).order_by("id")
        if only == {"ended_at": None}:
            return of_jobs.filter(ended_at=None)
        return of_jobs.filter(task__in=rows) if only else of_jobs

    return _join(found, rows.order_by("job", "first_index"), attempts)


def _join(
    found: dict[int, Job], rows: Iterable[Task], attempts: Callable[[], Iterable[Attempt]]
) -> list[Task]:
    tasks = {task.pk: task for task in rows if task.job_id in found}
    for task in tasks.values():
        task.job = found[task.job_id]
    if any(task.runs or task.is_finished for task in tasks.values()):  # No other has an attempt.
        for attempt in attempts():
            if (owner := tasks.get(attempt.task_id)) and attempt.ended_at == owner.ended_at:
                attempt.task, attempt.job, owner.attempt = owner, owner.job, attempt
    return list(tasks.values())


def _give_live_tasks(found: dict[int, Job], tasks: Iterable[Task]) -> Iterable[Job]:
    for job in found.values():
        job.live_tasks = []
    for task in tasks:
        task.job.live_tasks.append(task)
    return found.values()
