"""Applying the same site file at the start of many tests, at a fraction of the cost.

The first test really applies it. Later ones get a copy of the rows which that left in SQLite.
"""

import json

from django.db import connection

from scheduling.config import cluster_config
from scheduling.sitefile import applying, schema

_changed_tables = {}  # By the site file: the rows of each table that applying it changed.


def apply_to_empty_site(sections):
    """Apply a site file to a database that is as the migrations left it.

    The rows keep the times of the first call, so freeze the clock if times matter.
    """
    key = json.dumps(sections)
    if connection.vendor != "sqlite":
        _apply(sections)
    elif key in _changed_tables:
        _write_tables(_changed_tables[key])
        cluster_config.announce_change()  # Or an earlier test's cached config would be used.
    else:
        before = _read_tables()
        _apply(sections)
        after = _read_tables()
        _changed_tables[key] = {name: rows for name, rows in after.items() if rows != before[name]}


def _apply(sections):
    applying.apply(schema.SiteFile.model_validate(sections))


def _read_tables():
    tables = {}
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names():
            columns = cursor.execute(f'PRAGMA table_info("{table}")').fetchall()
            # With a unary plus, a value comes as it is stored and not as a Python date or boolean.
            selected = ", ".join(f'+"{name}"' for _, name, *_ in columns)
            tables[table] = cursor.execute(f'SELECT {selected} FROM "{table}"').fetchall()
    return tables


def _write_tables(tables):
    with connection.cursor() as cursor:
        for table, rows in tables.items():
            cursor.execute(f'DELETE FROM "{table}"')
            if rows:
                placeholders = ", ".join(["%s"] * len(rows[0]))
                cursor.executemany(f'INSERT INTO "{table}" VALUES ({placeholders})', rows)
