"""Reads and loads whole tables, on SQLite or PostgreSQL, in one portable form.

That form is the one in which Django stores values in SQLite, and PostgreSQL can both write and read
it. So only binary values are converted in Python, and the ORM is not involved.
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
_BATCH_ROWS = 1000
_BINARY_BATCH_ROWS = 20  # A job's script may have megabytes.
# For each field type that needs one, the SQL that gives a PostgreSQL column in the portable form.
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
# For each plain index and foreign key of some tables, the SQL to drop it and to make it again.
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
    """Return every app's models by table name, as they were after these migrations."""
    state = loader.project_state([key for key in applied if key in loader.graph.nodes])
    all_models = state.apps.get_models(include_auto_created=True)
    return {
        model._meta.db_table: model
        for model in all_models
        if model._meta.managed and not model._meta.proxy
    }


def column_types(model: Model) -> dict[str, str]:
    """Return Django's field type for each column. A foreign key has the type of its target."""

    def kind(field: Any) -> str:
        return kind(field.target_field) if field.is_relation else str(field.get_internal_type())

    return {str(field.column): kind(field) for field in model._meta.local_concrete_fields}


def _quoted(*names: str) -> str:
    return ", ".join(map(connection.ops.quote_name, names))


def _execute(sql: str, values: Any = None) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(sql, values)
        return list(cursor.fetchall()) if cursor.description else []


def has_rows(table: str) -> bool:
    return bool(_execute(f"SELECT 1 FROM {_quoted(table)} LIMIT 1"))


def empty(tables: Iterable[str]) -> None:
    """Delete all rows of these tables, and reset their id sequences."""
    for statement in connection.ops.sql_flush(no_style(), list(tables), reset_sequences=True):
        _execute(statement)


class Database(abc.ABC):
    """The operations of backup and restore that differ between SQLite and PostgreSQL."""

    @abc.abstractmethod
    def snapshot(self) -> AbstractContextManager[None]:
        """Let the block read the database as it was at one moment, without blocking writers."""

    @abc.abstractmethod
    def rebuilding(self) -> AbstractContextManager[None]:
        """Run the block as one transaction, in which migrations can run."""

    @abc.abstractmethod
    def last_id(self, model: Model) -> int:
        """Return the highest id ever given. A backup keeps it, so that no id is used twice."""

    @abc.abstractmethod
    def set_last_id(self, model: Model, last: int) -> None: ...

    @abc.abstractmethod
    def drop(self, tables: list[str]) -> None: ...

    @abc.abstractmethod
    def in_bulk(self, tables: list[str]) -> AbstractContextManager[None]:
        """Put off building indexes and checking foreign keys until the end of the block."""

    @abc.abstractmethod
    def _portable(self, column: str, kind: str) -> str:
        """Return the SQL expression that gives a column in the portable form."""

    @abc.abstractmethod
    def _insert(self, into: str, width: int, rows: Iterator[list[Any]]) -> None: ...

    def read(self, model: Model) -> Iterator[Rows]:
        """Yield all rows of a model's table, in batches."""
        columns = column_types(model)
        values = ", ".join(self._portable(_quoted(name), kind) for name, kind in columns.items())
        size = _BINARY_BATCH_ROWS if BYTES in columns.values() else _BATCH_ROWS
        with connection.chunked_cursor() as cursor:
            cursor.execute(f"SELECT {values} FROM {_quoted(model._meta.db_table)}")
            while rows := cursor.fetchmany(size):
                yield rows

    def load(self, model: Model, columns: list[str], batches: Iterable[list[list[Any]]]) -> None:
        """Insert batches of rows from a backup, in which binary values are in base64."""
        field_types = column_types(model)
        encoded = [position for position, name in enumerate(columns) if field_types[name] == BYTES]

        def rows() -> Iterator[list[Any]]:
            for batch in batches:
                for position in encoded:
                    for row in batch:
                        row[position] = (
                            None if row[position] is None else base64.b64decode(row[position])
                        )
                yield from batch

        self._insert(f"{_quoted(model._meta.db_table)} ({_quoted(*columns)})", len(columns), rows())


