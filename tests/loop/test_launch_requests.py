"""What is sent to start jobs that are large, many, or on many nodes, and in what order."""

import pytest

from nodes.agent.protocol import encode
from scheduling.loop import job_errors, launcher, payloads
from scheduling.models import Payload
from tests.support.history import command

LARGE_SCRIPT = "#!/bin/sh\n" + "#" * payloads.MAX_SMALL_BYTES


def submit_large(loop, options, user="owner", **fields):
    job = loop.submit(f"{options} --mem=1M", user)
    Payload.objects.filter(job=job).update(**(fields or {"script": LARGE_SCRIPT}))
    return job


def received(node, kind):
    return [message for message in node.received if message["type"] == kind]


def fetch_all(loop, *nodes):
    """Ask for each request's payload, as agents do that have none, and run until idle."""
    loop.run_until_idle()
    for node in nodes:
        node.ignored_types = {"payload"}
        for run in node.runs.values():
            node.report("fetch", key=run.request["payload_key"])
    loop.run_until_idle()


def jobs_sent(node):
    return [int(message["key"].split(".")[0]) for message in received(node, "payload")]


def add_nodes(loop, count, **settings):
    names = [f"m{number}" for number in range(count)]
    loop.apply(
        nodes=[{"name": name, "local": True, "cpus": 1, "mem": "1GB", **settings} for name in names]
    )
    return [loop.node(name) for name in names]


@pytest.mark.parametrize(
    "fields",
    [
        {"script": LARGE_SCRIPT},
        {"launch_json": '{"arguments": [], "environment": {"A": "%s"}}' % ("a" * 70_000)},
    ],
    ids=["script", "environment"],
)
def test_a_large_payload_is_sent_once_for_all_of_an_arrays_tasks(loop, fields):
    job, node = submit_large(loop, "-a 1-4", **fields), loop.node("n01")
    fetch_all(loop, node)
    node.report("fetched")
    loop.run_until_idle()
    assert len(node.runs) == 4 and jobs_sent(node) == [job]
    assert all(len(encode(start)) < 10_000 for start in received(node, "start"))


def test_a_link_carries_one_payload_at_a_time_for_the_owners_in_rotation(loop):
    first, *others = (submit_large(loop, "") for _ in range(3))
    bystander, node = submit_large(loop, "", "lead"), loop.node("n01")
    fetch_all(loop, node)
    for count in range(1, 5):
        assert len(jobs_sent(node)) == count
        node.report("fetched")
        loop.run_until_idle()
    assert {*jobs_sent(node)[:2]} == {first, bystander} and jobs_sent(node)[2:] == others


def test_few_links_carry_a_payload_at_once_and_a_broken_one_makes_room(loop, monkeypatch):
    monkeypatch.setattr(payloads, "MAX_TRANSFERS", 2)
    nodes = add_nodes(loop, 3)
    submit_large(loop, "-a 1-3 -x n01")
    fetch_all(loop, *nodes)
    assert [len(jobs_sent(node)) for node in nodes] == [1, 1, 0]
    nodes[0].reconnect()
    fetch_all(loop, nodes[0])
    assert [len(jobs_sent(node)) for node in nodes] == [1, 1, 1]
    nodes[2].report("fetched")
    loop.run_until_idle()
    assert [len(jobs_sent(node)) for node in nodes] == [2, 1, 1]


def test_a_node_gets_no_payload_of_a_job_that_is_not_on_it(loop):
    (other,) = add_nodes(loop, 1)
    job = submit_large(loop, "-w n01")
    loop.run_until_idle()
    other.report("fetch", key=loop.runs(job)[0].request["payload_key"])
    loop.run_until_idle()
    assert not jobs_sent(other)


def test_a_large_payload_that_cannot_be_read_sets_its_job_aside(loop):
    job = submit_large(loop, "-a 1-2", script=LARGE_SCRIPT, launch_json="nope")
    fetch_all(loop, loop.node("n01"))
    assert loop.states(job) == ["held"] and job_errors.jobs_set_aside() == [job]
    assert not loop.links.runs


def run_one_pass(loop):
    loop.scheduler.receive_messages()
    loop.scheduler.run_pass()


def test_a_job_on_many_nodes_does_not_hold_up_another_users_start(loop, monkeypatch):
    monkeypatch.setattr(launcher, "WORK_PER_PASS", 2 * launcher.REQUEST_COST)
    add_nodes(loop, 6)
    loop.run_until_idle()
    wide, small = loop.submit("-N 6 -x n01 --mem=1M"), loop.submit("-w n01", "lead")
    run_one_pass(loop)
    assert len(loop.links.runs) == 2 and loop.node("n01").runs
    assert loop.states(wide, small) == ["running", "running"]


@pytest.mark.parametrize("event", ["scancel", "qdel -W force", "failure", "reboot", "new leader"])
def test_requests_that_wait_to_be_built_follow_what_happens_meanwhile(loop, monkeypatch, event):
    monkeypatch.setattr(launcher, "WORK_PER_PASS", 1)
    nodes = add_nodes(loop, 4)
    loop.run_until_idle()
    job = loop.submit("-N 4 -x n01 --mem=1M --no-requeue")
    run_one_pass(loop)
    (run,) = loop.links.runs
    if event == "failure":
        run.end("launch", message="no", final=True)
    elif event == "reboot":
        next(node for node in reversed(nodes) if not node.runs).reboot()
    elif event == "new leader":
        loop.stop_scheduler()
        loop.end(job)
    else:
        command("boss", f"{event} {job}")
    expected = {"failure": "failed", "reboot": "failed", "new leader": "completed"}
    assert loop.states(job) == [expected.get(event, "cancelled")] and not loop.links.runs
    assert not any(each.strays for each in loop.scheduler.node_manager.connections.values())


def test_each_node_of_a_job_is_told_once_to_stop(loop):
    nodes = add_nodes(loop, 6)
    job = loop.submit("-N 6 -x n01 --mem=1M")
    loop.run_until_idle()
    loop.end(job)
    assert sum(len(received(node, "stop")) for node in nodes) == 5
