"""Backfilling, fair share, limits, allocations, reservations and preemption, as users see them."""

import json
import re
import time
from datetime import datetime, timedelta

import pytest

from portal.cli import parser, simulate
from tests.compat.conftest import SCRIPT
from tests.support.site import Shell
from tests.support.waiting import until

SITE = """
[[nodes]]
name = "n01"
cpus = 128
mem = "256GB"
features = ["avx512"]
local = true

[[queues]]
name = "cpu"
[[queues]]
name = "urgent"
urgent = true
[[queues]]
name = "pause"
preemption = "suspend"
[[queues]]
name = "again"
preemption = "requeue"
preemption_grace = "00:00:01"
[[queues]]
name = "scavenge"
preemption = "cancel"
[[queues]]
name = "capped"
[[queues]]
name = "private"
projects = ["light"]

[[limits]]
name = "capped"
queue = "capped"
per = "user"
running_jobs = 2
cores = 8
queued_jobs = 2

[[projects]]
name = "general"
members = ["boss"]
[[projects]]
name = "heavy"
members = ["boss"]
[[projects]]
name = "light"
members = ["boss"]
[[projects]]
name = "grant"
core_hours = 10
"""


@pytest.fixture
def site_file():
    return SITE


def explained(cli, job_id):
    """The job, with its reason for waiting and its start estimate."""
    cli.loop.update_estimates()
    return cli.job(job_id)


def moment(text):
    return datetime.fromisoformat(text)


def stamp(delay):
    """The time in `delay` seconds, as PBS and Grid Engine write it."""
    return time.strftime("%Y%m%d%H%M.%S", time.gmtime(time.time() + delay))


def test_four_hours_backfill_and_five_do_not_and_everyone_is_told_why(loop, cli):
    first = cli.begin("qsub -l ncpus=68,walltime=5:00:00", "true")
    big = cli.submit("qsub -l ncpus=128,mem=1gb,walltime=10:00:00", "true")
    late = cli.submit("qsub -l ncpus=40,walltime=5:00:00", "true")
    cli.finish("qsub -l ncpus=40,walltime=4:00:00", "true")

    began, job = moment(cli.job(first)["started_at"]), explained(cli, big)
    assert job["protected"]
    assert abs(moment(job["expected_start"]) - began - timedelta(hours=5)) < timedelta(seconds=10)
    assert cli.job(big)["advice"] == "It would start now with 60 cores"
    job = explained(cli, late)
    assert job["reason"].startswith("Starting now would delay a job of higher priority")
    assert re.fullmatch(r"It would start now with a walltime of 04:5\d:00", job["advice"])
    when = datetime.fromisoformat(job["expected_start"])
    assert cli(f"squeue --start -h -j {late} -o '%S %r'") == f"{when:%FT%T} Priority\n"
    assert f"estimated.start_time = {when.ctime()}" in cli(f"qstat -fw {late}")
    assert job["advice"] in cli(f"qstat -j {late}") and job["advice"] in cli(f"qstat -fw {late}")

    dry_run = cli.run("sbatch --test-only -c 100 --mem 1G -t 60 --wrap true").stderr
    assert re.match(
        r"sbatch: Job \d+ to start at \d{4}\S+ using 100 processors on nodes n01", dry_run
    )
    assert "It would start now with 60 cores" in dry_run
    body = {"script": "true", "cores": 40, "walltime": "04:00:00"}
    answer = cli.api("POST", "jobs/estimate/", json=body).json()
    assert answer["reason"] == "" and moment(answer["expected_start"]) == loop.now
    answer = cli.api("POST", "jobs/estimate/", json=body | {"hold": True}).json()
    assert (answer["reason"], answer["expected_start"]) == ("Once you release it", None)
    for option, why in {"-H": "Once you release it", f"-d after:{big}": f"After job {big}"}.items():
        dry_run = cli.run(f"sbatch --test-only {option} -t 5 --wrap true").stderr
        assert "to start at an unknown time" in dry_run and dry_run.endswith(f"sbatch: {why}\n")
    assert cli.run("sbatch --test-only -d afterok:9999999 --wrap true").returncode == 1
    assert len(cli("qselect").split()) == 3


def test_the_first_five_blocked_jobs_get_a_backfill_reservation(cli):
    cli.begin("qsub -l ncpus=68,walltime=5:00:00", "true")
    ids = [cli.submit("qsub -l ncpus=128,mem=1gb,walltime=1:00:00", "true") for _ in range(7)]
    wanted = [True] * 5 + [False] * 2
    assert [explained(cli, job_id)["protected"] for job_id in ids] == wanted


