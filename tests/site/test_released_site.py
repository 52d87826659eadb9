"""A site that the last release made is upgraded whole.

It has a ledger, a backup, periodic tasks, and jobs and sessions that run through the upgrade.
The release comes from this repository's history.
"""

import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.backup.support import execute, migrated, tables_of
from tests.support import needs
from tests.support.servers import ME
from tests.support.site import FAIRWAY, Shell
from tests.support.terminal import Terminal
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
# For the release: what a site has after a sign-in by its directory, and after a stop with tasks
# still in django-q2's queue. The modules of these tasks have been renamed since.
LEAVE_TASKS_BEHIND = """
from django_q.tasks import async_task
from portal.sign_on import syncing
from scheduling.accounting import notices, tallies
from scheduling.loop import table_statistics
syncing.keep_scheduled()
for module in (notices, tallies, table_statistics):
    async_task(module.TASK)
"""
RENAMED_TASKS = {
    "scheduling.accounting.notices.send_due",
    "scheduling.accounting.tallies.keep_up",
    "scheduling.loop.table_statistics.analyse",
}
# django-q2 first reads its schedules half a minute after its start. This does so at once.
QUEUE_PERIODIC_TASKS = """
from datetime import timedelta
from django.contrib.sessions.models import Session
from django.utils import timezone
from django.utils.module_loading import import_string
from django_q.models import Schedule
from django_q.scheduler import scheduler
past = timezone.now() - timedelta(days=1)
Session.objects.create(session_key="expired", expire_date=past)
for schedule in Schedule.objects.order_by("name"):
    import_string(schedule.func)
    print(schedule.name)
Schedule.objects.update(next_run=past)
scheduler()
assert not Schedule.objects.filter(next_run=past).exists()
"""
ECHO = "sh -c 'while read word; do echo got-$word; done; exit 5'"


def zone_at_midday():
    """A time zone in which midnight, when running jobs are charged, is half a day away."""
    return f"Etc/GMT{datetime.now(UTC).hour - 12:+d}"


def unpack_release(directory):
    """Return the command that runs the last release from that directory."""
    command = ["git", "-C", Path(FAIRWAY[1]).parent, "archive", needs.RELEASE]
    subprocess.run(["tar", "-x"], cwd=directory, input=subprocess.check_output(command), check=True)
    return [sys.executable, str(directory / "manage.py")]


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
    site.program = unpack_release(tree)
    site.environment["FAIRWAY_TIME_ZONE"] = zone_at_midday()
    site.up(SITE.replace("NODE", site.node_keys(ssh="ssh" in setup)))
    sh = Shell(site, world.directory())
    site.fairway("import", "sacct", sh.write("old.txt", HISTORY), "--apply")
    correction = {"user": ME, "core_seconds": 3600, "reason": "Ran outside the queue"}
    assert site.api("POST", "projects/ocean/ledger/", json=correction).ok
    sessions = [Terminal(sh, f"srun -A ocean -t 60 {option} {ECHO}") for option in ("", "--pty")]
    allocation = Terminal(
        sh, "salloc -A ocean -t 60 sh -c 'echo granted; read word; srun echo $word-step'"
    )
    allocation.expect("granted")
    assert_sessions_answer(sessions, "before")
    script = f"#!/bin/sh\necho once >> runs\n{sh.barrier}srun hostname\n"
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
    site.fairway("backup", backup := world.path())

    site.down()
    site.fairway("shell", "-c", LEAVE_TASKS_BEHIND)
    shutil.rmtree(tree)  # As an upgrade does, beneath the commands that are still running.
    site.program = FAIRWAY
    site.up()
    assert accounting(site) == before
    assert [site.job(job)["state"] for job in jobs] == states
    suspenders = execute(site, "SELECT suspended_by FROM scheduling_attempt WHERE ended_at IS NULL")
    assert sorted(suspenders) == [("",)] * 5 + [("admin",)]
    assert execute(site, "SELECT count_threads, count_mig_instances FROM nodes_node") == [(1, 0)]
    assert "State=INACTIVE" in sh("scontrol show reservation r")
    assert site.fairway("doctor").stdout == "The database and 1 node agree.\n"

    assert_periodic_tasks_run(site)
    assert_sessions_answer(sessions, "after")
    for session in sessions:
        session.type("\x04")
        assert session.process.wait(60) == 5
        session.close()
    allocation.type("later\n")
    allocation.expect("later-step")
    assert allocation.process.wait(60) == 0
    allocation.close()

    sh(f"scontrol resume {paused}; scontrol release {held}")
    sh.open_barrier()
    assert [site.wait(job)["state"] for job in jobs] == ["completed"] * len(jobs)
    assert sh.read("runs") == "once\n" * 5
    ran = sum(map(int, sh("sacct -nPXD -S 2025-01-01 -A ocean -o CPUTimeRAW").split()))
    assert accounting(site)["report"]["total"]["core_seconds"] == ran + 3600
    refund = site.api("POST", "projects/ocean/ledger/", json={"job": 1, "reason": "Not theirs"})
    assert [(e["day"], e["core_seconds"]) for e in refund.json()] == [("2025-01-31", -288 * 3600)]
    days = site.api("GET", "overview/?since=2025-01-31&until=2025-02-01").json()["days"]
    assert [day["core_seconds"] / 3600 for day in days] == [48, 96]
    until(lambda: not any((site.spool / "attempts").iterdir()), "the results to be acknowledged")
    log = site.log()
    assert log.count("Traceback") == log.count("ValueError: Function "), log  # RENAMED_TASKS.
    assert_backup_restores(migrated(new_site(setup)), backup, site, jobs)


