"""A job obeys a cancel and its walltime, whatever its launch or its clean-up is stuck on.

Each test runs its cases side by side, as the attempts of one agent.
"""

import os
import pwd
import signal

import pytest

from nodes.agent.state.spool import Spool
from tests.agent import test_daemon
from tests.support.hung_mount import hung_mount
from tests.support.waiting import is_alive, until

agent = test_daemon.agent
USUAL = {"stop_signal": "TERM", "kill_delay_seconds": 1, "walltime_seconds": 999}
CHECKPOINT = {"method": "signal", "signal": "USR1", "key": "", "has_one": True}
CHECKPOINT |= {"interval_seconds": 0, "time_limit_seconds": 999}


def start(agent, cases, first=1, script="", **shared):
    """Start an attempt for each case, and return their numbers."""
    attempts = range(first, first + len(cases))
    for attempt, case in zip(attempts, cases, strict=True):
        changes = {"script": script, **USUAL, "label": f"job{attempt}", **shared, **case}
        agent.send(agent.start_request(attempt, **changes))
    return attempts


def cancel(agent, attempts):
    stop = {"type": "stop", "cause": "cancelled", "checkpoint": True}
    agent.send(*({**stop, "attempt": attempt} for attempt in attempts))


def ends(agent, count):
    return {end["attempt"]: end for end in (agent.receive("ended") for _ in range(count))}


def cgroups_of(agent):
    prefix = f"fairway-{Spool(str(agent.spool)).identity()['id']}-"
    names = (name for _, names, _ in os.walk("/sys/fs/cgroup") for name in names)
    return [name for name in names if name.startswith(prefix)]


def stuck_on_own_files(agent):
    """The launches that a user can make hang with no mount."""
    os.mkfifo(pipe := agent.directory / "pipe")
    os.mkfifo(agent.directory / "unread")
    (home := agent.directory / "home").mkdir()
    for name in (".bash_profile", ".profile"):
        (home / name).write_text("trap '' TERM; sleep 999\n")
    checkpoint = {**CHECKPOINT, "directory": str(home / "store")}
    return [
        {"stdin": str(pipe)},
        {"stdout": {"path": str(agent.directory / "unread")}},
        {"stderr": {"path": str(agent.directory / "unread")}, "checkpoint": checkpoint},
        {"login": True, "environment": {"HOME": str(home)}},
    ]


def test_a_launch_that_its_user_holds_up_obeys_a_cancel_and_the_walltime(agent):
    (copier := agent.directory / "fairway-stage").write_text("#!/bin/sh\nexec /bin/sleep 999\n")
    copier.chmod(0o755)
    own = stuck_on_own_files(agent)
    others = [
        {"prolog": "sleep 999", "script_seconds": 999, "script_environment": {}},
        {"stages_in": True, "commands": str(agent.directory)},
        {"nodes": 2},
        {"interactive": True},
    ]
    with agent.link():
        timed = start(agent, own, walltime_seconds=6)
        cancelled = start(agent, [*own, *others] * 2, first=10)
        agent.run(99, "")  # Another job is not held up.
        cancel(agent, cancelled)
        results = ends(agent, len(timed) + len(cancelled))
    assert {results[attempt]["cause"] for attempt in cancelled} == {"cancelled"}
    for attempt in timed:
        assert results[attempt]["cause"] == "walltime" and results[attempt]["running_seconds"] >= 6
    assert "named pipe" in results[1]["message"]
    assert not [*agent.directory.glob("job*"), *cgroups_of(agent)]


def stuck_on_mount(hung):
    predecessor = {"account": "nobody", "allow_system_account": True, "token": "t"}
    predecessor |= {"positions": [0], "quiet_seconds_left": 0}
    predecessor["paths"] = {"workdir": f"{hung}/a", "stdout": None, "stderr": None}
    return [
        {"workdir": f"{hung}/a"},
        {"stdout": {"path": f"{hung}/new/out"}},
        {"checkpoint": {**CHECKPOINT, "directory": f"{hung}/store"}},
        {"interactive": True, "cautious": True, "workdir": f"{hung}/a"},
        {"expected_directories": [f"{hung}/a"]},
        {"predecessors": [predecessor]},
        {"scratch": f"{hung}/scratch"},
        {"script": f"exec cat {hung}/a"},
    ]


@pytest.mark.needs("root", "cgroups", "fuse")
def test_a_job_that_cannot_be_killed_on_a_hung_mount_still_ends_when_cancelled(agent):
    with agent.link():
        with hung_mount(hung := agent.directory / "hung") as callers:
            attempts = start(agent, stuck_on_mount(hung), account="nobody")
            until(lambda: callers and (agent.directory / "8.out").exists())
            cancel(agent, attempts)
            assert {end["cause"] for end in ends(agent, len(attempts)).values()} == {"cancelled"}
            assert any(map(is_alive, filter(None, callers)))
            agent.send({"type": "forget", "attempts": [*attempts]})
        until(lambda: not cgroups_of(agent), "the cgroups to go once the mount answers")
        agent.run(99, "")
    assert sorted(os.listdir(agent.spool / "attempts")) == ["99", "99.ctl"]


@pytest.mark.needs("root", "fuse")
def test_a_hung_mount_counts_against_the_node_unless_the_jobs_user_has_mounted_one(agent):
    nobody = pwd.getpwnam("nobody").pw_uid
    with agent.link(), hung_mount(hung := agent.directory / "hung", mounted_by=nobody):
        cases = [{"account": "nobody"}, {"account": "daemon"}]
        start(agent, cases, workdir=f"{hung}/a", walltime_seconds=6)
        results = ends(agent, 2)
    assert (results[1]["cause"], results[1]["running_seconds"]) == ("walltime", 6)
    assert (results[2]["cause"], results[2]["lacks"]) == ("launch", "directory")
    assert "lacks" not in results[1] and "running_seconds" not in results[2]


def test_a_cancel_ends_staging_out_and_the_files_are_kept(agent):
    (copier := agent.directory / "fairway-stage").write_text("#!/bin/sh\nexec /bin/sleep 999\n")
    copier.chmod(0o755)
    with agent.link():
        cases = [{}, {"script": "exec sleep 999"}]
        attempts = start(agent, cases, stages_out=True, commands=str(agent.directory))
        agent.receive("staging")
        until((agent.directory / "2.out").exists)
        cancel(agent, attempts)
        results = ends(agent, 2)
    assert [results[attempt]["cause"] for attempt in attempts] == ["cancelled"] * 2
    assert "cancelled" in results[1]["kept"]["problem"] and (agent.directory / "job1").is_dir()


def test_a_flood_of_signals_does_not_crowd_out_a_cancel(agent):
    with agent.link():
        start(agent, [{"script": "kill -STOP $PPID; echo $PPID; exec sleep 999"}])
        shepherd = int(until(lambda: (agent.directory / "1.out").exists() and agent.output(1)))
        agent.send(*[{"type": "signal", "attempt": 1, "signal": "CONT", "scope": "all"}] * 3000)
        cancel(agent, [1])
        agent.run(2, "")
        os.kill(shepherd, signal.SIGCONT)
        assert agent.receive("ended")["cause"] == "cancelled"
