"""Fair Tree, decay, and `fairway simulate`."""

import gzip
import json
import subprocess
from collections import Counter

import pytest

from scheduling.planner import fair_tree
from scheduling.planner.cluster import WEEK, Owner
from scheduling.planner.fair_tree import Account as A
from scheduling.simulation.engine import Arrival, Simulation
from tests.planner.scenario import Scenario, hours, request
from tests.support.site import FAIRWAY


def test_the_example_of_slurms_fair_tree_gives_its_21_ranks():
    da = A("DA", None, 45, [A("DA1", None, 10), A("DA2", 30, 10), A("DA3", 50, 25)])
    tree = [
        A("u1", 10, 0),
        A("u2", 10, 10),
        A(
            "A",
            40,
            45,
            [
                A("AA", 30, 20, [A("AA1", 1, 20)]),
                A("AB", 10, 25, [A("AB1", 1, 25), A("AB2", 1, 0)]),
            ],
        ),
        A("B", 60, 25, [A("BB", 35, 0, [A("BB1", 1, 0)]), A("BA", 25, 25, [A("BA1", 1, 25)])]),
        A("C", 0, 30, [A("C1", 0, 30)]),
        A("D", 50, 110, [A("D1", None, 20), A("D2", 40, 20), A("D3", 50, 25), da]),
        A("E", 10, 0, [A("E1", 10, 0), A("E2", 10, 0)]),
        A("F", 20, 0, [A("F1", 10, 0), A("F2", 20, 0)]),
        A("G", 8, 20, [A("G1", 10, 10), A("GA", 10, 10, [A("GA1", 20, 4), A("GA2", 20, 6)])]),
    ]
    wanted = {21: "u1 E1 E2 F1 F2", 16: "BB1", 15: "BA1", 14: "u2", 13: "AA1", 12: "AB2", 11: "AB1"}
    wanted |= {10: "D1 DA1", 8: "DA2", 7: "D2 D3 DA3", 4: "G1 GA1", 2: "GA2", 1: "C1"}
    found = fair_tree.rank_accounts(tree)
    ranks = {name: rank for rank, names in wanted.items() for name in names.split()}
    assert {name: standing.rank for name, standing in found.items() if standing.rank} == ranks
    assert [round(found[name].level, 6) for name in "BAD"] == [2.769231, 1.025641, 0.524476]


def test_usage_halves_every_week():
    assert [round(fair_tree.weight(0, 1, at) * 1000) for at in (1, WEEK, 2 * WEEK)] == [
        1000,
        500,
        250,
    ]


def test_two_projects_that_saturate_a_cluster_for_a_month_get_their_shares():
    owners = [Owner(f"{name}{n}", name) for name in ("large", "small") for n in range(2)]
    jobs = [
        Arrival(0, owner, request(cores=2 ** (n % 4)), hours(8), hours(1 + n % 7))
        for n in range(1200)
        for owner in owners
    ]
    Simulation(Scenario(16, 16).cluster, jobs, {"large": 70, "small": 30}).run()
    used = Counter()
    for job in jobs:
        used[job.owner.project] += job.cores * max(min(job.ended, hours(720)) - job.started, 0)
    assert used.total() > 0.9 * 32 * hours(720)
    assert abs(100 * used["large"] / used.total() - 70) < 3


TRACE = """; A header
1 0 -1 100 3 -1 -1 3 100 -1 1 7 1 -1 -1 -1 -1 -1
2 10 -1 50 4 -1 -1 4 60 -1 1 7 1 -1 -1 -1 -1 -1

3 20 -1 30 1 -1 -1 -1 40 -1 1 8 1 -1 -1 -1 -1 -1
4 20 -1 90 1 -1 -1 1 90 -1 1 8 1 -1 -1 -1 -1 -1
5 30 -1 -1 1 -1 -1 1 90 -1 5 8 1 -1 -1 -1 -1 -1
"""


@pytest.fixture
def simulate(tmp_path):
    def simulate(name, content):
        (tmp_path / name).write_bytes(content)
        command = [*FAIRWAY, "simulate", name, "--cpus", "4", "--policy", "easy", "--json"]
        home = {"FAIRWAY_HOME": str(tmp_path / "home")}
        return subprocess.run(command, cwd=tmp_path, env=home, capture_output=True, text=True)

    return simulate


def test_simulate_replays_a_trace_plain_or_compressed(simulate):
    found = json.loads(simulate("a.swf", TRACE.encode()).stdout)
    # Job 3 backfills, job 2 waits 90 s, and job 4 would have delayed it, so it waits 130 s.
    assert (found["jobs"], found["left_out"], found["mean_wait_s"]) == (4, 1, 55)
    assert (found["mean_bounded_slowdown"], found["utilisation"]) == (1.81, 0.6458)
    saved = gzip.compress(("\ufeff" + TRACE.replace("\n", "\r\n")).encode())
    assert json.loads(simulate("a.swf.GZ", saved).stdout) == found


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.swf", b"; x\n1 2 three\n", "line 2: expected the 18"),
        ("a.swf", b"", "no job"),
        ("a.gz", b"plain", "gzip"),
    ],
)
def test_simulate_names_what_is_wrong_with_a_trace(simulate, name, content, message):
    done = simulate(name, content)
    assert (done.returncode, message in done.stderr, done.stderr.count("\n")) == (1, True, 1)
