"""A node connects anew while the loop is behind with its messages."""

import pytest

from scheduling.loop import scheduler


@pytest.fixture
def fall_behind(loop, monkeypatch):
    """Have a node's next messages wait for some passes, behind routine ones."""

    def fall_behind(node):
        monkeypatch.setattr(scheduler, "MAX_MESSAGES_PER_PASS", 1)
        for _ in range(3):
            node.report("pong", facts={})

    return fall_behind


def test_nothing_is_launched_on_a_connection_whose_welcome_still_waits(loop, fall_behind):
    loop.run_until_idle()
    node = loop.node("n01")
    fall_behind(node)
    node.go_silent()
    node.reconnect()

    job = loop.submit("-t 60")

    assert loop.states(job) == ["running"]
    assert [message["type"] for message in node.received].count("start") == 1


def test_a_node_is_not_given_up_while_its_welcome_waits(loop, fall_behind):
    job = loop.submit("-t 60 --no-requeue")
    loop.run_until_idle()
    node = loop.node("n01")
    node.go_silent()
    loop.advance(299)
    node.is_silent = False
    fall_behind(node)
    node.reconnect()

    loop.step_clock(2)  # Past the grace time.

    assert loop.states(job) == ["running"]
