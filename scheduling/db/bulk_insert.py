"""Inserting many rows from plain values, where a model instance for each would cost too much."""

import json
from collections.abc import Sequence
from typing import Any

from django.db import connection, models

from scheduling.db import prepared_queries


def insert_values(
    model: type[models.Model], columns: Sequence[str], rows: Sequence[Sequence[Any]]
) -> None:
    """Insert rows in order. Each value must be a string, a number, a boolean or None."""
    if not rows:
        return
    table = f'"{model._meta.db_table}"'
    listed = ", ".join(f'"{column}"' for column in columns)
    insert = f"INSERT INTO {table} ({listed})"
    if prepared_queries.on_postgresql():
        records = json.dumps([dict(zip(columns, row, strict=True)) for row in rows])
        source = f"SELECT {listed} FROM json_populate_recordset(NULL::{table}, %s)"
        prepared_queries.run(f"{insert} {source}", [records])
    else:
        with connection.cursor() as cursor:
            cursor.executemany(f"{insert} VALUES ({', '.join(['%s'] * len(columns))})", rows)
