"""Why a task or a job is where it is, in plain words."""

from django.utils import timezone

from scheduling.core.states import ACTIVE, State
from scheduling.core.wait_reasons import Reason, WaitReason
from scheduling.models import Job, Task


def task_reason(task: Task, at_array_limit: bool = False) -> Reason:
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
            return Reason(
                WaitReason.DEPENDENCY, task.message or "Waiting for the jobs that it depends on"
            )
        case State.DEFERRED if job.not_before:
            moment = timezone.localtime(job.not_before)
            return Reason(WaitReason.START_TIME, f"Waiting until {moment:%Y-%m-%d %H:%M:%S %Z}")
        case State.QUEUED if at_array_limit:
            return Reason(WaitReason.ARRAY_LIMIT, "Waiting for earlier tasks of the same array")
        case State.QUEUED:
            return Reason(job.wait_code, job.wait_reason)
    return Reason(task.cause, task.message)


def startable_tasks(job: Job) -> int:
    """How many of a job's tasks its own rules would let start now."""
    queued = [task for task in job.live_tasks if task.state == State.QUEUED]
    count = sum(len(task.indices) for task in queued)
    in_order = bool(job.array) and job.shape.array_in_order
    limit = 1 if in_order else job.array_limit
    if count and limit:
        count = min(count, limit - sum(task.state in ACTIVE for task in job.live_tasks))
    if count > 0 and in_order:
        count = min(job.live_tasks, key=lambda task: task.first_index).state == State.QUEUED
    return max(count, 0)


def job_reason(job: Job) -> str:
    """Empty for a queued job: the planner's reason is kept apart."""
    if not job.live_tasks:
        parts = {"failed": job.failed_count, "were cancelled": job.cancelled_count}
        return "; ".join(
            f"{n:,} of {job.task_count:,} tasks {how}" for how, n in parts.items() if n
        )
    if job.state == "suspended":
        return next((task.message for task in job.live_tasks if task.state == State.SUSPENDED), "")
    if job.state == "running":
        return (
            "Being stopped" if all(task.state == State.EXITING for task in job.live_tasks) else ""
        )
    if startable_tasks(job):
        return ""
    first = min(job.live_tasks, key=lambda task: (task.state != State.QUEUED, task.first_index))
    return task_reason(first, at_array_limit=True).text
