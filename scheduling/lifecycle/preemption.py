"""A job gives way: notice first, and after the grace time suspension, requeueing or the end."""

from datetime import UTC, datetime

from scheduling.core.mail_events import MailEvent
from scheduling.lifecycle import control, suspension
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Attempt
from scheduling.planner.preemption import Preemption

_DONE = {"suspend": "suspended", "requeue": "requeued", "cancel": "cancelled"}


def give_notice(changes: JobChangeSet, attempt: Attempt, preemption: Preemption) -> None:
    run, task = preemption.run, attempt.task
    attempt.preempt_at = datetime.fromtimestamp(run.stop_at or 0, UTC)
    attempt.preempt_how, task.message = run.preempt_mode, f"Preempted for {preemption.cause}"
    grace = max(round((attempt.preempt_at - changes.now).total_seconds()), 0)
    changes.mark_dirty(attempt.job, attempt, task)
    changes.add_event(
        task, "preempted", f"{task.message}: to be {_DONE[run.preempt_mode]} in {grace} s"
    )
    for warning in (
        attempt.job.spec.warning_signals if grace and run.preempt_mode != "suspend" else ()
    ):
        order = {"type": "signal", "attempt": attempt.pk, "signal": warning.signal}
        changes.orders.append((attempt.job.id, {**order, "scope": warning.scope}))


def enforce(changes: JobChangeSet, attempt: Attempt) -> None:
    task, message = attempt.task, attempt.task.message or "Preempted"
    if attempt.preempt_how == "suspend":
        suspension.impose(changes, task, message, preempted=True)
    elif attempt.preempt_how == "requeue":
        control.stop(changes, task, "requeue", message)
    else:
        control.stop(changes, task, "cancelled", message)
        changes.queue_mail(task, MailEvent.ABORT)


def resume(changes: JobChangeSet, attempt: Attempt) -> None:
    attempt.preempt_at, attempt.preempt_how = None, ""
    suspension.lift(changes, attempt.task, preempted=False)
