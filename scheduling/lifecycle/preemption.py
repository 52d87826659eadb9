"""Carrying out the preemptions that the planner decides on.

The preempted job first gets notice. After the grace time it is suspended, requeued or cancelled.
"""

from datetime import UTC, datetime

from scheduling.core.mail_events import MailEvent
from scheduling.lifecycle import control, suspension
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Attempt
from scheduling.planner.preemption import Preemption

_PAST_TENSE = {"suspend": "suspended", "requeue": "requeued", "cancel": "cancelled"}


def give_notice(changes: JobChangeSet, attempt: Attempt, preemption: Preemption) -> None:
    """Record when and how the attempt will be preempted, and send its job's warning signals."""
    at = datetime.fromtimestamp(preemption.run.stop_at or 0, UTC)
    reason = f"Preempted for {preemption.cause}"
    set_notice(changes, attempt, at, preemption.run.preempt_mode, reason)


def set_notice(
    changes: JobChangeSet, attempt: Attempt, at: datetime, mode: str, reason: str
) -> None:
    task = attempt.task
    attempt.preempt_at = at
    attempt.preempt_how = mode
    task.message = reason
    changes.mark_dirty(attempt.job, attempt, task)
    grace_seconds = max(round((attempt.preempt_at - changes.now).total_seconds()), 0)
    text = f"{task.message}: to be {_PAST_TENSE[mode]} in {grace_seconds} s"
    changes.add_event(task, "preempted", text)
    if grace_seconds and mode != "suspend":
        for warning in attempt.job.spec.warning_signals:
            message = {
                "type": "signal",
                "attempt": attempt.pk,
                "signal": warning.signal,
                "scope": warning.scope,
            }
            changes.agent_messages.append((attempt.job.id, message))


def enforce(changes: JobChangeSet, attempt: Attempt) -> None:
    """Suspend, requeue or cancel an attempt whose grace time is over."""
    task = attempt.task
    message = task.message or "Preempted"
    if attempt.preempt_how == "suspend":
        suspension.suspend(changes, task, message, preempted=True)
    elif attempt.preempt_how == "requeue":
        control.stop(changes, task, "requeue", message)
    else:
        control.stop(changes, task, "cancelled", message)
        changes.queue_mail(task, MailEvent.ABORT)


def resume(changes: JobChangeSet, attempt: Attempt) -> None:
    """End the preemption of a suspended attempt, which has its cores back."""
    attempt.preempt_at = None
    attempt.preempt_how = ""
    suspension.unsuspend(changes, attempt.task, preempted=False)
