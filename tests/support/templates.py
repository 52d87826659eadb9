"""Migrated databases with nothing else in them. A copy costs far less than the migrations."""

import secrets
import sqlite3
from contextlib import closing

import psycopg

from tests.support.site import SQLITE_FILE, Site

# A migration draws the site's key, which names its spools and cgroups: no two sites may share one.
_NEW_KEY = "UPDATE scheduling_site SET key = '{}'"


class Templates:
    """Each method fills a site's database, unless the test has put something there."""

    def __init__(self, world):
        self._world, self._sites = world, {}

    def _migrated(self, kind, new_database):
        if kind not in self._sites:
            site = Site(self._world.path(), new_database())
            site.fairway("site", "export")
            self._sites[kind] = site
        return self._sites[kind]

    def fill_sqlite(self, site):
        if (path := site.home / SQLITE_FILE).exists():
            return
        template = self._migrated("sqlite", str).home / SQLITE_FILE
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
        template = self._migrated("postgresql", postgres.new_database)
        postgres.replace(site.database_url, template.database_url)
        with psycopg.connect(site.database_url) as connection:
            connection.execute(_NEW_KEY.format(secrets.token_hex(6)))
