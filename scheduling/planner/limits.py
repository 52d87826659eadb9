"""Enforces limits, leads' caps and allocations on a job that is about to start.

The types of limit are listed in core/limit_types.py, and the charge is in core/charging.py.
"""

from collections.abc import Sequence
from itertools import accumulate, product
from typing import NamedTuple

from scheduling.core import charging
from scheduling.core.charging import COST_UNITS, NO_COST, Cost, Rate
from scheduling.core.limit_types import NO_AMOUNTS, NO_USAGE, LimitType, LimitUsage, NamedAmounts
from scheduling.core.size import Size
from scheduling.core.wait_reasons import Reason, WaitReason, limit_code
from scheduling.planner import placement_limits
from scheduling.planner.backlog import JobClass
from scheduling.planner.bounds import smallest_size
from scheduling.planner.budgets import Budgets
from scheduling.planner.cluster import CPUS, GPUS, INFINITE_SECONDS, MEM, UNLIMITED, Cluster, Scope
from scheduling.planner.matching import CandidateQueue, ResolvedRequest
from scheduling.planner.resource_map import ResourceMap, seconds_to_cover

_UNLIMITED_BUDGET = Cost(UNLIMITED, UNLIMITED)


class Allowance(NamedTuple):
    """Either why a job may not start, or how much larger it could be and still start."""

    reason: Reason | None = None
    scope: Scope | None = None  # The limit that the reason is about, if any.
    limit_type: LimitType | None = None  # Which of that limit's caps.
    headroom: Sequence[tuple[LimitType, int]] = ()  # What is left under each of its limits.
    budget: Cost = _UNLIMITED_BUDGET  # What is left of its allocation and its owner's cap.
    seconds: int = 0  # The running time that the budget must cover.
    charge_factor: float = 1  # That of its QOS.

    def permits(self, size: Size, rate: Rate) -> bool:
        """Tell whether the job could start at that size and rate."""
        wanted = LimitUsage.of_job(size)
        if any(each.amount_in(wanted) > max(left, 0) for each, left in self.headroom):
            return False
        cost = charging.cost(rate.times(self.charge_factor), self.seconds)
        return all(amount <= max(left, 0) for amount, left in zip(cost, self.budget, strict=True))

    def max_slots(self, slot: Size) -> int:
        """Return how many slots of that size the limits leave the job, whatever they cost."""
        per_slot = LimitUsage(0, *slot)
        pairs = [(left, each.amount_in(per_slot)) for each, left in self.headroom]
        return min((left // amount for left, amount in pairs if amount), default=UNLIMITED)


NO_LIMITS = Allowance()


def allowance(
    resource_map: ResourceMap,
    budgets: Budgets,
    job_class: JobClass,
    queue: str,
    size: Size,
    rate: Rate,
    now: int,
    named: NamedAmounts = NO_AMOUNTS,
) -> Allowance:
    """Check a job that would start now, at that size and rate and in that queue."""
    cluster, owner = resource_map.cluster, job_class.owner
    if owner in budgets.non_members:
        text = f"Its owner is no longer a member of the project {owner.project}"
        return Allowance(Reason(WaitReason.NOT_A_MEMBER, text))

    scopes = cluster.scopes(owner, queue, job_class.resolved.request.qos)
    reservation = job_class.resolved.request.reservation
    wanted = LimitUsage.of_job(size, named)
    headroom = []
    for scope in scopes:
        used = resource_map.usage.get(scope, NO_USAGE)
        idle = NO_USAGE
        if cluster.paid_reservations_under(scope):
            end = now + job_class.seconds
            idle = reserved_under(resource_map, scope, now, end, except_for=reservation)
        for limit_type, cap in scope.rule.running_caps:
            left = cap - limit_type.amount_in(used) - limit_type.amount_in(idle)
            if limit_type.amount_in(wanted) > max(left, 0):
                return _at_limit(scope, limit_type)
            headroom.append((limit_type, left))

    seconds = max(seconds_to_cover(job_class.seconds), 1)
    factor = cluster.charge_factor(job_class.resolved.request.qos)
    budget = _remaining_budget(
        resource_map, budgets, job_class, scopes, charging.cost(rate.times(factor), seconds)
    )
    if isinstance(budget, Reason):
        return Allowance(budget)
    return Allowance(headroom=headroom, budget=budget, seconds=seconds, charge_factor=factor)


def _at_limit(scope: Scope, limit_type: LimitType) -> Allowance:
    rule = scope.rule
    code = limit_code(limit_type.wait_reason, rule.per, is_of_qos=bool(rule.qos))
    text = f"It would pass {scope.describe_cap(limit_type)}"
    if rule.per == "job":  # No other job's end makes room under it.
        return Allowance(Reason(code, text, "it asks for less, or the limit is raised"))
    return Allowance(Reason(code, text), scope, limit_type)


def _remaining_budget(
    resource_map: ResourceMap,
    budgets: Budgets,
    job_class: JobClass,
    scopes: list[Scope],
    cost: Cost,
) -> Cost | Reason:
    """Return what the job's owner may still spend, or why that does not cover the cost."""
    owner, project = job_class.owner, job_class.owner.project
    budget = _UNLIMITED_BUDGET
    is_prepaid = resource_map.cluster.is_prepaid(project, job_class.resolved.request.reservation)
    if project in budgets.balances and not is_prepaid:
        balance = budgets.balances[project]
        budget = balance.minus(resource_map.reserved_charges.get(project, NO_COST))
        for unit, wanted, total, left in zip(COST_UNITS, cost, balance, budget, strict=True):
            if wanted > max(left, 0):
                text = f"It needs {hours(wanted)} {unit}-hours, and the allocation of {project}"
                return _too_few_hours(job_class, text, wanted > total, f"{project} has more hours")
    for scope in scopes:
        cap, wanted = scope.rule.core_seconds, cost.core_seconds
        if cap < UNLIMITED:
            total = cap - budgets.spent.get(owner, 0)
            left = total - resource_map.reserved_charges.get(owner, NO_COST).core_seconds
            if wanted > left:
                text = f"It needs {hours(wanted)} core-hours, and the lead's cap of {hours(cap)}"
                remedy = "the lead raises your cap"
                return _too_few_hours(job_class, f"{text} {scope}", wanted > total, remedy)
            budget = budget._replace(core_seconds=min(budget.core_seconds, left))
    return budget


def _too_few_hours(job_class: JobClass, text: str, is_over_total: bool, remedy: str) -> Reason:
    text += " has too few left" if is_over_total else " is set aside for other jobs"
    if job_class.seconds >= INFINITE_SECONDS:
        text += ". A day is set aside for a job with no walltime"
        remedy = f"it has a walltime, or {remedy}"
    return Reason(WaitReason.ALLOCATION, text, remedy if is_over_total else "")


def reserved_under(
    resource_map: ResourceMap, scope: Scope, start: int, end: int, except_for: str = ""
) -> LimitUsage:
    """Return the most that leads' reservations hold under a limit at any time in a period.

    What the limit's own jobs hold inside those reservations is left out, since the jobs count.
    """
    changes: list[tuple[int, Size]] = []
    for name, reservation in resource_map.cluster.paid_reservations_under(scope).items():
        if name == except_for:
            continue
        used = resource_map.usage.get((scope, name), NO_USAGE)
        idle = Size(
            max(reservation.total[CPUS] - used.cores, 0),
            max(reservation.total[MEM] - used.mem_bytes, 0),
            max(reservation.total[GPUS] - used.gpus, 0),
        )
        released = Size(*(-amount for amount in idle))
        for opens, closes in reservation.times:
            if opens < end and start < closes:
                changes += [(opens, idle), (closes, released)]
    by_resource = zip(*(change for _, change in sorted(changes)), strict=True)
    most = [max(accumulate(amounts, initial=0)) for amounts in by_resource]
    return LimitUsage(0, *Size(*most)) if most else NO_USAGE


def explain_over_caps(
    cluster: Cluster, resolved: ResolvedRequest, candidate: CandidateQueue, scopes: Sequence[Scope]
) -> str:
    """Say which cap on resources a job would pass even if nothing else ran, or return ""."""
    if not (caps := [cap for scope in scopes for cap in scope.rule.running_caps]):
        return ""
    named = placement_limits.requested_amounts(cluster, resolved)
    usages = [LimitUsage.of_job(smallest_size(cluster, resolved, candidate), named)]
    if headroom := placement_limits.relevant(resolved, caps):
        candidate = candidate._replace(headroom=headroom)
        if over := placement_limits.usage_if_over(cluster, resolved, candidate):
            usages.append(over)
    for usage, scope in product(usages, scopes):
        for limit_type, cap in scope.rule.running_caps:
            if limit_type.amount_in(usage) > cap:
                return f"the job alone is over {scope.describe_cap(limit_type)}"
    return ""


def explain_over_limit(scope: Scope, rate: Rate, walltime_seconds: int) -> str:
    """Say why a job would pass a cap on hours even if nothing else had run, or return ""."""
    rule = scope.rule
    wanted = charging.cost(rate, seconds_to_cover(walltime_seconds)).core_seconds
    if wanted > rule.core_seconds:
        over = f"over the {rule.noun} of {hours(rule.core_seconds)} {scope}"
        return f"the job alone needs {hours(wanted)} core-hours, {over}; ask for less walltime"
    return ""


def hours(seconds: int) -> str:
    """Format seconds as hours, with two decimals at most."""
    return f"{seconds / 3600:,.2f}".rstrip("0").rstrip(".")
