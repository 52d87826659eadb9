"""`JobRows` is one job's tasks in a listing, which it selects from, folds or expands.

A `Task` here is one row of a listing, and may stand for many indices of an array. Rows are for
display only, and are never saved.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

from django.db.models import Max, Q

from portal.commands.common import chunks, pending_rows
from portal.commands.common.pending_rows import ListedJob, ListedTask
from portal.server import served_request
from scheduling.indices import MAX_INDEX, IndexSet
from scheduling.lifecycle import loading
from scheduling.models import Job, Task

ReadRuns = Callable[[int, int], Iterator[Task]]  # Reads the rows from one index to another.
_first_index = attrgetter("first_index")


@dataclass(slots=True)
class JobRows:
    """A job's rows, which it yields in order of index.

    Each finished run of an array has a row. If there are many, they are not among the `loaded`
    rows, and `read_runs` reads them a chunk at a time whenever they are needed.
    """

    job: ListedJob
    loaded: Sequence[ListedTask]
    read_runs: ReadRuns | None = None
    selected: IndexSet | None = None  # The indices that `read_runs` is narrowed to.

    @classmethod
    def of_large_array(cls, job: Job, *, finished_too: bool) -> "JobRows":
        """Load the rows that are unfinished or have never run, and leave the others for later."""
        tasks = Task.objects.filter(job=job.id).order_by("first_index")
        wanted = Q(ended_at=None) | Q(runs=0) if finished_too else Q(ended_at=None)
        loaded = loading.with_attempts(job, list(tasks.filter(wanted)))
        job.live_tasks = [task for task in loaded if not task.is_finished]
        if not finished_too:
            return cls(job, loaded)
        # A task that starts from now on gets a new row, and is listed as part of its old one.
        older = tasks.filter(id__lte=tasks.aggregate(last=Max("id"))["last"] or 0)
        loaded_ids = {task.pk for task in loaded}

        def read_runs(first: int, last: int) -> Iterator[Task]:
            while rows := list(older.filter(first_index__range=(first, last))[: chunks.ROWS]):
                first = rows[-1].first_index + 1
                yield from loading.with_attempts(job, [r for r in rows if r.pk not in loaded_ids])
                served_request.between_chunks()

        return cls(job, loaded, read_runs)

    def __iter__(self) -> Iterator[ListedTask]:
        if not self.read_runs:
            return iter(self.loaded)
        if (selected := self.selected) is None:
            runs = self.read_runs(0, MAX_INDEX)
        else:
            nearby = self.read_runs(selected.first, selected.last)
            runs = (task for task in nearby if task.first_index in selected)
        return heapq.merge(self.loaded, runs, key=_first_index)

    def select(self, indices: IndexSet | None) -> "JobRows":
        """Return the rows, or parts of rows, that have these indices. None is the whole job."""
        if indices is None:
            return self
        first, last = indices.first, indices.last
        nearby = (t for t in self.loaded if t.first_index <= last and t.indices.last >= first)
        parts = [with_indices(t, common) for t in nearby if (common := t.indices & indices)]
        return JobRows(self.job, sorted(parts, key=_first_index), self.read_runs, indices)

    def folded(self) -> Iterator[ListedTask]:
        """Yield the rows, with those merged that have never run and are alike."""
        if len(self.loaded) < 2:
            return iter(self)
        return iter(JobRows(self.job, fold(self.loaded), self.read_runs, self.selected))

    def expanded(self) -> Iterator[ListedTask]:
        """Yield a row for each index."""
        return expand(self) if self.job.array else iter(self.loaded)


def with_indices(task: ListedTask, indices: IndexSet) -> ListedTask:
    """Return a row like `task` that stands for just these indices, which are among its own."""
    if len(indices) == len(task.indices):
        return task
    return _copy(pending_rows.task_model(task), indices)


def _copy(task: Task, indices: IndexSet) -> Task:
    """Copy a row, with other indices. The model's constructor would take ten times as long."""
    copy = Task.__new__(Task)
    vars(copy).update(vars(task), indices=indices, first_index=indices.first)
    return copy


def fold(tasks: Iterable[ListedTask]) -> list[ListedTask]:
    """Merge one job's rows that have never run and have the same state, holds and cause."""
    groups: defaultdict[object, list[ListedTask]] = defaultdict(list)
    for position, task in enumerate(tasks):
        groups[position if task.runs else (task.state, task.holds, task.cause)].append(task)
    return [
        _copy(pending_rows.task_model(alike[0]), IndexSet.union(task.indices for task in alike))
        if len(alike) > 1
        else alike[0]
        for alike in groups.values()
    ]


def expand(tasks: Iterable[ListedTask]) -> Iterator[ListedTask]:
    """Yield a row for each index of one job's rows, which must be in order of first index."""
    return chain.from_iterable(
        (with_indices(task, IndexSet.of(index)) for index, task in chunk)
        for chunk in chunks.split(_in_order_of_index(tasks))
    )


def _in_order_of_index(tasks: Iterable[ListedTask]) -> Iterator[tuple[int, ListedTask]]:
    """Yield each index with its row. One row's indices may lie between another's."""
    begun: list[tuple[int, int, Iterator[int], ListedTask]] = []  # A heap, by the next index.

    def indices_before(end: int) -> Iterator[tuple[int, ListedTask]]:
        while begun and begun[0][0] < end:
            index, position, remaining, task = heapq.heappop(begun)
            yield index, task
            if (following := next(remaining, None)) is not None:
                heapq.heappush(begun, (following, position, remaining, task))

    for position, task in enumerate(tasks):
        yield from indices_before(task.first_index)
        remaining = iter(task.indices)
        heapq.heappush(begun, (next(remaining), position, remaining, task))
    yield from indices_before(MAX_INDEX + 1)
