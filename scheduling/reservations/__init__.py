"""Creating, approving and deleting advance reservations.

A reservation that cannot be honoured is refused, with a message that names the conflict. times.py
works out when a reservation is on, leads.py has the rules for those that project leads make, and
changing.py changes an admin's.
"""

import copy
import json
import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo
from functools import partial
from typing import Any

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.utils import timezone

from nodes.models import plain_name
from scheduling import mail
from scheduling.accounting import reservation_charges
from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.db.locking import scheduler_lock
from scheduling.dialects import hostlist
from scheduling.lifecycle import admission, feasibility, job_defaults
from scheduling.mail.people import active_admins, mails_to
from scheduling.models import Project, Reservation, SchedulerState
from scheduling.models.jobs import spec_adapter
from scheduling.planner import reservation_placement
from scheduling.planner.cluster import INFINITE_SECONDS
from scheduling.planner.matching import ResolvedRequest, resolve
from scheduling.planner.placement import place_on_idle_cluster
from scheduling.planner.resource_map import ResourceMap
from scheduling.planner.resource_request import to_resource_request
from scheduling.reservations import leads
from scheduling.reservations.occupied import Occupied, locked_after
from scheduling.reservations.times import occurrences

MAX_UNAPPROVED = 20  # Reservations of one lead that wait for approval.
Part = dict[str, Any]  # An entry of `Reservation.placement`.


def unexpired() -> QuerySet[Reservation]:
    """Return the reservations whose last occurrence has not ended."""
    return Reservation.objects.filter(ends_at__gt=timezone.now()).select_related("owner", "project")


def whole_nodes(names: Sequence[str]) -> JobSpec:
    """Return a request for exclusive use of the named nodes."""
    hosts = list(dict.fromkeys(names))
    chunks = [Chunk(len(hosts), ncpus=1)]
    return JobSpec("pbs", chunks=chunks, required_hosts=hosts, place="scatter", exclusive=True)


def check_node_names(names: Sequence[str]) -> None:
    """Refuse any name that is not a node's.

    `prepare` alone would miss a misspelling, since a request may choose among nodes that do not all
    exist.
    """
    admission.check_names(whole_nodes(names), [], cluster_config.current())


def cores_or_nodes(cores: int | None, names: Sequence[str]) -> JobSpec:
    """Return a request for cores, on the named nodes if there are any, or for whole nodes."""
    if not cores:
        return whole_nodes(names)
    check_node_names(names)
    return JobSpec("pbs", chunks=[Chunk(cores, 1)], hosts=list(names))


def prepare(
    reservation: Reservation,
    spec: JobSpec,
    zone: tzinfo,
    invited: Sequence[Project] = (),
    occupied: Occupied | None = None,
) -> None:
    """Check a new reservation, and fill in its times, its nodes and the project that pays.

    Hold the scheduler lock from this call until `save`, or call it through `locked_after`.
    """
    owner = reservation.owner
    _check_owner(reservation, invited)
    if reservation.name:
        _check_name(reservation.name)
    occupied = occupied or Occupied()
    config = occupied.config
    reservation.request_json = request_as_json(spec)
    place(reservation, spec, occurrences(reservation, zone), zone, occupied)
    if reservation.project and leads.explain_approval_needed(reservation, config):
        reservation.approved = False
        if unexpired().filter(owner=owner, approved=False).count() >= MAX_UNAPPROVED:
            message = f"you have {MAX_UNAPPROVED} reservations that wait for approval already"
            raise RequestError(ErrorCode.LIMIT, message)


def request_as_json(spec: JobSpec) -> str:
    return json.dumps(spec_adapter().dump_python(spec, exclude_defaults=True))


def _check_owner(reservation: Reservation, invited: Sequence[Project]) -> None:
    """Refuse an owner who may not make the reservation. For a lead, set the project that pays."""
    if not reservation.owner.is_superuser:
        if reservation.maintenance:
            raise RequestError(ErrorCode.PERMISSION, "only admins make maintenance windows")
        if reservation.ignores_jobs:
            raise RequestError(ErrorCode.PERMISSION, "only admins may ignore running jobs")
        reservation.project = leads.paying_project(reservation.owner, invited)


