"""Which runs that were given up an order names, for its node to stop first."""

import pytest

from nodes.models import Node
from tests.support.history import command


@pytest.fixture
def sent(loop, monkeypatch):
    """The messages that nodes have had. There are two nodes, and n01 hears only of starts."""
    loop.apply(nodes=[{"name": "n02", "local": True, "cpus": 4, "mem": "8GB"}])
    messages, send, deaf = [], loop.nodes.send, Node.objects.get(name="n01").pk

    def record(node, said):
        messages.extend(said)
        send(node, [each for each in said if node != deaf or each["type"] == "start"])

    monkeypatch.setattr(loop.nodes, "send", record)
    return messages


def order_of(sent, job):
    return next(each for each in reversed(sent) if each.get("number") == job)


def named(sent, job):
    return [each["token"] for each in order_of(sent, job)["predecessors"]]


def lose_n01(loop):
    node = Node.objects.get(name="n01").pk
    loop.settle().nodes.runs = {key: run for key, run in loop.nodes.runs.items() if key[1] != node}
    loop.nodes.say(node, type="down", message="no route", offered_key="")
    loop.wait(loop.scheduler.config.site.node_grace_seconds + 1)


@pytest.mark.parametrize("how", ["lost", "cancelled"])
@pytest.mark.parametrize("dependency", ["afterany:{}", "afternotok:{}", "singleton"])
def test_a_dependant_first_stops_the_run_that_was_given_up(loop, sent, how, dependency):
    first = loop.submit("-J same -w n01 --no-requeue -D /data -o logs/%N.%j")
    second = loop.submit(f"-J same -w n02 -d {dependency.format(first)}")
    assert loop.states(first, second) == ["running", "held"]
    lose_n01(loop) if how == "lost" else command("boss", f"qdel -W force {first}")
    assert loop.states(second) == ["running"]
    old, [predecessor] = order_of(sent, first), order_of(sent, second)["predecessors"]
    assert predecessor["token"] == old["stop_token"]
    assert predecessor["paths"] == {name: old[name] for name in ("workdir", "stdout", "stderr")}


def test_it_is_stopped_once_as_its_own_user_even_through_a_job_that_never_ran(loop, sent):
    first = loop.submit("-w n01 --no-requeue")
    middle = loop.submit(f"-d afterok:{first} --kill-on-invalid-dep=yes")
    lose_n01(loop)
    loop.scheduler = None  # The next has only the database to go by.
    lose_n01(loop)
    unrelated = loop.submit("-w n02")
    last = loop.submit(f"-w n02 -d afterany:{middle}", user="lead")
    assert loop.states(middle, last) == ["cancelled", "running"]
    [predecessor] = order_of(sent, last)["predecessors"]
    assert predecessor["account"] == loop.job(first).account != loop.job(last).account
    later = loop.submit(f"-w n02 -d afterany:{first}")
    loop.settle()
    assert named(sent, unrelated) == named(sent, later) == []


def test_a_task_that_is_given_up_later_is_not_missed(loop, sent):
    first = loop.submit("-a 1-2 -w n01")
    loop.settle()
    tokens = [each["stop_token"] for each in sent if each["type"] == "start"]
    for index, token in enumerate(tokens, 1):
        job = loop.submit(f"-w n02 -d afterany:{first}_{index}")
        command("boss", f"qdel -W force {first}[{index}]")
        loop.settle()
        assert named(sent, job) == [token]


def test_nothing_is_stopped_after_an_end_that_the_node_reported(loop, sent):
    first = loop.submit("-w n01")
    second = loop.submit(f"-w n02 -d afterany:{first}")
    loop.settle().end(first)
    assert named(sent, second) == []
