"""The guide's sections on the queues that a user may use, and the limits on their jobs there."""

from collections.abc import Collection
from dataclasses import dataclass

from django.contrib.auth.models import User

from scheduling.accounting import days
from scheduling.accounting.member_caps import used_by_members
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.jobspec import JobSpec
from scheduling.core.limit_types import LIMIT_TYPES, parse_resource_caps
from scheduling.lifecycle.admission import chargeable_projects, has_access
from scheduling.lifecycle.job_defaults import default_walltime, fill_defaults
from scheduling.lifecycle.qos import may_use
from scheduling.models import Project
from scheduling.planner.cluster import CPUS, GPUS, MEM, UNLIMITED, LimitRule


@dataclass
class QueueSize:
    """The size of a queue. Cores and memory are None until one of its nodes has connected."""

    nodes: int
    cores: int | None  # In all.
    node_cores: int | None  # The maximum on one node, as are the next two.
    node_mem_bytes: int | None
    node_gpus: int
    default_mem_bytes: int  # For each chunk, slot or task.


@dataclass
class QueueTerms:
    """One queue's limits and policies, as they apply to the user."""

    name: str
    is_default: bool
    starts_jobs: bool
    only_for: list[str]  # The user's projects that it accepts. Empty if it accepts them all.
    route_to: list[str]
    min_walltime_seconds: int | None
    max_walltime_seconds: int | None
    default_walltime_seconds: int | None
    max_array_size: int
    size: QueueSize | None  # A routing queue has none.
    priority: int
    urgent: bool
    preemption: str


@dataclass
class UserLimit:
    """A limit that applies to the user.

    An empty queue or project means any. With no `per`, all the jobs that match count together.
    """

    queue: str
    project: str
    qos: str
    per: str
    by_lead: bool
    running_jobs: int | None
    queued_jobs: int | None
    queued_tasks: int | None
    cores: int | None
    gpus: int | None
    mem_bytes: int | None
    nodes: int | None
    resources: dict[str, int | str]
    core_hours: int | None
    core_seconds_used: int | None  # By the user, against `core_hours`.

    @property
    def amounts(self) -> list[str]:
        """Each cap in words, such as "64 cores"."""
        counts_first = sorted(LIMIT_TYPES, key=lambda each: each.resource not in ("", "jobs"))
        caps = {each: getattr(self, each.name) for each in counts_first}
        caps |= parse_resource_caps(self.resources)
        words = [each.describe(cap) for each, cap in caps.items() if cap is not None]
        if self.core_hours is not None:
            words.append(units.format_count(self.core_hours, "core-hour"))
        return words


def bounded(amount: int) -> int | None:
    """Return the amount, or None for the planner's `UNLIMITED`."""
    return amount if amount < UNLIMITED else None


def _admits(queue: str, user: User, project: Project | None, config: ClusterConfig) -> bool:
    return config.queues[queue].enabled and has_access(queue, user, project, config)


def reachable_queues(
    queue: str, user: User, project: Project | None, config: ClusterConfig
) -> list[str]:
    """Return the queues with nodes that a job of this user and project can reach from `queue`."""
    destinations = config.destinations(queue) if _admits(queue, user, project, config) else []
    return [name for name in destinations if _admits(name, user, project, config)]


def projects_by_open_queue(user: User, config: ClusterConfig) -> dict[str, list[Project | None]]:
    """Return each queue that is open to the user, with those of their projects that it accepts.

    A user who has no project yet gets None in its place.
    """
    own_projects: list[Project | None] = [*chargeable_projects(user, config)] or [None]
    accepted = {
        name: [p for p in own_projects if reachable_queues(name, user, p, config)]
        for name, queue in config.queues.items()
        if not queue.hidden
    }
    return {name: projects for name, projects in accepted.items() if projects}


def _queue_size(queue: str, config: ClusterConfig) -> QueueSize:
    hosts = config.hosts_of(queue)
    hosts = [host for host in hosts if not host.harvested] or hosts
    cores = [host.cores for host in hosts if host.capacity[CPUS] < UNLIMITED]
    memory = [host.capacity[MEM] for host in hosts if host.capacity[MEM] < UNLIMITED]
    spec = JobSpec("slurm")
    fill_defaults(spec, config.one_of_each_size(queue), config, config.queues[queue])
    return QueueSize(
        nodes=len(hosts),
        cores=sum(cores) or None,
        node_cores=max(cores, default=None),
        node_mem_bytes=max(memory, default=None),
        node_gpus=max((host.capacity[GPUS] for host in hosts), default=0),
        default_mem_bytes=spec.total_mem_bytes,
    )


def queue_terms(user: User, config: ClusterConfig) -> list[QueueTerms]:
    """Describe each queue that is open to the user."""
    described = []
    site = config.site
    project_count = len(chargeable_projects(user, config))
    max_array_sizes = {
        name: q.max_array_size or site.max_array_size for name, q in config.queues.items()
    }
    for name, projects in projects_by_open_queue(user, config).items():
        queue = config.queues[name]
        is_route = name in config.routes
        reached = {
            end for project in projects for end in reachable_queues(name, user, project, config)
        }
        described.append(
            QueueTerms(
                name=name,
                is_default=queue == config.default_queue,
                starts_jobs=queue.started or is_route,
                only_for=[str(p) for p in projects] if len(projects) < project_count else [],
                route_to=[end for end in config.destinations(name) if is_route and end in reached],
                min_walltime_seconds=queue.min_walltime_seconds or None,
                max_walltime_seconds=queue.max_walltime_seconds,
                default_walltime_seconds=default_walltime(queue, config, not is_route) or None,
                max_array_size=min(
                    max_array_sizes[name], max(max_array_sizes[end] for end in reached)
                ),
                size=None if is_route else _queue_size(name, config),
                priority=queue.priority,
                urgent=queue.tier > 0,
                preemption=queue.preemption,
            )
        )
    return described


def limits_for(user: User, queues: Collection[str], config: ClusterConfig) -> list[UserLimit]:
    """Return the limits that can apply to the user's jobs in these queues."""

    def cap(rule: LimitRule) -> UserLimit:
        seconds = bounded(rule.core_seconds)
        used = None
        if seconds is not None:
            used = used_by_members(projects[rule.project], days.today()).get(user.username, 0)
        return UserLimit(
            queue=rule.queue,
            project=rule.project,
            qos=rule.qos,
            per="user" if rule.user and rule.per != "job" else rule.per,
            by_lead=rule.of_member,
            **{each.name: rule.caps.get(each) for each in LIMIT_TYPES},
            resources={
                each.name: units.format_exact_size(cap) if each.is_size else cap
                for each, cap in rule.caps.items()
                if each not in LIMIT_TYPES
            },
            core_hours=seconds and seconds // 3600,
            core_seconds_used=used,
        )

    projects = {project.name: project for project in chargeable_projects(user, config)}
    return [
        cap(rule)
        for rule in config.cluster.limits
        if rule.user in ("", user.username)
        and (not rule.project or rule.project in projects)
        and (not rule.queue or rule.queue in queues)
        and (not rule.qos or any(may_use(config.qos[rule.qos], user, p) for p in projects.values()))
    ]
