"""Helpers that read and write a site's database and its backup files."""

import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg

RELEASED = Path(__file__).parents[1] / "site/released"


def execute(site, statement):
    if site.database_url:
        database = psycopg.connect(site.database_url)
    else:
        database = sqlite3.connect(site.home / "private/fairway.sqlite3", timeout=60)
    with closing(database), database:
        cursor = database.execute(statement)
        return cursor.fetchall() if cursor.description else None


def migrated(site):
    """Give the site a copy of a migrated, unused database, and return the site."""
    site.command("doctor")
    return site


def lines_of(data):
    return [json.loads(line) for line in gzip.decompress(data).splitlines()]


def packed(lines):
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    return gzip.compress(text.encode())


def tables_of(data):
    """A backup's rows, by table and first column. JSON is parsed, since databases format it."""
    tables = {}
    for line in lines_of(data)[1:-1]:
        if isinstance(line, dict):
            columns, rows = line["columns"], tables.setdefault(line["table"], {})
        else:
            rows |= {row[0]: dict(zip(columns, map(_parsed, row), strict=True)) for row in line}
    return tables


def _parsed(value):
    try:
        return json.loads(value) if value[0] in "[{" else value
    except (TypeError, IndexError, ValueError):
        return value
