"""The jobs that could start, in order of priority, grouped so that a pass need not visit them all.

Jobs with the same request, owner and walltime form a job class, which PBS calls an equivalence
class. If the first job of a class cannot start, none of the others can. priority.py defines the
rank by which jobs are sorted.

The classes are kept in sorted lists, which a pass merges. There is a list for each request, so that
a request which does not fit is passed over at once. An owner with very many classes has the rest in
a list of their own, so that neither a pass nor a new fair share begins by visiting each of them.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from scheduling.planner.cluster import INFINITE_SECONDS, Cluster, Owner, Policy
from scheduling.planner.matching import ResolvedRequest
from scheduling.planner.prefix_minimum import MAX_KEY, PrefixMinimum
from scheduling.planner.priority import (
    capped_arrival,
    earliest_counted,
    owner_head_start,
    request_head_start,
)

MAX_SHARED_CLASSES = 1000  # An owner's further classes go into a list of their own.
CEILING_STEP_SECONDS = 60  # How often the jobs at a ceiling on age are ranked anew.


class JobClass(NamedTuple):
    """What makes jobs equal for the planner. The jobs of one class differ only in their age."""

    resolved: ResolvedRequest
    owner: Owner
    seconds: int = INFINITE_SECONDS  # The walltime.
    may_be_shortened: bool = False  # The walltime is a default, and yields to a reservation's end.
    # Those of a heterogeneous job, which is in the backlog once, under its first component's id.
    components: tuple["JobClass", ...] = ()
    # Set only under a ceiling on age, where an older job no longer makes up for a lowered priority.
    lowered_by: int = 0


class PendingJob(NamedTuple):
    """A job in the backlog. Jobs of one class sort in order of priority."""

    since: float  # See `priority.effective_arrival`.
    job: int
    tasks: int  # How many of its tasks may start now.
    own_priority: int = 0


# The first job of a class: the key by which its list is sorted, its id, its walltime and the
# class's queue. It is a plain tuple, because a change of fair share makes a new one for most.
Head = tuple[float, int, int, "JobClassQueue"]


class _Ceiling:
    """The ceiling on age by which a backlog is sorted at present."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.earliest = -math.inf

    def arrival(self, pending: PendingJob) -> float:
        if self.earliest == -math.inf:
            return pending.since
        return capped_arrival(self.policy, pending.since, pending.own_priority, self.earliest)


class _OwnersJobs:
    """What the backlog keeps for one owner."""

    def __init__(self, head_start: float, ceiling: _Ceiling) -> None:
        self.ceiling = ceiling  # That of the whole backlog.
        self.head_start = head_start
        self.shared: set[JobClassQueue] = set()  # The classes that are in their requests' lists.
        # The jobs in order of arrival, by own priority. A negative one is counted as 0.
        self.by_own_priority: dict[int, list[PendingJob]] = {}
        self._first_arrivals = PrefixMinimum()  # Of each of those lists but the one for 0.

    def add(self, pending: PendingJob) -> None:
        level = _level(pending.own_priority)
        peers = self.by_own_priority.setdefault(level, [])
        insort(peers, pending)
        if level:
            self._first_arrivals.set(level, peers[0].since)

    def remove(self, pending: PendingJob) -> None:
        level = _level(pending.own_priority)
        peers = self.by_own_priority[level]
        del peers[bisect_left(peers, pending)]
        if level:
            self._first_arrivals.set(level, peers[0].since if peers else math.inf)
        if not peers:
            del self.by_own_priority[level]

    def first_arrival_below(self, own_priority: int) -> float:
        ordinary = self.by_own_priority.get(0)
        raised = self._first_arrivals.least_below(_level(own_priority))
        return min(ordinary[0].since, raised) if ordinary else raised


def _level(own_priority: int) -> int:
    return min(own_priority, MAX_KEY) if own_priority > 0 else 0


class JobClassQueue:
    """The pending jobs of one class, in order."""

    __slots__ = ("head_start", "is_shared", "job_class", "owners_jobs", "pending_jobs")

    def __init__(self, job_class: JobClass, head_start: float, owners_jobs: _OwnersJobs) -> None:
        self.job_class = job_class
        self.head_start = head_start  # That of its request.
        self.owners_jobs = owners_jobs
        self.is_shared = len(owners_jobs.shared) < MAX_SHARED_CLASSES
        self.pending_jobs: list[PendingJob] = []

    @property
    def list_key(self) -> ResolvedRequest | Owner:
        return self.job_class.resolved if self.is_shared else self.job_class.owner

    def rank(self, pending: PendingJob) -> float:
        owners_jobs = self.owners_jobs
        return owners_jobs.ceiling.arrival(pending) - self.head_start - owners_jobs.head_start

    def head(self) -> Head:
        """An owner's own list is sorted without the owner's head start, which may thus change."""
        first = self.pending_jobs[0]
        key = self.owners_jobs.ceiling.arrival(first) - self.head_start
        if self.is_shared:
            key -= self.owners_jobs.head_start
        return key, first.job, self.job_class.seconds, self


