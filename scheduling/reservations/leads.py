"""The rules for a project lead's reservation: its queues, limits, cost and approval."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime

from django.contrib.auth.models import User
from django.db.models import Q
from django.utils import timezone

from scheduling.accounting import balances, days, reservation_charges
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.charging import CORES_ALONE, COST_UNITS, NO_COST
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.limit_types import LimitUsage
from scheduling.lifecycle.admission import has_access
from scheduling.models import Project, Reservation
from scheduling.planner import billing
from scheduling.planner.cluster import UNLIMITED, Cluster, Owner, Vector
from scheduling.planner.limits import hours, reserved_under
from scheduling.planner.placement import NodeAssignment
from scheduling.planner.resource_map import ResourceMap

# Unless the site sets its own figure, a lead needs approval beyond the smaller of these two.
MAX_CORE_HOURS = 1000
MAX_CLUSTER_HOURS = 12  # Of all the cluster's cores.
# Approval is also needed to keep long jobs off the equivalent of a whole queue for this long.
MAX_DRAINING_HOURS = 48


def paying_project(lead: User, invited: Sequence[Project]) -> Project:
    """Return the first invited project that the user leads, or else the first that they lead."""
    led = [each.project for each in lead.memberships.filter(lead=True).select_related("project")]
    if not led:
        message = "admins and project leads make reservations; ask one of them"
        raise RequestError(ErrorCode.PERMISSION, message)
    return next((project for project in invited if project in led), led[0])


def open_queues(
    reservation: Reservation, queues: Sequence[str], config: ClusterConfig
) -> list[str]:
    """Return those of the queues that would take a job of the reservation's owner and project."""
    owner, project = reservation.owner, reservation.project
    return [q for q in queues if config.queues[q].enabled and has_access(q, owner, project, config)]


def explain_over_limit(reservation: Reservation, resource_map: ResourceMap) -> str:
    """Return which limit the reservation would pass in its queue, or "" if none.

    The jobs and reservations that overlap it in time count towards the limit too.
    """
    cluster = resource_map.cluster
    owner = Owner(reservation.owner.username, str(reservation.project))
    parts = ((part["node"], cluster.vector(part["amounts"])) for part in reservation.placement)
    wanted = LimitUsage.of_job(reservation.size, cluster.limited_amounts(parts))
    for scope in cluster.scopes(owner, reservation.queue):
        if scope.rule.per == "job":
            continue
        runs = [
            r
            for r in resource_map.runs.values()
            if scope in cluster.scopes(r.owner, r.queue, r.qos)
        ]
        for start, end in reservation.times:
            # Running jobs count by their size alone, since a reservation is not a job.
            others = [
                resource_map.usage_of(run)._replace(jobs=0) for run in runs if run.end > start
            ]
            others.append(reserved_under(resource_map, scope, start, end))
            for limit_type, cap in scope.rule.running_caps:
                used = sum(map(limit_type.amount_in, others))
                if limit_type.amount_in(wanted) > max(cap - used, 0):
                    text = f"it would pass {scope.describe_cap(limit_type)}"
                    return f"{text}, of which {used:,} may be in use then" if used else text
    return ""


def check_balance(reservation: Reservation, resource_map: ResourceMap) -> None:
    """Refuse a reservation that its project's allocations cannot pay for on all its days.

    The reserved charges of the project's running jobs and other reservations are deducted first.
    """
    project = reservation.project
    assert project
    if not (allocations := list(project.allocations.all())):
        return
    own = reservation_charges.future_charges(reservation)
    others = [
        part
        for other in reservation_charges.not_fully_charged().filter(project=project)
        for part in reservation_charges.future_charges(other)
    ]
    reserved = resource_map.reserved_charges.get(project.name, NO_COST)
    others.append(balances.DayCharge(project.name, days.today(), reserved))
    # The balance is the same on all days that the same allocations cover.
    periods: dict[tuple[bool, ...], date] = {}
    for day in (charge.day for charge in own):
        periods.setdefault(tuple(each.covers(day) for each in allocations), day)
    for covering, day in periods.items():
        if not any(covering):
            raise RequestError(
                ErrorCode.LIMIT, f"no allocation of the project {project} covers {day}"
            )
        before = balances.by_project(day, project, others)[project.name]
        after = balances.by_project(day, project, [*others, *own])[project.name]
        for noun, available, remaining in zip(COST_UNITS, before, after, strict=True):
            if remaining < min(available, 0):
                cost = f"the reservation costs {hours(available - remaining)} {noun}-hours"
                raise RequestError(
                    ErrorCode.LIMIT, f"{cost}, and {project} has {hours(max(available, 0))} left"
                )


