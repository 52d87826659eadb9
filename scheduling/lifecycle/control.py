"""How holding, releasing, cancelling, requeueing, suspending and signalling change a job's tasks.

Each function such as `hold` or `cancel` builds an `Action`, and `perform` runs one action on many
jobs in one transaction. job_actions.py lists the actions that pages, the API and the admin offer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import F

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.mail_events import MailEvent
from scheduling.core.states import ACTIVE, FINISHED, WAITING, State
from scheduling.indices import IndexSet
from scheduling.lifecycle import (
    attempt_outcome,
    attempts,
    environments,
    loading,
    lookup,
    suspension,
)
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.lookup import Selection
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Attempt, Job, Task

# `Task.holds` has a letter for each hold, as in PBS: user, operator and system.
USER_HOLD = "u"
SYSTEM_HOLD = "s"
ALL_HOLDS = "uos"

_UNFINISHED = frozenset(State) - FINISHED
_IDS_PER_QUERY = 400


class Change(NamedTuple):
    """The tasks that an action changed, and the state that they had before."""

    indices: IndexSet
    old_state: str


@dataclass
class Result:
    """What an action did to one job, or why it was refused."""

    job: Job
    changes: list[Change] = field(default_factory=list)
    refusal: RequestError | None = None


@dataclass(frozen=True)
class Action:
    """An operation on tasks. `run` is called for each task that is in one of `states` and for
    which `applies` is true. `applies` may also refuse the request, by raising `RequestError`."""

    states: frozenset[State]
    run: Callable[[JobChangeSet, Task], None]
    # Completes the error "job 12 is ...", for a job with no such task. Empty if that is no error.
    otherwise: str
    applies: Callable[[JobChangeSet, Task], bool] = lambda changes, task: True


def perform(action: Action, selections: Sequence[Selection], actor: Actor) -> list[Result]:
    """Run an action on the selected jobs in one transaction, and return a result for each."""
    results: list[Result] = []
    if not selections:
        return results
    with job_transaction(actor) as changes:
        ids = sorted({selection.job_id for selection in selections})
        jobs: dict[int, Job] = {}
        for start in range(0, len(ids), _IDS_PER_QUERY):
            chunk = ids[start : start + _IDS_PER_QUERY]
            chosen = Job.objects.filter(id__in=chunk).select_related("owner")
            jobs |= loading.with_live_tasks(chosen)
        for job_id, indices in selections:
            result = Result(jobs[job_id])
            results.append(result)
            try:
                _perform_on(changes, action, result, indices)
            except RequestError as refusal:
                result.refusal = refusal
    return results


def _perform_on(
    changes: JobChangeSet, action: Action, result: Result, indices: IndexSet | None
) -> None:
    job = result.job
    check_actor(changes, job)
    if not job.live_tasks and job.spec.imported:
        raise RequestError(
            ErrorCode.FINISHED, f"job {job.id} was imported, and is history", str(job.id)
        )
    rows = _selected_tasks(job, indices, action.states & FINISHED)
    if not rows:
        which = f"task {indices} of job {job.id}" if indices and job.array else f"job {job.id}"
        raise RequestError(ErrorCode.FINISHED, f"{which} has already finished", str(job.id))
    for row in sorted(rows, key=lambda task: task.first_index):
        if row.state in action.states and action.applies(changes, row):
            task = changes.split(row, indices) or row
            result.changes.append(Change(task.indices, task.state))
            action.run(changes, task)
    if any(change.old_state in FINISHED for change in result.changes):
        _recompute_exit_status(job)
    if not result.changes and action.otherwise:
        raise RequestError(ErrorCode.STATE, f"job {job.id} is {action.otherwise}", str(job.id))


def _selected_tasks(
    job: Job, indices: IndexSet | None, finished_states: frozenset[State]
) -> list[Task]:
    """Return the task rows that overlap `indices`: unfinished ones, and any in those states."""
    rows = list(job.live_tasks)
    # Finished tasks of a live array are touched only if they are named.
    if finished_states and (indices or not job.live_tasks):
        live_ids = {task.pk for task in rows}
        filters: dict[str, object] = {"state__in": finished_states}
        if indices and len(indices) == 1:  # A large array is not read for the sake of one task.
            filters["pk"] = getattr(lookup.task_at(job, indices.first), "pk", None)
        finished = loading.tasks_of({job.id: job}, Job.objects.filter(id=job.id), **filters)
        rows += [task for task in finished if task.pk not in live_ids]
    return [row for row in rows if indices is None or row.indices & indices]


def _recompute_exit_status(job: Job) -> None:
    """Base the job's exit status only on the tasks that stay finished after a requeue."""
    live_ids = {task.pk for task in job.live_tasks}
    final_attempts = job.attempts.filter(ended_at=F("task__ended_at"))
    rows = final_attempts.values_list("task", "cause", "signal", "exit_code")
    ends = {
        (cause, signal, code) for task_id, cause, signal, code in rows if task_id not in live_ids
    }
    statuses = (
        Attempt(cause=cause, signal=signal, exit_code=code).exit_status
        for cause, signal, code in ends
    )
    job.exit_status = max((status for status in statuses if status is not None), default=None)
    job.aborted_count = min(job.aborted_count, job.failed_count + job.cancelled_count)


