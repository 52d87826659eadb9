"""Charges fall on the days on which the work ran, and work that the site lost is free."""

from collections import Counter
from datetime import date

import pytest
from django.contrib.auth.models import User

from scheduling.accounting import (
    balances,
    corrections,
    daily_rollups,
    days,
    fair_share,
    project_status,
)
from scheduling.config import cluster_config
from scheduling.models import Allocation, Charge, Mail, Project, Usage
from tests.support.history import command

HOUR, DAY = 3600, 86400


def by_day():
    """Core-hours, in which the ledger and its daily sums must agree."""
    entries, sums = Counter(), Counter()
    for total, model in ((entries, Charge), (sums, Usage)):
        for day, seconds in model.objects.values_list("day", "core_seconds"):
            total[f"{day:%m-%d}"] += seconds
    assert entries == sums
    return {day: seconds / HOUR for day, seconds in entries.items() if seconds}


def cores():
    return project_status.budget_status(Project.objects.get(name="ocean")).cores


def fair_share_use(loop):
    running = loop.scheduler.active_jobs.attempts.values()
    return sum(fair_share.load(cluster_config.current(), running, (), loop.now).usage.values())


@pytest.mark.parametrize("step", [5 * HOUR, 40 * DAY], ids=["as it goes", "after an outage"])
def test_each_day_and_allocation_has_its_part_of_a_long_run(loop, api, step):
    Allocation.objects.update(ends_on=date(2031, 1, 31))
    later = {"core_hours": 2000, "starts_on": "2031-02-01"}
    loop.apply(projects=[{"name": "ocean", "allocations": [later]}])
    job = loop.submit("-c 2 -t 40-0")
    loop.advance(30 * DAY, step)
    february = {f"02-{day:02}": 48 for day in range(1, 29)}
    assert by_day() == {"01-31": 24, **february, "03-01": 48}
    assert (cores().used, cores().reserved) == (29 * 48 * HOUR, 10.5 * 48 * HOUR)
    before = fair_share_use(loop)
    loop.end(job)
    assert by_day() == {"01-31": 24, **february, "03-01": 48, "03-02": 24}
    assert fair_share_use(loop) == pytest.approx(before)
    report = api("get", "projects/ocean/usage/").json()
    assert report["total"] == {"core_seconds": 60 * DAY, "gpu_seconds": 0, "runs": 1}
    assert [month["core_seconds"] / HOUR for month in report["by_month"].values()] == [24, 1344, 72]
    assert sum(report["waits"].values()) == 1
    assert balances.by_project(date(2031, 1, 31))["ocean"][0] == (5000 - 24) * HOUR
    assert command("lead", "sacct -nPX -a -S 2031-01-01 -o CPUTimeRAW").split() == [str(60 * DAY)]
    overview = api("get", "overview/?since=2031-02-01&until=2031-02-28").json()
    assert overview["total"]["core_seconds"] == overview["projects"][0]["core_seconds"] == 56 * DAY


def test_a_day_on_which_an_admin_kept_it_suspended_costs_nothing(loop):
    job = loop.submit("-c 1 -t 10-0")
    loop.advance(6 * HOUR)
    command("boss", f"scontrol suspend {job}")
    loop.advance(2 * DAY, HOUR)
    command("boss", f"scontrol resume {job}")
    loop.advance(7 * HOUR, HOUR)
    loop.end(job)
    assert by_day() == {"01-31": 6, "02-02": 6, "02-03": 1}


def test_days_follow_the_sites_clock_when_it_changes(settings):
    settings.TIME_ZONE = "Europe/Zagreb"
    start = days.midnight(date(2031, 3, 29)) + 23 * HOUR
    parts = days.divide(26 * HOUR + 1, start, start + 26 * HOUR + 1)
    assert [seconds for _, seconds, _ in parts] == [HOUR, 23 * HOUR, 2 * HOUR + 1]


