"""What becomes of a task when its attempt ends: it finishes, is requeued, or is put in error.

The decision follows from `Attempt.cause`:

    exit        The script exited. Status 0 completes the task and any other fails it, except for
                the job's own statuses for "requeue me" and "put me in error", as in Grid Engine.
    requeue     The run was stopped in order to be run again. The task is requeued.
    lost        A node was lost during the run. The task is requeued if the job is rerunnable.
    node        A node had a fault. The task is requeued if its script had not started.
    launch      The script could not be launched, and launch_failures.py has no further node to try.
                The task fails, or is put in error if the job asks for that.
    cancelled   The task is cancelled, as it is after `hangup`, when its client was closed.
    done        The script of its heterogeneous job has succeeded, so this component is completed.

Any other cause fails the task: signal, memory, walltime, stagein, stageout, and `failed` for the
failure of another component. Automatic requeueing has the limits below, and a task that has been
cancelled meanwhile is never run again.
"""

import enum

from scheduling.core.mail_events import MailEvent
from scheduling.core.states import State
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Attempt, Task

# A job may be what brings its nodes down, so a lost task is not requeued for ever.
MAX_LOSSES_WITHOUT_CHECKPOINT = 5
MAX_LOSSES = 50
# A task is given up at every multiple of these, so whoever requeues it allows as many tries again.
MAX_NODE_FAULTS = 5
MAX_RUNS_BY_EXIT_CODE = 100
# How long a requeued task keeps the constraint that moves it to other nodes.
MIGRATION_CONSTRAINT_SECONDS = 600

# The causes for which the batch system, and not the job or a user, ended an attempt.
ABORT_CAUSES = ("memory", "walltime", "launch", "lost", "node", "stagein", "stageout", "failed")

_DID_NOT_EXIT = -1  # Stands for the exit code of an attempt whose cause is not `exit`.


class _Outcome(enum.Enum):
    """What happens to a task after an attempt."""

    FINISH = enum.auto()
    REQUEUE = enum.auto()
    ERROR = enum.auto()


def apply(changes: JobChangeSet, attempt: Attempt, text: str) -> None:
    """Move the task of an ended attempt to its next state. `text` describes the end to users."""
    task = attempt.task
    if _is_node_fault_before_start(attempt) or _is_component_called_back(attempt):
        task.runs -= 1  # Nothing of the job ran.
    outcome = _decide(attempt)
    if outcome is _Outcome.ERROR and _asks_for_requeue(attempt):
        text += f", {task.runs} times"
    changes.add_event(task, "ended", text)

    if outcome is _Outcome.FINISH:
        _finish(changes, attempt, text)
    elif attempt.stop_cause == "cancelled":
        changes.transition(task, State.CANCELLED, "cancelled", task.message)
    elif outcome is _Outcome.REQUEUE:
        changes.set_waiting_state(task)
        changes.add_event(task, "requeued", "Back in the queue")
        changes.queue_mail(task, MailEvent.REQUEUE)
    else:
        message = f"In error until cleared by `qmod -cj`: {text}"
        changes.transition(task, State.ERROR, attempt.cause, message)
        changes.queue_mail(task, MailEvent.ABORT)
    _detach_attempt(changes, task)


def retry_launch(changes: JobChangeSet, task: Task, text: str) -> None:
    """Requeue a task that could not be launched. The attempt does not count as a run."""
    changes.add_event(task, "ended", text)
    changes.set_waiting_state(task)
    where = ", for another node" if task.migration_constraint else ""
    changes.add_event(task, "requeued", f"Back in the queue{where}")
    task.runs -= 1
    task.attempt = None


def _decide(attempt: Attempt) -> _Outcome:
    spec = attempt.job.spec
    if _asks_for_requeue(attempt):
        is_at_limit = attempt.task.runs % MAX_RUNS_BY_EXIT_CODE == 0
        return _Outcome.ERROR if is_at_limit else _Outcome.REQUEUE
    if attempt.cause == "requeue":
        return _Outcome.REQUEUE
    # The node may have begun the job, so the job must allow a second run.
    if attempt.cause == "lost" and spec.rerunnable and _is_within_loss_limits(attempt):
        return _Outcome.REQUEUE
    # Nothing has run, so even a job that is not rerunnable is tried again.
    if _is_node_fault_before_start(attempt) and _is_within_node_fault_limit(attempt):
        return _Outcome.REQUEUE
    if _exit_code(attempt) == spec.error_exit_code:
        return _Outcome.ERROR
    if attempt.cause == "launch" and spec.launch_failure_is_error:
        return _Outcome.ERROR
    return _Outcome.FINISH


def _exit_code(attempt: Attempt) -> int | None:
    if attempt.cause == "done":
        return 0
    return attempt.exit_code if attempt.cause == "exit" else _DID_NOT_EXIT


def _asks_for_requeue(attempt: Attempt) -> bool:
    return _exit_code(attempt) == attempt.job.spec.requeue_exit_code


def _is_node_fault_before_start(attempt: Attempt) -> bool:
    return attempt.cause == "node" and not attempt.started_at


def _is_component_called_back(attempt: Attempt) -> bool:
    """Tell whether a component is requeued before its start, as when another cannot be launched."""
    return bool(attempt.job.het_size) and attempt.cause == "requeue" and not attempt.started_at


def _is_within_loss_limits(attempt: Attempt) -> bool:
    """Count the task's lost attempts, including this one, whose end is not yet saved."""
    earlier = Attempt.objects.filter(task=attempt.task, cause="lost")
    checkpoint_counts = [attempt.checkpoints, *earlier.values_list("checkpoints", flat=True)]
    return (
        checkpoint_counts.count(0) < MAX_LOSSES_WITHOUT_CHECKPOINT
        and len(checkpoint_counts) < MAX_LOSSES
    )


def _is_within_node_fault_limit(attempt: Attempt) -> bool:
    """Count the task's node faults, including this one, which is not yet saved."""
    faults = Attempt.objects.filter(task=attempt.task, cause="node").count() + 1
    return faults % MAX_NODE_FAULTS != 0


def _finish(changes: JobChangeSet, attempt: Attempt, text: str) -> None:
    """Give the task its final state and the job its exit status, and queue the mail."""
    task = attempt.task
    job = task.job
    cause = attempt.cause
    exit_code = _exit_code(attempt)
    if exit_code == 0:
        changes.transition(task, State.COMPLETED, cause)
    elif cause in ("cancelled", "hangup"):
        changes.transition(task, State.CANCELLED, cause, text)
    else:
        changes.transition(task, State.FAILED, cause, text)

    status = attempt.exit_status
    if status is not None:  # An array has the highest status of its tasks.
        job.exit_status = max(status, job.exit_status or 0) if job.array else status

    events = []
    if attempt.started_at:
        events.append(MailEvent.END)
    if exit_code:
        events.append(MailEvent.FAIL)
    if cause == "walltime":
        events.append(MailEvent.TIME_LIMIT)
    if cause in ABORT_CAUSES:
        events.append(MailEvent.ABORT)
    changes.queue_mail(task, *events)


def _detach_attempt(changes: JobChangeSet, task: Task) -> None:
    """Clear what the task held for its attempt, and set when its migration constraint lapses."""
    task.attempt = None
    if task.migration_constraint and not task.is_finished:
        until = changes.now.timestamp() + MIGRATION_CONSTRAINT_SECONDS
        task.migration_constraint = {**task.migration_constraint, "until": until}
    else:
        task.migration_constraint = None
    if task.is_finished or task.state == State.ERROR:
        task.failed_launches = None
