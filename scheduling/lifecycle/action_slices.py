"""Divides the jobs and tasks that a request names into slices, each for one transaction.

This is done without the scheduler lock, so rows may split or change state meanwhile. An array is
therefore divided by its indices and not by its rows: each task is then in exactly one part.

The *weight* of a part estimates its cost, in rows to read and write.
"""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from django.db.models import Count, F, QuerySet, Sum
from django.db.models.functions import Length

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.states import FINISHED, UNFINISHED, State
from scheduling.db.prepared_queries import prepared
from scheduling.indices import MAX_INDEX, IndexSet
from scheduling.lifecycle import lookup
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Dependency, Job, Task

SLICE_WEIGHT = 200
_JOBS_PER_QUERY = 2000
_PARTIAL_LOAD_WEIGHT = 10  # Part of an array needs queries of its own.
_READMISSION_WEIGHT = 10  # Of a finished job that may be requeued.
_CHARACTERS_PER_WEIGHT = 500  # Of a row's indices.
_SPEC_CHARACTERS_PER_WEIGHT = 20_000
_NODES_PER_WEIGHT = 20
_RANGES_PER_WEIGHT = 50


class Target(NamedTuple):
    """A whole job, or all the sets of one array's tasks that a request names."""

    position: int  # Among the request's targets.
    job_id: int
    named: Sequence[IndexSet]  # Empty for the whole job.


class Part(NamedTuple):
    """As much of a target as fits in a slice."""

    target: Target
    indices: IndexSet | None  # None is the whole job, with its unfinished rows.
    states: frozenset[State]  # The rows in these states are read.
    weight: int
    is_last: bool = True  # Of its target.


class _JobFacts(NamedTuple):
    state: str
    task_count: int
    weight: int


def targets_of(selections: Sequence[Selection]) -> list[Target]:
    """Gather the selections by job, in the order of their first mention, and drop repeats."""
    whole: set[int] = set()
    named: dict[int, list[IndexSet]] = {}
    targets: list[Target] = []
    for job_id, indices in selections:
        if indices is None:
            if job_id not in whole:
                whole.add(job_id)
                targets.append(Target(len(targets), job_id, ()))
        elif job_id in named:
            named[job_id].append(indices)
        else:
            named[job_id] = [indices]
            targets.append(Target(len(targets), job_id, named[job_id]))
    return targets


def divide(
    targets: list[Target], states: frozenset[State], *, waiting_first: bool
) -> Iterator[list[Part]]:
    """Yield the slices of an action on tasks in these states. No slice has a job twice.

    With `waiting_first`, blocked jobs come first and running ones last, and later tasks before
    earlier ones, so that what one slice frees does not start what a later slice is to end.
    """
    if waiting_first and len(targets) > 1:
        targets = _waiting_first(targets)
    parts: dict[int, Part] = {}
    weight = 0
    for part in _parts(targets, states, waiting_first):
        if parts and (weight + part.weight > SLICE_WEIGHT or part.target.job_id in parts):
            yield sorted(parts.values(), key=lambda each: each.target.position)
            parts = {}
            weight = 0
        parts[part.target.job_id] = part
        weight += part.weight
    if parts:
        yield sorted(parts.values(), key=lambda each: each.target.position)


def _in_batches(targets: list[Target]) -> Iterator[list[Target]]:
    for start in range(0, len(targets), _JOBS_PER_QUERY):
        yield targets[start : start + _JOBS_PER_QUERY]


def _waiting_first(targets: list[Target]) -> list[Target]:
    blocked: list[Target] = []
    waiting: list[Target] = []
    others: list[Target] = []
    for batch in _in_batches(sorted(targets, key=lambda target: target.job_id, reverse=True)):
        ids = [target.job_id for target in batch]
        waiting_jobs = Job.objects.filter(id__in=ids, state__in=("queued", "held"))
        waiting_ids = set(waiting_jobs.values_list("id", flat=True))
        blocked_rows = Task.objects.filter(job__in=ids, ended_at=None, blocked=True)
        blocked_ids = set(blocked_rows.values_list("job", flat=True))
        for target in batch:
            if target.job_id in blocked_ids:
                blocked.append(target)
            else:
                (waiting if target.job_id in waiting_ids else others).append(target)
    return [*_dependents_first(blocked), *waiting, *others]


def _dependents_first(blocked: list[Target]) -> list[Target]:
    """Put each blocked job before those that it waits for. They are given newest first.

    That order is right already, unless a job has been made to wait for a later one.
    """

    def dependencies(**filters: object) -> Iterator[tuple[int, int]]:
        for batch in _in_batches(blocked):
            rows = Dependency.objects.filter(job__in=[target.job_id for target in batch], **filters)
            yield from rows.values_list("job", "target").iterator()

    ids = {target.job_id for target in blocked}
    if not any(later_id in ids for _, later_id in dependencies(target__gt=F("job"))):
        return blocked
    sorter = TopologicalSorter[int]({target.job_id: () for target in blocked})
    for job_id, awaited_id in dependencies():
        if awaited_id in ids:
            sorter.add(awaited_id, job_id)
    try:
        places = {job_id: place for place, job_id in enumerate(sorter.static_order())}
    except CycleError:  # The dependencies were changed while they were being read.
        return blocked
    return sorted(blocked, key=lambda target: places[target.job_id])


