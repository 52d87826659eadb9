"""Formats a task as a line of Grid Engine's qstat, or as an element of its XML."""

from datetime import datetime

from portal.commands.common import dependency_lists
from portal.commands.common.call import Call
from portal.commands.common.pending_rows import ListedTask
from portal.commands.sge import formatting
from portal.commands.sge.xml import Element

_HEADING = "job-ID  prior   name       user         state submit/start at     queue" + " " * 26


def _submit_or_start_time(task: ListedTask, call: Call) -> datetime:
    return call.local_time(task.attempt.dispatched_at if task.attempt else task.job.submitted_at)


def _priority(task: ListedTask) -> str:
    return "0.50000" if task.attempt else "0.00000"


def _queue_instance(task: ListedTask) -> str:
    return f"{task.attempt.queue}@{task.attempt.node_name}" if task.attempt else ""


def _slots(task: ListedTask) -> int:
    return task.attempt.ncpus if task.attempt else task.job.ncpus


def _common_columns(task: ListedTask, call: Call) -> str:
    job = task.job
    return (
        f"{job.id:7} {_priority(task)} {job.name.replace(' ', '_'):<10.10} {job.account:<12.12} "
        f"{formatting.state_letters(task):<5} {_submit_or_start_time(task, call):%m/%d/%Y %H:%M:%S}"
    )


def _task_column(task: ListedTask) -> str:
    return formatting.task_list(task.indices) if task.job.array else " " * 7


def under_queue(task: ListedTask, call: Call, node: str = "") -> str:
    """Return the task's line in `qstat -f`. Under a node, it shows the slots that it has there."""
    shares = task.attempt.shares if task.attempt else []
    slots = sum(share.ncpus for share in shares if share.node == node) or _slots(task)
    return f"{_common_columns(task, call)} {slots:5} {_task_column(task)}"


def heading(*, by_slot: bool) -> list[str]:
    titles = _HEADING + ("master" if by_slot else "slots") + " ja-task-ID "
    return [titles, "-" * (len(titles) - 1)]


def in_table(task: ListedTask, call: Call, *, by_slot: bool, requests: bool) -> str:
    """Return the task's lines in the default table: also for each slot (-g t) or request (-r)."""
    attempt = task.attempt
    slots = f"{'MASTER' if attempt else '':<6}" if by_slot else f"{_slots(task):5}"
    lines = [
        f"{_common_columns(task, call)} {_queue_instance(task):<30.30} {slots} {_task_column(task)}"
    ]
    if by_slot and attempt and attempt.parallel_environment:
        for share in attempt.shares:
            instance = f"{attempt.queue}@{share.node}"
            lines += [f"{'':66}{instance:<30.30} {'SLAVE':<14}"] * share.ncpus
    if requests:
        lines += _request_lines(task, call)
    return "\n".join(lines)


def _request_lines(task: ListedTask, call: Call) -> list[str]:
    job = task.job
    spec = task.request.spec
    facts = {"Full jobname:": job.name}
    if spec.parallel_environment:
        facts["Requested PE:"] = f"{spec.parallel_environment} {formatting.slot_ranges(spec.slots)}"
    facts["Hard Resources:"] = f"\n{'':25}".join(
        f"{name}={value} (0.000000)" for name, value in formatting.requests(task.request).items()
    )
    facts["Soft Resources:"] = ""
    awaited = dependency_lists.target_ids(job.id, call).replace(",", ", ")
    if requested := job.spec.labels.get("hold_jid") or awaited:
        facts["Predecessor Jobs (request):"] = requested
    if awaited and (unfinished := dependency_lists.unsettled_target_ids(job.id, call)):
        facts["Predecessor Jobs:"] = unfinished.replace(",", ", ")
    facts["Binding:"] = "NONE"
    return [f"       {name:<17} {value}" for name, value in facts.items()]


def element(task: ListedTask, call: Call) -> Element:
    """Return the task's `job_list` element."""
    job = task.job
    running = bool(task.attempt)
    time_tag = "JAT_start_time" if running else "JB_submission_time"
    return (
        f'job_list state="{"running" if running else "pending"}"',
        [
            ("JB_job_number", job.id),
            ("JAT_prio", _priority(task)),
            ("JB_name", job.name),
            ("JB_owner", job.account),
            ("state", formatting.state_letters(task)),
            (time_tag, f"{_submit_or_start_time(task, call):%FT%T}"),
            ("queue_name", _queue_instance(task)),
            ("slots", _slots(task)),
            ("tasks", formatting.task_list(task.indices) if job.array else None),
        ],
    )
