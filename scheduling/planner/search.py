"""Looking for room on a draft of the board: now, or at the earliest time."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from operator import add, ge, itemgetter
from typing import NamedTuple

from scheduling.planner.backlog import JobClass
from scheduling.planner.bounds import Size, fewest_slots, least_granted, most_granted
from scheduling.planner.cluster import UNLIMITED, Amounts, Vector
from scheduling.planner.limits import NO_MEMBERS, Allowance, Balances, Members, allowance
from scheduling.planner.matching import CandidateQueue, ResolvedRequest, lacking, trim_cache
from scheduling.planner.placement import (
    NodeAssignment,
    NodeAvailability,
    idle_availability,
    place,
    place_on_idle_cluster,
)
from scheduling.planner.resource_map import POOL, ResourceMap, RunningJob
from scheduling.planner.timeline import Step, span

LATENESS_SECONDS = 60  # By so much a job may be cut short to end with its reservation.


@dataclass(frozen=True)
class Snapshot:
    resource_map: ResourceMap
    # The hosts that take jobs now, each with its `mem_free`, `swap_free` and `load`.
    available: Mapping[int, Amounts]
    balances: Balances = field(default_factory=dict)
    members: Members = NO_MEMBERS

    def frozen(self) -> "Snapshot":
        """For work that outlasts a pass."""
        members = Members(dict(self.members.spent), frozenset(self.members.removed))
        return Snapshot(self.resource_map.frozen(), self.available, dict(self.balances), members)

    @cached_property
    def has_limits(self) -> bool:
        return bool(self.resource_map.cluster.limits or self.balances or self.members.removed)

    @cached_property
    def _up(self) -> frozenset[int]:
        up = frozenset(self.available)
        trim_cache(self.resource_map.cluster)
        return self.resource_map.cluster.memo.setdefault(up, up)  # type: ignore[no-any-return]

    def usable(self, resolved: ResolvedRequest) -> tuple[CandidateQueue, ...]:
        """The need's choices as far as their queues and nodes take jobs, if it fits in them."""
        cluster, request = self.resource_map.cluster, resolved.request
        if request.minimums or (found := cluster.memo.get((resolved, self._up))) is None:
            found = []
            for candidate in resolved.candidates:
                if request.minimums or not candidate.ids <= self._up:
                    up = (host for host in candidate.hosts if host.id in self._up)
                    hosts = tuple(h for h in up if not lacking(h, self.available[h.id], request))
                    candidate = candidate._replace(
                        hosts=hosts, ids=frozenset(host.id for host in hosts)
                    )
                if cluster.queues[candidate.queue].started and place_on_idle_cluster(
                    cluster, resolved, [candidate]
                ):
                    found.append(candidate)
            found = cluster.memo[resolved, self._up] = tuple(found)
        return found


class Start(NamedTuple):
    job: int
    job_class: JobClass
    candidate: CandidateQueue
    assignments: list[NodeAssignment]
    at: int
    seconds: int  # Its walltime, which a reservation may have cut.

    def run(self, key: object = None) -> RunningJob:
        return RunningJob(
            key,
            self.job,
            self.job_class.owner,
            self.candidate.queue,
            tuple((assignment.host.id, assignment.amounts) for assignment in self.assignments),
            sum(assignment.cores for assignment in self.assignments),
            self.seconds,
            self.at,
            self.at + self.seconds,
            self.job_class.resolved.request.reservation,
        )


