"""One pass over the waiting jobs, in order of priority.

A job that fits starts. The first few that do not get a protected start, which no later job may
delay. Working one out is dear, so it is put off until a later job is about to start
on a node that it could use.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from scheduling.planner.backlog import Backlog, JobClass, PriorityOrder
from scheduling.planner.bounds import least_granted
from scheduling.planner.cluster import INFINITE_SECONDS, Scope
from scheduling.planner.errors import handling
from scheduling.planner.matching import CandidateQueue, ResolvedRequest
from scheduling.planner.preemption import Preemption, Preemptor
from scheduling.planner.resource_map import RunningJob
from scheduling.planner.search import Search, Snapshot, Start
from scheduling.planner.timeline import span

MAX_URGENT_JOBS = 50  # That one pass makes room for.
STARVING_SECONDS = 86400  # After this wait at a limit, later jobs under it stand back.


class Plan(NamedTuple):
    starts: list[Start]
    preemptions: list[Preemption]
    resumes: list[Hashable]  # The keys of suspended runs that get their cores back.
    look_again_at: int | None


def plan(snapshot: Snapshot, backlog: Backlog, now: int) -> Plan:
    """An exception in the planning of one job is raised as a `JobError`."""
    if not (backlog.heads or snapshot.resource_map.paused or backlog.cluster.reservations):
        return Plan([], [], [], None)
    return _Pass(snapshot, backlog, now).run()


def earliest(
    search: Search, job: int, job_class: JobClass, candidates: list[CandidateQueue]
) -> Start | None:
    starts = filter(None, (search.earliest(job, job_class, candidate) for candidate in candidates))
    return min(starts, key=lambda start: start.at, default=None)


def count_as_running(
    search: Search, job: int, job_class: JobClass, candidate: CandidateQueue
) -> None:
    """A protected job keeps its place under limits too, or a later job could take that."""
    if search.snapshot.has_limits:
        resolved = job_class.resolved
        parts = ((0, resolved.total),)
        run = RunningJob(
            None,
            job,
            job_class.owner,
            candidate.queue,
            parts,
            resolved.cpus,
            job_class.seconds,
            0,
            0,
        )
        search.resource_map.count(run._replace(reservation=resolved.request.reservation))


def resume_or_protect(search: Search) -> list[Hashable]:
    """Jobs that were suspended for others get their cores back before any ordinary job starts."""
    resource_map, resumed = search.resource_map, []
    for run in sorted(
        (resource_map.runs[key] for key in resource_map.paused), key=lambda r: (r.started, r.job)
    ):
        with handling(run.job, run.key):
            if run.preempt_mode and _resume_or_protect(
                search, run
            ):  # Without, it is being stopped.
                resumed.append(run.key)
    return resumed


def _resume_or_protect(search: Search, run: RunningJob) -> bool:
    now, left = search.now, run.seconds_left or 0
    lines = [
        (search.lines[host], (amounts[0], *[0] * len(amounts[1:])))
        for host, amounts in run.parts
        if host in search.lines  # An admin may have set a node's cores to 0 since.
    ]
    if all(line.from_now(now, now + span(left))[0] >= cores[0] for line, cores in lines):
        search.book(run, undo=True)
        search.book(run._replace(seconds_left=None, stop_at=None, end=now + left))
        return True
    for at in sorted({max(time, now + 1) for line, _ in lines for time in line.times}):
        if all(line.window(at, at + span(left))[0] >= cores[0] for line, cores in lines):
            for line, cores in lines:
                search.lines[line.host.id] = line.booked(at, at + left, cores)
            break
    return False


class BackfillDepth:
    """How many more jobs get a protected start. Urgent jobs and each reservation have their own."""

    def __init__(self, depth: int) -> None:
        self._depth, self._taken = depth, Counter[tuple[bool, str]]()

    def left(self, resolved: ResolvedRequest) -> bool:
        most = MAX_URGENT_JOBS if resolved.is_urgent else self._depth
        return self._taken.get((resolved.is_urgent, resolved.request.reservation), 0) < most

    def take(self, resolved: ResolvedRequest) -> None:
        self._taken[resolved.is_urgent, resolved.request.reservation] += 1


class _Pass:
    def __init__(self, snapshot: Snapshot, backlog: Backlog, now: int) -> None:
        self.search, self.walk = Search(snapshot, now), PriorityOrder(backlog)
        self.preemptor = Preemptor(self.search)
        self.depth = backlog.cluster.policy.backfill_depth
        self.places = BackfillDepth(self.depth)
        self.put_off: list[tuple[int, JobClass, list[CandidateQueue]]] = []
        self.too_long: dict[
            ResolvedRequest, int
        ] = {}  # The walltime from which a need is known not to fit.
        self.closed_hosts: set[int] = set()
        self.closed_scopes: set[Scope] = set()
        self.starts: list[Start] = []

    def run(self) -> Plan:
        search, resumes = self.search, None
        look_again_at = self.preemptor.for_reservations() if search.cluster.reservations else None
        for job_class, pending in self.walk:
            if not job_class.resolved.is_urgent:
                if resumes is None:
                    resumes = resume_or_protect(search)
                if not search.resource_map.open:
                    break
            with handling(pending.job):
                if all(
                    self._consider(pending.job, job_class, pending.since)
                    for _ in range(pending.tasks)
                ):
                    self.walk.continue_in_class()
        resumes = resume_or_protect(search) if resumes is None else resumes
        return Plan(self.starts, list(self.preemptor.decided.values()), resumes, look_again_at)

    def _consider(self, job: int, job_class: JobClass, since: float) -> bool:
        """Start or protect one task. Returns whether the next of its kind is worth a look."""
        search, resolved = self.search, job_class.resolved
        has_place = self.places.left(resolved) or not self.depth
        if resolved not in self.too_long and not search.might_fit(resolved):
            self.too_long[resolved] = 0
        hopeless = job_class.seconds >= self.too_long.get(resolved, INFINITE_SECONDS + 1)
        if hopeless and not has_place:
            self.walk.skip_from[resolved] = self.too_long[resolved]
            return False
        if not (usable := search.snapshot.usable(resolved)):
            self.walk.skip_from[resolved] = 0
            return False
        allowed = self._allowed(job_class, usable, since)
        if not allowed or (not hopeless and self._start(job, job_class, allowed)):
            return bool(allowed)
        request = resolved.request
        if (
            not hopeless
            and len(allowed) == len(usable)
            and not (request.exclusive or request.reservation or allowed[0][0].allowed)
        ):
            self.too_long[resolved] = job_class.seconds
        candidates = [candidate for candidate, _ in allowed]
        if not self.depth and not resolved.is_urgent and not request.reservation:
            self.closed_hosts.update(*(candidate.ids for candidate in candidates))
            self.walk.skip_from[resolved] = 0
        elif self.places.left(resolved):
            self._protect(job, job_class, candidates)
            return True
        return False

    def _allowed(
        self, job_class: JobClass, usable: tuple[CandidateQueue, ...], since: float
    ) -> list[tuple[CandidateQueue, int]]:
        search, allowed = self.search, []
        for whole in usable:
            candidate, (cores, reason, scope, _) = search.within_limits(job_class, whole)
            if reason and scope and search.now - since > STARVING_SECONDS:
                cores_needed = least_granted(search.cluster, job_class.resolved, whole)[0]
                if reason.code == "core_limit" and cores_needed <= scope.rule.cores:
                    self.closed_scopes.add(scope)
            if not reason and not (
                self.closed_scopes
                and self.closed_scopes.intersection(
                    search.cluster.scopes(job_class.owner, candidate.queue)
                )
            ):
                allowed.append((candidate, cores))
        return allowed

    def _start(
        self, job: int, job_class: JobClass, allowed: list[tuple[CandidateQueue, int]]
    ) -> bool:
        for candidate, cores in allowed:
            if self.closed_hosts and not job_class.resolved.request.reservation:
                candidate = candidate._replace(ids=candidate.ids - self.closed_hosts)
            start = self.search.at_once(job, job_class, candidate, cores)
            if start and self._might_delay(job_class.resolved, candidate):
                self._protect_those_put_off()
                start = self.search.at_once(job, job_class, candidate, cores)
            if start:
                self.search.start(start)
                self.starts.append(start)
                return True
        return False

    def _might_delay(self, resolved: ResolvedRequest, candidate: CandidateQueue) -> bool:
        """Whether a start has nodes or the site's pools in common with a job that was put off."""
        wanted = (other.ids for _, _, candidates in self.put_off for other in candidates)
        return any(resolved.is_pooled or not candidate.ids.isdisjoint(ids) for ids in wanted)

    def _protect(self, job: int, job_class: JobClass, candidates: list[CandidateQueue]) -> None:
        resolved = job_class.resolved
        self.places.take(resolved)
        self.put_off.append((job, job_class, candidates))
        if resolved.is_urgent:
            if not resolved.request.reservation:
                self.preemptor.for_job(job, job_class, candidates[0])
            self._protect_those_put_off()
        count_as_running(self.search, job, job_class, candidates[0])

    def _protect_those_put_off(self) -> None:
        for job, job_class, candidates in self.put_off:
            with handling(job):
                if start := earliest(self.search, job, job_class, candidates):
                    self.search.protect(start)
        self.put_off.clear()