def test_a_run_that_is_lost_is_free_and_its_rerun_is_charged(loop, as_):
    job = loop.submit("-c 2 -t 10-0")
    loop.advance(2 * DAY, 6 * HOUR)
    assert by_day() == {"01-31": 24, "02-01": 48}
    loop.end(job, cause="lost")
    assert (by_day(), fair_share_use(loop)) == ({}, pytest.approx(0, abs=1e-3))
    loop.advance(HOUR)
    loop.end(job)
    assert by_day() == {"02-02": 2}
    assert "The site lost this work" in as_("lead").get("/projects/ocean/statement/").text


def test_what_a_checkpoint_saved_of_a_lost_run_is_charged(loop):
    job = loop.submit("-c 1 -t 10-0 --checkpoint signal")
    loop.advance(DAY, 6 * HOUR)
    [run] = loop.runs(job)
    saved = {"occasion": "periodic", "count": 1, "directory": "/saved/1"}
    run.node.report("checkpoint", attempt=run.attempt_id, at=loop.now.timestamp(), **saved)
    loop.advance(DAY, 6 * HOUR)
    loop.end(job, cause="lost")
    assert by_day() == {"01-31": 12, "02-01": 12}


def test_nothing_is_refunded_twice(loop):
    job = loop.submit("-c 1 -t 10-0")
    loop.advance(DAY, 6 * HOUR)
    corrections.refund(loop.job(job), reason="Slow", author=User.objects.get(username="boss"))
    loop.end(job, cause="lost")
    assert (by_day(), fair_share_use(loop)) == ({}, pytest.approx(0, abs=1e-3))


@pytest.mark.parametrize(("user", "hours"), [("owner", {"01-31": 2}), ("boss", {})])
def test_a_run_that_an_admin_throws_away_is_free(loop, user, hours):
    job = loop.submit("-c 2 -t 10-0")
    loop.advance(HOUR)
    command(user, f"scontrol requeue {job}")
    assert (loop.states(job), by_day()) == (["running"], hours)


def test_the_time_that_it_takes_to_kill_a_job_at_its_walltime_is_free(loop):
    loop.links.overrun_seconds = 10
    loop.submit("-c 2 -t 60")
    loop.advance(2 * HOUR)
    assert by_day() == {"01-31": 2}


def test_a_shorter_walltime_does_not_take_back_what_has_run(loop):
    job = loop.submit("-c 1 -t 5:00:00")
    loop.advance(3 * HOUR)
    command("owner", f"scontrol update JobId={job} TimeLimit=1")
    loop.advance(60)
    assert (loop.states(job), by_day()) == (["failed"], {"01-31": 3})


@pytest.mark.parametrize("cap", ["core_hours", "member_core_hours"])
def test_a_job_with_no_walltime_gets_a_last_day_when_the_hours_run_out(loop, cap):
    def grant(hours):
        loop.apply(
            projects=[{"name": "ocean", cap: {"owner": hours} if "member" in cap else hours}]
        )

    grant(50)
    job = loop.submit("-c 1")
    loop.advance(HOUR)
    with pytest.raises(AssertionError, match="has hours set aside for 25:00:00 at most"):
        command("owner", f"scontrol update JobId={job} TimeLimit=2-0")
    loop.advance(37 * HOUR, HOUR)  # It has been charged 36 hours, and 14 cover no further day.
    assert Mail.objects.get().subject == f"Job {job} will be stopped in a day"
    grant(100)
    loop.advance(2 * DAY, HOUR)
    assert loop.states(job) == ["running"]
    loop.advance(3 * DAY, HOUR)
    assert (loop.states(job), sum(by_day().values())) == (["failed"], 108)


def test_a_days_utilisation_is_of_the_cores_that_the_site_had_then(loop, api):
    loop.submit("-c 4 -t 10-0")
    daily_rollups.update_rollups()
    loop.advance(2 * DAY, DAY)
    loop.apply(nodes=[{"name": "n01", "cpus": 16}])
    daily_rollups.update_rollups()
    loop.advance(2 * DAY, DAY)
    found = api("get", "overview/?since=2031-02-01&until=2031-02-03").json()
    assert [day["utilisation"] for day in found["days"]] == [1, 0.25, 0.25]
