"""The components of a heterogeneous job start together, and whatever befalls one befalls all."""

import pytest

from scheduling.core.errors import RequestError
from scheduling.models import Charge, ForecastCache


@pytest.fixture
def loop(loop):
    """Two nodes of four cores."""
    loop.apply(nodes=[{"name": n, "local": True, "cpus": 4, "mem": "8GB"} for n in ("n01", "n02")])
    loop.run_until_idle()
    return loop


def submit(loop, *components):
    """Return the ids of the components."""
    leader = loop.submit("\n#SBATCH hetjob\n#SBATCH ".join(components))
    return range(leader, leader + len(components))


def reasons(loop, jobs):
    loop.update_estimates()
    return {(loop.job(job).wait_code, loop.job(job).why) for job in jobs}


def causes(loop, job):
    return list(loop.job(job).attempts.order_by("pk").values_list("cause", flat=True))


def test_it_waits_whole_with_a_protected_start_and_short_jobs_pass_it(loop):
    blocker = loop.submit("-w n02 -c 4 -t 60")
    loop.run_until_idle()
    jobs = submit(loop, "-w n01 -c 4 -t 30", "-w n02 -c 2")
    long, short = loop.submit("-t 90"), loop.submit("-t 50")
    assert loop.states(*jobs, long, short) == ["queued", "queued", "queued", "running"]
    [(code, text)] = reasons(loop, jobs)
    assert (code, text.startswith("Component ")) == ("resources", True)
    protected = {each["job"]: each["at"] for each in ForecastCache.objects.get().protected}
    assert protected[jobs[0]] == protected[jobs[1]]
    loop.advance(3600)
    assert loop.states(blocker, *jobs) == ["failed", "running", "running"]
    assert len({loop.job(job).attempts.get().dispatched_at for job in jobs}) == 1


def test_a_stream_of_small_jobs_does_not_starve_it(loop):
    loop.submit("-t 10")
    loop.run_until_idle()
    jobs = submit(loop, "-c 4 -t 30", "-c 4")
    for _ in range(4):
        loop.submit("-t 10")
        loop.advance(180)
    assert loop.states(*jobs) == ["running", "running"]


def test_components_that_each_fit_wait_until_they_fit_together(loop):
    loop.submit("-c 4 -t 60")
    loop.run_until_idle()
    jobs = submit(loop, "-c 3 -t 10", "-c 3")
    assert reasons(loop, jobs) == {("resources", "Waiting for room for all its components at once")}


def test_a_flexible_component_leaves_room_for_the_others(loop):
    jobs = submit(loop, "-c 1", "-c 2", "-c 3", "-c 2 -w n01")
    assert set(loop.states(*jobs)) == {"running"}


def test_one_that_the_remaining_nodes_cannot_hold_blocks_nobody(loop):
    loop.apply(nodes=[{"name": "n02", "drained": True}])
    jobs, later = submit(loop, "-c 3", "-c 3"), loop.submit("-c 4")
    assert loop.states(*jobs, later) == ["queued", "queued", "running"]
    assert {code for code, _ in reasons(loop, jobs)} == {"unavailable"}


@pytest.mark.parametrize(
    ("limit", "code"), [({"cores": 4}, "core_limit"), ({"running_jobs": 2}, "job_limit")]
)
def test_limits_count_all_components(loop, limit, code):
    loop.apply(limits=[{"name": "few", **limit}])
    with pytest.raises(RequestError, match="components together are over the limit"):
        submit(loop, "-c 2", "-c 2", "-c 2")
    first = loop.submit("-c 1")
    jobs = submit(loop, "-c 2", "-c 2")
    assert {code for code, _ in reasons(loop, jobs)} == {code}
    loop.end(first)
    assert loop.states(*jobs) == ["running", "running"]


@pytest.mark.parametrize(("status", "state"), [(0, "completed"), (3, "failed")])
def test_the_end_of_the_script_ends_all_and_each_is_charged_once(loop, status, state):
    jobs = submit(loop, "-c 1 -t 60", "-N 2 -n 2 -c 2")
    loop.advance(100)
    loop.end(jobs[0], exit_code=status)
    assert loop.states(*jobs) == [state, state]
    charges = sorted(Charge.objects.values_list("job", "core_seconds"))
    assert (charges, loop.links.runs) == ([(jobs[0], 100), (jobs[1], 400)], [])


