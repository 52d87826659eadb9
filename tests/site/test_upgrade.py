"""A site is started on what an earlier release stored, or with another agent while jobs run."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from tests.backup.support import RELEASED, execute, migrated
from tests.support.servers import ME
from tests.support.short_timers import copy_source
from tests.support.site import Shell
from tests.support.waiting import is_alive, until


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_a_new_agent_takes_over_running_jobs_and_waiting_results(world, new_site, setup):
    site, tree = migrated(new_site(setup)), world.directory()
    site.program = [sys.executable, copy_source(tree)]
    keys = site.node_keys(ssh="ssh" in setup)
    site.up(f'[[nodes]]\nname = "n01"\ncpus = 3\nmem = "3GB"\n{keys}')
    shells = [Shell(site, world.directory()) for _ in range(3)]
    script = "#!/bin/sh\necho $PPID >> shepherd\n{}echo done; exit 7\n"
    goes_on, ends_between, cancelled = (
        sh.begin("sbatch -o out", script.format(sh.barrier)) for sh in shells
    )
    shepherds = [int(sh.read("shepherd")) for sh in shells]
    old_daemon = parent(shepherds[0])

    [old] = (site.spool / "code").glob("agent-*.pyz")
    site.down()
    shells[1].open_barrier()
    until(lambda: not is_alive(shepherds[1]), "the second job's end")
    assert is_alive(old_daemon)
    with open(tree / "nodes/agent/launch/job_process.py", "a") as source:
        source.write("\n# The next release.\n")
    assert "takes no jobs" not in site.up().printed

    until(lambda: not is_alive(old_daemon), "the old daemon to leave")
    assert site.wait(ends_between)["exit_status"] == 7
    assert site.job(goes_on)["state"] == "running"
    sh = Shell(site, world.directory())
    sh.finish("sbatch -o out --wrap 'cat /proc/$PPID/cmdline'")
    [new] = (site.spool / "code").glob("agent-*.pyz")
    assert str(new) in sh.read("out")
    assert str(old) in Path(f"/proc/{shepherds[0]}/cmdline").read_text()

    sh(f"scancel {cancelled}")
    assert site.wait(cancelled)["state"] == "cancelled"
    shells[0].open_barrier()
    assert site.wait(goes_on)["exit_status"] == 7
    assert [sh.read("out") for sh in shells[:2]] == ["done\n", "done\n"]
    assert [int(sh.read("shepherd")) for sh in shells] == shepherds  # None was run twice.
    until(lambda: not any((site.spool / "attempts").iterdir()), "the results to be acknowledged")
    assert not any(site.scratch.iterdir())
    assert "Traceback" not in site.log()


def test_the_database_of_the_first_release_opens_whole_and_its_jobs_run(world, new_site):
    site = new_site()
    (private := site.home / "private").mkdir(parents=True)
    with closing(sqlite3.connect(private / "fairway.sqlite3")) as database:
        stored = (RELEASED / "0.1.0.sql").read_text()
        database.executescript(stored.replace("'root'", f"'{ME}'"))
    sh = Shell(
        site.up('[site]\ncheckpoint_directory = "' + str(world.directory()) + '"'),
        world.directory(),
    )
    assert sh("sacct -nXP -S 2026-01-01 -o JobID,JobName,State,CPUTimeRAW").split() == [
        *("1|done|COMPLETED|4", "2_1|tasks|COMPLETED|0", "2_2|tasks|FAILED|0"),
        *("2_3|tasks|COMPLETED|0", "5|held|PENDING|0", "6|later|PENDING|0"),
    ]
    assert site.api("GET", "projects/ocean/usage/").json()["total"] == {
        "core_seconds": 4,
        "gpu_seconds": 0,
        "runs": 4,
    }
    assert execute(site, "SELECT DISTINCT count_threads FROM nodes_node") == [(True,)]
    assert execute(site, "SELECT billing, billing_weights FROM scheduling_site") == [("sum", "{}")]
    sh("qrls 5")
    assert [site.wait(job_id)["state"] for job_id in (5, 6)] == ["completed", "completed"]
    assert sh.finish("sbatch --mem=0 --wrap true") == 7
    assert ",billing=1" in sh("sacct -nXP -j 7 -o AllocTRES")
    assert "Traceback" not in site.log()


def test_a_backup_of_the_released_database_restores_and_is_migrated(new_site, setup):
    site, sample = migrated(new_site(setup)), RELEASED / "backup-1.gz"
    assert "Restored 5 jobs and 5 charges" in site.fairway("restore", sample).stdout
    assert (site.home / "private/secret").read_text() == "sample"
    jobs = execute(site, "SELECT id, name, state, queue_choices FROM scheduling_job ORDER BY id")
    assert jobs == [
        (1, "done", "failed", ""),
        (2, "stopped", "cancelled", ""),
        (3, "tasks", "failed", ""),
        (6, "held", "held", "batch,long"),  # A later migration has worked that out.
        (7, "later", "held", ""),
    ]
    assert execute(site, "SELECT keep_events_days FROM scheduling_site") == [(None,)]
