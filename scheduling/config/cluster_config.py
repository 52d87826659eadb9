"""`ClusterConfig`, each process's cached copy of the site's settings, queues and nodes.

Any change to them stores a new version in the database, and settings_log.py notes what it touched.
`current` then reads just that again. conversion.py makes the planner's types of the models.
"""

import copy
import re
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, TypeVar

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.utils import timezone

from nodes.models import Node
from scheduling.config import conversion, settings_log
from scheduling.config.settings_log import Changes, Part
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.db import notify
from scheduling.db.prepared_queries import prepared
from scheduling.models import (
    Membership,
    Project,
    Qos,
    Queue,
    Reservation,
    Resource,
    Route,
    SchedulerState,
    Site,
)
from scheduling.planner import cluster as planning
from scheduling.planner.cluster import Cluster, Host

MAX_ROWS_BY_ID = 500  # If more rows of a table have changed, all of it is read.
_Value = TypeVar("_Value")


class ClusterConfig:
    """The site's settings at one version. `cluster` is the planner's form of them.

    Threads share it, so never change it. The load and connection state of its nodes may be out of
    date. A later version shares with it every part that has not changed.
    """

    def __init__(self, version: str) -> None:
        self.version = version
        resources = list(Resource.objects.all())
        self.aliases = {resource.name: resource.means for resource in resources if resource.means}
        self.cluster = Cluster((), {}, resources=conversion.resource_rules(resources))
        self.nodes: dict[int, Node] = {}
        self._reservations: dict[int, Reservation] = {}
        self._site_limits: list[planning.LimitRule] = []
        self._member_limits: dict[int, planning.LimitRule] = {}  # By the membership's id.
        self._empty_caches()
        self._read_site()
        self._read_queues()
        self._read_nodes()
        self._read_site_limits()
        self._read_member_limits()
        self._read_reservations()
        self._read_users()
        self._read_projects()

    def updated(self, version: str, changes: Changes) -> "ClusterConfig":
        """Return the config of a later version, after reading only the parts that have changed."""
        if Part.EVERYTHING in changes:
            return ClusterConfig(version)
        new = copy.copy(self)
        new.version = version
        if Part.SITE in changes:
            new._read_site()
        if Part.QUEUES in changes:
            new._read_queues()
        if Part.NODES in changes:
            new._read_nodes(changes[Part.NODES])
        if Part.LIMITS in changes or Part.QUEUES in changes:  # A limit holds its queue's name.
            new._read_site_limits()
        if Part.MEMBERS in changes:
            new._read_member_limits(changes[Part.MEMBERS])
        has_same_hosts = new.cluster.hosts is self.cluster.hosts
        new._read_reservations(changes.get(Part.RESERVATIONS, set()) if has_same_hosts else None)
        if Part.USERS in changes:
            new._read_users()
        if Part.PROJECTS in changes:
            new._read_projects()
        new._empty_caches()
        if new.routes is self.routes and new.cluster.hosts is self.cluster.hosts:
            new._hosts_by_queue, new._hosts_by_size = self._hosts_by_queue, self._hosts_by_size
        return new

    # Reading. Each method replaces attributes, and changes nothing that an earlier version shares.

    def _empty_caches(self) -> None:
        """These are filled on demand."""
        self._user_names: dict[int, str] = {}
        self._project_names: dict[int, str] = {}
        self._projects_by_user: dict[int, list[Project]] = {}
        self._hosts_by_queue: dict[str, tuple[Host, ...]] = {}
        self._hosts_by_size: dict[str, list[Host]] = {}

    def _read_site(self) -> None:
        self.site = Site.objects.get()
        self._renew_policy()

    def _renew_policy(self) -> None:
        self.cluster = self.cluster.revised(policy=conversion.policy(self.site, self.cluster.hosts))

    def _read_queues(self) -> None:
        self.queues = {q.name: q for q in Queue.objects.prefetch_related("users", "projects")}
        self.access_lists = {
            name: (set(queue.users.all()), set(queue.projects.all()))
            for name, queue in self.queues.items()
        }
        self.queue_names = {queue.pk: name for name, queue in self.queues.items()}
        self.qos = {q.name: q for q in Qos.objects.prefetch_related("users", "projects", "queues")}
        self.routes = Route.by_name()
        running = (queue for name, queue in self.queues.items() if name not in self.routes)
        self.cluster = self.cluster.revised(
            queues=conversion.queue_rules(running),
            environments=conversion.environment_rules(),
            qos={name: conversion.qos_rule(qos) for name, qos in self.qos.items()},
        )

    def _read_nodes(self, ids: set[int] | None = None) -> None:
        """Read the nodes with these ids, or all of them."""
        rows = Node.objects.all()
        if ids is None or len(ids) > MAX_ROWS_BY_ID:
            self.nodes = read = {node.pk: node for node in rows}
            has_same_order = False
        else:
            read = {node.pk: node for node in rows.filter(pk__in=ids)}
            old_names = {pk: self.nodes[pk].name for pk in ids if pk in self.nodes}
            has_same_order = old_names == {pk: node.name for pk, node in read.items()}
            self.nodes = known = self.nodes | read
            if not has_same_order:
                order = rows.values_list("pk", flat=True)
                self.nodes = {pk: known[pk] for pk in order if pk in known}
        old_hosts, rules = self.cluster.index.by_id, self.cluster.resources
        hosts = {
            pk: _old_if_equal(old_hosts.get(pk), conversion.to_host(node, rules))
            for pk, node in read.items()
            if node.cpus != 0
        }
        if not has_same_order or any(hosts.get(pk) is not old_hosts.get(pk) for pk in read):
            in_order = (hosts.get(pk) if pk in read else old_hosts.get(pk) for pk in self.nodes)
            self.cluster = self.cluster.revised(hosts=tuple(filter(None, in_order)))
            self._renew_policy()

    def _read_site_limits(self) -> None:
        old = {rule.name: rule for rule in self._site_limits}
        self._site_limits = [_old_if_equal(old.get(r.name), r) for r in conversion.limit_rules()]
        self._join_limits()

    def _read_member_limits(self, ids: set[int] | None = None) -> None:
        """Read the caps of the memberships with these ids, or of all."""
        old = self._member_limits
        rows, kept = Membership.objects.all(), {}
        if ids is not None and len(ids) <= MAX_ROWS_BY_ID:
            rows, kept = rows.filter(pk__in=ids), {pk: old[pk] for pk in old.keys() - ids}
        read = conversion.member_rules(rows)
        self._member_limits = kept | {pk: _old_if_equal(old.get(pk), read[pk]) for pk in read}
        self._join_limits()

    def _join_limits(self) -> None:
        of_members = (self._member_limits[pk] for pk in sorted(self._member_limits))
        self.cluster = self.cluster.revised(limits=(*self._site_limits, *of_members))

    def _read_reservations(self, ids: set[int] | None = None) -> None:
        """Read the reservations with these ids, or all of them, and drop those that have ended."""
        now = timezone.now()
        rows, kept = Reservation.objects.filter(ends_at__gt=now), {}
        if ids is not None and len(ids) <= MAX_ROWS_BY_ID:
            rows = rows.filter(pk__in=ids)
            kept = {pk: r for pk, r in self._reservations.items() if pk not in ids}
        rows = rows.select_related("owner", "project").prefetch_related("users", "projects")
        known = kept | {each.pk: each for each in rows}
        self._reservations = {pk: known[pk] for pk in sorted(known) if known[pk].ends_at > now}
        self.reservations = [each for each in self._reservations.values() if each.approved]
        old, hosts = self.cluster.reservations, self.cluster.index.by_id
        self.cluster = self.cluster.revised(
            reservations={
                str(each.pk): old[str(each.pk)]
                if each.pk in kept
                else _old_if_equal(
                    old.get(str(each.pk)), conversion.advance_reservation(each, hosts)
                )
                for each in self.reservations
            }
        )

    def _read_users(self) -> None:
        # The ids of disabled users, whose jobs are held.
        self.disabled = set(User.objects.filter(is_active=False).values_list("id", flat=True))

    def _read_projects(self) -> None:
        self.open_projects = list(Project.objects.filter(open=True).order_by("id"))

    # Looking up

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
        for candidate in sorted(self._reservations.values(), key=lambda r: not r.approved):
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
        if queue not in self._hosts_by_queue:
            sets = [self.cluster.queues[name].hosts for name in self.destinations(queue)]
            self._hosts_by_queue[queue] = tuple(
                h for h in self.cluster.hosts if any(ids is None or h.id in ids for ids in sets)
            )
        return list(self._hosts_by_queue[queue])

    def one_of_each_size(self, queue: str) -> list[Host]:
        """Return one of the queue's nodes for each distinct size and kind that they have."""
        if queue not in self._hosts_by_size:
            by_size = {(self.cluster.sizes[h.id], h.kind): h for h in self.hosts_of(queue)}
            self._hosts_by_size[queue] = list(by_size.values())
        return self._hosts_by_size[queue]


