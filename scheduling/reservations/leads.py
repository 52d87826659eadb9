"""The terms of a lead's reservation: their queues, their limits, and their project's balance."""

from collections.abc import Sequence
from datetime import date, datetime

from django.contrib.auth.models import User
from django.db.models import Q
from django.utils import timezone

from scheduling.accounting import days, ledger, reservation_charges
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.charging import NO_COST
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.limit_types import Usage
from scheduling.lifecycle.admission import has_access
from scheduling.models import Project, Reservation
from scheduling.planner.cluster import UNLIMITED, Cluster, Owner, Vector
from scheduling.planner.limits import hours, reserved_under
from scheduling.planner.resource_map import ResourceMap

MAX_CORE_HOURS, MAX_CLUSTER_HOURS = 1000, 12  # Without approval, unless the site says otherwise.
MAX_DRAINING_HOURS = 48  # Of all of a queue's cores, likewise.


def payer(lead: User, invited: Sequence[Project]) -> Project:
    """The first that they lead of the projects that may use it, or else of all."""
    led = [each.project for each in lead.memberships.filter(lead=True).select_related("project")]
    if not led:
        message = "admins and project leads make reservations; ask one of them"
        raise RequestError(ErrorCode.PERMISSION, message)
    return next((project for project in invited if project in led), led[0])


def open_queues(
    reservation: Reservation, queues: Sequence[str], config: ClusterConfig
) -> list[str]:
    owner, project = reservation.owner, reservation.project
    return [q for q in queues if config.queues[q].enabled and has_access(q, owner, project, config)]


def over_limit(reservation: Reservation, resource_map: ResourceMap) -> str:
    """Why it may not be had in its queue, beside the jobs and reservations of the same times."""
    cluster, owner = (
        resource_map.cluster,
        Owner(reservation.owner.username, str(reservation.project)),
    )
    for scope in cluster.scopes(owner, reservation.queue):
        runs = [r for r in resource_map.runs.values() if scope in cluster.scopes(r.owner, r.queue)]
        for start, end in reservation.times:
            # Running jobs count by their size alone, since a reservation is not a job.
            others = [Usage(0, *run.size) for run in runs if run.end > start]
            others.append(reserved_under(resource_map, scope, start, end))
            for limit_type, cap in scope.rule.running_caps:
                used = sum(map(limit_type.amount_in, others))
                if limit_type.amount_in(Usage.of_job(reservation.size)) > max(cap - used, 0):
                    text = f"it would pass {scope.describe_cap(limit_type)}"
                    return f"{text}, of which {used:,} may be in use then" if used else text
    return ""


def check_balance(reservation: Reservation, resource_map: ResourceMap) -> None:
    """The allocations of its days must cover all of it, beside what is set aside already."""
    project = reservation.project
    assert project
    if not (allocations := list(project.allocations.all())):
        return
    own = reservation_charges.future_charges(reservation)
    others = [
        part
        for r in reservation_charges.unsettled().filter(project=project)
        for part in reservation_charges.future_charges(r)
    ]
    cores, gpus = resource_map.reserved_charges.get(project.name, NO_COST)
    others.append((project.name, days.today(), cores, gpus))
    # The balance is the same on all days that the same allocations cover.
    periods: dict[tuple[bool, ...], date] = {}
    for _, day, _, _ in own:
        periods.setdefault(tuple(each.covers(day) for each in allocations), day)
    for covering, day in periods.items():
        if not any(covering):
            raise RequestError(
                ErrorCode.LIMIT, f"no allocation of the project {project} covers {day}"
            )
        before = ledger.balances(day, project, others)[project.name]
        after = ledger.balances(day, project, [*others, *own])[project.name]
        for noun, has, left in zip(("core", "GPU"), before, after, strict=True):
            if left < min(has, 0):
                cost = f"the reservation costs {hours(has - left)} {noun}-hours"
                raise RequestError(
                    ErrorCode.LIMIT, f"{cost}, and {project} has {hours(max(has, 0))} left"
                )


def why_approval_is_needed(reservation: Reservation, config: ClusterConfig) -> str:
    """The project's and the lead's other reservations count too, so splitting one is no use."""
    now, cluster = timezone.now(), config.cluster
    others = Reservation.objects.filter(approved=True, project__isnull=False, ends_at__gt=now)
    others = others.filter(Q(project=reservation.project) | Q(owner=reservation.owner))
    held = draining = 0.0
    for each in (reservation, *others.exclude(pk=reservation.pk)):
        cores = _equivalent_cores(each, cluster)
        held += cores * sum(max(end - max(start, now.timestamp()), 0) for start, end in each.times)
        draining += cores * _draining_seconds(each, config, now)
    if held > (free := free_hours(config)) * 3600:
        return f"as is needed beyond {units.counted(free, 'core-hour')}"
    sizes = (cluster.sizes[host.id][0] for host in config.hosts_of(reservation.queue))
    if draining > max(free, MAX_DRAINING_HOURS * sum(n for n in sizes if n < UNLIMITED)) * 3600:
        return "since it would keep long jobs off much of its queue for days before it begins"
    return ""


def _draining_seconds(reservation: Reservation, config: ClusterConfig, now: datetime) -> float:
    """The time before its occurrences in which a job of the longest walltime cannot start."""
    queues = (config.queues[name] for name in config.cluster.queues)
    longest = max((queue.max_walltime_seconds or UNLIMITED for queue in queues), default=0)
    seconds, free_from = 0.0, now.timestamp()
    for start, end in reservation.times:
        seconds += min(max(start - free_from, 0), longest)
        free_from = max(free_from, end)
    return seconds


def paid_cores(amounts: Vector, size: Vector) -> int:
    """For its part of one node: its cores, or as many as go with its memory if that is more."""
    return max(amounts[0], size[0] * amounts[1] // size[1])


def free_hours(config: ClusterConfig) -> int:
    """The core-hours that need no approval."""
    if (own := config.site.lead_reservation_core_hours) is not None:
        return own
    return min(_cores(config.cluster) * MAX_CLUSTER_HOURS, MAX_CORE_HOURS)


def _cores(cluster: Cluster) -> int:
    return sum(size[0] for size in cluster.sizes.values() if size[0] < UNLIMITED)


def _equivalent_cores(reservation: Reservation, cluster: Cluster) -> float:
    """All of a node's memory or GPUs keep as much from others as all of its cores do, so its
    largest share of each node counts, or of what the whole cluster shares."""
    cores = 0.0
    for part in reservation.placement:
        if size := cluster.sizes.get(part["node"]):
            shares = zip(cluster.vector(part["amounts"]), size, strict=True)
            cores += size[0] * max(held / whole for held, whole in shares if whole)
    for name, total in cluster.pools.items():
        held = sum(part["amounts"].get(name, 0) for part in reservation.placement)
        cores = max(cores, _cores(cluster) * held / (total or 1))
    return cores
