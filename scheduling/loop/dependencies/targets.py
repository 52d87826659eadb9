"""Reads the outcomes that targets have had so far, for dependencies that may have missed some."""

from collections import defaultdict
from collections.abc import Collection, Generator
from dataclasses import dataclass
from datetime import datetime

from django.db.models import QuerySet

from scheduling.core.states import State
from scheduling.db.prepared_queries import prepared
from scheduling.indices import IndexSet
from scheduling.lifecycle import dependency_rules as rules
from scheduling.lifecycle.dependency_rules import TaskOutcome
from scheduling.models import EarlierEnd, Job, Task

TASKS_PER_STEP = 1000
MAX_CACHED_ARRAYS = 100
MAX_UNMERGED_OUTCOMES = 100
_ALL_COMPLETED = TaskOutcome(rules.ALL_TASKS, State.COMPLETED, has_run=True)


@dataclass
class _Array:
    """The outcomes of an array's tasks, as far as they have been read."""

    ended_at: datetime | None
    outcomes: list[TaskOutcome]
    next_index: int | None = 0  # None once all have been read.


class TargetReader:
    """Combines the database with the changes of the current pass, which it does not yet have.

    An array may have a row for each task, so it is read in steps, and kept for its next dependent.
    """

    def __init__(self) -> None:
        self._unsaved: dict[int, list[TaskOutcome]] = {}
        self._arrays: dict[int, _Array] = {}

    def on_new_pass(self) -> None:
        self._unsaved = {}

    def on_outcome(self, job_id: int, outcome: TaskOutcome) -> None:
        """Take in a task's change of state in the current pass."""
        self._unsaved.setdefault(job_id, []).append(outcome)
        if array := self._arrays.get(job_id):
            array.outcomes.append(outcome)
            if len(array.outcomes) > MAX_UNMERGED_OUTCOMES:
                array.outcomes = rules.merge(array.outcomes)

    def forget(self, job_id: int) -> None:
        """Drop what has been read of a job, because another process may have changed it."""
        self._arrays.pop(job_id, None)

    def read(
        self, job_ids: Collection[int], first_dependency_id: int
    ) -> Generator[int, None, dict[int, list[TaskOutcome]]]:
        """Return the jobs' outcomes, with any earlier ends first. Yield each step's row count."""
        current = defaultdict(list)
        for job_id in self._unsaved.keys() & job_ids:
            current[job_id] = rules.merge([*self._unsaved[job_id]])
        plain_ids = []
        arrays = []
        for job_id, task_count, completed_count, ended_at in _begun_jobs([*job_ids]):
            if completed_count == task_count:
                current[job_id] = [_ALL_COMPLETED]
            elif task_count == 1:
                plain_ids.append(job_id)
            else:
                arrays.append((job_id, self._array(job_id, ended_at)))
        for job_id, indices, state, runs in _decisive_tasks(plain_ids):
            current[job_id].append(TaskOutcome(indices, state, runs > 0))
        yield len(job_ids)
        for job_id, array in arrays:
            while array.next_index is not None:
                yield _read_next_tasks(job_id, array, array.next_index)
            current[job_id] = [*array.outcomes]

        # These are read last, so that a requeue between the steps above loses nothing.
        outcomes = defaultdict(list)
        for job_id, indices, state, last_id in _earlier_ends([*job_ids], first_dependency_id):
            outcomes[job_id].append(TaskOutcome(indices, state, True, last_id))
        for job_id, its_outcomes in current.items():
            outcomes[job_id] += its_outcomes
        return outcomes

    def _array(self, job_id: int, ended_at: datetime | None) -> _Array:
        array = self._arrays.pop(job_id, None)
        if not array or array.ended_at != ended_at:
            array = _Array(ended_at, [*self._unsaved.get(job_id, ())])
        self._arrays[job_id] = array
        if len(self._arrays) > MAX_CACHED_ARRAYS:
            del self._arrays[next(iter(self._arrays))]  # The one that was used longest ago.
        return array


def _read_next_tasks(job_id: int, array: _Array, first_index: int) -> int:
    tasks = Task.objects.filter(job=job_id, first_index__gte=first_index).order_by("first_index")
    rows = list(tasks.values_list("indices", "state", "runs")[:TASKS_PER_STEP])
    array.next_index = rows[-1][0].first + 1 if len(rows) == TASKS_PER_STEP else None
    decisive = (
        TaskOutcome(indices, state, runs > 0)
        for indices, state, runs in rows
        if state in rules.DECISIVE
    )
    array.outcomes = rules.merge([*array.outcomes, *decisive])
    return len(rows)


@prepared
def _begun_jobs(job_ids: list[int]) -> QuerySet[Job, tuple[int, int, int, datetime | None]]:
    """Return those of the jobs that have a task which has started or ended."""
    jobs = Job.objects.filter(id__in=job_ids)
    begun = jobs.exclude(started_at=None, completed_count=0, failed_count=0, cancelled_count=0)
    return begun.values_list("id", "task_count", "completed_count", "ended_at")


@prepared
def _decisive_tasks(job_ids: list[int]) -> QuerySet[Task, tuple[int, IndexSet, str, int]]:
    tasks = Task.objects.filter(job__in=job_ids, state__in=sorted(map(str, rules.DECISIVE)))
    return tasks.values_list("job", "indices", "state", "runs")


@prepared
def _earlier_ends(
    job_ids: list[int], dependency_id: int
) -> QuerySet[EarlierEnd, tuple[int, IndexSet, str, int]]:
    ends = EarlierEnd.objects.filter(job__in=job_ids, last_dependency_id__gte=dependency_id)
    return ends.order_by("id").values_list("job", "indices", "state", "last_dependency_id")
