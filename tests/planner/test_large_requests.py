"""Long host lists, wide jobs and many victims cost in proportion to what they name."""

import math
import random

import pytest

from scheduling.core import host_ranges
from scheduling.dialects import hostlist
from scheduling.planner.cluster import Cluster, QueueRule
from scheduling.planner.prefix_minimum import PrefixMinimum
from scheduling.planner.search import Search
from tests.planner.scenario import Scenario, host


def test_a_long_host_list_stays_short_and_is_shown_as_it_was_given():
    entries = hostlist.parse("m1,n[00001-99990],p[1-3]")
    assert entries == ["m1", "n{00001..99990}", "p1", "p2", "p3"]
    assert host_ranges.count(entries) == 99_994
    assert hostlist.fold(entries) == "m1,n[00001-99990],p[1-3]"


@pytest.mark.parametrize(
    "text",
    [
        "n[1-20]",
        "n[5-999]",
        "n[01-999]",
        "N[1-999].lab",
        "n[1-999]0",
        "box[1-999].lab",
        "n1.[1-999]",
    ],
)
def test_a_range_matches_the_nodes_that_its_names_match(text):
    hosts = tuple(host(n, 1, hostname=f"box{2 * n}.lab") for n in (1, 7, 10, 20, 30, 300, 1000))
    expected = {each.id for each in hosts if any(map(each.is_called, hostlist.expand(text)))}
    assert expected
    assert Cluster(hosts, {}).index.called(hostlist.parse(text)) == expected


def test_jobs_that_exclude_different_nodes_share_one_list_of_nodes():
    cluster = Scenario(*[1] * 40)
    for last in (20, 30):
        cluster.submit(excluded_hosts=hostlist.parse(f"n[0-{last}]"))
    first, second = cluster.plan().starts
    assert [start.assignments[0].host.name for start in (first, second)] == ["n21", "n31"]
    assert first.candidate.all_hosts is second.candidate.all_hosts


def test_a_job_on_a_few_nodes_does_not_examine_a_whole_idle_cluster():
    def nodes_examined(node_count):
        cluster = Scenario(*[4] * node_count)
        cluster.submit(4, count=3)
        assert cluster.placed() == {"n0": 1, "n1": 1, "n2": 1}
        before = cluster.cluster.effort.nodes
        cluster.plan()
        return cluster.cluster.effort.nodes - before

    assert nodes_examined(40) == nodes_examined(400)


def test_many_victims_are_chosen_with_few_searches_and_none_needlessly(monkeypatch):
    queues = [QueueRule("q", preemption="requeue"), QueueRule("urgent", tier=1)]
    cluster = Scenario(*[2] * 120, queues=queues)
    for node in range(120):  # The cheapest half of the jobs leave no node wholly free.
        cluster.running(1, 5, on=node, ran=1)
        cluster.running(1, 5, on=node, ran=2 + node)
    cluster.submit(2, count=60, queue="urgent")
    searches, fit_earliest = [], Search.fit_earliest
    monkeypatch.setattr(
        Search, "fit_earliest", lambda *a, **k: searches.append(1) or fit_earliest(*a, **k)
    )
    victims = cluster.plan().preemptions
    assert sorted(run.parts[0][0] for run, _ in victims) == sorted([*range(60)] * 2)
    assert len(searches) < 50


def test_the_least_value_below_a_key_is_found_among_any_keys():
    rng, tree, values = random.Random(1), PrefixMinimum(), {}
    keys = [rng.randrange(2 ** rng.choice([3, 9, 17, 31])) for _ in range(40)]
    for _ in range(500):
        key, bound = rng.sample(keys, 2)
        values[key] = rng.choice([math.inf, rng.random()])
        tree.set(key, values[key])
        below = (value for other, value in values.items() if other < bound)
        assert tree.least_below(bound) == min(below, default=math.inf)
