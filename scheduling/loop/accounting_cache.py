"""The loop's copy of balances, members' standing and fair share."""

import time
from collections.abc import Iterable
from datetime import datetime, timedelta

from scheduling.accounting import days, ledger, member_caps, reservation_charges
from scheduling.config.cluster_config import ClusterConfig
from scheduling.models import Attempt
from scheduling.planner import fair_tree
from scheduling.planner.backlog import Backlog
from scheduling.planner.cluster import Owner
from scheduling.planner.limits import Members
from scheduling.planner.resource_map import ResourceMap

BALANCE_SECONDS = 60
SHARE_SECONDS = 1


class AccountingCache:
    def __init__(self) -> None:
        self.balances: dict[str, tuple[int, int]] = {}
        self._spent: dict[Owner, int] = {}
        self._checked, self._removed = set[Owner](), set[Owner]()
        self.owners: set[Owner] = set()  # Of the jobs that have waited since fair share was read.
        self._balances_due = self._shares_due = 0.0

    def invalidate(self) -> None:
        self._balances_due = self._shares_due = 0

    def read_balances(self, now: datetime) -> bool:
        """Call before the pass has ended any attempt. Returns whether they were due."""
        if time.monotonic() < self._balances_due:
            return False
        today, stamp = days.day_at(now.timestamp()), now.timestamp()
        change = min(
            reservation_charges.charge_finished_periods(stamp),
            days.midnight(today + timedelta(days=1)),
        )
        self.balances, self._spent = (
            dict(reservation_charges.balances(today)),
            member_caps.spent(today),
        )
        self._checked, self._removed = set(), set()
        self._balances_due = time.monotonic() + min(BALANCE_SECONDS, change - stamp)
        return True

    def members(self) -> Members:
        if unchecked := self.owners - self._checked:
            self._removed |= member_caps.non_members(unchecked)
            self._checked |= unchecked
        return Members(self._spent, self._removed)

    def charge(self, attempt: Attempt, seconds: int, config: ClusterConfig) -> None:
        """Call before the ledger brings the attempt's charge up to `seconds`."""
        owner = config.owner(attempt.job.owner_id, attempt.job.project_id)
        cores, gpus = (
            n * (seconds - attempt.charged_so_far) for n in (attempt.ncpus, attempt.ngpus)
        )
        self._spent[owner] = self._spent.get(owner, 0) + cores
        if balance := self.balances.get(owner.project):
            if not config.cluster.is_prepaid(owner.project, str(attempt.reservation)):
                self.balances[owner.project] = balance[0] - cores, balance[1] - gpus
        if attempt.ended_at and attempt.lost_by_site:  # It is about to be refunded.
            self.invalidate()

    def shortage(self, resource_map: ResourceMap, attempt: Attempt, config: ClusterConfig) -> str:
        """What, if anything, has less left than is set aside for the running jobs."""
        owner = config.owner(attempt.job.owner_id, attempt.job.project_id)
        if balance := self.balances.get(owner.project):
            _, cores, gpus = resource_map.use.get(owner.project, (0, 0, 0))
            if cores > balance[0] or (attempt.ngpus and gpus > balance[1]):
                return f"the allocation of {owner.project}"
        wanted = self._spent.get(owner, 0) + resource_map.use.get(owner, (0, 0, 0))[1]
        if any(wanted > s.rule.core_seconds for s in config.cluster.scopes(owner, attempt.queue)):
            return "its owner's cap on core-hours"
        return ""

    def rank(
        self, backlog: Backlog, uncharged: Iterable[Attempt], config: ClusterConfig, now: datetime
    ) -> None:
        """Bring the backlog's order up to date, at a small fraction of the loop's time."""
        began = time.monotonic()
        if backlog.class_queues and (
            began >= self._shares_due or self.owners - backlog.factors.keys()
        ):
            self.owners = set(backlog.of_owner)
            standings = ledger.shares(config, uncharged, self.owners, now).standings()
            backlog.set_factors(fair_tree.factors(standings))
            self._shares_due = began + max(SHARE_SECONDS, 50 * (time.monotonic() - began))
