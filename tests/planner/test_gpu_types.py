"""GPUs are counted by type, on nodes that have one type and on nodes that have several."""

from collections import Counter, defaultdict
from itertools import permutations

from hypothesis import given, settings
from hypothesis import strategies as st

from scheduling.core import gpu_types
from scheduling.core.units import GB
from scheduling.planner import gpu_choice
from scheduling.planner.cluster import Host, Owner, QueueRule
from scheduling.planner.matching import resolve
from scheduling.planner.placement import place_on_idle_cluster
from scheduling.planner.resource_map import RunningJob
from scheduling.simulation.engine import Arrival, Simulation
from tests.planner.scenario import SOMEONE, Scenario, hours, request


def node(number, types, cores=8, **more):
    counts = dict(Counter(types))
    typed = {f"gpu:{name}": count for name, count in counts.items() if len(counts) > 1}
    capacity = {"cpus": cores, "mem": 100 * GB, "gpus": len(types), **typed}
    return Host(number, f"n{number}", capacity, gpu_types=counts, **more)


def hold(scenario, name, hours_left):
    """Have a running job hold a core and a GPU of this type on the first node."""
    held = scenario.cluster.vector({"cpus": 1, "gpus": 1, f"gpu:{name}": 1})
    times = hours(hours_left), scenario.now, scenario.now + hours(hours_left)
    scenario.resource_map.put(RunningJob(name, 0, SOMEONE, "q", ((0, held),), 1, *times))


def types_given(scenario):
    amounts = scenario.cluster.amounts
    starts = scenario.plan().starts
    return {s.job: gpu_types.by_type(amounts(s.assignments[0].amounts)) for s in starts}


def test_a_request_for_any_type_leaves_what_a_waiting_job_was_promised():
    scenario = Scenario(node(0, "aab"))
    hold(scenario, "a", hours_left=2)
    typed = scenario.submit(gpus=2, gpu_type="a", waited=9)
    long, short = (scenario.submit(gpus=1, walltime=5, waited=2), scenario.submit(gpus=1, waited=1))
    assert types_given(scenario) == {long: {"b": 1}, short: {"a": 1}}
    assert scenario.planned_start(typed).start == scenario.now + hours(2)
    assert scenario.reason(typed).text.endswith("and 2 a GPUs to be free")


def test_a_job_needs_the_same_gpu_for_all_of_its_time():
    scenario = Scenario(node(0, "ab"))
    line = scenario.resource_map.timelines[""][0]
    for name, start in (("a", 1), ("b", 2)):
        booked = scenario.cluster.vector({"gpus": 1, f"gpu:{name}": 1})
        line = line.with_booking(
            scenario.now + hours(start), scenario.now + hours(start + 1), booked
        )
    scenario.resource_map.timelines[""][0] = line
    job = scenario.submit(gpus=1, walltime=4)
    assert scenario.starts() == []
    assert scenario.planned_start(job).start == scenario.now + hours(2)


def test_a_type_may_be_a_feature_or_a_pattern():
    hosts = node(0, ["t4"]), node(1, ["v100"], features=frozenset({"volta"})), node(2, ["h100"])
    for wanted, name in (("volta", "n1"), ("h100", "n2"), ("a100|h*", "n2")):
        scenario = Scenario(*hosts)
        scenario.submit(gpus=1, gpu_type=wanted)
        assert scenario.placed() == {name: 1}


@given(
    st.text("abc", min_size=1, max_size=5),
    st.lists(st.sampled_from(["", "a", "b", "a|b", "b|c", "a|c"]), max_size=5),
)
def test_gpus_are_found_whenever_some_choice_would_do(free, wanted):
    chosen = gpu_choice.choose(node(0, free), Counter(free), Counter(wanted))
    choices = [
        Counter(order)
        for order in permutations(free, len(wanted))
        if all(name in (pattern or name) for name, pattern in zip(order, wanted, strict=True))
    ]
    assert chosen in choices if choices else chosen is None


@st.composite
def arrivals(draw):
    where = [{"gpus": 1}, {"gpus": 2}, {"gpus_per_node": 1}, {"gpus_per_job": 3}]
    fields = draw(st.sampled_from(where)) | {"gpu_type": draw(st.sampled_from(["", *"abc"]))}
    fields = draw(
        st.sampled_from([fields] * 4 + [{}, {"gpus_per_node": 2, "gpu_mix": {"a": 1, "b": 1}}])
    )
    fields |= draw(st.sampled_from([{}, {}, {"exclusive": True}, {"place": "scatter"}]))
    queue, walltime = draw(st.sampled_from(["q", "q", "urgent"])), draw(st.integers(1, 30)) * 10
    asked = request(draw(st.integers(1, 3)), draw(st.integers(1, 2)), queue=queue, **fields)
    return Arrival(draw(st.integers(1, 150)), Owner("a", "x"), asked, walltime, walltime // 2 + 1)


@settings(max_examples=100)
@given(
    st.lists(st.text("abc", max_size=4), min_size=1, max_size=3),
    st.lists(arrivals(), min_size=5, max_size=20),
    st.sampled_from(["", "suspend", "requeue"]),
)
def test_no_type_is_overbooked_and_each_job_gets_what_it_asked_for(types, jobs, how):
    queues = [QueueRule("q", preemption=how), QueueRule("urgent", tier=1)]
    cluster = Scenario(*(node(n, each) for n, each in enumerate(types)), queues=queues).cluster

    def held_on(host, vector):
        amounts = cluster.amounts(vector)
        alike = {} if host.has_mixed_gpus else dict.fromkeys(host.gpu_types, amounts.get("gpus", 0))
        held = Counter(alike or gpu_types.by_type(amounts))
        assert held.total() == amounts.get("gpus", 0)
        return held

    def check(simulation, decided):
        used = defaultdict(Counter)
        for run in simulation.resource_map.runs.values():
            for number, vector in run.parts:
                used[number] += held_on(cluster.hosts[number], vector)
        assert all(used[host.id] <= Counter(host.gpu_types) for host in cluster.hosts)
        for start in decided.starts:
            held = sum((held_on(each.host, each.amounts) for each in start.assignments), Counter())
            assert Counter(gpu_types.by_type(start.job_class.resolved.request.total())) <= held

    Simulation(cluster, jobs).run(check)
    for job in jobs:
        can_run = place_on_idle_cluster(cluster, resolve(cluster, job.request))
        assert (job.ended is not None) == bool(can_run)
