"""An attempt's course: dispatched, started, measured, ended; and what its end makes of the task."""

import signal
from collections.abc import Mapping
from datetime import UTC, datetime

from nodes.agent.protocol import Message
from scheduling.core import units
from scheduling.core.errors import printable
from scheduling.core.mail_events import MailEvent
from scheduling.core.states import State
from scheduling.dialects import hostlist
from scheduling.indices import IndexSet
from scheduling.lifecycle import launch_failures
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Attempt, Job, Task
from scheduling.planner.cluster import INFINITE_SECONDS
from scheduling.planner.search import Start

MAX_RUNS_AFTER_LOSS = 5  # Lost attempts that saved nothing.
MAX_LOSSES = 50
MIGRATION_CONSTRAINT_SECONDS = 600
MAX_NODE_FAULTS = 5
MAX_RUNS_BY_EXIT_CODE = 100  # Then it is in error, and whoever clears that allows as many more.
ABORTS = (
    "memory",
    "walltime",
    "launch",
    "lost",
    "node",
    "stagein",
    "stageout",
)  # Ends that are the system's doing.
_OCCASIONS = {"stop": " before it was stopped", "walltime": " before the end of its walltime"}
_USAGE = ("running_seconds", "cpu_seconds", "peak_mem_bytes", "peak_vmem_bytes")


def next_task_to_start(job: Job) -> Task:
    """A queued task that is being moved or has a checkpoint, or else the lowest index."""
    queued = (task for task in job.live_tasks if task.state == State.QUEUED)
    return min(
        queued,
        key=lambda task: (not (task.migration_constraint or task.checkpoint), task.first_index),
    )


def dispatch(
    changes: JobChangeSet, job: Job, start: Start, incarnations: Mapping[int, str]
) -> Attempt:
    row = next_task_to_start(job)
    task = changes.split(row, IndexSet.of(row.first_index)) or row
    if job.array and job.spec.tasks_have_numbers and task.number is None:
        is_last = task.first_index == job.spec.indices.last
        task.number = job.id if is_last else changes.new_number()
    assignments, amounts = start.assignments, changes.config.cluster.amounts
    placement = [
        {"node": host.id, "name": host.name, "chunks": copies, "amounts": amounts(granted)}
        | {"cores": min(granted[0], host.cores), "incarnation": incarnations[host.id]}
        for host, copies, granted in assignments
    ]
    task.runs, task.migration_constraint = task.runs + 1, None
    task.attempt = attempt = Attempt(
        job=job,
        task=task,
        node_id=assignments[0].host.id,
        queue=start.candidate.queue,
        parallel_environment=start.candidate.parallel_environment,
        placement=placement,
        ncpus=sum(assignment.cores for assignment in assignments),
        mem_bytes=sum(assignment.amounts[1] for assignment in assignments),
        ngpus=sum(assignment.amounts[2] for assignment in assignments),
        walltime_seconds=start.seconds if start.seconds < INFINITE_SECONDS else None,
        epoch=changes.scheduler_state.epoch,
        reservation=int(job.spec.reservation) if job.spec.reservation else None,
        dispatched_at=changes.now,
    )
    job.queue_id = changes.config.queues[attempt.queue].pk
    changes.mark_dirty(job, attempt)
    changes.transition(task, State.STARTING)
    size = f"{units.counted(attempt.ncpus, 'core')} and {units.size_text(attempt.mem_bytes)}"
    changes.add_event(
        task,
        "dispatched",
        f"Sent to {hostlist.fold(g.host.name for g in assignments)}, with {size}",
    )
    return attempt


def started(changes: JobChangeSet, attempt: Attempt, report: Message) -> None:
    if attempt.started_at:
        return
    task, job = attempt.task, attempt.job
    attempt.started_at = attempt.measured_at = _moment(report["started_at"], attempt, changes)
    attempt.stdout, attempt.stderr = report.get("stdout", ""), report.get("stderr", "")
    attempt.running_seconds = report.get("running_seconds", 0)  # Staging in may have taken some.
    changes.mark_dirty(job, attempt)
    if task.failed_launches:
        task.failed_launches = None
        changes.mark_dirty(job, task)
    if task.state == State.STARTING:
        changes.transition(task, State.RUNNING)
    changes.add_event(task, "started", f"Started on {attempt.node_name}{_origin(task, report)}")
    changes.queue_mail(task, MailEvent.BEGIN)
    if job.started_at is None:
        job.started_at = attempt.started_at
        changes.queue_array_mail(job)


