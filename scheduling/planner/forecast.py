"""Why each job waits, when it should start, and what smaller request would start now.

An estimate supposes that every job runs for its whole walltime, and that no new job comes first.
An exception in the work on one job costs only that job's reason or estimate.
"""

import heapq
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from scheduling.core import units
from scheduling.planner.backlog import Backlog, Kind, Lane, Waiter, Walk
from scheduling.planner.cluster import CPUS, FOR_EVER, MEM
from scheduling.planner.limits import Reason
from scheduling.planner.matching import Choice, Need, lacking
from scheduling.planner.placement import when_idle
from scheduling.planner.plan import Places, count_as_running, earliest, resume_or_protect
from scheduling.planner.preemption import Preemptor
from scheduling.planner.resource_map import OPEN_ENDED_SECONDS, set_aside
from scheduling.planner.search import Search, Snapshot, Start

HOST_VISITS = 10_000  # So many hosts are searched in all, to place the first jobs one by one.
MOST_PLACED = 200
CURVE_POINTS = 100
JOBS_A_STEP = 1000
LONGEST_ADVISED_SECONDS = 30 * 86400
UNEXPLAINED = Reason("resources", "Waiting; Fairway could not work out why")


class Prospect(NamedTuple):
    start: int | None  # None if it cannot be told.
    protected: bool = False
    advice: str = ""


class Forecast(NamedTuple):
    reasons: dict[Kind, Reason]
    prospects: dict[int, Prospect]  # For the first jobs.
    curve: list[tuple[float, int]]  # For the others: up to each rank, a start from the work ahead.
    protected: Sequence[Start] = ()
    errors: Sequence[Exception] = ()  # For the caller to log.


def forecast(snapshot: Snapshot, backlog: Backlog, now: int, also: int | None = None) -> Forecast:
    """The job `also` gets a prospect however far back it is."""
    steps = forecasting(snapshot, backlog, now, also)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        found: Forecast = end.value
    return found


def forecasting(
    snapshot: Snapshot, backlog: Backlog, now: int, also: int | None = None
) -> Generator[None, None, Forecast]:
    """The same in short steps. The backlog is read in the first, and may change between them."""
    reasons = _Reasons(Search(snapshot, now))
    seer = _Seer(snapshot, backlog, now)
    kinds, entries = list(backlog.lanes), list(backlog.entries.values())
    asked = backlog.entries.get(also) if also is not None else None
    yield from seer.place_the_first()
    if asked and also not in seer.prospects:
        seer.place(asked[1].job, asked[0].kind)
    by_kind = {}
    for kind in kinds:
        try:
            by_kind[kind] = reasons.of(kind)
        except Exception as error:
            by_kind[kind] = UNEXPLAINED
            seer.errors.append(error)
        yield
    curve = yield from seer.curve(entries)
    return Forecast(by_kind, seer.prospects, curve, seer.protected, seer.errors)


class _Reasons:
    def __init__(self, search: Search) -> None:
        self.search, self._by_need = search, dict[Need, Reason]()

    def of(self, kind: Kind) -> Reason:
        search, need = self.search, kind.need
        if search.snapshot.has_limits:
            objections = [search.allowance(kind, c).reason for c in search.snapshot.usable(need)]
            if objections and objections[0] and all(objections):
                return objections[0]
        if not (reason := self._by_need.get(need)):
            reason = self._by_need[need] = self._of_need(kind._replace(seconds=0))
        return reason

    def _of_need(self, kind: Kind) -> Reason:
        search, need, demand = self.search, kind.need, kind.need.demand
        cluster, available = search.cluster, search.snapshot.available
        wanted = cluster.describe(demand.total())
        if window := cluster.reservations.get(demand.reservation):
            if (time := window.current(search.now)) and time[0] > search.now:
                return Reason("reservation", f"Waiting for the reservation {window.name}")
        if usable := search.snapshot.usable(need):
            if search.might_fit(need) and any(search.at_once(0, kind, c) for c in usable):
                text = "Starting now would delay a job of higher priority, or a reservation"
                return Reason("priority", text)
            what = "whole nodes" if demand.exclusive else wanted
            return Reason("resources", f"Waiting for {what} to be free")
        if not when_idle(cluster, need):
            return Reason("never", f"Its queue's nodes cannot give {wanted} as they are set up now")
        if not any(cluster.queues[choice.queue].started for choice in need.choices):
            return Reason("queue", "An admin has stopped its queue from starting jobs")
        for host in (host for choice in need.choices for host in choice.hosts):
            for name in lacking(host, available[host.id], demand) if host.id in available else ():
                return Reason("resources", f"Waiting for a node with enough {name}")
        return Reason("unavailable", "The nodes that could run it are down or drained")