def check_actor(changes: JobChangeSet, job: Job) -> None:
    """Refuse unless the change is made by the job's owner, an admin or Fairway itself."""
    if changes.actor.user:
        check_owner(job, changes.actor.user)


def check_owner(job: Job, user: User) -> None:
    """Refuse unless the user is the job's owner or an admin."""
    if not job.is_open_to(user):
        raise RequestError(
            ErrorCode.PERMISSION, f"job {job.id} belongs to {job.account}", str(job.id)
        )


def stop(changes: JobChangeSet, task: Task, cause: str, message: str) -> None:
    """Record that a running task is to be stopped.

    The scheduler repeats the request to the node until the node reports the end.
    """
    assert task.attempt
    task.attempt.stop_cause = cause
    task.attempt.stop_asked_at = changes.now
    # A requeue counts as the site's fault, unless the owner asked for it or the job agreed to it
    # by running in a preemptible queue or on an idle workstation.
    by_someone_else = not changes.actor.user or changes.actor.user.pk != task.job.owner_id
    was_agreed = task.attempt.preempt_at or (task.job.spec.harvest and not changes.actor.user)
    task.attempt.lost_by_site = cause == "requeue" and by_someone_else and not was_agreed
    if task.state == State.SUSPENDED:
        suspension.update_clock(changes, task)
    changes.mark_dirty(task.job, task, task.attempt)
    if task.state != State.EXITING:
        changes.transition(task, State.EXITING)
    task.message = message


def _is_being_cancelled(task: Task) -> bool:
    return task.attempt is not None and task.attempt.stop_cause == "cancelled"


def cancel(*, force: bool = False, states: frozenset[State] = _UNFINISHED) -> Action:
    """Cancel tasks.

    With `force`, a running task ends at once, and its processes are killed when the node next
    answers.
    """

    def run(changes: JobChangeSet, task: Task) -> None:
        user = changes.actor.user
        message = f"Cancelled by {user.username}" if user else "Cancelled"
        changes.add_event(task, "cancelled", message)
        by_someone_else = user is None or user.pk != task.job.owner_id
        if task.attempt:
            stop(changes, task, "cancelled", message)
            if by_someone_else:
                changes.queue_mail(task, MailEvent.ABORT)
            if force:
                attempts.abandon(changes, task.attempt)
        else:
            changes.transition(task, State.CANCELLED, "cancelled", message)
            events = [MailEvent.FAIL, MailEvent.ABORT] if by_someone_else else [MailEvent.FAIL]
            changes.queue_mail(task, *events)

    def applies(changes: JobChangeSet, task: Task) -> bool:
        return force or not _is_being_cancelled(task)

    return Action(states, run, "", applies)


def hold(kinds: str = USER_HOLD) -> Action:
    """Set holds on tasks. `kinds` has letters from `ALL_HOLDS`.

    A running task runs on, and the hold takes effect if it is requeued.
    """

    def run(changes: JobChangeSet, task: Task) -> None:
        _set_holds(changes, task, set(task.holds) | set(kinds))
        changes.add_event(task, "held", f"Holds {kinds} set")

    def applies(changes: JobChangeSet, task: Task) -> bool:
        _check_may_change_holds(changes, task, kinds)
        return not set(kinds) <= set(task.holds)

    return Action(_UNFINISHED, run, "", applies)


def release(kinds: str | None = None) -> Action:
    """Release holds: by default, every hold that the actor may release."""

    def kinds_to_release(changes: JobChangeSet) -> str:
        return kinds or (ALL_HOLDS if changes.actor.is_admin else USER_HOLD)

    def run(changes: JobChangeSet, task: Task) -> None:
        released = "".join(kind for kind in task.holds if kind in kinds_to_release(changes))
        _set_holds(changes, task, set(task.holds) - set(released))
        changes.add_event(task, "released", f"Holds {released} released")

    def applies(changes: JobChangeSet, task: Task) -> bool:
        releasable = set(task.holds) & set(kinds_to_release(changes))
        _check_may_change_holds(changes, task, "".join(releasable) or task.holds)
        return bool(releasable)

    return Action(_UNFINISHED, run, "", applies)


def _check_may_change_holds(changes: JobChangeSet, task: Task, kinds: str) -> None:
    if set(kinds) - {USER_HOLD} and not changes.actor.is_admin:
        message = "only an admin may set or release an admin's hold"
        raise RequestError(ErrorCode.PERMISSION, message, str(task.job_id))


def _set_holds(changes: JobChangeSet, task: Task, kinds: set[str]) -> None:
    task.holds = "".join(kind for kind in ALL_HOLDS if kind in kinds)
    changes.mark_dirty(task.job, task)
    if task.state in WAITING:
        changes.set_waiting_state(task)


