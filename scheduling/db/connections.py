"""Setting up each new connection, so that Fairway does not depend on how its database is tuned."""

import re
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

# Connections are kept for months, writers wait for the turn, and migrations and backups are long,
# so the server's own time limits are lifted. Only a writer that hangs while it has the turn is
# ended. The turn also relies on each statement seeing all that was committed before it.
#
# This is a statement and not the start-up parameter `options`, which PgBouncer refuses. What an
# admin does give as `options` in the URL has the source `client`, and is kept.
POSTGRESQL_SESSION = """
    SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES
        ('idle_in_transaction_session_timeout', '60s'),
        ('idle_session_timeout', '0'),
        ('lock_timeout', '0'),
        ('statement_timeout', '0'),
        ('transaction_timeout', '0'),
        ('default_transaction_isolation', 'read committed')
    ) AS own (name, wanted) USING (name) WHERE source <> 'client'"""


def most_sqlite_values(connection: BaseDatabaseWrapper) -> int:
    """How many parameters a statement may have. Before SQLite 3.32, the default is 999."""
    connection.ensure_connection()
    return int(connection.connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER))


def _with_lists_written_out(sql: str, params: Sequence[Any]) -> tuple[str, list[Any]]:
    """The statement with the numbers and texts of each `IN` in place, and the other parameters."""
    given, kept = iter(params), []

    def place(is_listed: bool) -> str:
        value = next(given)
        if is_listed and type(value) is int:
            return str(value)
        if is_listed and type(value) is str and "\0" not in value:
            return "'{}'".format(value.replace("'", "''").replace("%", "%%"))
        kept.append(value)
        return "%s"

    def fill(found: re.Match[str]) -> str:
        return (
            found[0]
            if found[0] == "%%"
            else re.sub("%s", lambda _: place(bool(found[1])), found[0])
        )

    return re.sub(r"%%|%s|( IN \(%s(?:, %s)*\))", fill, sql), kept


def _within_sqlite_limit(
    execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]
) -> Any:
    """Django keeps its bulk writes within the limit, but not the list of an `__in`."""
    if params and not many and len(params) > most_sqlite_values(context["connection"]):
        sql, params = _with_lists_written_out(sql, params)
    return execute(sql, params, many, context)


def _set_up(connection: BaseDatabaseWrapper, **_: object) -> None:
    if connection.vendor == "postgresql":
        with connection.wrap_database_errors:
            connection.connection.execute(POSTGRESQL_SESSION)
    elif _within_sqlite_limit not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _within_sqlite_limit)


def watch() -> None:
    connection_created.connect(_set_up)