def _parts(targets: list[Target], states: frozenset[State], backwards: bool) -> Iterator[Part]:
    for batch in _in_batches(targets):
        facts = _read_facts([target.job_id for target in batch])
        whole_arrays = [
            target.job_id
            for target in batch
            if not target.named and target.job_id in facts and facts[target.job_id].task_count > 1
        ]
        row_weights = _weights_of_live_rows(whole_arrays)
        for target in batch:
            job = facts.get(target.job_id)
            if not job:  # It has been deleted, which the slice will report.
                yield Part(target, None, UNFINISHED, 1)
                continue
            # Finished tasks of a live array are touched only if they are named.
            has_finished = bool(target.named) or job.state in FINISHED
            wanted = UNFINISHED | states if has_finished else UNFINISHED
            weight = job.weight * row_weights.get(target.job_id, 1)
            if not target.named and wanted == UNFINISHED and weight <= SLICE_WEIGHT:
                yield Part(target, None, wanted, weight)
            elif not target.named and job.task_count == 1:
                yield Part(target, None, wanted, weight + _READMISSION_WEIGHT)
            else:
                yield from _parts_by_index(target, job, wanted, backwards)


@prepared
def _job_rows(job_ids: list[int]) -> QuerySet[Job, tuple[int, str, int, int, int]]:
    jobs = Job.objects.filter(id__in=job_ids)
    return jobs.values_list("id", "state", "task_count", "node_count", Length("spec_json"))


def _read_facts(job_ids: list[int]) -> dict[int, _JobFacts]:
    facts = {}
    for job_id, state, task_count, nodes, characters in _job_rows(job_ids):
        weight = 1 + nodes // _NODES_PER_WEIGHT
        if task_count == 1:
            weight += characters // _SPEC_CHARACTERS_PER_WEIGHT
        facts[job_id] = _JobFacts(state, task_count, weight)
    return facts


def _weights_of_live_rows(job_ids: list[int]) -> dict[int, int]:
    rows = Task.objects.filter(job__in=job_ids, ended_at=None).values_list("job")
    totals = rows.annotate(Count("job"), characters=Sum(Length("indices")))
    return {job_id: count + length // _CHARACTERS_PER_WEIGHT for job_id, count, length in totals}


def _parts_by_index(
    target: Target, job: _JobFacts, states: frozenset[State], backwards: bool
) -> Iterator[Part]:
    """Cut a target at the indices where its rows, and the ranges that it names, fill a slice."""
    try:
        selected = (
            IndexSet.union(target.named) if target.named else IndexSet([range(MAX_INDEX + 1)])
        )
    except ValueError as error:
        raise RequestError(ErrorCode.TOO_BIG, f"too many tasks are named: {error}") from None
    costs = [*_row_costs(target.job_id, selected, states, job.weight), *_range_costs(selected)]
    starts = [0]
    weights = [0.0]
    for index, cost in sorted(costs):
        if weights[-1] + cost > SLICE_WEIGHT and index > starts[-1]:
            starts.append(index)
            weights.append(0)
        weights[-1] += cost
    parts = []
    for (start, stop), weight in zip(pairwise([*starts, MAX_INDEX + 1]), weights, strict=True):
        if indices := selected & IndexSet([range(start, stop)]):
            parts.append(Part(target, indices, states, _PARTIAL_LOAD_WEIGHT + int(weight), False))
    if backwards:
        parts.reverse()
    *earlier, last = parts or [Part(target, IndexSet(), states, 1)]
    yield from earlier
    yield last._replace(is_last=True)


def _row_costs(
    job_id: int, selected: IndexSet, states: frozenset[State], row_weight: int
) -> Iterator[tuple[int, float]]:
    """Yield the first index and the weight of each row between the ends of `selected`."""
    if selected:
        rows, _ = lookup.rows_between(job_id, selected.first, selected.last)
        sizes = rows.filter(state__in=states).values_list("first_index", Length("indices"))
        for first_index, characters in sizes:
            yield first_index, row_weight + characters // _CHARACTERS_PER_WEIGHT


def _range_costs(selected: IndexSet) -> Iterator[tuple[int, float]]:
    """Yield indices with the weight of taking what follows each out of a row.

    Taking out a range with a step leaves a range between every two of its indices.
    """
    for span in selected.ranges:
        if span.step == 1 or len(span) == 1:
            yield span.start, 1 / _RANGES_PER_WEIGHT
        else:
            for offset in range(0, len(span), _RANGES_PER_WEIGHT):
                yield span[offset], min(len(span) - offset, _RANGES_PER_WEIGHT) / _RANGES_PER_WEIGHT
