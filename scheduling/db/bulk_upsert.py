"""Inserting or updating many rows of one model with a statement that is built only once.

A pass writes so few rows that building the SQL is most of what `bulk_create` costs.
benchmarks/private_queries.py measures the difference. PostgreSQL gets the rows as one JSON value,
so that the statement is the same for any number of rows. No model signals are sent.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from functools import cache, lru_cache
from typing import Any
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connection, models

from scheduling.db import prepared_queries
from scheduling.db.connections import max_sqlite_parameters
from scheduling.models.fields import IndexSetField

MAX_VALUES = 30_000  # In one statement.
# Values of these field types need only a Python conversion, which is faster than Django's.
_SIMPLE_CONVERTERS: dict[type, Callable[[Any], object]] = {
    models.ForeignKey: int,
    models.BooleanField: bool,
    models.IntegerField: int,
    models.FloatField: float,
    models.CharField: str,
    models.TextField: str,
    IndexSetField: str,
}


def write(
    rows: Iterable[models.Model], sums: tuple[str, ...] = (), unchanged: tuple[str, ...] = ()
) -> None:
    """Insert or update rows of one model, and set the primary keys of the new ones.

    The fields named in `sums` are added to the stored row that agrees in all other fields, if there
    is one. Rows that are written in this way get no primary keys. The text fields named in
    `unchanged` keep their stored values, so the rows must be stored already.
    """
    rows = list(rows)
    with_pk = [row for row in rows if row.pk is not None]
    without_pk = [row for row in rows if row.pk is None]
    for group, has_pk in ((with_pk, True), (without_pk, False)):
        if not group:
            continue
        as_json = prepared_queries.on_postgresql()
        upsert = _cached_upsert(type(group[0]), has_pk, sums, unchanged, as_json)
        max_values = MAX_VALUES if as_json else min(MAX_VALUES, max_sqlite_parameters(connection))
        batch_size = max_values // len(upsert.columns)
        for start in range(0, len(group), batch_size):
            upsert.run(group[start : start + batch_size])


class _Upsert:
    """The parts of one model's INSERT statement, and a converter for each of its columns."""

    def __init__(
        self,
        model: type[models.Model],
        has_pk: bool,
        sums: tuple[str, ...],
        unchanged: tuple[str, ...],
        as_json: bool,
    ) -> None:
        meta = model._meta
        fields = [field for field in meta.concrete_fields if has_pk or not field.primary_key]
        self.as_json = as_json
        self.sets_pks = not (has_pk or sums)
        self.columns = [
            (field.attname, _blank if field.name in unchanged else self._converter(field))
            for field in fields
        ]
        self.relations = [(field.attname, field.name) for field in fields if field.is_relation]

        table = f'"{meta.db_table}"'
        pk = f'"{meta.pk.column}"'
        names = [f'"{field.column}"' for field in fields]
        listed = ", ".join(names)
        self.insert_clause = f"INSERT INTO {table} ({listed})"
        self.json_source = f"SELECT {listed} FROM json_populate_recordset(NULL::{table}, %s)"
        if sums:
            unique = ", ".join(name for name in names if name.strip('"') not in sums)
            updates = (f'"{name}" = {table}."{name}" + EXCLUDED."{name}"' for name in sums)
            self.last_clause = f"ON CONFLICT ({unique}) DO UPDATE SET {', '.join(updates)}"
        elif has_pk:
            kept = {pk, *(f'"{name}"' for name in unchanged)}
            updates = (f"{name} = EXCLUDED.{name}" for name in names if name not in kept)
            self.last_clause = f"ON CONFLICT ({pk}) DO UPDATE SET {', '.join(updates)}"
        else:
            self.last_clause = f"RETURNING {pk}" if as_json else ""

    def _converter(self, field: "models.Field[Any, Any]") -> Callable[[Any], object]:
        for field_type, convert in _SIMPLE_CONVERTERS.items():
            if isinstance(field, field_type):
                return convert
        if self.as_json:
            return field.get_prep_value

        def for_sqlite(value: object) -> object:
            return field.get_db_prep_save(value, connection)

        # The rows of one change set nearly all have the same time.
        return lru_cache(1)(for_sqlite) if isinstance(field, models.DateTimeField) else for_sqlite

    def _values(self, row: models.Model) -> dict[str, object]:
        attributes = vars(row)
        for attname, name in self.relations:
            # The related row may have had no primary key yet when it was assigned.
            if attributes[attname] is None and (related := getattr(row, name, None)):
                attributes[attname] = related.pk
        return {
            name: None if (value := getattr(row, name)) is None else convert(value)
            for name, convert in self.columns
        }

    def run(self, rows: Sequence[models.Model]) -> None:
        """Write the rows in one statement."""
        records = [self._values(row) for row in rows]
        parameters: list[object]
        if self.as_json:
            source = self.json_source
            parameters = [_encode_json(records)]
        else:
            placeholders = f"({', '.join(['%s'] * len(self.columns))})"
            source = f"VALUES {', '.join([placeholders] * len(rows))}"
            parameters = [value for record in records for value in record.values()]
        pks = prepared_queries.run(f"{self.insert_clause} {source} {self.last_clause}", parameters)
        if self.sets_pks and not self.as_json:
            # SQLite has RETURNING only from 3.35 on. It has one writer, so keys are consecutive.
            [(last_pk,)] = prepared_queries.run("SELECT last_insert_rowid()")
            pks = [(last_pk - offset,) for offset in range(len(rows))]
        # Keys are assigned in the order of the rows, but need not be returned in that order.
        for row, (pk,) in zip(rows, sorted(pks), strict=False):
            row.pk = pk
        for row in rows:  # Mark the instances as stored, as `save` does.
            row._state.adding = False
            row._state.db = DEFAULT_DB_ALIAS


def _blank(_: str) -> str:
    """Stand in for a text that the statement must have, but does not store."""
    return ""


def _as_text(value: date | UUID | bytes) -> str:
    """Return PostgreSQL's text form of a value for which JSON has no type."""
    return str(value) if isinstance(value, date | UUID) else f"\\x{value.hex()}"


_cached_upsert = cache(_Upsert)
_encode_json = json.JSONEncoder(default=_as_text, ensure_ascii=False, separators=(",", ":")).encode
