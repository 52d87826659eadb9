"""What the running jobs hold: over time on each node, and as totals against limits and budgets."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from operator import add, sub
from typing import NamedTuple, TypeVar

from scheduling.core import charging
from scheduling.core.charging import NO_COST, OPEN_ENDED_SECONDS, Cost, Rate
from scheduling.core.limit_types import NO_USAGE, LimitUsage, NamedAmounts
from scheduling.core.size import Size
from scheduling.planner.cluster import (
    CPU_DIM,
    FIRST_CUSTOM_DIM,
    GPU_DIM,
    INFINITE_SECONDS,
    MEM_DIM,
    UNLIMITED,
    AdvanceReservation,
    Cluster,
    Host,
    Owner,
    Scope,
    Vector,
)
from scheduling.planner.timeline import Event, Timeline, booking, release, take

POOL = -1  # The id of a made-up node that has what the whole cluster shares, such as licences.
NO_RESERVATION = ""
_Key = TypeVar("_Key")


def only_cores(amounts: Vector) -> Vector:
    """Return the cores of `amounts` alone, which are all that a suspended job gives up."""
    return (amounts[CPU_DIM], *[0] * (len(amounts) - 1))


class RunningJob(NamedTuple):
    """One running task: the planner's view of an open attempt."""

    key: Hashable
    job: int
    owner: Owner
    queue: str
    parts: tuple[tuple[int, Vector], ...]  # Each node's id, and what the task holds there.
    cores: int
    seconds: int  # Its walltime.
    started: int
    end: int
    reservation: str = NO_RESERVATION
    preempt_mode: str = ""  # How it can be preempted: suspend, requeue, cancel, or not at all.
    stop_at: int | None = None  # When it will be preempted, if that has been decided.
    seconds_left: int | None = None  # Its remaining walltime, while it is suspended by preemption.
    charged: int = 0  # How many of its seconds are in the ledger already.
    leader: int = 0  # If it is a component of a heterogeneous job, the id of the first one.
    qos: str = ""
    billing: float | None = None  # The cores that it pays for, if not those that it has.
    charge_factor: float = 1

    @property
    def size(self) -> Size:
        mem_bytes = gpus = 0
        for _, amounts in self.parts:
            mem_bytes += amounts[MEM_DIM]
            gpus += amounts[GPU_DIM]
        return Size(self.cores, mem_bytes, gpus)

    @property
    def rate(self) -> Rate:
        cores = self.cores if self.billing is None else self.billing
        return Rate(cores, self.size.gpus).times(self.charge_factor)

    def holdings(self, amounts: Vector) -> tuple[Vector, list[Event]]:
        """Return what it holds now of its `amounts` on a node, and the events that free them."""
        is_suspended = self.seconds_left is not None
        if not is_suspended and (self.stop_at is None or self.stop_at >= self.end):
            return amounts, [release(self.end, amounts)]
        cores = only_cores(amounts)
        kept = tuple(map(sub, amounts, cores))
        never_released = release(self.started + INFINITE_SECONDS, kept)
        if is_suspended or self.stop_at is None:
            return kept, [never_released]
        if self.preempt_mode == "suspend":
            return amounts, [release(self.stop_at, cores), never_released]
        return amounts, [release(self.stop_at, amounts)]


def seconds_to_cover(walltime_seconds: int, charged_seconds: int = 0) -> int:
    """Return how much more running time a budget must cover, for a job to start or run on."""
    if walltime_seconds >= INFINITE_SECONDS:
        return OPEN_ENDED_SECONDS
    return max(walltime_seconds - charged_seconds, 0)


class _Group(NamedTuple):
    """What decides the limits and budgets against which a run counts."""

    owner: Owner
    queue: str
    reservation: str
    qos: str


def _group(run: RunningJob) -> _Group:
    return _Group(run.owner, run.queue, run.reservation, run.qos)


def _cost(run: RunningJob) -> Cost:
    return charging.cost(run.rate, seconds_to_cover(run.seconds, run.charged))


