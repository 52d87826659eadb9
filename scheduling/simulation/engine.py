"""The simulator, which carries out the planner's decisions on a clock that jumps between events.

It uses the loop's own rules for priority, limits, charges and preemption. It differs in that jobs
never fail, and that fair share is computed only once in a simulated hour.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from scheduling.core import charging
from scheduling.planner import fair_tree
from scheduling.planner.backlog import Backlog, JobClass, PendingJob
from scheduling.planner.budgets import Budgets
from scheduling.planner.cluster import UNLIMITED, Cluster, Owner
from scheduling.planner.matching import resolve
from scheduling.planner.plan import Plan, plan
from scheduling.planner.resource_map import ResourceMap, RunningJob
from scheduling.planner.resource_request import ResourceRequest
from scheduling.planner.search import Snapshot, Start

FAIR_SHARE_INTERVAL_SECONDS = 3600
MIN_SLOWDOWN_SECONDS = 10  # Bounded slowdown counts a shorter job as this long.
_NO_JOB = -1  # An alarm for this job only causes a pass.


@dataclass
class Arrival:
    """One task to simulate. The simulation fills in the last three fields."""

    submitted: int
    owner: Owner
    request: ResourceRequest
    walltime: int
    runs_for: int
    rerunnable: bool = True
    started: int | None = None
    ended: int | None = None
    cores: int = 0

    @property
    def wait(self) -> int:
        """All the time from its submission to its end in which it was not doing its work."""
        return (self.ended or 0) - self.submitted - self.runs_for


class Simulation:
    """One run of some jobs through the planner. A job's id is its position in `jobs`."""

    def __init__(
        self,
        cluster: Cluster,
        jobs: Sequence[Arrival],
        project_shares: Mapping[str, int] | None = None,
        shares: Mapping[Owner, int] | None = None,
    ) -> None:
        self.cluster = cluster
        self.jobs = sorted(jobs, key=lambda job: job.submitted)
        self.resource_map = ResourceMap(cluster)
        self.backlog = Backlog(cluster)
        self.budgets = Budgets()
        idle = {"mem_free": UNLIMITED, "swap_free": UNLIMITED}
        available = {host.id: idle for host in cluster.hosts}
        self.snapshot = Snapshot(self.resource_map, available, self.budgets)
        self.now = self.jobs[0].submitted if self.jobs else 0
        self.finished = 0
        self._arrived = 0
        self._alarms: list[tuple[int, int]] = []  # A heap of times, each with a job to check.
        self._ends: dict[int, int] = {}  # When each running job's work will be done.
        self._charged_until: dict[int, int] = {}
        self._work_left: dict[int, int] = {}  # The seconds that each suspended job still needs.
        self._project_shares = project_shares or {}
        self._shares = dict.fromkeys((job.owner for job in self.jobs), 1) | dict(shares or {})
        self._usage: defaultdict[Owner, float] = defaultdict(float)  # Decayed to `_usage_at`.
        self._usage_at = self.now
        self._fair_share_due = self.now

    def run(self, after_pass: Callable[["Simulation", Plan], object] | None = None) -> None:
        """Go on until nothing more can happen, calling `after_pass` after each pass."""
        while self._arrived < len(self.jobs) or self._alarms:
            next_alarm = self._alarms[0][0] if self._alarms else UNLIMITED
            self.now = min(self._next_arrival(), next_alarm)
            while self._alarms and self._alarms[0][0] <= self.now:
                _, number = heapq.heappop(self._alarms)
                self._stop_if_due(number)
            while self._next_arrival() <= self.now:
                self._enqueue(self._arrived)
                self._arrived += 1
            if self.cluster.policy.fair_share_points and len(self.backlog.class_queues) > 1:
                if self.now >= self._fair_share_due:
                    self._update_fair_share()
            self.backlog.set_time(self.now)
            decided = plan(self.snapshot, self.backlog, self.now)
            self._carry_out(decided)
            if after_pass:
                after_pass(self, decided)

    def _next_arrival(self) -> int:
        return self.jobs[self._arrived].submitted if self._arrived < len(self.jobs) else UNLIMITED

    def _enqueue(self, number: int) -> None:
        job = self.jobs[number]
        job_class = JobClass(resolve(self.cluster, job.request), job.owner, job.walltime)
        self.backlog.put(job_class, PendingJob(job.submitted, number, 1))

    def _carry_out(self, decided: Plan) -> None:
        for start in decided.starts:
            self._start(start)
        for key in decided.resumes:
            run = self.resource_map.runs[key]
            end = self.now + (run.seconds_left or 0)
            resumed = run._replace(seconds_left=None, stop_at=None, end=end)
            self._set_running(resumed, self._work_left.pop(run.job))
        for run, _ in decided.preemptions:
            self.resource_map.put(run)
            heapq.heappush(self._alarms, (run.stop_at or self.now, run.job))
        if decided.next_pass_at and (decided.next_pass_at, _NO_JOB) not in self._alarms:
            heapq.heappush(self._alarms, (decided.next_pass_at, _NO_JOB))

    def _start(self, start: Start) -> None:
        job = self.jobs[start.job]
        run = start.to_running_job(start.job, self.cluster)
        mode = self.cluster.queue_rule(run.queue, run.qos).preempt_mode(
            is_rerunnable=job.rerunnable, is_in_reservation=bool(run.reservation)
        )
        self.backlog.remove(start.job)
        job.started = self.now
        job.cores = run.cores
        self._set_running(run._replace(preempt_mode=mode), min(job.runs_for, start.seconds))

    def _set_running(self, run: RunningJob, seconds: int) -> None:
        self.resource_map.put(run)
        self._ends[run.job] = self.now + seconds
        self._charged_until[run.job] = self.now
        heapq.heappush(self._alarms, (self.now + seconds, run.job))

    def _stop_if_due(self, number: int) -> None:
        """End, suspend or requeue a job, if its work is done or its preemption has come."""
        if number not in self._ends:
            return
        run = self.resource_map.runs[number]
        is_done = self._ends[number] <= self.now
        if not is_done and (run.stop_at is None or run.stop_at > self.now):
            return
        self._charge(run)
        del self._charged_until[number]
        work_left = self._ends.pop(number) - self.now
        if not is_done and run.preempt_mode == "suspend":
            self._work_left[number] = work_left
            self.resource_map.put(run._replace(seconds_left=run.end - self.now))
            return
        self.resource_map.remove(number)
        if is_done or run.preempt_mode == "cancel":
            self.jobs[number].ended = self.now if is_done else None
            self.finished += 1
        else:
            self._enqueue(number)

    def _charge(self, run: RunningJob) -> None:
        since, rate = self._charged_until[run.job], run.rate
        self._charged_until[run.job] = self.now
        self.budgets.charge(run.owner, charging.cost(rate, self.now - since))
        if self.cluster.policy.fair_share_points:
            self._rebase_usage()
            weight = fair_tree.weight(
                since, self.now, self._usage_at, self.cluster.policy.half_life_seconds
            )
            self._usage[run.owner] += rate.cores * weight

    def _rebase_usage(self) -> None:
        """Decay usage to the present before new weights could overflow. Decay changes no rank."""
        age = self.now - self._usage_at
        half_life = self.cluster.policy.half_life_seconds
        if age > 50 * half_life > 0:
            for owner in self._usage:
                self._usage[owner] *= fair_tree.decay(age, half_life)
            self._usage_at = self.now

    def _update_fair_share(self) -> None:
        self._fair_share_due = self.now + FAIR_SHARE_INTERVAL_SECONDS
        for number in self._charged_until:
            self._charge(self.resource_map.runs[number])
        ranked = fair_tree.rank_projects(self._project_shares, self._shares, self._usage)
        self.backlog.set_factors(fair_tree.factors(ranked))


def summary(jobs: Sequence[Arrival], cores: int) -> dict[str, float]:
    """Return the usual figures of merit for some simulated jobs."""
    done = [job for job in jobs if job.ended is not None]
    count = len(done) or 1
    first = min((job.submitted for job in done), default=0)
    length = max((job.ended or 0 for job in done), default=0) - first
    slowdowns = (
        max(1, (job.wait + job.runs_for) / max(job.runs_for, MIN_SLOWDOWN_SECONDS)) for job in done
    )
    return {
        "jobs": len(done),
        "unfinished": len(jobs) - len(done),
        "mean_wait_s": round(sum(max(job.wait, 0) for job in done) / count, 1),
        "max_wait_s": max((job.wait for job in done), default=0),
        "mean_bounded_slowdown": round(sum(slowdowns) / count, 2),
        "utilisation": round(sum(j.cores * j.runs_for for j in done) / (cores * length or 1), 4),
    }
