"""What a dependency means, and recording the ones that a job asks for.

A dependency is about some tasks of its target (`awaited`). As each one's outcome becomes known it
leaves `unsettled`, and joins `contrary` if it was not the outcome wanted. `on` and `singleton`
have no target, and count as having the one task 0.
"""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from django.db.models import QuerySet

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Condition
from scheduling.core.states import FINISHED, WAITING, State
from scheduling.db.prepared_queries import prepared
from scheduling.indices import IndexSet
from scheduling.lifecycle import loading, lookup
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Dependency, Job, Task

NOTHING, ONLY_TASK = IndexSet(), IndexSet.of(0)
_WHAT_HAPPENED = {
    "after": "never started",
    "afterany": "never ran",
    "afterok": "did not succeed",
    "afternotok": "did not fail",
}


class Outcome(NamedTuple):
    indices: IndexSet
    state: str
    runs: int


class Verdict(NamedTuple):
    """Which of the waiting job's tasks must go on waiting, and which of those for ever."""

    unmet: IndexSet
    hopeless: IndexSet


def observe(dependency: Dependency, outcomes: Iterable[Outcome]) -> bool:
    """Take in the states of some of the target's tasks. Returns whether that settled any."""
    settled: list[range] = []
    contrary: list[range] = []
    kind = dependency.kind
    for indices, state, runs in outcomes:
        begun = kind == "after" and state in (State.RUNNING, State.SUSPENDED)
        if (state in FINISHED or begun) and (indices := indices & dependency.unsettled):
            settled += indices.pieces
            good = state == State.COMPLETED
            unwanted = (kind == "afterok" and not good) or (kind == "afternotok" and good)
            if unwanted or (dependency.needs_run and not runs):
                contrary += indices.pieces
    dependency.unsettled -= IndexSet(settled)
    dependency.contrary |= IndexSet(contrary)
    return bool(settled)


def status(dependency: Dependency) -> str:
    """`open`, `met` or `failed`. For an array, afternotok needs just one task to have failed."""
    if dependency.kind == "afternotok":
        if dependency.unsettled:
            return "open"
        return "failed" if dependency.contrary == dependency.awaited else "met"
    return "failed" if dependency.contrary else "open" if dependency.unsettled else "met"


def verdict(dependencies: Sequence[Dependency], own: IndexSet) -> Verdict:
    def of_one(dependency: Dependency) -> Verdict:
        if dependency.task_by_task:
            return Verdict(dependency.unsettled | dependency.contrary, dependency.contrary)
        found = status(dependency)
        return Verdict(NOTHING if found == "met" else own, own if found == "failed" else NOTHING)

    verdicts = [of_one(d) for d in dependencies if not d.alternative]
    if alternatives := [of_one(d) for d in dependencies if d.alternative]:
        unmet, hopeless = own, own
        for one in alternatives:
            unmet, hopeless = unmet & one.unmet, hopeless & one.hopeless
        verdicts.append(Verdict(unmet, hopeless))
    unmet, hopeless = NOTHING, NOTHING
    for one in verdicts:
        unmet, hopeless = unmet | one.unmet, hopeless | one.hopeless
    return Verdict(unmet, hopeless)


@prepared
def of_jobs(job_ids: list[int]) -> QuerySet[Dependency]:
    return Dependency.objects.filter(job__in=job_ids)


@prepared
def _states_of(job_id: int) -> QuerySet[Task, tuple[IndexSet, str, int]]:
    return Task.objects.filter(job=job_id).values_list("indices", "state", "runs")


def outcomes_of(job_id: int) -> list[Outcome]:
    return [Outcome(*row) for row in _states_of(job_id)]


def record(changes: JobChangeSet, job: Job, conditions: Sequence[Condition], *, new: bool) -> None:
    """Replace the job's dependencies. Its waiting tasks are blocked until the loop has looked."""
    kept = False
    if not new:
        job.dependencies.filter(mirrored=False).delete()
        kept = job.dependencies.exists()
    made: list[Dependency] = []
    waiters: set[int] = set()
    for condition, selection in _targets(job, conditions):
        if condition.mirrored and selection:
            _mirror(changes, job, condition, selection)
            waiters.add(selection.job_id)
        else:
            made.append(_dependency(job, condition, selection))
    waits_for = {d.target_id for d in made if d.target_id}
    if (waiters or not new) and _leads_to(waits_for, waiters | {job.id}):
        raise RequestError(ErrorCode.DEPENDENCY, "the jobs would wait for each other for ever")
    changes.mark_dirty(job, *made)
    _block(changes, job, bool(made) or kept)


