"""A site that the last release made, with jobs running and a ledger, is upgraded whole."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.backup.support import execute
from tests.support import needs
from tests.support.servers import ME
from tests.support.site import FAIRWAY, Shell
from tests.support.waiting import until

SITE = f"""
[[nodes]]
name = "n01"
cpus = 8
mem = "8GB"
NODE
[[users]]
name = "boss"
admin = true
[[projects]]
name = "ocean"
leads = ["{ME}"]
allocations = [
    {{ core_hours = 1000, ends_on = 2025-01-31 }},
    {{ core_hours = 9000, starts_on = 2025-02-01 }},
]
"""
HISTORY = f"""\
JobID|User|Account|Start|End|State|AllocCPUS
7|{ME}|ocean|2025-01-31T12:00:00|2025-02-03T12:00:00|COMPLETED|4
8|{ME}|ocean|2025-03-01T23:00:00|2025-03-02T01:00:00|NODE_FAIL|2
"""


def accounting(site):
    report = site.api("GET", "projects/ocean/usage/").json()
    entries = site.api("GET", "projects/ocean/ledger/").json()
    kept = ("id", "day", "job", "user", "core_seconds", "gpu_seconds", "wait_seconds", "reason")
    return {
        "report": report,
        "entries": [[entry[name] for name in kept] for entry in entries],
        "csv": site.api("GET", "projects/ocean/usage.csv").text,
        "used": site.api("GET", "projects/ocean/").json()["cores"]["used"],
    }


@pytest.mark.needs("release")
@pytest.mark.both_setups
def test_its_jobs_run_on_and_its_totals_do_not_change(world, new_site, setup):
    site, tree = new_site(setup), world.directory()
    command = ["git", "-C", Path(FAIRWAY[1]).parent, "archive", needs.RELEASE]
    subprocess.run(["tar", "-x"], cwd=tree, input=subprocess.check_output(command), check=True)
    site.program = [sys.executable, str(tree / "manage.py")]
    site.up(SITE.replace("NODE", site.node_keys(ssh="ssh" in setup)))
    sh = Shell(site, world.directory())
    site.fairway("import", "sacct", sh.write("old.txt", HISTORY), "--apply")
    correction = {"user": ME, "core_seconds": 3600, "reason": "Ran outside the queue"}
    assert site.api("POST", "projects/ocean/ledger/", json=correction).ok
    script = f"#!/bin/sh\necho once >> runs\n{sh.gate}srun hostname\n"
    running = sh.begin("sbatch -A ocean -c 2 -t 60", script)
    paused = sh.begin("sbatch -A ocean -t 60", script)
    array = sh.begin("sbatch -A ocean -a 1-3%1 -t 60", script)
    assert site.api("POST", f"jobs/{paused}/suspend/", user="boss").ok
    waiting = sh.submit("sbatch -A ocean -c 8 -t 10 --wrap true")
    after = sh.submit(f"sbatch -A ocean -t 10 -d afterok:{running} --wrap true")
    held = sh.submit("sbatch -A ocean -t 10 -H --wrap true")
    sh("scontrol create reservation ReservationName=r StartTime=now+7days Duration=60 CoreCnt=1")
    jobs, before = (running, paused, array, waiting, after, held), accounting(site)
    states = [site.job(job)["state"] for job in jobs]
    assert states == ["running", "suspended", "running", "queued", "held", "held"]

    site.down()
    site.program = FAIRWAY
    site.up()
    assert accounting(site) == before
    assert [site.job(job)["state"] for job in jobs] == states
    suspenders = execute(site, "SELECT suspended_by FROM scheduling_attempt WHERE ended_at IS NULL")
    assert sorted(suspenders) == [("",), ("",), ("admin",)]
    assert "State=INACTIVE" in sh("scontrol show reservation r")
    assert site.fairway("doctor").stdout == "The database and 1 node agree.\n"

    sh(f"scontrol resume {paused}; scontrol release {held}")
    sh.open_gate()
    assert [site.wait(job)["state"] for job in jobs] == ["completed"] * len(jobs)
    assert sh.read("runs") == "once\n" * 5
    ran = sum(map(int, sh("sacct -nPXD -S 2025-01-01 -A ocean -o CPUTimeRAW").split()))
    assert accounting(site)["report"]["total"]["core_seconds"] == ran + 3600
    refund = site.api("POST", "projects/ocean/ledger/", json={"job": 1, "reason": "Not theirs"})
    assert [(e["day"], e["core_seconds"]) for e in refund.json()] == [("2025-01-31", -288 * 3600)]
    days = site.api("GET", "overview/?since=2025-01-31&until=2025-02-01").json()["days"]
    assert [day["core_seconds"] / 3600 for day in days] == [48, 96]
    until(lambda: not any((site.spool / "attempts").iterdir()), "the results to be acknowledged")
    assert "Traceback" not in site.log()
