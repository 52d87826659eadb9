"""What must hold on any cluster, with any jobs, all through a simulated run."""

from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduling.core.charging import Cost
from scheduling.core.limit_types import CORES, GPUS, RUNNING_JOBS
from scheduling.core.units import GB
from scheduling.planner.cluster import AdvanceReservation, LimitRule, Owner, QueueRule, ResourceRule
from scheduling.planner.forecast import forecast
from scheduling.planner.matching import resolve
from scheduling.planner.placement import place_on_idle_cluster
from scheduling.simulation.engine import Arrival, Simulation
from tests.planner.scenario import Scenario, host, request

RESOURCES = {"licence": ResourceRule("count", total=3)}
HOSTS = st.lists(
    st.tuples(st.integers(2, 8), st.integers(4, 12), st.integers(0, 2)), min_size=1, max_size=4
)
PLACES = [{}, {}, {"place": "pack"}, {"place": "scatter"}, {"exclusive": True}]
PLACES += [{"job_resources": {"licence": "2"}}, {"node_resources": {"licence": "1"}}]
PLACES += [
    {"slots": [(1, 5)], "parallel_environment": rule, "cores": 1, "count": 1}
    for rule in ("fill", "round_robin")
]


@st.composite
def arrivals(draw, queues=("q",), reservations=("",)):
    size = {"cores": draw(st.integers(1, 4)), "count": draw(st.integers(1, 3))}
    size |= {"gigabytes": draw(st.integers(1, 4)), "gpus": draw(st.sampled_from([0, 0, 0, 1]))}
    size |= draw(st.sampled_from(PLACES))
    where = {
        "queue": draw(st.sampled_from(queues)),
        "reservation": draw(st.sampled_from(reservations)),
    }
    walltime = draw(st.integers(1, 40)) * 10
    owner = Owner(draw(st.sampled_from("abc")), draw(st.sampled_from("xy")))
    ran = draw(st.sampled_from([walltime, walltime // 3]))
    return Arrival(
        draw(st.integers(1, 200)),
        owner,
        request(resources=RESOURCES, **size, **where),
        walltime,
        ran,
    )


def cluster_of(hosts, **more):
    return Scenario(
        *(host(n, *size) for n, size in enumerate(hosts)), resources=RESOURCES, **more
    ).cluster


def assert_within_capacity(simulation, _):
    """Counted afresh from the runs, and not from the timelines that the planner keeps."""
    cluster, now = simulation.cluster, simulation.now
    used, outside, counts = defaultdict(Counter), defaultdict(Counter), defaultdict(Counter)
    for run in simulation.resource_map.runs.values():
        for node, vector in run.parts:
            amounts = cluster.amounts(vector) | ({} if run.seconds_left is None else {"cpus": 0})
            used[node].update(amounts)
            outside[node].update({} if run.reservation else amounts)
        for scope in cluster.scopes(run.owner, run.queue):
            counts[scope].update(jobs=1, cores=run.cores, gpus=run.size.gpus)
        if run.reservation:
            assert any(
                a <= now and run.end <= b for a, b in cluster.reservations[run.reservation].times
            )
    for window in cluster.reservations.values():
        for node, amounts in (
            window.parts.items() if any(a <= now < b for a, b in window.times) else ()
        ):
            outside[node].update(amounts)
    assert sum(use["licence"] for use in used.values()) <= 3
    for node in cluster.hosts:
        for use in (used[node.id], outside[node.id]):
            assert all(use[name] <= has for name, has in node.capacity.items())
    for scope, count in counts.items():
        assert all(count[each.resource] <= cap for each, cap in scope.rule.caps.items())
    assert all(cores >= 0 for cores, _ in simulation.budgets.balances.values())


@settings(max_examples=150)
@given(
    HOSTS,
    st.lists(
        arrivals(queues=("q", "q", "urgent"), reservations=("", "", "", "7")),
        min_size=5,
        max_size=25,
    ),
    st.sampled_from(["", "suspend", "requeue"]),
    st.sampled_from([0, 1, 5]),
    st.sampled_from(
        [
            (),
            (
                LimitRule("a", per="user", caps={RUNNING_JOBS: 2}),
                LimitRule("b", project="x", caps={CORES: 8, GPUS: 2}),
            ),
        ]
    ),
)
def test_nothing_is_overbooked_no_limit_is_passed_and_every_job_that_can_run_does(
    hosts, jobs, how, depth, limits
):
    queues = [QueueRule("q", preemption=how, grace_seconds=15), QueueRule("urgent", tier=1)]
    window = AdvanceReservation("R7", ((150, 450), (700, 1000)), {0: {"cpus": 2, "mem": 4 * GB}})
    cluster = cluster_of(
        hosts, depth=depth, queues=queues, limits=limits, reservations={"7": window}
    )
    simulation = Simulation(cluster, jobs)
    simulation.budgets.balances["y"] = Cost(4000, 10**9)
    simulation.run(assert_within_capacity)
    assert not simulation.resource_map.runs
    for job in jobs:
        resolved = resolve(cluster, job.request)
        size = resolved.size
        capped = limits and (size.cores > 8 or size.gpus > 2 or job.request.exclusive)
        if (
            job.owner.project == "x"
            and place_on_idle_cluster(cluster, resolved)
            and not (capped or job.request.reservation)
        ):
            assert job.ended is not None


@pytest.mark.slow
@settings(max_examples=200)
@given(HOSTS, st.lists(arrivals(), min_size=5, max_size=25), st.sampled_from([1, 3, 5]))
def test_no_backfill_reservation_is_delayed_by_a_lower_job(hosts, jobs, depth):
    """The jobs that a pass starts delay no job of higher priority that has a reservation."""
    simulation = Simulation(cluster := cluster_of(hosts, depth=depth), jobs)
    simulation.backlog.set_factors({job.owner: 0.5 for job in jobs})
    simulation._update_fair_share = lambda: None
    promised = {}

    def check(simulation, decided):
        resource_map, backlog, now = simulation.resource_map, simulation.backlog, simulation.now
        found = forecast(simulation.snapshot, backlog, now).planned_starts
        protected = [job for job, planned_start in found.items() if planned_start.protected]
        for job in protected:
            lower = [resource_map.runs[start.job] for start in decided.starts if start.job > job]
            for run in lower:
                resource_map.remove(run.key)
            without = forecast(simulation.snapshot, backlog, now).planned_starts[job]
            for run in lower:
                resource_map.put(run)
            assert found[job].start <= without.start or not without.protected
        for job in protected[:1]:
            promised.setdefault(job, found[job].start)

    simulation.run(check)
    assert cluster.policy.backfill_depth == depth
    assert all(simulation.jobs[job].started <= start for job, start in promised.items())
