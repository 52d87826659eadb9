"""The loop's copy of balances, members' standing and fair share."""

import time
from collections.abc import Iterable
from datetime import datetime

from django.utils import timezone

from scheduling.accounting import caps, ledger
from scheduling.models import Attempt
from scheduling.planner import fair_tree
from scheduling.planner.backlog import Backlog
from scheduling.planner.cluster import Owner
from scheduling.planner.limits import Members
from scheduling.site_view import SiteView

BALANCE_SECONDS = 60  # Allocations begin and end with the day.
SHARE_SECONDS = 1


class Books:
    def __init__(self) -> None:
        self.balances: dict[str, tuple[int, int]] = {}
        self._spent: dict[Owner, int] = {}
        self._checked, self._removed = set[Owner](), set[Owner]()
        self.owners: set[Owner] = set()  # Of the jobs that have waited since fair share was read.
        self._balances_due = self._shares_due = 0.0

    def distrust(self) -> None:
        self._balances_due = self._shares_due = 0

    def read_balances(self, now: datetime) -> None:
        """Call before the pass has ended any attempt."""
        if time.monotonic() >= self._balances_due:
            self.balances = ledger.balances(timezone.localdate(now))
            self._spent = caps.spent(timezone.localdate(now))
            self._checked, self._removed = set(), set()
            self._balances_due = time.monotonic() + BALANCE_SECONDS

    def members(self) -> Members:
        if unchecked := self.owners - self._checked:
            self._removed |= caps.outsiders(unchecked)
            self._checked |= unchecked
        return Members(self._spent, self._removed)

    def spend(self, attempt: Attempt, project: str, user: str = "") -> None:
        owner = Owner(user, project)
        self._spent[owner] = self._spent.get(owner, 0) + attempt.ncpus * attempt.charged_seconds
        if balance := self.balances.get(project):
            cores, gpus = (n * attempt.charged_seconds for n in (attempt.ncpus, attempt.ngpus))
            self.balances[project] = balance[0] - cores, balance[1] - gpus

    def rank(
        self, backlog: Backlog, uncharged: Iterable[Attempt], view: SiteView, now: datetime
    ) -> None:
        """Bring the backlog's order up to date, at a small fraction of the loop's time."""
        began = time.monotonic()
        if backlog.lanes and (began >= self._shares_due or self.owners - backlog.factors.keys()):
            self.owners = set(backlog.of_owner)
            standings = ledger.shares(view, uncharged, self.owners, now).standings()
            backlog.set_factors(fair_tree.factors(standings))
            self._shares_due = began + max(SHARE_SECONDS, 50 * (time.monotonic() - began))
