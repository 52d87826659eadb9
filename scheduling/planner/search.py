"""Looking for room on a draft of the board: now, or at the earliest time."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from operator import add, ge, itemgetter
from typing import NamedTuple

from scheduling.planner.backlog import Kind
from scheduling.planner.bounds import Size, fewest_slots, least_granted, most_granted
from scheduling.planner.cluster import BOUNDLESS, Amounts, Vector
from scheduling.planner.limits import NO_MEMBERS, Allowance, Balances, Members, allowance
from scheduling.planner.matching import Choice, Need, bound_memory, lacking
from scheduling.planner.placement import Grant, Room, idle_rooms, place, when_idle
from scheduling.planner.resource_map import POOL, Board, Run
from scheduling.planner.timeline import Step, span

LATENESS_SECONDS = 60  # By so much a job may be cut short to end with its reservation.


@dataclass(frozen=True)
class Snapshot:
    board: Board
    # The hosts that take jobs now, each with its `mem_free`, `swap_free` and `load`.
    available: Mapping[int, Amounts]
    balances: Balances = field(default_factory=dict)
    members: Members = NO_MEMBERS

    def frozen(self) -> "Snapshot":
        """For work that outlasts a pass."""
        members = Members(dict(self.members.spent), frozenset(self.members.removed))
        return Snapshot(self.board.frozen(), self.available, dict(self.balances), members)

    @cached_property
    def has_limits(self) -> bool:
        return bool(self.board.cluster.limits or self.balances or self.members.removed)

    @cached_property
    def _up(self) -> frozenset[int]:
        up = frozenset(self.available)
        bound_memory(self.board.cluster)
        return self.board.cluster.memo.setdefault(up, up)  # type: ignore[no-any-return]

    def usable(self, need: Need) -> tuple[Choice, ...]:
        """The need's choices as far as their queues and nodes take jobs, if it fits in them."""
        cluster, demand = self.board.cluster, need.demand
        if demand.minimums or (found := cluster.memo.get((need, self._up))) is None:
            found = []
            for choice in need.choices:
                if demand.minimums or not choice.ids <= self._up:
                    up = (host for host in choice.hosts if host.id in self._up)
                    hosts = tuple(h for h in up if not lacking(h, self.available[h.id], demand))
                    choice = choice._replace(hosts=hosts, ids=frozenset(host.id for host in hosts))
                if cluster.queues[choice.queue].started and when_idle(cluster, need, [choice]):
                    found.append(choice)
            found = cluster.memo[need, self._up] = tuple(found)
        return found


class Start(NamedTuple):
    job: int
    kind: Kind
    choice: Choice
    grants: list[Grant]
    at: int
    seconds: int  # Its walltime, which a reservation may have cut.

    def run(self, key: object = None) -> Run:
        return Run(
            key,
            self.job,
            self.kind.owner,
            self.choice.queue,
            tuple((grant.host.id, grant.amounts) for grant in self.grants),
            sum(grant.cores for grant in self.grants),
            self.seconds,
            self.at,
            self.at + self.seconds,
            self.kind.need.demand.reservation,
        )


