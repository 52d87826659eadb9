"""Processes that find the database behind them, or ahead."""

import sqlite3
import subprocess
from contextlib import closing

import psycopg


def execute(site, statement):
    if site.database_url:
        database = psycopg.connect(site.database_url)
    else:
        database = sqlite3.connect(site.home / "private/fairway.sqlite3")
    with closing(database), database:
        cursor = database.execute(statement)
        return cursor.fetchall() if cursor.description else None


def test_processes_that_start_together_migrate_once_and_refuse_a_newer_database(new_site, setup):
    site = new_site(setup, from_nothing=True)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = site.command("site", "export")
    processes = [subprocess.Popen(command, env=site.environment, **pipes) for _ in range(2)]
    printed = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], printed
    assert execute(site, "SELECT count(*) FROM scheduling_turn") == [(1,)]

    newer = "'scheduling', '9999_later', '2030-01-01 00:00:00'"
    execute(site, f"INSERT INTO django_migrations (app, name, applied) VALUES ({newer})")
    done = site.fairway("serve", "scheduler", check=False)
    assert done.returncode == 1
    assert "the database is from a newer release" in done.stderr
    assert "scheduling.9999_later" in done.stderr