def _check_name(name: str) -> None:
    try:
        plain_name(name)
    except ValidationError as error:
        raise RequestError(ErrorCode.VALUE, f"{excerpt(name)}: {error.messages[0]}", "-N") from None
    if len(name) > 64 or re.fullmatch(r"[RSM]?\d+", name) or unexpired().filter(name=name).exists():
        message = f"the name {excerpt(name)} is taken, too long, or like an id"
        raise RequestError(ErrorCode.VALUE, message, "-N")


def _resolve_request(
    reservation: Reservation, spec: JobSpec, config: ClusterConfig
) -> ResolvedRequest:
    """Match the request to queues and nodes, and refuse it if even an idle cluster cannot hold it.

    This fills in the defaults of `spec`, and limits a lead's request to the queues open to them.
    """
    cluster = config.cluster
    admission.check_names(spec, [], config)
    named = admission.named_queues(spec, config) if spec.queues else []
    spec.queues = [q for name, _ in named for q in config.destinations(name)] or [*cluster.queues]
    job_defaults.fill_defaults(spec, list(cluster.hosts), config, for_many_jobs=True)
    resolved = resolve(cluster, to_resource_request(spec, cluster.resources))
    if not place_on_idle_cluster(cluster, resolved):
        raise feasibility.explain_unsatisfiable(spec, resolved, config)
    if reservation.project:
        spec.queues = leads.open_queues(reservation, spec.queues, config)
        resolved = resolve(cluster, to_resource_request(spec, cluster.resources))
        if not place_on_idle_cluster(cluster, resolved):
            whom = f"{reservation.owner} or to the project {reservation.project}"
            message = f"no queue that has those nodes is open to {whom}"
            raise RequestError(ErrorCode.PERMISSION, message)
    return resolved


def what_is_in_the_way(reservation: Reservation, occupied: Occupied) -> ResourceMap:
    """Return the other reservations, with the running jobs unless it ignores those."""
    resource_map = occupied.resource_map
    return ResourceMap(resource_map.cluster) if reservation.ignores_jobs else resource_map


def _place_on_whole_nodes(
    reservation: Reservation, names: Sequence[str], resource_map: ResourceMap, zone: tzinfo
) -> None:
    """Give an admin the named nodes, whichever queues they are in and whatever their state."""
    cluster, times = resource_map.cluster, reservation.times
    check_node_names(names)
    by_name = {host.name: host.id for host in cluster.hosts}  # Nodes may share a host's own name.
    ids = {by_name[name] for name in names if name in by_name}
    ids |= cluster.index.called([name for name in names if name not in by_name])
    reservation.placement = [
        {"node": host.id, "name": host.name, "amounts": reservation_placement.whole_node(host)}
        | {"is_whole": True}
        for host in cluster.hosts
        if host.id in ids
    ]
    parts = {part["node"]: cluster.vector(part["amounts"]) for part in reservation.placement}
    _, overlapping = reservation_placement.conflicts(resource_map, ids, times)
    if overlapping or not reservation_placement.is_free(resource_map, parts, times):
        raise conflict_error(resource_map, ids, times, zone)


