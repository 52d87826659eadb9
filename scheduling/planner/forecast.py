"""Estimates when each waiting job will start, and gathers the reasons and advice for them.

An estimate supposes that every job runs for its whole walltime, and that no new job comes first.
The first jobs are placed one by one. The others get a rough estimate, from the work ahead of them.
An exception in the work on one job costs only that job's reason or estimate.
"""

import heapq
import math
from collections.abc import Generator, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from scheduling.core.generators import run_all
from scheduling.core.wait_reasons import Reason
from scheduling.planner import hetjobs
from scheduling.planner.advice import Advisor
from scheduling.planner.backlog import Backlog, JobClass, JobClassQueue, PendingJob, PriorityOrder
from scheduling.planner.cluster import CPU_DIM, INFINITE_SECONDS
from scheduling.planner.matching import CandidateQueue
from scheduling.planner.pending_reasons import UNEXPLAINED, ReasonFinder
from scheduling.planner.plan import BackfillDepth, earliest_start
from scheduling.planner.preemption import Preemptor, resume_suspended_jobs
from scheduling.planner.resource_map import seconds_to_cover
from scheduling.planner.search import Search, Snapshot, Start

# Placing a job searches all nodes, so a large cluster has fewer of its jobs placed one by one.
MAX_NODES_SEARCHED = 10_000
MAX_PLACED = 200
MAX_TASKS_PLACED = 10  # Of one array, unless the backfill depth is greater.
CURVE_POINTS = 100
JOBS_PER_STEP = 1000
Curve = list[tuple[float, int]]  # Each point is a rank, and the start of the jobs up to that rank.


class PlannedStart(NamedTuple):
    """The estimate for a job that was placed. `ForecastCache` stores it as a list."""

    start: int | None  # None if it cannot be told.
    protected: bool = False  # It has a backfill reservation.
    advice: str = ""


class Forecast(NamedTuple):
    reasons: dict[JobClass, Reason]
    planned_starts: dict[int, PlannedStart]  # For the first jobs, by id.
    curve: Curve  # For the others.
    backfill_reservations: Sequence[Start] = ()
    errors: Sequence[Exception] = ()  # For the caller to log.


def forecast(snapshot: Snapshot, backlog: Backlog, now: int, also: int | None = None) -> Forecast:
    """Make a whole forecast. The job `also` is placed however far back in the queue it is."""
    return run_all(forecast_in_steps(snapshot, backlog, now, also))


def forecast_in_steps(
    snapshot: Snapshot, backlog: Backlog, now: int, also: int | None = None
) -> Generator[None, None, Forecast]:
    """Make a forecast in short steps. The backlog is read in the first, and may then change."""
    finder = ReasonFinder(Search(snapshot, now))
    estimator = _StartTimeEstimator(snapshot, backlog, now)
    job_classes = list(backlog.class_queues)
    entries = list(backlog.by_job.values())
    extra = backlog.by_job.get(also) if also is not None else None
    yield from estimator.place_first_jobs()
    if extra and also not in estimator.planned_starts:
        class_queue, pending = extra
        yield from estimator.place(pending.job, class_queue.job_class)
    reasons = {}
    for job_class in job_classes:
        try:
            reasons[job_class] = finder.reason_for(job_class)
        except Exception as error:
            reasons[job_class] = UNEXPLAINED
            estimator.errors.append(error)
        yield
    curve = yield from estimator.curve(entries)
    return Forecast(
        reasons, estimator.planned_starts, curve, estimator.backfill_reservations, estimator.errors
    )


