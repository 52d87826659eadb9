"""Suspending and resuming a task, and when its clock runs meanwhile.

An attempt has three grounds for suspension, each in a field of its own: `suspended_by` a user,
`preempted`, and `displaced` by a workstation's owner. It runs again when none is left. Its walltime
and its charge stop, unless the only ground is its own owner's choice.
"""

from scheduling.core.states import State
from scheduling.lifecycle.change_set import Batch
from scheduling.models import Task

_BY_USER = {
    "owner": "Suspended by its owner. It keeps its cores, so its walltime and its charge run on",
    "admin": "Suspended by an admin",
}


def update_clock(batch: Batch, task: Task) -> None:
    """Bring its running time up to now. Call before any change to whether that time runs."""
    attempt = task.attempt
    assert attempt
    attempt.running_seconds = attempt.elapsed_seconds(batch.now, task.state == State.SUSPENDED)
    attempt.measured_at = batch.now
    batch.touch(task.job, task, attempt)


def impose(batch: Batch, task: Task, why: str = "", **ground: object) -> None:
    _set(batch, task, ground)
    why = why or _BY_USER[str(ground["suspended_by"])]
    batch.note(task, "suspended", why)
    if task.state != State.SUSPENDED:
        batch.move(task, State.SUSPENDED, message=why)
        batch.tell(task, "s")
    task.message = why


def lift(batch: Batch, task: Task, **ground: object) -> None:
    _set(batch, task, ground)
    attempt = task.attempt
    if not attempt or task.state != State.SUSPENDED:
        return
    if attempt.preempted or attempt.displaced:
        task.message = "Preempted" if attempt.preempted else "Suspended for a workstation's owner"
    elif attempt.suspended_by:
        task.message = _BY_USER[attempt.suspended_by]
    else:
        batch.move(task, State.RUNNING)
    batch.note(task, "suspended" if task.message else "resumed", task.message or "Resumed")


def _set(batch: Batch, task: Task, ground: dict[str, object]) -> None:
    update_clock(batch, task)
    for name, value in ground.items():
        setattr(task.attempt, name, value)
