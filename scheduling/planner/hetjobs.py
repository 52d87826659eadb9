"""Places all the components of a heterogeneous job for the same moment, or none of them.

The components may share nodes. They are placed one after another, each on what the earlier ones
have left, and those with the fewest suitable nodes go first. If one finds no room, it is moved to
the front for another try. Admission, starts and backfill reservations all use this one method, so
a job that was admitted does start on an idle cluster.

Admission has made sure that the components all run in the same advance reservation, or in none.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import add, itemgetter, sub
from typing import NamedTuple

from scheduling.core.limit_types import NO_USAGE, LimitUsage
from scheduling.planner import placement_limits
from scheduling.planner.backlog import JobClass
from scheduling.planner.bounds import smallest_size
from scheduling.planner.cluster import CPU_DIM, UNLIMITED, Cluster, Scope, Vector
from scheduling.planner.matching import CandidateQueue
from scheduling.planner.placement import (
    NodeAssignment,
    NodeAvailability,
    idle_availability,
    place,
)
from scheduling.planner.resource_map import POOL
from scheduling.planner.search import Search, Snapshot, Start, fits_in_pool
from scheduling.planner.timeline import gap_needed

MAX_ORDERS = 6  # Of the components, that one placement tries.
MAX_PLACED_IN_SWEEP = 32  # At each start time but the last, so many components get fewer orders.
MAX_EXACT_TIMES = 4  # After so many failed placements, more and more start times are skipped.


class Component(NamedTuple):
    """One component, with the queues in which it may start."""

    job: int
    job_class: JobClass
    candidates: Sequence[CandidateQueue]


class _Place(NamedTuple):
    candidate: CandidateQueue
    assignments: list[NodeAssignment]


_Nodes = Callable[[JobClass, CandidateQueue], Iterable[NodeAvailability]]  # The best come first.


def whole_class(components: Sequence[JobClass]) -> JobClass:
    """Return the class of the whole job. It ranks as the component in the least favoured queue.

    Among equals that is the largest, so a small component cannot carry a large one forward.
    """

    def favour(each: JobClass) -> tuple[int, int, int]:
        resolved = each.resolved
        return resolved.tier, resolved.queue_priority + resolved.qos_priority, -resolved.cpus

    return min(components, key=favour)._replace(components=tuple(components))


# Placing


def _place_together(
    components: Sequence[Component], nodes: _Nodes, max_orders: int = MAX_ORDERS
) -> list[_Place] | None:
    """Return a place for each component, in their order."""

    def flexibility(component: Component) -> tuple[int, bool, int]:
        resolved = component.job_class.resolved
        suitable = sum(len(candidate.ids) for candidate in component.candidates)
        if resolved.required_ids:
            suitable = 0
        return suitable, not resolved.request.exclusive, -resolved.cpus

    order = sorted(components, key=flexibility)
    tried: list[list[int]] = []
    while len(tried) < max_orders and (jobs := [each.job for each in order]) not in tried:
        tried.append(jobs)
        places: dict[int, _Place] = {}
        taken: dict[int, Vector] = {}
        for position, component in enumerate(order):
            if not (found := _place_one(component, nodes, taken)):
                order.insert(0, order.pop(position))
                break
            places[component.job] = found
            for host, _, amounts in found.assignments:
                earlier = taken.get(host.id)
                taken[host.id] = tuple(map(add, earlier, amounts)) if earlier else amounts
        else:
            return [places[component.job] for component in components]
    return None


def _place_one(component: Component, nodes: _Nodes, taken: dict[int, Vector]) -> _Place | None:
    def remainder(node: NodeAvailability) -> NodeAvailability:
        amounts = taken.get(node.host.id)
        return node._replace(free=tuple(map(sub, node.free, amounts))) if amounts else node

    job_class = component.job_class
    least_cores = job_class.resolved.min_on_node[CPU_DIM]
    for candidate in component.candidates:
        remainders = map(remainder, nodes(job_class, candidate))
        left = (node for node in remainders if node.free[CPU_DIM] >= least_cores)
        if assignments := place(job_class.resolved, candidate.rule, left):
            if not candidate.is_allowed_size or candidate.is_allowed_size(assignments):
                return _Place(candidate, assignments)
    return None


def _fit_in_pool(places: list[_Place], pool: Vector) -> bool:
    return fits_in_pool([each for _, assignments in places for each in assignments], pool)


def fit_on_idle_cluster(cluster: Cluster, components: Sequence[Component]) -> bool:
    """Tell whether the components could all run at once if nothing else ran."""

    def idle(job_class: JobClass, candidate: CandidateQueue) -> Iterable[NodeAvailability]:
        return idle_availability(cluster, job_class.resolved, candidate)

    places = _place_together(components, idle)
    pool = tuple(cluster.pools.get(name, UNLIMITED) for name in cluster.dimensions)
    return places is not None and _fit_in_pool(places, pool)


def usable_components(snapshot: Snapshot, leader: int, whole: JobClass) -> list[Component]:
    """Return the components with their available nodes, or none if those cannot hold them all."""
    components = [
        Component(job, each, snapshot.usable(each.resolved))
        for job, each in enumerate(whole.components, leader)
    ]
    if not all(component.candidates for component in components):
        return []
    fits = snapshot.cache.get(whole)
    if fits is None or any(each.resolved.request.minimums for each in whole.components):
        fits = snapshot.cache[whole] = fit_on_idle_cluster(
            snapshot.resource_map.cluster, components
        )
    return components if fits else []


# Limits


@contextmanager
def counting_for_a_moment(search: Search) -> Iterator[None]:
    """Undo what the block counts against limits and budgets on the search's draft."""
    draft = search.resource_map
    usage, charges = draft.usage, draft.reserved_charges
    if search.snapshot.has_limits:
        draft.usage, draft.reserved_charges = usage.copy(), charges.copy()
    try:
        yield
    finally:
        draft.usage, draft.reserved_charges = usage, charges