def place(
    reservation: Reservation,
    spec: JobSpec,
    times: reservation_placement.Times,
    zone: tzinfo,
    occupied: Occupied,
) -> None:
    """Choose nodes that are free in every occurrence. A lead's must also keep within the limits."""
    config, resource_map = occupied.config, what_is_in_the_way(reservation, occupied)
    cluster = config.cluster
    first_start, _ = times[0]
    _, last_end = times[-1]
    reservation.times = times
    reservation.ends_at = datetime.fromtimestamp(last_end, UTC)
    if not reservation.project and spec.required_hosts and spec == whole_nodes(spec.required_hosts):
        _place_on_whole_nodes(reservation, spec.required_hosts, resource_map, zone)
        return
    resolved = _resolve_request(reservation, copy.deepcopy(spec), config)
    first_limit_error = ""
    while placement := reservation_placement.find_resources(resource_map, resolved, times):
        candidate, assignments = placement
        for node in (config.nodes[assignment.host.id] for assignment in assignments):
            if not (node.total_cpus and node.total_mem_bytes):
                message = f"the size of {node} is not known until it has been reached"
                raise RequestError(ErrorCode.HOST, message)
        reservation.placement = [
            {
                "node": part.host.id,
                "name": part.host.name,
                "amounts": cluster.amounts(part.amounts),
                "paid_cores": leads.paid_cores(cluster, candidate.queue, part),
            }
            for part in assignments
        ]
        if not reservation.project:
            return
        reservation.queue = candidate.queue
        reservation.charged_until = datetime.fromtimestamp(first_start, UTC)
        limit_error = leads.explain_over_limit(reservation, resource_map)
        if not limit_error:
            leads.check_balance(reservation, resource_map)
            return
        # Try the remaining queues, which may have other limits.
        first_limit_error = first_limit_error or limit_error
        remaining = tuple(other for other in resolved.candidates if other.queue != candidate.queue)
        resolved = ResolvedRequest(cluster, resolved.request, remaining)
    if first_limit_error:
        raise RequestError(ErrorCode.LIMIT, first_limit_error)
    raise conflict_error(resource_map, reservation_placement.usable_hosts(resolved), times, zone)


def conflict_error(
    resource_map: ResourceMap, hosts: set[int], times: reservation_placement.Times, zone: tzinfo
) -> RequestError:
    """Return the refusal that names what is in the way on these nodes."""
    jobs, reservation_names = reservation_placement.conflicts(resource_map, hosts, times)
    first_start, _ = times[0]
    parts = [f"the reservation {name}" for name in reservation_names]
    for job, end in jobs:
        if end > first_start + INFINITE_SECONDS // 2:
            parts.append(f"job {job}, which has no walltime")
        else:
            until = datetime.fromtimestamp(end, zone)
            parts.append(f"job {job}, which may run until {until:%F %T}")
    more = f"; and {len(parts) - 5} more" if len(parts) > 5 else ""
    obstacles = "; ".join(parts[:5]) or "other use of a shared resource"
    return RequestError(ErrorCode.CONFLICT, f"it conflicts with {obstacles}{more}")


def save(reservation: Reservation) -> None:
    """Store a prepared reservation under the next job number, and mail the admins if need be.

    The caller must hold the scheduler lock.
    """
    reservation.id = SchedulerState.objects.get().next_number
    SchedulerState.objects.update(next_number=reservation.id + 1)
    reservation.save()
    if not reservation.approved:
        request = f"{reservation.owner} asks for {_describe(reservation)}."
        instructions = "Approve or delete it in the admin, at /admin/scheduling/reservation/"
        subject = f"{reservation.project} asks for the reservation {reservation}"
        mail.enqueue(mails_to(active_admins(), subject, request, instructions))


def notices_for_owner(reservation: Reservation, config: ClusterConfig) -> list[str]:
    """Return what a lead should know about a reservation that they have just made."""
    if not reservation.project:
        return []
    notices = [f"the project {reservation.project} pays for what no job uses of it"]
    if not reservation.approved:
        reason = leads.explain_approval_needed(reservation, config)
        notices.append(f"it holds nothing until an admin approves it, {reason}".rstrip(", "))
    return notices


def describe_resources(reservation: Reservation) -> str:
    """Describe what a reservation holds, such as "4 cores and 8 GB of memory on n01"."""
    cluster = cluster_config.current().cluster
    total = sum((Counter(part["amounts"]) for part in reservation.placement), Counter[str]())
    amounts = {name: total[name] for name in cluster.dimensions if total[name]}
    return f"{cluster.describe(amounts)} on {hostlist.fold(reservation.node_names)}"


