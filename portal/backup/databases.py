"""Whole tables out of either database, and into either, in one form.

That form is SQLite's own as Django uses it, which PostgreSQL can both write and read. So no value
but bytes passes through a conversion in Python, and the ORM is not involved.
"""

import abc
import base64
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psycopg
from django.core.management.color import no_style
from django.db import DataError, connection, models, transaction
from django.db.migrations.loader import MigrationLoader

from portal.backup.file import Rows
from portal.server import schema_upgrade

Model = type[models.Model]
BYTES = "BinaryField"
_ROWS_AT_ONCE, _LARGE_ROWS_AT_ONCE = 1000, 20  # A job's script may have megabytes.
_FROM_POSTGRESQL = {
    "BooleanField": "{}::int",
    "DateField": "to_char({}, 'YYYY-MM-DD')",
    "DateTimeField": (
        "replace(to_char({} AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US'), '.000000', '')"
    ),
    "GenericIPAddressField": "host({})",
    "JSONField": "{}::text",
    "UUIDField": "replace({}::text, '-', '')",
}
_INDEXES_AND_REFERENCES = """
    SELECT format('DROP INDEX %%s', indexrelid::regclass), pg_get_indexdef(indexrelid)
    FROM pg_index WHERE indrelid = ANY(%(tables)s::regclass[])
        AND indexrelid NOT IN (SELECT conindid FROM pg_constraint)
    UNION ALL
    SELECT format('ALTER TABLE %%s DROP CONSTRAINT %%I', conrelid::regclass, conname),
        format('ALTER TABLE %%s ADD CONSTRAINT %%I %%s', conrelid::regclass, conname,
            pg_get_constraintdef(oid))
    FROM pg_constraint WHERE conrelid = ANY(%(tables)s::regclass[]) AND contype = 'f'"""


def models_at(loader: MigrationLoader, applied: Iterable[tuple[str, str]]) -> dict[str, Model]:
    """By table: those of every app, as they were after these migrations."""
    state = loader.project_state([key for key in applied if key in loader.graph.nodes])
    found = state.apps.get_models(include_auto_created=True)
    return {m._meta.db_table: m for m in found if m._meta.managed and not m._meta.proxy}


def kinds(model: Model) -> dict[str, str]:
    """Each column's, by Django's name for it."""

    def kind(field: Any) -> str:
        return kind(field.target_field) if field.is_relation else str(field.get_internal_type())

    return {str(field.column): kind(field) for field in model._meta.local_concrete_fields}


def _quoted(*names: str) -> str:
    return ", ".join(map(connection.ops.quote_name, names))


def _run(sql: str, values: Any = None) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(sql, values)
        return list(cursor.fetchall()) if cursor.description else []


def has_rows(table: str) -> bool:
    return bool(_run(f"SELECT 1 FROM {_quoted(table)} LIMIT 1"))


def empty(tables: Iterable[str]) -> None:
    for statement in connection.ops.sql_flush(no_style(), list(tables), reset_sequences=True):
        _run(statement)


class Database(abc.ABC):
    @abc.abstractmethod
    def snapshot(self) -> AbstractContextManager[None]:
        """The block reads the database as it was at one moment, and holds up no writer."""

    @abc.abstractmethod
    def rebuilding(self) -> AbstractContextManager[None]:
        """One transaction, in which migrations can run."""

    @abc.abstractmethod
    def last_id(self, model: Model) -> int:
        """So that the id of a row that was deleted is not given to another."""

    @abc.abstractmethod
    def set_last_id(self, model: Model, last: int) -> None: ...

    @abc.abstractmethod
    def drop(self, tables: list[str]) -> None: ...

    @abc.abstractmethod
    def in_bulk(self, tables: list[str]) -> AbstractContextManager[None]:
        """Indexes are built, and references checked, once and at the end of the block."""

    @abc.abstractmethod
    def _portable(self, column: str, kind: str) -> str: ...

    @abc.abstractmethod
    def _insert(self, into: str, width: int, rows: Iterator[list[Any]]) -> None: ...

    def read(self, model: Model) -> Iterator[Rows]:
        columns = kinds(model)
        values = ", ".join(self._portable(_quoted(name), kind) for name, kind in columns.items())
        size = _LARGE_ROWS_AT_ONCE if BYTES in columns.values() else _ROWS_AT_ONCE
        with connection.chunked_cursor() as cursor:
            cursor.execute(f"SELECT {values} FROM {_quoted(model._meta.db_table)}")
            while rows := cursor.fetchmany(size):
                yield rows

    def load(self, model: Model, columns: list[str], batches: Iterable[list[list[Any]]]) -> None:
        known = kinds(model)
        encoded = [place for place, name in enumerate(columns) if known[name] == BYTES]

        def rows() -> Iterator[list[Any]]:
            for batch in batches:
                for place in encoded:
                    for row in batch:
                        row[place] = None if row[place] is None else base64.b64decode(row[place])
                yield from batch

        self._insert(f"{_quoted(model._meta.db_table)} ({_quoted(*columns)})", len(columns), rows())


