"""A project's budget and fair share today, as its page and the API show them."""

import math
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Literal, NamedTuple

from django.db.models import Min, QuerySet, Sum
from django.utils import timezone

from scheduling.accounting import (
    balances,
    days,
    fair_share,
    ledger,
    open_attempts,
    reservation_charges,
)
from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import charging
from scheduling.core.charging import NO_COST, Cost
from scheduling.models import Allocation, Project, Usage
from scheduling.planner.cluster import INFINITE_SECONDS
from scheduling.planner.resource_map import seconds_to_cover

PACE_DAYS = 30  # The recent pace of usage is the mean over this many days.
MAX_FORECAST_DAYS = 3650


@dataclass
class Budget:
    """A project's budget for one resource, in core-seconds or in GPU-seconds."""

    allocated: int | None  # None if there is no limit.
    used: int  # Of the allocations that cover today. With no limit, all that was ever charged.
    reserved: int  # For the rest of the running attempts' walltime, and for reservations.
    per_day: float  # The recent pace, including running attempts.
    runs_out_on: date | None  # At that pace. None if that is more than `MAX_FORECAST_DAYS` away.

    @property
    def left(self) -> int | None:
        return None if self.allocated is None else self.allocated - self.used - self.reserved


@dataclass
class BudgetStatus:
    """A project's budgets for cores and for GPUs, and the allocations that they come from."""

    cores: Budget
    gpus: Budget
    allocations: list[Allocation]  # Including past and future ones.
    ends_on: date | None  # The last day of the allocations that cover today.


class _RunningAttempts(NamedTuple):
    """What a project's running attempts add to the figures in the ledger."""

    uncharged: Cost  # For what they have run and are not yet charged for.
    reserved: Cost
    first_day: date  # When the oldest was dispatched, or today if there is none.


def budget_status(project: Project) -> BudgetStatus:
    """Return what the project has been granted, has used and has left, and how long that lasts."""
    today = days.today()
    allocations = list(project.allocations.all())
    current = [allocation for allocation in allocations if allocation.covers(today)]
    balance = balances.by_project(today, project).get(project.name, NO_COST)
    running = _running_attempts(project, today)
    for_reservations = reservation_charges.reserved_charges(today, project)
    reserved = running.reserved.plus(for_reservations.get(project.name, NO_COST))
    usage = Usage.objects.filter(project=project)
    # A project that is younger than `PACE_DAYS` has its pace taken over the days that it has had.
    first_day = min(usage.aggregate(day=Min("day"))["day"] or today, running.first_day)
    pace_days = min((today - first_day).days + 1, PACE_DAYS)
    recent = _total(usage.filter(day__gt=today - timedelta(days=pace_days))).plus(running.uncharged)

    def budget(resource: Literal["core", "gpu"]) -> Budget:
        def seconds(cost: Cost) -> int:
            return cost.core_seconds if resource == "core" else cost.gpu_seconds

        def hours(allocation: Allocation) -> int | None:
            return allocation.core_hours if resource == "core" else allocation.gpu_hours

        pace = max(seconds(recent), 0) / max(pace_days, 1)
        granted = [hours(allocation) for allocation in current]
        if None in granted or all(hours(allocation) is None for allocation in allocations):
            return Budget(None, seconds(_total(usage)), seconds(reserved), pace, runs_out_on=None)
        allocated = sum(filter(None, granted)) * 3600
        runs_out_on = _runs_out_on(seconds(balance.minus(running.uncharged)), pace, today)
        return Budget(allocated, allocated - seconds(balance), seconds(reserved), pace, runs_out_on)

    ends = [allocation.ends_on for allocation in current]
    ends_on = None if None in ends else max(filter(None, ends), default=None)
    return BudgetStatus(budget("core"), budget("gpu"), allocations, ends_on)


def _running_attempts(project: Project, today: date) -> _RunningAttempts:
    now = timezone.now()
    cluster = cluster_config.current().cluster
    uncharged = []
    reserved = NO_COST
    oldest = now
    for attempt in open_attempts.read(project):
        uncharged.append((attempt.rate, ledger.uncharged_seconds(attempt, now)))
        # In the project's own reservation, the reserved charge is the reservation's.
        if not cluster.is_prepaid(project.name, str(attempt.reservation)):
            walltime = attempt.walltime_seconds or INFINITE_SECONDS
            seconds = seconds_to_cover(walltime, attempt.charged_so_far)
            reserved = reserved.plus(charging.cost(attempt.rate, seconds))
        oldest = min(oldest, attempt.dispatched_at)
    first_day = min(today, days.day_at(oldest.timestamp()))
    return _RunningAttempts(charging.total_cost(uncharged), reserved, first_day)


def _total(usage: QuerySet[Usage]) -> Cost:
    sums = usage.aggregate(cores=Sum("core_seconds", default=0), gpus=Sum("gpu_seconds", default=0))
    return Cost(core_seconds=int(sums["cores"]), gpu_seconds=int(sums["gpus"]))


def _runs_out_on(seconds_left: int, seconds_per_day: float, today: date) -> date | None:
    days_left = max(seconds_left, 0) / seconds_per_day if seconds_per_day else math.inf
    return today + timedelta(days=int(days_left)) if days_left < MAX_FORECAST_DAYS else None


@dataclass
class FairShare:
    """How a project's recent usage compares with its share, and its rank among the projects."""

    target: float  # Its fraction of all projects' shares.
    used: float  # Its fraction of all recent usage, which decays by the half-life.
    place: int  # 1 for the project whose jobs go first.
    projects: int  # How many projects there are.

    @property
    def meaning(self) -> str:
        """What the figures mean for the project's waiting jobs, in words for its members."""
        if self.projects == 1:
            return "It is the only project, so fair share only orders its members' jobs."
        if math.isclose(self.used, self.target, rel_tol=0.05):
            usage = "It has lately used about its share"
        elif self.used > self.target:
            usage = "It has lately used more than its share"
        else:
            usage = "It has lately used less than its share"
        ahead = self.place - 1
        behind = self.projects - self.place
        if not ahead:
            return f"{usage}, so when jobs must wait, no other project's go before its own."
        others = "another project" if ahead == 1 else f"{ahead} other projects"
        order = f"the jobs of {others} go before its own"
        if behind:
            order += f", which go before those of {behind} more"
        return f"{usage}. When jobs must wait, {order}. A long wait makes up for that."


def fair_share_status(project: Project, config: ClusterConfig) -> FairShare:
    """Return the project's place in fair share now, counting its running jobs."""
    shares = fair_share.load(config, open_attempts.read(), (), timezone.now())
    ranked = shares.ranks()
    used = sum(usage for owner, usage in shares.usage.items() if owner.project == project.name)
    level = ranked[project.name].level
    return FairShare(
        target=project.shares / (sum(shares.of_projects.values()) or 1),
        used=used / (sum(shares.usage.values()) or 1),
        place=1 + sum(ranked[name].level > level for name in shares.of_projects),
        projects=len(shares.of_projects),
    )
