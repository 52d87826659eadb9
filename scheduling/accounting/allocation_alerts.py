"""Mail to a project's leads as its allocation is used up, and before the allocation expires.

Each alert is recorded as an `AllocationNotice`, together with its mail and under the scheduler
lock, so neither a restart nor a second controller repeats it. The record's `mark` is the
allocation's hours or its last day, so more hours or a later day allow a new alert. Allocations
that cover today count together, as they do for the planner.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import date
from typing import NamedTuple

from django.db.models import Max

from scheduling import mail
from scheduling.accounting import balances, days, project_status
from scheduling.core.charging import NO_COST
from scheduling.db.locking import scheduler_lock
from scheduling.mail.people import mails_to, project_leads
from scheduling.models import Allocation, AllocationNotice, Membership, Project

TASK = "scheduling.accounting.allocation_alerts.send_due"
PERCENTAGES = (80, 100)
EXPIRY_WARNING_DAYS = 14


class Alert(NamedTuple):
    """One mail to a project's leads, with the marks that record it as sent."""

    project: Project
    marks: dict[tuple[int, str], int]  # By the allocation's id and the kind of alert.
    subject: str
    text: str


def send_due() -> None:
    """Send the alerts that are due. django-q2 runs this once a minute."""
    today = days.today()
    # The first reading needs no lock. It is repeated under the lock for projects that have alerts.
    for project in {alert.project for alert in _due_alerts(today)}:
        with scheduler_lock():
            for alert in _due_alerts(today, project):
                _send(alert)


def _send(alert: Alert) -> None:
    project = alert.project
    AllocationNotice.objects.bulk_create(
        AllocationNotice(allocation_id=allocation_id, kind=kind, mark=mark)
        for (allocation_id, kind), mark in alert.marks.items()
    )
    subject = f"{project}: {alert.subject}"
    where = f"Ask for more in the portal, at /projects/{project}/allocations/"
    mail.enqueue(
        mails_to(project_leads(project), subject, alert.text, _describe_budget(project), where)
    )


def _due_alerts(today: date, only: Project | None = None) -> Iterator[Alert]:
    """Yield the alerts that have not been sent, for projects that have an active lead."""
    with_leads = Membership.objects.filter(lead=True, user__is_active=True).values("project")
    allocations = (only.allocations if only else Allocation.objects).filter(project__in=with_leads)
    current_by_project = defaultdict(list)
    for allocation in allocations.select_related("project"):
        if allocation.covers(today):
            current_by_project[allocation.project].append(allocation)
    if not current_by_project:
        return
    notices = AllocationNotice.objects.filter(allocation__in=allocations)
    highest = notices.values_list("allocation", "kind").annotate(Max("mark"))
    sent = {(allocation_id, kind): mark for allocation_id, kind, mark in highest}
    left_by_project = balances.by_project(today, only)
    for project, current in current_by_project.items():
        left = left_by_project.get(project.name, NO_COST)
        core_hours = {allocation.pk: allocation.core_hours for allocation in current}
        gpu_hours = {allocation.pk: allocation.gpu_hours for allocation in current}
        alerts = [
            *_usage_alerts(project, "core", core_hours, left.core_seconds),
            *_usage_alerts(project, "GPU", gpu_hours, left.gpu_seconds),
            *_expiry_alerts(current, today),
        ]
        for alert in alerts:
            new_marks = {key: mark for key, mark in alert.marks.items() if mark > sent.get(key, -1)}
            if new_marks:
                yield alert._replace(marks=new_marks)


def _usage_alerts(
    project: Project, unit: str, hours_by_id: Mapping[int, int | None], seconds_left: int
) -> Iterator[Alert]:
    """Yield at most one alert, even if the usage has passed several percentages at once."""
    if None in hours_by_id.values():  # One of the allocations is unlimited.
        return
    total_hours = sum(hours or 0 for hours in hours_by_id.values())
    total_seconds = total_hours * 3600
    used_seconds = total_seconds - seconds_left
    passed = [percent for percent in PERCENTAGES if used_seconds * 100 >= total_seconds * percent]
    if not (total_hours and passed):
        return
    marks = {
        (allocation_id, f"{unit} {percent}%"): hours or 0
        for allocation_id, hours in hours_by_id.items()
        for percent in passed
    }
    text = (
        f"The project {project} has used {used_seconds / 3600:,.1f} of its {total_hours:,}"
        f" {unit}-hours. Jobs that need more than is left will wait."
    )
    yield Alert(project, marks, f"{max(passed)}% of its {unit}-hours are used", text)


def _expiry_alerts(allocations: list[Allocation], today: date) -> Iterator[Alert]:
    for allocation in allocations:
        last_day = allocation.ends_on
        if last_day and (last_day - today).days <= EXPIRY_WARNING_DAYS:
            marks = {(allocation.pk, "expiry"): last_day.toordinal()}
            text = (
                f"The last day of the allocation of {allocation} is {last_day}. What is left of it"
                " then lapses, and jobs wait unless another allocation covers them."
            )
            yield Alert(allocation.project, marks, f"an allocation expires on {last_day}", text)


def _describe_budget(project: Project) -> str:
    status = project_status.budget_status(project)
    return "\n".join(
        f"{unit}-hours: {budget.left / 3600:,.1f} left, and {budget.reserved / 3600:,.1f} set"
        " aside for running jobs."
        for unit, budget in {"Core": status.cores, "GPU": status.gpus}.items()
        if budget.left is not None
    )
