"""What users and admins do to jobs that they have submitted.

Each action takes a job's tasks, acts on those that are in a state for it, and returns them with
the state that they had. `perform` runs one action on many jobs in one transaction.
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
from scheduling.lifecycle import attempts, environments, loading, lookup, suspension
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.lookup import Selection
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Attempt, Job, Task

_UNFINISHED = frozenset(State) - FINISHED
_BEGUN = frozenset({State.STARTING, State.RUNNING})


class Change(NamedTuple):
    indices: IndexSet
    old_state: str


@dataclass
class Result:
    job: Job
    changes: list[Change] = field(default_factory=list)
    refusal: RequestError | None = None


@dataclass(frozen=True)
class Action:
    states: frozenset[State]
    run: Callable[[JobChangeSet, Task], None]
    otherwise: str  # Completes "job 12 is ...", for a job with no task in those states.
    applies: Callable[[JobChangeSet, Task], bool] = lambda changes, task: True


def perform(action: Action, selections: Sequence[Selection], actor: Actor) -> list[Result]:
    results: list[Result] = []
    if not selections:
        return results
    with job_transaction(actor) as changes:
        ids = sorted({selection.job_id for selection in selections})
        jobs: dict[int, Job] = {}
        for start in range(0, len(ids), 400):
            chosen = Job.objects.filter(id__in=ids[start : start + 400]).select_related("owner")
            jobs |= loading.with_live_tasks(chosen)
        for job_id, indices in selections:
            results.append(result := Result(jobs[job_id]))
            try:
                _perform_on(changes, action, result, indices)
            except RequestError as refusal:
                result.refusal = refusal
    return results


def _perform_on(
    changes: JobChangeSet, action: Action, result: Result, indices: IndexSet | None
) -> None:
    job = result.job
    check_open(changes, job)
    if not job.live_tasks and job.spec.imported:
        raise RequestError(
            ErrorCode.FINISHED, f"job {job.id} was imported, and is history", str(job.id)
        )
    rows = list(job.live_tasks)
    # Finished tasks of a live array are touched only if they are named.
    if action.states & FINISHED and (indices or not job.live_tasks):
        alone = Job.objects.filter(id=job.id)
        known = {task.pk for task in rows}
        only: dict[str, object] = {"state__in": action.states & FINISHED}
        if indices and len(indices) == 1:  # A large array is not read for the sake of one task.
            only["pk"] = getattr(lookup.task_at(job, indices.first), "pk", None)
        finished = loading.tasks_of({job.id: job}, alone, **only)
        rows += [task for task in finished if task.pk not in known]
    rows = [row for row in rows if indices is None or row.indices & indices]
    if not rows:
        which = f"task {indices} of job {job.id}" if indices and job.array else f"job {job.id}"
        raise RequestError(ErrorCode.FINISHED, f"{which} has already finished", str(job.id))
    for row in sorted(rows, key=lambda task: task.first_index):
        if row.state in action.states and action.applies(changes, row):
            task = changes.split(row, indices) or row
            result.changes.append(Change(task.indices, task.state))
            action.run(changes, task)
    if any(change.old_state in FINISHED for change in result.changes):
        _forget_old_ends(job)
    if not result.changes and action.otherwise:
        raise RequestError(ErrorCode.STATE, f"job {job.id} is {action.otherwise}", str(job.id))


def _forget_old_ends(job: Job) -> None:
    """After finished tasks went back to the queue, only those that stay finished count."""
    live = {task.pk for task in job.live_tasks}
    final = job.attempts.filter(ended_at=F("task__ended_at"))
    rows = final.values_list("task", "cause", "signal", "exit_code")
    ends = {row[1:] for row in rows if row[0] not in live}
    statuses = (Attempt(cause=c, signal=s, exit_code=e).exit_status for c, s, e in ends)
    job.exit_status = max((status for status in statuses if status is not None), default=None)
    job.aborted_count = min(job.aborted_count, job.failed_count + job.cancelled_count)


def check_open(changes: JobChangeSet, job: Job) -> None:
    if changes.actor.user:
        check_owner(job, changes.actor.user)


def check_owner(job: Job, user: User) -> None:
    if not job.is_open_to(user):
        raise RequestError(
            ErrorCode.PERMISSION, f"job {job.id} belongs to {job.account}", str(job.id)
        )


def stop(changes: JobChangeSet, task: Task, cause: str, message: str) -> None:
    """Store the intent. The loop repeats it to the node until the node reports the end."""
    assert task.attempt
    task.attempt.stop_cause, task.attempt.stop_asked_at = cause, changes.now
    # To be preempted, or to give way to a workstation's owner, is a term that the job accepted.
    by_another = not changes.actor.user or changes.actor.user.pk != task.job.owner_id
    on_its_terms = task.attempt.preempt_at or (task.job.spec.harvest and not changes.actor.user)
    task.attempt.lost_by_site = cause == "requeue" and by_another and not on_its_terms
    if task.state == State.SUSPENDED:
        suspension.update_clock(changes, task)
    changes.mark_dirty(task.job, task, task.attempt)
    if task.state != State.EXITING:
        changes.transition(task, State.EXITING)
    task.message = message


def _is_being_cancelled(task: Task) -> bool:
    return task.attempt is not None and task.attempt.stop_cause == "cancelled"


def cancel(*, force: bool = False, states: frozenset[State] = _UNFINISHED) -> Action:
    """With `force`, a running job ends now; its processes are killed when the node next answers."""

    def run(changes: JobChangeSet, task: Task) -> None:
        user = changes.actor.user
        message = f"Cancelled by {user.username}" if user else "Cancelled"
        changes.add_event(task, "cancelled", message)
        by_another = user is None or user.pk != task.job.owner_id
        if task.attempt:
            stop(changes, task, "cancelled", message)
            if by_another:
                changes.queue_mail(task, MailEvent.ABORT)
            if force:
                attempts.abandon(changes, task.attempt)
        else:
            changes.transition(task, State.CANCELLED, "cancelled", message)
            events = [MailEvent.FAIL, MailEvent.ABORT] if by_another else [MailEvent.FAIL]
            changes.queue_mail(task, *events)

    def applies(changes: JobChangeSet, task: Task) -> bool:
        return force or not _is_being_cancelled(task)

    return Action(states, run, "", applies)


def hold(kinds: str = "u") -> Action:
    """`kinds` has u for the owner's hold, o and s for an admin's. A running task runs on, and the
    hold takes effect if it is requeued."""

    def run(changes: JobChangeSet, task: Task) -> None:
        _set_holds(changes, task, set(task.holds) | set(kinds))
        changes.add_event(task, "held", f"Holds {kinds} set")

    def applies(changes: JobChangeSet, task: Task) -> bool:
        return _may_hold(changes, task, kinds) and not set(kinds) <= set(task.holds)

    return Action(_UNFINISHED, run, "", applies)


def release(kinds: str | None = None) -> Action:
    """By default, every hold that the actor may release."""

    def wanted(changes: JobChangeSet) -> str:
        return kinds or ("uos" if changes.actor.is_admin else "u")

    def run(changes: JobChangeSet, task: Task) -> None:
        released = "".join(kind for kind in task.holds if kind in wanted(changes))
        _set_holds(changes, task, set(task.holds) - set(released))
        changes.add_event(task, "released", f"Holds {released} released")

    def applies(changes: JobChangeSet, task: Task) -> bool:
        releasable = set(task.holds) & set(wanted(changes))
        return _may_hold(changes, task, "".join(releasable) or task.holds) and bool(releasable)

    return Action(_UNFINISHED, run, "", applies)


def _may_hold(changes: JobChangeSet, task: Task, kinds: str) -> bool:
    if set(kinds) - {"u"} and not changes.actor.is_admin:
        message = "only an admin may set or release an admin's hold"
        raise RequestError(ErrorCode.PERMISSION, message, str(task.job_id))
    return True


def _set_holds(changes: JobChangeSet, task: Task, kinds: set[str]) -> None:
    task.holds = "".join(kind for kind in "uos" if kind in kinds)
    changes.mark_dirty(task.job, task)
    if task.state in WAITING:
        changes.set_waiting_state(task)


def requeue(
    *, force: bool = False, at_once: bool = False, held: bool = False, finished_too: bool = False
) -> Action:
    """`force` overrules a job that is not rerunnable; `at_once` does not wait for its node."""

    def run(changes: JobChangeSet, task: Task) -> None:
        task.holds = task.holds or "u" * held
        if task.is_finished:
            environments.check_kept(task.job)
            task.attempt, task.blocked = None, False
            if task.cause in attempts.ABORTS and task.job.aborted_count:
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

    states = (ACTIVE if at_once else ACTIVE - {State.EXITING}) | (
        FINISHED if finished_too else frozenset()
    )
    return Action(states, run, "not running", applies)


def suspend() -> Action:
    """An admin's suspension of another's job is free, and takes the place of its owner's."""

    def party(changes: JobChangeSet, task: Task) -> str:
        user = changes.actor.user
        return "owner" if user and user.pk == task.job.owner_id else "admin"

    def run(changes: JobChangeSet, task: Task) -> None:
        suspension.impose(changes, task, suspended_by=party(changes, task))

    def applies(changes: JobChangeSet, task: Task) -> bool:
        assert task.attempt
        overrules = party(changes, task) == "admin" and task.attempt.suspended_by != "admin"
        return task.state != State.SUSPENDED or overrules

    return Action(_BEGUN | {State.SUSPENDED}, run, "not running", applies)


