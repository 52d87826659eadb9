"""What members have used of the caps that leads set, and who has left a project."""

from collections.abc import Collection, Iterable
from datetime import date

from django.contrib.auth.models import User
from django.db.models import Sum

from scheduling.models import Allocation, Membership, Project, Usage
from scheduling.planner.cluster import Owner


def period_start(allocations: Iterable[Allocation], today: date) -> date:
    """Return the day from which usage counts against caps: the start of today's allocations."""
    starts = (each.starts_on or date.min for each in allocations if each.covers(today))
    return min(starts, default=date.min)  # With no allocation, all usage counts.


def used_by_members(project: Project, today: date) -> dict[str, int]:
    """Return the core-seconds charged to each user since `period_start`, by user name."""
    since = period_start(project.allocations.all(), today)
    rows = Usage.objects.filter(project=project, day__gte=since).values_list("user__username")
    return {name: int(seconds) for name, seconds in rows.annotate(Sum("core_seconds"))}


def spent(today: date) -> dict[Owner, int]:
    """Return `used_by_members` for every project in which someone has a cap on core-hours."""
    capped = Project.objects.filter(memberships__max_core_hours__isnull=False).distinct()
    return {
        Owner(name, project.name): seconds
        for project in capped.prefetch_related("allocations")
        for name, seconds in used_by_members(project, today).items()
    }


def non_members(owners: Collection[Owner]) -> set[Owner]:
    """Return the owners who may no longer charge their project.

    Anyone may charge an open project, and an admin may charge any project.
    """
    memberships = Membership.objects.filter(project__name__in={owner.project for owner in owners})
    rows = memberships.values_list("user__username", "project__name")
    unlisted = set(owners) - {Owner(user, project) for user, project in rows}
    if not unlisted:
        return unlisted
    open_projects = set(Project.objects.filter(open=True).values_list("name", flat=True))
    admins = set(User.objects.filter(is_superuser=True).values_list("username", flat=True))
    return {
        owner
        for owner in unlisted
        if owner.project not in open_projects and owner.user not in admins
    }
