"""Choosing which running jobs give way, so that the least work is lost."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from scheduling.planner.backlog import JobClass
from scheduling.planner.matching import CandidateQueue
from scheduling.planner.resource_map import RunningJob
from scheduling.planner.search import Search

Test = Callable[[Collection[RunningJob]], bool]


class Preemption(NamedTuple):
    run: RunningJob  # With its `stop_at`.
    cause: str  # Such as "job 12" or "the reservation R7".


def _loss(runs: Iterable[RunningJob], now: int) -> tuple[int, int]:
    """Core-seconds thrown away, then cores disturbed. A suspended job loses nothing."""
    losses = [
        ((now - r.started + 1) * r.cores * (r.preempt_mode != "suspend"), r.cores) for r in runs
    ]
    return sum(work for work, _ in losses), sum(cores for _, cores in losses)


def _cheapest(candidates: list[RunningJob], suffices: Test, now: int) -> list[RunningJob] | None:
    """Add the cheapest until they are enough, then spare each that the others make needless."""
    if not candidates or not suffices(candidates):
        return None
    ordered = sorted(candidates, key=lambda run: _loss([run], now))
    low, high = 1, len(ordered)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(ordered[:middle]) else (middle + 1, high)
    chosen = ordered[:low]
    for run in chosen[-2::-1]:
        if suffices(rest := [other for other in chosen if other is not run]):
            chosen = rest
    # One larger job may cost less than those several.
    cheaper = (run for run in ordered[low:] if _loss([run], now) < _loss(chosen, now))
    return next(([run] for run in cheaper if suffices([run])), chosen)


class Preemptor:
    def __init__(self, search: Search) -> None:
        self.search, self.now = search, search.now
        self.decided: dict[object, Preemption] = {}

    def _runs_on(self, hosts: Iterable[int]) -> list[RunningJob]:
        resource_map = self.search.resource_map
        keys = {key for host in hosts for key in resource_map.on_host.get(host, ())}
        runs = (self.decided[k].run if k in self.decided else resource_map.runs[k] for k in keys)
        return sorted(runs, key=lambda run: (run.job, run.started, str(run.key)))

    def _candidates(self, hosts: Iterable[int]) -> list[RunningJob]:
        runs = self._runs_on(hosts)
        return [
            run
            for run in runs
            if run.preempt_mode and run.stop_at is None and run.seconds_left is None
        ]

    def _grace(self, run: RunningJob) -> int:
        queue = self.search.cluster.queues.get(run.queue)
        return queue.grace_seconds if queue else 0

    def _swap(self, old: Iterable[RunningJob], new: Iterable[RunningJob]) -> None:
        for before, after in zip(old, new, strict=True):
            self.search.book(before, undo=True)
            self.search.book(after)

    def _supposing(self, runs: Collection[RunningJob], at: int, test: Callable[[], bool]) -> bool:
        stopped = [run._replace(stop_at=at) for run in runs]
        self._swap(runs, stopped)
        try:
            return test()
        finally:
            self._swap(stopped, runs)

    def _decide(self, runs: list[RunningJob], times: Iterable[int], cause: str) -> None:
        stopped = [run._replace(stop_at=at) for run, at in zip(runs, times, strict=True)]
        self._swap(runs, stopped)
        self.decided.update((run.key, Preemption(run, cause)) for run in stopped)

    def for_job(self, job: int, job_class: JobClass, candidate: CandidateQueue) -> None:
        """Make room for an urgent job, unless it would get it as soon by waiting."""
        if not (candidates := self._candidates(candidate.ids)):
            return
        under_way = (run.stop_at or 0 for run in self._runs_on(candidate.ids))
        soon = max(self.now + 1, self.now + max(map(self._grace, candidates)), *under_way)

        def test_on(where: CandidateQueue) -> Test:
            def fits() -> bool:
                start = self.search.earliest(job, job_class, where)
                return start is not None and start.at <= soon

            return lambda runs: self._supposing(runs, self.now, fits)

        if test_on(candidate)([]):
            return
        options = []
        for host in candidate.hosts:
            alone = candidate._replace(hosts=(host,), ids=frozenset({host.id}))
            options.append(_cheapest(self._candidates(alone.ids), test_on(alone), self.now))
        if not any(options) and not job_class.resolved.on_one_node:
            options = [_cheapest(candidates, test_on(candidate), self.now)]
        if chosen := min(filter(None, options), key=lambda runs: _loss(runs, self.now), default=[]):
            self._decide(chosen, (self.now + self._grace(run) for run in chosen), f"job {job}")

    def for_reservations(self) -> int | None:
        """Clear the reservations that are about to begin. Returns when to look again."""
        cluster, lines = self.search.cluster, self.search.lines
        notice = max((queue.grace_seconds for queue in cluster.queues.values()), default=0)
        next_look = []
        for advance_reservation in cluster.reservations.values():
            edges = (
                e for start, end in advance_reservation.times for e in (start - notice, start, end)
            )
            next_look += [min(later)] if (later := [e for e in edges if e > self.now]) else []
            if not (time := advance_reservation.current(self.now)) or time[0] - notice > self.now:
                continue
            at = max(time[0], self.now)
            for host in advance_reservation.parts.keys() & lines.keys():

                def is_clear(host: int = host, at: int = at) -> bool:
                    return min(lines[host].window(at, at + 1)) >= 0

                def suffices(runs: Collection[RunningJob], at: int = at) -> bool:
                    return self._supposing(runs, at, is_clear)

                if not is_clear():
                    chosen = _cheapest(self._candidates([host]), suffices, self.now) or []
                    self._decide(
                        chosen, [at] * len(chosen), f"the reservation {advance_reservation.name}"
                    )
        return min(next_look, default=None)
