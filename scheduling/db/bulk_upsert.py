"""Writing many rows quickly. A pass is short enough that building SQL in the ORM is most of it.

PostgreSQL gets the rows as one JSON value, so that the statement is the same however many they are.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from functools import cache
from typing import Any
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connection, models

from scheduling.db import prepared_queries
from scheduling.db.connections import most_sqlite_values

MAX_VALUES = 30_000  # In one statement.
_PLAIN: dict[type, Callable[[Any], object]] = {
    models.ForeignKey: int,
    models.IntegerField: int,
    models.FloatField: float,
    models.CharField: str,
    models.TextField: str,
}


def write(rows: Iterable[models.Model], sums: tuple[str, ...] = ()) -> None:
    """Insert or update rows of one model, and give the new ones their keys.

    With `sums`, those fields are added to the row that agrees in all the others, if there is one.
    Such rows get no keys.
    """
    rows = list(rows)
    for group in ([r for r in rows if r.pk is not None], [r for r in rows if r.pk is None]):
        if group:
            as_json = prepared_queries.on_postgresql()
            upsert = _upsert(type(group[0]), group[0].pk is not None, sums, as_json)
            most = MAX_VALUES if as_json else min(MAX_VALUES, most_sqlite_values(connection))
            for start in range(0, len(group), size := most // len(upsert.columns)):
                upsert.run(group[start : start + size])


class _Upsert:
    def __init__(
        self, model: type[models.Model], keyed: bool, sums: tuple[str, ...], as_json: bool
    ) -> None:
        meta, self.as_json = model._meta, as_json
        fields = [f for f in meta.concrete_fields if keyed or not f.primary_key]
        self.columns = [(field.attname, self._converter(field)) for field in fields]
        self.relations = [(field.attname, field.name) for field in fields if field.is_relation]
        table, key = f'"{meta.db_table}"', f'"{meta.pk.column}"'
        names = [f'"{field.column}"' for field in fields]
        if sums:
            same = ", ".join(name for name in names if name.strip('"') not in sums)
            changes = (f'"{name}" = {table}."{name}" + EXCLUDED."{name}"' for name in sums)
        else:
            same, changes = key, (f"{name} = EXCLUDED.{name}" for name in names if name != key)
        listed = ", ".join(names)
        self.head = f"INSERT INTO {table} ({listed})"
        self.source = f"SELECT {listed} FROM json_populate_recordset(NULL::{table}, %s)"
        conflict = f"ON CONFLICT ({same}) DO UPDATE SET {', '.join(changes)}"
        self.gives_keys = not (keyed or sums)
        self.tail = f"RETURNING {key}" * as_json if self.gives_keys else conflict

    def _converter(self, field: "models.Field[Any, Any]") -> Callable[[Any], object]:
        if plain := next((to for kind, to in _PLAIN.items() if isinstance(field, kind)), None):
            return plain
        if not self.as_json:
            return lambda value: field.get_db_prep_save(value, connection)
        return field.get_prep_value

    def _values(self, row: models.Model) -> dict[str, object]:
        own = row.__dict__
        for attname, name in self.relations:  # It may point to a row that had no key back then.
            if own[attname] is None and (other := row._state.fields_cache.get(name)):
                own[attname] = other.pk
        return {
            name: None if (value := getattr(row, name)) is None else convert(value)
            for name, convert in self.columns
        }

    def run(self, rows: Sequence[models.Model]) -> None:
        records = [self._values(row) for row in rows]
        values: list[object]
        if self.as_json:
            source, values = self.source, [_encode(records)]
        else:
            places = f"({', '.join(['%s'] * len(self.columns))})"
            source = f"VALUES {', '.join([places] * len(rows))}"
            values = [value for record in records for value in record.values()]
        keys = prepared_queries.run(f"{self.head} {source} {self.tail}", values)
        if self.gives_keys and not self.as_json:
            # SQLite has RETURNING only from 3.35 on. It has one writer, so the keys are in a row.
            [(last,)] = prepared_queries.run("SELECT last_insert_rowid()")
            keys = [(last - back,) for back in range(len(rows))]
        # Keys are given out in the order of the rows, but need not come back in it.
        for row, (key,) in zip(rows, sorted(keys), strict=False):
            row.pk = key
        for row in rows:
            row._state.adding, row._state.db = False, DEFAULT_DB_ALIAS


def _as_text(value: date | UUID | bytes) -> str:
    return str(value) if isinstance(value, date | UUID) else f"\\x{value.hex()}"


_upsert = cache(_Upsert)
_encode = json.JSONEncoder(default=_as_text, ensure_ascii=False, separators=(",", ":")).encode
