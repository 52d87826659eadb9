"""Finds where and when a job fits, on a draft of the resource map: now, or at the earliest time."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from operator import ge, itemgetter
from typing import Any, NamedTuple

from scheduling.core.charging import Rate
from scheduling.core.limit_types import NamedAmounts
from scheduling.core.size import Size
from scheduling.planner import billing, placement_limits
from scheduling.planner.backlog import JobClass
from scheduling.planner.bounds import largest_size, min_slots, smallest_size
from scheduling.planner.budgets import Budgets
from scheduling.planner.cluster import (
    CPU_DIM,
    FIRST_CUSTOM_DIM,
    GPU_DIM,
    MAX_CACHE_ENTRIES,
    UNLIMITED,
    Amounts,
    Cluster,
    Vector,
)
from scheduling.planner.limits import NO_LIMITS, Allowance, allowance
from scheduling.planner.matching import CandidateQueue, ResolvedRequest, unmet_minimums
from scheduling.planner.placement import (
    NodeAssignment,
    NodeAvailability,
    idle_availability,
    place,
    place_on_idle_cluster,
    size_of,
)
from scheduling.planner.resource_map import NO_RESERVATION, POOL, ResourceMap, RunningJob
from scheduling.planner.timeline import Step, gap_needed

MAX_SHORTENING_SECONDS = 60  # Any job may lose this much walltime to end with its reservation.
MAX_FAILED_PLACEMENTS = 32
NODES_PER_STEP = 200
_MAX_AVAILABILITIES = 4  # The sets of available nodes for which results are kept.
_Preference = tuple[int, float, int]  # A node's scarcity, its fullness or load, and its id.


@dataclass(frozen=True)
class Snapshot:
    """The state of the cluster from which a pass or a forecast starts."""

    resource_map: ResourceMap
    # The nodes that take jobs now, each with its `mem_free`, `swap_free` and `load`.
    available: Mapping[int, Amounts]
    budgets: Budgets = field(default_factory=Budgets)

    def frozen(self) -> "Snapshot":
        """Return a copy that later passes do not change."""
        return Snapshot(self.resource_map.frozen(), self.available, self.budgets.copy())

    @cached_property
    def has_limits(self) -> bool:
        budgets = self.budgets
        return bool(self.resource_map.cluster.limits or budgets.balances or budgets.non_members)

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Results that depend on which nodes are available. Snapshots with the same share it."""
        caches = self.resource_map.cluster.cache.setdefault("by available nodes", {})
        ids = frozenset(self.available)
        if len(caches) >= _MAX_AVAILABILITIES and ids not in caches:
            caches.clear()
        cache: dict[Any, Any] = caches.setdefault(ids, {})
        return cache

    def usable(self, resolved: ResolvedRequest) -> tuple[CandidateQueue, ...]:
        """Return the candidates that take jobs now, cut down to available nodes, if it fits."""
        if reservation := resolved.reservation:
            current = self.resource_map.cluster.reservations.get(resolved.request.reservation)
            if current is not reservation:  # It was deleted, and its jobs are being cancelled.
                return ()
        usable: tuple[CandidateQueue, ...] | None = self.cache.get(resolved)
        if usable is None or resolved.request.minimums:  # Free memory changes all the time.
            if len(self.cache) > MAX_CACHE_ENTRIES:
                self.cache.clear()
            usable = tuple(self._find_usable(resolved))
            if not resolved.request.minimums:
                self.cache[resolved] = usable
        return usable

    def knows_usable(self, resolved: ResolvedRequest) -> bool:
        """Tell whether `usable` has its answer without looking at any node."""
        return resolved in self.cache

    def _find_usable(self, resolved: ResolvedRequest) -> Iterator[CandidateQueue]:
        cluster, request = self.resource_map.cluster, resolved.request
        for candidate in map(self._on_available_nodes, resolved.candidates):
            if request.minimums:
                cluster.effort.nodes += len(candidate.all_hosts)
                candidate = candidate.with_hosts(
                    host
                    for host in candidate.each_host()
                    if not unmet_minimums(host, self.available[host.id], request)
                )
            is_started = cluster.queues[candidate.queue].started
            if is_started and place_on_idle_cluster(cluster, resolved, [candidate]):
                yield candidate

    def _on_available_nodes(self, candidate: CandidateQueue) -> CandidateQueue:
        found = self.cache.get(candidate.all_ids)
        if found is None:
            self.resource_map.cluster.effort.nodes += len(candidate.all_hosts)
            hosts = tuple(host for host in candidate.all_hosts if host.id in self.available)
            found = self.cache[candidate.all_ids] = hosts, frozenset(host.id for host in hosts)
        hosts, ids = found
        if len(ids) == len(candidate.all_ids):
            return candidate
        return candidate._replace(all_hosts=hosts, all_ids=ids)


