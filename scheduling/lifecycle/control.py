"""How holding, releasing, cancelling, requeueing, suspending and signalling change a job's tasks.

Each function such as `hold` or `cancel` builds an `Action`, which action_runner.py runs on many
jobs. job_actions.py lists the actions that pages, the API and the admin offer.
"""

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.mail_events import MailEvent
from scheduling.core.states import ACTIVE, FINISHED, UNFINISHED, WAITING, State
from scheduling.lifecycle import attempt_outcome, attempts, readmission, suspension
from scheduling.lifecycle.action_runner import Action
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Task

# `Task.holds` has a letter for each hold, as in PBS: user, operator and system.
USER_HOLD = "u"
SYSTEM_HOLD = "s"
ALL_HOLDS = "uos"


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


def cancel(*, force: bool = False, states: frozenset[State] = UNFINISHED) -> Action:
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

    return Action(states, run, "", applies, ends_tasks=True)


def give_up_waiting() -> Action:
    """Cancel the waiting tasks of a job that was to start within some time or not at all."""

    def run(changes: JobChangeSet, task: Task) -> None:
        text = "It was to start within a given time or not at all, and could not"
        changes.add_event(task, "cancelled", text)
        changes.transition(task, State.CANCELLED, "immediate", text)

    return Action(WAITING, run, "", ends_tasks=True)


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

    return Action(UNFINISHED, run, "", applies)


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

    return Action(UNFINISHED, run, "", applies)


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
        if task.is_finished:
            readmission.admit_again(changes, task)
        if held and not task.holds:
            task.holds = USER_HOLD
        if task.is_finished:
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
        return Action(states | FINISHED, run, "not running, and has no run to repeat", applies)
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


def send_signal(name: str, scope: str, step: int | None = None) -> Action:
    """Send a signal to running tasks. `scope` tells the agent which of their processes get it.

    In the scope `steps`, a `step` that is given is the only one to get it.
    """
    target = {"scope": scope} if step is None else {"scope": scope, "step": step}
    text = f"Sent the signal {name}{'' if step is None else f' to step {step}'}"

    def run(changes: JobChangeSet, task: Task) -> None:
        assert task.attempt
        message = {"type": "signal", "attempt": task.attempt.pk, "signal": name, **target}
        if task.job.het_offset:  # A later component has only steps, and no script of the user's.
            if scope == "script":
                return
            message["scope"] = "steps"
        changes.agent_messages.append((task.job_id, message))
        changes.add_event(task, "signalled", text)

    def applies(changes: JobChangeSet, task: Task) -> bool:
        if name == "CONT" and task.state == State.SUSPENDED:
            message = f"job {task.job_id} is suspended: resume it, in place of sending it CONT"
            raise RequestError(ErrorCode.UNSUPPORTED, message, str(task.job_id))
        return True

    return Action(ACTIVE, run, "not running", applies, spans_components=False)
