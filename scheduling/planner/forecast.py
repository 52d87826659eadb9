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
from scheduling.planner.backlog import Backlog, JobClass, JobClassQueue, PendingJob, PriorityOrder
from scheduling.planner.cluster import CPUS, INFINITE_SECONDS, MEM
from scheduling.planner.limits import Reason
from scheduling.planner.matching import CandidateQueue, ResolvedRequest, lacking
from scheduling.planner.placement import place_on_idle_cluster
from scheduling.planner.plan import BackfillDepth, count_as_running, earliest, resume_or_protect
from scheduling.planner.preemption import Preemptor
from scheduling.planner.resource_map import OPEN_ENDED_SECONDS, reserved_charge
from scheduling.planner.search import Search, Snapshot, Start

HOST_VISITS = 10_000  # So many hosts are searched in all, to place the first jobs one by one.
MAX_PLACED = 200
CURVE_POINTS = 100
JOBS_A_STEP = 1000
LONGEST_ADVISED_SECONDS = 30 * 86400
UNEXPLAINED = Reason("resources", "Waiting; Fairway could not work out why")


class PlannedStart(NamedTuple):
    start: int | None  # None if it cannot be told.
    protected: bool = False
    advice: str = ""


class Forecast(NamedTuple):
    reasons: dict[JobClass, Reason]
    planned_starts: dict[int, PlannedStart]  # For the first jobs.
    curve: list[tuple[float, int]]  # For the others: up to each rank, a start from the work ahead.
    protected: Sequence[Start] = ()
    errors: Sequence[Exception] = ()  # For the caller to log.


def forecast(snapshot: Snapshot, backlog: Backlog, now: int, also: int | None = None) -> Forecast:
    """The job `also` gets a planned_start however far back it is."""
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
    seer = _StartTimeEstimator(snapshot, backlog, now)
    job_classes, entries = list(backlog.class_queues), list(backlog.entries.values())
    asked = backlog.entries.get(also) if also is not None else None
    yield from seer.place_the_first()
    if asked and also not in seer.planned_starts:
        seer.place(asked[1].job, asked[0].job_class)
    by_kind = {}
    for job_class in job_classes:
        try:
            by_kind[job_class] = reasons.of(job_class)
        except Exception as error:
            by_kind[job_class] = UNEXPLAINED
            seer.errors.append(error)
        yield
    curve = yield from seer.curve(entries)
    return Forecast(by_kind, seer.planned_starts, curve, seer.protected, seer.errors)


class _Reasons:
    def __init__(self, search: Search) -> None:
        self.search, self._by_need = search, dict[ResolvedRequest, Reason]()

    def of(self, job_class: JobClass) -> Reason:
        search, resolved = self.search, job_class.resolved
        if search.snapshot.has_limits:
            objections = [
                search.allowance(job_class, c).reason for c in search.snapshot.usable(resolved)
            ]
            if objections and objections[0] and all(objections):
                return objections[0]
        if not (reason := self._by_need.get(resolved)):
            reason = self._by_need[resolved] = self._of_need(job_class._replace(seconds=0))
        return reason

    def _of_need(self, job_class: JobClass) -> Reason:
        search, resolved, request = self.search, job_class.resolved, job_class.resolved.request
        cluster, available = search.cluster, search.snapshot.available
        wanted = cluster.describe(request.total())
        if advance_reservation := cluster.reservations.get(request.reservation):
            if (time := advance_reservation.current(search.now)) and time[0] > search.now:
                return Reason(
                    "reservation", f"Waiting for the reservation {advance_reservation.name}"
                )
        if usable := search.snapshot.usable(resolved):
            if search.might_fit(resolved) and any(search.at_once(0, job_class, c) for c in usable):
                text = "Starting now would delay a job of higher priority, or a reservation"
                return Reason("priority", text)
            what = "whole nodes" if request.exclusive else wanted
            return Reason("resources", f"Waiting for {what} to be free")
        if not place_on_idle_cluster(cluster, resolved):
            return Reason("never", f"Its queue's nodes cannot give {wanted} as they are set up now")
        if not any(cluster.queues[candidate.queue].started for candidate in resolved.candidates):
            return Reason("queue", "An admin has stopped its queue from starting jobs")
        for host in (host for candidate in resolved.candidates for host in candidate.hosts):
            for name in lacking(host, available[host.id], request) if host.id in available else ():
                return Reason("resources", f"Waiting for a node with enough {name}")
        return Reason("unavailable", "The nodes that could run it are down or drained")


