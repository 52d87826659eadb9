"""Whether limits, a lead's caps and the project's allocation let a job start."""

from collections.abc import Mapping, Set
from itertools import accumulate
from typing import NamedTuple

from scheduling.core import units
from scheduling.planner.backlog import JobClass
from scheduling.planner.cluster import INFINITE_SECONDS, UNLIMITED, Owner, Scope
from scheduling.planner.resource_map import ResourceMap, reserved_charge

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
    cores: int = UNLIMITED  # The most that one more job may have.
    reason: Reason | None = None  # Why this one may not start.
    scope: Scope | None = None
    gpus: int = UNLIMITED  # As `cores`.


def allowance(
    resource_map: ResourceMap,
    balances: Balances,
    members: Members,
    job_class: JobClass,
    queue: str,
    size: tuple[int, int],
    now: int,
) -> Allowance:
    """For a job of `size`, in cores and GPUs, that would start now."""
    owner, reservation, (cores, gpus) = (
        job_class.owner,
        job_class.resolved.request.reservation,
        size,
    )
    if owner in members.removed:
        text = f"Its owner is no longer a member of the project {owner.project}"
        return Allowance(0, Reason("membership", text))
    most = most_gpus = UNLIMITED
    for scope in (scopes := resource_map.cluster.scopes(owner, queue)):
        rule, used = scope.rule, resource_map.use.get(scope, (0, 0, 0))
        if resource_map.cluster.paid_reservations:
            idle = reserved_under(
                resource_map, scope, now, now + job_class.seconds, but=reservation
            )
            used = used[0], used[1] + idle[0], used[2] + idle[1]
        caps = {"running job": rule.jobs, "core": rule.cores, "GPU": rule.gpus}
        for (noun, cap), has, wanted in zip(caps.items(), used, (1, cores, gpus), strict=True):
            if wanted and has + wanted > cap:
                text = f"It would pass the {rule.noun} of {units.counted(cap, noun)} {scope}"
                return Allowance(0, Reason(f"{noun.split()[-1].lower()}_limit", text), scope)
        most, most_gpus = min(most, rule.cores - used[1]), min(most_gpus, rule.gpus - used[2])
    project, seconds = owner.project, max(reserved_charge(1, 0, job_class.seconds)[1], 1)
    if (balance := balances.get(project)) and not resource_map.cluster.is_prepaid(
        project, reservation
    ):
        held, cost = resource_map.use.get(project, (0, 0, 0))[1:], (cores * seconds, gpus * seconds)
        for noun, total, aside, wanted in zip(("core", "GPU"), balance, held, cost, strict=True):
            if wanted and wanted > total - aside:
                text = f"It needs {hours(wanted)} {noun}-hours, and the allocation of {project}"
                return _too_few_hours(job_class, text, wanted > total, f"{project} has more hours")
        most = min(most, (balance[0] - held[0]) // seconds)
        most_gpus = min(most_gpus, (balance[1] - held[1]) // seconds)
    for scope in (each for each in scopes if each.rule.core_seconds < UNLIMITED):
        cap, wanted = scope.rule.core_seconds, cores * seconds
        total, aside = cap - members.spent.get(owner, 0), resource_map.use.get(owner, (0, 0, 0))[1]
        if wanted > total - aside:
            text = (
                f"It needs {hours(wanted)} core-hours, and the lead's cap of {hours(cap)} {scope}"
            )
            return _too_few_hours(job_class, text, wanted > total, "the lead raises your cap")
        most = min(most, (total - aside) // seconds)
    cores_each, _, gpus_each = job_class.resolved.chunks[0][:3]
    if job_class.resolved.request.slots and gpus_each:
        most = min(most, most_gpus // gpus_each * cores_each)
    return Allowance(most, gpus=max(most_gpus, 0))


def _too_few_hours(job_class: JobClass, text: str, is_over_all: bool, remedy: str) -> Allowance:
    text += " has too few left" if is_over_all else " is set aside for other jobs"
    if job_class.seconds >= INFINITE_SECONDS:
        text += ". A day is set aside for a job with no walltime"
        remedy = f"it has a walltime, or {remedy}"
    return Allowance(0, Reason("allocation", text, remedy if is_over_all else ""))


def reserved_under(
    resource_map: ResourceMap, scope: Scope, start: int, end: int, but: str = ""
) -> tuple[int, int]:
    """The cores and GPUs that leads' reservations hold under a limit, at some time in a period.

    What the limit's own jobs have in them is left out, since it is counted as theirs.
    """
    cluster, changes = resource_map.cluster, list[tuple[int, int, int]]()
    for name, advance_reservation in cluster.paid_reservations.items():
        assert advance_reservation.payer
        if name != but and scope in cluster.scopes(
            advance_reservation.payer, advance_reservation.queue
        ):
            _, cores, gpus = resource_map.use.get((scope, name), (0, 0, 0))
            cores, gpus = (
                max(advance_reservation.cores - cores, 0),
                max(advance_reservation.gpus - gpus, 0),
            )
            for opens, closes in advance_reservation.times:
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
    if (wanted := reserved_charge(cores, gpus, seconds)[1]) > rule.core_seconds:
        over = f"over the {rule.noun} of {hours(rule.core_seconds)} {scope}"
        return f"the job alone needs {hours(wanted)} core-hours, {over}; ask for less walltime"
    return ""


def hours(seconds: int) -> str:
    return f"{seconds / 3600:,.2f}".rstrip("0").rstrip(".")
