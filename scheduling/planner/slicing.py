"""Planning in slices, so that no pass of the loop holds the scheduler lock for long.

Each slice plans afresh from the first job, as `plan.plan` does, and is cut short in two cases.

If it has spent its work on jobs that did not start, the next slice would only do the same. So a
*scan* begins: a whole pass on a copy of the resource map, of which each slice does a part. The scan
carries nothing out. It notes the jobs that it would start, reserve for or hold others back for,
and from then on a slice that is cut short goes on with just those jobs. A job is thus passed over
only if a whole pass would have passed over it at the time of the copy, and every start is still
checked against the present state and the backfill reservations before it.

If it has started many jobs, it stops, and the next slice finds the rest at the front. A stream of
short tasks could so keep every later job waiting, even beside idle nodes. Scans are therefore made
then too, and each user's first few starts in a scan are carried out early, on the scan's nodes.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterator

from scheduling.planner.backlog import Backlog, JobClass, PendingJob, PriorityOrder
from scheduling.planner.errors import handling
from scheduling.planner.plan import Pass, Plan, has_work
from scheduling.planner.search import Snapshot, Start

MAX_STARTS = 64  # In one slice. A task counts once for each of its nodes.
# The work of a slice, in nodes examined: on jobs that start, on those that do not, and on a scan.
MAX_WORK = 20_000
MAX_EARLY_STARTS = 16  # In one slice, beside those.
EARLY_STARTS_PER_USER = 4  # From one scan of the backlog.
# An early start can change where the jobs before it are packed, so a short burst is left in order.
FULL_SLICES_BEFORE_EARLY_STARTS = 3
FULL_SLICES_PER_SCAN = 4  # A scan costs about as much as the slices that it runs beside.
WORK_PER_JOB = 10  # What it costs to consider a job, apart from its nodes.


class _Scan:
    """A whole pass that is made over many slices, and that then goes on with new jobs."""

    def __init__(self, snapshot: Snapshot, backlog: Backlog, now: int, number: int) -> None:
        self.slice_number = number  # Of the slice in which it began.
        self.state = _state_of(snapshot, backlog)
        # For each job, how many of its tasks had a part in a decision and have not started since.
        self.tasks_of_note = Counter[int]()
        self.early_starts = deque[Start]()
        self._early_classes = defaultdict[str, set[JobClass]](set)  # By user.
        self._backlog = backlog
        self._pass = Pass(snapshot.frozen(), PriorityOrder(backlog, is_lasting=True), now)
        self._steps: Iterator[None] | None = self._consider_backlog()
        self._arrivals: list[tuple[float, int]] = []  # A heap of ranks, each with its job.

    @property
    def is_done(self) -> bool:
        return not (self._steps or self._arrivals)

    def add_arrival(self, rank: float, job: int) -> None:
        heapq.heappush(self._arrivals, (rank, job))

    def on_started(self, start: Start) -> None:
        """Take account of a real start. The scan will not meet that task if it has not yet."""
        if self.tasks_of_note[start.job] > 0:
            self.tasks_of_note[start.job] -= 1
        elif self._steps:
            self._pass.search.add_start(start)

    def is_out_of_date(self, snapshot: Snapshot, backlog: Backlog, now: int) -> bool:
        """Tell whether a new scan might decide otherwise."""
        deadline = self._pass.next_pass_at
        return self.state != _state_of(snapshot, backlog) or bool(deadline and now >= deadline)

    def advance(self) -> None:
        """Do a slice's worth of work."""
        effort = self._pass.search.cluster.effort
        limit = effort.nodes + MAX_WORK
        while not self.is_done:
            self._steps = self._steps or self._consider_arrivals()
            for _ in self._steps:
                effort.nodes += WORK_PER_JOB
                if effort.nodes >= limit:
                    return
            self._steps = None

    def _consider_backlog(self) -> Iterator[None]:
        for job_class, pending in self._pass.jobs():
            if (yield from self._consider(job_class, pending)):
                self._pass.order.continue_in_class()

    def _consider_arrivals(self) -> Iterator[None]:
        while self._arrivals:
            _, job = heapq.heappop(self._arrivals)
            if entry := self._backlog.by_job.get(job):
                class_queue, pending = entry
                self._early_classes.pop(class_queue.job_class.owner.user, None)
                if self._pass.makes_way_for(class_queue.job_class):
                    yield from self._consider(class_queue.job_class, pending)

    def _consider(self, job_class: JobClass, pending: PendingJob) -> Generator[None, None, bool]:
        for _ in range(pending.tasks):
            decisions_before = self._pass.decision_count
            with handling(pending.job):
                goes_on = self._pass.consider(pending, job_class)
            if self._pass.decision_count > decisions_before:
                self.tasks_of_note[pending.job] += 1
            if self._pass.starts and not job_class.components:
                self._note_start(self._pass.starts[0])
            self._pass.starts.clear()  # There may be too many to keep.
            yield
            if not goes_on:
                return False
        return True

    def _note_start(self, start: Start) -> None:
        """Keep the first start of each of a user's first few job classes."""
        classes = self._early_classes[start.job_class.owner.user]
        if len(classes) < EARLY_STARTS_PER_USER and start.job_class not in classes:
            classes.add(start.job_class)
            self.early_starts.append(start)

    def delays_reservation(self, start: Start, now: int) -> bool:
        """Tell whether one of its starts, if made only now, would reach into a reserved time."""
        hosts = _host_ids(start)
        return any(
            start.at + start.seconds <= reserved.at < now + start.seconds
            and (start.job_class.resolved.is_pooled or not hosts.isdisjoint(_host_ids(reserved)))
            for reserved in self._pass.backfill_reservations
        )