def within_limits(
    search: Search,
    components: Sequence[Component],
    allowed: Callable[[Component], Sequence[CandidateQueue]] | None = None,
) -> list[Component]:
    """Keep each component to the queues where limits let it join those before it, or return none.

    `allowed` replaces the usual check of one component.
    """
    narrowed = []
    with counting_for_a_moment(search):
        for component in components:
            job, job_class, usable = component
            candidates = (
                allowed(component) if allowed else search.allowed_candidates(job_class, usable)
            )
            if not candidates:
                return []
            search.count_as_running(job, job_class, candidates[0].queue)
            narrowed.append(Component(job, job_class, candidates))
    return narrowed


def explain_over_limit(cluster: Cluster, components: Sequence[Component]) -> str:
    """Say which limit the components would pass together even if nothing else ran, or return "".

    A component that may run in several queues counts only against the limits that they share.
    """
    totals = defaultdict[Scope, LimitUsage](lambda: NO_USAGE)
    for _, job_class, candidates in components:
        resolved, owner = job_class.resolved, job_class.owner
        named = placement_limits.requested_amounts(cluster, resolved)
        usage = LimitUsage.of_job(smallest_size(cluster, resolved, candidates[0]), named)
        first, *others = (cluster.scopes(owner, c.queue, resolved.request.qos) for c in candidates)
        for scope in first:
            if scope.rule.per != "job" and all(scope in scopes for scopes in others):
                totals[scope] = LimitUsage(*map(add, totals[scope], usage))
    for scope, usage in totals.items():
        for limit_type, cap in scope.rule.running_caps:
            if limit_type.amount_in(usage) > cap:
                return f"its components together are over {scope.describe_cap(limit_type)}"
    return ""


# Starting now


def fit_now(search: Search, components: Sequence[Component]) -> list[Start]:
    """Return a start for every component, or none. Nothing is entered on the draft."""
    seconds: dict[JobClass, int] = {}  # A reservation may shorten a walltime.
    for job, job_class, candidates in components:
        if not search.might_fit(job_class.resolved):
            return []
        alone = (search.fit_now(job, job_class, candidate) for candidate in candidates)
        if not (start := next(filter(None, alone), None)):
            return []
        seconds[job_class] = start.seconds
    now = search.now

    def preferred(job_class: JobClass, candidate: CandidateQueue) -> Iterable[NodeAvailability]:
        end = now + _length(job_class, seconds[job_class])
        return search.free_nodes(job_class.resolved, candidate, end)

    def as_if_idle(job_class: JobClass, candidate: CandidateQueue) -> Iterable[NodeAvailability]:
        free = {node.host.id: node for node in preferred(job_class, candidate)}
        return (free[host.id] for host in candidate.each_host() if host.id in free)

    places = _place_together(components, preferred) or _place_together(components, as_if_idle)
    if not places:
        return []
    if any(each.resolved.is_pooled for each in seconds):
        pools = search.timelines[POOL]
        end = now + gap_needed(max(seconds.values()))
        is_reserved = components[0].job_class.resolved.reservation
        if not _fit_in_pool(places, pools.free if is_reserved else pools.free_from_now(now, end)):
            return []
    starts = [
        Start(job, job_class, *found, now, seconds[job_class])
        for (job, job_class, _), found in zip(components, places, strict=True)
    ]
    return starts if _are_allowed(search, starts) else []


def _length(job_class: JobClass, seconds: int) -> int:
    """Return for how long a component's nodes must be free."""
    return seconds if job_class.resolved.reservation else gap_needed(seconds)


def _are_allowed(search: Search, starts: list[Start]) -> bool:
    """Check the limits again, with the queues and the sizes that the components have got."""
    with counting_for_a_moment(search):
        for start in starts:
            least = search.least_allowance(start.job_class, start.candidate.queue)
            if least.reason or not search.is_allowed(start):
                return False
            if search.snapshot.has_limits:
                search.resource_map.count(start.to_running_job(cluster=search.cluster))
    return True


# Starting later


