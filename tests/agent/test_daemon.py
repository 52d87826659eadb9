"""The daemon and its shepherds, driven directly through the agent protocol."""

import contextlib
import json
import os
import pwd
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from nodes.agent.protocol import VERSION, LaunchRequest, encode
from nodes.ssh.agent_package import agent_archive
from tests.support.signals import ignored_signals
from tests.support.waiting import is_alive, until

PARENTS = "echo $PPID $(cut -d' ' -f4 /proc/$PPID/stat)"  # The shepherd and the daemon.


class Agent:
    def __init__(self, directory):
        self.directory, self.spool = directory, directory / "spool"
        self.incarnation = None
        directory.chmod(0o1777)
        (self.spool / "code").mkdir(parents=True)
        self.archive = self.spool / "code" / agent_archive().name
        self.archive.write_bytes(agent_archive().content)

    @contextlib.contextmanager
    def link(self):
        self.socket, theirs = socket.socketpair()
        command = [sys.executable, "-IS", self.archive, "link", self.spool]
        with subprocess.Popen(command, stdin=theirs, stdout=theirs), self.socket:
            theirs.close()
            self.socket.settimeout(60)
            with self.socket.makefile("rb") as self.lines:
                self.send({"type": "hello", "protocol": VERSION, "owner": "test", "epoch": 1})
                welcome = self.receive("welcome")
                self.incarnation = welcome["incarnation"]
                yield welcome

    def send(self, *messages):
        self.socket.sendall(b"".join(map(encode, messages)))

    def receive(self, kind):
        return next(message for message in map(json.loads, self.lines) if message["type"] == kind)

    def start_request(self, attempt, script, **changes):
        return {
            **dict.fromkeys(LaunchRequest.__annotations__),
            **{name: {} for name in ("rlimits", "environment", "node_environment", "files")},
            **{name: [] for name in ("early_signals", "arguments", "own_variables")},
            **{"type": "start", "attempt": attempt, "label": "job", "nodes": 1, "position": 0},
            **{"account": pwd.getpwuid(os.getuid()).pw_name, "allow_system_account": True},
            **{"ncpus": 1, "mem_bytes": 1 << 30, "umask": 0o022, "shared_files": True},
            **{"scratch": str(self.directory), "workdir": str(self.directory), "notes": {}},
            **{"stdin": os.devnull, "stdout": {"path": f"{attempt}.out"}, "append": True},
            "incarnation": self.incarnation,
            **{"interpreter": ["/bin/sh"], "script": script, **changes},
        }

    def run(self, attempt, script, **changes):
        """The pids of its shepherd and daemon, and what else it printed."""
        self.send(self.start_request(attempt, f"{PARENTS}\n{script}", **changes))
        assert self.receive("ended")["exit_code"] == 0
        pids, _, rest = self.output(attempt).partition("\n")
        return *map(int, pids.split()), rest

    def output(self, attempt):
        return (self.directory / f"{attempt}.out").read_text()


@pytest.fixture
def agent():
    """A daemon leaves when its spool has gone."""
    with tempfile.TemporaryDirectory(prefix="fairway-") as directory:
        yield (agent := Agent(Path(directory)))
        assert "Traceback" not in (log := (agent.spool / "agent.log").read_text()), log


@pytest.mark.needs("root")
def test_a_job_inherits_the_same_from_a_reused_shepherd_as_from_a_new_one(agent):
    # grep shows its own status, since a shell blocks signals while it forks. Bash hands on the mask
    # that it was given, where dash clears it.
    show = """id; umask; pwd; nice; ls /proc/$$/fd; cat /proc/$$/limits
        grep -E '^(Sig(Blk|Ign)|[UG]id|Groups|Cap)' /proc/self/status
        env | grep -vE 'ATTEMPT|JOB_SOCKET' """
    other = {"account": "daemon", "umask": 0o077, "harvested": True, "sandbox": True}
    other.update(environment={"SECRET": "1"}, rlimits={"NOFILE": (64, 64)})
    observer = {"account": "nobody", "interpreter": ["/bin/bash"]}
    attempts, used_by_other = iter(range(2, 1000)), set()

    def after_another_users_job():
        # Two jobs, since two shepherds alternate if each is still finishing when the next comes.
        for _ in range(2):
            shepherd, *_ = agent.run(next(attempts), "trap '' HUP; sleep 999 &", **other)
            used_by_other.add(shepherd)
        shepherd, _, seen = agent.run(next(attempts), show, **observer)
        return shepherd in used_by_other and seen

    with agent.link():
        *_, fresh = agent.run(1, show, **observer)
        assert "(nobody)" in fresh and ignored_signals(fresh) == []
        assert "SigBlk:\t0000000000000000" in fresh
        assert until(after_another_users_job) == fresh


def test_a_shepherd_that_a_prolog_left_a_process_takes_no_other_job(agent):
    prolog = {"prolog": f"sleep 999 & echo $! > {agent.directory}/left", "script_seconds": 60}
    with agent.link():
        shepherd, *_ = agent.run(1, "", **prolog, script_environment={})
        try:
            until(lambda: not is_alive(shepherd), "the shepherd to leave")
        finally:
            os.kill(int((agent.directory / "left").read_text()), signal.SIGKILL)


def test_a_reported_end_outlives_the_daemon_and_is_not_run_again(agent):
    with agent.link():
        _, daemon, _ = agent.run(1, "echo once")
        os.kill(daemon, signal.SIGKILL)
    with agent.link() as welcome:
        assert (welcome["attempts"], agent.receive("ended")["exit_code"]) == ([1], 0)
        agent.send(agent.start_request(1, "echo twice"))
        agent.run(2, "")
    assert agent.output(1).split()[2:] == ["once"]


def test_a_number_may_be_used_again_as_soon_as_it_is_forgotten(agent):
    with agent.link():
        agent.run(1, "")
        agent.send({"type": "forget", "attempts": [1]}, agent.start_request(1, "exit 7"))
        assert agent.receive("ended")["exit_code"] == 7
        agent.send({"type": "forget", "attempts": [1]})
        until(lambda: not os.listdir(agent.spool / "attempts"), "the journal to go")


def test_a_start_is_reported_though_nothing_follows_it(agent):
    with agent.link():
        agent.send(agent.start_request(1, "until [ -e open ]; do sleep .02; done"))
        assert agent.receive("started")["attempt"] == 1
        (agent.directory / "open").touch()
        assert agent.receive("ended")["exit_code"] == 0


def test_files_that_could_not_be_staged_out_go_after_30_days(agent):
    with agent.link():
        for attempt, label in enumerate(("old", "new"), 1):
            unable = {"label": label, "stages_out": True, "commands": "/nowhere", "sandbox": True}
            agent.send(agent.start_request(attempt, f"{PARENTS} > pids", **unable))
            assert agent.receive("ended")["kept"]["days"] == 30
        for label, days in {"old": 30.1, "new": 29.9}.items():
            os.utime(agent.spool / f"kept/{label}.job", (0, time.time() - days * 86400))
        os.kill(int((agent.directory / "old/pids").read_text().split()[1]), signal.SIGKILL)
    with agent.link():
        until(lambda: os.listdir(agent.spool / "kept") == ["new.job"], "the old note to go")
    assert sorted(path.name for path in agent.directory.glob("[no]*")) == ["new", "new.job"]


def test_the_daemon_does_without_openssl(agent):
    with agent.link():
        _, daemon, _ = agent.run(1, "")
        assert "_hashlib" not in Path(f"/proc/{daemon}/maps").read_text()
