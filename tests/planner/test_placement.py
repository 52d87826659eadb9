"""Where a job is placed, and which jobs are preempted for it."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduling.core import requirements
from scheduling.core.jobspec import Chunk
from scheduling.core.limit_types import CORES, GPUS
from scheduling.core.units import GB
from scheduling.planner.cluster import AdvanceReservation, LimitRule, Owner, QueueRule, ResourceRule
from scheduling.planner.forecast import forecast
from tests.planner.scenario import NOW, Scenario, host, hours


def slots(rule, low, high=None):
    return {"count": low, "slots": [(low, high or low)], "parallel_environment": rule}


@pytest.mark.parametrize(
    ("request_", "wanted"),
    [
        ({"cores": 3, "count": 2}, {"n0": 2}),
        ({"cores": 3, "count": 4}, {"n0": 2, "n1": 1, "n2": 1}),
        ({"count": 3, "place": "scatter"}, {"n0": 1, "n1": 1, "n2": 1}),
        ({"count": 7, "min_nodes": 2, "max_nodes": 2}, {"n0": 4, "n1": 3}),
        ({"chunks": [Chunk(1, 8, GB), Chunk(2, 4, GB)]}, {"n0": 1, "n1": 1, "n2": 1}),
        (slots("fill", 10), {"n0": 8, "n1": 2}),
        (slots("fill", 2, 99), {"n0": 8, "n1": 4, "n2": 4}),
        (slots("single", 2, 99), {"n0": 8}),
        (slots("round_robin", 5), {"n0": 1, "n1": 2, "n2": 2}),
        (slots("4", 5, 11), {"n1": 4, "n2": 4}),
    ],
)
def test_chunks_and_slots_over_mixed_nodes(request_, wanted):
    cluster = Scenario(8, 4, 4)
    cluster.submit(**request_)
    assert sorted(cluster.placed().values()) == sorted(wanted.values())


def test_pack_means_one_node():
    cluster = Scenario(8, 8)
    assert cluster.reason(cluster.submit(cores=3, count=3, place="pack")).code == "never"


def test_an_exclusive_job_waits_for_an_idle_node_and_takes_all_of_it():
    cluster = Scenario(4, 4)
    cluster.running(cores=1, hours_left=1, on=0)
    cluster.submit(exclusive=True), cluster.submit(cores=4)
    [start] = cluster.plan().starts
    assert [(g.host.name, g.amounts) for g in start.assignments] == [("n1", (4, 1000 * GB, 0))]


def test_a_time_shared_node_takes_several_jobs_a_core_but_no_wider_job():
    cluster = Scenario(host(0, 2, jobs_per_core=3))
    cluster.submit(cores=2, tasks=5)
    assert len(cluster.starts()) == 3
    assert cluster.reason(cluster.submit(cores=3)).code == "never"


@pytest.mark.parametrize(("spread", "nodes"), [(False, "1111"), (True, "2021")])
def test_a_queue_packs_or_spreads(spread, nodes):
    cluster = Scenario(8, 8, 8, queues=[QueueRule("q", spread=spread)])
    cluster.running(cores=1, hours_left=1, on=1)
    cluster.available[0]["load"] = 3
    cluster.submit(tasks=4)
    found = "".join(str(start.assignments[0].host.id) for start in cluster.plan().starts)
    assert found[:2] == nodes[:2] and sorted(found) == sorted(nodes)


def test_a_licence_is_shared_by_the_whole_cluster_and_protected_like_a_core():
    cluster = Scenario(4, 4, resources={"licence": ResourceRule("count", total=3)})
    first = cluster.submit(walltime=2, job_resources={"licence": "2"})
    all_three = cluster.submit(job_resources={"licence": "3"})
    cluster.submit(walltime=3, job_resources={"licence": "1"})
    short = cluster.submit(job_resources={"licence": "1"})
    assert cluster.starts() == [first, short]
    assert cluster.planned_start(all_three).start == NOW + hours(2)


@pytest.mark.parametrize(
    ("text", "nodes"),
    [
        ('arch == "x86_64" and mem_total >= 64GB and "avx512" in features', {"n1"}),
        ("ARCH != 'x86_64' || !(cpus < 16)", {"n1", "n2"}),
        ('name in ["n0", "n2"] and "avx512" not in features', {"n0", "n2"}),
        ('name like "n[01]" and not gpus', {"n0"}),
        ('cpus > "many" or absent == 1', set()),
    ],
)
def test_requirements(text, nodes):
    big = host(1, 16, 64, gpus=1, features=frozenset({"avx512"}))
    cluster = Scenario(host(0, 8, 32), big, host(2, 8, 128, arch="aarch64"))
    cluster.submit(exclusive=True, tasks=3, requirements=text)
    assert {start.assignments[0].host.name for start in cluster.plan().starts} == nodes


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system('true')",
        "a ==",
        "a b",
        "(" * 99,
        "not " * 99 + "a",
        "1 < 2 < 3",
        "a" * 5000,
    ],
)
def test_what_is_not_a_requirement_is_refused(text):
    with pytest.raises(ValueError, match=r"expected|at most"):
        requirements.parse(text)


@given(
    st.lists(
        st.sampled_from(
            [*"()[],<!='\"", "a", "f", "1", "2gb", "'x'", "and", "not", "in", "like", "²"]
        ),
        max_size=9,
    )
)
def test_any_text_is_a_requirement_or_is_refused(words):
    with suppress(ValueError):
        test = requirements.parse(" ".join(words)).test
        assert bool(test({"a": 1, "f": frozenset("x")})) in (True, False)


def preemptible(how, grace=0, **more):
    queues = [QueueRule("q", preemption=how, grace_seconds=grace), QueueRule("now", tier=1)]
    return Scenario(8, 8, queues=queues, **more)


def victims(cluster):
    return {run.job: run.stop_at - NOW for run, _ in cluster.plan().preemptions}


def test_the_jobs_that_lose_the_least_work_give_way_after_the_grace():
    cluster = preemptible("requeue", grace=60)
    cluster.running(cores=8, hours_left=9, ran=1, on=0)
    cluster.running(cores=3, hours_left=9, ran=5, on=1)
    cluster.running(cores=1, hours_left=9, ran=0.1, on=1)
    young = cluster.running(cores=4, hours_left=9, ran=1, on=1)
    cluster.submit(cores=4, queue="now")
    assert victims(cluster) == {young: 60}
    cluster.resource_map.put(cluster.plan().preemptions[0].run)
    assert victims(cluster) == {}


def test_nobody_gives_way_in_vain_or_to_an_ordinary_job():
    cluster = preemptible("suspend")
    for node in (0, 1):
        cluster.running(cores=8, hours_left=9, gigabytes=900, on=node)
    cluster.submit(cores=4)
    cluster.submit(cores=4, gigabytes=200, queue="now")  # A suspended job keeps its memory.
    assert victims(cluster) == {}
    cluster.submit(cores=8, count=2, gigabytes=50, queue="now")
    assert len(victims(cluster)) == 2


def test_a_suspended_job_resumes_before_any_other_starts():
    cluster = preemptible("suspend")
    cluster.running(cores=8, hours_left=9, on=1)
    paused = cluster.running(cores=8, hours_left=9, on=0)
    cluster.resource_map.put(
        cluster.resource_map.runs[paused]._replace(stop_at=NOW, seconds_left=hours(9))
    )
    cluster.submit(waited=500)
    assert (cluster.plan().resumes, cluster.starts()) == ([paused], [])


def test_a_reservation_preempts_at_its_start_with_notice():
    window = AdvanceReservation("R7", ((NOW + 100, NOW + 900),), {0: {"cpus": 4}})
    cluster = preemptible("cancel", grace=60, reservations={"7": window})
    cluster.running(cores=4, hours_left=9, ran=3)
    young = cluster.running(cores=4, hours_left=9)
    assert (victims(cluster), cluster.plan().next_pass_at) == ({}, NOW + 40)
    cluster.now += 40
    assert victims(cluster) == {young: 100}


def test_a_range_of_slots_stays_under_a_limit_on_gpus():
    cluster = Scenario(host(0, 8, gpus=4), limits=(LimitRule("cap", caps={GPUS: 2}),))
    cluster.submit(gpus=1, slots=[(1, 4)], parallel_environment="fill")
    assert cluster.placed() == {"n0": 2}


def test_a_job_whose_whole_nodes_would_pass_a_limit_holds_up_no_other():
    cluster = Scenario(8, depth=0, limits=(LimitRule("cap", caps={CORES: 4}),))
    whole, small = cluster.submit(exclusive=True, waited=48), cluster.submit()
    assert (cluster.starts(), cluster.reason(whole).code) == ([small], "core_limit")


def test_an_urgent_jobs_estimate_counts_on_preemption():
    cluster = preemptible("requeue", grace=60)
    for node in (0, 1):
        cluster.running(cores=8, hours_left=9, on=node)
    assert cluster.planned_start(cluster.submit(cores=8, queue="now")).start == NOW + 60


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("scarce", [{"gpus": 2}, {"gigabytes": 9000}])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cores": 7}, {"n1"}),
        ({"exclusive": True}, {"n1"}),
        ({"cores": 8, "count": 2, "place": "scatter"}, {"n1", "n2"}),
    ],
)
def test_scarce_nodes_are_spared_for_the_jobs_that_need_them(spread, scarce, fields, expected):
    for cores in (8, 32):
        cluster = Scenario(host(0, cores, **scarce), 16, 16, queues=[QueueRule("q", spread=spread)])
        cluster.submit(**fields)
        assert cluster.placed().keys() == expected


def test_a_scarce_node_is_used_when_no_other_is_free_and_by_no_backfill_reservation():
    cluster = Scenario(host(0, 8, gpus=2), 8)
    cluster.running(8, 1, on=1)
    cluster.submit(7)
    assert cluster.placed() == {"n0": 1}
    cluster.running(8, 1, on=0)
    [start] = forecast(cluster.snapshot, cluster.backlog, cluster.now).backfill_reservations
    assert start.assignments[0].host.name == "n1"


def test_an_exclusive_job_keeps_no_node_idle_that_its_limits_forbid_it():
    limits = (LimitRule("small", user="user", caps={CORES: 8, GPUS: 0}),)
    cluster = Scenario(host(0, 8, gpus=2), 32, 8, limits=limits)
    cluster.running(8, 5, on=2, owner=Owner("other", "project"))
    whole = cluster.submit(exclusive=True, waited=1)
    later = cluster.submit(32, walltime=9, owner=Owner("other", "project"))
    assert (cluster.starts(), cluster.planned_start(whole).start) == ([later], NOW + hours(5))

    cluster = Scenario(host(0, 8, gpus=2), 32, limits=limits)
    whole = cluster.submit(exclusive=True, waited=1)
    later = cluster.submit(32, owner=Owner("other", "project"))
    assert (cluster.starts(), cluster.reason(whole).code) == ([later], "core_limit")
