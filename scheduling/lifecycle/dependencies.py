"""Job dependencies: when one is met, and recording those that a job asks for.

A dependency is about some tasks of its target job (`awaited`). As each task's outcome becomes known
it leaves `unsettled`, and joins `contrary` if the outcome is not the one that was asked for. The
kinds `on` and `singleton` have no target, and count as having the single task 0. A dependency is
`mirrored` if the target asked for it, as with PBS's `before`.

loop/dependency_tracker.py applies these rules as tasks change state.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from django.db.models import QuerySet

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Condition
from scheduling.core.states import FINISHED, WAITING, State
from scheduling.db.prepared_queries import prepared
from scheduling.indices import IndexSet
from scheduling.lifecycle import loading, lookup
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Dependency, Job, Task

NO_TASKS = IndexSet()
ONLY_TASK = IndexSet.of(0)  # The task of a job that is not an array.
# For each kind of dependency, what its target did if the dependency can never be met.
_FAILURE_TEXTS = {
    "after": "never started",
    "afterany": "never ran",
    "afterok": "did not succeed",
    "afternotok": "did not fail",
}


class TaskOutcome(NamedTuple):
    """The state of some tasks of a target job, and how often they have run."""

    indices: IndexSet
    state: str
    runs: int


class Verdict(NamedTuple):
    """Which tasks of a job must go on waiting for its dependencies."""

    unmet: IndexSet
    unsatisfiable: IndexSet  # The tasks among `unmet` that would wait for ever.


class _Target(NamedTuple):
    """A condition that a job gave, with one job that the condition refers to."""

    condition: Condition
    selection: lookup.Selection | None  # None for `on` and `singleton`.


def observe(dependency: Dependency, outcomes: Iterable[TaskOutcome]) -> bool:
    """Update a dependency from the states of its target's tasks. Return whether it changed."""
    decided: list[range] = []
    contrary: list[range] = []
    for outcome in outcomes:
        if not _is_decisive(dependency, outcome):
            continue
        if indices := outcome.indices & dependency.unsettled:
            decided += indices.ranges
            if _is_contrary(dependency, outcome):
                contrary += indices.ranges
    dependency.unsettled -= IndexSet(decided)
    dependency.contrary |= IndexSet(contrary)
    return bool(decided)


def _is_decisive(dependency: Dependency, outcome: TaskOutcome) -> bool:
    """`after` waits only for its target to start. Every other kind waits for the end."""
    if dependency.kind == "after" and outcome.state in (State.RUNNING, State.SUSPENDED):
        return True
    return outcome.state in FINISHED


def _is_contrary(dependency: Dependency, outcome: TaskOutcome) -> bool:
    if dependency.needs_run and not outcome.runs:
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


def evaluate(dependencies: Sequence[Dependency], indices: IndexSet) -> Verdict:
    """Evaluate the dependencies of a job whose tasks have these indices.

    A task needs one of the dependencies that are marked `alternative`, and all of the others.
    """
    required = [_evaluate_one(each, indices) for each in dependencies if not each.alternative]
    alternatives = [_evaluate_one(each, indices) for each in dependencies if each.alternative]
    unmet = unsatisfiable = indices if alternatives else NO_TASKS
    for result in alternatives:
        unmet &= result.unmet
        unsatisfiable &= result.unsatisfiable
    for result in required:
        unmet |= result.unmet
        unsatisfiable |= result.unsatisfiable
    return Verdict(unmet, unsatisfiable)


def _evaluate_one(dependency: Dependency, indices: IndexSet) -> Verdict:
    if dependency.task_by_task:
        return Verdict(dependency.unsettled | dependency.contrary, dependency.contrary)
    match status(dependency):
        case "met":
            return Verdict(unmet=NO_TASKS, unsatisfiable=NO_TASKS)
        case "open":
            return Verdict(unmet=indices, unsatisfiable=NO_TASKS)
        case "failed":
            return Verdict(unmet=indices, unsatisfiable=indices)


@prepared
def dependencies_of(job_ids: list[int]) -> QuerySet[Dependency]:
    return Dependency.objects.filter(job__in=job_ids)


@prepared
def _task_states(job_id: int) -> QuerySet[Task, tuple[IndexSet, str, int]]:
    return Task.objects.filter(job=job_id).values_list("indices", "state", "runs")


def outcomes_of(job_id: int) -> list[TaskOutcome]:
    """Read the current states of all of a job's tasks."""
    return [TaskOutcome(*row) for row in _task_states(job_id)]


def record(
    changes: JobChangeSet, job: Job, conditions: Sequence[Condition], *, is_new: bool
) -> None:
    """Replace the job's dependencies, except those that other jobs have put on it.

    The job's waiting tasks are blocked until the loop has evaluated the dependencies.
    """
    has_mirrored = False
    if not is_new:
        job.dependencies.filter(mirrored=False).delete()
        has_mirrored = job.dependencies.exists()
    created: list[Dependency] = []
    dependent_ids: set[int] = set()
    for condition, selection in _find_targets(job, conditions):
        if condition.mirrored and selection:
            _add_mirrored(changes, job, condition, selection)
            dependent_ids.add(selection.job_id)
        else:
            created.append(_build_dependency(job, condition, selection))
    # A new job can close a cycle only by making other jobs wait for it.
    if dependent_ids or not is_new:
        target_ids = {dependency.target_id for dependency in created if dependency.target_id}
        if _leads_to(target_ids, dependent_ids | {job.id}):
            raise RequestError(ErrorCode.DEPENDENCY, "the jobs would wait for each other for ever")
    changes.mark_dirty(job, *created)
    _set_blocked(changes, job, blocked=bool(created) or has_mirrored)


