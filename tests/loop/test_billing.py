"""Billing weights, the half-life, the ceiling on age, the size term and the default project."""

import random
import re
import tomllib

import pytest

from scheduling.accounting import fair_share
from scheduling.config import cluster_config
from scheduling.models import Charge, Membership
from scheduling.planner.cluster import Owner
from scheduling.simulation import history
from scheduling.simulation.engine import Arrival, Simulation
from scheduling.sitefile import exporting
from scheduling.sitefile.schema import SiteFileError
from tests.loop.test_charging import DAY, HOUR, cores
from tests.support.history import command

WEIGHTS = {"cores": 0.5, "mem_gb": 0.25, "gpus": 3, "gpu:a100": 10}


@pytest.fixture
def site(loop):
    """A queue `g` with two unlike nodes, of which the dearer is preferred."""
    nodes = [
        {"name": "g1", "cpus": 16, "mem": "32GB", "gpus": 2, "gpu_types": "a100"},
        {"name": "g2", "cpus": 32, "mem": "256GB", "gpus": 8, "gpu_types": "t4", "weight": 5},
    ]
    loop.apply(
        nodes=[{**node, "ssh": f"root@{node['name']}"} for node in nodes],
        queues=[{"name": "g", "nodes": ["g1", "g2"]}],
        projects=[{"name": "ocean", "core_hours": 100_000}],
    )
    loop.run_until_idle()
    return loop


def billing(job):
    return int(
        re.search(r"billing=(\d+)", command("owner", f"sacct -nXP -j {job} -o AllocTRES"))[1]
    )


def quote(api, options):
    answer = api("post", "compose/", {"script": f"#!/bin/sh\n#SBATCH {options}\n"}, "owner").json()
    return answer.get("preview") and answer["preview"]["core_hours"]


def usage(loop):
    return fair_share.load(cluster_config.current(), [], [], loop.now).usage[
        Owner("owner", "ocean")
    ]


@pytest.mark.parametrize(
    ("rule", "options", "expected"),
    [
        ("", "-c1 -w g1", 1),
        ("", "-c1 --mem=3G -w g1", 1),
        ("", "-c1 --mem=8G -w g1", 4),
        ("", "-n1 --mem=0 -w g1", 16),
        ("", "-c1 --gres=gpu:2 -w g1", 16),
        ("", "-c1 --gres=gpu:2 -w g2", 8),
        ("", "-N2 --mem=16G", 10),
        ("sum", "-c2 --mem=8G --gres=gpu:a100:2", 23),
        ("sum", "-c2 --mem=8G --gres=gpu:t4:2", 9),
        ("max", "-c2 --mem=8G --gres=gpu:t4:2", 6),
        ("max", "-c2 --mem=16G", 4),
    ],
)
def test_the_ledger_fair_share_and_sacct_follow_the_rule(site, api, rule, options, expected):
    if rule:
        site.apply(queues=[{"name": "g", "billing": rule, "billing_weights": WEIGHTS}])
    site.apply(projects=[{"name": "ocean", "core_hours": 1000}])
    options = f"-p g -t 120 {options}"
    quoted = quote(api, options)
    assert quoted == 2 * expected or ("-N2" in options and quoted > 2 * expected)
    job = site.submit(options)
    assert site.states(job) == ["running"]
    assert (billing(job), cores().reserved) == (expected, 2 * HOUR * expected)
    site.apply(queues=[{"name": "g", "billing": "sum", "billing_weights": {"cores": 99}}])
    site.stop_scheduler()
    site.advance(HOUR)
    site.end(job)
    assert [each.core_seconds for each in Charge.objects.all()] == [expected * HOUR]
    assert usage(site) == pytest.approx(expected * HOUR, rel=0.01)


def test_memory_that_a_job_did_not_ask_for_is_no_share_of_the_node(site):
    site.apply(defaults={"mem": "16GB"})
    job = site.submit("-p g -c1 -t 5")
    assert (site.states(job), billing(job)) == (["running"], 1)


def test_a_job_goes_to_the_nodes_that_its_balance_covers_or_says_why_it_waits(site):
    site.apply(projects=[{"name": "ocean", "core_hours": 5}])
    cheap, waiting = (site.submit("-p g -c1 --gres=gpu:1 -t 60") for _ in range(2))
    assert site.states(cheap, waiting) == ["running", "queued"]
    assert site.job(cheap).attempts.get().node_name == "g2"
    site.update_estimates()
    assert site.job(waiting).wait_code == "allocation"


def test_a_fractional_rate_adds_up_over_days(site):
    site.apply(site={"billing": "sum", "billing_weights": {"cores": 1 / 7}})
    job = site.submit("-p g -c1 -t 5-0")
    site.advance(4 * DAY + 3, step=DAY)
    site.end(job)
    charged = [each.core_seconds for each in Charge.objects.all()]
    assert sum(charged) == site.job(job).core_seconds == round((4 * DAY + 3) / 7)


@pytest.mark.parametrize("seed", range(3))
def test_no_job_costs_more_than_its_quote_or_than_the_balance(site, api, seed):
    dice = random.Random(seed)
    rule = ("node_share", "sum", "max")[seed]
    site.apply(site={"billing": rule, "billing_weights": WEIGHTS if seed else {}})
    site.apply(projects=[{"name": "ocean", "core_hours": 60}])
    for _ in range(15):
        shape = dice.choice(("-c1", "-c6", "-n5", "-N2", "-N2 -n7", "-n20"))
        memory = dice.choice(("", "--mem=0", "--mem=11G", "--mem-per-cpu=3G", "--exclusive"))
        options = f"-p g -t 60 {shape} {memory} {dice.choice(('', '--gres=gpu:1', '--gpus=2'))}"
        if quoted := quote(api, options):
            job = site.submit(options)
            if site.states(job) == ["running"]:
                assert site.job(job).attempts.get().billing <= quoted + 1e-6, options
                assert cores().reserved <= 60 * HOUR, options
                if dice.random() < 0.7:
                    site.end(job)


