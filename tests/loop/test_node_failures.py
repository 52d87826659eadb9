"""What becomes of running jobs when a node goes silent or reboots, or the scheduler is replaced."""

from datetime import timedelta

import pytest

from scheduling.models import Charge


@pytest.fixture
def grace(loop):
    """The seconds for which a node may be silent. The site gets a second node."""
    loop.apply(nodes=[{"name": "n02", "local": True, "cpus": 4, "mem": "8GB"}])
    loop.run_until_idle()
    return loop.scheduler.config.site.node_grace_seconds


def causes(loop, job):
    """How each of the job's attempts ended. One that is running has no cause."""
    return list(loop.job(job).attempts.order_by("pk").values_list("cause", flat=True))


def test_a_reboot_loses_the_runs_and_only_rerunnable_jobs_start_again(loop):
    again, once = loop.submit("-t 60"), loop.submit("-t 60 --no-requeue")
    loop.advance(600)
    loop.node("n01").reboot()
    assert loop.states(again, once) == ["running", "failed"]
    assert (causes(loop, again), causes(loop, once)) == (["lost", ""], ["lost"])
    assert "it was restarted" in loop.job(once).reason


@pytest.mark.parametrize("scheduler_is_replaced", [False, True])
def test_an_end_during_a_short_silence_is_recorded_with_its_own_time(
    loop, grace, scheduler_is_replaced
):
    job, began = loop.submit("-w n01 -t 600"), loop.now
    loop.advance(60)
    loop.node("n01").go_silent()
    loop.end(job)
    if scheduler_is_replaced:
        loop.stop_scheduler()
    loop.advance(grace - 1)
    assert loop.states(job) == ["running"]
    loop.node("n01").reconnect()
    assert loop.states(job) == ["completed"]
    assert loop.job(job).attempts.get().ended_at == began + timedelta(seconds=60)
    assert [charge.core_seconds for charge in Charge.objects.all()] == [60]
    assert loop.node("n01").results == {}


def test_after_a_long_silence_the_job_moves_and_its_old_run_is_killed(loop, grace):
    job = loop.submit("-t 600")
    loop.run_until_idle()
    [old] = loop.runs(job)
    old.node.go_silent()
    loop.advance(grace + 1)
    assert causes(loop, job) == ["lost", ""]
    old.node.reconnect()
    assert loop.states(job) == ["running"]
    [new] = loop.runs(job)
    assert new.node is not old.node and old.node.runs == {}


def test_a_job_on_two_nodes_is_stopped_on_both_when_one_reboots(loop, grace):
    job = loop.submit("-N 2 -t 60 --no-requeue")
    loop.advance(60)
    assert (loop.states(job), len(loop.links.runs)) == (["running"], 2)
    loop.node("n02").reboot()
    assert (loop.states(job), loop.links.runs) == (["failed"], [])