def requeue(
    *, force: bool = False, at_once: bool = False, held: bool = False, finished_too: bool = False
) -> Action:
    """Stop running tasks and put them back in the queue.

    `force` requeues even a job that is not rerunnable, `at_once` does not wait for the node, `held`
    adds a user hold, and `finished_too` also runs finished tasks again.
    """

    def run(changes: JobChangeSet, task: Task) -> None:
        if held and not task.holds:
            task.holds = USER_HOLD
        if task.is_finished:
            environments.check_not_erased(task.job)
            task.attempt = None
            task.blocked = False
            if task.cause in attempt_outcome.ABORT_CAUSES and task.job.aborted_count:
                task.job.aborted_count -= 1
            changes.set_waiting_state(task)
            changes.add_event(task, "requeued", "Back in the queue")
        else:
            changes.add_event(task, "requeue", "Asked to stop and run again")
            stop(changes, task, "requeue", "")
            if at_once and task.attempt:
                attempts.abandon(changes, task.attempt)

    def applies(changes: JobChangeSet, task: Task) -> bool:
        if not (force or task.job.spec.rerunnable):
            job_id = str(task.job_id)
            raise RequestError(ErrorCode.UNSUPPORTED, f"job {job_id} is not rerunnable", job_id)
        check_not_suspended_by_admin(changes, task)
        return task.runs > 0 and (task.is_finished or not _is_being_cancelled(task))

    states = ACTIVE if at_once else ACTIVE - {State.EXITING}
    if finished_too:
        states |= FINISHED
    return Action(states, run, "not running", applies)


def suspend() -> Action:
    """Suspend running tasks.

    When an admin suspends someone else's job, the time is not charged, and that suspension replaces
    one that the owner made.
    """

    def suspender(changes: JobChangeSet, task: Task) -> str:
        user = changes.actor.user
        return "owner" if user and user.pk == task.job.owner_id else "admin"

    def run(changes: JobChangeSet, task: Task) -> None:
        suspension.suspend(changes, task, suspended_by=suspender(changes, task))

    def applies(changes: JobChangeSet, task: Task) -> bool:
        assert task.attempt
        overrules = suspender(changes, task) == "admin" and task.attempt.suspended_by != "admin"
        return task.state != State.SUSPENDED or overrules

    return Action(ACTIVE - {State.EXITING}, run, "not running", applies)


def resume() -> Action:
    """Resume tasks that their owner or an admin suspended."""

    def run(changes: JobChangeSet, task: Task) -> None:
        suspension.unsuspend(changes, task, suspended_by="")

    def applies(changes: JobChangeSet, task: Task) -> bool:
        assert task.attempt
        check_not_suspended_by_admin(changes, task)
        if task.attempt.preempted and not task.attempt.suspended_by:
            message = f"job {task.job_id} was preempted, and resumes when its cores are free"
            raise RequestError(ErrorCode.PERMISSION, message, str(task.job_id))
        if task.attempt.displaced and not task.attempt.suspended_by:
            message = f"job {task.job_id} resumes when the owner of its workstation is idle"
            raise RequestError(ErrorCode.PERMISSION, message, str(task.job_id))
        return True

    return Action(frozenset({State.SUSPENDED}), run, "not suspended", applies)


def check_not_suspended_by_admin(changes: JobChangeSet, task: Task) -> None:
    """Refuse to let an owner undo an admin's suspension.

    Every action that would make the task run again calls this. The owner may still cancel it.
    """
    if task.state != State.SUSPENDED or not task.attempt:
        return
    if task.attempt.suspended_by == "admin" and not changes.actor.is_admin:
        message = f"job {task.job_id} was suspended by an admin, and only an admin may resume it"
        raise RequestError(ErrorCode.PERMISSION, message, str(task.job_id))


def clear_error() -> Action:
    """Return tasks that are in the error state to the queue."""

    def run(changes: JobChangeSet, task: Task) -> None:
        changes.set_waiting_state(task)
        changes.add_event(task, "cleared", "Error cleared")

    return Action(frozenset({State.ERROR}), run, "not in error")


def send_signal(name: str, scope: str) -> Action:
    """Send a signal to running tasks. `scope` tells the agent which of their processes get it."""

    def run(changes: JobChangeSet, task: Task) -> None:
        assert task.attempt
        message = {"type": "signal", "attempt": task.attempt.pk, "signal": name, "scope": scope}
        changes.agent_messages.append((task.job_id, message))
        changes.add_event(task, "signalled", f"Sent the signal {name}")

    def applies(changes: JobChangeSet, task: Task) -> bool:
        if name == "CONT" and task.state == State.SUSPENDED:
            message = f"job {task.job_id} is suspended: resume it, in place of sending it CONT"
            raise RequestError(ErrorCode.UNSUPPORTED, message, str(task.job_id))
        return True

    return Action(ACTIVE, run, "not running", applies)
