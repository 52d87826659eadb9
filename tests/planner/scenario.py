"""A small cluster on plain data, with a clock that the test moves."""

import itertools

from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.core.units import GB
from scheduling.planner.backlog import Backlog, JobClass, PendingJob
from scheduling.planner.budgets import Budgets
from scheduling.planner.cluster import Cluster, EnvironmentRule, Host, Owner, Policy, QueueRule
from scheduling.planner.forecast import forecast
from scheduling.planner.matching import resolve
from scheduling.planner.plan import plan
from scheduling.planner.resource_map import ResourceMap, RunningJob
from scheduling.planner.resource_request import to_resource_request
from scheduling.planner.search import Snapshot

NOW = 1_000_000
ENVIRONMENTS = tuple(EnvironmentRule(rule, rule) for rule in ("fill", "single", "round_robin", "4"))
SOMEONE = Owner("user", "project")


def hours(count):
    return int(count * 3600)


def host(number, cores, gigabytes=1000, gpus=0, **more):
    capacity = {"cpus": cores * more.get("jobs_per_core", 1), "mem": gigabytes * GB, "gpus": gpus}
    return Host(number, f"n{number}", capacity, **{"arch": "x86_64", **more})


def request(cores=1, count=1, gigabytes=1, gpus=0, queue="q", resources=None, **fields):
    chunks = fields.pop("chunks", None) or [Chunk(count, cores, int(gigabytes * GB), gpus)]
    return to_resource_request(
        JobSpec("pbs", queues=[queue], chunks=chunks, **fields), resources or {}
    )


class Scenario:
    def __init__(self, *hosts, depth=5, queues=(), **more):
        hosts = tuple(h if isinstance(h, Host) else host(n, h) for n, h in enumerate(hosts))
        rules = {rule.name: rule for rule in (QueueRule("q"), *queues)}
        self.cluster = Cluster(hosts, rules, ENVIRONMENTS, policy=Policy(depth, 1000), **more)
        self.resource_map, self.backlog = ResourceMap(self.cluster), Backlog(self.cluster)
        self.available = {h.id: {"mem_free": 1 << 50, "swap_free": 0} for h in hosts}
        self.balances, self.now, self._numbers = {}, NOW, itertools.count(1)

    def running(self, cores, hours_left, on=0, gigabytes=1, ran=0, owner=SOMEONE, queue="q"):
        number, left = next(self._numbers), hours(hours_left)
        parts = ((on, self.cluster.vector({"cpus": cores, "mem": gigabytes * GB})),)
        times = (left + hours(ran), self.now - hours(ran), self.now + left)
        preempt_mode = self.cluster.queues[queue].preemption
        self.resource_map.put(
            RunningJob(
                number, number, owner, queue, parts, cores, *times, preempt_mode=preempt_mode
            )
        )
        return number

    def submit(self, cores=1, walltime=1, owner=SOMEONE, waited=0, tasks=1, **fields):
        resolved = resolve(self.cluster, request(cores, resources=self.cluster.resources, **fields))
        pending = PendingJob(self.now - hours(waited), next(self._numbers), tasks)
        self.backlog.put(JobClass(resolved, owner, hours(walltime)), pending)
        return pending.job

    @property
    def snapshot(self):
        return Snapshot(self.resource_map, self.available, Budgets(self.balances))

    def plan(self):
        return plan(self.snapshot, self.backlog, self.now)

    def starts(self):
        return [start.job for start in self.plan().starts]

    def placed(self):
        """For the one job that starts: the copies of its pieces on each node."""
        [start] = self.plan().starts
        return {assignment.host.name: sum(assignment.copies) for assignment in start.assignments}

    def planned_start(self, job):
        return forecast(self.snapshot, self.backlog, self.now).planned_starts[job]

    def reason(self, job):
        reasons = forecast(self.snapshot, self.backlog, self.now).reasons
        return reasons[self.backlog.by_job[job][0].job_class]
