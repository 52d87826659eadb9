"""Random heterogeneous jobs among ordinary ones, on plain data, until all have run."""

import random
from collections import Counter

import pytest

from scheduling.planner import hetjobs
from scheduling.planner.backlog import JobClass, PendingJob
from scheduling.planner.cluster import CPU_DIM
from scheduling.planner.matching import resolve
from tests.planner.scenario import SOMEONE, Scenario, hours, request

LEADER = 10_000


def random_components(scenario, generator):
    """Make up components that fit together on the idle cluster."""
    while True:
        components = []
        for job in range(LEADER, LEADER + generator.randint(2, 4)):
            fields = generator.choice([{}, {}, {"exclusive": True}, {"required_hosts": ["n0"]}])
            cores, count = generator.choice((1, 2, 3, 8)), generator.randint(1, 2)
            resolved = resolve(scenario.cluster, request(cores, count, **fields))
            job_class = JobClass(resolved, SOMEONE, hours(2))
            components.append(hetjobs.Component(job, job_class, resolved.candidates))
        if hetjobs.fit_on_idle_cluster(scenario.cluster, components):
            return components


@pytest.mark.parametrize("seed", range(60))
def test_it_starts_whole_by_its_protected_start_whatever_comes_later(seed):
    generator = random.Random(seed)
    sizes = [8, *generator.choices((4, 6, 8), k=3)]
    scenario = Scenario(*sizes)
    for node, size in enumerate(sizes):
        for _ in range(2):
            scenario.running(generator.randint(1, size // 2), generator.randint(1, 6), on=node)
    components = random_components(scenario, generator)
    whole = hetjobs.whole_class([each.job_class for each in components])
    scenario.backlog.put(whole, PendingJob(scenario.now - 1, LEADER, 1))
    promised = scenario.planned_start(LEADER).start

    while LEADER in scenario.backlog.by_job:
        assert scenario.now <= promised
        scenario.submit(generator.randint(1, 4), walltime=generator.randint(1, 5))
        starts = scenario.plan().starts
        assert sum(start.job >= LEADER for start in starts) in (0, len(components))
        for start in starts:
            scenario.backlog.remove(start.job)
            scenario.resource_map.put(start.to_running_job(start.job))
        held = Counter()
        for run in scenario.resource_map.runs.values():
            for node, amounts in run.parts:
                held[node] += amounts[CPU_DIM]
        assert all(held[node] <= size for node, size in enumerate(sizes))
        scenario.now += hours(1)
        for run in list(scenario.resource_map.runs.values()):
            if run.end <= scenario.now:
                scenario.resource_map.remove(run.key)
