"""One scheduling pass over the waiting jobs, in order of priority, with backfilling.

A job that fits starts. The first few that do not fit get a backfill reservation: a start time that
no later job may delay. Finding that time is costly, so it is deferred until a later job is about to
start on a node that the blocked job could use.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from scheduling.planner import hetjobs
from scheduling.planner.backlog import Backlog, JobClass, PendingJob, PriorityOrder
from scheduling.planner.cluster import INFINITE_SECONDS, UNLIMITED, Scope
from scheduling.planner.errors import handling
from scheduling.planner.hetjobs import Component
from scheduling.planner.limits import Allowance, explain_over_caps
from scheduling.planner.matching import CandidateQueue, ResolvedRequest
from scheduling.planner.preemption import Preemption, Preemptor, resume_suspended_jobs
from scheduling.planner.search import Search, Snapshot, Start

MAX_URGENT_JOBS = 50  # One pass preempts for this many at most.
STARVING_SECONDS = 86400  # After this wait at a limit, later jobs under it are held back.


class Plan(NamedTuple):
    """What a pass has decided. The caller carries it out."""

    starts: list[Start]
    preemptions: list[Preemption]
    resumes: list[Hashable]  # The keys of suspended runs that get their cores back.
    next_pass_at: int | None  # When a reservation next needs a pass, even if nothing else happens.


def plan(snapshot: Snapshot, backlog: Backlog, now: int) -> Plan:
    """Decide what starts now. An exception in the planning of one job is raised as a `JobError`."""
    if not has_work(snapshot, backlog):
        return Plan([], [], [], None)
    return Pass(snapshot, PriorityOrder(backlog), now).run()


def has_work(snapshot: Snapshot, backlog: Backlog) -> bool:
    """Tell whether a pass could have anything to decide."""
    return bool(backlog.by_job or snapshot.resource_map.suspended or backlog.cluster.reservations)


def earliest_start(
    search: Search, job: int, job_class: JobClass, candidates: list[CandidateQueue]
) -> Start | None:
    """Find the earliest start in any of the candidate queues."""
    starts = (search.fit_earliest(job, job_class, candidate) for candidate in candidates)
    return min(filter(None, starts), key=lambda start: start.at, default=None)


class BackfillDepth:
    """Counts backfill reservations. Each tier and each advance reservation has its own."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._taken = Counter[tuple[int, str]]()

    def has_space_for(self, resolved: ResolvedRequest) -> bool:
        depth = MAX_URGENT_JOBS if resolved.is_urgent else self._depth
        return self._taken.get((resolved.tier, resolved.request.reservation), 0) < depth

    def take(self, resolved: ResolvedRequest) -> None:
        self._taken[resolved.tier, resolved.request.reservation] += 1


class _Deferred(NamedTuple):
    """A job whose backfill reservation has not been computed yet."""

    job: int
    job_class: JobClass
    candidates: list[CandidateQueue]  # Of a heterogeneous job, those of all its `components`.
    components: Sequence[Component] = ()


