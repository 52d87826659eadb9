"""An attempt's course: dispatched, started, measured, ended; and what its end makes of the task."""

import signal
from collections.abc import Mapping
from datetime import UTC, datetime

from nodes.agent.protocol import Message
from scheduling.core import units
from scheduling.core.errors import printable
from scheduling.core.states import State
from scheduling.dialects import hostlist
from scheduling.indices import IndexSet
from scheduling.lifecycle import launch_failures
from scheduling.lifecycle.change_set import Batch
from scheduling.models import Attempt, Job, Task
from scheduling.planner.cluster import FOR_EVER
from scheduling.planner.search import Start

MOST_RUNS_AFTER_LOSS = 5  # Lost attempts that saved nothing.
MOST_LOSSES = 50
DETOUR_SECONDS = 600
MOST_NODE_FAULTS = 5
MOST_RUNS_BY_EXIT_CODE = 100  # Then it is in error, and whoever clears that allows as many more.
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


def next_in_line(job: Job) -> Task:
    """A queued task that is being moved or has a checkpoint, or else the lowest index."""
    queued = (task for task in job.live if task.state == State.QUEUED)
    return min(queued, key=lambda task: (not (task.detour or task.checkpoint), task.first_index))


def dispatch(batch: Batch, job: Job, start: Start, incarnations: Mapping[int, str]) -> Attempt:
    row = next_in_line(job)
    task = batch.split(row, IndexSet.of(row.first_index)) or row
    if job.array and job.spec.tasks_have_numbers and task.number is None:
        is_last = task.first_index == job.spec.indices.last
        task.number = job.id if is_last else batch.new_number()
    grants, amounts = start.grants, batch.view.cluster.amounts
    placement = [
        {"node": host.id, "name": host.name, "chunks": copies, "amounts": amounts(granted)}
        | {"cores": min(granted[0], host.cores), "incarnation": incarnations[host.id]}
        for host, copies, granted in grants
    ]
    task.runs, task.detour = task.runs + 1, None
    task.attempt = attempt = Attempt(
        job=job,
        task=task,
        node_id=grants[0].host.id,
        queue=start.choice.queue,
        parallel_environment=start.choice.parallel_environment,
        placement=placement,
        ncpus=sum(grant.cores for grant in grants),
        mem_bytes=sum(grant.amounts[1] for grant in grants),
        ngpus=sum(grant.amounts[2] for grant in grants),
        walltime_seconds=start.seconds if start.seconds < FOR_EVER else None,
        epoch=batch.turn.epoch,
        reservation=int(job.spec.reservation) if job.spec.reservation else None,
        dispatched_at=batch.now,
    )
    job.queue_id = batch.view.queues[attempt.queue].pk
    batch.touch(job, attempt)
    batch.move(task, State.STARTING)
    size = f"{units.counted(attempt.ncpus, 'core')} and {units.size_text(attempt.mem_bytes)}"
    batch.note(
        task, "dispatched", f"Sent to {hostlist.fold(g.host.name for g in grants)}, with {size}"
    )
    return attempt


def started(batch: Batch, attempt: Attempt, report: Message) -> None:
    if attempt.started_at:
        return
    task, job = attempt.task, attempt.job
    attempt.started_at = attempt.measured_at = _moment(report["started_at"], attempt, batch)
    attempt.stdout, attempt.stderr = report.get("stdout", ""), report.get("stderr", "")
    attempt.running_seconds = report.get("running_seconds", 0)  # Staging in may have taken some.
    batch.touch(job, attempt)
    if task.failed_launches:
        task.failed_launches = None
        batch.touch(job, task)
    if task.state == State.STARTING:
        batch.move(task, State.RUNNING)
    batch.note(task, "started", f"Started on {attempt.node_name}{_origin(task, report)}")
    batch.tell(task, "b")
    if job.started_at is None:
        job.started_at = attempt.started_at
        batch.tell_of_array(job)


def _origin(task: Task, report: Message) -> str:
    if problem := report.get("checkpoint_problem"):
        return f", without its checkpoints: {problem}"
    if problem := report.get("restore_problem"):
        return f", from the beginning: {problem}"
    if restored := report.get("restored"):
        return f", from the checkpoint {restored}"
    lacks_it = task.checkpoint and "restored" in report
    return f", from the beginning: the checkpoint {task.checkpoint} is not there" * bool(lacks_it)


def checkpointed(batch: Batch, attempt: Attempt, report: Message) -> None:
    """Of periodic checkpoints only the first is noted, or a month would bring thousands."""
    task, occasion = attempt.task, _OCCASIONS.get(report["occasion"], "")
    if "problem" in report:
        batch.note(task, "checkpoint", f"No checkpoint was taken{occasion}: {report['problem']}")
    elif report["count"] > attempt.checkpoints:
        if report["occasion"] != "periodic" or not attempt.checkpoints:
            batch.note(task, "checkpointed", f"Checkpointed{occasion}, in {report['directory']}")
        attempt.checkpoints, task.checkpoint = report["count"], printable(report["directory"])
        attempt.checkpointed_at = _moment(report["at"], attempt, batch)
        batch.touch(attempt.job, task, attempt)