def _old_if_equal(old: _Value | None, new: _Value) -> _Value:
    """Keep a dataclass that has not changed. The planner compares these by identity."""
    value: Any = new
    names = (field.name for field in fields(value))
    if old is not None and all(getattr(old, name) == getattr(new, name) for name in names):
        return old
    return new


# The latest config, and the one before. That one is of use if the latest was rolled back.
_cached: tuple[ClusterConfig, ...] = ()


@prepared
def _settings_version() -> QuerySet[SchedulerState, tuple[str]]:
    return SchedulerState.objects.values_list("settings_version")


def current(version: str | None = None) -> ClusterConfig:
    """Return the present config. A caller that already has the settings' version saves a query."""
    global _cached
    if not version:
        [(version,)] = _settings_version()
    cached = _cached
    if cached and cached[0].version == version:
        return cached[0]
    for old in cached:
        if (changes := settings_log.between(old.version, version)) is not None:
            config = old.updated(version, changes)
            _cached = config, old
            return config
    config = ClusterConfig(version)
    _cached = (config,)
    return config


def announce_change(part: Part = Part.EVERYTHING, ids: Iterable[int] = ()) -> str:
    """Make every process read a part of the settings again, and return their new version.

    Saving or deleting a row calls this: see change_signals.py. Call it yourself after a queryset's
    `update`.
    """
    version = settings_log.record(part, ids)
    notify.wake_scheduler()
    return version
