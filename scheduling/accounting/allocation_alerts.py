"""Mail to leads as an allocation is used up, and before it expires.

A notice is written with its mail, and with the turn, so neither a restart nor a second controller
repeats it. It holds the allocation's hours, or its last day: more hours or a later day call for a
new one. Allocations that cover today count together, as they do for the planner.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from django.db.models import Max

from scheduling import mail
from scheduling.accounting import days, ledger, project_status
from scheduling.db.locking import scheduler_lock
from scheduling.mail.people import leads_of, letters
from scheduling.models import Allocation, AllocationNotice, Membership, Project

TASK = "scheduling.accounting.allocation_alerts.send_due"
PERCENTAGES = (80, 100)
EXPIRY_DAYS = 14
Marks = dict[tuple[int, str], int]  # By allocation and kind.


class Notice(NamedTuple):
    project: Project
    marks: Marks
    subject: str
    text: str


def send_due() -> None:
    """A django-q2 task, run once a minute. It takes the turn only if there is something to say."""
    today = days.today()
    for project in {notice.project for notice in _due(today)}:
        with scheduler_lock():
            for notice in _due(today, project):
                AllocationNotice.objects.bulk_create(
                    AllocationNotice(allocation_id=allocation, kind=kind, mark=mark)
                    for (allocation, kind), mark in notice.marks.items()
                )
                subject = f"{project}: {notice.subject}"
                where = f"Ask for more in the portal, at /projects/{project}/allocations/"
                mail.post(letters(leads_of(project), subject, notice.text, _left(project), where))


def _due(today: date, only: Project | None = None) -> Iterator[Notice]:
    led = Membership.objects.filter(lead=True, user__is_active=True).values("project")
    allocations = (only.allocations if only else Allocation.objects).filter(project__in=led)
    current = defaultdict(list)
    for allocation in allocations.select_related("project"):
        if allocation.covers(today):
            current[allocation.project].append(allocation)
    if not current:
        return
    rows = AllocationNotice.objects.filter(allocation__in=allocations)
    sent = {
        (a, k): mark for a, k, mark in rows.values_list("allocation", "kind").annotate(Max("mark"))
    }
    balances = ledger.balances(today, only)
    for project, own in current.items():
        cores, gpus = balances.get(project.name, (0, 0))
        for notice in (
            *_of_use(own, "core", cores),
            *_of_use(own, "GPU", gpus),
            *_of_end(own, today),
        ):
            if news := {
                key: mark for key, mark in notice.marks.items() if mark > sent.get(key, -1)
            }:
                yield notice._replace(marks=news)


def _of_use(current: list[Allocation], noun: str, left: int) -> Iterator[Notice]:
    """Use that passes both percentages at once makes one mail."""
    hours = {each.pk: getattr(each, f"{noun.lower()}_hours") for each in current}
    if None in hours.values() or not (total := sum(hours.values()) * 3600):
        return
    project, used = current[0].project, total - left
    if passed := [percent for percent in PERCENTAGES if used * 100 >= total * percent]:
        marks = {(pk, f"{noun} {percent}%"): n for pk, n in hours.items() for percent in passed}
        text = f"The project {project} has used {used / 3600:,.1f} of its {total // 3600:,}"
        text += f" {noun}-hours. Jobs that need more than is left will wait."
        yield Notice(project, marks, f"{passed[-1]}% of its {noun}-hours are used", text)


def _of_end(current: list[Allocation], today: date) -> Iterator[Notice]:
    for allocation in current:
        if (last := allocation.ends_on) and (last - today).days <= EXPIRY_DAYS:
            project, marks = allocation.project, {(allocation.pk, "expiry"): last.toordinal()}
            text = f"The last day of the allocation of {allocation} is {last}. What is left of it"
            text += " then lapses, and jobs wait unless another allocation covers them."
            yield Notice(project, marks, f"an allocation expires on {last}", text)


def _left(project: Project) -> str:
    budgets = project_status.budgets(project)
    return "\n".join(
        f"{noun}-hours: {budget.left / 3600:,.1f} left, and {budget.set_aside / 3600:,.1f} set"
        " aside for running jobs."
        for noun, budget in {"Core": budgets.cores, "GPU": budgets.gpus}.items()
        if budget.left is not None
    )