@pytest.mark.parametrize(
    "keys",
    [
        {"billing_weights": {"gpus": 2}},
        {"billing": "most"},
        {"billing": "sum", "billing_weights": {"gpu": 2}},
        {"billing": "sum", "billing_weights": {"gpus": -1}},
        {"billing": "sum", "billing_weights": {"gpus": float("nan")}},
        {"fair_share_half_life": "0:10:00"},
    ],
)
def test_a_setting_that_could_not_act_is_refused(loop, keys):
    with pytest.raises(SiteFileError, match=list(keys)[-1]):
        loop.apply(site=keys)


def test_a_new_half_life_applies_to_past_use(loop):
    job = loop.submit("-c1 -t 120")
    loop.advance(HOUR)
    loop.end(job)
    loop.advance(14 * DAY - HOUR / 2)
    for hours, left in ((168, 1 / 4), (336, 1 / 2), (48, 1 / 128), (0, 1)):
        loop.apply(site={"fair_share_half_life": f"{hours}:00:00"})
        assert usage(loop) == pytest.approx(left * HOUR, rel=0.001)


@pytest.mark.parametrize(
    ("keys", "first"),
    [
        ({}, "old"),
        ({"age_ceiling": "24:00:00"}, "new"),
        ({"age_ceiling": "24:00:00", "size_points": -100_000}, "old"),
        ({"size_points": 100_000}, "new"),
    ],
)
def test_the_order_of_starts_and_sprio_follow_the_ceiling_and_the_size(site, keys, first):
    running = site.submit("-p g -w g1 -c16 -t 30-0")
    assert site.states(running) == ["running"]
    jobs = {"old": site.submit("-p g -w g1 -c9 -t 5 --nice=100")}
    site.advance(5 * DAY, step=DAY)
    jobs["new"] = site.submit("-p g -w g1 -c16 -t 5")
    site.apply(site=keys)
    site.advance(DAY)
    site.update_estimates()
    rows = [line.split() for line in command("owner", "sprio -h -o '%i %Y %A'").splitlines()]
    assert max(rows, key=lambda row: int(row[1]))[0] == str(jobs[first])
    assert max(int(row[2]) for row in rows) == (143 if "age_ceiling" in keys else 857)
    site.end(running)
    assert [name for name, job in jobs.items() if site.states(job) == ["running"]] == [first]


def test_under_a_ceiling_a_lowered_job_stays_behind_a_later_one_like_it(site):
    site.apply(site={"age_ceiling": "24:00:00"})
    running = site.submit("-p g -w g1 -c16 -t 30-0")
    assert site.states(running) == ["running"]
    lowered = site.submit("-p g -w g1 -c16 -t 5 --nice=10")
    site.advance(DAY)
    later = site.submit("-p g -w g1 -c16 -t 5")
    site.advance(DAY)
    site.end(running)
    assert site.states(lowered, later) == ["queued", "running"]


def test_a_job_that_names_no_project_gets_its_owners_default(loop):
    default = [{"name": "owner", "default_project": "ice"}]
    with pytest.raises(SiteFileError, match="owner is not a member of ice"):
        loop.apply(users=default, projects=[{"name": "ice"}])
    loop.apply(users=default, projects=[{"name": "ice", "members": ["owner"]}])
    jobs = [loop.submit(options) for options in ("-t 5", "-t 5 -A ocean")]
    Membership.objects.get(project__name="ice").delete()
    jobs.append(loop.submit("-t 5"))
    assert [loop.job(job).project.name for job in jobs] == ["ice", "ocean", "ocean"]


def test_the_guide_says_how_each_queue_charges(site, as_):
    site.apply(queues=[{"name": "g", "billing": "max", "billing_weights": WEIGHTS}])
    page = as_("owner").get("/using/").text
    assert "In g, a job pays for the largest of: 0.5 for each core, 0.25 for each GB" in page
    assert "a job pays for its largest share of each node" in page


def test_the_keys_are_exported_and_can_be_applied_again(site):
    charging = {"billing": "max", "billing_weights": WEIGHTS}
    keys = {"size_points": -5, "age_ceiling": "48:00:00", "fair_share_half_life": "00:00:00"}
    site.apply(
        site=keys | charging,
        queues=[{"name": "g", "billing": "sum"}],
        users=[{"name": "owner", "default_project": "ocean"}],
    )
    exported = tomllib.loads(exporting.export())
    assert exported["site"].items() >= (keys | charging).items()
    assert exported["queues"][-1]["billing"] == "sum"
    assert "ocean" in [user.get("default_project") for user in exported["users"]]
    site.apply(**exported)
    assert tomllib.loads(exporting.export()) == exported


def test_a_replay_charges_what_the_ledger_did(site):
    job = site.submit("-p g -c1 --gres=gpu:2 -t 120")
    site.advance(HOUR)
    site.end(job)
    settings, owner = history.present_settings(), Owner("owner", "ocean")
    [admitted] = history.admit(history.read(30, 10), settings)
    arrival = Arrival(0, owner, admitted.request, 2 * HOUR, HOUR)
    simulation = Simulation(settings.config.cluster, [arrival])
    simulation.run()
    assert simulation.budgets.spent[owner] == Charge.objects.get().core_seconds == 16 * HOUR