def measured(batch: Batch, attempt: Attempt, report: Message) -> None:
    for name in _USAGE:
        setattr(attempt, name, report.get(name, getattr(attempt, name)))
    attempt.measured_at = batch.now
    batch.measured(attempt)


def ended(batch: Batch, attempt: Attempt, report: Message) -> None:
    if "started_at" in report:
        started(batch, attempt, report)
    measured(batch, attempt, report)
    attempt.ended_at = _moment(report.get("ended_at", batch.now.timestamp()), attempt, batch)
    batch.ended.append(attempt)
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
        is_moved = attempt.stop_cause == "requeue" and (attempt.task.detour or attempt.preempt_at)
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
        if launch_failures.try_again(batch, attempt.task, node, report):
            return _put_back(batch, attempt.task, text)
        if others := [n for n in launch_failures.failed_nodes(attempt.task) if n != node]:
            text += f". Nor could it on {hostlist.fold(others)}"
    if most := report.get("process_limit"):
        reached = f"It reached its limit of {most:,} processes and threads on a node"
        batch.note(attempt.task, "limit", reached)
        text += f". {reached}"
    if kept := report.get("kept"):
        where = f"{' and '.join(kept['directories'])} on {attempt.node_name}"
        text += f". Staging out failed: {kept['problem']}. Its files are kept in {where}"
        text += f" for {kept['days']} days" if "days" in kept else ""
        if attempt.cause == "exit":
            attempt.cause = "stageout"
    _conclude(batch, attempt.task, attempt, text)


def abandon(batch: Batch, attempt: Attempt) -> None:
    """End one that was asked to stop, as killed now, without waiting for its node's report."""
    report = {"cause": attempt.stop_cause, "signal": int(signal.SIGKILL), "unconfirmed": True}
    ended(batch, attempt, report | {"running_seconds": attempt.elapsed_seconds(batch.now)})


def _moment(stamp: float, attempt: Attempt, batch: Batch) -> datetime:
    """A node's time, kept between the dispatch and now in case its clock is wrong."""
    earliest = attempt.started_at or attempt.dispatched_at
    return max(earliest, min(datetime.fromtimestamp(stamp, UTC), batch.now))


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
    return counts.count(0) < MOST_RUNS_AFTER_LOSS and len(counts) < MOST_LOSSES


def _put_back(batch: Batch, task: Task, text: str) -> None:
    """After an attempt that was no run of the task."""
    batch.note(task, "ended", text)
    batch.wait(task)
    batch.note(task, "requeued", "Back in the queue" + ", for another node" * bool(task.detour))
    task.runs, task.attempt = task.runs - 1, None


def _conclude(batch: Batch, task: Task, attempt: Attempt, text: str) -> None:
    job, spec, cause = task.job, task.job.spec, attempt.cause
    code = attempt.exit_code if cause == "exit" else -1
    # A job that a node may have begun is run again only if it allows that.
    may_rerun = cause == "lost" and spec.rerunnable and _may_be_lost_again(attempt)
    if cause == "node" and not attempt.started_at:  # That was no run, so any job is tried again.
        task.runs -= 1
        faults = Attempt.objects.filter(task=task, cause="node").count() + 1
        may_rerun = faults % MOST_NODE_FAULTS != 0
    wants_rerun = cause == "requeue" or code == spec.requeue_exit_code
    in_error = code == spec.error_exit_code or (cause == "launch" and spec.launch_failure_is_error)
    if code == spec.requeue_exit_code and task.runs % MOST_RUNS_BY_EXIT_CODE == 0:
        wants_rerun, in_error, text = False, True, f"{text}, {task.runs} times"
    batch.note(task, "ended", text)
    if (may_rerun or wants_rerun or in_error) and attempt.stop_cause == "cancelled":
        batch.move(task, State.CANCELLED, "cancelled", task.message)
    elif may_rerun or wants_rerun:
        batch.wait(task)
        batch.note(task, "requeued", "Back in the queue")
        batch.tell(task, "r")
    elif in_error:
        batch.move(task, State.ERROR, cause, f"In error until cleared by `qmod -cj`: {text}")
        batch.tell(task, "a")
    else:
        state = State.CANCELLED if cause in ("cancelled", "hangup") else State.FAILED
        batch.move(task, State.COMPLETED if code == 0 else state, cause, "" if code == 0 else text)
        if (status := attempt.exit_status) is not None:
            job.exit_status = max(status, job.exit_status or 0) if job.array else status
        occasions = "e" * bool(attempt.started_at) + "f" * bool(code) + "t" * (cause == "walltime")
        batch.tell(task, occasions + "a" * (cause in ABORTS))
    lapses = {"until": batch.now.timestamp() + DETOUR_SECONDS}
    task.detour = {**task.detour, **lapses} if task.detour and not task.is_finished else None
    task.attempt = None
    if task.is_finished or task.state == State.ERROR:
        task.failed_launches = None
