"""The loop goes on at once after a plan that was cut short, and no job loses by the cut."""

import pytest

from scheduling.accounting import fair_share
from scheduling.loop import dispatcher
from scheduling.models import Attempt
from scheduling.planner import slicing
from tests.support.history import command


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(slicing, "MAX_STARTS", 1)
    monkeypatch.setattr(slicing, "MAX_WORK", 20)


def test_an_array_starts_over_several_passes(loop):
    loop.run_until_idle()
    job = loop.submit("--array=1-9")
    loop.scheduler.run_pass()
    assert len(loop.runs(job)) == 1
    assert loop.scheduler.seconds_until_next_pass() == 0
    loop.run_until_idle()
    assert len(loop.runs(job)) == 4


def test_an_immediate_job_is_cancelled_only_after_the_planner_has_reached_it(loop):
    loop.submit("-t 60")
    loop.run_until_idle()
    for minutes in range(1, 9):
        loop.submit(f"-c 4 -t 60 --mem {minutes}M")
    now_or_never = "-now y -l h_rt=60"
    array = loop.submit(f"{now_or_never} -t 1-2", prefix="#$")
    fits, too_late = (loop.submit(now_or_never, prefix="#$") for _ in range(2))
    assert loop.states(fits, too_late) == ["running", "cancelled"]
    assert len(loop.runs(array)) == 2


def test_many_preemptions_are_carried_out_over_several_passes(loop, monkeypatch):
    monkeypatch.setattr(dispatcher, "PREEMPTIONS_PER_PASS", 3)
    low = {"name": "cpu", "preemption": "suspend", "preemption_grace": "00:00:00"}
    loop.apply(queues=[low, {"name": "urgent", "urgent": True}])
    loop.submit("--array=1-4 --mem 1G")
    loop.run_until_idle()
    urgent = loop.submit("-p urgent -c 4 --mem 1G")
    loop.scheduler.run_pass()
    assert Attempt.objects.filter(preempted=True).count() == 3
    assert loop.states(urgent) == ["running"]


def test_fair_share_is_the_same_when_it_is_read_over_several_passes(loop, monkeypatch):
    charged = loop.submit("")
    loop.advance(60)
    loop.end(charged)
    loop.submit("--array=1-4", "lead")
    loop.submit("-c 4")
    loop.advance(60)
    backlog = loop.scheduler.dispatcher.backlog
    factors = backlog.factors
    monkeypatch.setattr(fair_share, "ATTEMPTS_PER_STEP", 1)
    monkeypatch.setattr(fair_share, "ROWS_PER_STEP", 1)
    loop.scheduler.accounting.invalidate()
    loop.scheduler.run_pass()
    assert backlog.factors is factors
    loop.run_until_idle()
    assert backlog.factors is not factors
    assert backlog.factors == factors


def test_a_raised_priority_overtakes_only_the_owners_lesser_jobs(loop):
    loop.submit("-c 4")
    jobs = {}
    for name, nice, user in [
        ("other", 0, "lead"),
        ("plain", 0, "owner"),
        ("raised", -10, "owner"),
        ("also raised", -10, "owner"),
        ("highest", -2_000_000_000, "owner"),
        ("between", -300, "owner"),
    ]:
        jobs[loop.submit(f"--nice={nice}", user)] = name
        loop.advance(1)
    waiting = [job for _, job in loop.scheduler.dispatcher.backlog.by_job.values()]
    order = [jobs[pending.job] for pending in sorted(waiting)]
    assert order == ["other", "highest", "between", "raised", "also raised", "plain"]


def test_a_long_host_list_is_stored_as_a_range_and_is_obeyed(loop):
    loop.apply(nodes=[{"name": "n100001", "local": True, "cpus": 4, "mem": "8GB"}])
    avoiding, choosing = loop.submit("-x n[01-100000]"), loop.submit("-N 1 -w n[02-100001]")
    loop.run_until_idle()
    for job in map(loop.job, (avoiding, choosing)):
        assert job.attempts.get().node_names == ["n100001"]
        assert len(job.spec_json) < 1000
    assert "ExcNodeList=n[01-100000]" in command("owner", f"scontrol show job {avoiding}")