class Start(NamedTuple):
    """A place and a time for one task."""

    job: int
    job_class: JobClass
    candidate: CandidateQueue
    assignments: list[NodeAssignment]
    at: int
    seconds: int  # Its walltime, which a reservation may have shortened.

    def rate(self, cluster: Cluster) -> Rate:
        mem_is_default = self.job_class.resolved.request.mem_is_default
        return billing.rate_of(cluster, self.candidate.queue, self.assignments, mem_is_default)

    def to_running_job(self, key: object = None, cluster: Cluster | None = None) -> RunningJob:
        """Pass the `cluster` if the run will count against budgets."""
        return RunningJob(
            key=key,
            job=self.job,
            owner=self.job_class.owner,
            queue=self.candidate.queue,
            parts=tuple((each.host.id, each.amounts) for each in self.assignments),
            cores=sum(each.cores for each in self.assignments),
            seconds=self.seconds,
            started=self.at,
            end=self.at + self.seconds,
            reservation=self.job_class.resolved.request.reservation,
            qos=self.job_class.resolved.request.qos,
            billing=self.rate(cluster).cores if cluster else None,
            charge_factor=cluster.charge_factor(self.job_class.resolved.request.qos)
            if cluster
            else 1,
        )


class Search:
    """A draft of the resource map, on which starts and backfill reservations are entered."""

    def __init__(
        self, snapshot: Snapshot, now: int, resource_map: ResourceMap | None = None
    ) -> None:
        self.snapshot = snapshot
        self.now = now
        self.resource_map = (resource_map or snapshot.resource_map).draft()
        self.cluster = self.resource_map.cluster
        self.timelines = self.resource_map.timelines[NO_RESERVATION]
        # The nodes that have a free core, in order: for queues that spread, and those that pack.
        self._node_orders: dict[bool, list[_Preference]] = {}
        self._free_summary: tuple[int, list[Vector]] | None = None

    # Limits

    def within_limits(
        self, job_class: JobClass, candidate: CandidateQueue
    ) -> tuple[CandidateQueue, Allowance]:
        """Check a job's limits, and drop the nodes that would give it more than they allow.

        Otherwise an exclusive job would keep large nodes idle for a start that it could not make.
        """
        if not self.snapshot.has_limits:
            return candidate, NO_LIMITS
        cluster, resolved = self.cluster, job_class.resolved
        candidate, allowed = self._within_limits_on_size(job_class, candidate)
        if headroom := placement_limits.relevant(resolved, allowed.headroom):
            candidate = candidate._replace(headroom=headroom)
            if over := placement_limits.usage_if_over(cluster, resolved, candidate):
                size = Size(over.cores, over.mem_bytes, over.gpus)
                rate = billing.rate_range(cluster, resolved, candidate).least
                allowed = self._allowance(job_class, candidate.queue, size, rate, over.named)
        return candidate, allowed

    def _within_limits_on_size(
        self, job_class: JobClass, candidate: CandidateQueue
    ) -> tuple[CandidateQueue, Allowance]:
        cluster, resolved, queue = self.cluster, job_class.resolved, candidate.queue
        request = resolved.request
        least, most = billing.rate_range(cluster, resolved, candidate)
        size = smallest_size(cluster, resolved, candidate)
        allowed = self._allowance(job_class, queue, size, least)
        if allowed.reason:
            return candidate, allowed
        if request.exclusive or resolved.per_node[GPU_DIM]:
            size = largest_size(cluster, resolved)
        if allowed.permits(size, most):
            return candidate, allowed

        def rate_of(assignments: list[NodeAssignment]) -> Rate:
            return billing.rate_of(cluster, queue, assignments, request.mem_is_default)

        def permits(assignments: list[NodeAssignment]) -> bool:
            return allowed.permits(size_of(assignments), rate_of(assignments))

        def may_use(node: NodeAvailability) -> bool:
            if request.exclusive:
                return permits([NodeAssignment(node.host, [], node.size)])
            rate = billing.rate_on_nodes_like(cluster, resolved, queue, node.host)
            return allowed.permits(resolved.size, rate)

        def on_idle(among: CandidateQueue) -> list[NodeAssignment] | None:
            idle = idle_availability(cluster, resolved, among)
            return place(resolved, among.rule, idle, min_slots(resolved, among))

        checked = candidate._replace(is_allowed_size=permits)
        nodes = list(idle_availability(cluster, resolved, candidate))
        kinds = {(node.size, node.host.kind): node for node in nodes}
        is_usable = {kind: may_use(node) for kind, node in kinds.items()}
        narrowed = checked.with_hosts(n.host for n in nodes if is_usable[n.size, n.host.kind])
        placed = on_idle(narrowed)
        if placed and (request.exclusive or permits(placed)):
            return narrowed, allowed
        if placed := on_idle(candidate):  # This gives the reason, if there is one.
            return checked, self._allowance(job_class, queue, size_of(placed), rate_of(placed))
        return narrowed, allowed

    def allowance(self, job_class: JobClass, candidate: CandidateQueue) -> Allowance:
        _, allowed = self.within_limits(job_class, candidate)
        return allowed

    def least_allowance(self, job_class: JobClass, queue: str) -> Allowance:
        """Check a job's limits at the size that it asks for, which is the least that it can get."""
        size = job_class.resolved.size
        rate = billing.requested_rate(self.cluster, queue, size)
        return self._allowance(job_class, queue, size, rate)

    def allowed_candidates(
        self, job_class: JobClass, candidates: Iterable[CandidateQueue]
    ) -> list[CandidateQueue]:
        """Return the candidates in which a job's limits let it start."""
        checked = (self.within_limits(job_class, candidate) for candidate in candidates)
        return [candidate for candidate, allowed in checked if not allowed.reason]

    def _allowance(
        self,
        job_class: JobClass,
        queue: str,
        size: Size,
        rate: Rate,
        named: NamedAmounts | None = None,
    ) -> Allowance:
        if named is None:
            named = placement_limits.requested_amounts(self.cluster, job_class.resolved)
        reservation = self.cluster.reservations.get(job_class.resolved.request.reservation)
        if reservation and (period := reservation.current(self.now)):  # It cannot outlast that.
            seconds_left = period.end - max(period.start, self.now)
            job_class = job_class._replace(seconds=min(job_class.seconds, seconds_left))
        return allowance(
            self.resource_map, self.snapshot.budgets, job_class, queue, size, rate, self.now, named
        )

    def count_as_running(self, job: int, job_class: JobClass, queue: str) -> None:
        """Count a job that has yet to start against its limits, so that no later job fills them."""
        if self.snapshot.has_limits:
            resolved = job_class.resolved
            rates = (
                billing.rate_range(self.cluster, resolved, candidate).least.cores
                for candidate in resolved.candidates
                if candidate.queue == queue
            )
            run = RunningJob(
                key=None,
                job=job,
                owner=job_class.owner,
                queue=queue,
                parts=((0, resolved.total),),
                cores=resolved.cpus,
                seconds=job_class.seconds,
                started=0,
                end=0,
                reservation=resolved.request.reservation,
                billing=min(rates, default=None),
                charge_factor=self.cluster.charge_factor(resolved.request.qos),
                qos=resolved.request.qos,
            )
            self.resource_map.count(run, placement_limits.requested_amounts(self.cluster, resolved))

    def is_allowed(self, start: Start) -> bool:
        """Check the limits again for a job that may have got more than it asked for."""
        resolved = start.job_class.resolved
        if self.snapshot.has_limits:
            queue, size = start.candidate.queue, size_of(start.assignments)
            rate = start.rate(self.cluster)
            least = billing.requested_rate(self.cluster, queue, resolved.size)
            is_as_asked = size == resolved.size and rate == least and not size.gpus
            named = self.cluster.limited_amounts((a.host.id, a.amounts) for a in start.assignments)
            if named or not is_as_asked:
                if self._allowance(start.job_class, queue, size, rate, named).reason:
                    return False
        return self._is_as_quoted(resolved, start.assignments)

    def _is_as_quoted(self, resolved: ResolvedRequest, assignments: list[NodeAssignment]) -> bool:
        """Keep a job to the most that the preview quoted.

        Where suspended jobs keep memory, an exclusive job could otherwise spread over more nodes.
        """
        if len(assignments) == 1 or not resolved.request.exclusive:
            return True
        size, most = size_of(assignments), largest_size(self.cluster, resolved)
        return size.cores <= most.cores and size.gpus <= most.gpus

    # Starting now

    def might_fit(self, resolved: ResolvedRequest) -> bool:
        """Quickly rule out a request that is larger than what is free. True is only a maybe."""
        if self._free_summary is None:
            self._free_summary = self._summarise_free()
        free_cores, largest = self._free_summary
        if resolved.cpus > free_cores:
            return False
        return any(all(map(ge, free, resolved.min_on_node)) for free in largest)

    def _summarise_free(self) -> tuple[int, list[Vector]]:
        """Return the free cores, and each node's free amounts that no other node's exceed."""
        frees = [self.timelines[host].free for host in self.resource_map.hosts_with_free_cores]
        largest: list[Vector] = []
        for free in sorted(set(frees), reverse=True):
            if not any(all(map(ge, other, free)) for other in largest):
                largest.append(free)
        return sum(map(itemgetter(CPU_DIM), frees)), largest

    def fit_now(
        self,
        job: int,
        job_class: JobClass,
        candidate: CandidateQueue,
        allowed: Allowance = NO_LIMITS,
    ) -> Start | None:
        """Find a place where the job can start now and end before any booking needs it."""
        resolved, seconds, now = job_class.resolved, job_class.seconds, self.now
        length = gap_needed(seconds)
        reservation = self.cluster.reservations.get(resolved.request.reservation)
        if reservation:
            period = reservation.current(now)
            if not period or period.start > now:
                return None
            if job_class.may_be_shortened or seconds <= period.end - now + MAX_SHORTENING_SECONDS:
                length = seconds = min(seconds, period.end - now)
        pool = None
        if resolved.is_pooled:
            shared = self.timelines[POOL]
            pool = shared.free if reservation else shared.free_from_now(now, now + length)
        nodes: Iterable[NodeAvailability] = self.free_nodes(resolved, candidate, now + length)
        max_slots = _max_slots(resolved, allowed, pool)
        if resolved.request.slots and candidate.is_allowed_size:
            nodes = list(nodes)
            max_slots = _affordable_slots(resolved, candidate, nodes, max_slots)
        assignments = placement_limits.place_within(
            self.cluster, resolved, candidate, nodes, max_slots
        )
        if not assignments or (pool and not fits_in_pool(assignments, pool)):
            return None
        start = Start(job, job_class, candidate, assignments, now, seconds)
        return start if self.is_allowed(start) else None

    def _preference(self, host: int, spread: bool) -> _Preference:
        timeline, scarcity = self.timelines[host], self.cluster.scarcity.get(host, 0)
        free_cores = timeline.free[CPU_DIM]
        if not spread:
            return scarcity, free_cores, host
        fullness = max(1 - free_cores / timeline.size[CPU_DIM], 0)
        load = self.snapshot.available.get(host, {}).get("load", 0) / timeline.host.cores
        return scarcity, fullness + load / 100, host

    def _nodes_in_order(self, spread: bool, min_cores: int) -> Iterable[_Preference]:
        if spread not in self._node_orders:
            hosts = self.resource_map.hosts_with_free_cores
            self._node_orders[spread] = sorted(self._preference(host, spread) for host in hosts)
        order = self._node_orders[spread]
        if spread:
            return order
        # Nodes of one scarcity are sorted by their free cores, so those with too few are skipped.
        return chain.from_iterable(
            order[bisect_left(order, (rank, min_cores)) : bisect_left(order, (rank + 1,))]
            for rank in self.cluster.scarcity_ranks
        )

    def free_nodes(
        self, resolved: ResolvedRequest, candidate: CandidateQueue, end: int
    ) -> Iterator[NodeAvailability]:
        """Yield the nodes that could take some of the request from now until `end`, best first."""
        minimum, ids, timelines = resolved.min_on_node, candidate.all_ids, self.timelines
        effort, kinds_of_chunk = self.cluster.effort, len(resolved.chunks)
        left_out = candidate.left_out
        own_timelines = self.resource_map.timelines[resolved.request.reservation]
        spread = self.cluster.queues[candidate.queue].spread
        for _, _, host in self._nodes_in_order(spread, minimum[CPU_DIM]):
            effort.nodes += kinds_of_chunk
            if host not in ids or (left_out and left_out >> host & 1):
                continue
            if all(map(ge, timelines[host].free, minimum)):
                timeline = own_timelines[host]
                free = timeline.free_from_now(self.now, end)
                if own_timelines is not timelines:  # Another job may be overrunning into it.
                    free = tuple(map(min, free, timelines[host].free))
                if free[CPU_DIM] >= minimum[CPU_DIM]:
                    yield NodeAvailability(timeline.host, timeline.size, free)

    def book(self, run: RunningJob, *, undo: bool = False) -> None:
        """Enter a run on the draft, and keep the nodes in their order of preference."""
        hosts = [host for host, _ in run.parts if host in self.timelines]
        with_free_cores = self.resource_map.hosts_with_free_cores
        for spread, order in self._node_orders.items():
            for host in with_free_cores.intersection(hosts):
                del order[bisect_left(order, self._preference(host, spread))]
        self.resource_map.book(run, undo=undo)
        for spread, order in self._node_orders.items():
            for host in with_free_cores.intersection(hosts):
                insort(order, self._preference(host, spread))
        if undo:
            self._free_summary = None

    def add_start(self, start: Start) -> None:
        """Enter a job that starts now on the draft."""
        run = start.to_running_job(cluster=self.cluster)
        self.book(run)
        self.resource_map.count(run)

    # Starting later

    def fit_earliest(
        self,
        job: int,
        job_class: JobClass,
        candidate: CandidateQueue,
        not_before: int = 0,
        not_after: int = UNLIMITED,
    ) -> Start | None:
        """Find the first time after now at which the job fits, with its fewest slots.

        This sweeps over the times at which any node's usable cores change, and tries to place the
        job wherever they add up to enough.
        """
        resolved, seconds = job_class.resolved, job_class.seconds
        length = gap_needed(seconds)
        if reservation := self.cluster.reservations.get(resolved.request.reservation):
            length = seconds = min(seconds, reservation.longest_seconds)
        usable: dict[int, int] = {}  # Each node's usable cores at the time `at`.
        at = max(self.now + 1, not_before)
        total = failures = 0
        wanted = resolved.cpus
        for position, (time, host, cores) in enumerate(self.steps(resolved, candidate, length)):
            if time > at:
                if at > not_after:
                    return None
                # After many failed placements, try only every Nth time and the last, to bound the
                # cost. The result may then be later than the true earliest start.
                if total >= wanted and (
                    failures < MAX_FAILED_PLACEMENTS
                    or position % failures == 0
                    or time == UNLIMITED
                ):
                    pool = self.pool_during(resolved, at, at + length)
                    if not pool or all(map(ge, pool, resolved.total)):
                        assignments = self._place_at(resolved, candidate, usable, at, at + length)
                        if assignments and (not pool or fits_in_pool(assignments, pool)):
                            return Start(job, job_class, candidate, assignments, at, seconds)
                        failures += 1
                at = time
            total += cores - usable.get(host, 0)
            usable[host] = cores
        return None

    def prepare_earliest(self, job_class: JobClass, candidate: CandidateQueue) -> Iterator[None]:
        """Have the timelines cache what `fit_earliest` will ask, and yield after every few."""
        resolved = job_class.resolved
        seconds = job_class.seconds
        if resolved.reservation:
            seconds = min(seconds, resolved.reservation.longest_seconds)
        timelines = self.resource_map.timelines[resolved.request.reservation]
        whole, length = _needs_one_node(resolved, candidate), gap_needed(seconds)
        for count, host in enumerate(candidate.each_host(), 1):
            timelines[host.id].usable_cores(resolved, whole, length)
            if count % NODES_PER_STEP == 0:
                yield

    def steps(
        self, resolved: ResolvedRequest, candidate: CandidateQueue, length: int
    ) -> list[Step]:
        """Merge the steps of the candidate's nodes. A last one stands for the end of time."""
        timelines = self.resource_map.timelines[resolved.request.reservation]
        whole = _needs_one_node(resolved, candidate)
        steps: list[Step] = []
        for host in candidate.each_host():
            steps += timelines[host.id].usable_cores(resolved, whole, length)
        if _draws_on_pool(resolved):
            steps += [(time, POOL, 0) for time in self.timelines[POOL].times]
        steps.sort(key=itemgetter(0))
        steps.append((UNLIMITED, POOL, 0))
        return steps

    def pool_during(self, resolved: ResolvedRequest, start: int, end: int) -> Vector | None:
        return self.timelines[POOL].free_during(start, end) if _draws_on_pool(resolved) else None

    def _place_at(
        self,
        resolved: ResolvedRequest,
        candidate: CandidateQueue,
        usable: dict[int, int],
        start: int,
        end: int,
    ) -> list[NodeAssignment] | None:
        hosts = sorted(usable)
        if scarcity := self.cluster.scarcity:
            hosts.sort(key=lambda host: scarcity.get(host, 0))
        by_host = self.resource_map.timelines[resolved.request.reservation]
        timelines = (by_host[host] for host in hosts if usable[host])
        nodes = (NodeAvailability(t.host, t.size, t.free_during(start, end)) for t in timelines)
        assignments = placement_limits.place_within(
            self.cluster, resolved, candidate, nodes, min_slots(resolved, candidate)
        )
        if not assignments or not self._is_as_quoted(resolved, assignments):
            return None
        if candidate.is_allowed_size and not candidate.is_allowed_size(assignments):
            return None
        return assignments

    def add_backfill_reservation(self, start: Start) -> None:
        """Book a future start on the draft, so that no job which is placed later delays it."""
        resolved = start.job_class.resolved
        timelines = self.resource_map.timelines[resolved.request.reservation]
        end = start.at + start.seconds
        for host, _, amounts in start.assignments:
            timelines[host.id] = timelines[host.id].with_booking(start.at, end, amounts)
            if _draws_on_pool(resolved):
                timelines[POOL] = timelines[POOL].with_booking(start.at, end, amounts)


