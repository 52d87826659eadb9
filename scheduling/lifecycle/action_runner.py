"""Runs an action, such as a cancel or a hold, on the jobs and tasks that a request names.

control.py and migration.py define the actions. A small request is one transaction. A large one is
done in slices (action_slices.py), so others get the scheduler lock in between. If it is
interrupted, each task has either been changed or is as it was, and the request can be repeated.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from django.contrib.auth.models import User

from scheduling import privacy
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.states import ACTIVE, FINISHED, State
from scheduling.db import slices
from scheduling.indices import IndexSet
from scheduling.lifecycle import action_slices, exit_status, loading, readmission
from scheduling.lifecycle.action_slices import Part, Target
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.lookup import Selection
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Job, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Action:
    """An operation on tasks. `run` is called for each task that is in one of `states` and for
    which `applies` is true. `applies` may also refuse the request, by raising `RequestError`."""

    states: frozenset[State]
    run: Callable[[JobChangeSet, Task], None]
    # Completes the error "job 12 is ...", for a job with no such task. Empty if that is no error.
    otherwise: str
    applies: Callable[[JobChangeSet, Task], bool] = lambda changes, task: True
    ends_tasks: bool = False  # Such an action takes waiting tasks first, so that none starts.
    spans_components: bool = True  # It acts on all of a heterogeneous job, whichever part is named.


class Change(NamedTuple):
    """The tasks that an action changed, and the state that they had before."""

    indices: IndexSet
    old_state: str


@dataclass
class Result:
    """What an action did to one selection, or why it was refused."""

    selection: Selection
    job: Job  # Of a large array, `live_tasks` has only some rows.
    changes: list[Change] = field(default_factory=list)
    refusal: RequestError | None = None


class Progress:
    """How far a request has got. `on_slice` is called with it as each slice commits."""

    def __init__(self, on_slice: Callable[["Progress"], None] = lambda progress: None) -> None:
        self._on_slice = on_slice
        self.slices = 0
        self.jobs_done = 0
        self.jobs_named = 0
        self.tasks_changed = 0

    def add_slice(self, jobs_done: int, tasks_changed: int) -> None:
        self.slices += 1
        self.jobs_done += jobs_done
        self.tasks_changed += tasks_changed
        self._on_slice(self)

    def __str__(self) -> str:
        jobs = f"{self.jobs_done:,} of {units.format_count(self.jobs_named, 'job')}"
        if self.tasks_changed > self.jobs_done:
            return f"{jobs}, with {units.format_count(self.tasks_changed, 'task')} changed"
        return jobs


def perform(action: Action, selections: Sequence[Selection], actor: Actor) -> list[Result]:
    """Run an action on a few jobs, and return all the results."""
    return list(results_of(action, selections, actor))


def results_of(
    action: Action, selections: Sequence[Selection], actor: Actor, progress: Progress | None = None
) -> Iterator[Result]:
    """Run an action slice by slice, and yield each selection's result once it is committed.

    Within a slice, the results are in the order of the selections, gathered by job.
    """
    progress = progress or Progress()
    targets = action_slices.targets_of(selections)
    progress.jobs_named += len(targets)
    outcomes: defaultdict[int, _Outcome] = defaultdict(_Outcome)  # By the target's position.
    by_leader: dict[int, _Outcome] = {}  # Of the heterogeneous jobs that have been acted on.
    try:
        for parts in action_slices.divide(targets, action.states, waiting_first=action.ends_tasks):
            if progress.slices:
                slices.between_slices()
            with job_transaction(actor) as changes:
                jobs = _load_whole_jobs(parts, action)
                changed = sum(
                    _perform_on(
                        changes, action, part, jobs, outcomes[part.target.position], by_leader
                    )
                    for part in parts
                )
            finished = [part.target for part in parts if part.is_last]
            progress.add_slice(len(finished), changed)
            for target in finished:
                yield from outcomes.pop(target.position).results(action, target)
    except Exception as error:
        if progress.slices:
            cause = "its client had gone" if isinstance(error, slices.ClientGoneError) else error
            who = str(actor) or "Fairway"
            log.warning("a change of jobs by %s stopped after %s: %s", who, progress, cause)
        raise


def check_actor(changes: JobChangeSet, job: Job) -> None:
    """Refuse unless the change is made by the job's owner, an admin or Fairway itself."""
    if changes.actor.user:
        check_owner(job, changes.actor.user)


