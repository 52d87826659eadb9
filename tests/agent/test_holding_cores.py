"""No job holds its cores without its walltime running, unless someone else has stopped it."""

import os
import signal
from pathlib import Path

import pytest

from tests.agent import test_daemon
from tests.support.waiting import until

agent = test_daemon.agent
STOPPING = {"stop_signal": "TERM", "kill_delay_seconds": 1}


def begin(agent, script, **changes):
    """Start a job, and return the pid of its script."""
    agent.send(agent.start_request(1, f"echo $$\n{script}", **STOPPING, **changes))
    agent.receive("started")
    return int(until(lambda: agent.output(1)))


def status(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def test_a_job_that_its_owner_suspends_ends_at_its_walltime(agent):
    with agent.link():
        pid = begin(agent, "exec sleep 999", walltime_seconds=999)
        agent.send({"type": "suspend", "attempt": 1, "by_choice": True})
        until(lambda: status(pid)[0] == "T")
        agent.send({"type": "walltime", "attempt": 1, "seconds": 2})
        end = agent.receive("ended")
    assert end["cause"] == "walltime" and end["running_seconds"] >= 2


@pytest.mark.needs("cgroups", "root")
def test_a_job_that_another_has_suspended_cannot_be_continued_for_free(agent):
    def is_frozen_despite_sigcont():
        os.kill(pid, signal.SIGCONT)
        return status(pid)[0] in "DS"

    with agent.link():
        pid = begin(agent, "while :; do :; done", walltime_seconds=999)
        agent.send({"type": "suspend", "attempt": 1})
        until(lambda: status(pid)[0] == "T")
        until(is_frozen_despite_sigcont)
        agent.send({"type": "resume", "attempt": 1})
        until(lambda: status(pid)[0] == "R")
        agent.send({"type": "stop", "attempt": 1, "cause": "cancelled"})
        assert agent.receive("ended")["signal"] == signal.SIGTERM


@pytest.mark.parametrize("direction", ["in", "out"])
def test_staging_that_never_ends_is_charged_and_ends_with_the_walltime(agent, direction):
    (copier := agent.directory / "fairway-stage").write_text("#!/bin/sh\nexec /bin/sleep 999\n")
    copier.chmod(0o755)
    staging = {f"stages_{direction}": True, "commands": str(agent.directory), **STOPPING}
    with agent.link():
        agent.send(agent.start_request(1, "", walltime_seconds=1, **staging))
        end = agent.receive("ended")
    problem = end["message"] if direction == "in" else end["kept"]["problem"]
    assert "did not end within the job's walltime" in problem and end["running_seconds"] >= 1


@pytest.mark.needs("cgroups", "root")
def test_a_job_has_a_limit_on_its_processes_and_a_message_on_reaching_it(agent):
    show = "cat /sys/fs/cgroup/pids$(sed -n 's/.*:pids://p' /proc/self/cgroup)/pids.max ||"
    show += " cat /sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/pids.max"
    with agent.link():
        assert 4000 <= int(agent.run(1, f"({show}) 2> /dev/null")[2]) <= 8192
        agent.send(
            agent.start_request(2, "for n in $(seq 30); do sleep 999 & done", max_processes=16)
        )
        assert agent.receive("ended")["process_limit"] == 16
    assert agent.output(2).endswith("The job reached its limit of 16 processes and threads\n")
