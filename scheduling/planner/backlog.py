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

from scheduling.planner.cluster import INFINITE_SECONDS, Cluster, Owner
from scheduling.planner.matching import ResolvedRequest


class JobClass(NamedTuple):
    """Jobs of one kind differ only in their age, so they are judged together."""

    resolved: ResolvedRequest
    owner: Owner
    seconds: int = INFINITE_SECONDS
    may_be_shortened: bool = False  # Short, to end with its reservation.


class PendingJob(NamedTuple):
    since: float
    job: int
    tasks: int  # How many may start now.


class JobClassQueue:
    __slots__ = ("job_class", "lead", "pending_jobs")

    def __init__(self, job_class: JobClass, lead: float) -> None:
        self.job_class, self.lead, self.pending_jobs = job_class, lead, list[PendingJob]()

    def head(self) -> "Head":
        first = self.pending_jobs[0]
        return first.since - self.lead, first.job, self.job_class.seconds, self


Head = tuple[float, int, int, JobClassQueue]


def lead_seconds(cluster: Cluster, factor: float, queue_points: int, urgent: bool) -> float:
    points = factor * cluster.policy.fair_share_points + queue_points
    return cluster.policy.seconds(points) + urgent * INFINITE_SECONDS


class Backlog:
    def __init__(self, cluster: Cluster, factors: Mapping[Owner, float] | None = None) -> None:
        self.cluster, self.factors = cluster, factors or {}
        self.class_queues: dict[JobClass, JobClassQueue] = {}
        self.of_owner: dict[Owner, set[JobClassQueue]] = {}
        self.heads: dict[ResolvedRequest, list[Head]] = {}
        self.shortest: dict[
            ResolvedRequest, int
        ] = {}  # No lane of the need has a shorter walltime.
        self.entries: dict[int, tuple[JobClassQueue, PendingJob]] = {}

    def _lead(self, job_class: JobClass) -> float:
        factor, resolved = self.factors.get(job_class.owner, 0), job_class.resolved
        return lead_seconds(self.cluster, factor, resolved.queue_points, resolved.is_urgent)

    def put(self, job_class: JobClass, pending: PendingJob) -> None:
        self.remove(pending.job)
        if not (class_queue := self.class_queues.get(job_class)):
            class_queue = self.class_queues[job_class] = JobClassQueue(
                job_class, self._lead(job_class)
            )
            self.of_owner.setdefault(job_class.owner, set()).add(class_queue)
            self.shortest[job_class.resolved] = min(
                job_class.seconds, self.shortest.get(job_class.resolved, INFINITE_SECONDS)
            )
        if is_head := not class_queue.pending_jobs or pending < class_queue.pending_jobs[0]:
            self._unlist(class_queue)
        insort(class_queue.pending_jobs, pending)
        self.entries[pending.job] = class_queue, pending
        if is_head:
            insort(self.heads.setdefault(job_class.resolved, []), class_queue.head())

    def remove(self, job: int) -> None:
        if entry := self.entries.pop(job, None):
            class_queue, pending = entry
            resolved = class_queue.job_class.resolved
            self._unlist(class_queue)
            del class_queue.pending_jobs[bisect_left(class_queue.pending_jobs, pending)]
            if class_queue.pending_jobs:
                insort(self.heads[resolved], class_queue.head())
            else:
                del self.class_queues[class_queue.job_class]
                self.of_owner[class_queue.job_class.owner].remove(class_queue)
                if not self.of_owner[class_queue.job_class.owner]:
                    del self.of_owner[class_queue.job_class.owner]
                if not self.heads[resolved]:
                    del self.heads[resolved], self.shortest[resolved]

    def _unlist(self, class_queue: JobClassQueue) -> None:
        if class_queue.pending_jobs:
            heads = self.heads[class_queue.job_class.resolved]
            del heads[bisect_left(heads, class_queue.head()[:2])]

    def set_factors(self, factors: Mapping[Owner, float]) -> None:
        changed = {o for o in {*factors, *self.factors} if factors.get(o) != self.factors.get(o)}
        self.factors = factors
        for resolved, heads in self.heads.items() if changed else ():
            leads: dict[Owner, float] = {}
            for position, (_, job, seconds, class_queue) in enumerate(heads):
                if (owner := class_queue.job_class.owner) in changed:
                    if (lead := leads.get(owner)) is None:
                        lead = leads[owner] = self._lead(JobClass(resolved, owner))
                    class_queue.lead = lead
                    heads[position] = (
                        class_queue.pending_jobs[0].since - lead,
                        job,
                        seconds,
                        class_queue,
                    )
            heads.sort()


class PriorityOrder:
    """The waiting jobs in order. A lane is left behind unless `continue_in_class` is called for its job."""

    def __init__(self, backlog: Backlog) -> None:
        # For a need, the walltime from which its other lanes are passed over unseen.
        self.skip_from: dict[ResolvedRequest, int] = {}
        self._heads, self._shortest = backlog.heads, backlog.shortest
        self._heap = [(h[0][0], h[0][1], h[0][3], 0, 0) for h in backlog.heads.values()]
        heapq.heapify(self._heap)
        self._current: tuple[JobClassQueue, int] | None = None

    def __iter__(self) -> Iterator[tuple[JobClass, PendingJob]]:
        heap = self._heap
        while heap:
            _, _, class_queue, index, position = heapq.heappop(heap)
            self._current = class_queue, index
            resolved = class_queue.job_class.resolved
            yield class_queue.job_class, class_queue.pending_jobs[index]
            if (
                not index
                and (limit := self.skip_from.get(resolved, INFINITE_SECONDS + 1))
                > self._shortest[resolved]
            ):
                later = enumerate(islice(self._heads[resolved], position + 1, None), position + 1)
                for place, (rank, job, seconds, other) in later:
                    if seconds < limit:
                        heapq.heappush(heap, (rank, job, other, 0, place))
                        break

    def continue_in_class(self) -> None:
        assert self._current
        class_queue, index = self._current
        if index + 1 < len(class_queue.pending_jobs):
            since, job, _ = class_queue.pending_jobs[index + 1]
            heapq.heappush(self._heap, (since - class_queue.lead, job, class_queue, index + 1, 0))