def test_the_project_that_has_used_less_goes_first(loop, cli):
    first = cli.begin("qsub -P heavy -l ncpus=128", "true")
    heavy, light = (
        cli.submit(f"qsub -P {name} -N {name} -l ncpus=128", "true") for name in ("heavy", "light")
    )
    loop.advance(600)
    loop.update_estimates()
    assert cli("sprio -h -S -Y -o %o").split() == ["light", "heavy"]
    rows = {line.split("|")[0]: line.split("|") for line in cli("sshare -nPU").split()}
    assert float(rows["light"][-1]) > float(rows["heavy"][-1])
    loop.end(first)
    assert loop.states(light, heavy) == ["running", "queued"]
    loop.end(light)
    assert loop.states(heavy) == ["running"]


def test_history_is_replayed_on_a_larger_site_and_the_real_one_stays(loop, cli, tmp_path, capsys):
    for job_id in [cli.submit("qsub -P heavy -l ncpus=128", "true") for _ in range(2)]:
        loop.advance(600)
        loop.end(job_id)
    loop.advance(1)
    changed = tmp_path / "changed.toml"
    changed.write_text('[[nodes]]\nname = "n01"\ncpus = 512\nmem = "1TB"\n')
    arguments = ["simulate", "--history", "1", "--site", str(changed), "--json"]
    simulate.run(parser.build()[0].parse_args(arguments))
    found = json.loads(capsys.readouterr().out)
    assert (found["mean_wait_s"], found["present"]["projects"]["heavy"]["mean_wait_s"]) == (0, 300)
    assert cli("sinfo -h -o %c") == "128\n"


def test_an_allocation_is_reserved_at_the_start_and_settled_at_the_end(loop, cli):
    first = cli.begin("qsub -P grant -l ncpus=2,walltime=3:00:00", "true")
    second, dear = (
        cli.submit(f"qsub -P grant -l ncpus={n},walltime=3:00:00", "true") for n in (2, 4)
    )
    assert explained(cli, second)["reason"].endswith("is set aside for other jobs")
    loop.end(first)
    assert cli.complete(second)["state"] == "completed"
    wanted = "It needs 12 core-hours, and the allocation of grant has too few left"
    assert explained(cli, dear)["reason"] == wanted


def test_limits_and_access_lists(loop, cli):
    array = cli.submit("qsub -q capped -J 1-5", "true")
    loop.update_estimates()
    assert cli("squeue -h -t PD -o '%K %r'") == "3-5 AssocMaxJobsLimit\n"
    assert cli.job(array)["state"] == "running"
    for _ in range(2):
        cli("qsub -q capped -h", "true")
    for options, text in {
        "-q capped": "limit of 2 queued jobs for the user boss in the queue capped",
        "-q capped -l ncpus=9": "the job alone is over the limit of 8 cores",
        "-q private": "the queue private is not open to",
    }.items():
        assert text in cli.run(f"qsub {options}", "true").stderr
    cli.finish("qsub -q private -P light", "true")


@pytest.mark.parametrize("header", ["#PBS", "#$ -cwd", "#SBATCH"])
def test_every_dialect_takes_requirements(cli, header):
    script = f"#!/bin/sh\n{header} --requirements 'mem_total >= %s and \"avx512\" in features'\n"
    cli.finish("qsub", script % "64GB")
    assert "has what the job requires: mem_total >= 1TB" in cli.run("qsub", script % "1TB").stderr
    assert "no attribute mem_totl; did you mean" in cli.run("qsub", script % "mem_totl").stderr


def test_a_reservation_keeps_its_cores_for_its_jobs_and_ends_them(loop, cli):
    reservation, word = cli(f"pbs_rsub -R {stamp(5)} -D 4 -l select=1:ncpus=100 -N course").split()
    assert (word, cli("pbs_rstat").splitlines()[2].split()[3]) == ("CONFIRMED", "CO")
    inside = cli.submit(f"qsub -q {reservation.split('.')[0]} -l ncpus=100", "true")
    outside = cli.submit("qsub -l ncpus=100,walltime=1:00:00", "true")
    never = cli.submit("sbatch -H --reservation=course --wrap true")
    loop.advance(4)
    assert loop.states(inside, outside) == ["queued", "queued"]
    loop.advance(10)
    loop.end(outside)
    jobs = [cli.job(job_id) for job_id in (inside, outside, never)]
    assert [job["state"] for job in jobs] == ["failed", "completed", "cancelled"]
    assert "walltime" in jobs[0]["reason"] and jobs[1]["started_at"] >= jobs[0]["ended_at"]
    assert "no reservation course" in cli.run("sbatch --reservation=course --wrap true").stderr


