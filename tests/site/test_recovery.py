"""No job is lost or run twice when the portal, the loop, a link, an agent or a server goes away."""

import os
import re
import signal
from pathlib import Path

import psycopg
import pytest

from tests.backup.support import execute, migrated
from tests.support.leftovers import leftovers
from tests.support.servers import Postgres, Smtp, children_of
from tests.support.site import Shell, Site
from tests.support.templates import copy_postgresql
from tests.support.waiting import is_alive, until

over_ssh = pytest.mark.needs("sshd")


@pytest.fixture
def start(world, new_site):
    def start(setup, grace="00:05:00", smtp=None, short_timers=False):
        site = new_site(setup, smtp)
        if short_timers:
            site.with_short_timers()
        node = (
            f'[[nodes]]\nname = "n01"\ncpus = 8\nmem = "8GB"\n{site.node_keys(ssh="ssh" in setup)}'
        )
        site.up(f'[site]\nnode_grace = "{grace}"\nkill_delay = "00:00:01"\n{node}')
        return site, Shell(site, world.directory())

    return start


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def loop_worker(site):
    """The process of the site that watches its links, as only the leader does."""

    def search(pid):
        descriptors = Path(f"/proc/{pid}/fd").iterdir()
        if any("eventfd" in os.path.realpath(path) for path in descriptors):
            return pid
        return next(filter(None, map(search, children_of(pid))), None)

    return search(site.process.pid)


@pytest.mark.both_setups
def test_kill_9_in_the_middle_of_an_array_runs_every_task_once(start, setup):
    site, sh = start(setup)
    job_id = sh.submit("sbatch -o /dev/null -a 1-300 --wrap 'echo $SLURM_ARRAY_TASK_ID >> ran'")
    for progress in (40, 150):
        until(lambda done=progress: len(sh.wait_for("ran").split()) >= done)
        site.down(signal.SIGKILL)
        assert len(sh.read("ran").split()) < 300
        site.up()
    assert site.wait(job_id)["completed_count"] == 300
    assert sorted(map(int, sh.read("ran").split())) == list(range(1, 301))
    until(lambda: not list(site.spool.glob("attempts/*")), "the spool to empty")


@pytest.mark.both_setups
def test_a_killed_loop_is_replaced_and_a_waiting_client_never_notices(start, setup):
    site, sh = start(setup)
    first = sh.begin("sbatch", f"#!/bin/sh\n{sh.barrier}")
    waiting = sh.start(f"sbatch --parsable --wait -d afterok:{first} --wrap 'exit 4'")
    waiting.stdout.readline()
    os.kill(loop_worker(site), signal.SIGKILL)
    sh.open_barrier()
    waiting.communicate(timeout=60)
    assert waiting.returncode == 4
    assert "epoch 2" in site.log()


def test_srun_in_a_running_job_waits_for_the_portal(start):
    site, sh = start("sqlite-local")
    job_id = sh.begin("sbatch -o out", f"#!/bin/sh\n{sh.barrier}srun echo step")
    site.down()
    sh.open_barrier()
    sh.wait_for("out", "waiting for it")
    assert site.up().wait(job_id)["state"] == "completed"
    assert sh.read("out").endswith("step\n")


def test_a_job_outlives_its_agent_but_not_its_shepherd(start, setup):
    site, sh = start(setup)
    script = f"#!/bin/sh\necho $$ $PPID > pids\n{sh.barrier}exit 6"
    job_id = sh.begin("sbatch", script)
    os.kill(parent_of(int(sh.read("pids").split()[1])), signal.SIGKILL)
    until(lambda: site.log().count("is connected") == 2, "a new agent")
    sh.open_barrier()
    assert site.wait(job_id)["exit_status"] == 6

    sh("rm open")
    job_id = sh.begin("sbatch --no-requeue", script)
    process, shepherd = map(int, sh.read("pids").split())
    os.kill(shepherd, signal.SIGKILL)
    assert "the process that watched it was killed" in site.wait(job_id)["reason"]
    until(lambda: not is_alive(process), "the job's process to be killed")
    assert list(site.scratch.iterdir()) == []


@over_ssh
def test_a_link_comes_back_with_the_result_and_takes_the_cancel_that_waited(start):
    site, sh = start("sqlite-ssh", short_timers=True)
    ends = sh.begin("sbatch -o out", f"#!/bin/sh\n{sh.barrier}echo done")
    cancelled = sh.begin("sbatch --wrap 'echo $$ > pid; : > reached; exec sleep 999'")
    site.sshd.stop()
    until(lambda: "down*" in sh("sinfo"))
    sh(f"scancel {cancelled}")
    later = sh.submit("sbatch --wrap true")
    assert "down or drained" in until(lambda: site.job(later)["reason"])
    sh.open_barrier()
    sh.wait_for("out", "done")
    site.sshd.start()
    states = [site.wait(job_id)["state"] for job_id in (ends, cancelled, later)]
    assert states == ["completed", "cancelled", "completed"]
    assert not is_alive(int(sh.read("pid")))


