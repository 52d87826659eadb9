"""A job gives way: notice first, and after the grace time suspension, requeueing or the end."""

from datetime import UTC, datetime

from scheduling.lifecycle import control, suspension
from scheduling.lifecycle.change_set import Batch
from scheduling.models import Attempt
from scheduling.planner.preemption import Preemption

_DONE = {"suspend": "suspended", "requeue": "requeued", "cancel": "cancelled"}


def give_notice(batch: Batch, attempt: Attempt, preemption: Preemption) -> None:
    run, task = preemption.run, attempt.task
    attempt.preempt_at = datetime.fromtimestamp(run.stop_at or 0, UTC)
    attempt.preempt_how, task.message = run.yields, f"Preempted for {preemption.cause}"
    grace = max(round((attempt.preempt_at - batch.now).total_seconds()), 0)
    batch.touch(attempt.job, attempt, task)
    batch.note(task, "preempted", f"{task.message}: to be {_DONE[run.yields]} in {grace} s")
    for warning in attempt.job.spec.warning_signals if grace and run.yields != "suspend" else ():
        order = {"type": "signal", "attempt": attempt.pk, "signal": warning.signal}
        batch.orders.append((attempt.job.id, {**order, "scope": warning.scope}))


def enforce(batch: Batch, attempt: Attempt) -> None:
    task, message = attempt.task, attempt.task.message or "Preempted"
    if attempt.preempt_how == "suspend":
        suspension.impose(batch, task, message, preempted=True)
    elif attempt.preempt_how == "requeue":
        control.stop(batch, task, "requeue", message)
    else:
        control.stop(batch, task, "cancelled", message)
        batch.tell(task, "a")


def resume(batch: Batch, attempt: Attempt) -> None:
    attempt.preempt_at, attempt.preempt_how = None, ""
    suspension.lift(batch, attempt.task, preempted=False)
