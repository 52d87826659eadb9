"""Making and deleting reservations. One that cannot be honoured is refused, with the conflict."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.utils import timezone

from nodes.models import plain_name
from scheduling import mail, planner_input
from scheduling.accounting import reservation_charges
from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.db.locking import scheduler_lock
from scheduling.dialects import hostlist
from scheduling.lifecycle import admission, feasibility
from scheduling.mail.people import admins, letters
from scheduling.models import Project, Reservation, SchedulerState
from scheduling.models.jobs import spec_adapter
from scheduling.planner import reservation_placement
from scheduling.planner.cluster import INFINITE_SECONDS
from scheduling.planner.matching import ResolvedRequest, resolve
from scheduling.planner.placement import place_on_idle_cluster
from scheduling.planner.resource_map import ResourceMap
from scheduling.planner.resource_request import to_resource_request
from scheduling.reservations import leads
from scheduling.reservations.times import occurrences

MAX_UNAPPROVED = 20  # Of one lead's.


def current() -> QuerySet[Reservation]:
    return Reservation.objects.filter(ends_at__gt=timezone.now()).select_related("owner", "project")


def whole_nodes(names: Sequence[str]) -> JobSpec:
    hosts = list(dict.fromkeys(names))
    chunks = [Chunk(len(hosts), ncpus=1)]
    return JobSpec("pbs", chunks=chunks, required_hosts=hosts, place="scatter", exclusive=True)


def check_nodes(names: Sequence[str]) -> None:
    """A request may choose among nodes that do not all exist, so `settle` lets a slip pass."""
    admission.check_names(whole_nodes(names), [], cluster_config.current())


def cores_or_nodes(cores: int | None, names: Sequence[str]) -> JobSpec:
    """So many cores, among these nodes if any are named; or else the whole of them."""
    if not cores:
        return whole_nodes(names)
    check_nodes(names)
    return JobSpec("pbs", chunks=[Chunk(cores, 1)], hosts=list(names))


def settle(
    reservation: Reservation, wanted: JobSpec, zone: tzinfo, invited: Sequence[Project] = ()
) -> None:
    """Fill in its times, its nodes and who pays. Call with the turn, and `save` it in the same."""
    config, owner = cluster_config.current(), reservation.owner
    if not owner.is_superuser:
        if reservation.maintenance:
            raise RequestError(ErrorCode.PERMISSION, "only admins make maintenance windows")
        reservation.project = leads.payer(owner, invited)
    if name := reservation.name:
        try:
            plain_name(name)
        except ValidationError as error:
            raise RequestError(
                ErrorCode.VALUE, f"{excerpt(name)}: {error.messages[0]}", "-N"
            ) from None
        if (
            len(name) > 64
            or re.fullmatch(r"[RSM]?\d+", name)
            or current().filter(name=name).exists()
        ):
            raise RequestError(
                ErrorCode.VALUE, f"the name {excerpt(name)} is taken, too long, or like an id", "-N"
            )
    reservation.request_json = json.dumps(spec_adapter().dump_python(wanted, exclude_defaults=True))
    _place(reservation, wanted, occurrences(reservation, zone), zone, config)
    if reservation.project and leads.why_approval_is_needed(reservation, config):
        reservation.approved = False
        if current().filter(owner=owner, approved=False).count() >= MAX_UNAPPROVED:
            message = f"you have {MAX_UNAPPROVED} reservations that wait for approval already"
            raise RequestError(ErrorCode.LIMIT, message)


def _place(
    reservation: Reservation,
    wanted: JobSpec,
    times: reservation_placement.Times,
    zone: tzinfo,
    config: ClusterConfig,
) -> None:
    cluster = config.cluster
    reservation.times, reservation.ends_at = times, datetime.fromtimestamp(times[-1][1], UTC)
    admission.check_names(wanted, [], config)
    named = admission.named_queues(wanted, config) if wanted.queues else []
    wanted.queues = [q for name, _ in named for q in config.destinations(name)] or [*cluster.queues]
    admission.fill_defaults(wanted, list(cluster.hosts), config, for_many_jobs=True)
    if not place_on_idle_cluster(
        cluster, resolved := resolve(cluster, to_resource_request(wanted, cluster.resources))
    ):
        raise feasibility.explain_unsatisfiable(wanted, resolved, config)
    if reservation.project:
        wanted.queues = leads.open_queues(reservation, wanted.queues, config)
        if not place_on_idle_cluster(
            cluster, resolved := resolve(cluster, to_resource_request(wanted, cluster.resources))
        ):
            whom = f"{reservation.owner} or to the project {reservation.project}"
            raise RequestError(
                ErrorCode.PERMISSION, f"no queue that has those nodes is open to {whom}"
            )
    resource_map, objection = (
        planner_input.to_resource_map(planner_input.open_attempts(), config, timezone.now()),
        "",
    )
    while found := reservation_placement.find_resources(resource_map, resolved, times):
        candidate, assignments = found
        for node in (config.nodes[assignment.host.id] for assignment in assignments):
            if not (node.total_cpus and node.total_mem_bytes):
                message = f"the size of {node} is not known until it has been reached"
                raise RequestError(ErrorCode.HOST, message)
        reservation.placement = [
            {"node": g.host.id, "name": g.host.name, "amounts": cluster.amounts(g.amounts)}
            | {"paid_cores": leads.paid_cores(g.amounts, cluster.sizes[g.host.id])}
            for g in assignments
        ]
        if not reservation.project:
            return
        reservation.queue = candidate.queue
        reservation.charged_until = datetime.fromtimestamp(times[0][0], UTC)
        if not (over := leads.over_limit(reservation, resource_map)):
            leads.check_balance(reservation, resource_map)
            return
        objection = objection or over  # Another queue may have other limits.
        resolved = ResolvedRequest(
            cluster,
            resolved.request,
            tuple(c for c in resolved.candidates if c.queue != candidate.queue),
        )
    if objection:
        raise RequestError(ErrorCode.LIMIT, objection)
    raise RequestError(ErrorCode.CONFLICT, _conflict(resource_map, resolved, times, zone))


def _conflict(
    resource_map: ResourceMap,
    resolved: ResolvedRequest,
    times: reservation_placement.Times,
    zone: tzinfo,
) -> str:
    jobs, windows = reservation_placement.conflicts(resource_map, resolved, times)
    parts = [f"the reservation {name}" for name in windows]
    for job, end in jobs:
        is_open_ended = end > times[0][0] + INFINITE_SECONDS // 2
        until = (
            "has no walltime"
            if is_open_ended
            else f"may run until {datetime.fromtimestamp(end, zone):%F %T}"
        )
        parts.append(f"job {job}, which {until}")
    more = f"; and {len(parts) - 5} more" * (len(parts) > 5)
    return f"it conflicts with {'; '.join(parts[:5]) or 'other use of a shared resource'}{more}"


def save(reservation: Reservation) -> None:
    """Give a new one the next job number, and store it. Call with the turn."""
    reservation.id = SchedulerState.objects.get().next_number
    SchedulerState.objects.update(next_number=reservation.id + 1)
    reservation.save()
    if not reservation.approved:
        asks = f"{reservation.owner} asks for {_described(reservation)}."
        where = "Approve or delete it in the admin, at /admin/scheduling/reservation/"
        subject = f"{reservation.project} asks for the reservation {reservation}"
        mail.post(letters(admins(), subject, asks, where))


def terms(reservation: Reservation, config: ClusterConfig) -> list[str]:
    """What a lead should be told on making one."""
    if not reservation.project:
        return []
    told = [f"the project {reservation.project} pays for what no job uses of it"]
    if not reservation.approved:
        why = leads.why_approval_is_needed(reservation, config)
        told.append(f"it holds nothing until an admin approves it, {why}".rstrip(", "))
    return told


def holdings(reservation: Reservation) -> str:
    """Such as '4 cores and 8 GB of memory on n01'."""
    cluster = cluster_config.current().cluster
    total = sum((Counter(part["amounts"]) for part in reservation.placement), Counter[str]())
    amounts = {name: total[name] for name in cluster.dimensions if total[name]}
    return f"{cluster.describe(amounts)} on {hostlist.fold(reservation.node_names)}"


def _described(reservation: Reservation) -> str:
    start = timezone.localtime(datetime.fromtimestamp(reservation.times[0][0], UTC))
    size = holdings(reservation)
    count = f", {len(reservation.times)} times" * (len(reservation.times) > 1)
    return f"{size}, from {start:%F %R %Z} for {units.clock(reservation.duration_seconds)}{count}"


def create(
    reservation: Reservation,
    wanted: JobSpec,
    zone: tzinfo,
    users: Sequence[str] = (),
    projects: Sequence[str] = (),
    users_by: str = "profile__account",
) -> None:
    with scheduler_lock():
        people = User.objects.filter(**{f"{users_by}__in": users})
        groups = sorted(
            Project.objects.filter(name__in=projects), key=lambda group: projects.index(group.name)
        )
        known = set(people.values_list(users_by, flat=True)), {group.name for group in groups}
        for name in [*(set(users) - known[0]), *(set(projects) - known[1])]:
            raise RequestError(ErrorCode.PROJECT, f"there is no user or project {excerpt(name)}")
        settle(reservation, wanted, zone, groups)
        save(reservation)
        reservation.users.set(people)
        reservation.projects.set(groups)


def approve(reservation: Reservation, admin: User) -> None:
    """Its nodes are found anew. Whatever of its time has passed is left out."""
    if not admin.is_superuser:
        raise RequestError(ErrorCode.PERMISSION, "only an admin may approve a reservation")
    with scheduler_lock():
        if not current().filter(pk=reservation.pk, approved=False).exists():
            raise RequestError(ErrorCode.STATE, f"{reservation} does not wait for approval")
        reservation.refresh_from_db()
        now, zone = int(timezone.now().timestamp()), timezone.get_current_timezone()
        times = [(max(start, now), end) for start, end in reservation.times if end > now]
        wanted = spec_adapter().validate_python(json.loads(reservation.request_json))
        _place(reservation, wanted, times, zone, cluster_config.current())
        reservation.approved = True
        reservation.save()
        _tell_owner(reservation, "approved", f"{admin} has approved {_described(reservation)}.")


def delete(reservation: Reservation, user: User) -> None:
    if not (user.is_superuser or user == reservation.owner):
        raise RequestError(ErrorCode.PERMISSION, f"{reservation} belongs to {reservation.owner}")
    remove(reservation, user)


def remove(reservation: Reservation, user: User) -> None:
    """It is charged until now. The loop then cancels its jobs."""
    with scheduler_lock():
        if owing := reservation_charges.unsettled().filter(pk=reservation.pk).first():
            reservation_charges.charge(owing, timezone.now().timestamp())
        if current().filter(pk=reservation.pk).exclude(owner=user).exclude(project=None).exists():
            how = "deleted" if reservation.approved else "refused"
            _tell_owner(reservation, how, f"{user} has {how} {_described(reservation)}.")
        reservation.delete()


def _tell_owner(reservation: Reservation, how: str, text: str) -> None:
    subject = f"The reservation {reservation.name or reservation} is {how}"
    mail.post(letters([reservation.owner], subject, text))
