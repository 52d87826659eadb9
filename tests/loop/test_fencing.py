"""Which runs that were given up a launch request names, for its node to stop first."""

import pytest

from tests.support.history import command


@pytest.fixture(autouse=True)
def _two_nodes(loop):
    """n01 never stops a run, so the scheduler gets no report of a forced end."""
    loop.apply(nodes=[{"name": "n02", "local": True, "cpus": 4, "mem": "8GB"}])
    loop.node("n01").ignored_types = {"stop"}


def launch_request(loop, job):
    return loop.runs(job)[-1].request


def named(loop, job):
    return [each["token"] for each in launch_request(loop, job)["predecessors"]]


def lose_n01(loop):
    loop.run_until_idle()
    loop.node("n01").go_silent()
    loop.advance(loop.scheduler.config.site.node_grace_seconds + 1)


@pytest.mark.parametrize("how", ["lost", "cancelled"])
@pytest.mark.parametrize("dependency", ["afterany:{}", "afternotok:{}", "singleton"])
def test_a_dependant_first_stops_the_run_that_was_given_up(loop, how, dependency):
    first = loop.submit("-J same -w n01 --no-requeue -D /data -o logs/%N.%j")
    second = loop.submit(f"-J same -w n02 -d {dependency.format(first)}")
    assert loop.states(first, second) == ["running", "held"]
    if how == "lost":
        lose_n01(loop)
    else:
        command("boss", f"qdel -W force {first}")
    assert loop.states(second) == ["running"]
    old, [predecessor] = launch_request(loop, first), launch_request(loop, second)["predecessors"]
    assert predecessor["token"] == old["stop_token"]
    assert predecessor["paths"] == {name: old[name] for name in ("workdir", "stdout", "stderr")}


def test_it_is_stopped_once_as_its_own_user_even_through_a_job_that_never_ran(loop):
    first = loop.submit("-w n01 --no-requeue")
    middle = loop.submit(f"-d afterok:{first} --kill-on-invalid-dep=yes")
    lose_n01(loop)
    loop.stop_scheduler()
    lose_n01(loop)
    unrelated = loop.submit("-w n02")
    last = loop.submit(f"-w n02 -d afterany:{middle}", user="lead")
    assert loop.states(middle, last) == ["cancelled", "running"]
    [predecessor] = launch_request(loop, last)["predecessors"]
    assert predecessor["account"] == loop.job(first).account != loop.job(last).account
    later = loop.submit(f"-w n02 -d afterany:{first}")
    loop.run_until_idle()
    assert named(loop, unrelated) == named(loop, later) == []


def test_a_task_that_is_given_up_later_is_not_missed(loop):
    first = loop.submit("-a 1-2 -w n01")
    loop.run_until_idle()
    tokens = [run.request["stop_token"] for run in loop.runs(first)]
    assert len(tokens) == 2
    for index, token in enumerate(tokens, 1):
        job = loop.submit(f"-w n02 -d afterany:{first}_{index}")
        command("boss", f"qdel -W force {first}[{index}]")
        loop.run_until_idle()
        assert named(loop, job) == [token]


def test_nothing_is_stopped_after_an_end_that_the_node_reported(loop):
    first = loop.submit("-w n01")
    second = loop.submit(f"-w n02 -d afterany:{first}")
    loop.run_until_idle()
    loop.end(first)
    assert named(loop, second) == []


@pytest.mark.parametrize("dependency", ["afterany:{}", "singleton"])
def test_a_job_with_many_dependencies_has_the_same_predecessors(loop, monkeypatch, dependency):
    monkeypatch.setattr("scheduling.loop.fencing.MANY_DEPENDENCIES", 1)
    first = loop.submit("-J same -w n01 --no-requeue")
    second = loop.submit(f"-J same -w n02 -d {dependency.format(first)}")
    lose_n01(loop)
    assert named(loop, second) == [launch_request(loop, first)["stop_token"]]