class _Postgresql(Database):
    def _be_patient(self) -> None:
        """The file may be a slow pipe."""
        _run("SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL statement_timeout = 0")

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        # A snapshot would show a table as empty if a migration rewrote it meanwhile.
        with schema_upgrade.lock(shared=True), transaction.atomic():
            _run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            self._be_patient()
            yield

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        with transaction.atomic():
            self._be_patient()
            yield

    def _sequence(self, model: Model) -> str:
        meta = model._meta
        where = [_quoted(meta.db_table), meta.pk.column]
        return str(_run("SELECT pg_get_serial_sequence(%s, %s)", where)[0][0])

    def last_id(self, model: Model) -> int:
        query = f"SELECT last_value - (NOT is_called)::int FROM {self._sequence(model)}"
        return int(_run(query)[0][0])

    def set_last_id(self, model: Model, last: int) -> None:
        _run("SELECT setval(%s, %s)", [self._sequence(model), last])

    def drop(self, tables: list[str]) -> None:
        if tables:
            _run(f"DROP TABLE {_quoted(*tables)}")

    @contextmanager
    def in_bulk(self, tables: list[str]) -> Iterator[None]:
        parts = _run(_INDEXES_AND_REFERENCES, {"tables": [*map(_quoted, tables)]})
        for removal, _ in parts:
            _run(removal)
        yield
        for _, definition in parts:
            _run(definition)
        _run(f"ANALYZE {_quoted(*tables)}")

    def _portable(self, column: str, kind: str) -> str:
        return _FROM_POSTGRESQL.get(kind, "{}").format(column)

    def _insert(self, into: str, width: int, rows: Iterator[list[Any]]) -> None:
        with (
            connection.cursor() as cursor,
            connection.wrap_database_errors,
            cursor.copy(f"COPY {into} FROM STDIN (FREEZE)") as copy,
        ):
            for row in rows:
                try:
                    copy.write_row(row)
                except psycopg.DataError as error:  # Unlike the server's own, it names no row.
                    raise DataError(f"{error}, in row {row[0]} of {into.split()[0]}") from None


class _Sqlite(Database):
    @contextmanager
    def snapshot(self) -> Iterator[None]:
        _run("BEGIN DEFERRED")  # Django's own transactions begin by locking other writers out.
        try:
            yield
        finally:
            _run("ROLLBACK")

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        with connection.constraint_checks_disabled(), transaction.atomic():
            yield

    def last_id(self, model: Model) -> int:
        found = _run("SELECT seq FROM sqlite_sequence WHERE name = %s", [model._meta.db_table])
        return int(found[0][0]) if found else 0

    def set_last_id(self, model: Model, last: int) -> None:
        _run("DELETE FROM sqlite_sequence WHERE name = %s", [model._meta.db_table])
        _run("INSERT INTO sqlite_sequence VALUES (%s, %s)", [model._meta.db_table, last])

    def drop(self, tables: list[str]) -> None:
        for table in tables:
            _run(f"DROP TABLE {_quoted(table)}")

    @contextmanager
    def in_bulk(self, tables: list[str]) -> Iterator[None]:
        indexes = _run("SELECT name, sql FROM sqlite_master WHERE type = 'index' AND sql NOT NULL")
        for name, _ in indexes:
            _run(f"DROP INDEX {_quoted(name)}")
        yield
        for _, definition in indexes:
            _run(definition)
        connection.check_constraints()

    def _portable(self, column: str, kind: str) -> str:
        """Django converts only what has a declared type, which an expression has not."""
        return f"CAST({column} AS BLOB)" if kind == BYTES else f"+{column}"

    def _insert(self, into: str, width: int, rows: Iterator[list[Any]]) -> None:
        statement = f"INSERT INTO {into} VALUES ({', '.join('?' * width)})"
        with connection.wrap_database_errors:
            connection.connection.executemany(statement, rows)


def current() -> Database:
    return _Postgresql() if connection.vendor == "postgresql" else _Sqlite()
