"""`ClusterConfig`, each process's cached copy of the site's settings, queues and nodes.

Any change to them stores a new version in the database, and `current` then reads them all again.
This is also where the models are converted to the planner's own types.
"""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from django.contrib.auth.models import User
from django.db.models import QuerySet, signals
from django.utils import timezone

from nodes.models import Node
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.limit_types import CORES
from scheduling.db import locking, notify
from scheduling.db.prepared_queries import prepared
from scheduling.models import (
    Allocation,
    Limit,
    Membership,
    ParallelEnvironment,
    Project,
    Queue,
    Reservation,
    Resource,
    Route,
    SchedulerState,
    Site,
)
from scheduling.models.site import random_key
from scheduling.planner import cluster as planning
from scheduling.planner.cluster import UNLIMITED, Cluster, Host, ResourceRule


class ClusterConfig:
    """The site's settings at one version. `cluster` is the planner's form of them.

    Threads share it, so never change it. The load and connection state of its nodes may be out of
    date.
    """

    def __init__(self, version: str) -> None:
        self.version = version
        self.site = Site.objects.get()
        self.queues = {q.name: q for q in Queue.objects.prefetch_related("users", "projects")}
        self.access_lists = {
            name: (set(queue.users.all()), set(queue.projects.all()))
            for name, queue in self.queues.items()
        }
        unexpired = Reservation.objects.filter(ends_at__gt=timezone.now())
        unexpired = unexpired.select_related("owner", "project").prefetch_related(
            "users", "projects"
        )
        self.reservations = [each for each in unexpired if each.approved]
        self._unapproved = [each for each in unexpired if not each.approved]
        # The ids of disabled users, whose jobs are held.
        self.disabled = set(User.objects.filter(is_active=False).values_list("id", flat=True))
        # These four caches are filled on demand.
        self._user_names: dict[int, str] = {}
        self._project_names: dict[int, str] = {}
        self._projects_by_user: dict[int, list[Project]] = {}
        self._hosts_by_size: dict[str, list[Host]] = {}
        self.nodes = {node.pk: node for node in Node.objects.all()}
        self.open_projects = list(Project.objects.filter(open=True).order_by("id"))
        self.queue_names = {queue.pk: name for name, queue in self.queues.items()}
        self.routes = Route.by_name()
        resources = list(Resource.objects.all())
        # A resource that `means` another is only an alias for it.
        self.aliases = {resource.name: resource.means for resource in resources if resource.means}
        rules = {r.name: ResourceRule(r.kind, r.total) for r in resources if not r.means}
        rules[planning.SCRATCH] = ResourceRule("size")
        self.cluster = Cluster(
            hosts=tuple(_to_host(node, rules) for node in self.nodes.values() if node.cpus != 0),
            queues=self._queue_rules(),
            environments=_environment_rules(),
            resources=rules,
            limits=_limit_rules() + _member_rules(),
            reservations={str(r.id): _advance_reservation(r) for r in self.reservations},
            policy=planning.Policy(
                self.site.backfill_depth, self.site.fair_share_points, self.site.age_points
            ),
        )

    def owner(self, user_id: int, project_id: int) -> planning.Owner:
        """Return the names of a job's user and project, by which the planner knows its owner."""
        if user_id not in self._user_names:
            self._user_names = dict(User.objects.values_list("id", "username"))
        if project_id not in self._project_names:
            self._project_names = dict(Project.objects.values_list("id", "name"))
        return planning.Owner(self._user_names[user_id], self._project_names[project_id])

    def member_projects(self, user_id: int) -> list[Project]:
        """Return the projects that the user is a member of, in the order of joining."""
        if user_id not in self._projects_by_user:
            joined = Project.objects.filter(memberships__user=user_id)
            self._projects_by_user[user_id] = list(joined.order_by("memberships__id"))
        return self._projects_by_user[user_id]

    @property
    def default_queue(self) -> Queue | None:
        """The queue for jobs that name none: the site's choice, or else the oldest."""
        wanted = self.site.default_queue_id
        matching = (q for q in self.queues.values() if wanted is None or q.pk == wanted)
        return next(matching, None)

    def reservation(self, text: str, *, approved_or_not: bool = False) -> Reservation:
        """Find a reservation by its name, its number, or an id such as `R12.server`."""
        number = re.sub(r"\A[RSM]?(\d+)(\..*)?\Z", r"\1", text)
        for candidate in (*self.reservations, *self._unapproved):
            is_match = text == candidate.name or number == str(candidate.id)
            if is_match and candidate.ends_at > timezone.now():
                if candidate.approved or approved_or_not:
                    return candidate
                name = candidate.name or candidate
                message = f"the reservation {name} waits for an admin's approval"
                raise RequestError(ErrorCode.RESERVATION, message, text)
        raise RequestError(ErrorCode.RESERVATION, f"there is no reservation {excerpt(text)}", text)

    def destinations(self, queue: str) -> list[str]:
        """Return the queues that run a queue's jobs: itself, or the ends of its routes."""
        destinations = []
        pending = [queue]
        seen = set()
        while pending:
            name = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            if name in self.routes:
                pending += reversed(self.routes[name])
            else:
                destinations.append(name)
        return destinations

    def hosts_of(self, queue: str) -> list[Host]:
        """Return the nodes on which a queue's jobs may run."""
        sets = [self.cluster.queues[name].hosts for name in self.destinations(queue)]
        return [h for h in self.cluster.hosts if any(ids is None or h.id in ids for ids in sets)]

    def one_of_each_size(self, queue: str) -> list[Host]:
        """Return one of the queue's nodes for each distinct size that they have."""
        if queue not in self._hosts_by_size:
            by_size = {self.cluster.sizes[host.id]: host for host in self.hosts_of(queue)}
            self._hosts_by_size[queue] = list(by_size.values())
        return self._hosts_by_size[queue]

    def _queue_rules(self) -> dict[str, planning.QueueRule]:
        """Convert the queues that run jobs. A queue setting reaches the planner here."""
        members = defaultdict(set)
        for queue, node in Queue.nodes.through.objects.values_list("queue_id", "node_id"):
            members[queue].add(node)
        return {
            name: planning.QueueRule(
                name,
                hosts=frozenset(members[queue.pk]) or None,
                started=queue.started,
                priority=queue.priority,
                spread=queue.placement == "spread",
                urgent=queue.urgent,
                preemption=queue.preemption,
                grace_seconds=queue.preemption_grace_seconds,
                min_walltime_seconds=queue.min_walltime_seconds or 0,
            )
            for name, queue in self.queues.items()
            if name not in self.routes
        }


