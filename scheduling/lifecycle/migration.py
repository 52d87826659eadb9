"""Checkpoints, and moving a running task to other nodes.

A task that is moved gets a *detour*: the nodes that it is to `avoid`, or those that it is to go
`to`. The detour lapses at `until`, so that no task waits for ever on account of one.
"""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

from scheduling import planner_input
from scheduling.config.cluster_config import SiteView
from scheduling.core.errors import Fault, Refusal, excerpt, suggestion
from scheduling.core.states import ACTIVE, State
from scheduling.dialects import checkpointing, hostlist
from scheduling.lifecycle import control
from scheduling.lifecycle.change_set import Batch
from scheduling.lifecycle.control import Action
from scheduling.models import Attempt, Task
from scheduling.planner.resource_map import Board
from scheduling.planner.search import Snapshot


def checkpointing_of(attempt: Attempt, view: SiteView) -> checkpointing.Chosen | None:
    queue = view.queues.get(attempt.queue)
    offer = (queue.checkpoint, queue.checkpoint_interval_seconds) if queue else ("", None)
    chosen = checkpointing.choose(attempt.job.spec, *offer)
    return None if chosen and chosen.method == "criu" and len(attempt.placement) > 1 else chosen


def way_of(task: Task, view: SiteView) -> dict[str, Any] | None:
    """A task's detour, which for a checkpoint of CRIU's also leaves out the nodes without it."""
    if task.checkpoint:
        queue = view.queues[view.queue_names[task.job.queue_id]]
        chosen = checkpointing.choose(task.job.spec, queue.checkpoint, None)
        unable = [host.name for host in view.cluster.hosts if not host.facts["criu"]]
        if chosen and chosen.method == "criu" and unable:
            detour = task.detour or {"avoid": [], "to": []}
            return {**detour, "avoid": [*detour["avoid"], *unable]}
    return task.detour or None


def checkpoint() -> Action:
    def run(batch: Batch, task: Task) -> None:
        assert task.attempt
        batch.orders.append((task.job_id, {"type": "checkpoint", "attempt": task.attempt.pk}))
        batch.note(task, "checkpoint", "Asked for a checkpoint")

    def applies(batch: Batch, task: Task) -> bool:
        if task.attempt and not checkpointing_of(task.attempt, batch.view):
            message = f"job {task.job_id} takes no checkpoints: submit it with --checkpoint"
            raise Refusal(Fault.UNSUPPORTED, message, str(task.job_id))
        return True

    return Action(frozenset({State.STARTING, State.RUNNING}), run, "not running", applies)


def move(batch: Batch, task: Task, why: str, avoid: Sequence[str], to: Sequence[str] = ()) -> None:
    """Have it checkpointed if it can be, stopped, and started again."""
    task.detour = {"avoid": list(avoid), "to": list(to)}
    batch.note(task, "migrating", why)
    control.stop(batch, task, "requeue", why)


def migrate(to: Sequence[str] = (), *, force: bool = False, off: Sequence[str] = ()) -> Action:
    """With `off`, only tasks on those nodes, which take no more jobs: such a task may wait."""

    @cache
    def in_service(view: SiteView) -> Snapshot:
        return Snapshot(Board(view.cluster), planner_input.available_nodes())

    def leaves(task: Task) -> list[str]:
        names = task.attempt.node_names if task.attempt else []
        return [name for name in names if name not in to and (name in off or not off)]

    def run(batch: Batch, task: Task) -> None:
        where = f" to {hostlist.fold(to)}" if to else ""
        move(batch, task, f"Moved from {hostlist.fold(leaves(task))}{where}", leaves(task), to)

    def applies(batch: Batch, task: Task) -> bool:
        job, view = task.job, batch.view

        def refusal(text: str, fault: Fault = Fault.UNSUPPORTED) -> Refusal:
            return Refusal(fault, f"job {job.id} {text}", str(job.id))

        names = [node.name for node in view.nodes.values()]
        for name in set(to) - set(names):
            message = f"there is no node {excerpt(name)}{suggestion(name, names)}"
            raise Refusal(Fault.HOST, message, name)
        if not leaves(task):
            return False
        control.check_not_suspended_by_admin(batch, task)
        if job.spec.interactive:
            raise refusal("is interactive, and cannot be moved")
        if not (force or job.spec.rerunnable):
            raise refusal("is not rerunnable; force the move to run it again all the same")
        if not off:
            (trial := copy.copy(task)).detour = {"avoid": leaves(task), "to": list(to)}
            kind = planner_input.kind_of(job, view, way_of(trial, view))
            if not in_service(view).usable(kind.need):
                where = f"cannot run on {hostlist.fold(to)}" if to else "has no other node to go to"
                raise refusal(f"{where} now, so it was left running", Fault.HOST)
        return True

    otherwise = "" if off else "not running" + f", or is on {hostlist.fold(to)} already" * bool(to)
    return Action(ACTIVE - {State.EXITING}, run, otherwise, applies)