def preview(job: Job, conditions: Sequence[Condition]) -> list[Dependency]:
    """The dependencies that a job would have if it were submitted now, as they would stand."""
    found = [
        _dependency(job, c, target) for c, target in _targets(job, conditions) if not c.mirrored
    ]
    for dependency in found:
        if dependency.target_id:
            observe(dependency, outcomes_of(dependency.target_id))
        elif dependency.kind == "singleton":
            if not lookup.unfinished().filter(owner=job.owner_id, name=job.name).exists():
                dependency.unsettled = NOTHING
    return found


def explain_unsatisfiable(dependencies: Sequence[Dependency]) -> str:
    broken = next(d for d in dependencies if status(d) == "failed")
    return f"Its dependency can never be met: job {broken.target_id} {_WHAT_HAPPENED[broken.kind]}"


def _targets(
    job: Job, conditions: Sequence[Condition]
) -> list[tuple[Condition, lookup.Selection | None]]:
    by_id = [(condition, condition.job) for condition in conditions if condition.job]
    found: list[tuple[Condition, lookup.Selection | None]] = []
    for (condition, ref), selection in zip(
        by_id, lookup.find_all([r for _, r in by_id]), strict=True
    ):
        if selection is None:
            message = f"the job depends on {ref.text}, but there is no such job"
            raise RequestError(ErrorCode.UNKNOWN_JOB, message, ref.text)
        found.append((condition, selection))
    if by_name := [condition for condition in conditions if condition.name]:
        own = lookup.unfinished().filter(owner=job.owner_id).exclude(id=job.id)
        for other, name in own.values_list("id", "name"):
            found += [(c, lookup.Selection(other)) for c in by_name if fnmatchcase(name, c.name)]
    whole = [selection.job_id for _, selection in found if selection and not selection.indices]
    arrays = dict(lookup.arrays_of(whole))
    found = [
        (c, s and s._replace(indices=s.indices or IndexSet.parse(arrays[s.job_id]) or None))
        for c, s in found
    ]
    return found + [(c, None) for c in conditions if not c.job and not c.name]


def _dependency(job: Job, condition: Condition, target: lookup.Selection | None) -> Dependency:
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


def _mirror(
    changes: JobChangeSet, job: Job, condition: Condition, selection: lookup.Selection
) -> None:
    waiter = changes.jobs.get(selection.job_id) or next(
        iter(loading.with_live_tasks(Job.objects.filter(id=selection.job_id)).values())
    )
    if not waiter.is_open_to(job.owner):
        raise RequestError(ErrorCode.PERMISSION, f"job {waiter.id} is not yours", str(waiter.id))
    if waiter.started_at or not waiter.live_tasks or any(task.runs for task in waiter.live_tasks):
        message = f"job {waiter.id} has already started or ended, so it cannot be made to wait"
        raise RequestError(ErrorCode.DEPENDENCY, message)
    own = lookup.Selection(job.id, job.spec.indices)
    dependency = _dependency(waiter, condition, own)
    dependency.target, dependency.mirrored = job, True
    changes.mark_dirty(waiter, dependency)
    changes.add_event(waiter, "altered", f"Made to wait for job {job.id}")
    _block(changes, waiter, True)


def _leads_to(targets: set[int], goals: set[int]) -> bool:
    """Whether any of `goals` is among `targets`, or among what those wait for in turn."""
    seen, frontier = set(targets), targets
    while frontier and not frontier & goals:
        rows = Dependency.objects.filter(job__in=frontier, job__ended_at=None).exclude(target=None)
        frontier = set(rows.values_list("target", flat=True)) - seen
        seen |= frontier
    return bool(frontier)


def _block(changes: JobChangeSet, job: Job, blocked: bool) -> None:
    for task in job.live_tasks:
        if task.state in WAITING:
            task.blocked, task.cause, task.message = blocked, "", ""
            changes.set_waiting_state(task)
