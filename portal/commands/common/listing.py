"""Loads the tasks that qstat, squeue, sacct and the other listings show, a chunk at a time.

Each job is read once, so it is listed once even if its state changes while the listing runs.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from django.db.models import Count, QuerySet

from portal.commands.common import chunks, pending_rows
from portal.commands.common.job_rows import JobRows
from portal.commands.common.pending_rows import ListedTask, PendingJobGroup
from portal.server import served_request
from scheduling.core.states import State
from scheduling.indices import IndexSet
from scheduling.lifecycle import loading
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Attempt, Job, Task


def by_job(
    jobs: QuerySet[Job],
    selections: Sequence[Selection] | None = None,
    *,
    finished_too: bool = False,
    light: bool = False,
) -> Iterator[JobRows]:
    """Yield the rows of each job, in order of id, and only those of `selections` if it is given.

    With `light` it is faster, and waiting jobs have light rows: see pending_rows.py.
    """
    indices = None if selections is None else _indices_by_job(selections)
    for chunk in job_chunks(jobs, None if indices is None else sorted(indices)):
        loaded: Iterator[JobRows]
        if light:
            groups, others = load_grouped(chunk, finished_too=finished_too)
            waiting = [row for group in groups for row in group.rows()]
            waiting.sort(key=attrgetter("job_id"))
            light_rows = (JobRows(row.job, (row,)) for row in waiting)
            loaded = heapq.merge(light_rows, others, key=attrgetter("job.id"))
        else:
            loaded = _load_whole(chunk, finished_too)
        for rows in loaded:
            yield rows if indices is None else rows.select(indices[rows.job.id])


def _indices_by_job(selections: Sequence[Selection]) -> dict[int, IndexSet | None]:
    whole = dict.fromkeys(job_id for job_id, indices in selections if indices is None)
    parts = defaultdict(list)
    for job_id, indices in selections:
        if indices is not None:
            parts[job_id].append(indices)
    return {job_id: IndexSet.union(sets) for job_id, sets in parts.items()} | whole


def job_chunks(
    jobs: QuerySet[Job], among: Iterable[int] | None = None, size: int = 0
) -> Iterator[QuerySet[Job]]:
    """Yield queries for the jobs, `size` at a time and in order. `among` are ascending ids."""
    size = size or chunks.ROWS
    if among is not None:
        for ids in chunks.split(among, size):
            yield jobs.filter(id__in=ids)
    elif not jobs.order_by().values_list("id")[size : size + 1]:
        yield jobs
    else:
        for ids in chunks.split(chunks.ids_of(jobs.order_by("id")), size):
            if ids[-1] - ids[0] < len(ids):  # With no gaps, a range is much quicker to compile.
                yield Job.objects.filter(id__range=(ids[0], ids[-1]))
            else:
                yield Job.objects.filter(id__in=ids)


def load_grouped(
    jobs: QuerySet[Job], *, finished_too: bool = False
) -> tuple[list[PendingJobGroup], Iterator[JobRows]]:
    """Return the groups of one chunk's waiting jobs, and the rows of its other jobs in order."""
    groups, other_ids = pending_rows.load_groups(jobs)
    others = job_chunks(Job.objects.all(), sorted(other_ids))
    return groups, (rows for chunk in others for rows in _load_whole(chunk, finished_too))


def _load_whole(chunk: QuerySet[Job], finished_too: bool) -> Iterator[JobRows]:
    """Yield the rows of one chunk of jobs, and read no more than a chunk of tasks at once."""
    jobs = list(chunk.order_by("id"))
    row_counts = _row_counts(jobs, finished_too)
    batch: list[Job] = []
    batch_rows = 0
    for job in jobs:
        count = row_counts[job.id]
        if batch and batch_rows + count > chunks.ROWS:
            yield from _load_batch(batch, finished_too)
            batch, batch_rows = [], 0
            served_request.between_chunks()
        if count > chunks.ROWS:
            yield JobRows.of_large_array(job, finished_too=finished_too)
        else:
            batch.append(job)
            batch_rows += count
    yield from _load_batch(batch, finished_too)


def _row_counts(jobs: list[Job], finished_too: bool) -> dict[int, int]:
    """Return at most how many rows each job has. They are counted only if they may be many."""
    counts = {job.id: job.task_count for job in jobs}
    if sum(counts.values()) > chunks.ROWS:
        arrays = [job for job in jobs if job.array]
        live = Task.objects.filter(job__in=arrays, ended_at=None).values_list("job")
        live_counts = dict(live.annotate(Count("job")))
        for job in arrays:
            counts[job.id] = live_counts.get(job.id, 0) + finished_too * job.finished_count
    return counts


def _load_batch(jobs: list[Job], finished_too: bool) -> Iterator[JobRows]:
    by_id = {job.id: job for job in jobs}
    filters = {} if finished_too else {"ended_at": None}
    tasks = loading.tasks_of(by_id, Job.objects.filter(id__in=by_id), **filters)
    for job_id, of_job in groupby(tasks, attrgetter("job_id")):
        rows = list(of_job)
        by_id[job_id].live_tasks = [task for task in rows if not task.is_finished]
        yield JobRows(by_id[job_id], rows)


def with_earlier_runs(tasks: Iterable[ListedTask]) -> Iterator[ListedTask]:
    """Yield each task, after a row for each of its attempts that ended in a requeue."""
    for chunk in chunks.split(map(pending_rows.task_model, tasks)):
        attempts = Attempt.objects.filter(task__in={task.pk for task in chunk}).order_by("id")
        ended = defaultdict(list)
        for attempt in attempts.filter(ended_at__isnull=False):
            ended[attempt.task_id].append(attempt)
        for task in chunk:
            yield from (_earlier_run(task, each) for each in ended[task.pk] if each != task.attempt)
            yield task


def _earlier_run(task: Task, attempt: Attempt) -> Task:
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
    return earlier
