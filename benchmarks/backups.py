"""The time and memory of a backup and a restore of a long history, and their effect on starts.

    python -m benchmarks.backups [JOBS]

Each job has a script, a task, an attempt, a charge and four events.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psycopg

from benchmarks import long_history
from tests.backup.support import execute
from tests.support.profiles import hide_own_profile
from tests.support.site import Shell, Site

_MORE = """
    INSERT INTO scheduling_payload (job_id, script, launch_json)
    SELECT n, script, launch_json FROM scheduling_payload, generate_series(2, {count}) n;
    UPDATE scheduling_job SET ended_at = now() - interval '1095 days' WHERE id = 1;
    UPDATE scheduling_event SET at = now() - interval '1095 days';
    INSERT INTO scheduling_event (job_id, indices, attempt_id, at, kind, actor, text)
    SELECT job.id, indices, job.id, job.ended_at, kind, actor, text
    FROM scheduling_event event, scheduling_job job WHERE job.id > 1 ORDER BY job.id, event.id"""


def starts(site: Site, is_running: Callable[[], bool]) -> str:
    """Time starts, from `sbatch` to a job's first instruction, while `is_running()` is true."""
    sh, waits = Shell(site, site.directory), []
    while is_running():
        (mark := site.directory / "started").unlink(missing_ok=True)
        began = time.time()
        sh(f"sbatch -o /dev/null --wrap 'date +%s.%N > {mark}'")
        waits.append(1000 * (float(sh.wait_for("started", "\n")) - began))
        time.sleep(0.5)
    return f"starts take {statistics.median(waits):.0f} ms, at most {max(waits):.0f}"


def idle(site: Site, seconds: float) -> str:
    end = time.monotonic() + seconds
    return starts(site, lambda: time.monotonic() < end)


def measure(title: str, site: Site, *arguments: object, is_up: bool = False) -> None:
    began, quiet = time.monotonic(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(site.command(*arguments), env=site.environment, **quiet)
    ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
    start_times = starts(site, lambda: not os.waitid(os.P_PID, process.pid, ended)) if is_up else ""
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, title
    seconds, megabytes = time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6
    own = f"{usage.ru_utime + usage.ru_stime:.0f} s of its own CPU, {megabytes:.0f} MB of memory"
    print(f"{title}: {seconds:.0f} s, {own}; {start_times}", flush=True)


def back_up_and_prune(name: str, site: Site, path: Path) -> None:
    print(f"{name}, idle: {idle(site, 15)}")
    measure(f"Backup of {name}", site, "backup", path, is_up=True)
    print(f"The file has {path.stat().st_size / 1e6:.0f} MB")
    site.fairway("site", "apply", site.site_file("[site]\nkeep_events_days = 30"))
    print(f"{name}, while old events are removed: {idle(site, 125)}")
    [(oldest,)] = execute(site, "SELECT min(id) FROM scheduling_event")
    print(f"{oldest - 1:,} events were removed in that time", flush=True)
    site.clear()
    site.down()


def main(count: int) -> None:
    hide_own_profile()
    with long_history.site_with(count) as (site, _):
        with psycopg.connect(site.database_url, autocommit=True) as database:
            database.execute(_MORE.format(count=count))
            database.execute("VACUUM ANALYZE")
            database.execute("CREATE DATABASE restored")
        root = site.directory.parent
        back_up_and_prune("PostgreSQL", site, path := root / "site.backup")
        url = f"{site.database_url.rpartition('/')[0]}/restored"
        measure("Restore into PostgreSQL", Site(root / "restored", url), "restore", path)
        measure("Restore into SQLite", sqlite := Site(root / "sqlite"), "restore", path)
        try:
            back_up_and_prune("SQLite", sqlite.up(), path)
        finally:
            sqlite.close()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
