"""`fairway node drain`, `resume`, `remove` and `list` beside the scheduler, and their bad input."""

import gc
import sys

import pytest

from portal import cli
from tests.support.commands import Commands


@pytest.fixture
def node(loop, monkeypatch, capsys):
    """Runs `fairway node` in this process and returns its output. A refusal raises SystemExit."""
    # The command changes this variable and the collector's threshold, so both are put back.
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "tests.settings")
    threshold = gc.get_threshold()

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fairway", "node", *arguments])
        cli.main()
        loop.run_until_idle()
        return capsys.readouterr().out

    yield run
    gc.set_threshold(*threshold)


def refusal(node, *arguments):
    with pytest.raises(SystemExit) as raised:
        node(*arguments)
    return raised.value.code


def listed(node):
    return {line.split()[0]: line.split()[1:] for line in node("list").splitlines()}


def local_nodes(*names):
    return [{"name": name, "local": True, "cpus": 1, "mem": "8GB"} for name in names]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("add n[1-", "'n[1-' is not a host"),
        ("add no..name:70000", "is not a host"),
        ("add no..[1-2] --name x", "--name is for one host, and 2 were given"),
        ("add no..name --name a/b", "--name: Use letters"),
        ("add no..name --spool here", "--spool: Give a path that starts with /"),
        ("add no..name --queue bach", "there is no queue bach; did you mean batch?"),
        ("add no..name --queue batch --login-host", "a login host takes no jobs"),
        ("drain node01,nod02", "there is no node nod02; did you mean node02?"),
        ("remove node[01-04]", "there is no node node[03-04]"),
        ("resume n[", "expected nodes such as"),
    ],
)
def test_bad_input_gets_one_message(loop, node, arguments, message):
    loop.apply(nodes=local_nodes("node01", "node02"), queues=[{"name": "batch"}])
    [line] = refusal(node, *arguments.split()).splitlines()
    assert message in line


def test_nodes_are_drained_resumed_and_removed_and_history_stays(loop, node):
    loop.apply(nodes=local_nodes("n1", "n2", "n3"), queues=[{"name": "own", "nodes": ["n3"]}])
    admin = Commands("boss", loop)
    node("remove", "n01")
    wide = loop.submit("-p cpu -N 2 -w n1,n2")
    assert loop.states(wide) == ["running"]
    for name in ("n1", "n2"):
        assert f"jobs are running on {name} ({wide})" in refusal(node, "remove", name)
    assert "the queue own would list no nodes" in refusal(node, "remove", "n3")

    printed = node("drain", "n[1-3]", "--reason", "new\x1b disks")
    assert printed == "Drained n[1-3]; 1 running job will go on\n"
    row = listed(node)["n2"]
    assert row[0].endswith(",drained")
    assert (row[1], row[-2:]) == ("1", ["new?", "disks"])
    waiting = loop.submit("-p cpu")
    loop.end(wide)
    assert loop.states(wide, waiting) == ["completed", "queued"]
    node("resume", "n[1-3]")
    loop.end(waiting)

    reservation = "reservationname=r starttime=now+1hours duration=10 nodes=n2 users=owner"
    admin(f"scontrol create reservation {reservation}")
    assert "holds n2: delete it first" in refusal(node, "remove", "n1", "n2")
    admin("scontrol delete reservationname=r")
    assert node("remove", "n1", "n2") == "Removed n[1-2]\n"
    assert list(listed(node)) == ["NAME", "n3"]
    assert admin(f"sacct -nXP -j {wide} -o State,NodeList") == "COMPLETED|n[1-2]\n"
    assert "exec_host = n1" in admin(f"qstat -xf {wide}")
    assert loop.states(wide, loop.submit("-p cpu")) == ["completed", "running"]
