"""The loop's in-memory copy of budgets and fair share, which it rereads from time to time."""

import math
import time
from collections.abc import Generator, Iterable
from datetime import datetime, timedelta

from scheduling.accounting import (
    budget_loader,
    days,
    fair_share,
    member_caps,
    reservation_charges,
)
from scheduling.config.cluster_config import ClusterConfig
from scheduling.config.settings_log import Changes, Part
from scheduling.core import charging
from scheduling.core.charging import NO_COST
from scheduling.models import Attempt
from scheduling.planner import fair_tree
from scheduling.planner.backlog import Backlog
from scheduling.planner.budgets import Budgets
from scheduling.planner.cluster import Cluster, Owner
from scheduling.planner.resource_map import ResourceMap

BUDGET_REFRESH_SECONDS = 60
MAX_PROJECTS_READ_SINGLY = 10
MIN_FAIR_SHARE_REFRESH_SECONDS = 1
FAIR_SHARE_TIME_FRACTION = 1 / 50  # The most of the loop's time that fair share may take.


class AccountingCache:
    """Between readings of the ledger, the loop applies its own charges to this copy."""

    def __init__(self) -> None:
        self.owners: set[Owner] = set()  # Of the jobs that have waited since fair share was read.
        self._budgets = Budgets()
        self._checked_members: set[Owner] = set()
        self._budgets_due = 0.0
        self._stale_projects: set[str] = set()  # Their budgets must be read before that.
        self._fair_share_due = 0.0
        # The rest of a reading of fair share, and the time that it has taken so far.
        self._fair_share_steps: Generator[None, None, fair_share.Shares] | None = None
        self._fair_share_seconds = 0.0

    @property
    def has_unfinished_work(self) -> bool:
        return self._fair_share_steps is not None

    def invalidate(self) -> None:
        """Have the next pass read everything again."""
        self._budgets_due = 0
        self._fair_share_due = -math.inf  # Even a reading that is under way does not put it off.

    def apply_config(self, old: Cluster, new: Cluster, changes: Changes) -> None:
        """Have the next pass read again what a change of settings touches.

        A change of shares needs nothing, since fair share is read every few seconds.
        """
        if Part.EVERYTHING in changes:
            self._fair_share_steps = None  # It may hold names that have changed.
        if changes.keys() & {Part.EVERYTHING, Part.BUDGETS}:
            self.invalidate()
        if changes.keys() & {Part.MEMBERS, Part.PROJECTS, Part.USERS}:
            self._budgets.non_members = set()
            self._checked_members = set()
        if new.limits is not old.limits:
            changed_rules = set(old.limits) ^ set(new.limits)
            self._stale_projects |= {rule.project for rule in changed_rules if rule.of_member}
        if new.reservations is not old.reservations:
            changed = set(old.reservations.values()) ^ set(new.reservations.values())
            self._stale_projects |= {each.payer.project for each in changed if each.payer}

    def refresh_budgets(self, now: datetime) -> bool:
        """Reread the budgets if that is due, and say so. Call before the pass ends any attempt."""
        is_due = time.monotonic() >= self._budgets_due
        if not (is_due or self._stale_projects):
            return False
        stamp = now.timestamp()
        today = days.day_at(stamp)
        next_reservation_end = reservation_charges.charge_finished_periods(stamp)
        next_change = min(next_reservation_end, days.midnight(today + timedelta(days=1)))
        if is_due or len(self._stale_projects) > MAX_PROJECTS_READ_SINGLY:
            self._budgets = budget_loader.load(today)
            self._checked_members = set()
            self._budgets_due = time.monotonic() + BUDGET_REFRESH_SECONDS
        else:
            budget_loader.reload_projects(self._budgets, self._stale_projects, today)
        self._budgets_due = min(self._budgets_due, time.monotonic() + next_change - stamp)
        self._stale_projects = set()
        return True

    def budgets(self) -> Budgets:
        """Return the budgets, after checking that any new owners are members of their projects."""
        if unchecked := self.owners - self._checked_members:
            self._budgets.non_members |= member_caps.non_members(unchecked)
            self._checked_members |= unchecked
        return self._budgets

    def charge(self, attempt: Attempt, seconds: int, config: ClusterConfig) -> None:
        """Count a charge. Call before the ledger brings the attempt's charge up to `seconds`."""
        owner = config.owner(attempt.job.owner_id, attempt.job.project_id)
        charged = attempt.charged_so_far
        cost = charging.cost(attempt.rate, seconds - charged, after=charged)
        is_prepaid = config.cluster.is_prepaid(owner.project, str(attempt.reservation))
        self._budgets.charge(owner, cost, is_prepaid=is_prepaid)
        if attempt.ended_at and attempt.lost_by_site:  # It is about to be refunded.
            self.invalidate()

    def shortage(self, resource_map: ResourceMap, attempt: Attempt, config: ClusterConfig) -> str:
        """Name the attempt's budget that no longer covers its running jobs, or return ""."""
        owner = config.owner(attempt.job.owner_id, attempt.job.project_id)
        if balance := self._budgets.balances.get(owner.project):
            left = balance.minus(resource_map.reserved_charges.get(owner.project, NO_COST))
            pays_for_gpus = attempt.rate.gpus > 0
            if left.core_seconds < 0 or (pays_for_gpus and left.gpu_seconds < 0):
                return f"the allocation of {owner.project}"
        reserved = resource_map.reserved_charges.get(owner, NO_COST)
        needed = self._budgets.spent.get(owner, 0) + reserved.core_seconds
        if any(needed > s.rule.core_seconds for s in config.cluster.scopes(owner, attempt.queue)):
            return "its owner's cap on core-hours"
        return ""

    def refresh_fair_share(
        self, backlog: Backlog, uncharged: Iterable[Attempt], config: ClusterConfig, now: datetime
    ) -> None:
        """Give the backlog new fair-share factors, if they are due or an owner has none.

        On a large site the reading takes several calls, and the old factors apply until its end.
        """
        began = time.monotonic()
        if not self._fair_share_steps:
            is_due = began >= self._fair_share_due or self.owners - backlog.factors.keys()
            if not (backlog.class_queues and is_due):
                return
            self.owners = set(backlog.by_owner)
            self._fair_share_steps = fair_share.load_in_steps(
                config, list(uncharged), set(self.owners), now
            )
            self._fair_share_due = began
        try:
            next(self._fair_share_steps)
        except StopIteration as end:
            self._fair_share_steps = None
            backlog.set_factors(fair_tree.factors(end.value.ranks()))
        self._fair_share_seconds += time.monotonic() - began
        if not self._fair_share_steps:
            pause = self._fair_share_seconds / FAIR_SHARE_TIME_FRACTION
            self._fair_share_due += max(MIN_FAIR_SHARE_REFRESH_SECONDS, pause)
            self._fair_share_seconds = 0
