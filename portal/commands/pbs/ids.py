"""Job ids and state letters as PBS writes them."""

from portal.commands.common.call import Call
from scheduling.core.states import State
from scheduling.models import Job, Task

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


def job_id(job: Job, call: Call) -> str:
    return f"{job.id}{'[]' if job.array else ''}.{call.config.site.name}"


def task_id(task: Task, call: Call) -> str:
    job = task.job
    return f"{job.id}[{task.indices}].{call.config.site.name}" if job.array else job_id(job, call)


def task_letter(task: Task) -> str:
    return _LETTERS.get(task.state) or ("F" if task.job.ended_at else "X")


def job_letter(job: Job) -> str:
    """Needs `job.live_tasks`."""
    if not (live := job.live_tasks):
        return "F"
    if job.array and (job.started_at or any(task.runs for task in live)):
        return "B"
    return min(map(task_letter, live), key="RESQWH".index)
