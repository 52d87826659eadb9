"""Chooses which running jobs to preempt, so that the least work is lost, and when they resume.

lifecycle/preemption.py carries the decisions out.
"""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import partial
from operator import add, attrgetter
from typing import NamedTuple

from scheduling.planner import hetjobs
from scheduling.planner.backlog import JobClass
from scheduling.planner.cluster import CPU_DIM, UNLIMITED, AdvanceReservation, Vector
from scheduling.planner.errors import handling
from scheduling.planner.matching import CandidateQueue
from scheduling.planner.resource_map import POOL, RunningJob, only_cores
from scheduling.planner.search import Search, Start
from scheduling.planner.timeline import gap_needed

MAX_VICTIMS_TESTED = 32  # Of a job on several nodes, each with a search of all its nodes.
MAX_NODES_TRIED = 200  # For cheaper victims, once some have been found.
_IsEnough = Callable[[Collection[RunningJob]], bool]  # Whether preempting these would do.
_Spare = Callable[[list[RunningJob]], list[RunningJob]]  # Returns those that are needed.


class Preemption(NamedTuple):
    """A decision to preempt one run."""

    run: RunningJob  # With its `stop_at`.
    cause: str  # Such as "job 12" or "the reservation R7".


def _is_preemptible(run: RunningJob) -> bool:
    return bool(run.preempt_mode) and run.stop_at is None and run.seconds_left is None


def _tier(search: Search, run: RunningJob) -> int:
    return search.cluster.queue_rule(run.queue, run.qos).tier


def _loss(runs: Iterable[RunningJob], now: int) -> tuple[int, int]:
    """Return the core-seconds of work lost, and then the cores disturbed. Suspension loses none."""
    work = cores = 0
    for run in runs:
        cores += run.cores
        if run.preempt_mode != "suspend":
            work += (now - run.started + 1) * run.cores
    return work, cores


def _fewest_of_cheapest(ordered: list[RunningJob], is_enough: _IsEnough) -> list[RunningJob]:
    """Return the shortest beginning of `ordered` that is enough, or none if all are too few."""
    low, high = 1, min(MAX_VICTIMS_TESTED, len(ordered))
    while not (high and is_enough(ordered[:high])):
        if high == len(ordered):
            return []
        low, high = high + 1, min(2 * high, len(ordered))
    while low < high:
        middle = (low + high) // 2
        if is_enough(ordered[:middle]):
            high = middle
        else:
            low = middle + 1
    return ordered[:low]


def _cheapest(
    runs: list[RunningJob], is_enough: _IsEnough, now: int, spare_many: _Spare | None = None
) -> list[RunningJob]:
    """Choose victims: add the cheapest until they are enough, then spare any that is not needed.

    Each test may examine every node, so `spare_many` is used instead if there are many victims.
    """
    ordered = sorted(runs, key=lambda run: _loss([run], now))
    chosen = _fewest_of_cheapest(ordered, is_enough)
    if not chosen:
        return []
    dearer = ordered[len(chosen) :]
    if spare_many and len(chosen) > MAX_VICTIMS_TESTED:
        chosen = spare_many(chosen)
    else:
        for run in reversed(chosen[:-1]):
            others = [other for other in chosen if other is not run]
            if is_enough(others):
                chosen = others
    # One larger job may cost less than those several.
    loss = _loss(chosen, now)
    singles = [run for run in dearer if _loss([run], now) < loss]
    if spare_many and len(singles) > MAX_VICTIMS_TESTED:
        largest = heapq.nlargest(MAX_VICTIMS_TESTED, singles, key=attrgetter("cores"))
        singles = sorted(largest, key=lambda run: _loss([run], now))
    return next(([run] for run in singles if is_enough([run])), chosen)


