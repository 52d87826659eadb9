"""Reading the planner's `Budgets` from the ledger."""

from collections.abc import Collection
from datetime import date

from scheduling.accounting import member_caps, reservation_charges
from scheduling.models import Project
from scheduling.planner.budgets import Budgets
from scheduling.planner.cluster import Owner


def load(today: date, owners: Collection[Owner] = ()) -> Budgets:
    """Read all balances and members' spending, and check that `owners` are still members."""
    non_members = member_caps.non_members(owners) if owners else set()
    return Budgets(
        reservation_charges.unreserved_balances(today), member_caps.spent(today), non_members
    )


def reload_projects(budgets: Budgets, names: Collection[str], today: date) -> None:
    """Read again the balances of some projects, and their members' spending."""
    for project in Project.objects.filter(name__in=names):
        budgets.balances |= reservation_charges.unreserved_balances(today, project)
        for user, seconds in member_caps.used_by_members(project, today).items():
            budgets.spent[Owner(user, project.name)] = seconds