def _host_ids(start: Start) -> set[int]:
    return {assignment.host.id for assignment in start.assignments}


def _state_of(snapshot: Snapshot, backlog: Backlog) -> tuple[object, ...]:
    resource_map = snapshot.resource_map
    settings = resource_map.cluster, snapshot.budgets.copy()
    return resource_map.version, backlog.version, frozenset(snapshot.available), *settings


class _Slice:
    """A pass on the present state, which counts its work."""

    def __init__(self, snapshot: Snapshot, backlog: Backlog, now: int) -> None:
        self.planning = Pass(snapshot, PriorityOrder(backlog), now)
        self._effort = snapshot.resource_map.cluster.effort
        self._nodes_started = self._work_on_starts = self._other_work = 0

    @property
    def is_full(self) -> bool:
        """Whether it has started as much as one slice may."""
        return self._nodes_started >= MAX_STARTS or self._work_on_starts >= MAX_WORK

    def consider_first_jobs(self) -> tuple[float, int] | None:
        """Go through the backlog. Return the rank and id of the job at which it was cut short."""
        for job_class, pending in self.planning.jobs():
            if self.is_full or self._other_work >= MAX_WORK:
                return self.planning.order.rank, pending.job
            if self.consider(job_class, pending, pending.tasks):
                self.planning.order.continue_in_class()
            elif self.is_full:
                return self.planning.order.rank, pending.job
        return None

    def consider(self, job_class: JobClass, pending: PendingJob, tasks: int) -> bool:
        """Consider so many tasks of a job, and return whether to go on in its class."""
        starts = self.planning.starts
        with handling(pending.job):
            for _ in range(tasks):
                if self.is_full:
                    return False
                nodes_before, starts_before = self._effort.nodes, len(starts)
                goes_on = self.planning.consider(pending, job_class)
                work = WORK_PER_JOB + self._effort.nodes - nodes_before
                if len(starts) > starts_before:
                    self._nodes_started += sum(len(s.assignments) for s in starts[starts_before:])
                    self._work_on_starts += work
                else:
                    self._other_work += work
                if not goes_on:
                    return False
        return True


