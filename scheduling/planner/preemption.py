"""Chooses which running jobs to preempt, so that the least work is lost, and when they resume.

lifecycle/preemption.py carries the decisions out.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from typing import NamedTuple

from scheduling.planner.backlog import JobClass
from scheduling.planner.cluster import CPU_DIM, AdvanceReservation
from scheduling.planner.errors import handling
from scheduling.planner.matching import CandidateQueue
from scheduling.planner.resource_map import RunningJob, only_cores
from scheduling.planner.search import Search
from scheduling.planner.timeline import gap_needed

_IsEnough = Callable[[Collection[RunningJob]], bool]  # Whether preempting these would do.


class Preemption(NamedTuple):
    """A decision to preempt one run."""

    run: RunningJob  # With its `stop_at`.
    cause: str  # Such as "job 12" or "the reservation R7".


def _loss(runs: Iterable[RunningJob], now: int) -> tuple[int, int]:
    """Return the core-seconds of work lost, and then the cores disturbed. Suspension loses none."""
    work = cores = 0
    for run in runs:
        cores += run.cores
        if run.preempt_mode != "suspend":
            work += (now - run.started + 1) * run.cores
    return work, cores


def _cheapest(runs: list[RunningJob], is_enough: _IsEnough, now: int) -> list[RunningJob]:
    """Choose victims: add the cheapest until they are enough, then spare any that is not needed."""
    if not runs or not is_enough(runs):
        return []
    ordered = sorted(runs, key=lambda run: _loss([run], now))
    low, high = 1, len(ordered)
    while low < high:
        middle = (low + high) // 2
        if is_enough(ordered[:middle]):
            high = middle
        else:
            low = middle + 1
    chosen = ordered[:low]
    for run in reversed(chosen[:-1]):
        others = [other for other in chosen if other is not run]
        if is_enough(others):
            chosen = others
    # One larger job may cost less than those several.
    for run in ordered[low:]:
        if _loss([run], now) < _loss(chosen, now) and is_enough([run]):
            return [run]
    return chosen


class Preemptor:
    """Frees resources for urgent jobs and for reservations, on a search's draft."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.now = search.now
        self.decided: dict[object, Preemption] = {}  # By the run's key.

    def for_job(self, job: int, job_class: JobClass, candidate: CandidateQueue) -> None:
        """Preempt for an urgent job, unless it would start as soon by waiting."""
        preemptible = self._preemptible_on(candidate.ids)
        if not preemptible:
            return
        under_way = (run.stop_at or 0 for run in self._runs_on(candidate.ids))
        deadline = max(self.now + 1, self.now + max(map(self._grace, preemptible)), *under_way)

        def is_enough(where: CandidateQueue, runs: Collection[RunningJob]) -> bool:
            def starts_in_time() -> bool:
                start = self.search.fit_earliest(job, job_class, where)
                return start is not None and start.at <= deadline

            return self._test_with_stopped(runs, self.now, starts_in_time)

        if is_enough(candidate, []):
            return
        options = []
        for host in candidate.hosts:
            on_one_node = partial(is_enough, candidate.with_hosts([host]))
            options.append(_cheapest(self._preemptible_on([host.id]), on_one_node, self.now))
        if not any(options) and not job_class.resolved.on_one_node:
            options = [_cheapest(preemptible, partial(is_enough, candidate), self.now)]
        if chosen := min(filter(None, options), key=lambda runs: _loss(runs, self.now), default=[]):
            self._decide(chosen, (self.now + self._grace(run) for run in chosen), f"job {job}")

    def for_reservations(self) -> int | None:
        """Preempt for the reservations that are about to begin. Returns when to check again."""
        cluster = self.search.cluster
        notice = max((queue.grace_seconds for queue in cluster.queues.values()), default=0)
        later: list[int] = []
        for reservation in cluster.reservations.values():
            for start, end in reservation.times:
                later += (time for time in (start - notice, start, end) if time > self.now)
            period = reservation.current(self.now)
            if period and period.start - notice <= self.now:
                for host in reservation.parts.keys() & self.search.timelines.keys():
                    self._clear_node(host, max(period.start, self.now), reservation)
        return min(later, default=None)

    def _clear_node(self, host: int, at: int, reservation: AdvanceReservation) -> None:
        def is_clear() -> bool:
            return min(self.search.timelines[host].free_during(at, at + 1)) >= 0

        def is_enough(runs: Collection[RunningJob]) -> bool:
            return self._test_with_stopped(runs, at, is_clear)

        if not is_clear():
            chosen = _cheapest(self._preemptible_on([host]), is_enough, self.now)
            self._decide(chosen, [at] * len(chosen), f"the reservation {reservation.name}")

    def _runs_on(self, hosts: Iterable[int]) -> list[RunningJob]:
        resource_map = self.search.resource_map
        keys = {key for host in hosts for key in resource_map.on_host.get(host, ())}
        runs = (self.decided[k].run if k in self.decided else resource_map.runs[k] for k in keys)
        return sorted(runs, key=lambda run: (run.job, run.started, str(run.key)))

    def _preemptible_on(self, hosts: Iterable[int]) -> list[RunningJob]:
        return [
            run
            for run in self._runs_on(hosts)
            if run.preempt_mode and run.stop_at is None and run.seconds_left is None
        ]

    def _grace(self, run: RunningJob) -> int:
        queue = self.search.cluster.queues.get(run.queue)
        return queue.grace_seconds if queue else 0

    def _rebook(self, old: Iterable[RunningJob], new: Iterable[RunningJob]) -> None:
        for before, after in zip(old, new, strict=True):
            self.search.book(before, undo=True)
            self.search.book(after)

    def _test_with_stopped(
        self, runs: Collection[RunningJob], at: int, test: Callable[[], bool]
    ) -> bool:
        """Run a test on the draft as it would be if these runs were stopped at that time."""
        stopped = [run._replace(stop_at=at) for run in runs]
        self._rebook(runs, stopped)
        try:
            return test()
        finally:
            self._rebook(stopped, runs)

    def _decide(self, runs: list[RunningJob], times: Iterable[int], cause: str) -> None:
        stopped = [run._replace(stop_at=at) for run, at in zip(runs, times, strict=True)]
        self._rebook(runs, stopped)
        self.decided.update((run.key, Preemption(run, cause)) for run in stopped)


