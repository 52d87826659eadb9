"""Processes that find a database of an older or a newer release."""

import fcntl
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from portal.server import schema_upgrade
from tests.backup.support import execute, migrated
from tests.support.waiting import until


@contextmanager
def migration_lock_held(site):
    """Yield a function that counts the processes that are waiting to migrate."""
    if site.database_url:
        with psycopg.connect(site.database_url) as database:
            database.execute(
                f"SELECT pg_advisory_lock_shared({schema_upgrade.LOCK})"
            )  # As a backup.
            waiting = f"SELECT FROM pg_locks WHERE objid = {schema_upgrade.LOCK} AND NOT granted"
            yield lambda: database.execute(waiting).rowcount
        return
    lock = os.open(site.home / "private", os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    yield lambda: Path("/proc/locks").read_text().count(f":{os.fstat(lock).st_ino} ") - 1
    os.close(lock)


@pytest.mark.both_setups
def test_processes_that_start_together_migrate_once_and_refuse_a_newer_database(new_site, setup):
    site = migrated(new_site(setup))
    execute(site, "DROP TABLE django_session")
    execute(site, "DELETE FROM django_migrations WHERE app = 'sessions'")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with migration_lock_held(site) as waiting:
        command = site.command("site", "export")
        processes = [subprocess.Popen(command, env=site.environment, **pipes) for _ in range(2)]
        until(lambda: waiting() == 2, "both to wait")
    printed = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], printed
    assert execute(site, "SELECT count(*) FROM django_migrations WHERE app = 'sessions'") == [(1,)]

    newer = "'scheduling', '9999_later', '2030-01-01 00:00:00'"
    execute(site, f"INSERT INTO django_migrations (app, name, applied) VALUES ({newer})")
    done = site.fairway("site", "export", check=False)
    assert done.returncode == 1
    assert "the database is from a newer release" in done.stderr
    assert "scheduling.9999_later" in done.stderr