class Search:
    def __init__(self, snapshot: Snapshot, now: int, board: Board | None = None) -> None:
        self.snapshot, self.now = snapshot, now
        self.board = (board or snapshot.board).draft()
        self.cluster, self.lines = self.board.cluster, self.board.spaces[""]
        self._orders: dict[bool, list[tuple[int, float, int]]] = {}
        self._roomiest: tuple[int, list[Vector]] | None = None

    def allowance(self, kind: Kind, choice: Choice) -> Allowance:
        return self.within_limits(kind, choice)[1]

    def within_limits(self, kind: Kind, choice: Choice) -> tuple[Choice, Allowance]:
        """The choice, less the nodes that would give an exclusive job more than it may have.

        Otherwise such a job would keep them idle for a start that it could never make.
        """
        if not self.snapshot.has_limits:
            return choice, _ANYTHING
        cluster, need = self.cluster, kind.need
        left = self._allowance(kind, choice.queue, least_granted(cluster, need, choice))
        if left.reason or not (need.demand.exclusive or need.each[2]):
            return choice, left
        most = most_granted(cluster, need)
        if most.cores <= left.cores and most.gpus <= left.gpus:
            return choice, left
        hosts = choice.hosts
        if need.demand.exclusive:
            rooms = idle_rooms(cluster, need, choice)
            fitting = (r for r in rooms if min(r.size[0], r.host.cores) <= left.cores)
            hosts = tuple(room.host for room in fitting if room.size[2] <= left.gpus)
        ids, allowed = frozenset(host.id for host in hosts), (left.cores, left.gpus)
        smaller = choice._replace(hosts=hosts, ids=ids, allowed=allowed)
        if not when_idle(cluster, need, [smaller]) and (idle := when_idle(cluster, need, [choice])):
            cores, _, gpus = Size.of(idle[1])
            return smaller, self._allowance(kind, choice.queue, (cores, gpus))
        return smaller, left

    def _allowance(self, kind: Kind, queue: str, size: tuple[int, int]) -> Allowance:
        window = self.cluster.reservations.get(kind.need.demand.reservation)
        if window and (time := window.current(self.now)):  # It cannot outlast its reservation.
            kind = kind._replace(seconds=min(kind.seconds, time[1] - max(time[0], self.now)))
        balances, members = self.snapshot.balances, self.snapshot.members
        return allowance(self.board, balances, members, kind, queue, size, self.now)

    # Now

    def might_fit(self, need: Need) -> bool:
        """A quick test against what is free this moment. It is wrong only by saying yes."""
        if self._roomiest is None:
            frees = [self.lines[host].free for host in self.board.open]
            best: list[Vector] = []
            for free in sorted(set(frees), reverse=True):
                if not any(all(map(ge, other, free)) for other in best):
                    best.append(free)
            self._roomiest = sum(map(itemgetter(0), frees)), best
        cores, best = self._roomiest
        return need.cpus <= cores and any(all(map(ge, free, need.least)) for free in best)

    def at_once(
        self, job: int, kind: Kind, choice: Choice, most_cores: int = BOUNDLESS
    ) -> Start | None:
        need, seconds, now = kind.need, kind.seconds, self.now
        length = span(seconds)
        if window := self.cluster.reservations.get(need.demand.reservation):
            if not (time := window.current(now)) or time[0] > now:
                return None
            if kind.may_be_cut or seconds <= time[1] - now + LATENESS_SECONDS:
                length = seconds = min(seconds, time[1] - now)
        pool = self.lines[POOL].from_now(now, now + length) if need.is_pooled else None
        if pool and window:
            pool = self.lines[POOL].free
        rooms = self._rooms(need, choice, now + length)
        grants = place(need, choice.rule, rooms, _most_slots(need, most_cores, pool))
        if not grants or (pool and not _within(grants, pool)):
            return None
        start = Start(job, kind, choice, grants, now, seconds)
        return start if self._is_allowed(start) else None

    def _is_allowed(self, start: Start) -> bool:
        """A job gets more than it asked for by taking whole nodes, or GPUs on more nodes."""
        need = start.kind.need
        if not (need.demand.exclusive or need.gpus):
            return True
        cores, _, gpus = Size.of(start.grants)
        reason = self._allowance(start.kind, start.choice.queue, (cores, gpus)).reason
        return not reason and self._is_as_quoted(need, start.grants)

    def _is_as_quoted(self, need: Need, grants: list[Grant]) -> bool:
        """Where suspended jobs keep memory, an exclusive job could spread over more nodes."""
        if len(grants) == 1 or not need.demand.exclusive:
            return True
        size, most = Size.of(grants), most_granted(self.cluster, need)
        return size.cores <= most.cores and size.gpus <= most.gpus

    def _preference(self, host: int, spread: bool) -> tuple[int, float, int]:
        line, rank = self.lines[host], self.cluster.scarcity.get(host, 0)
        if not spread:
            return rank, line.free[0], host
        load = self.snapshot.available.get(host, {}).get("load", 0) / line.host.cores
        return rank, max(1 - line.free[0] / line.size[0], 0) + load / 100, host

    def _rooms(self, need: Need, choice: Choice, end: int) -> Iterator[Room]:
        spread, least, ids = self.cluster.queues[choice.queue].spread, need.least, choice.ids
        if (order := self._orders.get(spread)) is None:
            order = self._orders[spread] = sorted(
                self._preference(h, spread) for h in self.board.open
            )
        lines, space = self.lines, self.board.spaces[need.demand.reservation]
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
                    yield Room(own.host, own.size, free)

    def book(self, run: Run, *, undo: bool = False) -> None:
        """Change what runs, and keep the hosts in their order of preference."""
        hosts = [host for host, _ in run.parts if host in self.lines]
        for spread, order in self._orders.items():
            for host in self.board.open.intersection(hosts):
                del order[bisect_left(order, self._preference(host, spread))]
        self.board.book(run, undo=undo)
        for spread, order in self._orders.items():
            for host in self.board.open.intersection(hosts):
                insort(order, self._preference(host, spread))
        if undo:
            self._roomiest = None

    def start(self, start: Start) -> None:
        self.book(run := start.run())
        self.board.count(run)

    # Later

    def earliest(self, job: int, kind: Kind, choice: Choice, not_before: int = 0) -> Start | None:
        """The first time after now at which the job fits, with the fewest slots that it allows."""
        need, seconds = kind.need, kind.seconds
        length, space = span(seconds), self.board.spaces[need.demand.reservation]
        if window := self.cluster.reservations.get(need.demand.reservation):
            length = seconds = min(seconds, window.longest_seconds)
        whole = need.on_one_node or choice.rule == "single"
        steps: list[Step] = []
        for host in choice.hosts:
            steps += space[host.id].steps(need, whole, length)
        pool = self.lines[POOL] if need.is_pooled and not window else None
        steps += [(time, POOL, 0) for time in pool.times] if pool else ()
        steps.sort(key=itemgetter(0))
        steps.append((BOUNDLESS, POOL, 0))
        usable: dict[int, int] = {}
        at, total, failures, wanted = max(self.now + 1, not_before), 0, 0, need.cpus
        least, scarcity = fewest_slots(need, choice), self.cluster.scarcity
        for position, (time, host_id, cores) in enumerate(steps):
            if time > at:
                # After many false hopes, try only some of the times; the last is always tried.
                if total >= wanted and (
                    failures < 32 or position % failures == 0 or time == BOUNDLESS
                ):
                    left = pool and pool.window(at, at + length)
                    if not left or all(map(ge, left, need.total)):
                        hosts = sorted(usable)
                        if scarcity:
                            hosts.sort(key=lambda host: scarcity.get(host, 0))
                        lines = (space[n] for n in hosts if usable[n])
                        rooms = (Room(n.host, n.size, n.window(at, at + length)) for n in lines)
                        grants = place(need, choice.rule, rooms, least)
                        if grants and (not left or _within(grants, left)):
                            if self._is_as_quoted(need, grants) and _is_within_limits(
                                choice, grants
                            ):
                                return Start(job, kind, choice, grants, at, seconds)
                        failures += 1
                at = time
            total += cores - usable.get(host_id, 0)
            usable[host_id] = cores
        return None

    def protect(self, start: Start) -> None:
        reservation = start.kind.need.demand.reservation
        space, end = self.board.spaces[reservation], start.at + start.seconds
        for host, _, amounts in start.grants:
            for place_id in (
                (host.id, POOL) if start.kind.need.is_pooled and not reservation else (host.id,)
            ):
                space[place_id] = space[place_id].booked(start.at, end, amounts)


_ANYTHING = Allowance()


def _most_slots(need: Need, cores: int, pool: Vector | None) -> int:
    if not need.demand.slots:
        return BOUNDLESS
    limits = (cores, *pool[1:]) if pool else (cores,)
    return min(has // want for has, want in zip(limits, need.pieces[0], strict=False) if want)


def _is_within_limits(choice: Choice, grants: list[Grant]) -> bool:
    if not choice.allowed:
        return True
    size = Size.of(grants)
    return size.cores <= choice.allowed[0] and size.gpus <= choice.allowed[1]


def _within(grants: list[Grant], pool: Vector) -> bool:
    total = grants[0].amounts
    for grant in grants[1:]:
        total = tuple(map(add, total, grant.amounts))
    return all(has >= want for has, want in zip(pool, total, strict=True) if want)