class Backlog:
    """All the jobs that have a task which is eligible to start."""

    def __init__(self, cluster: Cluster, factors: Mapping[Owner, float] | None = None) -> None:
        self.cluster = cluster
        self.factors = factors or {}  # Each owner's fair-share factor.
        self._ceiling = _Ceiling(cluster.policy)
        self.version = 0  # It rises whenever a job is added, changed or removed.
        self.class_queues: dict[JobClass, JobClassQueue] = {}
        self.by_owner: dict[Owner, _OwnersJobs] = {}
        self.by_job: dict[int, tuple[JobClassQueue, PendingJob]] = {}
        self.lists: dict[ResolvedRequest | Owner, list[Head]] = {}
        # For each request's list, a lower bound on the walltimes in it.
        self.min_walltime: dict[ResolvedRequest, int] = {}

    def clear(self) -> None:
        """Remove all the jobs."""
        self.version += 1
        self.class_queues, self.by_owner, self.by_job = {}, {}, {}
        self.lists, self.min_walltime = {}, {}

    def put(self, job_class: JobClass, pending: PendingJob) -> None:
        """Add a job, or replace its entry."""
        self.remove(pending.job)
        self.version += 1
        if pending.own_priority < 0 and self.cluster.policy.max_age_seconds:
            job_class = job_class._replace(lowered_by=-pending.own_priority)
        class_queue = self.class_queues.get(job_class) or self._add_class(job_class)
        is_new_head = not class_queue.pending_jobs or pending < class_queue.pending_jobs[0]
        if is_new_head and class_queue.pending_jobs:
            self._remove_head(class_queue)
        insort(class_queue.pending_jobs, pending)
        self.by_job[pending.job] = class_queue, pending
        class_queue.owners_jobs.add(pending)
        if is_new_head:
            self._add_head(class_queue)

    def remove(self, job: int) -> None:
        """Remove a job, if it is there."""
        if job not in self.by_job:
            return
        self.version += 1
        class_queue, pending = self.by_job.pop(job)
        class_queue.owners_jobs.remove(pending)
        self._remove_head(class_queue)
        del class_queue.pending_jobs[bisect_left(class_queue.pending_jobs, pending)]
        if class_queue.pending_jobs:
            self._add_head(class_queue)
        else:
            self._remove_class(class_queue)

    def first_lesser_arrival(self, owner: Owner, own_priority: int) -> float:
        """Return the input to `priority.ahead_of_lesser_jobs`: infinity if there is no such job."""
        if own_priority <= 0 or owner not in self.by_owner:
            return math.inf
        return self.by_owner[owner].first_arrival_below(own_priority)

    def jobs_ranked_by_points(self) -> list[int]:
        """Return the jobs whose arrivals depend on the points for age.

        Those are the jobs with a lowered priority, the raised ones that may have overtaken one,
        and those that an admin has raised.
        """
        special = [(queue, each) for queue, each in self.by_job.values() if each.own_priority]
        owners = {queue.owners_jobs for queue, each in special if each.own_priority < 0}
        return [
            each.job
            for queue, each in special
            if queue.owners_jobs in owners or each.own_priority == MAX_KEY
        ]

    def replace_request(self, job_class: JobClass, resolved: ResolvedRequest) -> None:
        """Resolve and rank a class by new settings, without visiting its jobs."""
        class_queue = self.class_queues[job_class]
        new_class = job_class._replace(resolved=resolved)
        # Jobs that came after the change of settings are in the new class already.
        other = self.class_queues.get(new_class)
        later = list(other.pending_jobs) if other and other is not class_queue else []
        for pending in later:
            self.remove(pending.job)
        self.version += 1
        self._remove_head(class_queue)
        del self.class_queues[job_class]
        class_queue.job_class = new_class
        class_queue.head_start = self._request_head_start(resolved)
        self.class_queues[new_class] = class_queue
        self._add_head(class_queue)
        for pending in later:
            self.put(new_class, pending)

    def set_cluster(self, cluster: Cluster) -> None:
        """Take new settings. The caller renews the classes, with `replace_request`."""
        old_policy = self.cluster.policy
        self.cluster = cluster
        if cluster.policy != old_policy:
            self._renew_owners(list(self.by_owner))

    def set_time(self, now: float) -> None:
        """Sort the classes anew from time to time, if the site has a ceiling on age."""
        policy, ceiling = self.cluster.policy, self._ceiling
        earliest = earliest_counted(policy, now)
        is_recent = ceiling.earliest <= earliest < ceiling.earliest + CEILING_STEP_SECONDS
        if earliest == ceiling.earliest or (is_recent and policy is ceiling.policy):
            return
        ceiling.policy, ceiling.earliest = policy, earliest
        for heads in self.lists.values():
            heads[:] = sorted(class_queue.head() for *_, class_queue in heads)

    def set_factors(self, factors: Mapping[Owner, float]) -> None:
        """Sort the classes anew, after a change of fair share."""
        changed = [o for o in self.by_owner if factors.get(o) != self.factors.get(o)]
        self.factors = factors
        self._renew_owners(changed)

    def _renew_owners(self, owners: list[Owner]) -> None:
        requests = set()
        for owner in owners:
            owners_jobs = self.by_owner[owner]
            owners_jobs.head_start = self._owner_head_start(owner)
            requests.update([class_queue.job_class.resolved for class_queue in owners_jobs.shared])
        for resolved in requests:
            heads = self.lists[resolved]
            for position, (_, job, seconds, queue) in enumerate(heads):
                heads[position] = queue.rank(queue.pending_jobs[0]), job, seconds, queue
            heads.sort()

    def _owner_head_start(self, owner: Owner) -> float:
        return owner_head_start(self.cluster.policy, self.factors.get(owner, 0))

    def _request_head_start(self, resolved: ResolvedRequest) -> float:
        policy = self.cluster.policy
        return request_head_start(
            policy, resolved.queue_priority, resolved.size, resolved.tier, resolved.qos_priority
        )

    def _add_class(self, job_class: JobClass) -> JobClassQueue:
        owner = job_class.owner
        if owner not in self.by_owner:
            self.by_owner[owner] = _OwnersJobs(self._owner_head_start(owner), self._ceiling)
        owners_jobs = self.by_owner[owner]
        head_start = self._request_head_start(job_class.resolved)
        class_queue = JobClassQueue(job_class, head_start, owners_jobs)
        self.class_queues[job_class] = class_queue
        if class_queue.is_shared:
            owners_jobs.shared.add(class_queue)
        return class_queue

    def _remove_class(self, class_queue: JobClassQueue) -> None:
        del self.class_queues[class_queue.job_class]
        owners_jobs = class_queue.owners_jobs
        owners_jobs.shared.discard(class_queue)
        if not owners_jobs.by_own_priority:
            del self.by_owner[class_queue.job_class.owner]

    def _add_head(self, class_queue: JobClassQueue) -> None:
        insort(self.lists.setdefault(class_queue.list_key, []), class_queue.head())
        if class_queue.is_shared:
            resolved, seconds = class_queue.job_class.resolved, class_queue.job_class.seconds
            self.min_walltime[resolved] = min(seconds, self.min_walltime.get(resolved, seconds))

    def _remove_head(self, class_queue: JobClassQueue) -> None:
        heads = self.lists[class_queue.list_key]
        key, job, _, _ = class_queue.head()
        del heads[bisect_left(heads, (key, job))]
        if not heads:
            del self.lists[class_queue.list_key]
            if class_queue.is_shared:
                del self.min_walltime[class_queue.job_class.resolved]


