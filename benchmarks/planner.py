"""How long the planner takes over a large, busy cluster.

python -m benchmarks.planner
"""

import gc
import random
import statistics
import time
import timeit
from collections.abc import Callable

from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.core.units import GB
from scheduling.planner.backlog import Backlog, JobClass, PendingJob
from scheduling.planner.cluster import Cluster, Host, Owner, QueueRule
from scheduling.planner.forecast import forecast
from scheduling.planner.matching import resolve
from scheduling.planner.plan import Plan, plan
from scheduling.planner.resource_map import ResourceMap, RunningJob
from scheduling.planner.resource_request import to_resource_request
from scheduling.planner.search import Snapshot

NODES, RUNNING, WAITING, USERS, PROJECTS = 1000, 10_000, 100_000, 200, 20
HOURS = (1, 2, 4, 8, 12, 24, 48, 168)
SINGLE_ENDS = 200


class Centre:
    """Nodes of 64 cores and 256 GB, a tenth with 4 GPUs, all but full."""

    def __init__(self) -> None:
        self.rng, self.now = random.Random(1), 10**9
        size = {"cpus": 64, "mem": 256 * GB}
        hosts = (Host(n, f"n{n}", {**size, "gpus": 4 * (n % 10 == 0)}) for n in range(NODES))
        self.cluster = Cluster(tuple(hosts), {"batch": QueueRule("batch")})
        self.owners = [Owner(f"user{n}", f"project{n % PROJECTS}") for n in range(USERS)]
        self.resource_map = ResourceMap(self.cluster)
        self.backlog = Backlog(self.cluster, {owner: self.rng.random() for owner in self.owners})
        self.up = {n: {"mem_free": 256 * GB, "swap_free": 0} for n in range(NODES)}
        for number in range(RUNNING):
            self.resource_map.put(self._running(number))
        for number in range(RUNNING, RUNNING + WAITING):
            since = self.now - self.rng.randrange(3 * 86400)
            self.backlog.put(self._job_class(), PendingJob(since, number, 1))

    def _running(self, number: int) -> RunningJob:
        cores = (16, 16, 8, 8, 4, 4, 2, 2, 1, 1)[number // NODES]
        parts = ((number % NODES, self.cluster.vector({"cpus": cores, "mem": 3 * GB * cores})),)
        seconds = 3600 * self.rng.choice(HOURS)
        end, owner = self.now + self.rng.randrange(600, seconds), self.rng.choice(self.owners)
        return RunningJob(number, number, owner, "batch", parts, cores, seconds, end - seconds, end)

    def _job_class(self) -> JobClass:
        pick = self.rng.choice
        nodes, cores = pick((1,) * 12 + (2, 4, 16, 64)), pick((1, 1, 2, 4, 8, 16, 32, 64))
        gpus = pick((0,) * 18 + (1, 4)) if nodes <= 4 else 0
        chunk = Chunk(nodes, cores, cores * pick((1, 2, 4)) * GB, gpus)
        spec = JobSpec("pbs", queues=["batch"], chunks=[chunk], place=pick(("free", "scatter")))
        resolved = resolve(self.cluster, to_resource_request(spec, {}))
        return JobClass(resolved, pick(self.owners), 3600 * pick(HOURS))

    def one_pass(self) -> Plan:
        decided = plan(Snapshot(self.resource_map, self.up), self.backlog, self.now)
        for start in decided.starts:
            self.backlog.remove(start.job)
            self.resource_map.put(start.to_running_job(start.job))
        return decided

    def end_a_job(self) -> Plan:
        self.now += 1
        self.resource_map.remove(self.rng.choice(list(self.resource_map.runs)))
        return self.one_pass()


def timed(work: Callable[[], Plan]) -> tuple[float, int]:
    began = time.perf_counter()
    starts = len(work().starts)
    return 1000 * (time.perf_counter() - began), starts


def main() -> None:
    centre = Centre()
    gc.freeze()
    shapes, job_classes = len(centre.backlog.lists), len(centre.backlog.class_queues)
    print(f"{shapes} shapes; {job_classes:,} job classes by shape, owner and walltime")
    print("first pass: {:.0f} ms, {} starts".format(*timed(centre.one_pass)))
    times, starts = zip(*(timed(centre.end_a_job) for _ in range(SINGLE_ENDS)), strict=True)
    high = statistics.quantiles(times, n=20)[-1]
    print(
        f"after one job ends: median {statistics.median(times):.1f} ms, "
        f"95th percentile {high:.1f} ms, longest {max(times):.1f} ms, {sum(starts)} starts in all"
    )
    snapshot, backlog = Snapshot(centre.resource_map, centre.up), centre.backlog
    shuffled = {owner: centre.rng.random() for owner in centre.owners}
    reordering = timeit.timeit(lambda: backlog.set_factors(shuffled), number=1)
    explaining = timeit.timeit(lambda: forecast(snapshot, backlog, centre.now), number=1)
    print(f"a new fair share for every owner: {1000 * reordering:.0f} ms")
    print(f"a reason and an estimate for every job: {1000 * explaining:.0f} ms")


if __name__ == "__main__":
    main()