class Preemptor:
    """Frees resources for urgent jobs and for reservations, on a search's draft."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.now = search.now
        self.decided: dict[object, Preemption] = {}  # By the run's key.
        self._supposed: dict[Hashable, RunningJob] = {}  # The runs that are stopped for a test.

    def for_job(self, job: int, job_class: JobClass, candidate: CandidateQueue) -> None:
        """Preempt jobs of lower tiers for a job, unless it would start as soon by waiting."""
        on_nodes = self._runs_on(candidate.ids)
        self.search.cluster.effort.nodes += len(candidate.all_hosts) + len(on_nodes)
        tier = self.search.cluster.queue_rule(candidate.queue, job_class.resolved.request.qos).tier
        preemptible = [
            run for run in on_nodes if _is_preemptible(run) and _tier(self.search, run) < tier
        ]
        if not preemptible:
            return
        under_way = (run.stop_at or 0 for run in on_nodes)
        deadline = max(self.now + 1, self.now + max(map(self._grace, preemptible)), *under_way)

        def start_in_time(where: CandidateQueue, runs: Collection[RunningJob]) -> Start | None:
            self._suppose_stopped(runs, self.now)
            return self.search.fit_earliest(job, job_class, where, not_after=deadline)

        def is_enough(where: CandidateQueue, runs: Collection[RunningJob]) -> bool:
            return start_in_time(where, runs) is not None

        def spare_many(runs: list[RunningJob]) -> list[RunningJob]:
            start = start_in_time(candidate, runs)
            assert start
            return self._needed_for(start, runs)

        try:
            if is_enough(candidate, []):
                return
            for runs in self._up_to_each_tier(preemptible):
                chosen = self._cheapest_on_one_node(job_class, candidate, runs, is_enough)
                if not chosen and not job_class.resolved.on_one_node:
                    chosen = _cheapest(runs, partial(is_enough, candidate), self.now, spare_many)
                if chosen:
                    break
        finally:
            self._suppose_stopped([], self.now)
        self._decide(chosen, (self.now + self._grace(run) for run in chosen), f"job {job}")

    def _up_to_each_tier(self, runs: list[RunningJob]) -> Iterator[list[RunningJob]]:
        """Yield the runs of the lowest tier, then those of the two lowest, and so on."""
        tiers = [_tier(self.search, run) for run in runs]
        for highest in sorted(set(tiers)):
            yield [run for run, tier in zip(runs, tiers, strict=True) if tier <= highest]

    def for_components(self, components: Sequence[hetjobs.Component]) -> None:
        """Preempt for an urgent heterogeneous job, but only if that makes room for all of it."""
        search = Search(self.search.snapshot, self.now, self.search.resource_map)
        trial = Preemptor(search)
        trial.decided = dict(self.decided)
        deadline = self.now + max(search.cluster.longest_grace_seconds, 1)
        booked = []
        for job, job_class, candidates in sorted(
            components, key=lambda c: len(c.candidates[0].ids)
        ):
            trial.for_job(job, job_class, candidates[0])
            if not (start := search.fit_earliest(job, job_class, candidates[0], 0, deadline)):
                return
            # It holds its place past the deadline, so that the next component needs other room.
            booked.append(start._replace(at=deadline).to_running_job())
            search.book(booked[-1])
        for run in booked:
            search.book(run, undo=True)
        if hetjobs.fit_earliest(search, components, deadline):
            victims = [each.run for key, each in trial.decided.items() if key not in self.decided]
            runs = [run._replace(stop_at=None) for run in victims]
            self._decide(runs, [run.stop_at or 0 for run in victims], f"job {components[0].job}")

    def _cheapest_on_one_node(
        self,
        job_class: JobClass,
        candidate: CandidateQueue,
        preemptible: list[RunningJob],
        is_enough: Callable[[CandidateQueue, Collection[RunningJob]], bool],
    ) -> list[RunningJob]:
        """Return the victims on the node where the least is lost. The first such node wins a tie.

        Nodes are tried in order of a lower bound on their loss, until none can be better.
        """
        resolved = job_class.resolved
        if resolved.request.min_nodes > 1:
            return []
        on_host = defaultdict(list)
        for run in preemptible:
            for host_id, _ in run.parts:
                on_host[host_id].append(run)
        bounds = sorted(
            (min(_loss([run], self.now) for run in on_host[host.id]), position, host)
            for position, host in enumerate(candidate.each_host())
            if host.id in on_host and host.cores >= resolved.cpus
        )
        best: list[RunningJob] = []
        to_beat = ((UNLIMITED, UNLIMITED), 0)
        for tried, (bound, position, host) in enumerate(bounds):
            if (bound, position) > to_beat or (best and tried >= MAX_NODES_TRIED):
                break
            on_this_node = partial(is_enough, candidate.with_hosts([host]))
            runs = _cheapest(on_host[host.id], on_this_node, self.now)
            if runs and (_loss(runs, self.now), position) < to_beat:
                best, to_beat = runs, (_loss(runs, self.now), position)
        return best

    def _needed_for(self, start: Start, runs: list[RunningJob]) -> list[RunningJob]:
        """Spare each of the runs, the dearest first, that leaves room for the job in this place."""
        resolved = start.job_class.resolved
        amounts = {assignment.host.id: assignment.amounts for assignment in start.assignments}
        if resolved.is_pooled:
            amounts[POOL] = tuple(map(sum, zip(*amounts.values(), strict=True)))
        end = start.at + gap_needed(start.seconds)

        def has_room(host: int) -> bool:
            free = self.search.timelines[host].free_during(start.at, end)
            return all(
                has >= needs for has, needs in zip(free, amounts[host], strict=True) if needs
            )

        for run in reversed(runs):
            self._suppose_running(run.key)
            hosts = (POOL, *(host for host, _ in run.parts))
            if not all(has_room(host) for host in hosts if host in amounts):
                self._suppose_one_stopped(run, self.now)
        return [run for run in runs if run.key in self._supposed]

    def for_reservations(self) -> int | None:
        """Preempt for the reservations that are about to begin. Returns when to check again."""
        cluster, on_host = self.search.cluster, self.search.resource_map.on_host
        notice = cluster.longest_grace_seconds
        for reservation in cluster.reservations.values() if cluster.has_preemption else ():
            period = reservation.current(self.now)
            if period and period.start - notice <= self.now:
                for host in reservation.parts.keys() & self.search.timelines.keys():
                    if on_host.get(host):
                        self._clear_node(host, max(period.start, self.now), reservation)
        starts, ends = cluster.reservation_times
        later = [
            times[position] - lead
            for times, lead in ((starts, notice), (starts, 0), (ends, 0))
            if (position := bisect_right(times, self.now + lead)) < len(times)
        ]
        return min(later, default=None)

    def _clear_node(self, host: int, at: int, reservation: AdvanceReservation) -> None:
        def is_clear() -> bool:
            return min(self.search.timelines[host].free_during(at, at + 1)) >= 0

        def is_enough(runs: Collection[RunningJob]) -> bool:
            self._suppose_stopped(runs, at)
            return is_clear()

        if not is_clear():
            preemptible = list(filter(_is_preemptible, self._runs_on([host])))
            choices = (
                _cheapest(runs, is_enough, self.now) for runs in self._up_to_each_tier(preemptible)
            )
            chosen: list[RunningJob] = next(filter(None, choices), [])
            self._suppose_stopped([], at)
            self._decide(chosen, [at] * len(chosen), f"the reservation {reservation.name}")

    def _runs_on(self, hosts: Iterable[int]) -> list[RunningJob]:
        resource_map = self.search.resource_map
        keys = {key for host in hosts for key in resource_map.on_host.get(host, ())}
        runs = (self.decided[k].run if k in self.decided else resource_map.runs[k] for k in keys)
        return sorted(runs, key=lambda run: (run.job, run.started, str(run.key)))

    def _grace(self, run: RunningJob) -> int:
        return self.search.cluster.queue_rule(run.queue, run.qos).grace_seconds

    def _rebook(self, old: Iterable[RunningJob], new: Iterable[RunningJob]) -> None:
        for before, after in zip(old, new, strict=True):
            self.search.book(before, undo=True)
            self.search.book(after)

    def _suppose_stopped(self, runs: Collection[RunningJob], at: int) -> None:
        """Make the draft as it would be if just these runs were stopped at that time.

        Only the runs that differ from the last call are booked anew.
        """
        for key in self._supposed.keys() - {run.key for run in runs}:
            self._suppose_running(key)
        for run in runs:
            if run.key not in self._supposed:
                self._suppose_one_stopped(run, at)

    def _suppose_one_stopped(self, run: RunningJob, at: int) -> None:
        stopped = run._replace(stop_at=at)
        self._rebook([run], [stopped])
        self._supposed[run.key] = stopped

    def _suppose_running(self, key: Hashable) -> None:
        stopped = self._supposed.pop(key)
        self._rebook([stopped], [stopped._replace(stop_at=None)])

    def _decide(self, runs: list[RunningJob], times: Iterable[int], cause: str) -> None:
        stopped = [run._replace(stop_at=at) for run, at in zip(runs, times, strict=True)]
        self._rebook(runs, stopped)
        self.decided.update((run.key, Preemption(run, cause)) for run in stopped)


def resume_suspended_jobs(search: Search, tiers: range = range(UNLIMITED)) -> list[Hashable]:
    """Give preempted jobs of these tiers their cores back, or book them for when they are free.

    Returns the keys of the runs that resume now.
    """
    suspended = [search.resource_map.runs[key] for key in search.resource_map.suspended]
    together = defaultdict[Hashable, list[RunningJob]](list)  # A heterogeneous job resumes whole.
    for run in sorted(suspended, key=lambda run: (run.started, run.job)):
        together[(run.leader,) if run.leader else run.key].append(run)
    resumed = []
    ranked = [(min(_tier(search, run) for run in runs), runs) for runs in together.values()]
    for tier, runs in sorted(ranked, key=lambda pair: -pair[0]):
        if tier not in tiers:
            continue
        with handling(runs[0].job, runs[0].key):
            is_being_stopped = not all(run.preempt_mode for run in runs)
            if not is_being_stopped and _resume_or_book(search, runs):
                resumed += [run.key for run in runs]
    return resumed


def _resume_or_book(search: Search, runs: list[RunningJob]) -> bool:
    now, seconds_left = search.now, max(run.seconds_left or 0 for run in runs)
    length = gap_needed(seconds_left)
    by_host: dict[int, Vector] = {}
    for host, amounts in (part for run in runs for part in run.parts):
        if host in search.timelines:  # An admin may have set a node's cores to 0 since.
            cores = only_cores(amounts)
            by_host[host] = tuple(map(add, by_host[host], cores)) if host in by_host else cores
    parts = [(search.timelines[host], cores) for host, cores in by_host.items()]
    if all(t.free_from_now(now, now + length)[CPU_DIM] >= cores[CPU_DIM] for t, cores in parts):
        for run in runs:
            search.book(run, undo=True)
            end = now + (run.seconds_left or 0)
            search.book(run._replace(seconds_left=None, stop_at=None, end=end))
        return True
    for at in sorted({max(time, now + 1) for timeline, _ in parts for time in timeline.times}):
        if all(t.free_during(at, at + length)[CPU_DIM] >= cores[CPU_DIM] for t, cores in parts):
            for timeline, cores in parts:
                booked = timeline.with_booking(at, at + seconds_left, cores)
                search.timelines[timeline.host.id] = booked
            break
    return False
