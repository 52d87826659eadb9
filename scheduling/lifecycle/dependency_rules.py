"""When a dependency is met, and what a job's dependencies together allow.

A dependency is about some tasks of its target job (`awaited`). As each task's outcome becomes known
it leaves `unsettled`, and joins `contrary` if the outcome is not the one that was asked for. The
kinds `on` and `singleton` have no target, and count as having the single task 0. A dependency is
`mirrored` if the target asked for it, as with PBS's `before`.

dependencies.py stores them, and loop/dependencies applies these rules as tasks change state.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from scheduling.core.states import FINISHED, State
from scheduling.indices import MAX_INDEX, IndexSet
from scheduling.models import Dependency, Job

NO_TASKS = IndexSet()
ONLY_TASK = IndexSet.of(0)  # The task of a job that is not an array.
ALL_TASKS = IndexSet([range(MAX_INDEX + 1)])
STARTED = frozenset({State.RUNNING, State.SUSPENDED})
DECISIVE = STARTED | FINISHED  # The states that decide some kind of dependency.
# For each kind of dependency, what its target did if the dependency can never be met.
_FAILURE_TEXTS = {
    "after": "never started",
    "afterany": "never ran",
    "afterok": "did not succeed",
    "afternotok": "did not fail",
}


class TaskOutcome(NamedTuple):
    """The state of some tasks of a target job, and whether they have ever run."""

    indices: IndexSet
    state: str
    has_run: bool
    last_dependency_id: int | None = None  # Set for an `EarlierEnd`, which later ones do not see.


def merge(outcomes: list[TaskOutcome]) -> list[TaskOutcome]:
    """Join the outcomes that differ only in their indices. None may be an earlier end."""
    if len(outcomes) < 2:
        return outcomes
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.state, outcome.has_run].append(outcome.indices)
    return [TaskOutcome(IndexSet.union(sets), *group) for group, sets in groups.items()]


def observe(dependency: Dependency, outcomes: Iterable[TaskOutcome]) -> IndexSet:
    """Update a dependency from its target's outcomes, and return the tasks that they settled.

    If several outcomes have the same task, the first counts.
    """
    settled = NO_TASKS
    for outcome in outcomes:
        if not _is_decisive(dependency, outcome):
            continue
        if indices := outcome.indices & dependency.unsettled:
            settled |= indices
            dependency.unsettled -= indices
            if _is_contrary(dependency, outcome):
                dependency.contrary |= indices
    return settled


def waits_for_start(dependency: Dependency) -> bool:
    """`after` waits only for its target to start. Every other kind waits for the end."""
    return dependency.kind == "after"


def _is_decisive(dependency: Dependency, outcome: TaskOutcome) -> bool:
    if outcome.last_dependency_id and dependency.pk > outcome.last_dependency_id:
        return False
    return outcome.state in (DECISIVE if waits_for_start(dependency) else FINISHED)


def _is_contrary(dependency: Dependency, outcome: TaskOutcome) -> bool:
    if dependency.needs_run and not outcome.has_run:
        return True
    if dependency.kind == "afterok":
        return outcome.state != State.COMPLETED
    if dependency.kind == "afternotok":
        return outcome.state == State.COMPLETED
    return False


def status(dependency: Dependency) -> Literal["open", "met", "failed"]:
    """Return whether the dependency is undecided, is met, or can never be met."""
    if dependency.kind == "afternotok":  # In an array, one failed task is enough.
        if dependency.unsettled:
            return "open"
        return "failed" if dependency.contrary == dependency.awaited else "met"
    if dependency.contrary:
        return "failed"
    return "open" if dependency.unsettled else "met"


def defer_after_start(job: Job, target_started_at: datetime, seconds: int) -> None:
    """Keep a job from starting until some time after its target did, as `after:ID+TIME` asks."""
    earliest_start = target_started_at + timedelta(seconds=seconds)
    job.not_before = max(earliest_start, job.not_before or earliest_start)


class Verdict(NamedTuple):
    """Which of some tasks are free of their job's dependencies, and which would wait for ever."""

    met: IndexSet
    unsatisfiable: IndexSet


class Effect(NamedTuple):
    """What one dependency does to the tasks of its own job."""

    alternative: bool
    waiting: IndexSet
    unsatisfiable: IndexSet


# Nearly every dependency has one of these effects, so all jobs share them.
_WHOLE_JOB_EFFECTS = {
    (alternative, name): Effect(alternative, waiting, unsatisfiable)
    for alternative in (False, True)
    for name, waiting, unsatisfiable in (
        ("met", NO_TASKS, NO_TASKS),
        ("open", ALL_TASKS, NO_TASKS),
        ("failed", NO_TASKS, ALL_TASKS),
    )
}


def effect_of(dependency: Dependency) -> Effect:
    if dependency.task_by_task:
        return Effect(dependency.alternative, dependency.unsettled, dependency.contrary)
    return _WHOLE_JOB_EFFECTS[dependency.alternative, status(dependency)]


class Tally:
    """How many of a job's dependencies have each effect.

    It stays small however many they are, so one of them can change without the others being read.
    """

    __slots__ = ("_counts", "_first_failed_id", "failure_text")

    def __init__(self, dependencies: Iterable[Dependency] = ()) -> None:
        self._counts: dict[Effect, int] = {}  # A `Counter` takes three times the memory.
        self._first_failed_id = 0
        self.failure_text = ""  # It describes the first dependency that has failed, if any has.
        for dependency in dependencies:
            self.add(dependency)

    def add(self, dependency: Dependency) -> None:
        effect = effect_of(dependency)
        self._counts[effect] = self._counts.get(effect, 0) + 1
        dependency_id = dependency.pk or 0
        is_first = not self.failure_text or dependency_id < self._first_failed_id
        if effect.unsatisfiable and is_first:
            self._first_failed_id = dependency_id
            what = f"job {dependency.target_id} {_FAILURE_TEXTS[dependency.kind]}"
            self.failure_text = f"Its dependency can never be met: {what}"

    def replace(self, old: Effect, dependency: Dependency) -> bool:
        """Count a changed dependency anew, and return whether the verdict may have changed."""
        effects_before = len(self._counts)
        self.add(dependency)
        self._counts[old] -= 1
        if self._counts[old]:
            return len(self._counts) > effects_before
        del self._counts[old]
        return True

    def verdict(self, indices: IndexSet) -> Verdict:
        """Judge these tasks. Each needs one of the job's alternatives, and all that are not."""
        met = possible = indices
        for effect in self._effects(alternative=False):
            possible -= effect.unsatisfiable
            met = met - effect.waiting - effect.unsatisfiable
        if alternatives := list(self._effects(alternative=True)):
            unmet, impossible = met, possible
            for effect in alternatives:
                unmet -= unmet - effect.waiting - effect.unsatisfiable
                impossible &= effect.unsatisfiable
            met -= unmet
            possible -= impossible
        return Verdict(met, indices - possible)

    def _effects(self, *, alternative: bool) -> Iterator[Effect]:
        return (effect for effect in self._counts if effect.alternative == alternative)