# A job that is yet to be visited: its rank, its id, the job itself unless it is the first of its
# class, the class's position in its list, and that list.
_Entry = tuple[float, int, PendingJob | None, int, list[Head]]


class PriorityOrder:
    """Iterates over the pending jobs in order of priority, skipping those that cannot start.

    After a job, the rest of its class is skipped unless the caller calls `continue_in_class`.
    With `is_lasting` the backlog may change meanwhile, and new jobs may be missed.
    """

    def __init__(self, backlog: Backlog, *, is_lasting: bool = False) -> None:
        # The caller sets this to skip all of a request's classes from that walltime upwards.
        self.skip_from: dict[ResolvedRequest, int] = {}
        self.rank = 0.0  # Of the current job.
        self._min_walltime = backlog.min_walltime
        lists = [*map(list, backlog.lists.values())] if is_lasting else backlog.lists.values()
        self._heap = [_first_of_class(heads, 0) for heads in lists]
        heapq.heapify(self._heap)
        self._current: tuple[PendingJob, int, list[Head]] | None = None

    def __iter__(self) -> Iterator[tuple[JobClassQueue, PendingJob]]:
        while self._heap:
            self.rank, _, follower, position, heads = heapq.heappop(self._heap)
            class_queue = heads[position][3]
            if follower or class_queue.pending_jobs:
                pending = follower or class_queue.pending_jobs[0]
                self._current = pending, position, heads
                yield class_queue, pending
            if not follower:
                self._push_next_class(class_queue, heads, position + 1)

    def continue_in_class(self) -> None:
        """Also visit the job that follows the current one in its class."""
        assert self._current
        current, position, heads = self._current
        class_queue = heads[position][3]
        index = bisect_left(class_queue.pending_jobs, (current.since, current.job + 1))
        if index < len(class_queue.pending_jobs):
            pending = class_queue.pending_jobs[index]
            entry = (class_queue.rank(pending), pending.job, pending, position, heads)
            heapq.heappush(self._heap, entry)

    def _push_next_class(self, previous: JobClassQueue, heads: list[Head], first: int) -> None:
        too_long = INFINITE_SECONDS + 1
        if previous.is_shared:
            resolved = previous.job_class.resolved
            too_long = self.skip_from.get(resolved, too_long)
            if too_long <= self._min_walltime.get(resolved, 0):
                return
        for position in range(first, len(heads)):
            if heads[position][2] < too_long:
                heapq.heappush(self._heap, _first_of_class(heads, position))
                return


def _first_of_class(heads: list[Head], position: int) -> _Entry:
    key, job, _, class_queue = heads[position]
    rank = key if class_queue.is_shared else key - class_queue.owners_jobs.head_start
    return rank, job, None, position, heads
