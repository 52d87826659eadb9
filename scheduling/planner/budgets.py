"""What projects and their members may still spend."""

from dataclasses import dataclass, field

from scheduling.core.charging import Cost
from scheduling.planner.cluster import Owner


@dataclass
class Budgets:
    """The state of the ledger that decides whether a job may start."""

    # For each project that has an allocation: what is granted, less what has been charged.
    balances: dict[str, Cost] = field(default_factory=dict)
    # The core-seconds charged to each member in the current allocation period, for leads' caps.
    spent: dict[Owner, int] = field(default_factory=dict)
    # Owners of waiting jobs who have been removed from the job's project.
    non_members: set[Owner] = field(default_factory=set)

    def charge(self, owner: Owner, cost: Cost, *, is_prepaid: bool = False) -> None:
        """Count a new charge. A prepaid one has been taken from the balance by its reservation."""
        self.spent[owner] = self.spent.get(owner, 0) + cost.core_seconds
        if owner.project in self.balances and not is_prepaid:
            self.balances[owner.project] = self.balances[owner.project].minus(cost)

    def copy(self) -> "Budgets":
        return Budgets(dict(self.balances), dict(self.spent), set(self.non_members))
