"""`make run` on the oldest and the newest Python, and sites on the databases that centres have."""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from django.contrib.auth.models import User
from django.db import connection

from scheduling.db.bulk_upsert import write
from scheduling.models import Inbox
from tests.backup.support import execute, migrated
from tests.support import needs
from tests.support.servers import PgBouncer, Sshd
from tests.support.site import FAIRWAY, Shell, Site
from tests.support.waiting import until

TREE = Path(FAIRWAY[1]).parent
VERSIONS = [pytest.param(v, marks=pytest.mark.needs(f"python{v}")) for v in ("3.11", "3.14")]
over_ssh = pytest.mark.needs("postgresql", "sshd")


def one_node(site, ssh=True):
    return f'[[nodes]]\nname = "n01"\ncpus = 4\nmem = "4GB"\n{site.node_keys(ssh=ssh)}'


class MadeSite(Site):
    """A site that is started by `make run`, in a copy of the checkout that has nothing built."""

    def __init__(self, directory, database_url, python):
        super().__init__(directory, database_url)
        self.tree, self._python = directory / "checkout", python
        shutil.copytree(
            TREE, self.tree, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests")
        )
        for name in ("MAKEFLAGS", "MFLAGS", "MAKELEVEL", "VENV", "PYTHONDONTWRITEBYTECODE"):
            self.environment.pop(name, None)
        self.environment["PIP_NO_COMPILE"] = "0"  # As pip reads it, this turns compiling off.

    def command(self, name, *arguments):
        if name != "up":
            return [self.tree / ".venv/bin/fairway", name, *map(str, arguments)]
        make = f'exec make -C {self.tree} run PYTHON={self._python} ARGS="$*"'
        return ["sh", "-c", make, "sh", *map(str, arguments)]


@over_ssh
@pytest.mark.needs("make")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("version", VERSIONS)
def test_the_controller_and_the_agent_run_jobs_on_that_python(world, request, version):
    """The tests' own Python has its libraries. Any other gets them by `make run` in a new copy."""
    python, programs = needs.python(version), world.directory()
    site = world.new_site("postgresql")
    is_own_python = version == f"{sys.version_info.major}.{sys.version_info.minor}"
    if not is_own_python:
        site = MadeSite(world.path(), site.database_url, python)
    request.addfinalizer(site.close)
    (programs / "python3").symlink_to(python)
    path = f'ForceCommand PATH={programs}:$PATH; case "$SSH_ORIGINAL_COMMAND" in'
    path += ' *sftp*) exec /usr/lib/openssh/sftp-server;; *) eval "$SSH_ORIGINAL_COMMAND";; esac'
    site.sshd = Sshd(site.directory / "sshd", site.public_key(), path)
    sh = Shell(site.up(one_node(site), seconds=480), world.directory())
    if not is_own_python:
        assert f"version = {version}." in (site.tree / ".venv/pyvenv.cfg").read_text()

    sh.finish("sbatch -o out --wrap 'readlink /proc/$PPID/exe; srun hostname'")
    agents_python, host = sh.read("out").split()
    assert os.path.samefile(agents_python, python) and host == os.uname().nodename
    assert sh("srun hostname") == sh(f"{python} {site.home}/bin/srun hostname") == f"{host}\n"
    held = sh.submit("sbatch -H --wrap true")
    assert sh("squeue -ho %i:%t") == f"{held}:PD\n"
    assert site.fairway("doctor").stdout == "The database and 1 node agree.\n"
    assert "Traceback" not in site.log()


def test_the_classifiers_name_every_version_from_the_oldest_to_the_newest():
    named = re.findall(r"Python :: 3\.(\d+)", (TREE / "pyproject.toml").read_text())
    oldest, newest = (int(version.values[0][2:]) for version in (VERSIONS[0], VERSIONS[-1]))
    assert list(map(int, named)) == list(range(oldest, newest + 1))