def _environment_rules() -> tuple[planning.EnvironmentRule, ...]:
    return tuple(
        planning.EnvironmentRule(e.name, e.rule, frozenset(q.name for q in e.queues.all()))
        for e in ParallelEnvironment.objects.prefetch_related("queues")
    )


def _limit_rules() -> tuple[planning.LimitRule, ...]:
    def rule(limit: Limit) -> planning.LimitRule:
        queue, project, user = (str(row or "") for row in (limit.queue, limit.project, limit.user))
        return planning.LimitRule(limit.name, queue, project, user, limit.per, limit.caps)

    return tuple(map(rule, Limit.objects.select_related("queue", "project", "user")))


def _member_rules() -> tuple[planning.LimitRule, ...]:
    """Convert the caps that leads set on members into limits, which apply beside the admins'."""
    capped = Membership.objects.exclude(max_cores=None, max_core_hours=None)
    rows = capped.values_list("project__name", "user__username", "max_cores", "max_core_hours")
    return tuple(
        planning.LimitRule(
            f"{user} in {project}",
            project=project,
            user=user,
            caps={} if cores is None else {CORES: cores},
            of_member=True,
            core_seconds=UNLIMITED if hours is None else hours * 3600,
        )
        for project, user, cores, hours in rows
    )


def _advance_reservation(reservation: Reservation) -> planning.AdvanceReservation:
    times = tuple((start, end) for start, end in reservation.times)
    parts = {part["node"]: part["amounts"] for part in reservation.placement}
    project = reservation.project
    payer = planning.Owner(reservation.owner.username, project.name) if project else None
    return planning.AdvanceReservation(str(reservation), times, parts, payer, reservation.queue)


def _to_host(node: Node, rules: dict[str, ResourceRule]) -> Host:
    """Convert a node. Until it has connected, any size that it does not declare is unlimited."""
    capacity = {
        planning.CPUS: node.schedulable_cpus or UNLIMITED,
        planning.MEM: node.total_mem_bytes or UNLIMITED,
        planning.GPUS: node.total_gpus,
        planning.SCRATCH: UNLIMITED,
    }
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
        facts={
            "kernel": node.facts.get("kernel", "").lower(),
            "criu": bool(node.facts.get("criu")),
        },
        harvested=node.harvest,
    )


def check_node_resources(values: dict[str, Any]) -> None:
    """Raise ValueError unless each name is a resource of nodes, with a value of its kind."""
    rules = {r.name: ResourceRule(r.kind) for r in Resource.objects.filter(means="", total=None)}
    rules[planning.SCRATCH] = ResourceRule("size")
    for name, value in values.items():
        if name not in rules:
            raise ValueError(f"{name} is not one of the resources of nodes: {', '.join(rules)}")
        if rules[name].is_consumed:
            rules[name].amount(str(value))


_cached: ClusterConfig | None = None


@prepared
def _settings_version() -> QuerySet[SchedulerState, tuple[str]]:
    return SchedulerState.objects.values_list("settings_version")


def current(version: str | None = None) -> ClusterConfig:
    """Return the present config. A caller that already has the settings' version saves a query."""
    global _cached
    if not version:
        [(version,)] = _settings_version()
    config = _cached
    if config is None or config.version != version:
        config = _cached = ClusterConfig(version)
    return config


def announce_change(**_: Any) -> str:
    """Make every process read the settings again, and return their new version.

    Saving or deleting a model calls this by a signal. Call it yourself after a queryset's `update`.
    """
    version = random_key()
    locking.state_row().update(settings_version=version)
    notify.wake_scheduler()
    return version


def _before_saving_user(instance: User, **_: Any) -> None:
    """Note whether the name or `is_active` changes. Other saves, as at sign-in, do not matter."""
    unchanged = User.objects.filter(is_active=instance.is_active, username=instance.username)
    instance.__dict__["_changes_cluster_config"] = (
        instance.pk and not unchanged.filter(pk=instance.pk).exists()
    )


def _after_saving_user(instance: User, **_: Any) -> None:
    if instance.__dict__.pop("_changes_cluster_config", False):
        announce_change()


def watch_for_changes() -> None:
    """Connect the signals that call `announce_change`. The app calls this at start-up."""
    signals.pre_save.connect(_before_saving_user, User)
    signals.post_save.connect(_after_saving_user, User)
    of_cluster = (Site, Queue, Route, Node, Resource, ParallelEnvironment, Limit, Reservation)
    for model in (*of_cluster, Project, Membership, Allocation):
        signals.post_save.connect(announce_change, model)
        signals.post_delete.connect(announce_change, model)
        for field in model._meta.many_to_many:
            signals.m2m_changed.connect(announce_change, field.remote_field.through)