@over_ssh
def test_after_the_grace_a_job_is_rerun_or_failed_and_its_old_run_killed(start):
    site, sh = start("sqlite-ssh", grace="00:00:02", short_timers=True)
    script = f"#!/bin/sh\necho $$ >> pids.$SLURM_JOB_ID\n{sh.barrier}"
    again, once = sh.begin("sbatch", script), sh.begin("sbatch --no-requeue", script)
    script = "#!/bin/sh\n: > reached; until [ -e late ]; do sleep .05; done"
    late = sh.begin("sbatch --no-requeue", script)
    site.sshd.stop()
    assert site.wait(once)["reason"] == "Lost on the node n01: it stopped answering"
    site.wait(again, "queued")
    given_up = site.wait(late), sh(history := f"tracejob {late} {once} | tail -n +3")
    sh("touch late")  # It succeeds, after it was given up.
    until(lambda: any('"ended"' in path.read_text() for path in site.spool.glob("attempts/*[0-9]")))
    site.sshd.start()
    until(lambda: len(sh.read(f"pids.{again}").split()) == 2)
    old = [int(sh.read(f"pids.{job_id}").split()[0]) for job_id in (again, once)]
    until(lambda: not any(map(is_alive, old)), "the old runs to be killed")
    sh.open_barrier()
    assert site.wait(again)["state"] == "completed"
    until(lambda: not leftovers(site.spool, site.scratch), "the old runs to be forgotten")
    assert (site.job(late), sh(history)) == given_up
    assert (site.job(late)["state"], sh(f"tracejob {again}").count("Exited with")) == ("failed", 1)


@over_ssh
def test_force_ends_a_job_whose_node_does_not_answer(start):
    site, sh = start("sqlite-ssh", short_timers=True)
    job_id = sh.begin("qsub -d .", f"echo $$ > pid\n{sh.barrier}")
    site.sshd.stop()
    sh(f"qdel {job_id}")
    assert re.search(r" E batch", sh("qstat"))
    sh(f"qdel -W force -x {job_id}")
    assert (sh("qstat"), site.job(job_id)["state"]) == ("", "cancelled")
    site.sshd.start()
    until(lambda: not is_alive(int(sh.read("pid"))), "the job's process to be killed")


@pytest.mark.needs("postgresql")
def test_a_restart_of_postgresql_loses_nothing(world, new_site):
    postgres = Postgres(world.path())
    site = Site(world.path(), postgres.new_database()).with_short_timers()
    try:
        copy_postgresql(migrated(new_site("postgresql")).database_url, site.database_url)
        sh = Shell(site.up(), world.directory())
        job_id = sh.begin("sbatch -o out", f"#!/bin/sh\n{sh.barrier}echo done")
        postgres.stop()
        sh.open_barrier()
        sh.wait_for("out", "done")
        postgres.start()
        assert site.wait(job_id)["state"] == "completed"
        sh.finish("sbatch --wrap true")
    finally:
        site.close()
        postgres.stop()


def test_every_kind_of_process_publishes_its_holds_of_the_lock(start):
    site, sh = start("sqlite-local", short_timers=True)
    sh.submit("sbatch -H --wrap true")
    site.fairway("node", "drain", "n01")
    expected = {("loop",), ("sbatch",), ("fairway node",)}
    until(lambda: set(execute(site, "SELECT operation FROM portal_lockbucket")) >= expected)


def test_mail_waits_for_a_server_that_is_away(start):
    smtp = Smtp()
    site, sh = start("sqlite-local", smtp=smtp, short_timers=True)
    sh.finish("qsub -m e -M someone@example.org", "true")
    until(lambda: execute(site, "SELECT 1 FROM scheduling_mail WHERE error != ''"), "a failed try")
    try:
        smtp.start()
        # As if the pause before the next try had passed.
        execute(site, "UPDATE scheduling_mail SET due_at = created_at WHERE due_at IS NOT NULL")
        assert "Execution terminated" in smtp.to("someone@example.org", 1)[0].lines
    finally:
        smtp.stop()


@pytest.mark.needs("postgresql")
def test_postgresql_analyses_its_tables_when_the_queue_has_grown(new_site):
    site = new_site("postgresql-local").with_short_timers().up()
    held = [{"script": "#!/bin/sh\n#SBATCH --hold\ntrue\n"}] * 501
    site.api("POST", "jobs/", json=held).raise_for_status()
    asked = "SELECT relname FROM pg_stat_user_tables WHERE last_analyze IS NOT NULL ORDER BY 1"
    with psycopg.connect(site.database_url, autocommit=True) as database:
        tables = [("scheduling_dependency",), ("scheduling_job",), ("scheduling_task",)]
        until(lambda: database.execute(asked).fetchall() == tables, "the samples")
