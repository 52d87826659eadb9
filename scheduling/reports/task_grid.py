"""An array's tasks as a few hundred cells, however many there are.

A cell is one task or, if there are too many for that, a span of indices. Tasks that have run have
a row each, and the database counts those. The others are counted as ranges.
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
# A cell takes the first of these that any of its tasks is in.
URGENCY = ("failed", "running", "suspended", "held", "queued", "cancelled", "completed")


class Cell(NamedTuple):
    first: int
    last: int
    counts: dict[str, int]  # By the states that jobs have, in the order of URGENCY.

    @property
    def state(self) -> str:
        return next(iter(self.counts))


def _within(indices: IndexSet, first: int, last: int) -> list[range]:
    return [p[bisect_left(p, first) : bisect_left(p, last + 1)] for p in indices.pieces]


def _width(indices: IndexSet) -> int:
    """In indices: a round number of tasks, so that cells begin where people would count from."""
    if len(indices) <= MAX_CELLS:
        return 1
    least = ((indices.last - indices.first) // (step := indices.step) + 1) / MAX_CELLS
    scale: int = 10 ** int(math.log10(least))
    return step * next(scale * times for times in (1, 2, 5, 10) if scale * times >= least)


def cells(job: Job, first: int = 0, last: int = MAX_INDEX) -> list[Cell]:
    if not (indices := IndexSet(_within(job.spec.indices, first, last))):
        return []
    first, last, width = indices.first, indices.last, _width(indices)
    counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    run = job.tasks.filter(runs__gt=0, first_index__range=(first, last))
    run = run.annotate(cell=(F("first_index") - first) / width)
    for cell, state, count in run.values_list("cell", "state").annotate(count=Count("*")):
        counts[cell][states.job_state([state])] += count
    unrun = job.tasks.filter(runs=0, first_index__lte=last)
    for shared, state in unrun.values_list("indices", "state"):
        shown = states.job_state([state])
        for piece in _within(shared, first, last):
            while piece:
                cell = (piece.start - first) // width
                count = bisect_left(piece, first + (cell + 1) * width)
                counts[cell][shown] += count
                piece = piece[count:]
    reach = max(width - indices.step, 0)
    return [
        Cell(start := first + cell * width, min(start + reach, last), _by_urgency(found))
        for cell, found in sorted(counts.items())
    ]


def _by_urgency(counts: Counter[str]) -> dict[str, int]:
    return {state: counts[state] for state in URGENCY if counts[state]}


def totals(some: list[Cell]) -> dict[str, int]:
    return _by_urgency(sum((Counter(cell.counts) for cell in some), Counter()))