class _Seer:
    def __init__(self, snapshot: Snapshot, backlog: Backlog, now: int) -> None:
        self.backlog, self.now = backlog, now
        self.firm = Search(
            snapshot, now
        )  # With the protected starts, which a new job must respect.
        resume_or_protect(self.firm)
        self.full = Search(snapshot, now, self.firm.board)  # With every job placed so far.
        self.preemptor = Preemptor(self.firm)
        self.depth = backlog.cluster.policy.backfill_depth
        self.places = Places(self.depth)
        self.protected: list[Start] = []
        self.prospects: dict[int, Prospect] = {}
        self.errors: list[Exception] = []
        self.latest = now

    def place_the_first(self) -> Iterator[None]:
        hosts = len(self.backlog.cluster.hosts) or 1
        budget, walk = (
            max(self.depth, min(MOST_PLACED, HOST_VISITS // hosts), 1),
            Walk(self.backlog),
        )
        first = []
        for entry in islice(walk, budget):
            first.append(entry)
            walk.go_on()
        for kind, waiter in first:
            for _ in range(min(waiter.tasks, max(self.depth, 10))):
                yield
                budget -= 1
                if not self.place(waiter.job, kind):
                    break
            if budget <= 0:
                break

    def place(self, job: int, kind: Kind) -> bool:
        try:
            return self._place(job, kind)
        except Exception as error:
            self.prospects.setdefault(job, Prospect(None))
            self.errors.append(error)
            return False

    def _place(self, job: int, kind: Kind) -> bool:
        firm, need = self.firm, kind.need
        usable = list(firm.snapshot.usable(need))
        limited = (firm.within_limits(kind, choice) for choice in usable)
        allowed = [choice for choice, allowance in limited if not allowance.reason]
        if allowed and (start := self._at_once(job, kind, allowed)):
            firm.start(start)
            self.full.start(start)
            self.prospects.setdefault(job, Prospect(self.now))
            return True
        advice = "" if job in self.prospects else self._advice(kind, usable, allowed)
        if protected := bool(allowed) and self.places.left(need):
            self.places.take(need)
            if need.is_urgent and not need.demand.reservation:
                self.preemptor.for_job(job, kind, allowed[0])
            if start := earliest(firm, job, kind, allowed):
                firm.protect(start)
                count_as_running(firm, job, kind, start.choice)
                self.protected.append(start)
        elif allowed:
            start = earliest(self.full, job, kind, allowed)
        else:
            start = self._past_the_limit(job, kind, usable[0]) if usable else None
        known = start.at if start and start.at < self.now + FOR_EVER // 2 else None
        if start:
            self.full.protect(start)
            self.latest = max(self.latest, start.at)
        self.prospects.setdefault(job, Prospect(known, protected and bool(start), advice))
        return start is not None

    def _at_once(self, job: int, kind: Kind, choices: list[Choice]) -> Start | None:
        if not self.firm.might_fit(kind.need) or (not self.depth and self.latest > self.now):
            return None
        return next(filter(None, (self.firm.at_once(job, kind, c) for c in choices)), None)

    def _past_the_limit(self, job: int, kind: Kind, choice: Choice) -> Start | None:
        """Not before the first of the jobs that fill the limit has ended."""
        cluster, scope = self.firm.cluster, self.firm.allowance(kind, choice).scope
        runs = [*self.firm.board.runs.values(), *(start.run() for start in self.protected)]
        ends = [run.end for run in runs if scope and scope in cluster.scopes(run.owner, run.queue)]
        return self.full.earliest(job, kind, choice, min(ends)) if ends else None

    def _shorter_walltime(self, kind: Kind, usable: list[Choice]) -> int:
        """The longest, in seconds, with which it would start now and that its queue takes, or 0."""
        queues = self.firm.cluster.queues

        def fits(seconds: int, choices: list[Choice]) -> bool:
            shorter = kind._replace(seconds=seconds)
            limited = (self.firm.within_limits(shorter, choice) for choice in choices)
            allowed = [choice for choice, allowance in limited if not allowance.reason]
            return self._at_once(0, shorter, allowed) is not None

        least = min(queues[choice.queue].min_walltime_seconds for choice in usable)
        longest = kind.seconds if kind.seconds < FOR_EVER else OPEN_ENDED_SECONDS
        longest = max(min(longest, LONGEST_ADVISED_SECONDS), least)
        minutes = _most(longest // 60, lambda n: fits(n * 60, usable))
        if minutes > 48 * 60:
            minutes -= minutes % 60
        taking = [c for c in usable if queues[c.queue].min_walltime_seconds <= minutes * 60]
        return minutes * 60 if minutes and fits(minutes * 60, taking) else 0

    def _advice(self, kind: Kind, usable: list[Choice], choices: list[Choice]) -> str:
        """`choices` are those of `usable` in which limits let it start as it is."""
        need, demand = kind.need, kind.need.demand
        if demand.reservation or not self.firm.board.open:
            return ""
        if not choices:
            # The day that is set aside for a job with no walltime may be all that keeps it back.
            seconds = usable and kind.seconds >= FOR_EVER and self._shorter_walltime(kind, usable)
            return (
                f"It would start now with a walltime of {units.clock(seconds)}" if seconds else ""
            )

        def fits(smaller: Kind) -> bool:
            return self._at_once(0, smaller, choices) is not None

        def resized(copies: int, **amounts: int) -> Kind:
            piece = demand.pieces[0]
            items = tuple((name, amounts.get(name, amount)) for name, amount in piece.amounts)
            pieces, nodes = (
                (piece._replace(copies=copies, amounts=items),),
                min(demand.min_nodes, copies),
            )
            changed = replace(demand, pieces=pieces, slots=(), min_nodes=nodes)
            return kind._replace(need=Need(self.firm.cluster, changed, need.choices))

        ways = []
        if walltime := self._shorter_walltime(kind, usable):
            ways.append(f"a walltime of {units.clock(walltime)}")
        if len(need.pieces) == 1:
            copies, (cores, memory, *_) = need.copies[0], need.pieces[0]
            if copies > 1 and (count := _most(copies, lambda n: fits(resized(n)))):
                ways.append(units.counted(count * cores, "core"))
            elif copies == 1 and (count := _most(cores, lambda n: fits(resized(1, **{CPUS: n})))):
                ways.append(units.counted(count, "core"))
            step = 256 * units.MB
            if count := _most(memory // step, lambda n: fits(resized(copies, **{MEM: n * step}))):
                ways.append(f"{units.size_text(count * step * copies)} of memory")
        return f"It would start now with {', or with '.join(ways)}" if ways else ""

    def curve(
        self, entries: list[tuple[Lane, Waiter]]
    ) -> Generator[None, None, list[tuple[float, int]]]:
        cluster, up = self.backlog.cluster, self.firm.snapshot.available
        cores = sum(cluster.sizes[host][0] for host in up)
        if not cores or not (count := len(entries) - len(self.prospects)):
            return []
        parts = []
        for first in range(0, len(entries), JOBS_A_STEP):
            part = (
                (
                    waiter.since - lane.lead,
                    waiter.tasks * set_aside(lane.kind.need.cpus, 0, lane.kind.seconds)[1],
                )
                for lane, waiter in entries[first : first + JOBS_A_STEP]
                if waiter.job not in self.prospects
            )
            parts.append(sorted(part))
            yield
        points, ahead, every = [], 0, -(-count // CURVE_POINTS)
        for position, (rank, seconds) in enumerate(heapq.merge(*parts), 1):
            if position % every == 0 or position == count:
                points.append((rank, self.latest + ahead // cores))
                yield
            ahead += seconds
        return [point for point in points if point[1] < self.now + FOR_EVER // 2]


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The greatest number up to `limit` that fits, or 0."""
    if limit < 1 or not fits(1):
        return 0
    low, high = 1, limit
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low
