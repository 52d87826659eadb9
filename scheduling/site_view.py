"""The site's settings, queues and nodes, read once for each change to any of them."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from django.db.models import signals

from nodes.models import Node
from scheduling.loop import wake
from scheduling.models import ParallelEnvironment, Project, Queue, Resource, Route, Site, Turn
from scheduling.models.site import random_key
from scheduling.planner import cluster as planning
from scheduling.planner.cluster import BOUNDLESS, Cluster, Host, ResourceRule


class SiteView:
    """Shared between threads, so read-only. Its nodes' load and links may be out of date."""

    def __init__(self, version: str) -> None:
        self.version = version
        self.site = Site.objects.get()
        self.queues = {queue.name: queue for queue in Queue.objects.all()}
        self.nodes = {node.pk: node for node in Node.objects.all()}
        self.open_projects = list(Project.objects.filter(open=True).order_by("id"))
        self.queue_names = {queue.pk: name for name, queue in self.queues.items()}
        self.routes = Route.by_name()
        resources = list(Resource.objects.all())
        self.aliases = {resource.name: resource.means for resource in resources if resource.means}
        rules = {r.name: ResourceRule(r.kind, r.total) for r in resources if not r.means}
        rules[planning.SCRATCH] = ResourceRule("size")
        self.cluster = Cluster(
            hosts=tuple(_host(node, rules) for node in self.nodes.values()),
            queues=self._queue_rules(),
            environments=_environment_rules(),
            resources=rules,
        )

    @property
    def default_queue(self) -> Queue | None:
        wanted = self.site.default_queue_id
        return next((queue for queue in self.queues.values() if wanted in (None, queue.pk)), None)

    def destinations(self, queue: str) -> list[str]:
        """The queues with nodes that a queue stands for: itself, or where its routes lead."""
        found, pending, seen = [], [queue], set()
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                pending += reversed(self.routes.get(name, ()))
                if name not in self.routes:
                    found.append(name)
        return found

    def hosts_of(self, queue: str) -> list[Host]:
        sets = [self.cluster.queues[name].hosts for name in self.destinations(queue)]
        return [h for h in self.cluster.hosts if any(ids is None or h.id in ids for ids in sets)]

    def _queue_rules(self) -> dict[str, planning.QueueRule]:
        members = defaultdict(set)
        for queue, node in Queue.nodes.through.objects.values_list("queue_id", "node_id"):
            members[queue].add(node)
        return {
            name: planning.QueueRule(name, frozenset(members[queue.pk]) or None, queue.started)
            for name, queue in self.queues.items()
            if name not in self.routes
        }


def _environment_rules() -> tuple[planning.EnvironmentRule, ...]:
    return tuple(
        planning.EnvironmentRule(e.name, e.rule, frozenset(q.name for q in e.queues.all()))
        for e in ParallelEnvironment.objects.prefetch_related("queues")
    )


def _host(node: Node, rules: dict[str, ResourceRule]) -> Host:
    """A node that has never been reached may have anything that it does not declare."""
    capacity = {
        planning.CPUS: node.total_cpus or BOUNDLESS,
        planning.MEM: node.total_mem_bytes or BOUNDLESS,
        planning.GPUS: node.gpus,
        planning.SCRATCH: BOUNDLESS,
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
        swap_bytes=node.facts.get("swap_total", BOUNDLESS),
    )


def check_node_resources(values: dict[str, Any]) -> None:
    """Raise ValueError unless each is a resource that nodes can have, with a value of its kind."""
    rules = {r.name: ResourceRule(r.kind) for r in Resource.objects.filter(means="", total=None)}
    rules[planning.SCRATCH] = ResourceRule("size")
    for name, value in values.items():
        if name not in rules:
            raise ValueError(f"{name} is not one of the resources of nodes: {', '.join(rules)}")
        if rules[name].is_consumed:
            rules[name].amount(str(value))


_cached: SiteView | None = None


def current(version: str | None = None) -> SiteView:
    global _cached
    version = version or Turn.objects.values_list("settings_version", flat=True).get()
    view = _cached
    if view is None or view.version != version:
        view = _cached = SiteView(version)
    return view


def announce_change(**_: Any) -> str:
    """Returns the new version."""
    Turn.objects.update(settings_version=(version := random_key()))
    wake.send()
    return version


def watch_for_changes() -> None:
    for model in (Site, Queue, Route, Node, Resource, ParallelEnvironment, Project):
        signals.post_save.connect(announce_change, model)
        signals.post_delete.connect(announce_change, model)
    for through in (Queue.nodes.through, ParallelEnvironment.queues.through):
        signals.m2m_changed.connect(announce_change, through)
