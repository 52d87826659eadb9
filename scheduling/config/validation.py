"""Finding contradictions: settings that are each valid, but together cannot do what was meant."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from django.db.models import Model

from scheduling.config import cluster_config, user_rules
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.models import Job, Limit, Membership, ParallelEnvironment, Queue, Resource, Site
from scheduling.planner.cluster import CPUS, MEM, UNLIMITED


class Finding(NamedTuple):
    """One contradiction, with a message that says how to resolve it."""

    text: str
    # A change to one of these rows, or to any row of these models, is refused if it causes the
    # contradiction. Any other change only gets a warning: it is right in itself, and the other
    # settings must follow it.
    refuses: tuple[Model | type[Model], ...] = ()
    stops_jobs: bool = False  # If so, a site file is refused for it too. See change_checks.py.


def find_contradictions() -> list[Finding]:
    """Return every contradiction in the settings as the current transaction sees them."""
    config = cluster_config.current()
    checks = (
        _check_queues,
        _check_routes,
        _check_defaults,
        _check_limits,
        _check_resources,
        _check_users,
    )
    return [finding for check in checks for finding in check(config)]


def _check_users(config: ClusterConfig) -> Iterator[Finding]:
    return map(Finding, user_rules.existing_violations())


def _check_queues(config: ClusterConfig) -> Iterator[Finding]:
    routing = Queue.objects.filter(name__in=list(config.routes))
    for queue in routing.exclude(nodes=None):
        yield Finding(
            f"The queue {queue} has routes, so it runs no jobs itself and its nodes are ignored. "
            "Give it either nodes or routes.",
            (queue,),
        )
    unfinished = Job.objects.filter(ended_at=None, queue__in=routing)
    for pk in unfinished.values_list("queue", flat=True).distinct():
        queue = config.queues[config.queue_names[pk]]
        yield Finding(
            f"The queue {queue} has unfinished jobs, which cannot start there once it has routes. "
            "Move them or let them finish, or make a new queue for the routes.",
            (queue,),
            stops_jobs=True,
        )
    for queue in routing:
        if queue.tier or queue.preemption or queue.priority or not queue.started:
            yield Finding(
                f"The queue {queue} has routes, so its priority, preemption and being stopped have "
                "no effect. Set them on the queues that it leads to."
            )
    hosts = {host.id for host in config.cluster.hosts}
    for name, rule in config.cluster.queues.items():
        if rule.hosts and not rule.hosts & hosts:
            text = f"No node of the queue {name} takes jobs. Give it one that has cores."
            yield Finding(text, (config.queues[name],))
    for environment in config.cluster.environments:
        if environment.queues and environment.queues <= config.routes.keys():
            yield Finding(
                f"The parallel environment {environment.name} is only in routing queues, "
                "where no job runs. Choose the queues that they lead to.",
                (ParallelEnvironment, Queue),
            )


def _walltime_range(queue: Queue) -> tuple[int, int]:
    return queue.min_walltime_seconds or 0, queue.max_walltime_seconds or UNLIMITED


def _accepts_walltime(queue: Queue, seconds: int) -> bool:
    low, high = _walltime_range(queue)
    return low <= seconds <= high


def _is_restricted(queue: Queue) -> bool:
    return bool(queue.users.all() or queue.projects.all())


def _explain_incompatible(one: Queue, other: Queue) -> str:
    """Return why no job can be admitted by both queues, or "" if one can."""
    lows, highs = zip(_walltime_range(one), _walltime_range(other), strict=True)
    if max(lows) > min(highs):
        return "no walltime is within the limits of both"
    users = [{user.pk for user in queue.users.all()} for queue in (one, other)]
    projects = [{project.pk for project in queue.projects.all()} for queue in (one, other)]
    # A list of users and a list of projects can always overlap, so only like lists are compared.
    if (all(users) and not any(projects)) or (all(projects) and not any(users)):
        if not (set.intersection(*users) or set.intersection(*projects)):
            return "nobody has access to both"
    return ""


def _admits_every_job(first: Queue, entry: Queue, later: Queue, config: ClusterConfig) -> bool:
    """Return whether `first` admits every job that could go from `entry` to `later`."""
    lows, highs = zip(_walltime_range(entry), _walltime_range(later), strict=True)
    own, others = (config.cluster.queues[queue.name].hosts for queue in (first, later))
    return (
        _accepts_walltime(first, max(lows))
        and _accepts_walltime(first, min(highs))
        and (own is None or (others is not None and others <= own))
        and not (_is_restricted(first) or first.max_array_size)
        and all(rule.queue != first.name for rule in config.cluster.limits)
        and not any(environment.queues for environment in config.cluster.environments)
    )


def _check_routes(config: ClusterConfig) -> Iterator[Finding]:
    for name in config.routes:
        entry = config.queues[name]
        destinations = [config.queues[each] for each in config.destinations(name)]
        for position, destination in enumerate(destinations):
            earlier = (queue for queue in destinations[:position] if queue.enabled)
            shadowing = (q for q in earlier if _admits_every_job(q, entry, destination, config))
            if reason := _explain_incompatible(entry, destination):
                yield Finding(
                    f"No job could take the route from {entry} to {destination}: {reason}.",
                    (Queue,),
                )
            elif first := next(shadowing, None):
                yield Finding(
                    f"Jobs go from {entry} to {destination} only while {first} is closed, since "
                    f"{first} comes first and takes them all. Put {destination} before it, or "
                    f"limit {first}."
                )
        seconds = entry.default_walltime_seconds or entry.max_walltime_seconds
        if seconds and not any(_accepts_walltime(queue, seconds) for queue in destinations):
            walltime = units.format_duration(seconds)
            yield Finding(
                f"A job in {entry} that gives no walltime gets {walltime}, which none of "
                f"the queues that it leads to takes. Give {entry} another default walltime.",
                (Queue,) if entry.default_walltime_seconds else (),
            )


def _check_defaults(config: ClusterConfig) -> Iterator[Finding]:
    if not (queue := config.default_queue):
        return
    destinations = [config.queues[name] for name in config.destinations(queue.name)]
    is_open = queue.enabled and any(destination.enabled for destination in destinations)
    # If every queue is closed, the admins mean to close the whole site.
    if not is_open and any(config.queues[name].enabled for name in config.cluster.queues):
        state = "leads only to closed queues" if queue.enabled else "is closed"
        yield Finding(
            f"The default queue, {queue}, {state}, so a job that names no queue is refused. "
            "Choose another default in the site settings, or close every queue.",
            (Queue, Site),
        )
    cores = config.site.default_ncpus
    memory = config.site.default_mem_bytes or 0
    sizes = [host.capacity for host in config.hosts_of(queue.name)]
    if sizes and not any(cores <= capacity[CPUS] and memory <= capacity[MEM] for capacity in sizes):
        size = units.format_count(cores, "core")
        if memory:
            size += f" and {units.format_size(memory)}"
        yield Finding(
            f"No node of the default queue, {queue}, has the {size} that a job gets by default.",
            (Queue, Site),
        )


def _is_tighter(other: Limit, limit: Limit) -> bool:
    """Return whether `other`, which covers at least the same jobs, is always reached first."""
    if other.qos_id not in (None, limit.qos_id):
        return False
    counts_them_together = other.per in ("", limit.per) or getattr(limit, other.per, None)
    theirs = other.caps
    return bool(counts_them_together) and all(
        theirs.get(limit_type, UNLIMITED) < own for limit_type, own in limit.caps.items()
    )


def _check_limits(config: ClusterConfig) -> Iterator[Finding]:
    limits = list(Limit.objects.select_related("queue", "project", "user"))
    by_scope: dict[tuple[int | None, ...], list[Limit]] = defaultdict(list)
    for limit in limits:
        by_scope[limit.queue_id, limit.project_id, limit.user_id].append(limit)
    members = set(Membership.objects.values_list("project", "user")) if limits else set()
    for limit in limits:
        if reason := _explain_unreachable(limit, config, members):
            yield Finding(f"The limit {limit} can never bind: {reason}.", (limit,))
        scopes = product(*({None, pk} for pk in (limit.queue_id, limit.project_id, limit.user_id)))
        wider = (other for scope in scopes for other in by_scope.get(scope, ()))
        if tighter := next((other for other in wider if _is_tighter(other, limit)), None):
            yield Finding(
                f"The limit {limit} can never bind: {tighter} covers its jobs, and is lower.",
                (limit,),
            )
        if 0 in (
            limit.running_jobs,
            limit.cores,
            limit.queued_jobs,
            limit.queued_tasks,
            limit.nodes,
            limit.mem_bytes,
        ):
            if not (limit.user or limit.project or limit.qos_id):
                where = f" in {limit.queue}" if limit.queue else ""
                text = f"The limit {limit} refuses every job{where}. Close or stop queues instead."
                yield Finding(text, (limit,), stops_jobs=True)
        hosts = config.hosts_of(limit.queue.name) if limit.queue else config.cluster.hosts
        if limit.cores and hosts and all(host.jobs_per_core == 1 for host in hosts):
            total = sum(host.capacity[CPUS] for host in hosts)
            if limit.cores > total:
                yield Finding(f"The limit {limit} allows {limit.cores} cores, of only {total}.")


def _explain_unreachable(limit: Limit, config: ClusterConfig, members: set[tuple[int, int]]) -> str:
    """Return why no job can ever match the limit, or "" if one can."""
    user, project = limit.user, limit.project
    if user and project and not (project.open or user.is_superuser):
        if (project.pk, user.pk) not in members:
            return f"{user} is not in the project {project}"
    if not limit.queue:
        return ""
    queue = config.queues[limit.queue.name]
    if queue.name in config.routes:
        return f"{queue} only passes jobs on, and they count in the queue where they arrive"
    users, projects = queue.users.all(), queue.projects.all()
    if _is_restricted(queue):
        by_name = users and (not user or user in users)
        if not (by_name or (projects and (not project or project in projects))):
            return f"the queue {queue} is not open to {user or project}"
    return ""


def _check_resources(config: ClusterConfig) -> Iterator[Finding]:
    by_node = {name for name, rule in config.cluster.resources.items() if rule.total is None}
    nodes = config.nodes.values()
    for name in sorted({name for node in nodes for name in node.resources} - by_node):
        yield Finding(
            f"Nodes give a value for {name}, which is not a resource that nodes have. "
            "Take it out of their resources.",
            (Resource,),
        )