def resume_suspended_jobs(search: Search) -> list[Hashable]:
    """Give preempted jobs their cores back, or book the cores for when they are free.

    Returns the keys of the runs that resume now.
    """
    suspended = [search.resource_map.runs[key] for key in search.resource_map.suspended]
    resumed = []
    for run in sorted(suspended, key=lambda run: (run.started, run.job)):
        with handling(run.job, run.key):
            is_being_stopped = not run.preempt_mode
            if not is_being_stopped and _resume_or_book(search, run):
                resumed.append(run.key)
    return resumed


def _resume_or_book(search: Search, run: RunningJob) -> bool:
    now, seconds_left = search.now, run.seconds_left or 0
    length = gap_needed(seconds_left)
    parts = [
        (search.timelines[host], only_cores(amounts))
        for host, amounts in run.parts
        if host in search.timelines  # An admin may have set a node's cores to 0 since.
    ]
    if all(t.free_from_now(now, now + length)[CPU_DIM] >= cores[CPU_DIM] for t, cores in parts):
        search.book(run, undo=True)
        search.book(run._replace(seconds_left=None, stop_at=None, end=now + seconds_left))
        return True
    for at in sorted({max(time, now + 1) for timeline, _ in parts for time in timeline.times}):
        if all(t.free_during(at, at + length)[CPU_DIM] >= cores[CPU_DIM] for t, cores in parts):
            for timeline, cores in parts:
                booked = timeline.with_booking(at, at + seconds_left, cores)
                search.timelines[timeline.host.id] = booked
            break
    return False
