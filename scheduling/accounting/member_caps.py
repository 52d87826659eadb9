"""What the planner must know of members: how much of their caps is used, and who has left."""

from collections.abc import Collection, Iterable
from datetime import date

from django.contrib.auth.models import User
from django.db.models import Sum

from scheduling.models import Allocation, Membership, Project, Usage
from scheduling.planner.cluster import Owner


def period_start(allocations: Iterable[Allocation], today: date) -> date:
    """The first day of the allocations that cover today. With none, all use counts."""
    starts = (each.starts_on or date.min for each in allocations if each.covers(today))
    return min(starts, default=date.min)


def used_by_members(project: Project, today: date) -> dict[str, int]:
    """Core-seconds charged in the current period."""
    since = period_start(project.allocations.all(), today)
    rows = Usage.objects.filter(project=project, day__gte=since).values_list("user__username")
    return {name: int(seconds) for name, seconds in rows.annotate(Sum("core_seconds"))}


def spent(today: date) -> dict[Owner, int]:
    """The same, for every project in which someone has a cap on core-hours."""
    capped = Project.objects.filter(memberships__max_core_hours__isnull=False).distinct()
    return {
        Owner(name, project.name): seconds
        for project in capped.prefetch_related("allocations")
        for name, seconds in used_by_members(project, today).items()
    }


def non_members(owners: Collection[Owner]) -> set[Owner]:
    """Those of them who may no longer charge their project."""
    members = Membership.objects.filter(project__name__in={owner.project for owner in owners})
    others = set(owners) - {
        Owner(*m) for m in members.values_list("user__username", "project__name")
    }
    if not others:
        return others
    open_to_all = set(Project.objects.filter(open=True).values_list("name", flat=True))
    admins = set(User.objects.filter(is_superuser=True).values_list("username", flat=True))
    return {o for o in others if o.project not in open_to_all and o.user not in admins}
