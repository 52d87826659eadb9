"""Checkpoints, and moving a running task to other nodes.

A task that is moved gets a *migration_constraint*: the nodes that it is to `avoid`, or those that it is to go
`to`. The migration_constraint lapses at `until`, so that no task waits for ever on account of one.
"""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

from scheduling import planner_input
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError, excerpt, suggestion
from scheduling.core.states import ACTIVE, State
from scheduling.dialects import checkpointing, hostlist
from scheduling.lifecycle import control
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.lifecycle.control import Action
from scheduling.models import Attempt, Task
from scheduling.planner.resource_map import ResourceMap
from scheduling.planner.search import Snapshot


def checkpointing_of(attempt: Attempt, config: ClusterConfig) -> checkpointing.Chosen | None:
    queue = config.queues.get(attempt.queue)
    offer = (queue.checkpoint, queue.checkpoint_interval_seconds) if queue else ("", None)
    chosen = checkpointing.choose(attempt.job.spec, *offer)
    return None if chosen and chosen.method == "criu" and len(attempt.placement) > 1 else chosen


def constraint_of(task: Task, config: ClusterConfig) -> dict[str, Any] | None:
    """A task's migration_constraint, which for a checkpoint of CRIU's also leaves out the nodes without it."""
    if task.checkpoint:
        queue = config.queues[config.queue_names[task.job.queue_id]]
        chosen = checkpointing.choose(task.job.spec, queue.checkpoint, None)
        unable = [host.name for host in config.cluster.hosts if not host.facts["criu"]]
        if chosen and chosen.method == "criu" and unable:
            migration_constraint = task.migration_constraint or {"avoid": [], "to": []}
            return {**migration_constraint, "avoid": [*migration_constraint["avoid"], *unable]}
    return task.migration_constraint or None


def checkpoint() -> Action:
    def run(changes: JobChangeSet, task: Task) -> None:
        assert task.attempt
        changes.orders.append((task.job_id, {"type": "checkpoint", "attempt": task.attempt.pk}))
        changes.add_event(task, "checkpoint", "Asked for a checkpoint")

    def applies(changes: JobChangeSet, task: Task) -> bool:
        if task.attempt and not checkpointing_of(task.attempt, changes.config):
            message = f"job {task.job_id} takes no checkpoints: submit it with --checkpoint"
            raise RequestError(ErrorCode.UNSUPPORTED, message, str(task.job_id))
        return True

    return Action(frozenset({State.STARTING, State.RUNNING}), run, "not running", applies)


def move(
    changes: JobChangeSet, task: Task, why: str, avoid: Sequence[str], to: Sequence[str] = ()
) -> None:
    """Have it checkpointed if it can be, stopped, and started again."""
    task.migration_constraint = {"avoid": list(avoid), "to": list(to)}
    changes.add_event(task, "migrating", why)
    control.stop(changes, task, "requeue", why)


def migrate(to: Sequence[str] = (), *, force: bool = False, off: Sequence[str] = ()) -> Action:
    """With `off`, only tasks on those nodes, which take no more jobs: such a task may wait."""

    @cache
    def in_service(config: ClusterConfig) -> Snapshot:
        return Snapshot(ResourceMap(config.cluster), planner_input.available_nodes())

    def leaves(task: Task) -> list[str]:
        names = task.attempt.node_names if task.attempt else []
        return [name for name in names if name not in to and (name in off or not off)]

    def run(changes: JobChangeSet, task: Task) -> None:
        where = f" to {hostlist.fold(to)}" if to else ""
        move(changes, task, f"Moved from {hostlist.fold(leaves(task))}{where}", leaves(task), to)

    def applies(changes: JobChangeSet, task: Task) -> bool:
        job, config = task.job, changes.config

        def refusal(text: str, error_code: ErrorCode = ErrorCode.UNSUPPORTED) -> RequestError:
            return RequestError(error_code, f"job {job.id} {text}", str(job.id))

        names = [node.name for node in config.nodes.values()]
        for name in set(to) - set(names):
            message = f"there is no node {excerpt(name)}{suggestion(name, names)}"
            raise RequestError(ErrorCode.HOST, message, name)
        if not leaves(task):
            return False
        control.check_not_suspended_by_admin(changes, task)
        if job.spec.interactive:
            raise refusal("is interactive, and cannot be moved")
        if not (force or job.spec.rerunnable):
            raise refusal("is not rerunnable; force the move to run it again all the same")
        if not off:
            (trial := copy.copy(task)).migration_constraint = {
                "avoid": leaves(task),
                "to": list(to),
            }
            kind = planner_input.to_job_class(job, config, constraint_of(trial, config))
            if not in_service(config).usable(kind.resolved):
                where = f"cannot run on {hostlist.fold(to)}" if to else "has no other node to go to"
                raise refusal(f"{where} now, so it was left running", ErrorCode.HOST)
        return True

    otherwise = "" if off else "not running" + f", or is on {hostlist.fold(to)} already" * bool(to)
    return Action(ACTIVE - {State.EXITING}, run, otherwise, applies)
