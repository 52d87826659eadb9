"""Job ids and state letters as PBS writes them."""

from collections.abc import Sequence

from portal.commands.common.call import Call
from portal.commands.common.pending_rows import ListedJob, ListedTask
from scheduling.core.states import State

_LETTERS: dict[str, str] = {
    State.QUEUED: "Q",
    State.DEFERRED: "W",
    State.BLOCKED: "H",
    State.HELD: "H",
    State.ERROR: "H",
    State.STARTING: "R",
    State.RUNNING: "R",
    State.SUSPENDED: "S",
    State.EXITING: "E",
}
_PRECEDENCE = "RESQWH"  # A job whose tasks are in several states shows the first of these.


def job_id(job: ListedJob, call: Call) -> str:
    """Return `12.server`, or `12[].server` for an array."""
    return f"{job.id}{'[]' if job.array else ''}.{call.config.site.name}"


def task_id(task: ListedTask, call: Call) -> str:
    """Return `12[3].server` for a subjob, and otherwise the job's id."""
    job = task.job
    return f"{job.id}[{task.indices}].{call.config.site.name}" if job.array else job_id(job, call)


def task_letter(task: ListedTask) -> str:
    """Return the task's state. A finished subjob is X until its whole array has finished."""
    return _LETTERS.get(task.state) or ("F" if task.job.ended_at else "X")


def job_letter(job: ListedJob) -> str:
    """Return the job's state: B for an array that has begun. `job.live_tasks` must be loaded."""
    tasks: Sequence[ListedTask] = job.live_tasks
    if not tasks:
        return "F"
    if job.array and (job.started_at or any(task.runs for task in tasks)):
        return "B"
    return min(map(task_letter, tasks), key=_PRECEDENCE.index)
