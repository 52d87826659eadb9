"""The records of steps: storing what a node reports, and showing it."""

import time

import pytest

from nodes.agent.daemon import step_reports
from nodes.agent.state.spool import Spool
from scheduling.accounting import step_records
from scheduling.models import Step


def report(run, number, **fields):
    size = {"nodes": "0", "ntasks": 2, "ncpus": 2, "ngpus": 0, "mem_bytes": 2**30}
    times = {"time_limit_seconds": None, "started_at": time.time(), "ended_at": None}
    if "cause" in fields:
        times["ended_at"] = time.time()
    record = {"number": number, "name": "solver", **size, **times, **fields}
    run.node.report("step", attempt=run.attempt_id, record=record)


def test_steps_are_shown_by_every_command_and_the_api(cli, guest_cli, loop):
    job = cli.begin("sbatch -n 2 --wrap true")
    [run] = loop.runs(job)
    report(run, 0, cause="exit", exit_code=3, cpu_seconds=4, total_rss_bytes=4096)
    report(run, 1, name="<b>\x1b[2J", max_rss_bytes=2**20)
    loop.advance(60)

    rows = cli(f"sacct -nP -j {job} -o JobID,State,ExitCode,AveCPU,AveRSS").splitlines()
    assert rows[2:] == [f"{job}.0|FAILED|3:0|00:02.000|2K", f"{job}.1|RUNNING|0:0|00:00:00|0K"]
    assert cli(f"sacct -nP -j {job}.0,{job}.batch -o JobID").split() == [f"{job}.batch", f"{job}.0"]
    assert cli(f"squeue -h --steps={job}.1 -o '%i %M'") == f"{job}.1 1:00\n"
    assert "\x1b" not in cli("squeue -s") + cli("scontrol show step") + cli("sacct")
    assert cli(f"sstat -nP {job} -o JobID,MaxRSS") == f"{job}.1|1024K\n"
    assert len(cli(f"sstat -n -a -j {job}").splitlines()) == 2
    listed = cli.api("GET", f"jobs/{job}/steps/").json()
    assert [(step["number"], step["state"], step["exit_status"]) for step in listed] == [
        *((1, "running", None), (0, "failed", 3))
    ]

    assert guest_cli.api("GET", f"jobs/{job}/steps/").status_code == 403
    assert not guest_cli(f"sstat -n {job}")
    assert "permission denied" in guest_cli.run(f"scancel {job}.1").stderr
    assert not run.signals
    cli(f"scancel {job}.1")
    assert (run.signals, loop.states(job)) == ([("KILL", "steps")], ["running"])


def test_a_step_is_not_reopened_and_ends_with_a_lost_node(cli, loop):
    job = cli.begin("sbatch --no-requeue --wrap true")
    [run] = loop.runs(job)
    report(run, 0, cause="exit")
    report(run, 0)
    report(run, 1)
    loop.run_until_idle()
    report(run, 0)
    loop.end(job, cause="lost")
    states = cli(f"sacct -nP -j {job} -o State,End").splitlines()[2:]
    assert [row.partition("|")[0] for row in states] == ["COMPLETED", "NODE_FAIL"]
    assert "Unknown" not in "".join(states)
    assert cli("squeue -hs") == ""


@pytest.mark.parametrize(
    "fields",
    [
        {"nodes": "0-5"},
        {"nodes": "-"},
        {"ntasks": 0},
        {"mem_bytes": 2**70},
        {"cpu_seconds": float("nan")},
        {"max_rss_node": 1},
        {"cause": ["exit"]},
        {"cause": "exit\0"},
    ],
)
def test_a_malformed_record_is_left_out_and_harms_nothing(cli, loop, fields):
    job = cli.begin("sbatch --wrap true")
    report(loop.runs(job)[0], 0, **fields)
    assert (loop.states(job), Step.objects.count()) == (["running"], 0)


def test_many_steps_of_an_arrays_tasks_are_listed_in_order(cli, loop, monkeypatch):
    monkeypatch.setattr(step_records, "STEPS_PER_QUERY", 6)
    job = cli.submit("sbatch -a 1-2 --wrap true")
    for run, count in zip(loop.runs(job), (12, 2), strict=True):
        for number in reversed(range(count)):
            report(run, number, cause="exit")
    loop.run_until_idle()
    ids = cli(f"sacct -nP -j {job}_1,{job}_2.1 -o JobID").split()
    assert ids == [f"{job}_1", f"{job}_1.batch", *(f"{job}_1.{n}" for n in range(12)), f"{job}_2.1"]


def test_a_new_leader_gets_only_the_records_that_are_not_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(step_reports, "ACKNOWLEDGED_BYTES", 200)
    spool = Spool(str(tmp_path))
    reports = step_reports.StepReports(spool)
    for number in range(10):
        spool.announce_step({"type": "step", "attempt": 1, "record": {"number": number}})
    sent = list(reports.unsent(1))
    assert ([each["record"]["number"] for each in sent], [*reports.unsent(1)]) == ([*range(10)], [])
    stored = next(each for each in sent if "offset" in each)
    reports.on_stored(1, stored["offset"])
    reports.on_new_leader()
    assert list(reports.unsent(1)) == sent[sent.index(stored) + 1 :]
