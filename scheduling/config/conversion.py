"""Converts the models of the site's settings to the planner's own types."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from django.db.models import QuerySet

from nodes.models import Node
from scheduling.core import gpu_types
from scheduling.core.charging import Billing
from scheduling.core.limit_types import CORES
from scheduling.models import (
    Limit,
    Membership,
    ParallelEnvironment,
    Qos,
    Queue,
    Reservation,
    Resource,
    Site,
)
from scheduling.planner import cluster as planning
from scheduling.planner import gpu_choice
from scheduling.planner.cluster import UNLIMITED, Host, ResourceRule
from scheduling.planner.reservation_placement import whole_node


def resource_rules(resources: Iterable[Resource]) -> dict[str, ResourceRule]:
    """Convert the site's resources. One that `means` another is only an alias for it."""
    rules = {r.name: ResourceRule(r.kind, r.total) for r in resources if not r.means}
    return {**rules, planning.SCRATCH: ResourceRule("size")}


def policy(site: Site, hosts: Iterable[Host]) -> planning.Policy:
    """Convert the site's settings. A job's size is its part of the cores of these nodes."""
    known = (host.cores for host in hosts if host.capacity[planning.CPUS] < UNLIMITED)
    return planning.Policy(
        site.backfill_depth,
        site.fair_share_points,
        site.age_points,
        max_age_seconds=site.age_ceiling_seconds,
        points_per_core=site.size_points and site.size_points / (sum(known) or 1),
        half_life_seconds=site.fair_share_half_life_seconds,
        billing=Billing.parse(site.billing, site.billing_weights),
    )


def queue_rules(queues: Iterable[Queue]) -> dict[str, planning.QueueRule]:
    """Convert the queues that run jobs. A queue setting reaches the planner here."""
    members = defaultdict(set)
    for queue_id, node_id in Queue.nodes.through.objects.values_list("queue_id", "node_id"):
        members[queue_id].add(node_id)
    return {
        queue.name: planning.QueueRule(
            queue.name,
            hosts=frozenset(members[queue.pk]) or None,
            started=queue.started,
            priority=queue.priority,
            spread=queue.placement == "spread",
            tier=queue.tier,
            preemption=queue.preemption,
            grace_seconds=queue.preemption_grace_seconds,
            min_walltime_seconds=queue.min_walltime_seconds or 0,
            billing=Billing.parse(queue.billing, queue.billing_weights) if queue.billing else None,
        )
        for queue in queues
    }


def qos_rule(qos: Qos) -> planning.QosRule:
    return planning.QosRule(
        qos.name,
        priority=qos.priority,
        charge_factor=qos.charge_factor,
        tier=qos.preemption_tier,
        preemption="" if qos.preemption == "never" else qos.preemption or None,
        grace_seconds=qos.preemption_grace_seconds,
    )


def environment_rules() -> tuple[planning.EnvironmentRule, ...]:
    return tuple(
        planning.EnvironmentRule(e.name, e.rule, frozenset(q.name for q in e.queues.all()))
        for e in ParallelEnvironment.objects.prefetch_related("queues")
    )


def limit_rules() -> tuple[planning.LimitRule, ...]:
    def rule(limit: Limit) -> planning.LimitRule:
        queue, project, user = (str(row or "") for row in (limit.queue, limit.project, limit.user))
        return planning.LimitRule(
            limit.name, queue, project, user, limit.per, limit.caps, qos=str(limit.qos or "")
        )

    return tuple(map(rule, Limit.objects.select_related("queue", "qos", "project", "user")))


def member_rules(members: QuerySet[Membership]) -> dict[int, planning.LimitRule]:
    """Convert the caps that leads set on members into limits, which apply beside the admins'.

    The result is by the id of the membership.
    """
    capped = members.exclude(max_cores=None, max_core_hours=None)
    rows = capped.values_list(
        "pk", "project__name", "user__username", "max_cores", "max_core_hours"
    )
    return {
        pk: planning.LimitRule(
            f"{user} in {project}",
            project=project,
            user=user,
            caps={} if cores is None else {CORES: cores},
            of_member=True,
            core_seconds=UNLIMITED if hours is None else hours * 3600,
        )
        for pk, project, user, cores, hours in rows
    }


def advance_reservation(
    reservation: Reservation, hosts: Mapping[int, Host]
) -> planning.AdvanceReservation:
    times = tuple((start, end) for start, end in reservation.times)
    parts = {
        part["node"]: gpu_choice.as_held_on(hosts.get(part["node"]), part["amounts"])
        for part in reservation.placement
    }
    for part in reservation.placement:  # A node's size may have changed, or become known, since.
        if part.get("is_whole") and (host := hosts.get(part["node"])):
            parts[host.id] = gpu_choice.as_held_on(host, whole_node(host))
    project = reservation.project
    payer = planning.Owner(reservation.owner.username, project.name) if project else None
    return planning.AdvanceReservation(str(reservation), times, parts, payer, reservation.queue)


def to_host(node: Node, rules: Mapping[str, ResourceRule]) -> Host:
    """Convert a node. Until it has connected, any size that it does not declare is unlimited."""
    capacity = {
        planning.CPUS: node.schedulable_cpus or UNLIMITED,
        planning.MEM: node.total_mem_bytes or UNLIMITED,
        planning.GPUS: node.total_gpus,
        planning.SCRATCH: UNLIMITED,
    }
    gpus_by_type = node.gpus_by_type
    if len(gpus_by_type) > 1:
        capacity |= {gpu_types.PREFIX + name: count for name, count in gpus_by_type.items()}
    attributes = {}
    for name, value in node.resources.items():
        with suppress(KeyError, ValueError):  # Its resource has been removed or changed since.
            if rules[name].is_consumed:
                capacity[name] = rules[name].amount(str(value))
            else:
                attributes[name] = rules[name].attribute(str(value))
    return Host(
        node.pk,
        node.name,
        capacity,
        hostname=node.facts.get("hostname", ""),
        arch=node.facts.get("arch", ""),
        features=frozenset(feature.lower() for feature in node.features),
        attributes=attributes,
        swap_bytes=node.facts.get("swap_total", UNLIMITED),
        jobs_per_core=node.jobs_per_core,
        weight=node.weight,
        facts={
            "kernel": node.facts.get("kernel", "").lower(),
            "criu": bool(node.facts.get("criu")),
        },
        harvested=node.harvest,
        topology=node.topology,
        threads_per_cpu=node.threads_per_cpu,
        gpu_types=gpus_by_type,
    )


def check_limited_resources(values: Mapping[str, Any], resources: Iterable[Resource]) -> None:
    """Raise ValueError unless each name is a type of GPU, or a resource that jobs use up."""
    used_up = [name for name, rule in resource_rules(resources).items() if rule.is_consumed]
    for name in values:
        if name not in used_up and not name.startswith(gpu_types.PREFIX):
            raise ValueError(f"{name} is not gpu:TYPE, or one of these: {', '.join(used_up)}")


def check_node_resources(values: Mapping[str, Any], resources: Iterable[Resource]) -> None:
    """Raise ValueError unless each name is a resource of nodes, with a value of its kind."""
    rules = resource_rules(resource for resource in resources if resource.total is None)
    for name, value in values.items():
        if name not in rules:
            raise ValueError(f"{name} is not one of the resources of nodes: {', '.join(rules)}")
        if rules[name].is_consumed:
            rules[name].amount(str(value))