def check_owner(job: Job, user: User) -> None:
    """Refuse unless the user is the job's owner or an admin."""
    if not job.is_open_to(user):
        message = f"job {job.id} belongs to {privacy.owner_text(user, job)}"
        raise RequestError(ErrorCode.PERMISSION, message, str(job.id))


class _WholeJob(NamedTuple):
    job: Job
    rows: list[Task]  # Those that the action is offered.


def _load_whole_jobs(parts: list[Part], action: Action) -> dict[int, _WholeJob]:
    """Read the jobs that a slice takes whole. One that is no array may have its finished row."""
    return _load_jobs([part.target.job_id for part in parts if part.indices is None], action)


def _load_jobs(job_ids: Iterable[int], action: Action) -> dict[int, _WholeJob]:
    jobs = loading.by_ids(job_ids)
    loaded = {job.id: _WholeJob(job, list(job.live_tasks)) for job in jobs}
    if states := action.states & FINISHED:
        finished = {job.id: job for job in jobs if job.ended_at and job.task_count == 1}
        query = Job.objects.filter(id__in=finished)
        for task in loading.tasks_of(finished, query, state__in=states):
            loaded[task.job_id].rows.append(task)
    return loaded


def _perform_on(
    changes: JobChangeSet,
    action: Action,
    part: Part,
    jobs: dict[int, _WholeJob],
    outcome: "_Outcome",
    by_leader: dict[int, "_Outcome"],
) -> int:
    """Run the action on one part, record its outcome, and return how many tasks were changed."""
    job_id = part.target.job_id
    job, rows = jobs.get(job_id) or (Job.objects.filter(id=job_id).first(), [])
    outcome.job = job or Job(id=job_id)
    try:
        if not job:
            raise RequestError(ErrorCode.UNKNOWN_JOB, f"there is no job {job_id}", str(job_id))
        check_actor(changes, job)
        if job.ended_at and job.spec.imported:
            message = f"job {job_id} was imported, and is history"
            raise RequestError(ErrorCode.FINISHED, message, str(job_id))
    except RequestError as refusal:
        outcome.job_refusal = refusal.with_traceback(None)
        return 0

    if job.het_size and action.spans_components:
        if is_first := job.leader_id not in by_leader:
            by_leader[job.leader_id] = _perform_on_components(changes, action, job)
        outcome.take_over(by_leader[job.leader_id])
        outcome.job = changes.jobs.get(job_id, job)
        return len(outcome.changes) if is_first else 0
    if part.indices is not None:
        rows = loading.with_some_tasks(job, part.indices, part.states)
    changed: list[Change] = []
    for row in sorted(rows, key=lambda task: task.first_index):
        indices = row.indices if part.indices is None else row.indices & part.indices
        outcome.found.append(indices)
        try:
            if row.state in action.states and action.applies(changes, row):
                task = changes.split(row, part.indices) or row
                change = Change(indices, task.state)
                action.run(changes, task)
                changed.append(change)
        except RequestError as refusal:
            outcome.add_refusal(indices, refusal)
    if any(change.old_state in FINISHED for change in changed):
        exit_status.recompute(job)
    outcome.changes += changed
    return sum(len(change.indices) for change in changed)