def explain_approval_needed(reservation: Reservation, config: ClusterConfig) -> str:
    """Return why an admin must approve the reservation, or "" if none need.

    The project's and the lead's other reservations count too, so splitting one does not help.
    """
    now = timezone.now()
    cluster = config.cluster
    others = Reservation.objects.filter(approved=True, project__isnull=False, ends_at__gt=now)
    others = others.filter(Q(project=reservation.project) | Q(owner=reservation.owner))
    held = draining = 0.0
    for each in (reservation, *others.exclude(pk=reservation.pk)):
        cores = _equivalent_cores(each, cluster)
        held += cores * sum(max(end - max(start, now.timestamp()), 0) for start, end in each.times)
        draining += cores * _draining_seconds(each, config, now)
    free = hours_without_approval(config)
    if held > free * 3600:
        return f"as is needed beyond {units.format_count(free, 'core-hour')}"
    queue_cores = _total_cores(
        cluster.sizes[host.id] for host in config.hosts_of(reservation.queue)
    )
    if draining > max(free, MAX_DRAINING_HOURS * queue_cores) * 3600:
        return "since it would keep long jobs off much of its queue for days before it begins"
    return ""


def _draining_seconds(reservation: Reservation, config: ClusterConfig, now: datetime) -> float:
    """Return the time before the occurrences in which a job of maximum walltime cannot start."""
    queues = (config.queues[name] for name in config.cluster.queues)
    longest = max((queue.max_walltime_seconds or UNLIMITED for queue in queues), default=0)
    seconds = 0.0
    free_from = now.timestamp()
    for start, end in reservation.times:
        seconds += min(max(start - free_from, 0), longest)
        free_from = max(free_from, end)
    return seconds


def paid_cores(cluster: Cluster, queue: str, part: NodeAssignment) -> float:
    """Return the cores to pay for on one node, which are what a job would pay for there.

    Where jobs pay for cores alone, a reservation pays for its memory's share if that is more.
    """
    if billing.billing_in(cluster, queue) != CORES_ALONE:
        return billing.rate_of(cluster, queue, [part], mem_is_default=False).cores
    cores, mem_bytes, *_ = part.amounts
    node_cores, node_mem_bytes, *_ = cluster.sizes[part.host.id]
    return max(cores, node_cores * mem_bytes // node_mem_bytes)


def hours_without_approval(config: ClusterConfig) -> int:
    """Return how many core-hours a lead may have reserved without approval."""
    if (configured := config.site.lead_reservation_core_hours) is not None:
        return configured
    return min(_total_cores(config.cluster.sizes.values()) * MAX_CLUSTER_HOURS, MAX_CORE_HOURS)


def _total_cores(node_sizes: Iterable[Vector]) -> int:
    """Add up the cores of those nodes whose size is known."""
    return sum(cores for cores, *_ in node_sizes if cores < UNLIMITED)


def _equivalent_cores(reservation: Reservation, cluster: Cluster) -> float:
    """Return how many cores the reservation in effect keeps from other jobs.

    Holding all of a node's memory or GPUs blocks it as much as holding all its cores. So the
    largest share of each node counts, or the share of a cluster-wide resource if that is larger.
    """
    cores = 0.0
    for part in reservation.placement:
        if size := cluster.sizes.get(part["node"]):
            shares = zip(cluster.vector(part["amounts"]), size, strict=True)
            node_cores, *_ = size
            cores += node_cores * max(held / whole for held, whole in shares if whole)
    for name, total in cluster.pools.items():
        held = sum(part["amounts"].get(name, 0) for part in reservation.placement)
        cores = max(cores, _total_cores(cluster.sizes.values()) * held / (total or 1))
    return cores
