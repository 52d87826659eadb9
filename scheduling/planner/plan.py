"""One pass over the waiting jobs, in order of priority.

A job that fits starts. The first few that do not get a protected start, which no later job may
delay. Working one out is dear, so it is put off until a later job is about to start
on a node that it could use.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from scheduling.planner.backlog import Backlog, Kind, Walk
from scheduling.planner.bounds import least_granted
from scheduling.planner.cluster import FOR_EVER, Scope
from scheduling.planner.errors import handling
from scheduling.planner.matching import Choice, Need
from scheduling.planner.preemption import Preemption, Preemptor
from scheduling.planner.resource_map import Run
from scheduling.planner.search import Search, Snapshot, Start
from scheduling.planner.timeline import span

MOST_URGENT_JOBS = 50  # That one pass makes room for.
STARVING_SECONDS = 86400  # After this wait at a limit, later jobs under it stand back.


class Plan(NamedTuple):
    starts: list[Start]
    preemptions: list[Preemption]
    resumes: list[Hashable]  # The keys of suspended runs that get their cores back.
    look_again_at: int | None


def plan(snapshot: Snapshot, backlog: Backlog, now: int) -> Plan:
    """An exception in the planning of one job is raised as a `JobError`."""
    if not (backlog.heads or snapshot.board.paused or backlog.cluster.reservations):
        return Plan([], [], [], None)
    return _Pass(snapshot, backlog, now).run()


def earliest(search: Search, job: int, kind: Kind, choices: list[Choice]) -> Start | None:
    starts = filter(None, (search.earliest(job, kind, choice) for choice in choices))
    return min(starts, key=lambda start: start.at, default=None)


def count_as_running(search: Search, job: int, kind: Kind, choice: Choice) -> None:
    """A protected job keeps its place under limits too, or a later job could take that."""
    if search.snapshot.has_limits:
        need = kind.need
        parts = ((0, need.total),)
        run = Run(None, job, kind.owner, choice.queue, parts, need.cpus, kind.seconds, 0, 0)
        search.board.count(run._replace(reservation=need.demand.reservation))


def resume_or_protect(search: Search) -> list[Hashable]:
    """Jobs that were suspended for others get their cores back before any ordinary job starts."""
    board, resumed = search.board, []
    for run in sorted((board.runs[key] for key in board.paused), key=lambda r: (r.started, r.job)):
        with handling(run.job, run.key):
            if run.yields and _resume_or_protect(search, run):  # Without, it is being stopped.
                resumed.append(run.key)
    return resumed


def _resume_or_protect(search: Search, run: Run) -> bool:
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


class Places:
    """How many more jobs get a protected start. Urgent jobs and each reservation have their own."""

    def __init__(self, depth: int) -> None:
        self._depth, self._taken = depth, Counter[tuple[bool, str]]()

    def left(self, need: Need) -> bool:
        most = MOST_URGENT_JOBS if need.is_urgent else self._depth
        return self._taken.get((need.is_urgent, need.demand.reservation), 0) < most

    def take(self, need: Need) -> None:
        self._taken[need.is_urgent, need.demand.reservation] += 1


class _Pass:
    def __init__(self, snapshot: Snapshot, backlog: Backlog, now: int) -> None:
        self.search, self.walk = Search(snapshot, now), Walk(backlog)
        self.preemptor = Preemptor(self.search)
        self.depth = backlog.cluster.policy.backfill_depth
        self.places = Places(self.depth)
        self.put_off: list[tuple[int, Kind, list[Choice]]] = []
        self.too_long: dict[Need, int] = {}  # The walltime from which a need is known not to fit.
        self.closed_hosts: set[int] = set()
        self.closed_scopes: set[Scope] = set()
        self.starts: list[Start] = []

    def run(self) -> Plan:
        search, resumes = self.search, None
        look_again_at = self.preemptor.for_reservations() if search.cluster.reservations else None
        for kind, waiter in self.walk:
            if not kind.need.is_urgent:
                if resumes is None:
                    resumes = resume_or_protect(search)
                if not search.board.open:
                    break
            with handling(waiter.job):
                if all(self._consider(waiter.job, kind, waiter.since) for _ in range(waiter.tasks)):
                    self.walk.go_on()
        resumes = resume_or_protect(search) if resumes is None else resumes
        return Plan(self.starts, list(self.preemptor.decided.values()), resumes, look_again_at)

    def _consider(self, job: int, kind: Kind, since: float) -> bool:
        """Start or protect one task. Returns whether the next of its kind is worth a look."""
        search, need = self.search, kind.need
        has_place = self.places.left(need) or not self.depth
        if need not in self.too_long and not search.might_fit(need):
            self.too_long[need] = 0
        hopeless = kind.seconds >= self.too_long.get(need, FOR_EVER + 1)
        if hopeless and not has_place:
            self.walk.skip_from[need] = self.too_long[need]
            return False
        if not (usable := search.snapshot.usable(need)):
            self.walk.skip_from[need] = 0
            return False
        allowed = self._allowed(kind, usable, since)
        if not allowed or (not hopeless and self._start(job, kind, allowed)):
            return bool(allowed)
        demand = need.demand
        if (
            not hopeless
            and len(allowed) == len(usable)
            and not (demand.exclusive or demand.reservation or allowed[0][0].allowed)
        ):
            self.too_long[need] = kind.seconds
        choices = [choice for choice, _ in allowed]
        if not self.depth and not need.is_urgent and not demand.reservation:
            self.closed_hosts.update(*(choice.ids for choice in choices))
            self.walk.skip_from[need] = 0
        elif self.places.left(need):
            self._protect(job, kind, choices)
            return True
        return False

    def _allowed(
        self, kind: Kind, usable: tuple[Choice, ...], since: float
    ) -> list[tuple[Choice, int]]:
        search, allowed = self.search, []
        for whole in usable:
            choice, (cores, reason, scope, _) = search.within_limits(kind, whole)
            if reason and scope and search.now - since > STARVING_SECONDS:
                cores_needed = least_granted(search.cluster, kind.need, whole)[0]
                if reason.code == "core_limit" and cores_needed <= scope.rule.cores:
                    self.closed_scopes.add(scope)
            if not reason and not (
                self.closed_scopes
                and self.closed_scopes.intersection(search.cluster.scopes(kind.owner, choice.queue))
            ):
                allowed.append((choice, cores))
        return allowed

    def _start(self, job: int, kind: Kind, allowed: list[tuple[Choice, int]]) -> bool:
        for choice, cores in allowed:
            if self.closed_hosts and not kind.need.demand.reservation:
                choice = choice._replace(ids=choice.ids - self.closed_hosts)
            start = self.search.at_once(job, kind, choice, cores)
            if start and self._might_delay(kind.need, choice):
                self._protect_those_put_off()
                start = self.search.at_once(job, kind, choice, cores)
            if start:
                self.search.start(start)
                self.starts.append(start)
                return True
        return False

    def _might_delay(self, need: Need, choice: Choice) -> bool:
        """Whether a start has nodes or the site's pools in common with a job that was put off."""
        wanted = (other.ids for _, _, choices in self.put_off for other in choices)
        return any(need.is_pooled or not choice.ids.isdisjoint(ids) for ids in wanted)

    def _protect(self, job: int, kind: Kind, choices: list[Choice]) -> None:
        need = kind.need
        self.places.take(need)
        self.put_off.append((job, kind, choices))
        if need.is_urgent:
            if not need.demand.reservation:
                self.preemptor.for_job(job, kind, choices[0])
            self._protect_those_put_off()
        count_as_running(self.search, job, kind, choices[0])

    def _protect_those_put_off(self) -> None:
        for job, kind, choices in self.put_off:
            with handling(job):
                if start := earliest(self.search, job, kind, choices):
                    self.search.protect(start)
        self.put_off.clear()
