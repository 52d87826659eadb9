"""A task as a line of Grid Engine's qstat, and as an element of its XML."""

from datetime import datetime

from portal.commands.common.call import Call
from portal.commands.sge import formatting
from portal.commands.sge.xml import Element
from scheduling.models import Task

_HEADING = "job-ID  prior   name       user         state submit/start at     queue" + " " * 26


def _since(task: Task, call: Call) -> datetime:
    return call.local_time(task.attempt.dispatched_at if task.attempt else task.job.submitted_at)


def _priority(task: Task) -> str:
    return "0.50000" if task.attempt else "0.00000"


def instance(task: Task) -> str:
    return f"{task.attempt.queue}@{task.attempt.node_name}" if task.attempt else ""


def slots(task: Task) -> int:
    return task.attempt.ncpus if task.attempt else task.job.ncpus


def _start(task: Task, call: Call) -> str:
    job = task.job
    return (
        f"{job.id:7} {_priority(task)} {job.name.replace(' ', '_'):<10.10} {job.account:<12.12} "
        f"{formatting.state_letters(task):<5} {_since(task, call):%m/%d/%Y %H:%M:%S}"
    )


def _tasks(task: Task) -> str:
    return formatting.task_list(task.indices) if task.job.array else " " * 7


def under_queue(task: Task, call: Call, node: str = "") -> str:
    """Under a node's queue instance, a job shows the slots that it has there."""
    here = (
        [share.ncpus for share in task.attempt.shares if share.node == node] if task.attempt else []
    )
    return f"{_start(task, call)} {sum(here) or slots(task):5} {_tasks(task)}"


def table(call: Call, tasks: list[Task], *, by_slot: bool, requests: bool) -> list[str]:
    heading = _HEADING + ("master" if by_slot else "slots") + " ja-task-ID "
    lines = [heading, "-" * (len(heading) - 1)]
    for task in tasks:
        attempt = task.attempt
        middle = f"{'MASTER' if attempt else '':<6}" if by_slot else f"{slots(task):5}"
        lines.append(f"{_start(task, call)} {instance(task):<30.30} {middle} {_tasks(task)}")
        for share in attempt.shares if by_slot and attempt and attempt.parallel_environment else ():
            place = f"{attempt and attempt.queue}@{share.node}"
            lines += [f"{'':66}{place:<30.30} {'SLAVE':<14}"] * share.ncpus
        if requests:
            lines += _requests(task)
    return lines


def _requests(task: Task) -> list[str]:
    job, spec = task.job, task.request.spec
    wanted = f"\n{'':25}".join(
        f"{n}={value} (0.000000)" for n, value in formatting.requests(task.request).items()
    )
    awaited = [d for d in job.dependencies.all() if d.target_id]
    named = job.spec.labels.get("hold_jid") or ", ".join(str(d.target_id) for d in awaited)
    targets = ", ".join(str(d.target_id) for d in awaited if d.unsettled)
    facts = {"Full jobname:": job.name}
    if spec.parallel_environment:
        facts["Requested PE:"] = f"{spec.parallel_environment} {slot_ranges(spec.slots)}"
    facts |= {"Hard Resources:": wanted, "Soft Resources:": ""}
    facts |= {"Predecessor Jobs (request):": named} if named else {}
    facts |= {"Predecessor Jobs:": targets} if targets else {}
    return [f"       {name:<17} {value}" for name, value in (facts | {"Binding:": "NONE"}).items()]


def slot_ranges(ranges: list[tuple[int, int]]) -> str:
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in ranges)


def element(task: Task, call: Call) -> Element:
    job, running = task.job, bool(task.attempt)
    return (
        f'job_list state="{"running" if running else "pending"}"',
        [
            ("JB_job_number", job.id),
            ("JAT_prio", _priority(task)),
            ("JB_name", job.name),
            ("JB_owner", job.account),
            ("state", formatting.state_letters(task)),
            ("JAT_start_time" if running else "JB_submission_time", f"{_since(task, call):%FT%T}"),
            ("queue_name", instance(task)),
            ("slots", slots(task)),
            ("tasks", formatting.task_list(task.indices) if job.array else None),
        ],
    )
