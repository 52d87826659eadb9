"""When the jobs of a node that does not answer are given up: fence commands, and large outages."""

import time

import pytest

from nodes.models import Node
from tests.support.commands import Commands

GRACE_SECONDS = 60
LOST = "Lost on the node n01: it stopped answering"


@pytest.fixture
def job(loop):
    """A job that runs on n01, and may not run again."""
    loop.apply(site={"node_grace": "00:01:00"})
    job_id = loop.submit("-w n01 --no-requeue")
    assert loop.states(job_id) == ["running"]
    return job_id


def run_until(loop, condition):
    """The fence command is a real process, so real time must pass while the clock stands still."""
    for _ in range(6000):
        loop.run_until_idle()
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("gave up waiting for the fence command")


def test_a_job_is_given_up_only_once_its_node_is_fenced(loop, job, tmp_path):
    log, release = tmp_path / "fenced", tmp_path / "release"
    fence = f"echo $FAIRWAY_NODE $FAIRWAY_HOME >> {log}; until [ -e {release} ]; do sleep .01; done"
    loop.apply(site={"fence": fence})
    loop.node("n01").go_silent()
    try:
        loop.advance(GRACE_SECONDS + 1)
        run_until(loop, log.exists)
        assert loop.states(job) == ["running"]
    finally:
        release.touch()
    run_until(loop, lambda: loop.job(job).state == "failed")
    assert LOST in Commands("owner", loop)(f"tracejob -w 999 {job}")
    assert log.read_text() == "n01\n"  # Without Fairway's own variables, which hold passwords.


def test_a_job_is_kept_if_the_fence_command_fails(loop, job, tmp_path):
    log = tmp_path / "fenced"
    loop.apply(site={"fence": f"echo $FAIRWAY_NODE >> {log}; exit 1"})
    loop.node("n01").go_silent()
    loop.advance(GRACE_SECONDS + 1)
    run_until(loop, lambda: "fence command failed" in Node.objects.get(name="n01").last_error)
    assert loop.states(job) == ["running"]
    loop.node("n01").reconnect()
    loop.end(job)
    assert (loop.states(job), log.read_text()) == (["completed"], "n01\n")


def test_no_job_is_given_up_while_most_of_a_large_site_is_silent(loop, job, caplog):
    others = [f"m{number}" for number in range(7)]
    loop.apply(nodes=[{"name": name, "local": True, "cpus": 1} for name in others])
    loop.run_until_idle()
    for name in ("n01", *others):
        loop.node(name).go_silent()
    loop.advance(10 * GRACE_SECONDS, step=GRACE_SECONDS)
    assert loop.states(job) == ["running"]
    assert "8 of 8 nodes are silent" in caplog.text
    Commands("boss", loop)("scontrol update NodeName=n01 State=DRAIN Reason=burnt")
    assert loop.states(job) == ["failed"]
