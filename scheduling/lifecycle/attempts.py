"""Recording an attempt, which is one run of a task: its dispatch, start, usage and end.

All but the dispatch come from the reports of the node's agent. attempt_outcome.py decides what
becomes of the task once its attempt has ended.
"""

import signal
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from nodes.agent.protocol import Message
from scheduling.core import gpu_types, units
from scheduling.core.errors import printable
from scheduling.core.mail_events import MailEvent
from scheduling.core.states import State
from scheduling.dialects import hostlist
from scheduling.indices import IndexSet
from scheduling.lifecycle import attempt_outcome, launch_failures, live_tasks
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Attempt, Job, Task
from scheduling.planner.cluster import GPU_DIM, GPUS, INFINITE_SECONDS, MEM_DIM, Cluster
from scheduling.planner.placement import NodeAssignment
from scheduling.planner.search import Start

# The usage figures that are recorded. Each is a key of the agent's reports, and the field of
# `Attempt` that it is copied to. nodes/agent/job/resource_usage.py lists the steps to add one.
USAGE_FIGURES = (
    "running_seconds",
    "cpu_seconds",
    "peak_mem_bytes",
    "peak_vmem_bytes",
    "script_peak_mem_bytes",
)

# How a job's history words the occasion of a checkpoint. Other occasions are not mentioned.
_CHECKPOINT_OCCASIONS = {
    "stop": " before it was stopped",
    "walltime": " before the end of its walltime",
}


def next_task_to_start(job: Job) -> Task:
    """Return the queued task with the lowest index, preferring moved or checkpointed tasks."""
    queued = (task for task in live_tasks.representatives(job) if task.state == State.QUEUED)
    return min(queued, key=lambda task: (live_tasks.is_fresh(task), task.first_index))


def dispatch(
    changes: JobChangeSet, job: Job, start: Start, incarnations: Mapping[int, str]
) -> Attempt:
    """Create an attempt of the job's next task, on the nodes that the planner has chosen.

    `incarnations` has the current incarnation of each node, by the node's id.
    """
    queued = next_task_to_start(job)
    task = changes.split(queued, IndexSet.of(queued.first_index)) or queued
    if job.array and job.spec.tasks_have_numbers and task.number is None:
        # As in Slurm, each task has a job id of its own, and the last task has the array's.
        is_last = task.first_index == job.spec.indices.last
        task.number = job.id if is_last else changes.new_number()
    assignments, together = _in_order_of_ranks(job, start), job.spec.tasks_placed_together
    placement = [
        {
            "node": assignment.host.id,
            "name": assignment.host.name,
            "chunks": [copies * together for copies in assignment.copies],
            "amounts": _amounts(assignment, changes.config.cluster),
            "cores": assignment.cores,
            "incarnation": incarnations[assignment.host.id],
        }
        for assignment in assignments
    ]
    attempt = Attempt(
        job=job,
        task=task,
        node_id=assignments[0].host.id,
        queue=start.candidate.queue,
        parallel_environment=start.candidate.parallel_environment,
        placement=placement,
        ncpus=sum(assignment.cores for assignment in assignments),
        mem_bytes=sum(assignment.amounts[MEM_DIM] for assignment in assignments),
        ngpus=sum(assignment.amounts[GPU_DIM] for assignment in assignments),
        billing=start.rate(changes.config.cluster).cores,
        charge_factor=changes.config.cluster.charge_factor(start.job_class.resolved.request.qos),
        walltime_seconds=start.seconds if start.seconds < INFINITE_SECONDS else None,
        epoch=changes.scheduler_state.epoch,
        reservation=int(job.spec.reservation) if job.spec.reservation else None,
        dispatched_at=changes.now,
    )
    task.attempt = attempt
    task.runs += 1
    task.migration_constraint = None
    job.queue_id = changes.config.queues[attempt.queue].pk
    changes.mark_dirty(job, attempt)
    changes.transition(task, State.STARTING)
    nodes = hostlist.fold(assignment.host.name for assignment in assignments)
    size = f"{units.format_count(attempt.ncpus, 'core')} and {units.format_size(attempt.mem_bytes)}"
    changes.add_event(task, "dispatched", f"Sent to {nodes}, with {size}")
    return attempt


def _in_order_of_ranks(job: Job, start: Start) -> Sequence[NodeAssignment]:
    """Sort a Slurm job's nodes, as its users expect, unless the first has a part of its own."""
    request = start.job_class.resolved.request
    if job.spec.dialect != "slurm" or request.first_node or len(request.chunks) > 1:
        return start.assignments
    return sorted(start.assignments, key=lambda each: hostlist.sort_key(each.host.name))


