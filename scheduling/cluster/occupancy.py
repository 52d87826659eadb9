"""What the nodes and queues have, what is in use, and what is booked ahead. Anyone may see it."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from nodes.models import Node
from scheduling.config.cluster_config import ClusterConfig
from scheduling.models import Attempt, ForecastCache, Job
from scheduling.planner.cluster import CPUS, GPUS, INFINITE_SECONDS, MEM

_MAX_IDS = 10_000  # In one query.


@dataclass
class Amounts:
    cores: int = 0
    mem_bytes: int = 0
    gpus: int = 0

    @classmethod
    def of(cls, amounts: Counter[str]) -> "Amounts":
        return cls(amounts[CPUS], amounts[MEM], amounts[GPUS])

    def __add__(self, other: "Amounts") -> "Amounts":
        return Amounts(
            self.cores + other.cores, self.mem_bytes + other.mem_bytes, self.gpus + other.gpus
        )


@dataclass
class NodeUse:
    id: int
    name: str
    state: str  # idle, mixed or full while it takes jobs; else down, drained or unavailable.
    note: str
    features: list[str]
    total: Amounts
    used: Amounts
    load: float | None

    @property
    def takes_jobs(self) -> bool:
        return self.state in ("idle", "mixed", "full")


@dataclass
class QueueUse:
    """Amounts are those of its nodes that take jobs."""

    name: str
    takes_jobs: bool
    starts_jobs: bool
    route_to: list[str]
    min_walltime_seconds: int | None
    max_walltime_seconds: int | None
    total: Amounts
    free: Amounts
    most_cores: int  # Free on one node.
    running: int
    waiting: int


@dataclass
class Booking:
    kind: str  # running, reservation or protected.
    id: int
    name: str
    user: str
    starts_at: datetime
    ends_at: datetime | None
    cores: dict[str, int]  # By node.


def open_attempts(near: Collection[str] | None = None) -> QuerySet[Attempt]:
    """With `near`, those that may be on these nodes: all that span several, and no other's."""
    attempts = Attempt.objects.filter(ended_at=None)
    if near is None:
        return attempts
    nodes = Node.objects.filter(name__in=near).values_list("pk", flat=True)
    found = attempts.filter(Q(node__in=list(nodes)) | Q(placement__1__isnull=False))
    # By their ids, or PostgreSQL would expect so many that a join had better read every task.
    ids = list(found.values_list("pk", flat=True)[: _MAX_IDS + 1])
    return found if len(ids) > _MAX_IDS else attempts.filter(pk__in=ids)


def in_use(attempts: QuerySet[Attempt]) -> defaultdict[int, Counter[str]]:
    """What they hold, by node."""
    used = defaultdict[int, Counter[str]](Counter)
    alike = attempts.values_list("placement", "preempted").annotate(Count("id"))
    for placement, preempted, count in alike:
        for part in placement:
            for name, amount in part["amounts"].items():
                used[part["node"]][name] += 0 if preempted and name == CPUS else amount * count
    return used


def nodes() -> list[NodeUse]:
    used = in_use(open_attempts())
    return [_node(node, Amounts.of(used[node.pk])) for node in Node.objects.exclude(cpus=0)]


def _node(node: Node, used: Amounts) -> NodeUse:
    cores = (node.total_cpus or 0) * node.jobs_per_core
    total, note = Amounts(cores, node.total_mem_bytes or 0, node.total_gpus), node.comment
    if node.drained or not node.connected:
        state = "drained" if node.drained else "down"
    elif node.problem:
        state, note = "unavailable", node.problem
    else:
        state = "full" if used.cores >= cores else "mixed" if used.cores else "idle"
    load = node.facts.get("load") if node.connected else None
    return NodeUse(node.pk, node.name, state, note, node.features, total, used, load)


def queues(config: ClusterConfig, all_nodes: list[NodeUse]) -> list[QueueUse]:
    live = Job.objects.filter(ended_at=None).values_list("queue", "state").annotate(Count("id"))
    counts = Counter({(queue, state): count for queue, state, count in live})
    free = {
        node.id: Amounts(*(max(has - vars(node.used)[n], 0) for n, has in vars(node.total).items()))
        for node in all_nodes
    }
    found = []
    for name, queue in config.queues.items():
        ids = {host.id for host in config.hosts_of(name)}
        own = [node for node in all_nodes if node.id in ids and node.takes_jobs]
        found.append(
            QueueUse(
                *(name, queue.enabled, queue.started, config.routes.get(name, [])),
                *(queue.min_walltime_seconds, queue.max_walltime_seconds),
                total=sum((node.total for node in own), Amounts()),
                free=sum((free[node.id] for node in own), Amounts()),
                most_cores=max((free[node.id].cores for node in own), default=0),
                running=counts[queue.pk, "running"],
                waiting=counts[queue.pk, "queued"],
            )
        )
    return found


def bookings(
    config: ClusterConfig, until: datetime, near: Collection[str] | None = None
) -> list[Booking]:
    """Running jobs last for their whole walltime here, as they do for the planner."""
    now, found = timezone.now(), []
    running = open_attempts(near).filter(preempted=False, task__ended_at=None)
    for attempt in running.select_related("job__owner", "task").defer("job__spec_json"):
        job, seconds = attempt.job, attempt.walltime_seconds
        ran = attempt.elapsed_seconds(now, attempt.task.state == "suspended")
        end = now + timedelta(seconds=max(seconds - ran, 0)) if seconds else None
        cores = {part["name"]: part["amounts"][CPUS] for part in attempt.placement}
        who = (job.id, job.name, job.owner.username)
        found.append(Booking("running", *who, attempt.dispatched_at, end, cores))
    for held in config.reservations:
        cores = {part["name"]: part["amounts"][CPUS] for part in held.placement}
        name = held.name or ("maintenance" if held.maintenance else str(held))
        found += [
            Booking("reservation", held.id, name, "", _moment(start), _moment(end), cores)
            for start, end in held.times
            if start < until.timestamp() and end > now.timestamp()
        ]
    starts = ForecastCache.objects.values_list("protected", flat=True).get()
    waiting = Job.objects.filter(ended_at=None).select_related("owner")
    jobs = waiting.in_bulk([start["job"] for start in starts])
    for start in starts:
        if (job := jobs.get(start["job"])) and start["at"] < until.timestamp():  # type: ignore[assignment]
            end = (
                _moment(start["at"] + start["seconds"])
                if start["seconds"] < INFINITE_SECONDS
                else None
            )
            who = (job.id, job.name, job.owner.username)
            found.append(Booking("protected", *who, _moment(start["at"]), end, start["cores"]))
    return found


def _moment(stamp: float) -> datetime:
    return datetime.fromtimestamp(stamp, UTC)
