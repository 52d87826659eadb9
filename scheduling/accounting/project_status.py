"""Where a project stands today: its budget, and its fair share."""

import math
from dataclasses import dataclass
from datetime import date, timedelta

from django.db.models import Min, Sum
from django.utils import timezone

from scheduling import planner_input
from scheduling.accounting import days, ledger, reservation_charges
from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import charging
from scheduling.models import Allocation, Attempt, Project, Usage
from scheduling.planner.cluster import INFINITE_SECONDS
from scheduling.planner.resource_map import seconds_to_cover

PACE_DAYS = 30
FURTHEST_DAYS = 3650


@dataclass
class Budget:
    """Of cores or of GPUs, in seconds. `allocated` is None where there is no limit."""

    allocated: int | None
    used: int  # Of the allocations that cover today; with no limit, ever.
    set_aside: int  # For the rest of the running attempts' walltime, and of the reservations.
    a_day: float  # Lately, running attempts included.
    runs_out_on: date | None  # At that pace.

    @property
    def left(self) -> int | None:
        return None if self.allocated is None else self.allocated - self.used - self.set_aside


@dataclass
class Budgets:
    cores: Budget
    gpus: Budget
    allocations: list[Allocation]  # All of them, past and future too.
    ends_on: date | None  # The last day of those that cover today.


def budgets(project: Project) -> Budgets:
    today, now = days.today(), timezone.now()
    allocations = list(project.allocations.all())
    current = [each for each in allocations if each.covers(today)]
    balance = ledger.balances(today, project).get(project.name, (0, 0))
    own = Usage.objects.filter(project=project)
    running = Attempt.objects.filter(ended_at=None, job__project=project).select_related("task")
    so_far, first = [0.0, 0.0], own.aggregate(day=Min("day"))["day"] or today
    aside = list(reservation_charges.reserved_charges(today, project).get(project.name, (0, 0)))
    cluster = cluster_config.current().cluster
    for attempt in running:
        seconds, walltime = ledger.uncharged_seconds(attempt, now), attempt.walltime_seconds
        to_cover = seconds_to_cover(walltime or INFINITE_SECONDS, attempt.charged_so_far)
        if cluster.is_prepaid(project.name, str(attempt.reservation)):
            to_cover = 0
        held = charging.cost(attempt.size, to_cover)
        for n, rate in enumerate(charging.rate(attempt.size)):
            aside[n] += held[n]
            so_far[n] += rate * seconds
        first = min(first, days.day_at(attempt.dispatched_at.timestamp()))
    length = min((today - first).days + 1, PACE_DAYS)
    sums = {"core": Sum("core_seconds", default=0), "gpu": Sum("gpu_seconds", default=0)}
    lately = own.filter(day__gt=today - timedelta(days=length)).aggregate(**sums)

    def budget(n: int, kind: str) -> Budget:
        hours = [getattr(each, f"{kind}_hours") for each in current]
        a_day = max(lately[kind] + so_far[n], 0) / max(length, 1)
        if None in hours or all(getattr(each, f"{kind}_hours") is None for each in allocations):
            return Budget(None, int(own.aggregate(all=sums[kind])["all"]), aside[n], a_day, None)
        lasts = max(balance[n] - so_far[n], 0) / a_day if a_day else math.inf
        day = today + timedelta(days=int(lasts)) if lasts < FURTHEST_DAYS else None
        return Budget(sum(hours) * 3600, sum(hours) * 3600 - balance[n], aside[n], a_day, day)

    ends = [each.ends_on for each in current]
    ends_on = None if None in ends else max(filter(None, ends), default=None)
    return Budgets(budget(0, "core"), budget(1, "gpu"), allocations, ends_on)


@dataclass
class FairShare:
    """Parts of one. Use is recent use, which counts half after each week."""

    target: float
    used: float
    place: int  # 1 for the project whose jobs go first.
    projects: int

    @property
    def meaning(self) -> str:
        if self.projects == 1:
            return "It is the only project, so fair share only orders its members' jobs."
        ahead, behind = self.place - 1, self.projects - self.place
        side = "more" if self.used > self.target else "less"
        had = f"It has lately used {side} than its share"
        if math.isclose(self.used, self.target, rel_tol=0.05):
            had = "It has lately used about its share"
        if not ahead:
            return f"{had}, so when jobs must wait, no other project's go before its own."
        rivals = "another project" if ahead == 1 else f"{ahead} other projects"
        order = f"the jobs of {rivals} go before its own"
        rest = f", which go before those of {behind} more" if behind else ""
        return f"{had}. When jobs must wait, {order}{rest}. A long wait makes up for that."


def fair_share(project: Project, config: ClusterConfig) -> FairShare:
    shares = ledger.shares(config, planner_input.open_attempts(), (), timezone.now())
    found, everyone = shares.standings(), sum(shares.usage.values())
    own = sum(use for owner, use in shares.usage.items() if owner.project == project.name)
    level = found[project.name].level
    return FairShare(
        target=project.shares / (sum(shares.of_projects.values()) or 1),
        used=own / (everyone or 1),
        place=1 + sum(found[name].level > level for name in shares.of_projects),
        projects=len(shares.of_projects),
    )
