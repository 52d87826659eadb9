"""Whether limits, a lead's caps and the project's allocation let a job start."""

from collections.abc import Mapping, Set
from itertools import accumulate
from typing import NamedTuple

from scheduling.core import units
from scheduling.planner.backlog import Kind
from scheduling.planner.cluster import BOUNDLESS, FOR_EVER, Owner, Scope
from scheduling.planner.resource_map import Board, set_aside

# For each project that has an allocation: core-seconds and GPU-seconds, less what has been charged.
Balances = Mapping[str, tuple[int, int]]


class Members(NamedTuple):
    spent: Mapping[Owner, int] = {}  # Core-seconds charged in the current allocation period.
    removed: Set[Owner] = frozenset()


NO_MEMBERS = Members()


class Reason(NamedTuple):
    code: str
    text: str
    until: str = ""  # What someone must do first, if no other job's end would let it start.


class Allowance(NamedTuple):
    cores: int = BOUNDLESS  # The most that one more job may have.
    reason: Reason | None = None  # Why this one may not start.
    scope: Scope | None = None
    gpus: int = BOUNDLESS  # As `cores`.


def allowance(
    board: Board,
    balances: Balances,
    members: Members,
    kind: Kind,
    queue: str,
    size: tuple[int, int],
    now: int,
) -> Allowance:
    """For a job of `size`, in cores and GPUs, that would start now."""
    owner, reservation, (cores, gpus) = kind.owner, kind.need.demand.reservation, size
    if owner in members.removed:
        text = f"Its owner is no longer a member of the project {owner.project}"
        return Allowance(0, Reason("membership", text))
    most = most_gpus = BOUNDLESS
    for scope in (scopes := board.cluster.scopes(owner, queue)):
        rule, used = scope.rule, board.use.get(scope, (0, 0, 0))
        if board.cluster.paid_reservations:
            idle = reserved_under(board, scope, now, now + kind.seconds, but=reservation)
            used = used[0], used[1] + idle[0], used[2] + idle[1]
        caps = {"running job": rule.jobs, "core": rule.cores, "GPU": rule.gpus}
        for (noun, cap), has, wanted in zip(caps.items(), used, (1, cores, gpus), strict=True):
            if wanted and has + wanted > cap:
                text = f"It would pass the {rule.noun} of {units.counted(cap, noun)} {scope}"
                return Allowance(0, Reason(f"{noun.split()[-1].lower()}_limit", text), scope)
        most, most_gpus = min(most, rule.cores - used[1]), min(most_gpus, rule.gpus - used[2])
    project, seconds = owner.project, max(set_aside(1, 0, kind.seconds)[1], 1)
    if (balance := balances.get(project)) and not board.cluster.is_prepaid(project, reservation):
        held, cost = board.use.get(project, (0, 0, 0))[1:], (cores * seconds, gpus * seconds)
        for noun, total, aside, wanted in zip(("core", "GPU"), balance, held, cost, strict=True):
            if wanted and wanted > total - aside:
                text = f"It needs {hours(wanted)} {noun}-hours, and the allocation of {project}"
                return _too_few_hours(kind, text, wanted > total, f"{project} has more hours")
        most = min(most, (balance[0] - held[0]) // seconds)
        most_gpus = min(most_gpus, (balance[1] - held[1]) // seconds)
    for scope in (each for each in scopes if each.rule.core_seconds < BOUNDLESS):
        cap, wanted = scope.rule.core_seconds, cores * seconds
        total, aside = cap - members.spent.get(owner, 0), board.use.get(owner, (0, 0, 0))[1]
        if wanted > total - aside:
            text = (
                f"It needs {hours(wanted)} core-hours, and the lead's cap of {hours(cap)} {scope}"
            )
            return _too_few_hours(kind, text, wanted > total, "the lead raises your cap")
        most = min(most, (total - aside) // seconds)
    cores_each, _, gpus_each = kind.need.pieces[0][:3]
    if kind.need.demand.slots and gpus_each:
        most = min(most, most_gpus // gpus_each * cores_each)
    return Allowance(most, gpus=max(most_gpus, 0))


def _too_few_hours(kind: Kind, text: str, is_over_all: bool, remedy: str) -> Allowance:
    text += " has too few left" if is_over_all else " is set aside for other jobs"
    if kind.seconds >= FOR_EVER:
        text += ". A day is set aside for a job with no walltime"
        remedy = f"it has a walltime, or {remedy}"
    return Allowance(0, Reason("allocation", text, remedy if is_over_all else ""))


def reserved_under(
    board: Board, scope: Scope, start: int, end: int, but: str = ""
) -> tuple[int, int]:
    """The cores and GPUs that leads' reservations hold under a limit, at some time in a period.

    What the limit's own jobs have in them is left out, since it is counted as theirs.
    """
    cluster, changes = board.cluster, list[tuple[int, int, int]]()
    for name, window in cluster.paid_reservations.items():
        assert window.payer
        if name != but and scope in cluster.scopes(window.payer, window.queue):
            _, cores, gpus = board.use.get((scope, name), (0, 0, 0))
            cores, gpus = max(window.cores - cores, 0), max(window.gpus - gpus, 0)
            for opens, closes in window.times:
                if opens < end and start < closes:
                    changes += [(opens, cores, gpus), (closes, -cores, -gpus)]
    changes.sort()
    cores, gpus = (max(accumulate((c[n] for c in changes), initial=0)) for n in (1, 2))
    return cores, gpus


def over_alone(scope: Scope, cores: int, gpus: int, seconds: int) -> str:
    """Why a job could not start under a limit even if nothing else had run."""
    rule = scope.rule
    caps = {"running job": rule.jobs, "core": rule.cores, "GPU": rule.gpus}
    for (noun, cap), wanted in zip(caps.items(), (1, cores, gpus), strict=True):
        if wanted > cap:
            return f"the job alone is over the {rule.noun} of {units.counted(cap, noun)} {scope}"
    if (wanted := set_aside(cores, gpus, seconds)[1]) > rule.core_seconds:
        over = f"over the {rule.noun} of {hours(rule.core_seconds)} {scope}"
        return f"the job alone needs {hours(wanted)} core-hours, {over}; ask for less walltime"
    return ""


def hours(seconds: int) -> str:
    return f"{seconds / 3600:,.2f}".rstrip("0").rstrip(".")