class Search:
    def __init__(
        self, snapshot: Snapshot, now: int, resource_map: ResourceMap | None = None
    ) -> None:
        self.snapshot, self.now = snapshot, now
        self.resource_map = (resource_map or snapshot.resource_map).draft()
        self.cluster, self.lines = self.resource_map.cluster, self.resource_map.spaces[""]
        self._orders: dict[bool, list[tuple[int, float, int]]] = {}
        self._roomiest: tuple[int, list[Vector]] | None = None

    def allowance(self, job_class: JobClass, candidate: CandidateQueue) -> Allowance:
        return self.within_limits(job_class, candidate)[1]

    def within_limits(
        self, job_class: JobClass, candidate: CandidateQueue
    ) -> tuple[CandidateQueue, Allowance]:
        """The choice, less the nodes that would give an exclusive job more than it may have.

        Otherwise such a job would keep them idle for a start that it could never make.
        """
        if not self.snapshot.has_limits:
            return candidate, _ANYTHING
        cluster, resolved = self.cluster, job_class.resolved
        left = self._allowance(
            job_class, candidate.queue, least_granted(cluster, resolved, candidate)
        )
        if left.reason or not (resolved.request.exclusive or resolved.each[2]):
            return candidate, left
        most = most_granted(cluster, resolved)
        if most.cores <= left.cores and most.gpus <= left.gpus:
            return candidate, left
        hosts = candidate.hosts
        if resolved.request.exclusive:
            availabilities = idle_availability(cluster, resolved, candidate)
            fitting = (r for r in availabilities if min(r.size[0], r.host.cores) <= left.cores)
            hosts = tuple(
                availability.host for availability in fitting if availability.size[2] <= left.gpus
            )
        ids, allowed = frozenset(host.id for host in hosts), (left.cores, left.gpus)
        smaller = candidate._replace(hosts=hosts, ids=ids, allowed=allowed)
        if not place_on_idle_cluster(cluster, resolved, [smaller]) and (
            idle := place_on_idle_cluster(cluster, resolved, [candidate])
        ):
            cores, _, gpus = Size.of(idle[1])
            return smaller, self._allowance(job_class, candidate.queue, (cores, gpus))
        return smaller, left

    def _allowance(self, job_class: JobClass, queue: str, size: tuple[int, int]) -> Allowance:
        advance_reservation = self.cluster.reservations.get(job_class.resolved.request.reservation)
        if advance_reservation and (
            time := advance_reservation.current(self.now)
        ):  # It cannot outlast its reservation.
            job_class = job_class._replace(
                seconds=min(job_class.seconds, time[1] - max(time[0], self.now))
            )
        balances, members = self.snapshot.balances, self.snapshot.members
        return allowance(self.resource_map, balances, members, job_class, queue, size, self.now)

    # Now

    def might_fit(self, resolved: ResolvedRequest) -> bool:
        """A quick test against what is free this moment. It is wrong only by saying yes."""
        if self._roomiest is None:
            frees = [self.lines[host].free for host in self.resource_map.open]
            best: list[Vector] = []
            for free in sorted(set(frees), reverse=True):
                if not any(all(map(ge, other, free)) for other in best):
                    best.append(free)
            self._roomiest = sum(map(itemgetter(0), frees)), best
        cores, best = self._roomiest
        return resolved.cpus <= cores and any(all(map(ge, free, resolved.least)) for free in best)

    def at_once(
        self, job: int, job_class: JobClass, candidate: CandidateQueue, most_cores: int = UNLIMITED
    ) -> Start | None:
        resolved, seconds, now = job_class.resolved, job_class.seconds, self.now
        length = span(seconds)
        if advance_reservation := self.cluster.reservations.get(resolved.request.reservation):
            if not (time := advance_reservation.current(now)) or time[0] > now:
                return None
            if job_class.may_be_shortened or seconds <= time[1] - now + LATENESS_SECONDS:
                length = seconds = min(seconds, time[1] - now)
        pool = self.lines[POOL].from_now(now, now + length) if resolved.is_pooled else None
        if pool and advance_reservation:
            pool = self.lines[POOL].free
        availabilities = self._rooms(resolved, candidate, now + length)
        assignments = place(
            resolved, candidate.rule, availabilities, _most_slots(resolved, most_cores, pool)
        )
        if not assignments or (pool and not _within(assignments, pool)):
            return None
        start = Start(job, job_class, candidate, assignments, now, seconds)
        return start if self._is_allowed(start) else None

    def _is_allowed(self, start: Start) -> bool:
        """A job gets more than it asked for by taking whole nodes, or GPUs on more nodes."""
        resolved = start.job_class.resolved
        if not (resolved.request.exclusive or resolved.gpus):
            return True
        cores, _, gpus = Size.of(start.assignments)
        reason = self._allowance(start.job_class, start.candidate.queue, (cores, gpus)).reason
        return not reason and self._is_as_quoted(resolved, start.assignments)

    def _is_as_quoted(self, resolved: ResolvedRequest, assignments: list[NodeAssignment]) -> bool:
        """Where suspended jobs keep memory, an exclusive job could spread over more nodes."""
        if len(assignments) == 1 or not resolved.request.exclusive:
            return True
        size, most = Size.of(assignments), most_granted(self.cluster, resolved)
        return size.cores <= most.cores and size.gpus <= most.gpus

    def _preference(self, host: int, spread: bool) -> tuple[int, float, int]:
        line, rank = self.lines[host], self.cluster.scarcity.get(host, 0)
        if not spread:
            return rank, line.free[0], host
        load = self.snapshot.available.get(host, {}).get("load", 0) / line.host.cores
        return rank, max(1 - line.free[0] / line.size[0], 0) + load / 100, host

    def _rooms(
        self, resolved: ResolvedRequest, candidate: CandidateQueue, end: int
    ) -> Iterator[NodeAvailability]:
        spread, least, ids = (
            self.cluster.queues[candidate.queue].spread,
            resolved.least,
            candidate.ids,
        )
        if (order := self._orders.get(spread)) is None:
            order = self._orders[spread] = sorted(
                self._preference(h, spread) for h in self.resource_map.open
            )
        lines, space = self.lines, self.resource_map.spaces[resolved.request.reservation]
        if not spread:  # Pass over the hosts that have too few free cores.
            starts = (bisect_left(order, (rank, least[0])) for rank in self.cluster.scarcity_ranks)
            ends = (bisect_left(order, (rank + 1,)) for rank in self.cluster.scarcity_ranks)
            parts = [order[start:end] for start, end in zip(starts, ends, strict=True)]
        for _, _, host in order if spread else chain.from_iterable(parts):
            if host in ids and all(map(ge, (line := lines[host]).free, least)):
                own = space[host]
                free = own.from_now(self.now, end)
                if own is not line:
                    free = tuple(map(min, free, line.free))
                if free[0] >= least[0]:
                    yield NodeAvailability(own.host, own.size, free)

    def book(self, run: RunningJob, *, undo: bool = False) -> None:
        """Change what runs, and keep the hosts in their order of preference."""
        hosts = [host for host, _ in run.parts if host in self.lines]
        for spread, order in self._orders.items():
            for host in self.resource_map.open.intersection(hosts):
                del order[bisect_left(order, self._preference(host, spread))]
        self.resource_map.book(run, undo=undo)
        for spread, order in self._orders.items():
            for host in self.resource_map.open.intersection(hosts):
                insort(order, self._preference(host, spread))
        if undo:
            self._roomiest = None

    def start(self, start: Start) -> None:
        self.book(run := start.run())
        self.resource_map.count(run)

    # Later

    def earliest(
        self, job: int, job_class: JobClass, candidate: CandidateQueue, not_before: int = 0
    ) -> Start | None:
        """The first time after now at which the job fits, with the fewest slots that it allows."""
        resolved, seconds = job_class.resolved, job_class.seconds
        length, space = span(seconds), self.resource_map.spaces[resolved.request.reservation]
        if advance_reservation := self.cluster.reservations.get(resolved.request.reservation):
            length = seconds = min(seconds, advance_reservation.longest_seconds)
        whole = resolved.on_one_node or candidate.rule == "single"
        steps: list[Step] = []
        for host in candidate.hosts:
            steps += space[host.id].steps(resolved, whole, length)
        pool = self.lines[POOL] if resolved.is_pooled and not advance_reservation else None
        steps += [(time, POOL, 0) for time in pool.times] if pool else ()
        steps.sort(key=itemgetter(0))
        steps.append((UNLIMITED, POOL, 0))
        usable: dict[int, int] = {}
        at, total, failures, wanted = max(self.now + 1, not_before), 0, 0, resolved.cpus
        least, scarcity = fewest_slots(resolved, candidate), self.cluster.scarcity
        for position, (time, host_id, cores) in enumerate(steps):
            if time > at:
                # After many false hopes, try only some of the times; the last is always tried.
                if total >= wanted and (
                    failures < 32 or position % failures == 0 or time == UNLIMITED
                ):
                    left = pool and pool.window(at, at + length)
                    if not left or all(map(ge, left, resolved.total)):
                        hosts = sorted(usable)
                        if scarcity:
                            hosts.sort(key=lambda host: scarcity.get(host, 0))
                        lines = (space[n] for n in hosts if usable[n])
                        availabilities = (
                            NodeAvailability(n.host, n.size, n.window(at, at + length))
                            for n in lines
                        )
                        assignments = place(resolved, candidate.rule, availabilities, least)
                        if assignments and (not left or _within(assignments, left)):
                            if self._is_as_quoted(resolved, assignments) and _is_within_limits(
                                candidate, assignments
                            ):
                                return Start(job, job_class, candidate, assignments, at, seconds)
                        failures += 1
                at = time
            total += cores - usable.get(host_id, 0)
            usable[host_id] = cores
        return None

    def protect(self, start: Start) -> None:
        reservation = start.job_class.resolved.request.reservation
        space, end = self.resource_map.spaces[reservation], start.at + start.seconds
        for host, _, amounts in start.assignments:
            for place_id in (
                (host.id, POOL)
                if start.job_class.resolved.is_pooled and not reservation
                else (host.id,)
            ):
                space[place_id] = space[place_id].booked(start.at, end, amounts)


_ANYTHING = Allowance()


def _most_slots(resolved: ResolvedRequest, cores: int, pool: Vector | None) -> int:
    if not resolved.request.slots:
        return UNLIMITED
    limits = (cores, *pool[1:]) if pool else (cores,)
    return min(has // want for has, want in zip(limits, resolved.chunks[0], strict=False) if want)


def _is_within_limits(candidate: CandidateQueue, assignments: list[NodeAssignment]) -> bool:
    if not candidate.allowed:
        return True
    size = Size.of(assignments)
    return size.cores <= candidate.allowed[0] and size.gpus <= candidate.allowed[1]


def _within(assignments: list[NodeAssignment], pool: Vector) -> bool:
    total = assignments[0].amounts
    for assignment in assignments[1:]:
        total = tuple(map(add, total, assignment.amounts))
    return all(has >= want for has, want in zip(pool, total, strict=True) if want)
