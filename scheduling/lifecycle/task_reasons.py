"""The reason that is shown for a task's or a job's state, such as a hold or a dependency.

Why a queued job has not started is decided by the planner, and only passed on here.
core/wait_reasons.py lists all wait reasons.
"""

from django.utils import timezone

from scheduling.core.states import State
from scheduling.core.wait_reasons import Reason, WaitReason
from scheduling.lifecycle import live_tasks
from scheduling.models import Job, Task


def task_reason(task: Task, at_array_limit: bool = False) -> Reason:
    """Return the code and the text of the reason for a task's state."""
    job = task.job
    match task.state:
        case State.HELD if not task.holds:
            return Reason(WaitReason.ADMIN_HOLD, "Held while its owner is disabled")
        case State.HELD:
            by_admin = task.holds != "u"
            who = "an admin" if by_admin else "its owner"
            text = task.message if task.cause in ("restored", "fault") else f"Held by {who}"
            return Reason(WaitReason.ADMIN_HOLD if by_admin else WaitReason.USER_HOLD, text)
        case State.BLOCKED if task.cause == "dependency":
            return Reason(WaitReason.DEPENDENCY_FAILED, task.message)
        case State.BLOCKED:
            text = task.message or "Waiting for the jobs that it depends on"
            return Reason(WaitReason.DEPENDENCY, text)
        case State.DEFERRED if job.not_before:
            moment = timezone.localtime(job.not_before)
            return Reason(WaitReason.START_TIME, f"Waiting until {moment:%Y-%m-%d %H:%M:%S %Z}")
        case State.QUEUED if at_array_limit:
            return Reason(WaitReason.ARRAY_LIMIT, "Waiting for earlier tasks of the same array")
        case State.QUEUED:
            return Reason(job.wait_code, job.wait_reason)
    return Reason(task.cause, task.message)


def startable_tasks(job: Job) -> int:
    """Return how many queued tasks the job's own array limit and order would let start now."""
    count, active = live_tasks.counts(job)
    in_order = bool(job.array) and job.shape.array_in_order
    limit = 1 if in_order else job.array_limit
    if count and limit:
        count = min(count, limit - active)
    if count > 0 and in_order:
        next_task = min(live_tasks.representatives(job), key=lambda task: task.first_index)
        return 1 if next_task.state == State.QUEUED else 0
    return max(count, 0)


def job_reason(job: Job) -> str:
    """Return the text for `Job.reason`.

    It is empty for a job that could start, whose reason the planner gives in `Job.wait_reason`.
    """
    if not job.live_tasks:
        counts = {"failed": job.failed_count, "were cancelled": job.cancelled_count}
        return "; ".join(
            f"{count:,} of {job.task_count:,} tasks {outcome}"
            for outcome, count in counts.items()
            if count
        )
    rows = live_tasks.representatives(job)
    if job.state == "suspended":
        return next((task.message for task in rows if task.state == State.SUSPENDED), "")
    if job.state == "running":
        is_stopping = all(task.state == State.EXITING for task in rows)
        return "Being stopped" if is_stopping else ""
    if startable_tasks(job):
        return ""
    # A task that is queued here can only be waiting for the array's limit, so that comes first.
    first = min(rows, key=lambda task: (task.state != State.QUEUED, task.first_index))
    return task_reason(first, at_array_limit=True).text
