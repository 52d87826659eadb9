"""The jobs that could start, in order of priority, grouped so that a pass need not visit them all.

Jobs with the same request, owner and walltime form a job class, which PBS calls an equivalence
class. If the first job of a class cannot start, none of the others can. priority.py defines the
rank by which jobs are sorted.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from scheduling.planner.cluster import INFINITE_SECONDS, Cluster, Owner
from scheduling.planner.matching import ResolvedRequest
from scheduling.planner.priority import owner_head_start, request_head_start


class JobClass(NamedTuple):
    """What makes jobs equal for the planner. The jobs of one class differ only in their age."""

    resolved: ResolvedRequest
    owner: Owner
    seconds: int = INFINITE_SECONDS  # The walltime.
    may_be_shortened: bool = False  # The walltime is a default, and yields to a reservation's end.


class PendingJob(NamedTuple):
    """A job in the backlog. Jobs of one class sort in order of priority."""

    since: float  # See `priority.effective_arrival`.
    job: int
    tasks: int  # How many of its tasks may start now.


# The first job of a class: its rank, its id, its walltime and the class's queue. This is a plain
# tuple, because a change of fair share makes a new one for every class.
Head = tuple[float, int, int, "JobClassQueue"]


class JobClassQueue:
    """The pending jobs of one class, in order."""

    __slots__ = ("head_start", "job_class", "pending_jobs")

    def __init__(self, job_class: JobClass, head_start: float) -> None:
        self.job_class = job_class
        self.head_start = head_start
        self.pending_jobs: list[PendingJob] = []

    def rank(self, pending: PendingJob) -> float:
        return pending.since - self.head_start

    def head(self) -> Head:
        first = self.pending_jobs[0]
        return first.since - self.head_start, first.job, self.job_class.seconds, self


class Backlog:
    """All the jobs that have a task which is eligible to start."""

    def __init__(self, cluster: Cluster, factors: Mapping[Owner, float] | None = None) -> None:
        self.cluster = cluster
        self.factors = factors or {}  # Each owner's fair-share factor.
        self.class_queues: dict[JobClass, JobClassQueue] = {}
        self.by_owner: dict[Owner, set[JobClassQueue]] = {}
        self.by_job: dict[int, tuple[JobClassQueue, PendingJob]] = {}
        # For each request, the heads of its classes in order, and a lower bound on their walltimes.
        self.heads: dict[ResolvedRequest, list[Head]] = {}
        self.min_walltime: dict[ResolvedRequest, int] = {}

    def put(self, job_class: JobClass, pending: PendingJob) -> None:
        """Add a job, or replace its entry."""
        self.remove(pending.job)
        class_queue = self.class_queues.get(job_class) or self._add_class(job_class)
        is_new_head = not class_queue.pending_jobs or pending < class_queue.pending_jobs[0]
        if is_new_head:
            self._remove_head(class_queue)
        insort(class_queue.pending_jobs, pending)
        self.by_job[pending.job] = class_queue, pending
        if is_new_head:
            insort(self.heads.setdefault(job_class.resolved, []), class_queue.head())

    def remove(self, job: int) -> None:
        """Remove a job, if it is there."""
        if job not in self.by_job:
            return
        class_queue, pending = self.by_job.pop(job)
        self._remove_head(class_queue)
        del class_queue.pending_jobs[bisect_left(class_queue.pending_jobs, pending)]
        if class_queue.pending_jobs:
            insort(self.heads[class_queue.job_class.resolved], class_queue.head())
        else:
            self._remove_class(class_queue)

    def set_factors(self, factors: Mapping[Owner, float]) -> None:
        """Sort the classes anew, after a change of fair share."""
        changed = {o for o in {*factors, *self.factors} if factors.get(o) != self.factors.get(o)}
        self.factors = factors
        if not changed:
            return
        by_owner = {owner: self._owner_head_start(owner) for owner in changed}
        for resolved, heads in self.heads.items():
            of_request = self._request_head_start(resolved)
            for position, (_, _, _, class_queue) in enumerate(heads):
                of_owner = by_owner.get(class_queue.job_class.owner)
                if of_owner is not None:
                    class_queue.head_start = of_owner + of_request
                    heads[position] = class_queue.head()
            heads.sort()

    def _owner_head_start(self, owner: Owner) -> float:
        return owner_head_start(self.cluster.policy, self.factors.get(owner, 0))

    def _request_head_start(self, resolved: ResolvedRequest) -> float:
        policy = self.cluster.policy
        return request_head_start(
            policy, resolved.queue_priority, resolved.size, resolved.is_urgent
        )

    def _add_class(self, job_class: JobClass) -> JobClassQueue:
        resolved, owner = job_class.resolved, job_class.owner
        head_start = self._owner_head_start(owner) + self._request_head_start(resolved)
        class_queue = JobClassQueue(job_class, head_start)
        self.class_queues[job_class] = class_queue
        self.by_owner.setdefault(owner, set()).add(class_queue)
        shortest = self.min_walltime.get(resolved, INFINITE_SECONDS)
        self.min_walltime[resolved] = min(job_class.seconds, shortest)
        return class_queue

    def _remove_class(self, class_queue: JobClassQueue) -> None:
        resolved, owner = class_queue.job_class.resolved, class_queue.job_class.owner
        del self.class_queues[class_queue.job_class]
        self.by_owner[owner].remove(class_queue)
        if not self.by_owner[owner]:
            del self.by_owner[owner]
        if not self.heads[resolved]:
            del self.heads[resolved], self.min_walltime[resolved]

    def _remove_head(self, class_queue: JobClassQueue) -> None:
        if class_queue.pending_jobs:
            heads = self.heads[class_queue.job_class.resolved]
            rank, job, _, _ = class_queue.head()
            del heads[bisect_left(heads, (rank, job))]


class PriorityOrder:
    """Iterates over the pending jobs in order of priority, skipping those that cannot start.

    After a job, the rest of its class is skipped unless the caller calls `continue_in_class`.
    """

    def __init__(self, backlog: Backlog) -> None:
        # The caller sets this to skip all of a request's classes from that walltime upwards.
        self.skip_from: dict[ResolvedRequest, int] = {}
        self._backlog = backlog
        # An entry is a rank, a job, its class's queue, the job's index in that queue, and the
        # class's position among its request's heads.
        firsts = (heads[0] for heads in backlog.heads.values())
        self._heap = [(rank, job, class_queue, 0, 0) for rank, job, _, class_queue in firsts]
        heapq.heapify(self._heap)
        self._current: tuple[JobClassQueue, int] | None = None

    def __iter__(self) -> Iterator[tuple[JobClass, PendingJob]]:
        while self._heap:
            _, _, class_queue, index, position = heapq.heappop(self._heap)
            self._current = class_queue, index
            yield class_queue.job_class, class_queue.pending_jobs[index]
            if index == 0:
                self._push_next_class(class_queue.job_class.resolved, position + 1)

    def continue_in_class(self) -> None:
        """Also visit the job that follows the current one in its class."""
        assert self._current
        class_queue, index = self._current
        if index + 1 < len(class_queue.pending_jobs):
            pending = class_queue.pending_jobs[index + 1]
            entry = (class_queue.rank(pending), pending.job, class_queue, index + 1, 0)
            heapq.heappush(self._heap, entry)

    def _push_next_class(self, resolved: ResolvedRequest, first_position: int) -> None:
        too_long = self.skip_from.get(resolved, INFINITE_SECONDS + 1)
        if too_long <= self._backlog.min_walltime[resolved]:
            return
        later = islice(self._backlog.heads[resolved], first_position, None)
        for position, (rank, job, seconds, class_queue) in enumerate(later, first_position):
            if seconds < too_long:
                heapq.heappush(self._heap, (rank, job, class_queue, 0, position))
                return
