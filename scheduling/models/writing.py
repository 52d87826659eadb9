"""Writing many rows quickly. A pass is short enough that building SQL in the ORM is most of it."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, models

MOST_VALUES = 30_000  # In one statement; SQLite takes 32,766.
Fields = tuple["models.Field[Any, Any]", ...]


@cache
def _parts(
    model: type[models.Model], keyed: bool, sums: tuple[str, ...]
) -> tuple[Fields, str, str]:
    """The fields to write, and the SQL before and after their values."""
    meta = model._meta
    fields = tuple(field for field in meta.concrete_fields if keyed or not field.primary_key)
    table, key = f'"{meta.db_table}"', f'"{meta.pk.column}"'
    columns = [f'"{field.column}"' for field in fields]
    if sums:
        same = ", ".join(column for column in columns if column.strip('"') not in sums)
        changes = (f'"{name}" = {table}."{name}" + EXCLUDED."{name}"' for name in sums)
    else:
        same, changes = key, (f"{name} = EXCLUDED.{name}" for name in columns if name != key)
    conflict = f"ON CONFLICT ({same}) DO UPDATE SET {', '.join(changes)}" * (keyed or bool(sums))
    return fields, f"INSERT INTO {table} ({', '.join(columns)})", f"{conflict} RETURNING {key}"


def write(rows: Iterable[models.Model], sums: tuple[str, ...] = ()) -> None:
    """Insert or update rows of one model, and give the new ones their keys.

    With `sums`, those fields are added to the row that agrees in all the others, if there is one.
    """
    rows = list(rows)
    for group in ([r for r in rows if r.pk is not None], [r for r in rows if r.pk is None]):
        if group:
            fields, head, tail = _parts(type(group[0]), group[0].pk is not None, sums)
            for start in range(0, len(group), size := MOST_VALUES // len(fields)):
                _insert(group[start : start + size], fields, head, tail)


def _insert(rows: Sequence[models.Model], fields: Fields, head: str, tail: str) -> None:
    connection, values = connections[DEFAULT_DB_ALIAS], []
    for row in rows:
        for field in fields:
            value = getattr(row, field.attname)
            # It may point to a row that had no key yet when it was made.
            if value is None and (other := row._state.fields_cache.get(field.name)):
                row.__dict__[field.attname] = value = other.pk
            values.append(field.get_db_prep_save(value, connection))
    places = ", ".join([f"({', '.join(['%s'] * len(fields))})"] * len(rows))
    with connection.cursor() as cursor:
        cursor.execute(f"{head} VALUES {places} {tail}", values)
        # Keys are given out in the order of the rows, but need not come back in it.
        for row, (key,) in zip(rows, sorted(cursor.fetchall()), strict=True):
            row.pk = key if row.pk is None else row.pk
            row._state.adding, row._state.db = False, DEFAULT_DB_ALIAS
