"""The simulator: what the loop and the nodes would do with the planner's decisions."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from scheduling.planner import fair_tree
from scheduling.planner.backlog import Backlog, JobClass, PendingJob
from scheduling.planner.cluster import UNLIMITED, Cluster, Owner
from scheduling.planner.matching import resolve
from scheduling.planner.plan import Plan, plan
from scheduling.planner.resource_map import ResourceMap, RunningJob
from scheduling.planner.resource_request import ResourceRequest
from scheduling.planner.search import Snapshot

SHARE_SECONDS = 3600  # Between two workings-out of fair share.
SHORT_SECONDS = 10  # Bounded slowdown counts a shorter job as this long.


@dataclass
class Arrival:
    submitted: int
    owner: Owner
    request: ResourceRequest
    walltime: int
    runs_for: int
    # Filled in by the simulation.
    started: int | None = None
    ended: int | None = None
    cores: int = 0

    @property
    def wait(self) -> int:
        """All the time from its submission to its end that it was not doing its work."""
        return (self.ended or 0) - self.submitted - self.runs_for


class Simulation:
    def __init__(
        self,
        cluster: Cluster,
        jobs: Sequence[Arrival],
        project_shares: Mapping[str, int] | None = None,
        shares: Mapping[Owner, int] | None = None,
    ) -> None:
        self.cluster, self.jobs = cluster, sorted(jobs, key=lambda job: job.submitted)
        self.resource_map, self.backlog = ResourceMap(cluster), Backlog(cluster)
        idle = {"mem_free": UNLIMITED, "swap_free": UNLIMITED}
        self.balances: dict[str, tuple[int, int]] = {}
        self.snapshot = Snapshot(
            self.resource_map, {host.id: idle for host in cluster.hosts}, self.balances
        )
        self.now = self.jobs[0].submitted if self.jobs else 0
        self.finished = 0
        self._project_shares = project_shares or {}
        self._shares = dict.fromkeys((job.owner for job in self.jobs), 1) | dict(shares or {})
        self._usage: defaultdict[Owner, float] = defaultdict(float)
        self._usage_at = self.now
        self._shared_at = self.now - SHARE_SECONDS
        self._arrived = 0
        self._alarms: list[tuple[int, int]] = []  # When to look at which run; -1 for the planner.
        self._ends: dict[int, int] = {}  # When each run's work is really done.
        self._counted_to: dict[int, int] = {}
        self._work_left: dict[int, int] = {}

    def run(self, after_pass: Callable[["Simulation", Plan], object] | None = None) -> None:
        jobs = self.jobs
        while self._arrived < len(jobs) or self._alarms:
            arrival = jobs[self._arrived].submitted if self._arrived < len(jobs) else UNLIMITED
            self.now = min(arrival, self._alarms[0][0] if self._alarms else UNLIMITED)
            while self._alarms and self._alarms[0][0] <= self.now:
                self._look_at(heapq.heappop(self._alarms)[1])
            while self._arrived < len(jobs) and jobs[self._arrived].submitted <= self.now:
                self._queue(self._arrived)
                self._arrived += 1
            if self.cluster.policy.fair_share_points and len(self.backlog.class_queues) > 1:
                if self.now - self._shared_at >= SHARE_SECONDS:
                    self._share_out()
            self._carry_out(decided := plan(self.snapshot, self.backlog, self.now))
            if after_pass:
                after_pass(self, decided)

    def _queue(self, number: int) -> None:
        job = self.jobs[number]
        job_class = JobClass(resolve(self.cluster, job.request), job.owner, job.walltime)
        self.backlog.put(job_class, PendingJob(job.submitted, number, 1))

    def _carry_out(self, decided: Plan) -> None:
        now, resource_map = self.now, self.resource_map
        for start in decided.starts:
            job, run = self.jobs[start.job], start.run(start.job)
            self.backlog.remove(start.job)
            queue = self.cluster.queues[run.queue]
            if queue.preemption and not (queue.urgent or run.reservation):
                run = run._replace(preempt_mode=queue.preemption)
            job.started, job.cores = now, run.cores
            self._go(run, min(job.runs_for, start.seconds))
        for key in decided.resumes:
            run = resource_map.runs[key]
            going = run._replace(seconds_left=None, stop_at=None, end=now + (run.seconds_left or 0))
            self._go(going, self._work_left.pop(run.job))
        for run, _ in decided.preemptions:
            resource_map.put(run)
            heapq.heappush(self._alarms, (run.stop_at or now, run.job))
        if decided.look_again_at and (decided.look_again_at, -1) not in self._alarms:
            heapq.heappush(self._alarms, (decided.look_again_at, -1))

    def _go(self, run: RunningJob, seconds: int) -> None:
        self.resource_map.put(run)
        self._ends[run.job], self._counted_to[run.job] = self.now + seconds, self.now
        heapq.heappush(self._alarms, (self.now + seconds, run.job))

    def _look_at(self, number: int) -> None:
        if number not in self._ends:
            return
        run, now = self.resource_map.runs[number], self.now
        done = self._ends[number] <= now
        if not done and (run.stop_at is None or run.stop_at > now):
            return
        self._charge(run)
        left = self._ends.pop(number) - now
        del self._counted_to[number]
        if not done and run.preempt_mode == "suspend":
            self._work_left[number] = left
            self.resource_map.put(run._replace(seconds_left=run.end - now))
            return
        self.resource_map.remove(number)
        if done or run.preempt_mode == "cancel":
            self.jobs[number].ended = now if done else None
            self.finished += 1
        else:
            self._queue(number)

    def _charge(self, run: RunningJob) -> None:
        since, self._counted_to[run.job] = self._counted_to[run.job], self.now
        if self.cluster.policy.fair_share_points:
            self._decay_to_now(if_older_than=50 * fair_tree.HALF_LIFE)
            self._usage[run.owner] += run.cores * fair_tree.weight(since, self.now, self._usage_at)
        if balance := self.balances.get(run.owner.project):
            seconds = self.now - since
            self.balances[run.owner.project] = (
                balance[0] - run.cores * seconds,
                balance[1] - run.gpus * seconds,
            )

    def _decay_to_now(self, if_older_than: int) -> None:
        """Decay changes no rank, so usage is brought up to date only before it could overflow."""
        if (age := self.now - self._usage_at) > if_older_than:
            for owner in self._usage:
                self._usage[owner] *= 0.5 ** (age / fair_tree.HALF_LIFE)
            self._usage_at = self.now

    def _share_out(self) -> None:
        self._shared_at = self.now
        for number in self._counted_to:
            self._charge(self.resource_map.runs[number])
        found = fair_tree.of_projects(self._project_shares, self._shares, self._usage)
        self.backlog.set_factors(fair_tree.factors(found))


def summary(jobs: Sequence[Arrival], cores: int) -> dict[str, float]:
    done = [job for job in jobs if job.ended is not None]
    count = len(done) or 1
    first = min((job.submitted for job in done), default=0)
    length = max((job.ended or 0 for job in done), default=0) - first
    slowdowns = (max(1, (j.wait + j.runs_for) / max(j.runs_for, SHORT_SECONDS)) for j in done)
    return {
        "jobs": len(done),
        "unfinished": len(jobs) - len(done),
        "mean_wait_s": round(sum(max(job.wait, 0) for job in done) / count, 1),
        "max_wait_s": max((job.wait for job in done), default=0),
        "mean_bounded_slowdown": round(sum(slowdowns) / count, 2),
        "utilisation": round(sum(j.cores * j.runs_for for j in done) / (cores * length or 1), 4),
    }