def _amounts(assignment: NodeAssignment, cluster: Cluster) -> dict[str, int]:
    """Return what an attempt holds on a node, with the type of its GPUs even if all are alike."""
    amounts, types = cluster.amounts(assignment.amounts), assignment.host.gpu_types
    if GPUS in amounts and len(types) == 1:
        amounts[gpu_types.PREFIX + next(iter(types))] = amounts[GPUS]
    return amounts


def record_start(changes: JobChangeSet, attempt: Attempt, report: Message) -> None:
    """Record that the job's script has started. A repeated report changes nothing."""
    if attempt.started_at:
        return
    task = attempt.task
    job = attempt.job
    attempt.started_at = _clamp_node_time(report["started_at"], attempt, changes.now)
    attempt.measured_at = attempt.started_at
    attempt.stdout = report.get("stdout", "")
    attempt.stderr = report.get("stderr", "")
    attempt.running_seconds = report.get("running_seconds", 0)  # Staging in may have taken some.
    changes.mark_dirty(job, attempt)
    if task.failed_launches:
        task.failed_launches = None
        changes.mark_dirty(job, task)
    if task.state == State.STARTING:
        changes.transition(task, State.RUNNING)
    text = f"Started on {attempt.node_name}{_describe_restore(task, report)}"
    changes.add_event(task, "started", text)
    changes.queue_mail(task, MailEvent.BEGIN)
    if job.started_at is None:
        job.started_at = attempt.started_at
        changes.queue_array_mail(job)


def _describe_restore(task: Task, report: Message) -> str:
    """Return a clause on whether the run continues from a checkpoint, or "" for a plain start."""
    if problem := report.get("checkpoint_problem"):
        return f", without its checkpoints: {problem}"
    if problem := report.get("restore_problem"):
        return f", from the beginning: {problem}"
    if restored := report.get("restored"):
        return f", from the checkpoint {restored}"
    if task.checkpoint and "restored" in report:
        return f", from the beginning: the checkpoint {task.checkpoint} is not there"
    return ""


def record_checkpoint(changes: JobChangeSet, attempt: Attempt, report: Message) -> None:
    """Record a checkpoint, or the failure to take one."""
    task = attempt.task
    occasion = _CHECKPOINT_OCCASIONS.get(report["occasion"], "")
    if "problem" in report:
        text = f"No checkpoint was taken{occasion}: {report['problem']}"
        changes.add_event(task, "checkpoint", text)
    elif report["count"] > attempt.checkpoints:
        # Only the first periodic checkpoint gets an event, or a month would bring thousands.
        if report["occasion"] != "periodic" or not attempt.checkpoints:
            text = f"Checkpointed{occasion}, in {report['directory']}"
            changes.add_event(task, "checkpointed", text)
        attempt.checkpoints = report["count"]
        attempt.checkpointed_at = _clamp_node_time(report["at"], attempt, changes.now)
        task.checkpoint = printable(report["directory"])
        changes.mark_dirty(attempt.job, task, attempt)


def record_usage(changes: JobChangeSet, attempt: Attempt, report: Message) -> None:
    """Copy the usage figures to the attempt. A figure that the report lacks keeps its value."""
    for figure in USAGE_FIGURES:
        if figure in report:
            setattr(attempt, figure, report[figure])
    attempt.measured_at = changes.now
    changes.mark_attempt_dirty(attempt)


def record_end(changes: JobChangeSet, attempt: Attempt, report: Message) -> None:
    """Record the end of an attempt, and then finish its task or put it back in the queue."""
    task = attempt.task
    if "started_at" in report:  # The start may not have been reported on its own.
        record_start(changes, attempt, report)
    record_usage(changes, attempt, report)
    _store_result(attempt, report, changes.now)
    changes.ended.append(attempt)
    if report.get("finished"):
        task.checkpoint = ""  # The node has removed the checkpoint.

    node = report.get("node", attempt.node_name)
    text = _describe_end(attempt, report.get("message", ""), node)
    if attempt.cause == "launch" and not attempt.started_at:
        if launch_failures.try_again(changes, task, node, report):
            attempt_outcome.retry_launch(changes, task, text)
            return
        if other_nodes := [name for name in launch_failures.failed_nodes(task) if name != node]:
            text += f". Nor could it on {hostlist.fold(other_nodes)}"
    if process_limit := report.get("process_limit"):
        reached = f"It reached its limit of {process_limit:,} processes and threads on a node"
        changes.add_event(task, "limit", reached)
        text += f". {reached}"
    if failed_stageout := report.get("kept"):
        text += f". {_describe_failed_stageout(failed_stageout, attempt.node_name)}"
        if attempt.cause == "exit":
            attempt.cause = "stageout"
    attempt_outcome.apply(changes, attempt, text)