class Pass:
    """The state of one pass. `run` makes it whole, and slicing.py makes it a job at a time."""

    def __init__(self, snapshot: Snapshot, order: PriorityOrder, now: int) -> None:
        self.search = Search(snapshot, now)
        self.order = order
        self.preemptor = Preemptor(self.search)
        cluster = self.search.cluster
        self.is_backfill_on = cluster.policy.backfill_depth > 0
        self.depth = BackfillDepth(cluster.policy.backfill_depth)
        self.deferred: list[_Deferred] = []
        # For each request, the walltime from which it is known not to fit now.
        self.too_long: dict[ResolvedRequest, int] = {}
        # With backfilling off, a blocked job closes its nodes to all later jobs.
        self.closed_hosts: set[int] = set()
        # A starving job closes its limit to all later jobs.
        self.closed_scopes: set[Scope] = set()
        self.starts: list[Start] = []
        self.backfill_reservations: list[Start] = []  # Those that have been computed.
        self.resumes: list[Hashable] = []
        self._resumed_tier = UNLIMITED  # The suspended jobs from this tier up have been seen to.
        # How many times a job has started, got a backfill reservation or closed something.
        self.decision_count = 0
        self.next_pass_at = self.preemptor.for_reservations() if cluster.reservations else None

    def run(self) -> Plan:
        """Consider all the jobs, and return the decisions."""
        for job_class, pending in self.jobs():
            with handling(pending.job):
                if all(self.consider(pending, job_class) for _ in range(pending.tasks)):
                    self.order.continue_in_class()
        return self.finish()

    def jobs(self) -> Iterator[tuple[JobClass, PendingJob]]:
        """Yield the jobs in order of priority, until no later one could start."""
        for class_queue, pending in self.order:
            if not self.makes_way_for(class_queue.job_class):
                return
            yield class_queue.job_class, pending

    def makes_way_for(self, job_class: JobClass) -> bool:
        """Do what must come before a job, and return whether it could then start at all."""
        resolved = job_class.resolved
        self._resume_down_to(resolved.tier)
        return resolved.is_urgent or bool(self.search.resource_map.hosts_with_free_cores)

    def _resume_down_to(self, tier: int) -> None:
        """Suspended jobs come after the waiting jobs of higher tiers, and before the rest."""
        if tier < self._resumed_tier:
            self.resumes += resume_suspended_jobs(self.search, range(tier, self._resumed_tier))
            self._resumed_tier = tier

    def finish(self, *, may_resume: bool = True) -> Plan:
        """Return the decisions. Pass false for `may_resume` if urgent jobs may have been missed."""
        if may_resume:
            self._resume_down_to(0)
        preemptions = list(self.preemptor.decided.values())
        return Plan(self.starts, preemptions, self.resumes, self.next_pass_at)

    def consider(self, pending: PendingJob, job_class: JobClass) -> bool:
        """Start one task or reserve for it. Returns whether to try the next of its class."""
        resolved, request = job_class.resolved, job_class.resolved.request
        if resolved not in self.too_long and not self.search.might_fit(resolved):
            self.too_long[resolved] = 0
        cannot_fit = job_class.seconds >= self.too_long.get(resolved, INFINITE_SECONDS + 1)
        may_reserve = self.depth.has_space_for(resolved)
        if cannot_fit and self.is_backfill_on and not may_reserve:
            self.order.skip_from[resolved] = self.too_long[resolved]
            return False
        if job_class.components:
            return self._consider_heterogeneous(pending, job_class, cannot_fit, may_reserve)
        snapshot = self.search.snapshot
        if snapshot.has_limits and not snapshot.knows_usable(resolved):
            if self._is_plainly_over_limit(pending, job_class):
                return False
        usable = snapshot.usable(resolved)
        if not usable:
            self.order.skip_from[resolved] = 0
            return False
        allowed = self._within_limits(pending, job_class, usable)
        if not allowed:
            return False
        if not cannot_fit and self._try_to_start(pending.job, job_class, allowed):
            return True

        candidates = [candidate for candidate, _ in allowed]
        # Other owners' jobs with this request cannot fit either, unless limits had a part in it.
        is_limited = len(allowed) < len(usable) or any(
            each.is_allowed_size or each.headroom for each in candidates
        )
        if not (cannot_fit or is_limited or request.exclusive or request.reservation):
            self.too_long[resolved] = job_class.seconds
        if not (self.is_backfill_on or resolved.is_urgent or request.reservation):
            self._close_hosts(candidates)
            self.order.skip_from[resolved] = 0
            return False
        if may_reserve:
            self._reserve(pending.job, job_class, candidates)
        return may_reserve

    def _consider_heterogeneous(
        self, pending: PendingJob, whole: JobClass, cannot_fit: bool, may_reserve: bool
    ) -> bool:
        """Do what `consider` does, for all the components together."""
        search, resolved = self.search, whole.resolved
        usable = hetjobs.usable_components(search.snapshot, pending.job, whole)
        if search.snapshot.has_limits and hetjobs.explain_over_limit(search.cluster, usable):
            return False  # A limit has been lowered, so holding others back would be in vain.

        def allowed(component: Component) -> list[CandidateQueue]:
            pairs = self._within_limits(pending, component.job_class, component.candidates)
            return [candidate for candidate, _ in pairs]

        components = hetjobs.within_limits(search, usable, allowed)
        if not components:
            return False
        if not cannot_fit and self._try_to_start_together(components):
            return True

        candidates = [candidate for each in components for candidate in each.candidates]
        if not (self.is_backfill_on or resolved.is_urgent or resolved.request.reservation):
            self._close_hosts(candidates)
            return False
        if may_reserve:
            self.depth.take(resolved)
            self.decision_count += 1
            self.deferred.append(_Deferred(pending.job, whole, candidates, components))
            if resolved.is_urgent:
                if not resolved.request.reservation:
                    self.preemptor.for_components(components)
                self._book_deferred()
            for job, job_class, queues in components:
                search.count_as_running(job, job_class, queues[0].queue)
        return may_reserve

    def _try_to_start_together(self, components: list[Component]) -> bool:
        if self.closed_hosts and not components[0].job_class.resolved.request.reservation:
            components = [
                each._replace(candidates=[*map(self._without_closed_hosts, each.candidates)])
                for each in components
            ]
        starts = hetjobs.fit_now(self.search, components)
        if any(self._might_delay_deferred(s.job_class.resolved, s.candidate) for s in starts):
            self._book_deferred()
            starts = hetjobs.fit_now(self.search, components)
        for start in starts:
            self.search.add_start(start)
        self.starts += starts
        self.decision_count += bool(starts)
        return bool(starts)

    def _without_closed_hosts(self, candidate: CandidateQueue) -> CandidateQueue:
        return candidate._replace(all_ids=candidate.all_ids - self.closed_hosts)

    def start_on(self, pending: PendingJob, job_class: JobClass, host_ids: set[int]) -> None:
        """Start one task on some of these nodes, if it still fits there and its limits allow."""
        usable = self.search.snapshot.usable(job_class.resolved)
        allowed = [
            (candidate._replace(all_ids=candidate.all_ids & host_ids), allowance)
            for candidate, allowance in self._within_limits(pending, job_class, usable)
        ]
        self._try_to_start(pending.job, job_class, allowed)

    def _is_plainly_over_limit(self, pending: PendingJob, job_class: JobClass) -> bool:
        """Rule a job out by its limits alone, which saves looking at its nodes."""
        is_starving = self.search.now - pending.since > STARVING_SECONDS
        for queue in {candidate.queue for candidate in job_class.resolved.candidates}:
            allowance = self.search.least_allowance(job_class, queue)
            if not allowance.reason or (is_starving and allowance.scope not in self.closed_scopes):
                return False
        return True

    def _within_limits(
        self, pending: PendingJob, job_class: JobClass, usable: Sequence[CandidateQueue]
    ) -> list[tuple[CandidateQueue, Allowance]]:
        """Return the candidates in which the job's limits let it start."""
        allowed = []
        for candidate in usable:
            narrowed, allowance = self.search.within_limits(job_class, candidate)
            if not allowance.reason:
                if not self._is_closed(job_class, candidate.queue):
                    allowed.append((narrowed, allowance))
            else:
                self._close_if_starving(pending, job_class, candidate, allowance)
        return allowed

    def _is_closed(self, job_class: JobClass, queue: str) -> bool:
        if not self.closed_scopes:
            return False
        scopes = self.search.cluster.scopes(job_class.owner, queue, job_class.resolved.request.qos)
        return not self.closed_scopes.isdisjoint(scopes)

    def _close_if_starving(
        self,
        pending: PendingJob,
        job_class: JobClass,
        candidate: CandidateQueue,
        allowance: Allowance,
    ) -> None:
        """Keep small jobs from filling a limit for ever, while a large one waits under it."""
        scope, limit_type = allowance.scope, allowance.limit_type
        if not (scope and limit_type and limit_type.holds_back_others):
            return
        if self.search.now - pending.since > STARVING_SECONDS:
            if not explain_over_caps(self.search.cluster, job_class.resolved, candidate, [scope]):
                self.decision_count += scope not in self.closed_scopes
                self.closed_scopes.add(scope)

    def _close_hosts(self, candidates: list[CandidateQueue]) -> None:
        closed_before = len(self.closed_hosts)
        for candidate in candidates:
            self.search.cluster.effort.nodes += len(candidate.all_ids)
            self.closed_hosts |= candidate.ids
        self.decision_count += len(self.closed_hosts) > closed_before

    def _try_to_start(
        self, job: int, job_class: JobClass, allowed: list[tuple[CandidateQueue, Allowance]]
    ) -> bool:
        for candidate, allowance in allowed:
            if self.closed_hosts and not job_class.resolved.request.reservation:
                candidate = self._without_closed_hosts(candidate)
            start = self.search.fit_now(job, job_class, candidate, allowance)
            if start and self._might_delay_deferred(job_class.resolved, candidate):
                self._book_deferred()
                start = self.search.fit_now(job, job_class, candidate, allowance)
            if start:
                self.search.add_start(start)
                self.starts.append(start)
                self.decision_count += 1
                return True
        return False

    def _might_delay_deferred(self, resolved: ResolvedRequest, candidate: CandidateQueue) -> bool:
        """Tell whether a start has nodes or pools in common with a deferred job."""
        if not self.deferred:
            return False
        own = candidate.ids
        wanted = (other.ids for deferred in self.deferred for other in deferred.candidates)
        return any(resolved.is_pooled or not own.isdisjoint(ids) for ids in wanted)

    def _reserve(self, job: int, job_class: JobClass, candidates: list[CandidateQueue]) -> None:
        """Give a blocked job a backfill reservation. An urgent one preempts others for it."""
        resolved = job_class.resolved
        self.depth.take(resolved)
        self.decision_count += 1
        self.deferred.append(_Deferred(job, job_class, candidates))
        if resolved.is_urgent:
            if not resolved.request.reservation:
                self.preemptor.for_job(job, job_class, candidates[0])
            self._book_deferred()
        self.search.count_as_running(job, job_class, candidates[0].queue)

    def _book_deferred(self) -> None:
        for job, job_class, candidates, components in self.deferred:
            with handling(job):
                starts: Sequence[Start | None]
                if components:
                    starts = hetjobs.fit_earliest(self.search, components)
                else:
                    starts = [earliest_start(self.search, job, job_class, candidates)]
                for start in filter(None, starts):
                    self.search.add_backfill_reservation(start)
                    self.backfill_reservations.append(start)
        self.deferred.clear()
