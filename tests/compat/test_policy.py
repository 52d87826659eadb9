"""Rows Q5 to Q7, C4, C7 and C13 on a live site, with limits and allocations."""

import json
import re
import time
from datetime import datetime

import pytest

from tests.support.servers import ME
from tests.support.site import Shell
from tests.support.waiting import until

SITE = f"""
[site]
kill_delay = "00:00:01"

[[nodes]]
name = "n01"
cpus = 128
mem = "256GB"
features = ["avx512"]
NODE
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
name = "spare"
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
members = ["{ME}"]
[[projects]]
name = "heavy"
members = ["{ME}"]
[[projects]]
name = "light"
members = ["{ME}"]
[[projects]]
name = "grant"
core_hours = 10
"""


@pytest.fixture
def site(world, setup):
    def start():
        site = world.new_site(setup)
        return site.up(SITE.replace("NODE", site.node_keys(ssh="ssh" in setup)))

    site = world.once(f"policy {setup}", start, "close", within=__file__)
    yield site
    site.clear()
    Shell(site, site.directory)("for id in $(pbs_rstat -B | cut -d' ' -f2); do pbs_rdel $id; done")
    assert "Traceback" not in site.log(), site.log()


def explained(sh, job_id):
    return until(lambda: (job := sh.site.job(job_id))["reason"] and job["expected_start"] and job)


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def stamp(delay):
    return time.strftime("%Y%m%d%H%M.%S", time.gmtime(time.time() + delay))


def test_q5_four_hours_backfill_and_five_do_not_and_everyone_is_told_why(sh):
    first = sh.begin("qsub -l ncpus=68,walltime=5:00:00", sh.gate)
    big = sh.submit("qsub -l ncpus=128,mem=1gb,walltime=10:00:00", "true")
    late = sh.submit("qsub -l ncpus=40,walltime=5:00:00", "true")
    sh.finish("qsub -l ncpus=40,walltime=4:00:00", "true")

    began, job = seconds(sh.site.wait(first, "running")["started_at"]), explained(sh, big)
    assert job["protected"] and abs(seconds(job["expected_start"]) - began - 5 * 3600) < 10
    until(lambda: sh.site.job(big)["advice"] == "It would start now with 60 cores")
    job = explained(sh, late)
    assert job["reason"].startswith("Starting now would delay a job of higher priority")
    assert re.fullmatch(r"It would start now with a walltime of 04:5\d:00", job["advice"])
    when = datetime.fromisoformat(job["expected_start"])
    assert sh(f"squeue --start -h -j {late} -o '%S %r'") == f"{when:%FT%T} Priority\n"
    assert f"estimated.start_time = {when.ctime()}" in sh(f"qstat -fw {late}")
    assert job["advice"] in sh(f"qstat -j {late}") and job["advice"] in sh(f"qstat -fw {late}")

    trial = sh.run("sbatch --test-only -c 100 --mem 1G -t 60 --wrap true").stderr
    assert re.match(
        r"sbatch: Job \d+ to start at \d{4}\S+ using 100 processors on nodes n01", trial
    )
    assert "It would start now with 60 cores" in trial
    body = {"script": "true", "cores": 40, "walltime": "04:00:00"}
    answer = sh.site.api("POST", "jobs/estimate/", json=body).json()
    assert answer["reason"] == "" and abs(seconds(answer["expected_start"]) - time.time()) < 30
    answer = sh.site.api("POST", "jobs/estimate/", json=body | {"hold": True}).json()
    assert (answer["reason"], answer["expected_start"]) == ("Once you release it", None)
    for option, why in {"-H": "Once you release it", f"-d after:{big}": f"After job {big}"}.items():
        trial = sh.run(f"sbatch --test-only {option} -t 5 --wrap true").stderr
        assert "to start at an unknown time" in trial and trial.endswith(f"sbatch: {why}\n")
    assert sh.run("sbatch --test-only -d afterok:9999999 --wrap true").returncode == 1
    assert len(sh("qselect").split()) == 3


def test_q6_the_first_five_blocked_jobs_are_protected(sh):
    sh.begin("qsub -l ncpus=68,walltime=5:00:00", sh.gate)
    ids = [sh.submit("qsub -l ncpus=128,mem=1gb,walltime=1:00:00", "true") for _ in range(7)]
    wanted = [True] * 5 + [False] * 2
    until(lambda: [explained(sh, job_id)["protected"] for job_id in ids] == wanted)


