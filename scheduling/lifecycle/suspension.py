"""Suspending and resuming a task, and when its clock runs meanwhile.

An attempt has three grounds for suspension, each in a field of its own: `suspended_by` a user,
`preempted`, and `displaced` by a workstation's owner. It runs again when none is left. Its walltime
and its charge stop, unless the only ground is its own owner's choice.
"""

from scheduling.core.mail_events import MailEvent
from scheduling.core.states import State
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Task

_BY_USER = {
    "owner": "Suspended by its owner. It keeps its cores, so its walltime and its charge run on",
    "admin": "Suspended by an admin",
}


def update_clock(changes: JobChangeSet, task: Task) -> None:
    """Bring its running time up to now. Call before any change to whether that time runs."""
    attempt = task.attempt
    assert attempt
    attempt.running_seconds = attempt.elapsed_seconds(changes.now, task.state == State.SUSPENDED)
    attempt.measured_at = changes.now
    changes.mark_dirty(task.job, task, attempt)


def impose(changes: JobChangeSet, task: Task, why: str = "", **ground: object) -> None:
    _set(changes, task, ground)
    why = why or _BY_USER[str(ground["suspended_by"])]
    changes.add_event(task, "suspended", why)
    if task.state != State.SUSPENDED:
        changes.transition(task, State.SUSPENDED, message=why)
        changes.queue_mail(task, MailEvent.SUSPEND)
    task.message = why


def lift(changes: JobChangeSet, task: Task, **ground: object) -> None:
    _set(changes, task, ground)
    attempt = task.attempt
    if not attempt or task.state != State.SUSPENDED:
        return
    if attempt.preempted or attempt.displaced:
        task.message = "Preempted" if attempt.preempted else "Suspended for a workstation's owner"
    elif attempt.suspended_by:
        task.message = _BY_USER[attempt.suspended_by]
    else:
        changes.transition(task, State.RUNNING)
    changes.add_event(task, "suspended" if task.message else "resumed", task.message or "Resumed")


def _set(changes: JobChangeSet, task: Task, ground: dict[str, object]) -> None:
    update_clock(changes, task)
    for name, value in ground.items():
        setattr(task.attempt, name, value)
