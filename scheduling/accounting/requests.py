"""Leads ask for hours, and admins answer. A request is closed once, with the turn."""

from datetime import date, timedelta

from django.contrib.auth.models import User
from django.utils import timezone

from scheduling import mail
from scheduling.accounting import days
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.db.locking import scheduler_lock
from scheduling.mail.people import admins, leads_of, letters
from scheduling.models import Allocation, AllocationRequest, Project

State = AllocationRequest.State
MAX_HOURS = 10**11
MAX_CHARACTERS = 20_000  # Of a justification or a note.
MAX_A_DAY = 20  # For one project. Each is mailed to every admin.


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
    """`enlarges` is the id of one of the project's allocations; without it, a new one is meant."""
    fields = {"core_hours": core_hours, "gpu_hours": gpu_hours, "enlarges_id": enlarges}
    wanted = {**fields, "starts_on": starts_on, "ends_on": ends_on}
    with scheduler_lock():
        if enlarges is not None and not project.allocations.filter(pk=enlarges).exists():
            raise RequestError(ErrorCode.VALUE, f"{project} has no allocation number {enlarges}")
        if enlarges and (starts_on or ends_on):
            raise RequestError(
                ErrorCode.VALUE, "an allocation keeps its dates; ask for a new one for others"
            )
        request = AllocationRequest(project=project, asked_by=lead, **wanted)
        request.justification = "\n".join(justification.strip().splitlines())
        _check(request, core_hours, gpu_hours)
        if project.requests.filter(state=State.PENDING, **wanted).exists():
            raise RequestError(
                ErrorCode.EXISTS, "the same request is waiting for an answer already"
            )
        lately = project.requests.filter(asked_at__gt=timezone.now() - timedelta(days=1))
        if lately.count() >= MAX_A_DAY:
            raise RequestError(ErrorCode.LIMIT, f"a project may make {MAX_A_DAY} requests a day")
        request.save()
        _tell_admins(
            f"{project} asks for {request.asked}",
            f"{lead} asks for {request.asked} for the project {project}, {request.purpose}:",
            request.justification,
            f"Answer in the admin, at /admin/scheduling/allocationrequest/{request.pk}/change/",
        )
    return request


def withdraw(request: AllocationRequest, lead: User) -> None:
    with scheduler_lock():
        _close(request, State.WITHDRAWN, lead)
        _tell_admins(
            f"{request.project} withdraws its request for {request.asked}",
            f"{lead} has withdrawn request {request.pk}. It needs no answer.",
        )


def approve(
    request: AllocationRequest, admin: User, core_hours: int, gpu_hours: int, note: str = ""
) -> None:
    """Saving the allocation wakes the loop, so jobs that waited for the hours start."""
    with scheduler_lock():
        _close(request, State.APPROVED, admin, note)
        _check(request, core_hours, gpu_hours)
        allocation = _allocation(request)
        allocation.core_hours += core_hours
        if allocation.gpu_hours is not None or gpu_hours:
            allocation.gpu_hours = (allocation.gpu_hours or 0) + gpu_hours
        allocation.save()
        request.granted_core_hours, request.granted_gpu_hours = core_hours, gpu_hours
        request.save()
        _tell_leads(request, f"{admin} has granted {request.granted}, {request.purpose}.")


def refuse(request: AllocationRequest, admin: User, note: str) -> None:
    if not note.strip():
        raise RequestError(ErrorCode.VALUE, "a refusal needs a note that says why")
    with scheduler_lock():
        _close(request, State.REFUSED, admin, note)
        _tell_leads(request, f"{admin} has refused it.")


def _allocation(request: AllocationRequest) -> Allocation:
    """A site file knows an allocation by its dates, so no second one gets the same."""
    own = request.project.allocations
    dates = {"starts_on": request.starts_on, "ends_on": request.ends_on}
    if found := request.enlarges or own.filter(**dates).first():
        return found
    # With no figure for GPUs it would lift the limit that the project has on them.
    gpu_hours = 0 if own.exclude(gpu_hours=None).exists() else None
    return Allocation(project=request.project, core_hours=0, gpu_hours=gpu_hours, **dates)


def _check(request: AllocationRequest, core_hours: int, gpu_hours: int) -> None:
    allocation = _allocation(request)
    first, last = allocation.starts_on or date.min, allocation.ends_on or date.max
    if not (core_hours or gpu_hours):
        raise RequestError(ErrorCode.VALUE, "give a number of core-hours or of GPU-hours")
    if last < first:
        raise RequestError(ErrorCode.VALUE, "the allocation would end before it begins")
    if last < days.today():
        raise RequestError(ErrorCode.VALUE, f"the allocation's last day, {last}, has passed")
    if gpu_hours and allocation.pk and allocation.gpu_hours is None:
        raise RequestError(
            ErrorCode.VALUE, "that allocation has no limit on GPU-hours, so it needs none"
        )


def _close(request: AllocationRequest, state: str, user: User, note: str = "") -> None:
    if state != State.WITHDRAWN and not user.is_superuser:
        raise RequestError(ErrorCode.PERMISSION, "only an admin may answer a request")
    request.refresh_from_db()
    if request.state != State.PENDING:
        raise RequestError(
            ErrorCode.STATE, f"{request.closed_by} has {request.state} the request already"
        )
    request.state, request.note = state, "\n".join(note.strip().splitlines())
    request.closed_by, request.closed_at = user.username, timezone.now()
    request.save()


def _tell_admins(subject: str, *paragraphs: str) -> None:
    mail.post(letters(admins(), subject, *paragraphs))


def _tell_leads(request: AllocationRequest, answer: str) -> None:
    project = request.project
    subject = f"{project}: the request for {request.asked} is {request.state}"
    asked = f"{request.asked_by} asked for {request.asked} for the project {project}."
    where = f"Its allocations are in the portal, at /projects/{project}/allocations/"
    mail.post(letters(leads_of(project), subject, f"{asked} {answer}", request.note, where))