def abandon(changes: JobChangeSet, attempt: Attempt) -> None:
    """End an attempt that was asked to stop as killed, without waiting for its node's report."""
    report = {
        "cause": attempt.stop_cause,
        "signal": int(signal.SIGKILL),
        "unconfirmed": True,
        "running_seconds": attempt.elapsed_seconds(changes.now),
    }
    record_end(changes, attempt, report)


def _store_result(attempt: Attempt, report: Message, now: datetime) -> None:
    """Copy from the final report when, how and why the attempt ended."""
    attempt.ended_at = _clamp_node_time(report.get("ended_at", now.timestamp()), attempt, now)
    if attempt.walltime_seconds:  # The time that it takes to kill a job at its limit is free.
        attempt.running_seconds = min(attempt.running_seconds, attempt.walltime_seconds)
    attempt.exit_code = report.get("exit_code")
    attempt.signal = report.get("signal")
    attempt.stdout = report.get("stdout", attempt.stdout)
    attempt.stderr = report.get("stderr", attempt.stderr)
    attempt.output_host = report.get("output_host", "")
    attempt.unconfirmed = report.get("unconfirmed", False)
    attempt.cause = _cause_of_end(attempt, attempt.ended_at, report)
    if attempt.cause == "done":  # The process that only held the component's nodes was killed.
        attempt.exit_code, attempt.signal = 0, None
    # A requeue that discards the run's work sets the flag beforehand. It holds only if that
    # requeue is what ended the run.
    was_discarded = attempt.lost_by_site and attempt.cause == "requeue"
    attempt.lost_by_site = was_discarded or report["cause"] in ("lost", "node")


def _cause_of_end(attempt: Attempt, ended_at: datetime, report: Message) -> str:
    """Return why the attempt ended: a request to stop it, or else the cause that its node gives.

    The report's cause is empty if the script ended without the agent's doing.
    """
    reported: str = report["cause"] or ("signal" if attempt.signal else "exit")
    if not attempt.stop_asked_at or (reported, attempt.stop_cause) == ("memory", "done"):
        return reported
    if not report["cause"] and ended_at < attempt.stop_asked_at:
        return reported  # The script had ended by itself before the request was made.
    if reported == "exit" and attempt.exit_code == 0:
        # A success stands if the node reports the work as finished, or if the stop was only meant
        # to move the task or to preempt it.
        is_moved_or_preempted = attempt.task.migration_constraint or attempt.preempt_at
        if report.get("finished") or (attempt.stop_cause == "requeue" and is_moved_or_preempted):
            return reported
    return attempt.stop_cause


def _clamp_node_time(timestamp: float, attempt: Attempt, now: datetime) -> datetime:
    """Keep a reported time between the dispatch or start and now, in case a clock is wrong."""
    earliest = attempt.started_at or attempt.dispatched_at
    return max(earliest, min(datetime.fromtimestamp(timestamp, UTC), now))


def _describe_end(attempt: Attempt, detail: str, node: str) -> str:
    """Return the sentence that the job's history gives for the attempt's cause."""
    match attempt.cause:
        case "exit":
            return f"Exited with status {attempt.exit_code}"
        case "signal":
            return f"Killed by signal {attempt.signal} ({signal.strsignal(attempt.signal or 1)})"
        case "memory":
            mem_bytes = next(share.mem_bytes for share in attempt.shares if share.node == node)
            where = f" on {node}" if len(attempt.placement) > 1 else ""
            return f"Killed for using more than its {units.format_size(mem_bytes)} of memory{where}"
        case "walltime" if not attempt.stop_cause:
            limit = units.format_duration(attempt.walltime_seconds or attempt.running_seconds)
            advice = ". Requeue it to go on from its checkpoint" if attempt.task.checkpoint else ""
            if detail and not attempt.started_at:
                advice = f", before its script could start: {detail}"
            return f"Killed at the end of its walltime, {limit}{advice}"
        case "launch" | "node" | "stagein":
            return f"Could not start on {node}: {detail}"
        case "lost":
            return f"Lost on the node {node}: {detail or 'it has no record of the job'}"
        case "hangup":
            return "Its client was closed"
        case "requeue":
            return f"{attempt.task.message or 'Stopped'}, to be run again"
    return attempt.task.message or "Cancelled"


def _describe_failed_stageout(failure: Message, node: str) -> str:
    where = f"{' and '.join(failure['directories'])} on {node}"
    how_long = f" for {failure['days']} days" if "days" in failure else ""
    return f"Staging out failed: {failure['problem']}. Its files are kept in {where}{how_long}"
