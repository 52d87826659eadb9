"""A project's use, for programs that want only that."""

from scheduling.accounting.reports import Extract, report
from scheduling.models import Project


def core_hours_by_user(project: Project) -> dict[str, float]:
    return {user: own.core_seconds / 3600 for user, own in report(Extract(project)).by_user.items()}