def assert_sessions_answer(sessions, word):
    for session in sessions:
        session.type(f"{word}\n")
        session.expect(f"got-{word}")


def assert_periodic_tasks_run(site):
    """Tasks that the release left in the queue fail, and hold up none of the others."""

    def failed_tasks():
        return {path for (path,) in execute(site, "SELECT func FROM django_q_task")}

    until(lambda: failed_tasks() >= RENAMED_TASKS, failed_tasks)
    names = site.fairway("shell", "-v0", "-c", QUEUE_PERIODIC_TASKS).stdout.splitlines()
    assert sorted(names) == [
        "allocation mail",
        "daily sums",
        "directory",
        "retention",
    ]
    # A task leaves the queue when it succeeds. One that fails stays there for two more tries.
    queued = "SELECT count(*) FROM django_q_ormq"
    failed = "SELECT count(*) FROM django_q_task"
    until(lambda: execute(site, queued) == execute(site, failed), "the periodic tasks")
    assert failed_tasks() == RENAMED_TASKS
    assert execute(site, "SELECT cores FROM scheduling_capacity") == [(8,)]
    assert execute(site, "SELECT 1 FROM django_session WHERE session_key = 'expired'") == []


def assert_backup_restores(copy, backup, site, jobs):
    """The copy has the release's rows, under today's names for their tables and columns."""
    tables = tables_of(backup.read_bytes())
    copy.environment["FAIRWAY_TIME_ZONE"] = site.environment["FAIRWAY_TIME_ZONE"]
    copy.fairway("restore", "--rehearsal", backup)
    stored_jobs = dict(execute(copy, "SELECT id, name FROM scheduling_job"))
    assert stored_jobs == {pk: job["name"] for pk, job in tables["scheduling_job"].items()}
    assert stored_jobs.keys() >= set(jobs)
    assert execute(copy, "SELECT sum(core_seconds) FROM scheduling_charge") == [
        (sum(charge["core_seconds"] for charge in tables["scheduling_charge"].values()),)
    ]
    read_every_model = (
        "from django.apps import apps\n"
        "for model in apps.get_models(): list(model._base_manager.all())"
    )
    copy.fairway("shell", "-c", read_every_model)