def _origin(task: Task, report: Message) -> str:
    if problem := report.get("checkpoint_problem"):
        return f", without its checkpoints: {problem}"
    if problem := report.get("restore_problem"):
        return f", from the beginning: {problem}"
    if restored := report.get("restored"):
        return f", from the checkpoint {restored}"
    lacks_it = task.checkpoint and "restored" in report
    return f", from the beginning: the checkpoint {task.checkpoint} is not there" * bool(lacks_it)


def checkpointed(changes: JobChangeSet, attempt: Attempt, report: Message) -> None:
    """Of periodic checkpoints only the first is noted, or a month would bring thousands."""
    task, occasion = attempt.task, _OCCASIONS.get(report["occasion"], "")
    if "problem" in report:
        changes.add_event(
            task, "checkpoint", f"No checkpoint was taken{occasion}: {report['problem']}"
        )
    elif report["count"] > attempt.checkpoints:
        if report["occasion"] != "periodic" or not attempt.checkpoints:
            changes.add_event(
                task, "checkpointed", f"Checkpointed{occasion}, in {report['directory']}"
            )
        attempt.checkpoints, task.checkpoint = report["count"], printable(report["directory"])
        attempt.checkpointed_at = _moment(report["at"], attempt, changes)
        changes.mark_dirty(attempt.job, task, attempt)


def measured(changes: JobChangeSet, attempt: Attempt, report: Message) -> None:
    for name in _USAGE:
        setattr(attempt, name, report.get(name, getattr(attempt, name)))
    attempt.measured_at = changes.now
    changes.mark_attempt_dirty(attempt)


def ended(changes: JobChangeSet, attempt: Attempt, report: Message) -> None:
    if "started_at" in report:
        started(changes, attempt, report)
    measured(changes, attempt, report)
    attempt.ended_at = _moment(report.get("ended_at", changes.now.timestamp()), attempt, changes)
    changes.ended.append(attempt)
    if attempt.walltime_seconds:  # The time that it takes to kill a job at its limit is free.
        attempt.running_seconds = min(attempt.running_seconds, attempt.walltime_seconds)
    attempt.exit_code, attempt.signal = report.get("exit_code"), report.get("signal")
    attempt.stdout = report.get("stdout", attempt.stdout)
    attempt.stderr = report.get("stderr", attempt.stderr)
    attempt.output_host = report.get("output_host", "")
    attempt.unconfirmed = report.get("unconfirmed", False)
    attempt.cause = report["cause"] or ("signal" if attempt.signal else "exit")
    # A request to stop has the last word, unless the job had ended by itself before it was made.
    if attempt.stop_asked_at and (report["cause"] or attempt.ended_at >= attempt.stop_asked_at):
        is_moved = attempt.stop_cause == "requeue" and (
            attempt.task.migration_constraint or attempt.preempt_at
        )
        has_succeeded = attempt.cause == "exit" and attempt.exit_code == 0
        if not (has_succeeded and (is_moved or report.get("finished"))):
            attempt.cause = attempt.stop_cause
    was_discarded = attempt.lost_by_site and attempt.cause == "requeue"
    attempt.lost_by_site = was_discarded or report["cause"] in ("lost", "node")
    if report.get("finished"):
        attempt.task.checkpoint = ""  # The node has removed it.
    node = report.get("node", attempt.node_name)
    text = _describe(attempt, report.get("message", ""), node)
    if attempt.cause == "launch" and not attempt.started_at:
        if launch_failures.try_again(changes, attempt.task, node, report):
            return _put_back(changes, attempt.task, text)
        if others := [n for n in launch_failures.failed_nodes(attempt.task) if n != node]:
            text += f". Nor could it on {hostlist.fold(others)}"
    if most := report.get("process_limit"):
        reached = f"It reached its limit of {most:,} processes and threads on a node"
        changes.add_event(attempt.task, "limit", reached)
        text += f". {reached}"
    if kept := report.get("kept"):
        where = f"{' and '.join(kept['directories'])} on {attempt.node_name}"
        text += f". Staging out failed: {kept['problem']}. Its files are kept in {where}"
        text += f" for {kept['days']} days" if "days" in kept else ""
        if attempt.cause == "exit":
            attempt.cause = "stageout"
    _conclude(changes, attempt.task, attempt, text)


def abandon(changes: JobChangeSet, attempt: Attempt) -> None:
    """End one that was asked to stop, as killed now, without waiting for its node's report."""
    report = {"cause": attempt.stop_cause, "signal": int(signal.SIGKILL), "unconfirmed": True}
    ended(changes, attempt, report | {"running_seconds": attempt.elapsed_seconds(changes.now)})


