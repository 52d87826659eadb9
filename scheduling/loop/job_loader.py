"""Reads jobs from the database for the loop: all for a new leader, and then those in the inbox.

A job that the loop has in memory is read again in the pass that finds its notice, so the memory is
exact for every job in it. A job that the loop does not have yet can wait, since nothing is decided
about it meanwhile. Those are read a slice in each pass, with their owners taking turns.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from django.db.models import Count

from scheduling.lifecycle import loading, lookup
from scheduling.lifecycle.transactions import Notice
from scheduling.loop.fair_queue import FairQueue
from scheduling.models import Attempt, ForecastCache, Job, Task

ROWS_PER_PASS = 1000  # Of jobs that are new to the loop, and of their running tasks.
# A new leader plans only when it has every job, unless reading them takes more passes than this.
# It then has those that the last forecast put first, so no backfill reservation is lost.
MAX_PASSES_WITHOUT_PLANNING = 3


class ChangedRows(NamedTuple):
    """A new copy of a job's own row, and of those of its task rows that have changed."""

    job: Job
    tasks: list[Task]


class Loaded(NamedTuple):
    """What one pass has read."""

    whole: list[Job]  # With all their live tasks.
    partial: list[ChangedRows]


class JobLoader:
    """Knows which jobs the loop has yet to read. `known` is its live mapping of jobs by id."""

    def __init__(self, known: Mapping[int, Job]) -> None:
        """List the unfinished jobs. This needs no lock, as any later change leaves a notice."""
        self._known = known
        open_attempts = Attempt.objects.filter(ended_at=None).values_list("job")
        self._running = deque(open_attempts.annotate(Count("job")).order_by("job"))
        [planned_starts] = ForecastCache.objects.values_list("planned_starts", flat=True)
        self._planned_ids = [int(job_id) for job_id in planned_starts]
        self._others = FairQueue()
        unfinished = lookup.unfinished_jobs().order_by("id").values_list("owner", "id")
        for owner_id, job_id in unfinished.iterator():
            self._others.add(owner_id, job_id)
        self._passes_until_planning = MAX_PASSES_WITHOUT_PLANNING
        self.may_plan = False  # Until then, a pass must also leave the nodes' messages alone.

    @property
    def has_unfinished_work(self) -> bool:
        return bool(self._others) or not self.may_plan

    def load(self, notices: list[Notice]) -> Loaded:
        """Read the known jobs that have notices, and the next slice of the others."""
        changed_rows = _changed_rows(notices)
        new_ids = {job_id for job_id in changed_rows if job_id not in self._known}
        if self._others or len(new_ids) > ROWS_PER_PASS:
            self._queue(new_ids)
            new_ids = set()
        whole_ids = new_ids | {each for each in self._next_slice() if each not in self._known}
        partial = []
        for job_id, task_ids in changed_rows.items():
            if job_id not in self._known:
                continue
            if task_ids is None:
                whole_ids.add(job_id)
            elif job := Job.objects.filter(id=job_id).first():
                rows = list(Task.objects.filter(pk__in=task_ids))
                partial.append(ChangedRows(job, loading.with_attempts(job, rows)))
        return Loaded(loading.by_ids(whole_ids), partial)

    def _queue(self, job_ids: set[int]) -> None:
        jobs = Job.objects.filter(id__in=job_ids).order_by("id")
        for owner_id, job_id in jobs.values_list("owner", "id"):
            self._others.add(owner_id, job_id)

    def _next_slice(self) -> set[int]:
        """Choose the jobs to read: running ones, then those that are to start next, then any."""
        job_ids: set[int] = set()
        rows = 0
        while self._running and rows < ROWS_PER_PASS:
            job_id, running_tasks = self._running.popleft()
            job_ids.add(job_id)
            rows += running_tasks
        if self._running:
            return job_ids
        job_ids.update(self._planned_ids)
        self._planned_ids = []
        while self._others and rows < ROWS_PER_PASS:
            job_id = self._others.pop()
            if job_id not in self._known and job_id not in job_ids:
                job_ids.add(job_id)
                rows += 1
        self._passes_until_planning -= 1
        if not self._others or self._passes_until_planning < 0:
            self.may_plan = True
        return job_ids


def _changed_rows(notices: Iterable[Notice]) -> dict[int, set[int] | None]:
    """Return the ids of each job's changed task rows, or None if any of them may have changed."""
    by_job: dict[int, set[int] | None] = {}
    for notice in notices:
        task_ids = by_job.setdefault(notice.job_id, set())
        if notice.task_ids is None:
            by_job[notice.job_id] = None
        elif task_ids is not None:
            task_ids.update(notice.task_ids)
    return by_job