class _StartTimeEstimator:
    def __init__(self, snapshot: Snapshot, backlog: Backlog, now: int) -> None:
        self.backlog, self.now = backlog, now
        self.firm = Search(
            snapshot, now
        )  # With the protected starts, which a new job must respect.
        resume_or_protect(self.firm)
        self.full = Search(snapshot, now, self.firm.resource_map)  # With every job placed so far.
        self.preemptor = Preemptor(self.firm)
        self.depth = backlog.cluster.policy.backfill_depth
        self.places = BackfillDepth(self.depth)
        self.protected: list[Start] = []
        self.planned_starts: dict[int, PlannedStart] = {}
        self.errors: list[Exception] = []
        self.latest = now

    def place_the_first(self) -> Iterator[None]:
        hosts = len(self.backlog.cluster.hosts) or 1
        budget, walk = (
            max(self.depth, min(MAX_PLACED, HOST_VISITS // hosts), 1),
            PriorityOrder(self.backlog),
        )
        first = []
        for entry in islice(walk, budget):
            first.append(entry)
            walk.continue_in_class()
        for job_class, pending in first:
            for _ in range(min(pending.tasks, max(self.depth, 10))):
                yield
                budget -= 1
                if not self.place(pending.job, job_class):
                    break
            if budget <= 0:
                break

    def place(self, job: int, job_class: JobClass) -> bool:
        try:
            return self._place(job, job_class)
        except Exception as error:
            self.planned_starts.setdefault(job, PlannedStart(None))
            self.errors.append(error)
            return False

    def _place(self, job: int, job_class: JobClass) -> bool:
        firm, resolved = self.firm, job_class.resolved
        usable = list(firm.snapshot.usable(resolved))
        limited = (firm.within_limits(job_class, candidate) for candidate in usable)
        allowed = [candidate for candidate, allowance in limited if not allowance.reason]
        if allowed and (start := self._at_once(job, job_class, allowed)):
            firm.start(start)
            self.full.start(start)
            self.planned_starts.setdefault(job, PlannedStart(self.now))
            return True
        advice = "" if job in self.planned_starts else self._advice(job_class, usable, allowed)
        if protected := bool(allowed) and self.places.left(resolved):
            self.places.take(resolved)
            if resolved.is_urgent and not resolved.request.reservation:
                self.preemptor.for_job(job, job_class, allowed[0])
            if start := earliest(firm, job, job_class, allowed):
                firm.protect(start)
                count_as_running(firm, job, job_class, start.candidate)
                self.protected.append(start)
        elif allowed:
            start = earliest(self.full, job, job_class, allowed)
        else:
            start = self._past_the_limit(job, job_class, usable[0]) if usable else None
        known = start.at if start and start.at < self.now + INFINITE_SECONDS // 2 else None
        if start:
            self.full.protect(start)
            self.latest = max(self.latest, start.at)
        self.planned_starts.setdefault(job, PlannedStart(known, protected and bool(start), advice))
        return start is not None

    def _at_once(
        self, job: int, job_class: JobClass, candidates: list[CandidateQueue]
    ) -> Start | None:
        if not self.firm.might_fit(job_class.resolved) or (
            not self.depth and self.latest > self.now
        ):
            return None
        return next(filter(None, (self.firm.at_once(job, job_class, c) for c in candidates)), None)

    def _past_the_limit(
        self, job: int, job_class: JobClass, candidate: CandidateQueue
    ) -> Start | None:
        """Not before the first of the jobs that fill the limit has ended."""
        cluster, scope = self.firm.cluster, self.firm.allowance(job_class, candidate).scope
        runs = [*self.firm.resource_map.runs.values(), *(start.run() for start in self.protected)]
        ends = [run.end for run in runs if scope and scope in cluster.scopes(run.owner, run.queue)]
        return self.full.earliest(job, job_class, candidate, min(ends)) if ends else None

    def _shorter_walltime(self, job_class: JobClass, usable: list[CandidateQueue]) -> int:
        """The longest, in seconds, with which it would start now and that its queue takes, or 0."""
        queues = self.firm.cluster.queues

        def fits(seconds: int, candidates: list[CandidateQueue]) -> bool:
            shorter = job_class._replace(seconds=seconds)
            limited = (self.firm.within_limits(shorter, candidate) for candidate in candidates)
            allowed = [candidate for candidate, allowance in limited if not allowance.reason]
            return self._at_once(0, shorter, allowed) is not None

        least = min(queues[candidate.queue].min_walltime_seconds for candidate in usable)
        longest = job_class.seconds if job_class.seconds < INFINITE_SECONDS else OPEN_ENDED_SECONDS
        longest = max(min(longest, LONGEST_ADVISED_SECONDS), least)
        minutes = _most(longest // 60, lambda n: fits(n * 60, usable))
        if minutes > 48 * 60:
            minutes -= minutes % 60
        taking = [c for c in usable if queues[c.queue].min_walltime_seconds <= minutes * 60]
        return minutes * 60 if minutes and fits(minutes * 60, taking) else 0

    def _advice(
        self, job_class: JobClass, usable: list[CandidateQueue], candidates: list[CandidateQueue]
    ) -> str:
        """`choices` are those of `usable` in which limits let it start as it is."""
        resolved, request = job_class.resolved, job_class.resolved.request
        if request.reservation or not self.firm.resource_map.open:
            return ""
        if not candidates:
            # The day that is set aside for a job with no walltime may be all that keeps it back.
            seconds = (
                usable
                and job_class.seconds >= INFINITE_SECONDS
                and self._shorter_walltime(job_class, usable)
            )
            return (
                f"It would start now with a walltime of {units.clock(seconds)}" if seconds else ""
            )

        def fits(smaller: JobClass) -> bool:
            return self._at_once(0, smaller, candidates) is not None

        def resized(copies: int, **amounts: int) -> JobClass:
            chunk = request.chunks[0]
            items = tuple((name, amounts.get(name, amount)) for name, amount in chunk.amounts)
            chunks, nodes = (
                (chunk._replace(copies=copies, amounts=items),),
                min(request.min_nodes, copies),
            )
            changed = replace(request, chunks=chunks, slots=(), min_nodes=nodes)
            return job_class._replace(
                resolved=ResolvedRequest(self.firm.cluster, changed, resolved.candidates)
            )

        ways = []
        if walltime := self._shorter_walltime(job_class, usable):
            ways.append(f"a walltime of {units.clock(walltime)}")
        if len(resolved.chunks) == 1:
            copies, (cores, memory, *_) = resolved.copies[0], resolved.chunks[0]
            if copies > 1 and (count := _most(copies, lambda n: fits(resized(n)))):
                ways.append(units.counted(count * cores, "core"))
            elif copies == 1 and (count := _most(cores, lambda n: fits(resized(1, **{CPUS: n})))):
                ways.append(units.counted(count, "core"))
            step = 256 * units.MB
            if count := _most(memory // step, lambda n: fits(resized(copies, **{MEM: n * step}))):
                ways.append(f"{units.size_text(count * step * copies)} of memory")
        return f"It would start now with {', or with '.join(ways)}" if ways else ""

    def curve(
        self, entries: list[tuple[JobClassQueue, PendingJob]]
    ) -> Generator[None, None, list[tuple[float, int]]]:
        cluster, up = self.backlog.cluster, self.firm.snapshot.available
        cores = sum(cluster.sizes[host][0] for host in up)
        if not cores or not (count := len(entries) - len(self.planned_starts)):
            return []
        parts = []
        for first in range(0, len(entries), JOBS_A_STEP):
            part = (
                (
                    pending.since - class_queue.lead,
                    pending.tasks
                    * reserved_charge(
                        class_queue.job_class.resolved.cpus, 0, class_queue.job_class.seconds
                    )[1],
                )
                for class_queue, pending in entries[first : first + JOBS_A_STEP]
                if pending.job not in self.planned_starts
            )
            parts.append(sorted(part))
            yield
        points, ahead, every = [], 0, -(-count // CURVE_POINTS)
        for position, (rank, seconds) in enumerate(heapq.merge(*parts), 1):
            if position % every == 0 or position == count:
                points.append((rank, self.latest + ahead // cores))
                yield
            ahead += seconds
        return [point for point in points if point[1] < self.now + INFINITE_SECONDS // 2]


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The greatest number up to `limit` that fits, or 0."""
    if limit < 1 or not fits(1):
        return 0
    low, high = 1, limit
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low