def preview(job: Job, conditions: Sequence[Condition]) -> list[Dependency]:
    """Return the unsaved, up-to-date dependencies that a job would have if it were submitted."""
    dependencies = [
        _build_dependency(job, condition, selection)
        for condition, selection in _find_targets(job, conditions)
        if not condition.mirrored
    ]
    for dependency in dependencies:
        if dependency.target_id:
            observe(dependency, outcomes_of(dependency.target_id))
        elif dependency.kind == "singleton":
            if not lookup.unfinished_jobs().filter(owner=job.owner_id, name=job.name).exists():
                dependency.unsettled = NO_TASKS
    return dependencies


def explain_unsatisfiable(dependencies: Sequence[Dependency]) -> str:
    """Describe the first dependency that has failed. There must be one."""
    failed = next(dependency for dependency in dependencies if status(dependency) == "failed")
    return f"Its dependency can never be met: job {failed.target_id} {_FAILURE_TEXTS[failed.kind]}"


def _find_targets(job: Job, conditions: Sequence[Condition]) -> list[_Target]:
    """Pair each condition with each job that it names. An array is given with its indices."""
    named = [*_targets_by_id(conditions), *_targets_by_name(job, conditions)]
    whole_jobs = [selection.job_id for _, selection in named if not selection.indices]
    arrays = dict(lookup.arrays_of(whole_jobs))
    targets = []
    for condition, (job_id, indices) in named:
        indices = indices or IndexSet.parse(arrays[job_id]) or None
        targets.append(_Target(condition, lookup.Selection(job_id, indices)))
    return targets + [_Target(each, None) for each in conditions if not (each.job or each.name)]


def _targets_by_id(conditions: Sequence[Condition]) -> Iterator[tuple[Condition, lookup.Selection]]:
    with_refs = [(condition, condition.job) for condition in conditions if condition.job]
    selections = lookup.find_all([ref for _, ref in with_refs])
    for (condition, ref), selection in zip(with_refs, selections, strict=True):
        if selection is None:
            message = f"the job depends on {ref.text}, but there is no such job"
            raise RequestError(ErrorCode.UNKNOWN_JOB, message, ref.text)
        yield condition, selection


def _targets_by_name(
    job: Job, conditions: Sequence[Condition]
) -> Iterator[tuple[Condition, lookup.Selection]]:
    """A name is a pattern, which is matched against the owner's other unfinished jobs."""
    with_names = [condition for condition in conditions if condition.name]
    if not with_names:
        return
    others = lookup.unfinished_jobs().filter(owner=job.owner_id).exclude(id=job.id)
    for other_id, name in others.values_list("id", "name"):
        for condition in with_names:
            if fnmatchcase(name, condition.name):
                yield condition, lookup.Selection(other_id)


def _build_dependency(
    job: Job, condition: Condition, target: lookup.Selection | None
) -> Dependency:
    awaited = (target and target.indices) or ONLY_TASK
    # Between jobs that are not both arrays, "task by task" can only mean the whole job.
    by_task = bool(condition.task_by_task and job.array and target and target.indices)
    if by_task:
        awaited &= job.spec.indices
    return Dependency(
        job=job,
        kind=condition.kind,
        target_id=target.job_id if target else None,
        task_by_task=by_task,
        alternative=condition.alternative,
        needs_run=condition.needs_run,
        count=condition.count,
        awaited=awaited,
        unsettled=awaited,
    )


def _add_mirrored(
    changes: JobChangeSet, job: Job, condition: Condition, selection: lookup.Selection
) -> None:
    """Make the selected job wait for `job`."""
    dependent = changes.jobs.get(selection.job_id)
    if not dependent:
        [dependent] = loading.with_live_tasks(Job.objects.filter(id=selection.job_id)).values()
    if not dependent.is_open_to(job.owner):
        message = f"job {dependent.id} is not yours"
        raise RequestError(ErrorCode.PERMISSION, message, str(dependent.id))
    tasks = dependent.live_tasks
    if dependent.started_at or not tasks or any(task.runs for task in tasks):
        message = f"job {dependent.id} has already started or ended, so it cannot be made to wait"
        raise RequestError(ErrorCode.DEPENDENCY, message)
    dependency = _build_dependency(dependent, condition, lookup.Selection(job.id, job.spec.indices))
    dependency.target = job
    dependency.mirrored = True
    changes.mark_dirty(dependent, dependency)
    changes.add_event(dependent, "altered", f"Made to wait for job {job.id}")
    _set_blocked(changes, dependent, blocked=True)


def _leads_to(start_ids: set[int], goal_ids: set[int]) -> bool:
    """Return whether any goal is among the starting jobs, or the jobs that those wait for."""
    seen = set(start_ids)
    frontier = start_ids
    while frontier and not frontier & goal_ids:
        rows = Dependency.objects.filter(job__in=frontier, job__ended_at=None).exclude(target=None)
        frontier = set(rows.values_list("target", flat=True)) - seen
        seen |= frontier
    return bool(frontier)


def _set_blocked(changes: JobChangeSet, job: Job, *, blocked: bool) -> None:
    for task in job.live_tasks:
        if task.state in WAITING:
            task.blocked = blocked
            task.cause = task.message = ""
            changes.set_waiting_state(task)


def defer_after_start(job: Job, target_id: int, seconds: int, now: datetime) -> None:
    """Keep a job from starting until some time after its target did, as `after:ID+TIME` asks."""
    target_started_at = Job.objects.get(id=target_id).started_at or now
    earliest_start = target_started_at + timedelta(seconds=seconds)
    job.not_before = max(earliest_start, job.not_before or earliest_start)
