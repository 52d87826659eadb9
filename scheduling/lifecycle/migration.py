"""Checkpointing a running task, and migrating it to other nodes.

A task that is being moved has a `migration_constraint`. It lists the nodes that the task must
`avoid`, and the nodes that it must go `to`, if any. The constraint lapses at the time `until`, so
that no task waits for ever because of one.
"""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

from scheduling import planner_input
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean, excerpt
from scheduling.core.states import ACTIVE, State
from scheduling.dialects import checkpointing, hostlist
from scheduling.lifecycle import control
from scheduling.lifecycle.action_runner import Action
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Attempt, Task
from scheduling.planner.resource_map import ResourceMap
from scheduling.planner.search import Snapshot


def checkpointing_of(
    attempt: Attempt, config: ClusterConfig
) -> checkpointing.CheckpointPlan | None:
    """Return how an attempt is checkpointed, or None if it takes no checkpoints."""
    spec = attempt.job.spec
    if queue := config.queues.get(attempt.queue):
        chosen = checkpointing.choose(spec, queue.checkpoint, queue.checkpoint_interval_seconds)
    else:
        chosen = checkpointing.choose(spec, "", None)
    job = attempt.job
    if chosen and chosen.method == "criu" and (len(attempt.placement) > 1 or job.het_size):
        return None  # CRIU cannot checkpoint a job on several nodes.
    return None if job.het_offset else chosen


def constraint_of(task: Task, config: ClusterConfig) -> dict[str, Any] | None:
    """Return where a task may start. A checkpoint by CRIU also excludes the nodes without CRIU."""
    if task.checkpoint:
        queue = config.queues[config.queue_names[task.job.queue_id]]
        chosen = checkpointing.choose(task.job.spec, queue.checkpoint, None)
        without_criu = [host.name for host in config.cluster.hosts if not host.facts["criu"]]
        if chosen and chosen.method == "criu" and without_criu:
            constraint = task.migration_constraint or {"avoid": [], "to": []}
            return {**constraint, "avoid": [*constraint["avoid"], *without_criu]}
    return task.migration_constraint or None


def checkpoint() -> Action:
    """Return the action that asks a task's node to take a checkpoint now."""

    def run(changes: JobChangeSet, task: Task) -> None:
        assert task.attempt
        changes.agent_messages.append(
            (task.job_id, {"type": "checkpoint", "attempt": task.attempt.pk})
        )
        changes.add_event(task, "checkpoint", "Asked for a checkpoint")

    def applies(changes: JobChangeSet, task: Task) -> bool:
        if task.job.het_offset:  # Only the first component has the script.
            return False
        if task.attempt and not checkpointing_of(task.attempt, changes.config):
            message = f"job {task.job_id} takes no checkpoints: submit it with --checkpoint"
            raise RequestError(ErrorCode.UNSUPPORTED, message, str(task.job_id))
        return True

    return Action(frozenset({State.STARTING, State.RUNNING}), run, "not running", applies)


def move(
    changes: JobChangeSet, task: Task, reason: str, avoid: Sequence[str], to: Sequence[str] = ()
) -> None:
    """Stop a task, after a checkpoint if it takes any, and requeue it for other nodes."""
    task.migration_constraint = {"avoid": list(avoid), "to": list(to)}
    changes.add_event(task, "migrating", reason)
    control.stop(changes, task, "requeue", reason)


def migrate(to: Sequence[str] = (), *, force: bool = False, off: Sequence[str] = ()) -> Action:
    """Return the action that moves running tasks to the nodes `to`, or to any other nodes.

    A task is moved only if suitable nodes are in service. `force` also moves a job that is not
    rerunnable. `off` names nodes that are being drained: then only the tasks on those nodes are
    moved, even if they have nowhere to go yet.
    """

    @cache
    def idle_nodes_in_service(config: ClusterConfig) -> Snapshot:
        return Snapshot(ResourceMap(config.cluster), planner_input.available_nodes())

    def nodes_to_leave(task: Task) -> list[str]:
        names = task.attempt.node_names if task.attempt else []
        return [name for name in names if name not in to and (name in off or not off)]

    def has_destination(task: Task, config: ClusterConfig) -> bool:
        moved = copy.copy(task)
        moved.migration_constraint = {"avoid": nodes_to_leave(task), "to": list(to)}
        job_class = planner_input.to_job_class(task.job, config, constraint_of(moved, config))
        return bool(idle_nodes_in_service(config).usable(job_class.resolved))

    def run(changes: JobChangeSet, task: Task) -> None:
        avoid = nodes_to_leave(task)
        where = f" to {hostlist.fold(to)}" if to else ""
        move(changes, task, f"Moved from {hostlist.fold(avoid)}{where}", avoid, to)

    def applies(changes: JobChangeSet, task: Task) -> bool:
        job = task.job

        def error(text: str, error_code: ErrorCode = ErrorCode.UNSUPPORTED) -> RequestError:
            return RequestError(error_code, f"job {job.id} {text}", str(job.id))

        _check_nodes_exist(to, changes.config)
        if not nodes_to_leave(task):
            return False
        control.check_not_suspended_by_admin(changes, task)
        if job.spec.interactive:
            raise error("is interactive, and cannot be moved")
        if not (force or job.spec.rerunnable):
            raise error("is not rerunnable; force the move to run it again all the same")
        if not off and not has_destination(task, changes.config):
            problem = f"cannot run on {hostlist.fold(to)}" if to else "has no other node to go to"
            raise error(f"{problem} now, so it was left running", ErrorCode.HOST)
        return True

    if off:
        otherwise = ""
    elif to:
        otherwise = f"not running, or is on {hostlist.fold(to)} already"
    else:
        otherwise = "not running"
    return Action(ACTIVE - {State.EXITING}, run, otherwise, applies)


def _check_nodes_exist(names: Sequence[str], config: ClusterConfig) -> None:
    known = [node.name for node in config.nodes.values()]
    if unknown := set(names) - set(known):
        name = min(unknown)
        message = f"there is no node {excerpt(name)}{did_you_mean(name, known)}"
        raise RequestError(ErrorCode.HOST, message, name)