def _moment(stamp: float, attempt: Attempt, changes: JobChangeSet) -> datetime:
    """A node's time, kept between the dispatch and now in case its clock is wrong."""
    earliest = attempt.started_at or attempt.dispatched_at
    return max(earliest, min(datetime.fromtimestamp(stamp, UTC), changes.now))


def _describe(attempt: Attempt, detail: str, node: str) -> str:
    match attempt.cause:
        case "exit":
            return f"Exited with status {attempt.exit_code}"
        case "signal":
            return f"Killed by signal {attempt.signal} ({signal.strsignal(attempt.signal or 1)})"
        case "memory":
            limit = units.size_text(next(s.mem_bytes for s in attempt.shares if s.node == node))
            where = f" on {node}" * (len(attempt.placement) > 1)
            return f"Killed for using more than its {limit} of memory{where}"
        case "walltime":
            limit = units.clock(attempt.walltime_seconds or attempt.running_seconds)
            advice = ". Requeue it to go on from its checkpoint" * bool(attempt.task.checkpoint)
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


def _may_be_lost_again(attempt: Attempt) -> bool:
    """A job may be what brings its nodes down, so there is an end to trying."""
    lost = Attempt.objects.filter(task=attempt.task, cause="lost")
    counts = [attempt.checkpoints, *lost.values_list("checkpoints", flat=True)]
    return counts.count(0) < MAX_RUNS_AFTER_LOSS and len(counts) < MAX_LOSSES


def _put_back(changes: JobChangeSet, task: Task, text: str) -> None:
    """After an attempt that was no run of the task."""
    changes.add_event(task, "ended", text)
    changes.set_waiting_state(task)
    changes.add_event(
        task,
        "requeued",
        "Back in the queue" + ", for another node" * bool(task.migration_constraint),
    )
    task.runs, task.attempt = task.runs - 1, None


def _conclude(changes: JobChangeSet, task: Task, attempt: Attempt, text: str) -> None:
    job, spec, cause = task.job, task.job.spec, attempt.cause
    code = attempt.exit_code if cause == "exit" else -1
    # A job that a node may have begun is run again only if it allows that.
    may_rerun = cause == "lost" and spec.rerunnable and _may_be_lost_again(attempt)
    if cause == "node" and not attempt.started_at:  # That was no run, so any job is tried again.
        task.runs -= 1
        faults = Attempt.objects.filter(task=task, cause="node").count() + 1
        may_rerun = faults % MAX_NODE_FAULTS != 0
    wants_rerun = cause == "requeue" or code == spec.requeue_exit_code
    in_error = code == spec.error_exit_code or (cause == "launch" and spec.launch_failure_is_error)
    if code == spec.requeue_exit_code and task.runs % MAX_RUNS_BY_EXIT_CODE == 0:
        wants_rerun, in_error, text = False, True, f"{text}, {task.runs} times"
    changes.add_event(task, "ended", text)
    if (may_rerun or wants_rerun or in_error) and attempt.stop_cause == "cancelled":
        changes.transition(task, State.CANCELLED, "cancelled", task.message)
    elif may_rerun or wants_rerun:
        changes.set_waiting_state(task)
        changes.add_event(task, "requeued", "Back in the queue")
        changes.queue_mail(task, MailEvent.REQUEUE)
    elif in_error:
        changes.transition(
            task, State.ERROR, cause, f"In error until cleared by `qmod -cj`: {text}"
        )
        changes.queue_mail(task, MailEvent.ABORT)
    else:
        state = State.CANCELLED if cause in ("cancelled", "hangup") else State.FAILED
        changes.transition(
            task, State.COMPLETED if code == 0 else state, cause, "" if code == 0 else text
        )
        if (status := attempt.exit_status) is not None:
            job.exit_status = max(status, job.exit_status or 0) if job.array else status
        has_happened = {
            MailEvent.END: attempt.started_at is not None,
            MailEvent.FAIL: bool(code),
            MailEvent.TIME_LIMIT: cause == "walltime",
            MailEvent.ABORT: cause in ABORTS,
        }
        changes.queue_mail(task, *(event for event in has_happened if has_happened[event]))
    lapses = {"until": changes.now.timestamp() + MIGRATION_CONSTRAINT_SECONDS}
    task.migration_constraint = (
        {**task.migration_constraint, **lapses}
        if task.migration_constraint and not task.is_finished
        else None
    )
    task.attempt = None
    if task.is_finished or task.state == State.ERROR:
        task.failed_launches = None
