"""What the nodes and queues have, what is in use, and what is booked ahead. Anyone may see it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from django.contrib.auth.models import User
from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from nodes.models import Node
from scheduling import privacy
from scheduling.config.cluster_config import ClusterConfig
from scheduling.models import Attempt, ForecastCache, Job
from scheduling.planner.cluster import CPUS, GPUS, INFINITE_SECONDS, MEM

_MAX_IDS = 10_000  # In one query.
BACKFILL_RESERVATION = "protected"  # The API's name for this kind of booking.
# What a running job's booking is made from. A job's spec and its list of indices can be large.
_BOOKING_COLUMNS = (
    *("placement", "walltime_seconds", "dispatched_at", "started_at", "ended_at", "measured_at"),
    *("running_seconds", "suspended_by", "preempted", "displaced"),
    *("task__state", "job__name", "job__owner__username"),
)


@dataclass
class Amounts:
    """Cores, memory and GPUs, as the pages and the API show them."""

    cores: int = 0
    mem_bytes: int = 0
    gpus: int = 0

    @classmethod
    def from_resources(cls, amounts: Counter[str]) -> "Amounts":
        return cls(amounts[CPUS], amounts[MEM], amounts[GPUS])

    def __add__(self, other: "Amounts") -> "Amounts":
        return Amounts(
            self.cores + other.cores, self.mem_bytes + other.mem_bytes, self.gpus + other.gpus
        )


@dataclass
class NodeUsage:
    """A node's state, with what it has and how much of that is in use."""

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

    @property
    def free(self) -> Amounts:
        """What is not in use. It is never negative, even if the node has shrunk under its jobs."""
        return Amounts(
            max(self.total.cores - self.used.cores, 0),
            max(self.total.mem_bytes - self.used.mem_bytes, 0),
            max(self.total.gpus - self.used.gpus, 0),
        )


@dataclass
class QueueUsage:
    """A queue's state and job counts. The amounts cover only its nodes that take jobs."""

    name: str
    takes_jobs: bool
    starts_jobs: bool
    route_to: list[str]
    min_walltime_seconds: int | None
    max_walltime_seconds: int | None
    total: Amounts
    free: Amounts
    max_free_cores: int  # The largest number of free cores on one node.
    running: int
    waiting: int


@dataclass
class Booking:
    """A span of time for which cores are held, as the cluster's timeline draws it."""

    kind: str  # "running", "reservation" or `BACKFILL_RESERVATION`.
    id: int
    name: str
    user: str
    starts_at: datetime
    ends_at: datetime | None
    cores: dict[str, int]  # By node.


def open_attempts(near: Collection[str] | None = None) -> QuerySet[Attempt]:
    """Return the attempts that have not ended.

    With node names in `near`, return only those that may be on these nodes: the attempts whose
    first node is one of them, and all attempts that span several nodes.
    """
    attempts = Attempt.objects.filter(ended_at=None)
    if near is None:
        return attempts
    nodes = Node.objects.filter(name__in=near).values_list("pk", flat=True)
    nearby = attempts.filter(Q(node__in=list(nodes)) | Q(placement__1__isnull=False))
    # Filter by ids, or PostgreSQL would expect so many rows that a join would scan every task.
    ids = list(nearby.values_list("pk", flat=True)[: _MAX_IDS + 1])
    return nearby if len(ids) > _MAX_IDS else attempts.filter(pk__in=ids)


def used_by_node(attempts: QuerySet[Attempt]) -> defaultdict[int, Counter[str]]:
    """Return the resources that the attempts hold, by node id. A preempted one holds no cores."""
    used = defaultdict[int, Counter[str]](Counter)
    alike = attempts.values_list("placement", "preempted").annotate(Count("id"))
    for placement, preempted, count in alike.iterator():
        for part in placement:
            for name, amount in part["amounts"].items():
                used[part["node"]][name] += 0 if preempted and name == CPUS else amount * count
    return used


def node_usage() -> list[NodeUsage]:
    """Return the usage of every node that runs jobs."""
    used = used_by_node(open_attempts())
    return [
        _node_usage(node, Amounts.from_resources(used[node.pk]))
        for node in Node.objects.exclude(cpus=0).iterator()
    ]


