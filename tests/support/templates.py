"""Migrated databases with nothing else in them. A copy costs far less than the migrations."""

import fcntl
import secrets
import sqlite3
import subprocess
from contextlib import closing

import psycopg

from tests.support import needs
from tests.support.site import SQLITE_FILE, Site

# A migration draws the site's key, which names its spools and cgroups: no two sites may share one.
_NEW_KEY = "UPDATE scheduling_site SET key = '{}'"


def _run(program, *arguments):
    command = [f"{needs.postgres_directory()}/{program}", *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def copy_postgresql(source_url, target_url):
    """Fill an empty database from another, which may be on another server."""
    dump = subprocess.check_output([f"{needs.postgres_directory()}/pg_dump", source_url])
    command = [f"{needs.postgres_directory()}/psql", "-X", "--set=ON_ERROR_STOP=1", target_url]
    subprocess.run(command, input=dump, check=True, stdout=subprocess.DEVNULL)


class Templates:
    """Each method fills a site's database, unless the test has put something there."""

    def __init__(self, world, shared):
        """The test processes of one run share their migrated databases through `shared`."""
        self._world, self._shared, self._postgresql = world, shared, None

    def _saved(self, name, save):
        with open(self._shared / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (path := self._shared / name).exists():
                save(draft := path.with_suffix(".draft"))
                draft.rename(path)
        return path

    def _migrate(self, url=""):
        (site := Site(self._world.path(), url)).fairway("site", "export")
        return site

    def _save_sqlite(self, path):
        with closing(sqlite3.connect(self._migrate().home / SQLITE_FILE)) as database:
            database.execute("VACUUM INTO ?", [str(path)])

    def _postgresql_template(self, postgres):
        def save(path):
            _run("pg_dump", "--file", path, self._migrate(postgres.new_database()).database_url)

        if not self._postgresql:
            dump, url = self._saved("migrated.sql", save), postgres.new_database()
            _run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", "--file", dump, url)
            self._postgresql = url
        return self._postgresql

    def fill_sqlite(self, site):
        if (path := site.home / SQLITE_FILE).exists():
            return
        template = self._saved("migrated.sqlite3", self._save_sqlite)
        site.home.mkdir(exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        with closing(sqlite3.connect(template)) as source, closing(sqlite3.connect(path)) as copy:
            source.backup(copy)
            with copy:
                copy.execute(_NEW_KEY.format(secrets.token_hex(6)))

    def fill_postgresql(self, postgres, site):
        with psycopg.connect(site.database_url) as connection:
            if connection.execute("SELECT FROM pg_tables WHERE schemaname = 'public'").rowcount:
                return
        postgres.replace(site.database_url, self._postgresql_template(postgres))
        # A database has a thousand files. Deleting them is quick until the kernel has written them
        # out, and can take minutes at the end of a run, on a disk that discards freed blocks.
        site.on_close.callback(postgres.drop, site.database_url)
        with psycopg.connect(site.database_url) as connection:
            connection.execute(_NEW_KEY.format(secrets.token_hex(6)))
