"""Keeping and querying `Job.live_tasks`, the rows of a job's unfinished tasks.

Most jobs have one row. But an array has a row for each task that runs or has been requeued, so it
may have a hundred thousand, and a start or an end must not walk through them. From `INDEX_FROM`
rows on, the list therefore gets an index, and is in no particular order.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from scheduling.core.states import ACTIVE, State
from scheduling.models import Job, Task

INDEX_FROM = 16
_INDEX = "_live_task_index"  # The attribute of the job that holds its index.


class Counts(NamedTuple):
    """How many of a job's tasks are queued, and how many hold resources."""

    queued: int
    active: int


def counts(job: Job) -> Counts:
    """Count the job's tasks. If it is partly loaded, `queued` tells only whether there are any."""
    if index := _updated_index(job):
        queued, active = index.queued, index.active
    else:
        queued = sum(map(_queued_count, job.live_tasks))
        active = sum(task.state in ACTIVE for task in job.live_tasks)
    return Counts(queued, active + job.unloaded_active_tasks)


def representatives(job: Job) -> Sequence[Task]:
    """Return a few rows that include the first in each state, both of fresh tasks and of others."""
    index = _updated_index(job)
    return index.first_of_each_group() if index else job.live_tasks


def is_fresh(task: Task) -> bool:
    """Return whether a task is neither being moved nor has a checkpoint to go on from."""
    return not (task.migration_constraint or task.checkpoint)


def add(task: Task) -> None:
    """Add a row to its job's live tasks."""
    rows = task.job.live_tasks
    rows.append(task)
    if index := vars(task.job).get(_INDEX):
        index.positions[id(task)] = len(rows) - 1
        index.changed[id(task)] = task


def remove(task: Task) -> None:
    """Remove a row from its job's live tasks."""
    rows = task.job.live_tasks
    if index := vars(task.job).get(_INDEX):
        position = index.positions.pop(id(task))
        last = rows.pop()
        if last is not task:
            rows[position] = last
            index.positions[id(last)] = position
        index.changed[id(task)] = task
    else:
        rows[:] = [other for other in rows if other is not task]


def discard(job: Job) -> None:
    """Empty a copy of a job that is no longer used, so that no cycle of references keeps it."""
    job.live_tasks = []
    vars(job).pop(_INDEX, None)


def note_change(task: Task) -> None:
    """Have the index look at a row again before it is next used."""
    if index := vars(task.job).get(_INDEX):
        index.changed[id(task)] = task


def _queued_count(task: Task) -> int:
    return len(task.indices) if task.state == State.QUEUED else 0


class _Entry(NamedTuple):
    """A row as it was when it was indexed. Entries sort by their first two fields."""

    first_index: int
    serial: int
    task: Task
    queued: int
    is_active: bool


class _Index:
    """The counts of a job's rows, and a heap for each group of like state and freshness."""

    def __init__(self, rows: list[Task]) -> None:
        # The dictionaries are keyed by object identity, since a new row has no primary key yet.
        self.positions = {id(task): position for position, task in enumerate(rows)}
        self.changed = {id(task): task for task in rows}
        self.queued = 0
        self.active = 0
        self._entries: dict[int, _Entry] = {}
        self._heaps: defaultdict[tuple[str, bool], list[_Entry]] = defaultdict(list)
        self._serial = 0

    def update(self) -> None:
        """Index the changed rows again. Their old entries stay in the heaps until they surface."""
        for key, task in self.changed.items():
            if old := self._entries.pop(key, None):
                self.queued -= old.queued
                self.active -= old.is_active
            if key in self.positions:
                self._serial += 1
                is_active = task.state in ACTIVE
                entry = _Entry(task.first_index, self._serial, task, _queued_count(task), is_active)
                self._entries[key] = entry
                self.queued += entry.queued
                self.active += is_active
                heapq.heappush(self._heaps[task.state, is_fresh(task)], entry)
        self.changed.clear()

    def first_of_each_group(self) -> list[Task]:
        for heap in self._heaps.values():
            if len(heap) > 2 * len(self._entries):  # One long task would keep all later entries.
                heap[:] = sorted(filter(self._is_current, heap))
            while heap and not self._is_current(heap[0]):
                heapq.heappop(heap)
        return [heap[0].task for heap in self._heaps.values() if heap]

    def _is_current(self, entry: _Entry) -> bool:
        return self._entries.get(id(entry.task)) is entry


def _updated_index(job: Job) -> _Index | None:
    index: _Index | None = vars(job).get(_INDEX)
    if not index and len(job.live_tasks) >= INDEX_FROM:
        index = vars(job)[_INDEX] = _Index(job.live_tasks)
    if index:
        index.update()
    return index