def _needs_one_node(resolved: ResolvedRequest, candidate: CandidateQueue) -> bool:
    return resolved.on_one_node or candidate.rule == "single"


def _draws_on_pool(resolved: ResolvedRequest) -> bool:
    """Tell whether a future start must book the pools. A reservation has booked its own share."""
    return resolved.is_pooled and not resolved.request.reservation


def _max_slots(resolved: ResolvedRequest, allowed: Allowance, pool: Vector | None) -> int:
    """Return the most slots of a range that the job's limits and the pools leave it."""
    if not resolved.request.slots:
        return UNLIMITED
    slot = resolved.chunks[0]
    by_limits = allowed.max_slots(Size(*slot[:FIRST_CUSTOM_DIM]))
    by_pools = (
        [has // needs for has, needs in zip(pool, slot, strict=True) if needs] if pool else []
    )
    return min([by_limits, *by_pools])


def _affordable_slots(
    resolved: ResolvedRequest, candidate: CandidateQueue, nodes: list[NodeAvailability], most: int
) -> int:
    """Return the most slots of a range that the job's budget covers on these nodes."""

    def is_too_dear(slots: int) -> bool:
        assert candidate.is_allowed_size
        assignments = place(resolved, candidate.rule, nodes, slots)
        return bool(assignments) and not candidate.is_allowed_size(assignments)

    most = min(most, sum(node.free[CPU_DIM] for node in nodes))
    return bisect_left(range(1, most + 1), True, key=is_too_dear)


def fits_in_pool(assignments: list[NodeAssignment], pool: Vector) -> bool:
    totals = map(sum, zip(*(assignment.amounts for assignment in assignments), strict=True))
    return all(has >= needs for has, needs in zip(pool, totals, strict=True) if needs)