class _Postgresql(Database):
    """Backup and restore on PostgreSQL."""

    def _disable_timeouts(self) -> None:
        """Turn off this transaction's timeouts, since the backup may pass through a slow pipe."""
        _execute(
            "SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL statement_timeout = 0"
        )

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        # A snapshot would show a table as empty if a migration rewrote it meanwhile.
        with schema_upgrade.lock(shared=True), transaction.atomic():
            _execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            self._disable_timeouts()
            yield

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        with transaction.atomic():
            self._disable_timeouts()
            yield

    def _sequence(self, model: Model) -> str:
        meta = model._meta
        where = [_quoted(meta.db_table), meta.pk.column]
        return str(_execute("SELECT pg_get_serial_sequence(%s, %s)", where)[0][0])

    def last_id(self, model: Model) -> int:
        query = f"SELECT last_value - (NOT is_called)::int FROM {self._sequence(model)}"
        return int(_execute(query)[0][0])

    def set_last_id(self, model: Model, last: int) -> None:
        _execute("SELECT setval(%s, %s)", [self._sequence(model), last])

    def drop(self, tables: list[str]) -> None:
        if tables:
            _execute(f"DROP TABLE {_quoted(*tables)}")

    @contextmanager
    def in_bulk(self, tables: list[str]) -> Iterator[None]:
        parts = _execute(_INDEXES_AND_REFERENCES, {"tables": [*map(_quoted, tables)]})
        for removal, _ in parts:
            _execute(removal)
        yield
        for _, definition in parts:
            _execute(definition)
        _execute(f"ANALYZE {_quoted(*tables)}")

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
                # Unlike the server's errors, psycopg's own names no row.
                except psycopg.DataError as error:
                    raise DataError(f"{error}, in row {row[0]} of {into.split()[0]}") from None


class _Sqlite(Database):
    """Backup and restore on SQLite."""

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        _execute("BEGIN DEFERRED")  # Django's own transactions begin by locking other writers out.
        try:
            yield
        finally:
            _execute("ROLLBACK")

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        with connection.constraint_checks_disabled(), transaction.atomic():
            yield

    def last_id(self, model: Model) -> int:
        rows = _execute("SELECT seq FROM sqlite_sequence WHERE name = %s", [model._meta.db_table])
        return int(rows[0][0]) if rows else 0

    def set_last_id(self, model: Model, last: int) -> None:
        _execute("DELETE FROM sqlite_sequence WHERE name = %s", [model._meta.db_table])
        _execute("INSERT INTO sqlite_sequence VALUES (%s, %s)", [model._meta.db_table, last])

    def drop(self, tables: list[str]) -> None:
        for table in tables:
            _execute(f"DROP TABLE {_quoted(table)}")

    @contextmanager
    def in_bulk(self, tables: list[str]) -> Iterator[None]:
        indexes = _execute(
            "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND sql NOT NULL"
        )
        for name, _ in indexes:
            _execute(f"DROP INDEX {_quoted(name)}")
        yield
        for _, definition in indexes:
            _execute(definition)
        connection.check_constraints()

    def _portable(self, column: str, kind: str) -> str:
        """Wrap the column in an expression, since Django converts the values of plain columns."""
        return f"CAST({column} AS BLOB)" if kind == BYTES else f"+{column}"

    def _insert(self, into: str, width: int, rows: Iterator[list[Any]]) -> None:
        statement = f"INSERT INTO {into} VALUES ({', '.join('?' * width)})"
        with connection.wrap_database_errors:
            connection.connection.executemany(statement, rows)


def current() -> Database:
    """Return the operations for the database that this site uses."""
    return _Postgresql() if connection.vendor == "postgresql" else _Sqlite()