def _perform_on_components(changes: JobChangeSet, action: Action, job: Job) -> "_Outcome":
    """Run the action on all the components of a heterogeneous job, unless it is refused for one."""
    reruns = bool(action.states & FINISHED)
    # The components of a job that is run again need not have ended in the same state.
    wanted = replace(action, states=action.states | FINISHED) if reruns else action
    components = _load_jobs(job.component_ids, wanted)
    tasks = [row for job_id in sorted(components) for row in components[job_id].rows]
    outcome = _Outcome()
    outcome.found = [task.indices for task in tasks]
    try:
        if reruns and any(task.is_finished for task in tasks):
            _check_all_finished(job, tasks)
            is_wanted = any(t.state in action.states and action.applies(changes, t) for t in tasks)
            chosen = tasks if is_wanted else []
            readmission.admit_together(changes, chosen)
        else:
            chosen = [t for t in tasks if t.state in action.states and action.applies(changes, t)]
    except RequestError as refusal:
        outcome.add_refusal(tasks[0].indices, refusal)
        return outcome
    outcome.changes = [Change(task.indices, task.state) for task in chosen[:1]]
    for task in chosen:
        was_finished = task.is_finished
        action.run(changes, task)
        if was_finished:
            exit_status.recompute(task.job)
    return outcome


def _check_all_finished(job: Job, tasks: list[Task]) -> None:
    problem = ""
    if len(tasks) < job.het_size:
        problem = "the records of some of its components are gone"
    elif not all(task.is_finished for task in tasks):
        problem = "some of its components are still being stopped"
    if problem:
        message = f"job {job.leader_id} cannot run again: {problem}"
        raise RequestError(ErrorCode.STATE, message, str(job.id))


class _Outcome:
    """What an action has done to one target, over all of its slices."""

    def __init__(self) -> None:
        self.job: Job
        self.job_refusal: RequestError | None = None
        self.found: list[IndexSet] = []  # The tasks that the action could be offered.
        self.changes: list[Change] = []
        self._refusals: dict[str, tuple[RequestError, list[IndexSet]]] = {}  # By message.

    def take_over(self, other: "_Outcome") -> None:
        self.found, self.changes, self._refusals = other.found, other.changes, other._refusals

    def add_refusal(self, indices: IndexSet, refusal: RequestError) -> None:
        first = (refusal.with_traceback(None), list[IndexSet]())
        _, refused = self._refusals.setdefault(refusal.message, first)
        refused.append(indices)

    def results(self, action: Action, target: Target) -> Iterator[Result]:
        """Yield a result for the whole job, or one for each set of tasks that was named."""
        job = self.job
        found = IndexSet.union(self.found)
        refusals = [(error, IndexSet.union(sets)) for error, sets in self._refusals.values()]
        changed = {
            state: IndexSet.union(each.indices for each in self.changes if each.old_state == state)
            for state in {change.old_state for change in self.changes}
        }
        named_sets: Sequence[IndexSet | None] = target.named or [None]
        for named in named_sets:
            result = Result(Selection(job.id, named), job, refusal=self.job_refusal)
            asked = found if named is None else named
            for state, indices in changed.items():
                result.changes += _changes(indices & asked, state)
            result.changes.sort(key=lambda change: change.indices.first)
            if not result.refusal:
                result.refusal = next((error for error, sets in refusals if sets & asked), None)
            if not (result.refusal or result.changes):
                result.refusal = _explain_no_change(action, job, named, bool(found & asked))
            yield result


def _changes(indices: IndexSet, old_state: str) -> list[Change]:
    """Describe changed tasks as users see them: each running task alone, and others together."""
    if old_state in ACTIVE:
        return [Change(IndexSet.of(index), old_state) for index in indices]
    return [Change(indices, old_state)] if indices else []


def _explain_no_change(
    action: Action, job: Job, named: IndexSet | None, has_tasks: bool
) -> RequestError | None:
    if not has_tasks:
        which = f"task {named} of job {job.id}" if named and job.array else f"job {job.id}"
        return RequestError(ErrorCode.FINISHED, f"{which} has already finished", str(job.id))
    if action.otherwise:
        return RequestError(ErrorCode.STATE, f"job {job.id} is {action.otherwise}", str(job.id))
    return None
