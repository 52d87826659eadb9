"""Allocation requests: a project's lead asks for hours, and an admin approves or refuses.

Each step is taken under the scheduler lock, so a request is closed only once.
"""

from datetime import date, timedelta

from django.contrib.auth.models import User
from django.utils import timezone

from scheduling import mail
from scheduling.accounting import days
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.db.locking import scheduler_lock
from scheduling.mail.people import active_admins, mails_to, project_leads
from scheduling.models import Allocation, AllocationRequest, Project

State = AllocationRequest.State
MAX_HOURS = 10**11
MAX_CHARACTERS = 20_000  # Of a justification or a note.
MAX_REQUESTS_PER_DAY = 20  # For one project. Each request is mailed to every admin.


def ask(
    project: Project,
    lead: User,
    justification: str,
    *,
    core_hours: int = 0,
    gpu_hours: int = 0,
    enlarges: int | None = None,
    starts_on: date | None = None,
    ends_on: date | None = None,
) -> AllocationRequest:
    """Make a request, and mail it to the admins.

    `enlarges` is the id of the allocation to add the hours to. Without it, they make a new one.
    """
    terms = {
        "core_hours": core_hours,
        "gpu_hours": gpu_hours,
        "enlarges_id": enlarges,
        "starts_on": starts_on,
        "ends_on": ends_on,
    }
    with scheduler_lock():
        if enlarges is not None and not project.allocations.filter(pk=enlarges).exists():
            raise RequestError(ErrorCode.VALUE, f"{project} has no allocation number {enlarges}")
        if enlarges and (starts_on or ends_on):
            message = "an allocation keeps its dates; ask for a new one for others"
            raise RequestError(ErrorCode.VALUE, message)
        request = AllocationRequest(project=project, asked_by=lead, **terms)
        request.justification = "\n".join(justification.strip().splitlines())
        _check_terms(request, core_hours, gpu_hours)
        if project.requests.filter(state=State.PENDING, **terms).exists():
            message = "the same request is waiting for an answer already"
            raise RequestError(ErrorCode.EXISTS, message)
        recent = project.requests.filter(asked_at__gt=timezone.now() - timedelta(days=1))
        if recent.count() >= MAX_REQUESTS_PER_DAY:
            message = f"a project may make {MAX_REQUESTS_PER_DAY} requests a day"
            raise RequestError(ErrorCode.LIMIT, message)
        request.save()
        _mail_admins(
            f"{project} asks for {request.asked}",
            f"{lead} asks for {request.asked} for the project {project}, {request.purpose}:",
            request.justification,
            f"Answer in the admin, at /admin/scheduling/allocationrequest/{request.pk}/change/",
        )
    return request


def withdraw(request: AllocationRequest, lead: User) -> None:
    """Withdraw a pending request, and mail the admins."""
    with scheduler_lock():
        _close(request, State.WITHDRAWN, lead)
        _mail_admins(
            f"{request.project} withdraws its request for {request.asked}",
            f"{lead} has withdrawn request {request.pk}. It needs no answer.",
        )


def approve(
    request: AllocationRequest, admin: User, core_hours: int, gpu_hours: int, note: str = ""
) -> None:
    """Grant these hours, which may differ from those asked for, and mail the leads."""
    with scheduler_lock():
        _close(request, State.APPROVED, admin, note)
        _check_terms(request, core_hours, gpu_hours)
        allocation = _target_allocation(request)
        allocation.core_hours += core_hours
        if allocation.gpu_hours is not None or gpu_hours:
            allocation.gpu_hours = (allocation.gpu_hours or 0) + gpu_hours
        allocation.save()  # This wakes the loop, so jobs that waited for the hours start.
        request.granted_core_hours = core_hours
        request.granted_gpu_hours = gpu_hours
        request.save()
        _mail_leads(request, f"{admin} has granted {request.granted}, {request.purpose}.")


def refuse(request: AllocationRequest, admin: User, note: str) -> None:
    """Refuse a request, and mail the note to the leads."""
    if not note.strip():
        raise RequestError(ErrorCode.VALUE, "a refusal needs a note that says why")
    with scheduler_lock():
        _close(request, State.REFUSED, admin, note)
        _mail_leads(request, f"{admin} has refused it.")


def _target_allocation(request: AllocationRequest) -> Allocation:
    """Return the allocation that the request adds to, which may be a new and unsaved one."""
    allocations = request.project.allocations
    # A site file identifies an allocation by its dates, so no two may have the same dates.
    dates = {"starts_on": request.starts_on, "ends_on": request.ends_on}
    if existing := request.enlarges or allocations.filter(**dates).first():
        return existing
    # None means unlimited, which would lift any limit that the project has on GPU-hours.
    gpu_hours = 0 if allocations.exclude(gpu_hours=None).exists() else None
    return Allocation(project=request.project, core_hours=0, gpu_hours=gpu_hours, **dates)


def _check_terms(request: AllocationRequest, core_hours: int, gpu_hours: int) -> None:
    allocation = _target_allocation(request)
    first_day = allocation.starts_on or date.min
    last_day = allocation.ends_on or date.max
    if not (core_hours or gpu_hours):
        raise RequestError(ErrorCode.VALUE, "give a number of core-hours or of GPU-hours")
    if last_day < first_day:
        raise RequestError(ErrorCode.VALUE, "the allocation would end before it begins")
    if last_day < days.today():
        raise RequestError(ErrorCode.VALUE, f"the allocation's last day, {last_day}, has passed")
    if gpu_hours and allocation.pk and allocation.gpu_hours is None:
        message = "that allocation has no limit on GPU-hours, so it needs none"
        raise RequestError(ErrorCode.VALUE, message)


def _close(request: AllocationRequest, state: str, user: User, note: str = "") -> None:
    if state != State.WITHDRAWN and not user.is_superuser:
        raise RequestError(ErrorCode.PERMISSION, "only an admin may answer a request")
    request.refresh_from_db()
    if request.state != State.PENDING:
        message = f"{request.closed_by} has {request.state} the request already"
        raise RequestError(ErrorCode.STATE, message)
    request.state = state
    request.note = "\n".join(note.strip().splitlines())
    request.closed_by = user.username
    request.closed_at = timezone.now()
    request.save()


def _mail_admins(subject: str, *paragraphs: str) -> None:
    mail.enqueue(mails_to(active_admins(), subject, *paragraphs))


def _mail_leads(request: AllocationRequest, answer: str) -> None:
    project = request.project
    subject = f"{project}: the request for {request.asked} is {request.state}"
    asked = f"{request.asked_by} asked for {request.asked} for the project {project}."
    where = f"Its allocations are in the portal, at /projects/{project}/allocations/"
    mail.enqueue(
        mails_to(project_leads(project), subject, f"{asked} {answer}", request.note, where)
    )
