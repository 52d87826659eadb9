"""Loads and arranges the tasks that qstat, squeue, sacct and the other listings show.

A `Task` here is one row of a listing, and may stand for many indices of an array. Rows are for
display only, and are never saved.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from django.db.models import QuerySet

from portal.commands.common import pending_rows
from portal.commands.common.pending_rows import ListedTask, PendingJobGroup
from scheduling.core.states import State
from scheduling.indices import IndexSet
from scheduling.lifecycle import loading
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Attempt, Job, Task

MAX_IDS_PER_QUERY = 10_000
Row = TypeVar("Row", bound=ListedTask)


def load_tasks(jobs: QuerySet[Job], *, finished_too: bool = False) -> list[Task]:
    """Return the jobs' tasks in order of job and index, with `attempt` and `job.live_tasks` set."""
    by_id = {job.id: job for job in jobs.order_by("id")}
    filters = {} if finished_too else {"ended_at": None}
    tasks = loading.tasks_of(by_id, jobs, **filters)
    for job in by_id.values():
        job.live_tasks = []
    for task in tasks:
        if not task.is_finished:
            task.job.live_tasks.append(task)
    return tasks


def load_table_rows(jobs: QuerySet[Job], *, finished_too: bool = False) -> list[ListedTask]:
    """As `load_tasks`, but faster, with light rows for waiting jobs: see pending_rows.py."""
    return pending_rows.ungroup(*load_grouped(jobs, finished_too=finished_too))


def load_grouped(
    jobs: QuerySet[Job], *, finished_too: bool = False
) -> tuple[list[PendingJobGroup], list[Task]]:
    """Return the groups of waiting jobs, and the tasks of all other jobs.

    Each job's tasks are in order, but the jobs are not.
    """
    groups, other_ids = pending_rows.load_groups(jobs)
    tasks = []
    for start in range(0, len(other_ids), MAX_IDS_PER_QUERY):
        batch = Job.objects.filter(id__in=other_ids[start : start + MAX_IDS_PER_QUERY])
        tasks += load_tasks(batch, finished_too=finished_too)
    return groups, tasks


def with_indices(task: Row, indices: IndexSet) -> Row | Task:
    """Return a row like `task` that stands for just these indices."""
    if indices == task.indices:
        return task
    original = pending_rows.task_model(task)
    copy = Task(**{f.attname: getattr(original, f.attname) for f in Task._meta.concrete_fields})
    copy.job = original.job
    copy.attempt = original.attempt
    copy.indices = indices
    copy.first_index = indices.first
    return copy


def with_earlier_runs(tasks: Iterable[Task], jobs: QuerySet[Job]) -> Iterator[Task]:
    """Yield each task, after a row for each of its attempts that ended in a requeue."""
    ended = defaultdict(list)
    for attempt in Attempt.objects.filter(job__in=jobs, ended_at__isnull=False).order_by("id"):
        ended[attempt.task_id].append(attempt)
    for task in tasks:
        for attempt in ended[task.pk]:
            if attempt == task.attempt:
                continue
            earlier = Task(
                job=task.job,
                indices=task.indices,
                first_index=task.first_index,
                number=task.number,
                state=State.FAILED,
                cause="lost" if attempt.cause == "lost" else "requeue",
                ended_at=attempt.ended_at,
            )
            earlier.attempt = attempt
            attempt.job = task.job
            yield earlier
        yield task


def select(tasks: Iterable[Row], selections: Sequence[Selection]) -> Iterator[Row | Task]:
    """Yield the rows, or the parts of rows, that the selections name."""
    indices_by_job: defaultdict[int, list[IndexSet | None]] = defaultdict(list)
    for job_id, indices in selections:
        indices_by_job[job_id].append(indices)
    for task in tasks:
        unselected = task.indices
        for indices in indices_by_job.get(task.job_id, ()):
            unselected = IndexSet() if indices is None else unselected - indices
        if selected := task.indices - unselected:
            yield with_indices(task, selected)


def expand_arrays(tasks: Iterable[Row]) -> list[Row | Task]:
    """Return a row for each array index, in order of job and index."""
    rows = [with_indices(task, IndexSet.of(index)) for task in tasks for index in task.indices]
    return sorted(rows, key=lambda task: (task.job_id, task.first_index))


def fold_arrays(tasks: Iterable[Row]) -> list[Row | Task]:
    """Merge the rows of an array that have never run and have the same state, holds and cause."""
    rows: list[Row | Task] = []
    positions: dict[object, int] = {}
    merged: defaultdict[int, list[Row]] = defaultdict(list)  # By position in `rows`.
    for task in tasks:
        if task.runs or not task.job.array:
            rows.append(task)
            continue
        key = (task.job_id, task.state, task.holds, task.cause)
        if key not in positions:
            positions[key] = len(rows)
            rows.append(task)
        merged[positions[key]].append(task)
    for position, alike in merged.items():
        if len(alike) > 1:
            indices = IndexSet(piece for task in alike for piece in task.indices.ranges)
            rows[position] = with_indices(alike[0], indices)
    return rows
