"""Reading jobs together with their tasks and attempts, in three queries."""

from collections.abc import Callable, Collection, Iterable
from functools import partial

from django.db.models import Count, Min, QuerySet

from scheduling.core.states import ACTIVE
from scheduling.db.prepared_queries import prepared
from scheduling.indices import IndexSet
from scheduling.lifecycle import lookup
from scheduling.models import Attempt, Job, Task

_IDS_PER_QUERY = 10_000
_SUBQUERY_THRESHOLD = 500  # From this many jobs on, a subquery replaces the list of their ids.


def with_live_tasks(jobs: QuerySet[Job]) -> dict[int, Job]:
    """Return the jobs by id, with their `live_tasks`, and each active task with its `attempt`."""
    jobs_by_id = {job.id: job for job in jobs}
    _set_live_tasks(jobs_by_id, tasks_of(jobs_by_id, jobs, ended_at=None))
    return jobs_by_id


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
    """Load jobs as `with_live_tasks` does, with prepared queries, which are quicker for a few."""
    jobs: list[Job] = []
    sorted_ids = sorted(ids)
    for start in range(0, len(sorted_ids), _IDS_PER_QUERY):
        job_ids = sorted_ids[start : start + _IDS_PER_QUERY]
        jobs_by_id = {job.id: job for job in _jobs(job_ids)}
        tasks = _link(jobs_by_id, _live_tasks(job_ids), partial(_open_attempts, job_ids))
        _set_live_tasks(jobs_by_id, tasks)
        jobs += jobs_by_id.values()
    return jobs


def with_some_tasks(job: Job, indices: IndexSet, states: Collection[str]) -> list[Task]:
    """Load part of an array, and return its rows that are in one of `states` and have `indices`.

    Beside those rows, `job.live_tasks` gets only the first other row in each state. That is enough
    to derive the job's state and reason, so a change to a few tasks need not read them all.
    """
    queries = lookup.rows_between(job.id, indices.first, indices.last) if indices else ()
    nearby = (row for query in queries for row in query.filter(state__in=states))
    selected = [row for row in nearby if row.indices & indices]

    others = Task.objects.filter(job=job.id, ended_at=None)
    others = others.exclude(first_index__in=[row.first_index for row in selected])
    by_state = list(others.values_list("state").annotate(Min("first_index"), Count("state")))
    firsts = Task.objects.filter(job=job.id, first_index__in=[first for _, first, _ in by_state])

    rows = with_attempts(job, [*selected, *firsts])
    job.live_tasks = [row for row in rows if not row.is_finished]
    job.is_partly_loaded = True
    job.unloaded_active_tasks = sum(count - 1 for state, _, count in by_state if state in ACTIVE)
    return selected


def with_attempts(job: Job, rows: list[Task]) -> list[Task]:
    """Point some rows of a job at the job and at their open or final attempts, and return them."""
    attempts = Attempt.objects.filter(task__in=[row.pk for row in rows]).order_by("id")
    return _link({job.id: job}, rows, attempts.all)


def tasks_of(jobs_by_id: dict[int, Job], jobs: QuerySet[Job], **filters: object) -> list[Task]:
    """Return the jobs' tasks that pass `filters`, each with its open or final attempt.

    `jobs` is the query that `jobs_by_id` was read from.
    """
    if not jobs_by_id:
        return []
    ids: Iterable[Job | int] = list(jobs_by_id) if len(jobs_by_id) < _SUBQUERY_THRESHOLD else jobs
    tasks = Task.objects.filter(job__in=ids, **filters)

    def read_attempts() -> QuerySet[Attempt]:
        attempts = Attempt.objects.filter(job__in=ids).order_by("id")
        if filters == {"ended_at": None}:
            return attempts.filter(ended_at=None)
        return attempts.filter(task__in=tasks) if filters else attempts

    return _link(jobs_by_id, tasks.order_by("job", "first_index"), read_attempts)


def _link(
    jobs_by_id: dict[int, Job], rows: Iterable[Task], read_attempts: Callable[[], Iterable[Attempt]]
) -> list[Task]:
    """Point the tasks, their jobs and their attempts at each other, so that none is read twice."""
    tasks = {task.pk: task for task in rows if task.job_id in jobs_by_id}
    for task in tasks.values():
        task.job = jobs_by_id[task.job_id]
    # Only a task that has run or has finished can have an attempt to show.
    if any(task.runs or task.is_finished for task in tasks.values()):
        for attempt in read_attempts():
            its_task = tasks.get(attempt.task_id)
            if its_task and attempt.accounts_for(its_task):
                attempt.task = its_task
                attempt.job = its_task.job
                its_task.attempt = attempt
    return list(tasks.values())


def _set_live_tasks(jobs_by_id: dict[int, Job], tasks: Iterable[Task]) -> None:
    for job in jobs_by_id.values():
        job.live_tasks = []
    for task in tasks:
        task.job.live_tasks.append(task)
