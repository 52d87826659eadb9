"""A fresh database for each seed, in which transactions really commit."""

import os
import sqlite3
from contextlib import closing, contextmanager

from django.db import connection


def scratch_database():
    """Return a context in which Django uses a copy of its database, which is then discarded."""
    return _sqlite_copy() if connection.vendor == "sqlite" else _postgresql_copy()


@contextmanager
def _sqlite_copy():
    connection.ensure_connection()
    with closing(sqlite3.connect(":memory:")) as original:
        connection.connection.backup(original)
        try:
            yield
        finally:
            original.backup(connection.connection)


@contextmanager
def _postgresql_copy():
    original = connection.settings_dict["NAME"]
    suffix = f"seed{os.getpid()}"
    connection.creation.clone_test_db(suffix, verbosity=0, autoclobber=True)
    copy = connection.creation.get_test_db_clone_settings(suffix)["NAME"]
    _switch_to(copy)
    try:
        yield
    finally:
        _switch_to(original)
        with connection.cursor() as cursor:
            cursor.execute(f'DROP DATABASE "{copy}"')


def _switch_to(name):
    connection.close()
    connection.settings_dict["NAME"] = name