class ResourceMap:
    """The running jobs, with the indexes that planning needs."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.version = 0  # It rises whenever a run is put or removed.
        self.runs: dict[Hashable, RunningJob] = {}
        self.on_host: defaultdict[int, set[Hashable]] = defaultdict(set)
        self.suspended: set[Hashable] = set()  # The runs that preemption has suspended.
        self.hosts_with_free_cores = {host.id for host in cluster.hosts}
        # What is held under each limit and, keyed with a reservation's name, the part inside that.
        self.usage: dict[Scope | tuple[Scope, str], LimitUsage] = {}
        # What running jobs may yet be charged, by project and for each member who has a cap.
        self.reserved_charges: dict[str | Owner, Cost] = {}
        # Each node's timeline. A reservation has its own set, for the jobs that run inside it.
        self.timelines = {NO_RESERVATION: {h.id: _idle(cluster, h) for h in cluster.hosts}}
        if cluster.pools:
            size = tuple(cluster.pools.get(name, UNLIMITED) for name in cluster.dimensions)
            self.timelines[NO_RESERVATION][POOL] = Timeline.idle(Host(POOL, "", {}), size)
        for name in cluster.reservations:
            self._book_reservation(name)
        # These two let `set_cluster` find what a change touches. A copy of the map lacks them.
        self._totals: dict[_Group, tuple[LimitUsage, Cost]] = {}
        self._in_reservations: defaultdict[str, set[Hashable]] = defaultdict(set)

    def draft(self) -> "ResourceMap":
        """Return a copy to plan on with `book` and `count`. It shares `runs` with this map."""
        other = copy.copy(self)
        other.timelines = {name: by_host.copy() for name, by_host in self.timelines.items()}
        other.hosts_with_free_cores = self.hosts_with_free_cores.copy()
        other.usage = self.usage.copy()
        other.reserved_charges = self.reserved_charges.copy()
        other._totals, other._in_reservations = {}, defaultdict(set)
        return other

    def frozen(self) -> "ResourceMap":
        """Return a copy that shares nothing with this map."""
        other = self.draft()
        other.runs = self.runs.copy()
        other.suspended = self.suspended.copy()
        other.on_host = defaultdict(set, {host: keys.copy() for host, keys in self.on_host.items()})
        return other

    def put(self, run: RunningJob) -> None:
        """Add a run, or replace the one that has its key."""
        self.remove(run.key)
        self.runs[run.key] = run
        for host, _ in run.parts:
            self.on_host[host].add(run.key)
        if run.seconds_left is not None:
            self.suspended.add(run.key)
        if run.reservation:
            self._in_reservations[run.reservation].add(run.key)
        self.book(run)
        self._count_and_total(run)

    def remove(self, key: Hashable) -> None:
        if run := self.runs.pop(key, None):
            for host, _ in run.parts:
                self.on_host[host].discard(key)
            self.suspended.discard(key)
            if run.reservation:
                self._in_reservations[run.reservation].discard(key)
                if not self._in_reservations[run.reservation]:
                    del self._in_reservations[run.reservation]
            self.book(run, undo=True)
            self._count_and_total(run, undo=True)

    def usage_of(self, run: RunningJob) -> LimitUsage:
        return LimitUsage.of_job(run.size, self.cluster.limited_amounts(run.parts))

    def count(self, run: RunningJob, named: NamedAmounts | None = None) -> None:
        """Count a run against its limits and budgets. Give `named` if it has no nodes yet."""
        usage = self.usage_of(run) if named is None else LimitUsage.of_job(run.size, named)
        self._count(_group(run), usage, _cost(run))

    def _count_and_total(self, run: RunningJob, *, undo: bool = False) -> None:
        self.version += 1
        group, usage, cost = _group(run), self.usage_of(run), _cost(run)
        if undo:
            usage, cost = usage.negated(), NO_COST.minus(cost)
        self._count(group, usage, cost)
        total_usage, total_cost = self._totals.pop(group, (NO_USAGE, NO_COST))
        total_usage = LimitUsage(*map(add, total_usage, usage))
        if total_usage != NO_USAGE:
            self._totals[group] = total_usage, total_cost.plus(cost)

    def _count(self, group: _Group, usage: LimitUsage, cost: Cost) -> None:
        owner, queue, reservation, qos = group
        limits: list[Scope | tuple[Scope, str]] = []
        payers: list[str | Owner] = []
        if not self.cluster.is_prepaid(owner.project, reservation):
            payers.append(owner.project)
        for scope in self.cluster.scopes(owner, queue, qos):
            if scope.rule.per == "job":
                continue
            limits.append(scope)
            if reservation:
                limits.append((scope, reservation))
            if scope.rule.of_member:
                payers.append(owner)
        for limit in limits:
            self.usage[limit] = LimitUsage(*map(add, self.usage.get(limit, NO_USAGE), usage))
        for payer in payers:
            self.reserved_charges[payer] = self.reserved_charges.get(payer, NO_COST).plus(cost)

    def book(self, run: RunningJob, *, undo: bool = False) -> None:
        """Enter a run on the timelines of its nodes."""
        for reservation, host, held, events in self._bookings(run):
            timelines = self.timelines[reservation]
            if host not in timelines:  # An admin has removed the node since the run began.
                continue
            change = timelines[host].without_events if undo else timelines[host].with_events
            timeline = timelines[host] = change(held, events)
            if reservation == NO_RESERVATION and host != POOL:
                if timeline.free[CPU_DIM] > 0:
                    self.hosts_with_free_cores.add(host)
                else:
                    self.hosts_with_free_cores.discard(host)

    def _bookings(self, run: RunningJob) -> Iterator[tuple[str, int, Vector, list[Event]]]:
        """Yield the reservation and node of each timeline that a run is on, and its holdings."""
        reservation = self.cluster.reservations.get(run.reservation)
        for host, amounts in run.parts:
            held, events = run.holdings(amounts)
            if reservation:
                yield run.reservation, host, held, events
                # The node's own timeline has the reservation too, so cancel out the overlap.
                period = reservation.current(run.started)
                if period and period.start <= run.started < run.end:
                    overlap_end = min(period.end, run.end)
                    events = [*events, release(period.start, amounts), take(overlap_end, amounts)]
            yield NO_RESERVATION, host, held, events
            if self.cluster.pools and any(amounts[FIRST_CUSTOM_DIM:]):
                yield NO_RESERVATION, POOL, held, events

    # Changes of settings

    def set_cluster(self, cluster: Cluster) -> None:
        """Take new settings with the same resources, and book anew only what they touch."""
        old = self.cluster
        if cluster is old:
            return
        hosts = _changed_keys(old.index.by_id, cluster.index.by_id)
        names = _changed_keys(old.reservations, cluster.reservations)
        if hosts:
            names |= {n for n, r in cluster.reservations.items() if not hosts.isdisjoint(r.parts)}
        keys = {key for host in hosts for key in self.on_host.get(host, ())}
        keys.update(key for name in names for key in self._in_reservations.get(name, ()))
        for key in keys:
            self.book(self.runs[key], undo=True)
        for name in names & old.reservations.keys():
            self._book_reservation(name, undo=True)
        self.cluster = cluster
        for host in hosts:
            self._reset_node(host)
        for name in names & cluster.reservations.keys():
            self._book_reservation(name)
        for key in keys:
            self.book(self.runs[key])
        has_other_gpus = cluster.limited_names and any(map(self.on_host.get, hosts))
        if has_other_gpus or cluster.limited_names != old.limited_names:
            self.usage, self.reserved_charges, self._totals = {}, {}, {}
            for run in self.runs.values():
                self._count_and_total(run)
        elif names or cluster.limits is not old.limits:
            self.usage, self.reserved_charges = {}, {}
            for group, (usage, cost) in self._totals.items():
                self._count(group, usage, cost)

    def _reset_node(self, host_id: int) -> None:
        if host := self.cluster.index.by_id.get(host_id):
            self.timelines[NO_RESERVATION][host_id] = _idle(self.cluster, host)
            self.hosts_with_free_cores.add(host_id)
        else:
            del self.timelines[NO_RESERVATION][host_id]
            self.hosts_with_free_cores.discard(host_id)

    def _book_reservation(self, name: str, *, undo: bool = False) -> None:
        """Enter a reservation on its nodes' timelines, and give it timelines of its own."""
        cluster, shared = self.cluster, self.timelines[NO_RESERVATION]
        reservation = cluster.reservations[name]
        change = Timeline.without_events if undo else Timeline.with_events
        own = {}
        in_pools: list[Event] = []
        events: dict[Vector, tuple[list[Event], list[Event]]] = {}  # Like parts share theirs.
        for host, part in reservation.parts.items():
            if host not in shared:
                continue
            amounts = cluster.vector(part)
            if amounts not in events:
                events[amounts] = (
                    [event for period in reservation.times for event in booking(*period, amounts)],
                    [event for gap in _gaps(reservation) for event in booking(*gap, amounts)],
                )
            held, closed = events[amounts]
            shared[host] = change(shared[host], None, held)
            if cluster.pools:
                in_pools += held
            if not undo:
                own[host] = Timeline.idle(shared[host].host, cluster.size(part), closed)
        if in_pools:
            shared[POOL] = change(shared[POOL], None, in_pools)
        if undo:
            del self.timelines[name]
        else:
            self.timelines[name] = own


def _idle(cluster: Cluster, host: Host) -> Timeline:
    return Timeline.idle(host, cluster.sizes[host.id])


def _changed_keys(old: Mapping[_Key, object], new: Mapping[_Key, object]) -> set[_Key]:
    """Return the keys that were added or removed, or whose value is another object."""
    if old is new:
        return set()
    return {key for key in old.keys() | new.keys() if old.get(key) is not new.get(key)}


def _gaps(reservation: AdvanceReservation) -> Iterator[tuple[int, int]]:
    """Yield the periods before, between and after a reservation's occurrences."""
    previous_end = 0
    for start, end in reservation.times:
        yield previous_end, start
        previous_end = end
    yield previous_end, UNLIMITED
