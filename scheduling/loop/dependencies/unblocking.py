"""Unblocks tasks whose dependencies are met, and marks tasks whose dependencies never can be."""

from scheduling.core.mail_events import MailEvent
from scheduling.core.states import WAITING, State
from scheduling.indices import IndexSet
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.lifecycle.dependency_rules import Tally
from scheduling.models import Job, Task

_AWAITED_VERBS = {"after": "start", "afterany": "end", "afterok": "succeed", "afternotok": "fail"}
_UNSATISFIABLE_EVENT = "doomed"  # The event's kind, as it is stored in jobs' histories.
_UNSATISFIABLE_CAUSE = "dependency"


def is_blocked(job: Job) -> bool:
    return any(task.blocked for task in job.live_tasks)


def apply_verdict(changes: JobChangeSet, job: Job, tally: Tally, tasks: IndexSet) -> None:
    """Judge those of a job's tasks that are blocked, splitting its rows to suit."""
    for row in _undecided_rows(job):
        if row.indices.last < tasks.first or row.indices.first > tasks.last:
            continue
        met, unsatisfiable = tally.verdict(row.indices & tasks)
        if met and (task := changes.split(row, met)):
            _unblock(changes, task)
        if unsatisfiable and (task := changes.split(row, unsatisfiable)):
            _mark_unsatisfiable(changes, task, tally.failure_text)


def set_wait_reason(changes: JobChangeSet, job: Job, kind: str, target_id: int | None) -> None:
    """Have a job's blocked tasks name the first dependency whose outcome is not yet known."""
    if kind == "singleton":
        reason = "Waiting for its owner's earlier jobs of the same name"
    elif kind == "on":
        reason = "Waiting for the jobs that go before it to be submitted"
    else:
        reason = f"Waiting for job {target_id} to {_AWAITED_VERBS[kind]}"
    for row in _undecided_rows(job):
        if not row.cause and row.message != reason:
            row.message = reason
            changes.mark_dirty(job, row)


def _undecided_rows(job: Job) -> list[Task]:
    return [
        task
        for task in job.live_tasks
        if task.blocked and task.state in WAITING and task.cause != _UNSATISFIABLE_CAUSE
    ]


def _unblock(changes: JobChangeSet, task: Task) -> None:
    task.blocked = False
    changes.set_waiting_state(task)
    changes.add_event(task, "unblocked", "Its dependencies are met")


def _mark_unsatisfiable(changes: JobChangeSet, task: Task, text: str) -> None:
    changes.add_event(task, _UNSATISFIABLE_EVENT, text)
    if task.job.shape.cancel_if_dependency_fails:
        changes.transition(task, State.CANCELLED, _UNSATISFIABLE_CAUSE, text)
    else:
        task.cause = _UNSATISFIABLE_CAUSE
        task.message = text
        changes.mark_dirty(task.job, task)
    changes.queue_mail(task, MailEvent.ABORT, MailEvent.FAIL)