def _describe(reservation: Reservation) -> str:
    start = timezone.localtime(datetime.fromtimestamp(reservation.times[0][0], UTC))
    size = describe_resources(reservation)
    count = f", {len(reservation.times)} times" if len(reservation.times) > 1 else ""
    duration = units.format_duration(reservation.duration_seconds)
    return f"{size}, from {start:%F %R %Z} for {duration}{count}"


def find_invited(
    users: Sequence[str], projects: Sequence[str], users_by: str = "profile__account"
) -> tuple[list[User], list[Project]]:
    """Return the named users and projects. `users_by` is the field of `User` that is named."""
    invited_users = User.objects.filter(**{f"{users_by}__in": users})
    invited_projects = list(Project.objects.filter(name__in=projects))
    invited_projects.sort(key=lambda project: projects.index(project.name))
    unknown = [
        *set(users) - set(invited_users.values_list(users_by, flat=True)),
        *set(projects) - {project.name for project in invited_projects},
    ]
    if unknown:
        message = f"there is no user or project {excerpt(unknown[0])}"
        raise RequestError(ErrorCode.PROJECT, message)
    return list(invited_users), invited_projects


def create(
    reservation: Reservation,
    spec: JobSpec,
    zone: tzinfo,
    users: Sequence[str] = (),
    projects: Sequence[str] = (),
    users_by: str = "profile__account",
) -> None:
    """Prepare and store a reservation that the named users and projects may use."""
    invited_users, invited_projects = find_invited(users, projects, users_by)
    _check_owner(reservation, invited_projects)  # Before the costly reading of all running jobs.
    with locked_after(partial(prepare, reservation, spec, zone, invited_projects)):
        save(reservation)
        reservation.users.set(invited_users)
        reservation.projects.set(invited_projects)


def approve(reservation: Reservation, admin: User) -> None:
    """Approve a lead's reservation. Its nodes are chosen anew, for the time that is left."""
    if not admin.is_superuser:
        raise RequestError(ErrorCode.PERMISSION, "only an admin may approve a reservation")

    def place_anew(occupied: Occupied) -> None:
        if not unexpired().filter(pk=reservation.pk, approved=False).exists():
            raise RequestError(ErrorCode.STATE, f"{reservation} does not wait for approval")
        reservation.refresh_from_db()
        now = int(timezone.now().timestamp())
        zone = timezone.get_current_timezone()
        times = [(max(start, now), end) for start, end in reservation.times if end > now]
        spec = spec_adapter().validate_python(json.loads(reservation.request_json))
        place(reservation, spec, times, zone, occupied)

    with locked_after(place_anew):
        reservation.approved = True
        reservation.save()
        _mail_owner(reservation, "approved", f"{admin} has approved {_describe(reservation)}.")


def delete(reservation: Reservation, user: User) -> None:
    """Delete a reservation for a user, who must be its owner or an admin."""
    if not (user.is_superuser or user == reservation.owner):
        raise RequestError(ErrorCode.PERMISSION, f"{reservation} belongs to {reservation.owner}")
    delete_unchecked(reservation, user)


def delete_unchecked(reservation: Reservation, user: User) -> None:
    """Charge a reservation up to now, and delete it. The scheduler then cancels its jobs."""
    with scheduler_lock():
        if uncharged := reservation_charges.not_fully_charged().filter(pk=reservation.pk).first():
            reservation_charges.charge(uncharged, timezone.now().timestamp())
        if unexpired().filter(pk=reservation.pk).exclude(owner=user).exclude(project=None).exists():
            outcome = "deleted" if reservation.approved else "refused"
            _mail_owner(reservation, outcome, f"{user} has {outcome} {_describe(reservation)}.")
        reservation.delete()


def _mail_owner(reservation: Reservation, outcome: str, text: str) -> None:
    subject = f"The reservation {reservation.name or reservation} is {outcome}"
    mail.enqueue(mails_to([reservation.owner], subject, text))
