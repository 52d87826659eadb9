"""The loop's in-memory copy of budgets and fair share, which it rereads from time to time."""

import time
from collections.abc import Iterable
from datetime import datetime, timedelta

from scheduling.accounting import (
    budget_loader,
    days,
    fair_share,
    member_caps,
    reservation_charges,
)
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import charging
from scheduling.core.charging import NO_COST
from scheduling.models import Attempt
from scheduling.planner import fair_tree
from scheduling.planner.backlog import Backlog
from scheduling.planner.budgets import Budgets
from scheduling.planner.cluster import Owner
from scheduling.planner.resource_map import ResourceMap

BUDGET_REFRESH_SECONDS = 60
MIN_FAIR_SHARE_REFRESH_SECONDS = 1
FAIR_SHARE_TIME_FRACTION = 1 / 50  # The most of the loop's time that fair share may take.


class AccountingCache:
    """Between readings of the ledger, the loop applies its own charges to this copy."""

    def __init__(self) -> None:
        self.owners: set[Owner] = set()  # Of the jobs that have waited since fair share was read.
        self._budgets = Budgets()
        self._checked_members: set[Owner] = set()
        self._budgets_due = 0.0
        self._fair_share_due = 0.0

    def invalidate(self) -> None:
        """Have the next pass read everything again."""
        self._budgets_due = self._fair_share_due = 0

    def refresh_budgets(self, now: datetime) -> bool:
        """Reread the budgets if that is due, and say so. Call before the pass ends any attempt."""
        if time.monotonic() < self._budgets_due:
            return False
        stamp = now.timestamp()
        today = days.day_at(stamp)
        next_reservation_end = reservation_charges.charge_finished_periods(stamp)
        next_change = min(next_reservation_end, days.midnight(today + timedelta(days=1)))
        self._budgets = budget_loader.load(today)
        self._checked_members = set()
        self._budgets_due = time.monotonic() + min(BUDGET_REFRESH_SECONDS, next_change - stamp)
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
        cost = charging.cost(attempt.size, seconds - attempt.charged_so_far)
        is_prepaid = config.cluster.is_prepaid(owner.project, str(attempt.reservation))
        self._budgets.charge(owner, cost, is_prepaid=is_prepaid)
        if attempt.ended_at and attempt.lost_by_site:  # It is about to be refunded.
            self.invalidate()

    def shortage(self, resource_map: ResourceMap, attempt: Attempt, config: ClusterConfig) -> str:
        """Name the attempt's budget that no longer covers its running jobs, or return ""."""
        owner = config.owner(attempt.job.owner_id, attempt.job.project_id)
        if balance := self._budgets.balances.get(owner.project):
            left = balance.minus(resource_map.reserved_charges.get(owner.project, NO_COST))
            pays_for_gpus = charging.rate(attempt.size).gpus > 0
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
        """Give the backlog new fair-share factors, if they are due or an owner has none."""
        if not backlog.class_queues:
            return
        began = time.monotonic()
        if began >= self._fair_share_due or self.owners - backlog.factors.keys():
            self.owners = set(backlog.by_owner)
            standings = fair_share.load(config, uncharged, self.owners, now).ranks()
            backlog.set_factors(fair_tree.factors(standings))
            pause = (time.monotonic() - began) / FAIR_SHARE_TIME_FRACTION
            self._fair_share_due = began + max(MIN_FAIR_SHARE_REFRESH_SECONDS, pause)
