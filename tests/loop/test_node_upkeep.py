"""Nodes that resume when their check passes, and that reboot when idle. No command is run here."""

import pytest

from nodes.models import Node
from tests.portal.test_console import act
from tests.support.history import command

FAILURE = "the health check exited with status 1: fan stopped"


def sent(loop, kind):
    loop.run_until_idle()
    return [message for message in loop.node("n01").received if message["type"] == kind]


def passes_check(loop):
    loop.node("n01").report("well", id=sent(loop, "check")[-1]["id"])
    loop.run_until_idle()


@pytest.fixture
def sick(loop):
    loop.apply(site={"health_check": "true"})
    passes_check(loop)
    loop.node("n01").report("unwell", drain=FAILURE)
    job = loop.submit("-t 10")
    assert loop.states(job) == ["queued"]
    return job


@pytest.mark.parametrize("new_leader", [False, True])
def test_a_node_resumes_when_its_check_passes_again(loop, sick, new_leader):
    passes_check(loop)  # A late answer to the check from before the failure.
    assert Node.objects.get().drained
    if new_leader:
        loop.stop_scheduler()
    loop.advance(301, 60)
    passes_check(loop)
    assert loop.states(sick) == ["running"]
    assert Node.objects.get().comment == ""


@pytest.mark.parametrize("cause", ["admin", "file", "another fault", "setting"])
def test_it_stays_drained_if_anything_else_wants_that(loop, sick, cause):
    loop.advance(301, 60)
    if cause == "admin":
        command("boss", "scontrol update NodeName=n01 State=DRAIN")
    elif cause == "file":
        loop.apply(nodes=[{"name": "n01", "drained": True}])
    elif cause == "another fault":
        loop.node("n01").report("unwell", drain="the epilog exited with status 1")
    else:
        loop.apply(site={"health_check_resumes": False})
    for _ in range(2):
        passes_check(loop)
        loop.advance(301, 60)
    assert loop.states(sick) == ["queued"]


def test_only_an_admin_reboots_and_only_by_the_sites_command(loop, api):
    with pytest.raises(AssertionError, match="no command that reboots"):
        command("boss", "scontrol reboot ALL")
    loop.apply(site={"reboot": "true"})
    for user, line in (("lead", "reboot n01"), ("boss", "reboot"), ("boss", "reboot n0[1-2]")):
        with pytest.raises(AssertionError, match=r"only an admin|give one list|Invalid node"):
            command(user, f"scontrol {line}")
    assert api("post", "nodes/reboot/", {"nodes": "n01"}, user="lead").status_code == 403
    assert not sent(loop, "reboot")
    assert api("post", "nodes/reboot/", {"nodes": "n01"}).status_code == 204
    assert [message["command"] for message in sent(loop, "reboot")] == ["true"]


@pytest.mark.parametrize("asap", ["", "ASAP"])
def test_a_node_reboots_once_it_is_idle_and_then_takes_jobs(loop, asap):
    loop.apply(site={"reboot": "true"})
    first = loop.submit("-t 10")
    loop.run_until_idle()
    command("boss", f"scontrol reboot {asap} Reason=kernel n01")
    second = loop.submit("-t 5")
    assert loop.states(second) == ["queued" if asap else "running"]
    loop.advance(301)
    assert not sent(loop, "reboot")
    large = loop.submit("-c 4 -t 10")
    loop.end(first)
    assert len(sent(loop, "reboot")) == 1
    assert "rebooting: kernel" in command("lead", "sinfo -R")
    loop.stop_scheduler()
    assert loop.states(large) == ["queued"]
    count = len(sent(loop, "reboot"))
    loop.node("n01").reboot()
    assert "running" in loop.states(second, large)
    loop.advance(3600, 600)
    assert (len(sent(loop, "reboot")), Node.objects.get().problem) == (count, "")


@pytest.mark.parametrize(
    ("outcome", "comment"),
    [("fails", "It was denied"), ("hangs", "It did not reboot within 30 minutes"), ("", "disk")],
)
def test_a_node_is_drained_if_its_reboot_fails_or_the_admin_said_so(loop, outcome, comment):
    loop.apply(site={"reboot": "true"})
    command("boss", "scontrol reboot NextState=DOWN Reason=disk ALL")
    assert sent(loop, "reboot")
    if outcome == "fails":
        loop.node("n01").report("reboot_failed", reason="it was denied")
    elif not outcome:
        loop.node("n01").reboot()
    loop.advance(1900, 100)
    node = Node.objects.get()
    assert (node.drained, node.comment, node.reboot) == (True, comment, {})


def test_a_reboot_can_be_withdrawn(loop, as_):
    loop.apply(site={"reboot": "true"})
    first = loop.submit("-t 10")
    loop.run_until_idle()
    node = Node.objects.get()
    act(as_("boss"), "reboot_when_idle", node, confirmed=node.pk)
    second = loop.submit("-t 5")
    assert loop.states(second) == ["queued"]
    command("boss", "scontrol cancel_reboot n01")
    loop.advance(700)
    assert loop.job(second).started_at
    assert loop.job(first).ended_at
    assert not sent(loop, "reboot")
