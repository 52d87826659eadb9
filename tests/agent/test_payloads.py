"""Large scripts and environments, which the agent fetches and keeps in its spool."""

import os
import signal

from nodes.agent.state import payloads
from tests.agent import test_daemon
from tests.support.waiting import until

agent = test_daemon.agent
STOPPING = {"stop_signal": "TERM", "kill_delay_seconds": 1}


def start(agent, attempt, key="key"):
    changes = {
        "payload_key": key,
        "label": f"job{attempt}",
        "environment": {"B": "own", "C": "own"},
    }
    agent.send(agent.start_request(attempt, "", **changes, **STOPPING))


def answer(agent, key="key"):
    fields = {"script": 'echo $A $B $C "$1" \udcff\n', "arguments": ["two words"]}
    fields |= {"environment": {"A": "passed", "B": "passed"}, "named": {"C": "named"}}
    fields |= {"named_tmpdir": "", "submit_dir": "", "names_submit_dir": False}
    agent.send({"type": "payload", "key": key, "data": payloads.pack(fields)})


def test_attempts_share_a_payload_which_is_fetched_again_by_a_new_daemon(agent):
    with agent.link():
        _, daemon, _ = agent.run(9, "")
        agent.send({"type": "forget", "attempts": [9]})
        start(agent, 1)
        start(agent, 2)
        assert [agent.receive("fetch")["key"] for _ in range(2)] == ["key", "key"]
        agent.send({"type": "stop", "attempt": 2, "cause": "cancelled"})
        assert agent.receive("ended")["cause"] == "cancelled"
        agent.send({"type": "forget", "attempts": [2]}, {"type": "ping"})
        agent.receive("pong")
        until(lambda: not (agent.spool / "attempts/2").exists())
        os.kill(daemon, signal.SIGKILL)
    with agent.link():
        assert agent.receive("fetch")["key"] == "key"
        answer(agent)
        assert agent.receive("ended")["exit_code"] == 0
        start(agent, 3)
        assert agent.receive("ended")["exit_code"] == 0
    for name in ("1.out", "3.out"):
        assert (agent.directory / name).read_bytes() == b"passed own named two words \xff\n"


def test_few_unused_payloads_stay_in_the_spool(agent):
    with agent.link():
        for attempt in range(1, payloads.MAX_UNUSED + 4):
            start(agent, attempt, f"key{attempt}")
            answer(agent, f"key{attempt}")
            assert agent.receive("ended")["exit_code"] == 0
        until(lambda: len(os.listdir(agent.spool / "payloads")) <= payloads.MAX_UNUSED)


def test_a_request_for_an_earlier_incarnation_is_ignored(agent):
    with agent.link():
        agent.send(agent.start_request(1, "", incarnation="before the reboot"))
        agent.run(2, "")
    assert not (agent.spool / "attempts/1").exists()