def fit_earliest(
    search: Search, components: Sequence[Component], not_after: int = UNLIMITED
) -> list[Start]:
    """Find the first time after now at which all the components fit, and return their starts.

    Like `Search.fit_earliest`, this sweeps over the times at which any node changes, and tries a
    placement only where the usable cores add up to enough.
    """
    sweep = _Sweep(search, components)
    at = search.now + 1
    orders = min(-(-MAX_PLACED_IN_SWEEP // len(components)), MAX_ORDERS)
    failures = to_skip = 0
    for time, source, host, cores in sweep.changes():
        if time > at:
            is_last = time == UNLIMITED or time > not_after
            if sweep.has_enough_cores(at):
                if to_skip and not is_last:
                    to_skip -= 1
                elif starts := sweep.fit(at, MAX_ORDERS if is_last else orders):
                    return starts
                else:
                    failures += 1
                    to_skip = 2 ** max(failures - MAX_EXACT_TIMES, 0) - 1
            if is_last:
                break
            at = time
        sweep.apply(source, host, cores)
    return []


def _seconds(job_class: JobClass) -> int:
    reservation = job_class.resolved.reservation
    return min(job_class.seconds, reservation.longest_seconds if reservation else UNLIMITED)


class _Source(NamedTuple):
    """One class of component in one of its queues."""

    job_class: JobClass
    candidate: CandidateQueue


class _Sweep:
    """The cores that each component could use on each node, at a time that moves forward."""

    def __init__(self, search: Search, components: Sequence[Component]) -> None:
        self._search = search
        self._components = components
        reservation = components[0].job_class.resolved.request.reservation
        self._timelines = search.resource_map.timelines[reservation]
        self._copies = Counter(each.job_class for each in components)
        sources = (_Source(each.job_class, c) for each in components for c in each.candidates)
        self._positions = {source: n for n, source in enumerate(dict.fromkeys(sources))}
        self._classes = [source.job_class for source in self._positions]
        self._usable: list[dict[int, int]] = [{} for _ in self._positions]  # By node.
        self._totals = Counter[JobClass]()
        self._wanted_on = Counter[int]()  # By node, what all the components could use of it.
        self._given_on = Counter[int]()  # The part of that which the node has free.
        self._given = 0
        self._stale_hosts: set[int] = set()

    def changes(self) -> Iterator[tuple[int, int, int, int]]:
        """Yield each time, source, node and usable cores. Source -1 is any change of a node."""

        def of_source(position: int, source: _Source) -> Iterator[tuple[int, int, int, int]]:
            job_class, candidate = source
            length = _length(job_class, _seconds(job_class))
            steps = self._search.steps(job_class.resolved, candidate, length)
            return ((time, position, host, cores) for time, host, cores in steps)

        hosts = frozenset[int]().union(*(source.candidate.ids for source in self._positions))
        of_nodes = sorted((t, -1, host, 0) for host in hosts for t in self._timelines[host].times)
        of_sources = (of_source(position, source) for source, position in self._positions.items())
        return heapq.merge(of_nodes, *of_sources, key=itemgetter(0))

    def apply(self, source: int, host: int, cores: int) -> None:
        if host == POOL:
            return
        if source >= 0:
            job_class, usable = self._classes[source], self._usable[source]
            change = cores - usable.pop(host, 0)
            if cores:
                usable[host] = cores
            self._totals[job_class] += change
            self._wanted_on[host] += change * self._copies[job_class]
        if host in self._wanted_on:
            self._stale_hosts.add(host)

    def has_enough_cores(self, at: int) -> bool:
        """Tell whether there are enough for each component, and for all of them together."""
        if any(self._totals[each] < each.resolved.cpus for each in self._copies):
            return False
        for host in self._stale_hosts:
            free = max(self._timelines[host].free_during(at, at + 1)[CPU_DIM], 0)
            given = min(self._wanted_on[host], free)
            self._given += given - self._given_on[host]
            self._given_on[host] = given
        self._stale_hosts.clear()
        return self._given >= sum(each.job_class.resolved.cpus for each in self._components)

    def fit(self, at: int, max_orders: int) -> list[Start]:
        cluster = self._search.cluster
        scarcity, positions = cluster.scarcity, cluster.index.positions

        @cache
        def nodes(job_class: JobClass, candidate: CandidateQueue) -> list[NodeAvailability]:
            usable = self._usable[self._positions[_Source(job_class, candidate)]]
            cluster.effort.nodes += len(usable)
            hosts = sorted(usable, key=lambda host: (scarcity.get(host, 0), positions[host]))
            end = at + _length(job_class, _seconds(job_class))
            timelines = map(self._timelines.__getitem__, hosts)
            return [NodeAvailability(t.host, t.size, t.free_during(at, end)) for t in timelines]

        if not (places := _place_together(self._components, nodes, max_orders)):
            return []
        starts = []
        for (job, job_class, _), found in zip(self._components, places, strict=True):
            seconds = _seconds(job_class)
            pool = self._search.pool_during(job_class.resolved, at, at + gap_needed(seconds))
            if pool and not _fit_in_pool(places, pool):
                return []
            starts.append(Start(job, job_class, *found, at, seconds))
        return starts