def _node_usage(node: Node, used: Amounts) -> NodeUsage:
    cores = node.schedulable_cpus
    total = Amounts(cores, node.total_mem_bytes or 0, node.total_gpus)
    note = node.comment
    if node.drained:
        state = "drained"
    elif not node.connected:
        state = "down"
    elif node.problem:
        state = "unavailable"
        note = node.problem
    elif used.cores >= cores:
        state = "full"
    else:
        state = "mixed" if used.cores else "idle"
    load = node.facts.get("load") if node.connected else None
    return NodeUsage(node.pk, node.name, state, note, node.features, total, used, load)


def queue_usage(config: ClusterConfig, all_nodes: list[NodeUsage]) -> list[QueueUsage]:
    """Return the usage of every queue, given that of all the nodes."""
    unfinished = Job.objects.filter(ended_at=None).values_list("queue", "state")
    counts = Counter({(queue, state): n for queue, state, n in unfinished.annotate(Count("id"))})
    free = {node.id: node.free for node in all_nodes}
    rows = []
    for name, queue in config.queues.items():
        node_ids = {host.id for host in config.hosts_of(name)}
        in_service = [node for node in all_nodes if node.id in node_ids and node.takes_jobs]
        rows.append(
            QueueUsage(
                name=name,
                takes_jobs=queue.enabled,
                starts_jobs=queue.started,
                route_to=config.routes.get(name, []),
                min_walltime_seconds=queue.min_walltime_seconds,
                max_walltime_seconds=queue.max_walltime_seconds,
                total=sum((node.total for node in in_service), Amounts()),
                free=sum((free[node.id] for node in in_service), Amounts()),
                max_free_cores=max((free[node.id].cores for node in in_service), default=0),
                running=counts[queue.pk, "running"],
                waiting=counts[queue.pk, "queued"],
            )
        )
    return rows


def bookings(
    config: ClusterConfig, until: datetime, user: User, near: Collection[str] | None = None
) -> list[Booking]:
    """Return the running jobs, and the advance and backfill reservations that begin by `until`."""
    now = timezone.now()
    running, planned = [*_running_jobs(now, near)], [*_backfill_reservations(until)]
    hidden = privacy.hidden_among(user, (each.id for each in (*running, *planned)))
    for booking in (*running, *planned):
        if booking.id in hidden:
            booking.name, booking.user = privacy.HIDDEN, ""
    return [*running, *_advance_reservations(config, now, until), *planned]


def _running_jobs(now: datetime, near: Collection[str] | None) -> Iterator[Booking]:
    """Book each running job for its whole walltime, as the planner does."""
    running = open_attempts(near).filter(preempted=False, task__ended_at=None)
    for attempt in running.select_related("job__owner", "task").only(*_BOOKING_COLUMNS).iterator():
        job = attempt.job
        end = None
        if attempt.walltime_seconds:
            elapsed = attempt.elapsed_seconds(now, attempt.task.state == "suspended")
            end = now + timedelta(seconds=max(attempt.walltime_seconds - elapsed, 0))
        cores = {part["name"]: part["amounts"][CPUS] for part in attempt.placement}
        owner = job.owner.username
        yield Booking("running", job.id, job.name, owner, attempt.dispatched_at, end, cores)


def _advance_reservations(
    config: ClusterConfig, now: datetime, until: datetime
) -> Iterator[Booking]:
    for reservation in config.reservations:
        cores = {part["name"]: part["amounts"][CPUS] for part in reservation.placement}
        name = reservation.name or ("maintenance" if reservation.maintenance else str(reservation))
        for start, end in reservation.times:
            if start < until.timestamp() and end > now.timestamp():
                starts_at, ends_at = _to_datetime(start), _to_datetime(end)
                yield Booking("reservation", reservation.id, name, "", starts_at, ends_at, cores)


def _backfill_reservations(until: datetime) -> Iterator[Booking]:
    planned = ForecastCache.objects.values_list("protected", flat=True).get()
    unfinished = Job.objects.filter(ended_at=None).select_related("owner")
    unfinished = unfinished.only("name", "owner__username")
    jobs = unfinished.in_bulk([start["job"] for start in planned])
    for start in planned:
        job = jobs.get(start["job"])
        if not job or start["at"] >= until.timestamp():
            continue
        has_end = start["seconds"] < INFINITE_SECONDS
        yield Booking(
            kind=BACKFILL_RESERVATION,
            id=job.id,
            name=job.name,
            user=job.owner.username,
            starts_at=_to_datetime(start["at"]),
            ends_at=_to_datetime(start["at"] + start["seconds"]) if has_end else None,
            cores=start["cores"],
        )


def _to_datetime(stamp: float) -> datetime:
    return datetime.fromtimestamp(stamp, UTC)
