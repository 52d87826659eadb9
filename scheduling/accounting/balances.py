"""Allocation balances: the hours that each project has been granted, less what it was charged.

A day's charge comes out of the allocations that cover that day, starting with the first to end.
Reserved charges are not deducted here: see reservation_charges.py and planner/limits.py.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date
from operator import attrgetter
from typing import NamedTuple

from django.db.models import Sum

from scheduling.core.charging import Cost
from scheduling.models import Allocation, Project, Usage
from scheduling.planner.cluster import UNLIMITED


class DayCharge(NamedTuple):
    """What a project is charged for one day."""

    project: str
    day: date
    cost: Cost


def by_project(
    today: date, only: Project | None = None, extra: Iterable[DayCharge] = ()
) -> dict[str, Cost]:
    """Return what is left of today's allocations, for each project that has ever had one.

    The result is by project name. `extra` has charges that are not in the ledger, but are to be
    counted as if they were.
    """
    allocations = defaultdict(list)
    for allocation in (only.allocations if only else Allocation.objects).select_related("project"):
        allocations[allocation.project].append(allocation)
    names = {project.pk: project.name for project in allocations}
    charges = defaultdict[str, list[DayCharge]](list)
    rows = Usage.objects.filter(project__in=allocations).values_list("project", "day")
    sums = rows.annotate(Sum("core_seconds"), Sum("gpu_seconds")).order_by("day")
    for project_id, day, core_seconds, gpu_seconds in sums:
        name = names[project_id]
        charges[name].append(DayCharge(name, day, Cost(core_seconds, gpu_seconds)))
    for each in extra:
        charges[each.project].append(each)
    return {
        project.name: _project_balance(its_allocations, charges[project.name], today)
        for project, its_allocations in allocations.items()
    }


def _project_balance(allocations: list[Allocation], charges: list[DayCharge], today: date) -> Cost:
    allocations = sorted(allocations, key=lambda allocation: allocation.ends_on or date.max)
    charges = sorted(charges, key=attrgetter("day"))
    core_hours = {allocation: allocation.core_hours for allocation in allocations}
    gpu_hours = {allocation: allocation.gpu_hours for allocation in allocations}
    core_charges = [(each.day, each.cost.core_seconds) for each in charges]
    gpu_charges = [(each.day, each.cost.gpu_seconds) for each in charges]
    return Cost(
        core_seconds=_seconds_left(core_hours, core_charges, today),
        gpu_seconds=_seconds_left(gpu_hours, gpu_charges, today),
    )


def _seconds_left(
    granted_hours: Mapping[Allocation, int | None], charges: list[tuple[date, int]], today: date
) -> int:
    """Take each day's charge out of the allocations that cover the day, and sum today's.

    The allocations are used up in the order given, and only the last of them is overdrawn. None
    stands for unlimited hours.
    """
    left = {
        allocation: UNLIMITED if hours is None else hours * 3600
        for allocation, hours in granted_hours.items()
    }
    for day, seconds in charges:
        covering = [allocation for allocation in left if allocation.covers(day)]
        for allocation in covering:
            is_last = allocation is covering[-1]
            taken = seconds if is_last else min(seconds, max(left[allocation], 0))
            left[allocation] -= taken
            seconds -= taken
    return int(sum(seconds for allocation, seconds in left.items() if allocation.covers(today)))