def resume() -> Action:
    def run(changes: JobChangeSet, task: Task) -> None:
        suspension.lift(changes, task, suspended_by="")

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
    """Before anything that would have a task run again. Its owner may still cancel it."""
    by_admin = task.state == State.SUSPENDED and task.attempt and task.attempt.suspended_by
    if by_admin == "admin" and not changes.actor.is_admin:
        message = f"job {task.job_id} was suspended by an admin, and only an admin may resume it"
        raise RequestError(ErrorCode.PERMISSION, message, str(task.job_id))


def clear_error() -> Action:
    def run(changes: JobChangeSet, task: Task) -> None:
        changes.set_waiting_state(task)
        changes.add_event(task, "cleared", "Error cleared")

    return Action(frozenset({State.ERROR}), run, "not in error")


def send_signal(name: str, scope: str) -> Action:
    def run(changes: JobChangeSet, task: Task) -> None:
        assert task.attempt
        order = {"type": "signal", "attempt": task.attempt.pk, "signal": name, "scope": scope}
        changes.orders.append((task.job_id, order))
        changes.add_event(task, "signalled", f"Sent the signal {name}")

    def applies(changes: JobChangeSet, task: Task) -> bool:
        if name == "CONT" and task.state == State.SUSPENDED:
            message = f"job {task.job_id} is suspended: resume it, in place of sending it CONT"
            raise RequestError(ErrorCode.UNSUPPORTED, message, str(task.job_id))
        return True

    return Action(ACTIVE, run, "not running", applies)


BY_VERB: dict[str, Callable[[], Action]] = {"cancel": cancel, "hold": hold, "release": release}
