"""A change to the charge or to priority, made in its one function, reaches all that uses it."""

import dataclasses
import re

import pytest

from portal.api.cluster_guide import CapSerializer
from portal.cluster_guide.queues import UserLimit
from portal.commands.slurm.records import REASON_NAMES
from scheduling.core.limit_types import LIMIT_TYPES, LimitUsage
from scheduling.core.wait_reasons import WaitReason
from scheduling.models import Job, Limit
from scheduling.planner import priority
from scheduling.sitefile.schema import LimitTable
from tests.loop.test_charging import HOUR, by_day, cores
from tests.support.history import command


@pytest.fixture
def _memory_is_charged(loop):
    loop.apply(site={"billing": "sum", "billing_weights": {"mem_gb": 0.5}})


@pytest.mark.usefixtures("_memory_is_charged")
def test_the_preview_the_allocation_and_the_ledger_all_follow_the_charge_formula(loop, api):
    loop.apply(projects=[{"name": "ocean", "core_hours": 10}])
    options = "-c 1 --mem 4G -t 120"
    answer = api("post", "compose/", {"script": f"#!/bin/sh\n#SBATCH {options}\n"}, "owner")
    assert answer.json()["preview"]["core_hours"] == 6
    first, second = loop.submit(options), loop.submit(options)
    assert loop.states(first, second) == ["running", "queued"]
    assert cores().reserved == 6 * HOUR
    loop.advance(HOUR)
    loop.end(first)
    assert (by_day(), loop.job(first).core_seconds) == ({"01-31": 3}, 3 * HOUR)
    assert (loop.states(second), cores().left) == (["running"], HOUR)
    overview = api("get", "overview/?since=2031-01-31&until=2031-01-31").json()
    assert (overview["total"]["core_seconds"], overview["projects"][0]["core_seconds"]) == (
        HOUR,
        3 * HOUR,
    )


@pytest.mark.usefixtures("_memory_is_charged")
def test_a_range_of_slots_and_a_reservation_follow_it_too(loop):
    loop.apply(projects=[{"name": "ocean", "core_hours": 5}])
    job = loop.submit("-pe mpi 1-4 -l h_rt=1:00:00,mem_free=1G,h_vmem=2G", prefix="#$")
    assert (loop.states(job), loop.job(job).attempts.get().ncpus) == (["running"], 2)
    loop.end(job)
    with pytest.raises(AssertionError, match="costs 8 core-hours"):
        command("lead", "scontrol create reservation StartTime=now Duration=60 Nodes=ALL")


def test_the_order_of_starts_and_sprio_follow_the_priority_formula(loop, monkeypatch):
    usual = priority.priority

    def nice_is_a_favour(policy, own_priority=0, **terms):
        return usual(policy, **terms)._replace(own=-own_priority)

    for module in ("scheduling.planner.priority", "scheduling.reports.estimates"):
        monkeypatch.setattr(f"{module}.priority", nice_is_a_favour)
    plain, nice, nicest = (loop.submit(f"-c 4 -t 5 --nice={n}") for n in (0, 50, 100))
    assert loop.states(plain, nice, nicest) == ["queued", "queued", "running"]
    loop.update_estimates()
    shown = dict(line.split() for line in command("owner", "sprio -h -o '%i %Y'").splitlines())
    assert int(shown[str(nice)]) - int(shown[str(plain)]) == 50


def test_a_term_for_size_needs_no_change_outside_the_formula(loop, monkeypatch):
    usual = priority.priority

    def favouring_cores(policy, size=None, **terms):
        return usual(policy, **terms)._replace(queue=100 * size.cores if size else 0)

    for module in ("scheduling.planner.priority", "scheduling.reports.estimates"):
        monkeypatch.setattr(f"{module}.priority", favouring_cores)
    small, medium, large = (loop.submit(f"-c {cores} -t 5") for cores in (1, 2, 4))
    assert loop.states(small, medium, large) == ["queued", "queued", "running"]
    loop.update_estimates()
    shown = dict(line.split() for line in command("owner", "sprio -h -o '%i %Y'").splitlines())
    assert int(shown[str(medium)]) - int(shown[str(small)]) == 100


def test_a_new_charge_formula_leaves_past_entries_and_utilisation_as_they_were(
    loop, api, as_, request
):
    loop.apply(site={"billing": "sum"})
    job = loop.submit("-c 1 --mem 4G -t 120")
    loop.advance(HOUR)
    loop.end(job)
    request.getfixturevalue("_memory_is_charged")
    job = loop.submit("-c 1 --mem 4G -t 120")
    loop.advance(HOUR)
    loop.end(job)
    ledger = as_("lead").get("/projects/ocean/ledger/").text
    assert re.findall(r"(\S+) \xd7 (\d+)<", ledger.replace(">", " ")) == [
        ("01:00:00", "3"),
        ("01:00:00", "1"),
    ]
    overview = api("get", "overview/?since=2031-01-31&until=2031-01-31").json()
    assert overview["total"]["core_seconds"] == 2 * HOUR


@pytest.mark.parametrize("limit_type", LIMIT_TYPES, ids=lambda each: each.name)
def test_each_type_of_limit_can_be_set_and_shown(limit_type):
    assert Limit(**{limit_type.name: 3}).caps == {limit_type: 3}
    assert limit_type.name in LimitTable.model_fields
    assert limit_type.name in {field.name for field in dataclasses.fields(UserLimit)}
    assert limit_type.name in CapSerializer().fields
    assert limit_type.is_named or limit_type.resource in ("", *LimitUsage._fields)


def test_each_wait_reason_can_be_stored_and_has_a_name_in_slurm():
    assert set(WaitReason) <= REASON_NAMES.keys()
    stored = set(WaitReason) - {WaitReason.DEPENDENCY_FAILED}  # That one is read from the task.
    assert max(map(len, stored)) <= Job._meta.get_field("wait_code").max_length
