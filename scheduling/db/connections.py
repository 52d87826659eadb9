"""Setting up each new connection, so that Fairway does not depend on how its database is tuned."""

import re
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

# Connections are kept for months, writers wait for the scheduler lock, and migrations and backups
# are long, so the server's own time limits are lifted. Only a writer that hangs while it holds the
# lock is ended. The lock also relies on each statement seeing all that was committed before it.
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


def max_sqlite_parameters(connection: BaseDatabaseWrapper) -> int:
    """Return how many parameters a statement may have. Before SQLite 3.32 the default is 999."""
    connection.ensure_connection()
    return int(connection.connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER))


def _inline_in_lists(sql: str, params: Sequence[Any]) -> tuple[str, list[Any]]:
    """Write the integers and strings of each `IN` list into the SQL. Return it with the rest."""
    unread = iter(params)
    still_bound = []

    def next_placeholder(is_in_list: bool) -> str:
        value = next(unread)
        if is_in_list and type(value) is int:
            return str(value)
        if is_in_list and type(value) is str and "\0" not in value:
            return "'{}'".format(value.replace("'", "''").replace("%", "%%"))
        still_bound.append(value)
        return "%s"

    def replace(match: re.Match[str]) -> str:
        if match[0] == "%%":
            return match[0]
        return re.sub("%s", lambda _: next_placeholder(bool(match["in_list"])), match[0])

    return re.sub(r"%%|%s|(?P<in_list> IN \(%s(?:, %s)*\))", replace, sql), still_bound


def _execute_within_sqlite_limit(
    execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]
) -> Any:
    """Run a query within SQLite's limit on parameters, which Django ignores for `__in`."""
    if params and not many and len(params) > max_sqlite_parameters(context["connection"]):
        sql, params = _inline_in_lists(sql, params)
    return execute(sql, params, many, context)


def _configure_connection(connection: BaseDatabaseWrapper, **_: object) -> None:
    if connection.vendor == "postgresql":
        with connection.wrap_database_errors:
            connection.connection.execute(POSTGRESQL_SESSION)
    elif _execute_within_sqlite_limit not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _execute_within_sqlite_limit)


def configure_new_connections() -> None:
    """Have every database connection configured as it opens. The app calls this at start-up."""
    connection_created.connect(_configure_connection)