class _StartTimeEstimator:
    def __init__(self, snapshot: Snapshot, backlog: Backlog, now: int) -> None:
        self.backlog = backlog
        self.now = now
        # This draft has what a real pass would commit to: starts and backfill reservations.
        self.committed = Search(snapshot, now)
        resume_suspended_jobs(self.committed)
        # This one also has the estimated starts of all the jobs that have been placed so far.
        self.projected = Search(snapshot, now, self.committed.resource_map)
        self.preemptor = Preemptor(self.committed)
        self.advisor = Advisor(self.committed, self._fit_now)
        self.backfill_depth = backlog.cluster.policy.backfill_depth
        self.depth = BackfillDepth(self.backfill_depth)
        self.backfill_reservations: list[Start] = []
        self.planned_starts: dict[int, PlannedStart] = {}
        self.errors: list[Exception] = []
        self.latest_start = now
        self._later_components_placed = 0  # These have planned starts, and are not in the backlog.

    def place_first_jobs(self) -> Iterator[None]:
        node_count = len(self.backlog.cluster.hosts) or 1
        budget = max(self.backfill_depth, min(MAX_PLACED, MAX_NODES_SEARCHED // node_count), 1)
        order = PriorityOrder(self.backlog)
        first_jobs = []
        for class_queue, pending in islice(order, budget):
            first_jobs.append((class_queue.job_class, pending))
            order.continue_in_class()
        for job_class, pending in first_jobs:
            for _ in range(min(pending.tasks, max(self.backfill_depth, MAX_TASKS_PLACED))):
                yield
                budget -= 1
                if not (yield from self.place(pending.job, job_class)):
                    break
            if budget <= 0:
                break

    def place(self, job: int, job_class: JobClass) -> Generator[None, None, bool]:
        """Place one task, and return whether it got a start. The first task gives the estimate."""
        try:
            if job_class.components:
                return self._place_heterogeneous(job, job_class)
            return (yield from self._place(job, job_class))
        except Exception as error:
            self.planned_starts.setdefault(job, PlannedStart(None))
            self.errors.append(error)
            return False

    def _place(self, job: int, job_class: JobClass) -> Generator[None, None, bool]:
        usable = list(self.committed.snapshot.usable(job_class.resolved))
        allowed = self.committed.allowed_candidates(job_class, usable)
        if allowed and (start := self._fit_now(job_class, allowed, job)):
            self.committed.add_start(start)
            self.projected.add_start(start)
            self.planned_starts.setdefault(job, PlannedStart(self.now))
            return True

        is_first_task = job not in self.planned_starts
        advice = ""
        if is_first_task:
            advice = yield from self.advisor.advice(job_class, usable, allowed)
        is_reserved = bool(allowed) and self.depth.has_space_for(job_class.resolved)
        for candidate in allowed or usable[:1]:
            search = self.committed if is_reserved else self.projected
            yield from search.prepare_earliest(job_class, candidate)
        if is_reserved:
            start = self._reserve(job, job_class, allowed)
        elif allowed:
            start = earliest_start(self.projected, job, job_class, allowed)
        elif usable:
            start = yield from self._start_after_limit(job, job_class, usable[0])
        else:
            start = None
        if not start:
            self.planned_starts.setdefault(job, PlannedStart(None, False, advice))
            return False
        self.projected.add_backfill_reservation(start)
        self.latest_start = max(self.latest_start, start.at)
        at = start.at if self._is_finite(start.at) else None
        self.planned_starts.setdefault(job, PlannedStart(at, is_reserved, advice))
        return True

    def _place_heterogeneous(self, leader: int, whole: JobClass) -> bool:
        """Place all the components for one time. A job that waits at a limit gets no estimate."""
        committed, resolved = self.committed, whole.resolved
        usable = hetjobs.usable_components(committed.snapshot, leader, whole)
        components = hetjobs.within_limits(committed, usable)
        planned = PlannedStart(None)
        starts = []
        if components and not self._is_behind_blocked_job:
            starts = hetjobs.fit_now(committed, components)
        if starts:
            planned = PlannedStart(self.now)
            for start in starts:
                committed.add_start(start)
                self.projected.add_start(start)
        elif components:
            if is_reserved := self.depth.has_space_for(resolved):
                self.depth.take(resolved)
                if resolved.is_urgent and not resolved.request.reservation:
                    self.preemptor.for_components(components)
            starts = hetjobs.fit_earliest(committed if is_reserved else self.projected, components)
            for start in starts:
                if is_reserved:
                    self._commit_to(start)
                self.projected.add_backfill_reservation(start)
                self.latest_start = max(self.latest_start, start.at)
                planned = PlannedStart(start.at if self._is_finite(start.at) else None, is_reserved)
        self._later_components_placed += len(whole.components) - 1
        for job in range(leader, leader + len(whole.components)):
            self.planned_starts.setdefault(job, planned)
        return bool(starts)

    @property
    def _is_behind_blocked_job(self) -> bool:
        return not self.backfill_depth and self.latest_start > self.now

    def _is_finite(self, time: int) -> bool:
        """Tell whether a time does not depend on the end of a job that has no walltime."""
        return time < self.now + INFINITE_SECONDS // 2

    def _fit_now(
        self, job_class: JobClass, candidates: list[CandidateQueue], job: int = 0
    ) -> Start | None:
        if self._is_behind_blocked_job or not self.committed.might_fit(job_class.resolved):
            return None
        starts = (self.committed.fit_now(job, job_class, candidate) for candidate in candidates)
        return next(filter(None, starts), None)

    def _reserve(
        self, job: int, job_class: JobClass, allowed: list[CandidateQueue]
    ) -> Start | None:
        resolved = job_class.resolved
        self.depth.take(resolved)
        if resolved.is_urgent and not resolved.request.reservation:
            self.preemptor.for_job(job, job_class, allowed[0])
        start = earliest_start(self.committed, job, job_class, allowed)
        if start:
            self._commit_to(start)
        return start

    def _commit_to(self, start: Start) -> None:
        self.committed.add_backfill_reservation(start)
        self.committed.count_as_running(start.job, start.job_class, start.candidate.queue)
        self.backfill_reservations.append(start)

    def _start_after_limit(
        self, job: int, job_class: JobClass, candidate: CandidateQueue
    ) -> Generator[None, None, Start | None]:
        """Place a job that waits at a limit after the end of the first job that fills it."""
        cluster = self.committed.cluster
        scope = self.committed.allowance(job_class, candidate).scope
        if not scope:
            return None
        runs = [*self.committed.resource_map.runs.values()]
        runs += (start.to_running_job() for start in self.backfill_reservations)
        ends: list[int] = []
        for first in range(0, len(runs), JOBS_PER_STEP):
            some = runs[first : first + JOBS_PER_STEP]
            ends += (
                run.end for run in some if scope in cluster.scopes(run.owner, run.queue, run.qos)
            )
            yield
        return self.projected.fit_earliest(job, job_class, candidate, min(ends)) if ends else None

    def curve(
        self, entries: list[tuple[JobClassQueue, PendingJob]]
    ) -> Generator[None, None, Curve]:
        """Estimate the jobs that were not placed, as if the work ahead kept every core busy."""
        sizes = self.committed.cluster.sizes
        cores = sum(sizes[host][CPU_DIM] for host in self.committed.snapshot.available)
        count = len(entries) - len(self.planned_starts) + self._later_components_placed
        if not cores or not count:
            return []
        sorted_parts = []
        for first in range(0, len(entries), JOBS_PER_STEP):
            part = [
                (class_queue.rank(pending), pending.tasks * _core_seconds(class_queue.job_class))
                for class_queue, pending in entries[first : first + JOBS_PER_STEP]
                if pending.job not in self.planned_starts
            ]
            sorted_parts.append(sorted(part))
            yield
        curve = []
        work_ahead = 0
        jobs_per_point = math.ceil(count / CURVE_POINTS)
        for position, (rank, work) in enumerate(heapq.merge(*sorted_parts), 1):
            if position % jobs_per_point == 0 or position == count:
                curve.append((rank, self.latest_start + work_ahead // cores))
                yield
            work_ahead += work
        return [(rank, start) for rank, start in curve if self._is_finite(start)]


def _core_seconds(job_class: JobClass) -> int:
    """Return the work in one task. One with no walltime counts as a day's."""
    if job_class.components:
        return sum(map(_core_seconds, job_class.components))
    return job_class.resolved.cpus * seconds_to_cover(job_class.seconds)