@pytest.mark.needs("old sqlite")
def test_an_old_sqlite_migrates_runs_lists_and_backs_up(world, new_site):
    site, copy = new_site(from_nothing=True), migrated(new_site())
    # The usual library comes second, for the newer functions that Python links to and never calls.
    usual = re.search(r"/\S+/libsqlite3\.so\S*", Path("/proc/self/maps").read_text())[0]
    for each in (site, copy):
        each.environment["LD_PRELOAD"] = f"{needs.OLD_SQLITE} {usual}"
    asking = [sys.executable, "-c", "import sqlite3; print(sqlite3.sqlite_version)"]
    assert subprocess.check_output(asking, env=site.environment).startswith(b"3.32.")
    sh = Shell(site.up(), world.directory())
    first = sh.submit("sbatch -H --array 1-3 --wrap true")
    second = sh.submit(f"sbatch -d afterok:{first} --wrap 'srun hostname'")
    assert len(sh("squeue -h").splitlines()) == 2
    sh(f"qstat; sinfo; scontrol release {first}")
    assert site.wait(second)["state"] == "completed"
    assert sh("sacct -nXP -S 2025-01-01 -o State").split() == ["COMPLETED"] * 4
    assert site.api("GET", "overview/").ok
    site.fairway("backup", backup := world.path())
    assert "Restored 2 jobs" in copy.fairway("restore", "--rehearsal", backup).stdout
    assert "Traceback" not in site.log()


@pytest.mark.django_db
def test_no_statement_has_more_parameters_than_sqlite_takes():
    names = ["it's", "100%s", "a%%b", *map(str, range(1500))]
    if connection.vendor == "sqlite":
        connection.ensure_connection()
        before = connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
    try:
        write(users := [User(username=name) for name in names])
        assert dict(User.objects.values_list("username", "pk")) == {u.username: u.pk for u in users}
        found = User.objects.filter(pk__in=[user.pk for user in users[1:]], username__in=names[:-1])
        assert set(found.filter(email="").values_list("username", flat=True)) == set(names[1:-1])
        assert User.objects.filter(username__in=names, username__contains="'").count() == 1
        assert not Inbox.objects.filter(pk__in=range(-5, 2000)).exists()
    finally:
        if connection.vendor == "sqlite":
            connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, before)


@over_ssh
@pytest.mark.needs("pgbouncer")
def test_a_site_runs_through_pgbouncer_under_a_servers_time_limits(world, request, new_site):
    site = migrated(new_site("postgresql"))
    name = site.database_url.rpartition("/")[2]
    with psycopg.connect(site.database_url, autocommit=True) as own:
        for setting in ("idle_session_timeout = '1s'", "lock_timeout = '100ms'"):
            own.execute(f"ALTER DATABASE {name} SET {setting}")
        own.execute(f"ALTER DATABASE {name} SET statement_timeout = '1s'")
        own.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
        request.addfinalizer((bouncer := PgBouncer(world.path(), site.database_url)).stop)
        request.addfinalizer(site.close)
        site.environment["FAIRWAY_DATABASE_URL"] = bouncer.url
        sh = Shell(site.up(one_node(site)), world.directory())
        sh.finish("qsub -d . -m e -M someone@example.org", "true")
        until(lambda: list(site.home.glob("mail/*")))

        def has_lasted(condition):
            query = f"SELECT FROM pg_stat_activity WHERE datname = '{name}' AND {condition}"
            query += " AND state_change < clock_timestamp() - interval '1.5s'"
            return until(lambda: own.execute(query).rowcount, condition)

        has_lasted(
            "state = 'idle' AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')"
        )
        with psycopg.connect(site.database_url, options="-c lock_timeout=0") as slow_writer:
            slow_writer.execute("LOCK scheduling_turn IN EXCLUSIVE MODE")
            waiting = sh.start("srun hostname")
            has_lasted("wait_event_type = 'Lock'")
        assert waiting.communicate()[0] == f"{os.uname().nodename}\n"
        # By this name a standby finds the other connection of a leader that hangs.
        query = "SELECT FROM pg_locks, pg_stat_activity WHERE locktype = 'advisory'"
        assert own.execute(
            f"{query} AND application_name = 'fairway leader ' || pg_locks.pid"
        ).rowcount
    assert "Saved 2 jobs" in site.fairway("backup", world.path()).stderr
    assert site.fairway("doctor").stdout == "The database and 1 node agree.\n"
    assert execute(site, "SELECT epoch FROM scheduling_turn") == [(1,)]
    assert "Traceback" not in site.log()
