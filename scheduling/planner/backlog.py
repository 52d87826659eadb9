"""The jobs that could start, in order of priority, grouped so that a pass need not walk them all.

Every job's priority rises with age at the same rate, so the order changes only when fair share
does. A job's *rank* is the time at which it would have had to arrive to have its priority from age
alone. Lower goes first.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from scheduling.planner.cluster import FOR_EVER, Cluster, Owner
from scheduling.planner.matching import Need


class Kind(NamedTuple):
    """Jobs of one kind differ only in their age, so they are judged together."""

    need: Need
    owner: Owner
    seconds: int = FOR_EVER
    may_be_cut: bool = False  # Short, to end with its reservation.


class Waiter(NamedTuple):
    since: float
    job: int
    tasks: int  # How many may start now.


class Lane:
    __slots__ = ("kind", "lead", "waiters")

    def __init__(self, kind: Kind, lead: float) -> None:
        self.kind, self.lead, self.waiters = kind, lead, list[Waiter]()

    def head(self) -> "Head":
        first = self.waiters[0]
        return first.since - self.lead, first.job, self.kind.seconds, self


Head = tuple[float, int, int, Lane]


def lead_seconds(cluster: Cluster, factor: float, queue_points: int, urgent: bool) -> float:
    points = factor * cluster.policy.fair_share_points + queue_points
    return cluster.policy.seconds(points) + urgent * FOR_EVER


class Backlog:
    def __init__(self, cluster: Cluster, factors: Mapping[Owner, float] | None = None) -> None:
        self.cluster, self.factors = cluster, factors or {}
        self.lanes: dict[Kind, Lane] = {}
        self.of_owner: dict[Owner, set[Lane]] = {}
        self.heads: dict[Need, list[Head]] = {}
        self.shortest: dict[Need, int] = {}  # No lane of the need has a shorter walltime.
        self.entries: dict[int, tuple[Lane, Waiter]] = {}

    def _lead(self, kind: Kind) -> float:
        factor, need = self.factors.get(kind.owner, 0), kind.need
        return lead_seconds(self.cluster, factor, need.queue_points, need.is_urgent)

    def put(self, kind: Kind, waiter: Waiter) -> None:
        self.remove(waiter.job)
        if not (lane := self.lanes.get(kind)):
            lane = self.lanes[kind] = Lane(kind, self._lead(kind))
            self.of_owner.setdefault(kind.owner, set()).add(lane)
            self.shortest[kind.need] = min(kind.seconds, self.shortest.get(kind.need, FOR_EVER))
        if is_head := not lane.waiters or waiter < lane.waiters[0]:
            self._unlist(lane)
        insort(lane.waiters, waiter)
        self.entries[waiter.job] = lane, waiter
        if is_head:
            insort(self.heads.setdefault(kind.need, []), lane.head())

    def remove(self, job: int) -> None:
        if entry := self.entries.pop(job, None):
            lane, waiter = entry
            need = lane.kind.need
            self._unlist(lane)
            del lane.waiters[bisect_left(lane.waiters, waiter)]
            if lane.waiters:
                insort(self.heads[need], lane.head())
            else:
                del self.lanes[lane.kind]
                self.of_owner[lane.kind.owner].remove(lane)
                if not self.of_owner[lane.kind.owner]:
                    del self.of_owner[lane.kind.owner]
                if not self.heads[need]:
                    del self.heads[need], self.shortest[need]

    def _unlist(self, lane: Lane) -> None:
        if lane.waiters:
            heads = self.heads[lane.kind.need]
            del heads[bisect_left(heads, lane.head()[:2])]

    def set_factors(self, factors: Mapping[Owner, float]) -> None:
        changed = {o for o in {*factors, *self.factors} if factors.get(o) != self.factors.get(o)}
        self.factors = factors
        for need, heads in self.heads.items() if changed else ():
            leads: dict[Owner, float] = {}
            for position, (_, job, seconds, lane) in enumerate(heads):
                if (owner := lane.kind.owner) in changed:
                    if (lead := leads.get(owner)) is None:
                        lead = leads[owner] = self._lead(Kind(need, owner))
                    lane.lead = lead
                    heads[position] = lane.waiters[0].since - lead, job, seconds, lane
            heads.sort()


class Walk:
    """The waiting jobs in order. A lane is left behind unless `go_on` is called for its job."""

    def __init__(self, backlog: Backlog) -> None:
        # For a need, the walltime from which its other lanes are passed over unseen.
        self.skip_from: dict[Need, int] = {}
        self._heads, self._shortest = backlog.heads, backlog.shortest
        self._heap = [(h[0][0], h[0][1], h[0][3], 0, 0) for h in backlog.heads.values()]
        heapq.heapify(self._heap)
        self._current: tuple[Lane, int] | None = None

    def __iter__(self) -> Iterator[tuple[Kind, Waiter]]:
        heap = self._heap
        while heap:
            _, _, lane, index, position = heapq.heappop(heap)
            self._current = lane, index
            need = lane.kind.need
            yield lane.kind, lane.waiters[index]
            if (
                not index
                and (limit := self.skip_from.get(need, FOR_EVER + 1)) > self._shortest[need]
            ):
                later = enumerate(islice(self._heads[need], position + 1, None), position + 1)
                for place, (rank, job, seconds, other) in later:
                    if seconds < limit:
                        heapq.heappush(heap, (rank, job, other, 0, place))
                        break

    def go_on(self) -> None:
        assert self._current
        lane, index = self._current
        if index + 1 < len(lane.waiters):
            since, job, _ = lane.waiters[index + 1]
            heapq.heappush(self._heap, (since - lane.lead, job, lane, index + 1, 0))