def test_q7_the_project_that_has_used_less_goes_first(sh):
    first = sh.begin("qsub -P heavy -l ncpus=128", sh.gate)
    script = f"echo $PBS_JOBNAME >> {sh.directory}/order"
    ids = [
        sh.submit(f"qsub -P {name} -N {name} -l ncpus=128", script) for name in ("heavy", "light")
    ]

    def seconds_run():
        return int(sh(f"sacct -nX -j {first} -o elapsedraw"))

    enough = seconds_run() + 3  # The replay below counts whole seconds, and must see a wait.
    until(lambda: sh("sprio -h -S -Y -o %o").split() == ["light", "heavy"])
    until(lambda: seconds_run() >= enough)
    rows = {line.split("|")[0]: line.split("|") for line in sh("sshare -nPU").split()}
    assert float(rows["light"][-1]) > float(rows["heavy"][-1])
    sh.open_gate()
    sh.site.wait(ids[0])
    assert sh.read("order").split() == ["light", "heavy"]

    changed = sh.write("changed.toml", '[[nodes]]\nname = "n01"\ncpus = 512\nmem = "1TB"\n')
    found = json.loads(
        sh.site.fairway("simulate", "--history", 1, "--site", changed, "--json").stdout
    )
    assert found["mean_wait_s"] == 0 < found["present"]["projects"]["heavy"]["mean_wait_s"]
    assert "128" in sh("sinfo -h -o %c")


def test_an_allocation_is_set_aside_at_the_start_and_settled_at_the_end(sh):
    sh.begin("qsub -P grant -l ncpus=2,walltime=3:00:00", sh.gate)
    second, dear = (
        sh.submit(f"qsub -P grant -l ncpus={n},walltime=3:00:00", "true") for n in (2, 4)
    )
    assert until(lambda: sh.site.job(second)["reason"]).endswith("is set aside for other jobs")
    sh.open_gate()
    assert sh.site.wait(second)["state"] == "completed"
    wanted = "It needs 12 core-hours, and the allocation of grant has too few left"
    assert until(lambda: sh.site.job(dear)["reason"]) == wanted


def test_limits_and_access_lists(sh):
    array = sh.submit("qsub -q capped -J 1-5", sh.gate)
    until(lambda: sh("squeue -h -t PD -o '%K %r'") == "3-5 AssocMaxJobsLimit\n")
    assert sh.site.job(array)["state"] == "running"
    sh("qsub -q capped -h", "true"), sh("qsub -q capped -h", "true")
    for options, text in {
        "-q capped": f"limit of 2 queued jobs for the user {ME} in the queue capped",
        "-q capped -l ncpus=9": "the job alone is over the limit of 8 cores",
        "-q private": "the queue private is not open to",
    }.items():
        assert text in sh.run(f"qsub {options}", "true").stderr
    sh.finish("qsub -q private -P light", "true")


@pytest.mark.parametrize("header", ["#PBS", "#$ -cwd", "#SBATCH"])
def test_c4_every_dialect_takes_requirements(sh, header):
    script = f"#!/bin/sh\n{header} --requirements 'mem_total >= %s and \"avx512\" in features'\n"
    sh.finish("qsub", script % "64GB")
    assert "has what the job requires: mem_total >= 1TB" in sh.run("qsub", script % "1TB").stderr
    assert "no attribute mem_totl; did you mean" in sh.run("qsub", script % "mem_totl").stderr


def test_c7_a_reservation_keeps_its_cores_for_its_jobs_and_ends_them(sh):
    reservation, word = sh(f"pbs_rsub -R {stamp(5)} -D 4 -l select=1:ncpus=100 -N course").split()
    assert (word, sh("pbs_rstat").splitlines()[2].split()[3]) == ("CONFIRMED", "CO")
    inside = sh.submit(f"qsub -q {reservation.split('.')[0]} -l ncpus=100", "sleep 99")
    outside = sh.submit("qsub -l ncpus=100,walltime=1:00:00", "true")
    never = sh.submit("sbatch -H --reservation=course --wrap true")
    jobs = [sh.site.wait(job_id) for job_id in (inside, outside, never)]
    assert [job["state"] for job in jobs] == ["failed", "completed", "cancelled"]
    assert "walltime" in jobs[0]["reason"] and jobs[1]["started_at"] >= jobs[0]["ended_at"]
    assert "no reservation course" in sh.run("sbatch --reservation=course --wrap true").stderr