@pytest.mark.parametrize("cause", ["memory", "walltime"])
def test_the_end_of_a_later_component_ends_the_script(loop, cause):
    jobs = submit(loop, "-t 60", "-c 1")
    loop.run_until_idle()
    loop.end(jobs[1], cause=cause, signal=9)
    assert loop.states(*jobs) == ["failed", "failed"]
    assert f"Ended with the component {jobs[0]}+1: Killed" in loop.job(jobs[0]).reason


@pytest.mark.parametrize("scheduler_is_replaced", [False, True])
@pytest.mark.parametrize("node", ["n01", "n02"])
@pytest.mark.parametrize(("option", "state"), [("", "running"), ("--no-requeue", "failed")])
def test_a_lost_node_requeues_or_fails_all(loop, node, option, state, scheduler_is_replaced):
    jobs = submit(loop, f"-w n01 {option}", "-w n02")
    loop.advance(60)
    if scheduler_is_replaced:
        loop.stop_scheduler()
    loop.node(node).reboot()
    assert loop.states(*jobs) == [state, state]
    assert {len(causes(loop, job)) for job in jobs} == {2 if state == "running" else 1}


def test_the_script_waits_for_every_prolog_and_a_failed_one_costs_no_run(loop):
    loop.node("n02").ignored_types.add("start")
    jobs = submit(loop, "-w n01 --no-requeue", "-w n02")
    loop.run_until_idle()
    assert loop.runs(jobs[0])[0].started_at is None
    loop.node("n02").ignored_types.clear()
    attempt = loop.job(jobs[1]).attempts.get().pk
    loop.node("n02").report("ended", attempt=attempt, cause="node", message="the prolog failed")
    assert loop.states(*jobs) == ["running", "running"]
    assert [causes(loop, job) for job in jobs] == [["requeue", ""], ["node", ""]]
    assert "SLURM_RESTART_COUNT" not in loop.runs(jobs[0])[0].request["environment"]


def add_queues(loop, preemption):
    loop.apply(queues=[{"name": "low", "preemption": preemption}, {"name": "now", "urgent": True}])


@pytest.mark.parametrize(
    ("mode", "during", "after"),
    [
        ("suspend", "suspended", "running"),
        ("requeue", "queued", "running"),
        ("cancel", "cancelled", "cancelled"),
    ],
)
def test_preempting_one_component_preempts_all(loop, mode, during, after):
    add_queues(loop, mode)
    jobs = submit(loop, "-w n01 -c 4 --mem=1G -t 600", "-w n02 -c 4 -p low")
    loop.advance(60)
    urgent = loop.submit("-p now -w n02 -c 4 --mem=1G -t 10")
    loop.advance(300)
    assert loop.states(urgent, *jobs) == ["running", during, during]
    loop.end(urgent)
    assert loop.states(*jobs) == [after, after]


def test_an_urgent_one_preempts_only_if_all_of_it_then_starts(loop):
    add_queues(loop, "requeue")
    low, fixed = loop.submit("-p low -w n01 -c 4 -t 600"), loop.submit("-w n02 -c 4 -t 600")
    loop.run_until_idle()
    jobs = submit(loop, "-p now -c 4 -t 10", "-p now -c 4")
    loop.advance(300)
    assert (loop.states(*jobs), causes(loop, low)) == (["queued", "queued"], [""])
    loop.end(fixed)
    loop.advance(300)
    assert loop.states(*jobs, low) == ["running", "running", "queued"]


def test_an_urgent_component_does_not_carry_an_ordinary_one_forward(loop):
    add_queues(loop, "requeue")
    low = loop.submit("-p low -N 2 -c 4 -t 600")
    loop.run_until_idle()
    jobs = submit(loop, "-p now -t 10", "-c 4")
    loop.advance(300)
    assert loop.states(*jobs, low) == ["queued", "queued", "running"]
