"""The grid on an array's page: its tasks as a few hundred cells, however many there are.

A cell is one task or, if there are too many for that, a span of indices. Tasks that have run have a
row each, and the database counts those. The others are counted as ranges.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from typing import NamedTuple

from django.db.models import Count, F

from scheduling.core import states
from scheduling.indices import MAX_INDEX, IndexSet
from scheduling.models import Job

MAX_CELLS = 500
# A cell is drawn in the first of these states that any of its tasks is in.
URGENCY = ("failed", "running", "suspended", "held", "queued", "cancelled", "completed")


class Cell(NamedTuple):
    """The tasks with indices from `first` to `last`, both included."""

    first: int
    last: int
    counts: dict[str, int]  # Tasks by job state, in the order of `URGENCY`.

    @property
    def state(self) -> str:
        return next(iter(self.counts))


def _ranges_within(indices: IndexSet, first: int, last: int) -> list[range]:
    return [span[bisect_left(span, first) : bisect_left(span, last + 1)] for span in indices.ranges]


def _cell_width(indices: IndexSet) -> int:
    """Return how many indices a cell spans, chosen so that it holds a round number of tasks."""
    if len(indices) <= MAX_CELLS:
        return 1
    step = indices.step
    min_tasks = ((indices.last - indices.first) // step + 1) / MAX_CELLS
    scale: int = 10 ** int(math.log10(min_tasks))
    return step * next(scale * factor for factor in (1, 2, 5, 10) if scale * factor >= min_tasks)


def cells(job: Job, first: int = 0, last: int = MAX_INDEX) -> list[Cell]:
    """Return the cells for the array's tasks with indices from `first` to `last`."""
    indices = IndexSet(_ranges_within(job.spec.indices, first, last))
    if not indices:
        return []
    first, last = indices.first, indices.last
    width = _cell_width(indices)
    counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    started = job.tasks.filter(runs__gt=0, first_index__range=(first, last))
    started = started.annotate(cell=(F("first_index") - first) / width)
    for cell, state, count in started.values_list("cell", "state").annotate(count=Count("*")):
        counts[cell][states.job_state([state])] += count
    unstarted = job.tasks.filter(runs=0, first_index__lte=last)
    for row_indices, state in unstarted.values_list("indices", "state"):
        job_state = states.job_state([state])
        for span in _ranges_within(row_indices, first, last):
            while span:
                cell = (span.start - first) // width
                count = bisect_left(span, first + (cell + 1) * width)
                counts[cell][job_state] += count
                span = span[count:]
    last_offset = max(width - indices.step, 0)
    grid = []
    for cell, cell_counts in sorted(counts.items()):
        start = first + cell * width
        grid.append(Cell(start, min(start + last_offset, last), _by_urgency(cell_counts)))
    return grid


def _by_urgency(counts: Counter[str]) -> dict[str, int]:
    return {state: counts[state] for state in URGENCY if counts[state]}


def totals(grid: list[Cell]) -> dict[str, int]:
    """Return the number of tasks in each job state, over all the cells."""
    return _by_urgency(sum((Counter(cell.counts) for cell in grid), Counter()))
