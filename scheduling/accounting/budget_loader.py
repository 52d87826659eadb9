"""Reading the planner's `Budgets` from the ledger."""

from collections.abc import Collection
from datetime import date

from scheduling.accounting import member_caps, reservation_charges
from scheduling.planner.budgets import Budgets
from scheduling.planner.cluster import Owner


def load(today: date, owners: Collection[Owner] = ()) -> Budgets:
    """Read all balances and members' spending, and check that `owners` are still members."""
    non_members = member_caps.non_members(owners) if owners else set()
    return Budgets(
        reservation_charges.unreserved_balances(today), member_caps.spent(today), non_members
    )