def test_a_conflict_is_named_and_deleting_a_reservation_frees_it(cli):
    running = cli.begin("qsub -l ncpus=64,walltime=2:00:00", "true")
    done = cli.run(f"pbs_rsub -R {stamp(3600)} -D 1:00:00 --hosts n01")
    assert (done.returncode, f"job {running}, which may run until" in done.stderr) == (1, True)
    daily = cli(
        f"pbs_rsub -R {stamp(3 * 3600)} -D 1:00:00 -l select=1:ncpus=100 -r 'FREQ=DAILY;COUNT=3'"
    )
    standing = daily.split(".")[0]
    assert (
        f"the reservation {standing}"
        in cli.run(f"qrsub -a {stamp(51 * 3600)} -d 600 -l slots=64").stderr
    )
    number = cli(f"qrsub -a {stamp(75 * 3600)} -d 0:10:0 -l slots=64").split()[3]
    assert cli("qrstat").count("\n") == 4 and "CoreCnt=100" in cli(
        f"scontrol show reservation {standing}"
    )
    waiting = cli.submit(f"qsub -ar {number}", "true")
    assert explained(cli, waiting)["reason"] == f"Waiting for the reservation R{number}"
    cli(f"qrdel {number}")
    assert cli.job(waiting)["state"] == "cancelled"
    create = "scontrol create reservation ReservationName=fix StartTime=now+9days Duration=60"
    assert cli(f"{create} Nodes=ALL Flags=maint") == "Reservation created: fix\n"
    cli("scontrol delete ReservationName=fix")
    assert "there is no node typo" in cli.run(f"{create} CoreCnt=1 Nodes=typo").stderr
    assert "needs FREQ" in cli.run(f"pbs_rsub -R {stamp(99)} -D 5 -r FREQ=DAILY").stderr


def test_a_suspended_job_keeps_its_walltime_and_resumes_by_itself(loop, cli):
    victim = cli.begin("qsub -q pause -l ncpus=128,mem=1gb,walltime=600", "true")
    loop.advance(100)
    urgent = cli.begin("qsub -q urgent -l ncpus=100,mem=1gb", "true")
    job, [run] = cli.job(victim), loop.runs(victim)
    assert (job["state"], job["reason"]) == ("suspended", f"Preempted for job {urgent}")
    assert run.is_suspended
    assert "was preempted" in cli.run(f"qmod -us {victim}").stdout
    loop.advance(3600)
    assert cli(f"squeue -h -j {victim} -o %M") == "1:40\n"
    loop.end(urgent)
    loop.advance(499)
    assert (loop.states(victim), run.is_suspended) == (["running"], False)
    loop.advance(1)
    assert cli.job(victim)["reason"].startswith("Killed at the end of its walltime")


def test_a_real_node_freezes_a_preempted_job_and_stops_its_clock(world, new_site):
    site = new_site()
    sh = Shell(
        site.up(SITE.replace("local = true\n", site.node_keys(ssh=False))), world.directory()
    )
    script = "echo $$ > pid; : > reached; until [ -e done ]; do sleep .05; done"
    victim = sh.begin("qsub -d . -q pause -l ncpus=128,mem=1gb,walltime=600", script)
    urgent = sh.begin("qsub -q urgent -l ncpus=100,mem=1gb", sh.barrier)
    until(lambda: sh.read(f"/proc/{sh.read('pid').strip()}/stat").split()[2] == "T")
    before = sh(f"squeue -h -j {victim} -o %M")
    until(lambda: sh(f"squeue -h -j {urgent} -o %M") not in ("0:00\n", "0:01\n"))
    assert sh(f"squeue -h -j {victim} -o %M") == before
    sh("touch done open")
    assert site.wait(victim)["state"] == "completed"


def test_others_are_requeued_or_cancelled(loop, cli):
    again = cli.begin("sbatch -p again -c 64", SCRIPT)
    cancelled = cli.begin("sbatch -p scavenge -c 64", SCRIPT)
    urgent = cli.submit("sbatch -p urgent -c 128", SCRIPT)
    loop.advance(10)
    assert loop.states(again, cancelled, urgent) == ["queued", "cancelled", "running"]
    assert cli.job(cancelled)["reason"] == f"Preempted for job {urgent}"
    loop.end(urgent)
    [run] = loop.runs(again)
    assert run.request["append"], "The first run's output must be kept."
    assert cli.complete(again)["state"] == "completed"
    assert loop.job(again).attempts.count() == 2


def test_a_reservation_may_be_made_over_jobs_that_give_way(loop, cli):
    victim = cli.begin("sbatch -p scavenge -c 128", SCRIPT)
    reservation = cli(f"pbs_rsub -R {stamp(2)} -D 60 --hosts n01").split(".")[0]
    loop.advance(10)
    assert cli.job(victim)["reason"] == f"Preempted for the reservation {reservation}"
