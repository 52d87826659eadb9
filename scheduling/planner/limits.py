"""Whether limits and the project's allocation let a job start."""

from collections.abc import Mapping
from typing import NamedTuple

from scheduling import units
from scheduling.planner.backlog import Kind
from scheduling.planner.board import Board, set_aside
from scheduling.planner.cluster import BOUNDLESS, Scope

# For each project that has an allocation: core-seconds and GPU-seconds, less what has been charged.
Balances = Mapping[str, tuple[int, int]]


class Reason(NamedTuple):
    code: str
    text: str


class Allowance(NamedTuple):
    cores: int = BOUNDLESS  # The most that one more job may have.
    reason: Reason | None = None  # Why this one may not start.
    scope: Scope | None = None


def allowance(
    board: Board, balances: Balances, kind: Kind, queue: str, cores: int, gpus: int
) -> Allowance:
    most = most_gpus = BOUNDLESS
    for scope in board.cluster.scopes(kind.owner, queue):
        rule, used = scope.rule, board.use.get(scope, (0, 0, 0))
        caps = {"running job": rule.jobs, "core": rule.cores, "GPU": rule.gpus}
        for (noun, cap), has, wanted in zip(caps.items(), used, (1, cores, gpus), strict=True):
            if wanted and has + wanted > cap:
                text = f"It would pass the limit of {units.counted(cap, noun)} {scope}"
                return Allowance(0, Reason(f"{noun.split()[-1].lower()}_limit", text), scope)
        most, most_gpus = min(most, rule.cores - used[1]), min(most_gpus, rule.gpus - used[2])
    project = kind.owner.project
    if balance := balances.get(project):
        held, cost = board.use.get(project, (0, 0, 0))[1:], set_aside(cores, gpus, kind.seconds)[1:]
        for noun, total, aside, wanted in zip(("core", "GPU"), balance, held, cost, strict=True):
            if wanted and wanted > total - aside:
                text = f"It needs {_hours(wanted)} {noun}-hours, and the allocation of {project}"
                text += " has too few left" if wanted > total else " is set aside for other jobs"
                return Allowance(0, Reason("allocation", text))
        most = min(most, (balance[0] - held[0]) * cores // cost[0])
        most_gpus = min(most_gpus, (balance[1] - held[1]) * cores // cost[0])
    cores_each, _, gpus_each = kind.need.pieces[0][:3]
    if kind.need.demand.slots and gpus_each:
        most = min(most, most_gpus // gpus_each * cores_each)
    return Allowance(most)


def _hours(seconds: int) -> str:
    return f"{seconds / 3600:,.2f}".rstrip("0").rstrip(".")