def test_c7_a_conflict_is_named_and_deleting_a_reservation_frees_it(sh):
    running = sh.begin("qsub -l ncpus=64,walltime=2:00:00", sh.gate)
    done = sh.run(f"pbs_rsub -R {stamp(3600)} -D 1:00:00 --hosts n01")
    assert (done.returncode, f"job {running}, which may run until" in done.stderr) == (1, True)
    daily = sh(
        f"pbs_rsub -R {stamp(3 * 3600)} -D 1:00:00 -l select=1:ncpus=100 -r 'FREQ=DAILY;COUNT=3'"
    )
    standing = daily.split(".")[0]
    assert (
        f"the reservation {standing}"
        in sh.run(f"qrsub -a {stamp(51 * 3600)} -d 600 -l slots=64").stderr
    )
    number = sh(f"qrsub -a {stamp(75 * 3600)} -d 0:10:0 -l slots=64").split()[3]
    assert sh("qrstat").count("\n") == 4 and "CoreCnt=100" in sh(
        f"scontrol show reservation {standing}"
    )
    waiting = sh.submit(f"qsub -ar {number}", "true")
    assert explained(sh, waiting)["reason"] == f"Waiting for the reservation R{number}"
    sh(f"qrdel {number}")
    assert sh.site.wait(waiting)["state"] == "cancelled"
    create = "scontrol create reservation ReservationName=fix StartTime=now+9days Duration=60"
    assert sh(f"{create} Nodes=ALL Flags=maint") == "Reservation created: fix\n"
    sh("scontrol delete ReservationName=fix")
    assert "there is no node typo" in sh.run(f"{create} CoreCnt=1 Nodes=typo").stderr
    assert "needs FREQ" in sh.run(f"pbs_rsub -R {stamp(99)} -D 5 -r FREQ=DAILY").stderr


def test_c13_a_suspended_job_keeps_its_walltime_and_resumes_by_itself(sh):
    script = "echo $$ > pid; : > reached; until [ -e done ]; do sleep .05; done"
    victim = sh.begin("qsub -d . -q pause -l ncpus=128,mem=1gb,walltime=600", script)
    urgent = sh.begin("qsub -q urgent -l ncpus=100,mem=1gb", sh.gate)
    job = sh.site.job(victim)
    assert (job["state"], job["reason"]) == ("suspended", f"Preempted for job {urgent}")
    until(lambda: sh.read(f"/proc/{sh.read('pid').strip()}/stat").split()[2] == "T")
    assert "was preempted" in sh.run(f"qmod -us {victim}").stdout
    before = sh(f"squeue -h -j {victim} -o %M")
    until(lambda: sh(f"squeue -h -j {urgent} -o %M") not in ("0:00\n", "0:01\n"))
    assert sh(f"squeue -h -j {victim} -o %M") == before
    sh("touch done open")
    assert sh.site.wait(victim)["state"] == "completed"


def test_c13_others_are_requeued_or_cancelled(sh):
    again = sh.begin("sbatch -p again -c 64 -o out", f"#!/bin/sh\necho run\n{sh.gate}")
    spare = sh.begin("sbatch -p spare -c 64", f"#!/bin/sh\n{sh.gate}")
    urgent = sh.finish("sbatch -p urgent -c 128 --wrap true")
    assert sh.site.wait(spare)["reason"] == f"Preempted for job {urgent}"
    sh.open_gate()
    assert sh.site.wait(again)["state"] == "completed"
    assert sh.read("out").count("run\n") == 2


def test_c13_a_reservation_may_be_made_over_jobs_that_give_way(sh):
    spare = sh.begin("sbatch -p spare -c 128", f"#!/bin/sh\n{sh.gate}")
    reservation = sh(f"pbs_rsub -R {stamp(2)} -D 60 --hosts n01").split(".")[0]
    assert sh.site.wait(spare)["reason"] == f"Preempted for the reservation {reservation}"
