"""What a node reports to a site that is being restored, and the released spool and protocol."""

import json
import shutil
import subprocess
import sys
import time
from datetime import UTC, datetime

from nodes.agent import protocol
from nodes.agent.state import attempt_history, spool
from scheduling.lifecycle import attempts, loading
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.transactions import job_transaction
from scheduling.loop.multinode_results import MultinodeResult
from scheduling.models import Charge, Job
from tests.agent.test_daemon import agent  # noqa: F401
from tests.backup.support import RELEASED
from tests.support.history import ran, submitted
from tests.support.servers import ME


def messages(name, **replacements):
    text = (RELEASED / f"protocol-{protocol.VERSION}" / name).read_text()
    for old, new in replacements.items():
        text = text.replace(old, new)
    return [json.loads(line) for line in text.splitlines()]


def link(agent, hello):  # noqa: F811
    """What the agent first says, or else its complaint."""
    command = [sys.executable, "-IS", agent.archive, "link", agent.spool]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        process.stdin.write(protocol.encode(hello))
        process.stdin.flush()
        return (process.stdout.readline() or process.stderr.read()).decode()


def test_the_released_spool_opens_with_its_results_and_a_newer_one_is_left_alone(agent):  # noqa: F811
    shutil.copytree(RELEASED / "spool-1", agent.spool, dirs_exist_ok=True)
    identity = json.loads((path := agent.spool / "identity").read_text())
    for file in (agent.spool / "attempts").iterdir():
        file.write_text(file.read_text().replace("/srv/sample", str(agent.directory)))
    journals = {file: file.read_bytes() for file in (agent.spool / "attempts").iterdir()}
    hello = {"type": "hello", "protocol": protocol.VERSION, "owner": "test", "epoch": 1}
    path.write_text(json.dumps(identity | {"format": spool.FORMAT + 1}))
    assert "was written by a newer release: it has the format 2" in link(agent, hello)
    assert journals == {file: file.read_bytes() for file in (agent.spool / "attempts").iterdir()}

    path.write_text(json.dumps(identity | {"owner": "test"}))
    with agent.link() as welcome:
        assert welcome["incarnation"].endswith(identity["id"])
        ended, unwatched = welcome["attempts"]
        results = {
            report["attempt"]: report for report in (agent.receive("ended") for _ in range(2))
        }
        assert (results[ended]["cause"], results[ended]["exit_code"]) == ("", 3)
        assert results[unwatched]["cause"] == "lost" and "started_at" in results[unwatched]
        assert "speaks version 1 of the protocol, and not version 2" in link(
            agent, hello | {"protocol": 2}
        )


def test_the_agent_obeys_the_released_requests(agent):  # noqa: F811
    places = {"/srv/sample": str(agent.directory), '"root"': f'"{ME}"'}
    (agent.directory / "scratch").mkdir()
    hello, *requests = messages("to-agent.jsonl", **places)
    [welcome] = [said for said in messages("from-agent.jsonl") if said["type"] == "welcome"]
    assert json.loads(link(agent, hello | {"owner": "test"})).keys() >= welcome.keys()
    with agent.link():
        agent.send(*(request for request in requests if request["type"] == "start"))
        starts = {agent.receive("started")["attempt"] for _ in range(2)}
        agent.send(*(request for request in requests if request["type"] not in ("start", "forget")))
        causes = {(end := agent.receive("ended"))["attempt"]: end["cause"] for _ in starts}
        assert causes == {
            said["attempt"]: said["cause"]
            for said in messages("from-agent.jsonl")
            if said["type"] == "ended"
        }
        agent.send(*(request for request in requests if request["type"] == "forget"))
    with agent.link() as welcome:
        assert welcome["attempts"] == []


def test_the_controller_takes_the_released_reports(as_):
    reports = [said for said in messages("from-agent.jsonl") if said.get("attempt") == 1]
    assert {report["type"] for report in reports} == {"started", "usage", "ended"}
    began = datetime.fromtimestamp(min(reports[0]["started_at"], time.time()), UTC)
    ran(job_id := submitted("owner", "", began), began, None)
    with job_transaction(Actor()) as changes:
        attempt = loading.by_ids([job_id])[0].live_tasks[0].attempt
        parts, node = MultinodeResult(attempt), attempt.node_id
        for report in reports[1:-1]:
            attempts.record_usage(changes, attempt, usage := parts.add_usage(node, report))
            assert parts.sample(node, usage).mem_bytes > 0
        parts.add_end(node, reports[-1])
        attempts.record_end(changes, attempt, parts.result())
    assert Job.objects.values_list("state", "exit_status").get() == ("failed", 7)
    assert Charge.objects.get().core_seconds == int(reports[-1]["running_seconds"]) > 0


def test_a_spool_says_when_its_record_of_starts_does_not_reach_back(tmp_path, monkeypatch, capsys):
    def recalled(after):
        attempt_history.serve(str(tmp_path), after)
        answer = json.loads(capsys.readouterr().out)
        return answer["is_whole"], answer["started"]

    monkeypatch.setattr(attempt_history, "MAX_BYTES", 10)
    for attempt, label in enumerate(("5.token", "6.0.token"), 1):
        attempt_history.record_start(str(tmp_path), {"attempt": attempt, "label": label})
    with open(tmp_path / "started", "a") as file:
        file.write("\n9 12")  # A full disk cut it short.
    assert recalled(0) == (True, [[5, None], [6, 0]])
    for attempt in range(3, 8):
        attempt_history.record_start(
            str(tmp_path), {"attempt": attempt, "label": f"{attempt}0.token"}
        )
    assert recalled(5) == (True, [[60, None], [70, None]])
    assert not recalled(2)[0]