class SlicedPlanner:
    """Makes a bounded plan for one backlog at each call, and keeps the scans between calls."""

    def __init__(self, backlog: Backlog) -> None:
        self.backlog = backlog
        self.has_unfinished_work = False  # The caller should plan again at once.
        self.slice_number = 0  # Of the latest slice.
        # Every job that waited in the slice with this number has had its chance to start.
        self.decided_until = 0
        self._needs_scan = False
        self._full_slices = 0  # In a row.
        self._current: _Scan | None = None
        self._last: _Scan | None = None  # The last scan that reached the end of the backlog.

    def note_arrival(self, job: int) -> None:
        """Have the scans consider a job that is new in the backlog, or has more tasks to start."""
        for scan in self._scans():
            class_queue, pending = self.backlog.by_job[job]
            scan.add_arrival(class_queue.rank(pending), job)

    def forget_scans(self) -> None:
        """Drop the scans. Call it when the backlog's requests are to be resolved anew."""
        self._current = self._last = None

    def plan(self, snapshot: Snapshot, now: int) -> Plan:
        """Decide what starts now, as `plan.plan` does. The caller carries all of it out."""
        self.slice_number += 1
        if not has_work(snapshot, self.backlog):
            self._finish()
            return Plan([], [], [], None)
        try:
            return self._plan(snapshot, now)
        except Exception:
            self.forget_scans()  # A scan's draft may be half changed.
            raise

    def _plan(self, snapshot: Snapshot, now: int) -> Plan:
        has_scan_ended = self._advance_scans(snapshot, now)
        this_slice = _Slice(snapshot, self.backlog, now)
        cut_at = this_slice.consider_first_jobs()
        if not cut_at:
            self._finish()
            return this_slice.planning.finish()
        if not this_slice.is_full:
            self._consider_jobs_of_note(this_slice, cut_at)
        self._full_slices = self._full_slices + 1 if this_slice.is_full else 0
        if this_slice.is_full and len(self.backlog.class_queues) > 1:
            if self._full_slices >= FULL_SLICES_BEFORE_EARLY_STARTS:
                self._start_early(this_slice.planning, now)
            self._needs_scan = not self._last or self._full_slices % FULL_SLICES_PER_SCAN == 0
        self.has_unfinished_work = True
        last = self._last if self._last and self._last.is_done else None
        if not this_slice.is_full:
            is_current = (
                last and has_scan_ended and not last.is_out_of_date(snapshot, self.backlog, now)
            )
            self.has_unfinished_work = self._needs_scan = not is_current
            if last:
                self.decided_until = max(self.decided_until, last.slice_number)
        decided = this_slice.planning.finish(may_resume=bool(last) and not this_slice.is_full)
        for scan in self._scans():
            for start in decided.starts:
                scan.on_started(start)
        return decided

    def _finish(self) -> None:
        self.forget_scans()
        self.has_unfinished_work = self._needs_scan = False
        self._full_slices = 0
        self.decided_until = self.slice_number

    def _scans(self) -> list[_Scan]:
        return [scan for scan in (self._last, self._current) if scan]

    def _advance_scans(self, snapshot: Snapshot, now: int) -> bool:
        """Do a part of each scan, and return whether the current one has reached the end."""
        if self._needs_scan and not self._current:
            self._current = _Scan(snapshot, self.backlog, now, self.slice_number)
        self._needs_scan = False
        for scan in self._scans():
            scan.advance()
        if not (self._current and self._current.is_done):
            return False
        self._last, self._current = self._current, None
        return True

    def _start_early(self, planning: Pass, now: int) -> None:
        """Carry out some of the scans' starts, in the classes that a full slice has not reached."""
        served = {start.job_class for start in planning.starts}
        tries = 0
        for scan in self._scans():
            while scan.early_starts and tries < MAX_EARLY_STARTS:
                start = scan.early_starts.popleft()
                class_queue, pending = self.backlog.by_job.get(start.job, (None, None))
                if not (class_queue and pending and class_queue.job_class == start.job_class):
                    continue
                if start.job_class not in served and not scan.delays_reservation(start, now):
                    served.add(start.job_class)
                    tries += len(start.assignments)
                    with handling(start.job):
                        planning.start_on(pending, start.job_class, _host_ids(start))

    def _consider_jobs_of_note(self, this_slice: _Slice, cut_at: tuple[float, int]) -> None:
        tasks_of_note = Counter[int]()
        for scan in self._scans():
            tasks_of_note |= scan.tasks_of_note
        entries = filter(None, map(self.backlog.by_job.get, tasks_of_note))
        ranked = sorted((queue.rank(each), each.job, queue, each) for queue, each in entries)
        planning = this_slice.planning
        for rank, job, class_queue, pending in ranked:
            if (rank, job) < cut_at:
                continue
            if this_slice.is_full or not planning.makes_way_for(class_queue.job_class):
                return
            decisions_before = planning.decision_count
            tasks = min(tasks_of_note[job], pending.tasks)
            this_slice.consider(class_queue.job_class, pending, tasks)
            if planning.decision_count == decisions_before:  # No later slice need try it again.
                for scan in self._scans():
                    del scan.tasks_of_note[job]
