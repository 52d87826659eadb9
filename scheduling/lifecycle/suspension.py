"""Suspending and resuming a task.

An attempt can be suspended for three reasons at once, each in a field of its own: `suspended_by` a
user, `preempted`, and `displaced` by a workstation's owner. It runs again when no reason is left.
Its walltime and its charge stop meanwhile, unless the only reason is its own owner's request.
"""

from scheduling.core.mail_events import MailEvent
from scheduling.core.states import State
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Task

_USER_MESSAGES = {
    "owner": "Suspended by its owner. It keeps its cores, so its walltime and its charge run on",
    "admin": "Suspended by an admin",
}


def update_clock(changes: JobChangeSet, task: Task) -> None:
    """Bring the attempt's running time up to now. Call before that time stops or starts."""
    attempt = task.attempt
    assert attempt
    attempt.running_seconds = attempt.elapsed_seconds(changes.now, task.state == State.SUSPENDED)
    attempt.measured_at = changes.now
    changes.mark_dirty(task.job, task, attempt)


def suspend(changes: JobChangeSet, task: Task, message: str = "", **reason: object) -> None:
    """Suspend a task for a reason such as `preempted=True`. `suspended_by` needs no message."""
    _set_reason(changes, task, reason)
    message = message or _USER_MESSAGES[str(reason["suspended_by"])]
    changes.add_event(task, "suspended", message)
    if task.state != State.SUSPENDED:
        changes.transition(task, State.SUSPENDED, message=message)
        changes.queue_mail(task, MailEvent.SUSPEND)
    task.message = message


def unsuspend(changes: JobChangeSet, task: Task, **reason: object) -> None:
    """Clear one reason, as with `preempted=False`, and resume the task if no other is left."""
    _set_reason(changes, task, reason)
    attempt = task.attempt
    if not attempt or task.state != State.SUSPENDED:
        return
    if attempt.preempted:
        task.message = "Preempted"
    elif attempt.displaced:
        task.message = "Suspended for a workstation's owner"
    elif attempt.suspended_by:
        task.message = _USER_MESSAGES[attempt.suspended_by]
    else:
        changes.transition(task, State.RUNNING)
        changes.add_event(task, "resumed", "Resumed")
        return
    changes.add_event(task, "suspended", task.message)


def _set_reason(changes: JobChangeSet, task: Task, fields: dict[str, object]) -> None:
    update_clock(changes, task)
    for name, value in fields.items():
        setattr(task.attempt, name, value)
