"""Prepared statements for the queries that run for every job.

The ORM builds a query's SQL anew each time, and PostgreSQL then plans it anew, which together take
several times as long as running it. A query from this module is built once in each process and
planned once in each connection. SQLite, which is for one machine, uses the ordinary ORM.

This relies on Django's SQL compiler, which is private, and on PostgreSQL it bypasses Django's query
log. benchmarks/private_queries.py measures what is gained.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

import psycopg
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import QuerySet
from django.db.models.expressions import RawSQL

Arguments = ParamSpec("Arguments")
Row = TypeVar("Row")
MAX_IDS = 200  # For a longer list, a plan made for its real length is worth the cost.


def on_postgresql() -> bool:
    return connections[DEFAULT_DB_ALIAS].vendor == "postgresql"


def run(sql: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
    """Execute raw SQL, and return the rows that it gives, if any.

    PostgreSQL keeps a plan for each distinct text, so pass whatever varies in `values`.
    """
    connection = connections[DEFAULT_DB_ALIAS]
    if connection.vendor != "postgresql":
        with connection.cursor() as cursor:
            return list(cursor.execute(sql, values).fetchall())
    connection.close_if_health_check_failed()
    connection.ensure_connection()
    connection.validate_no_broken_transaction()
    # Django's own cursor would write the values into the SQL, so that no plan could be reused.
    with connection.wrap_database_errors:
        result = psycopg.Cursor(connection.connection).execute(sql, values)
        return [] if result.rownumber is None else result.fetchall()


def prepared(
    query: "Callable[Arguments, QuerySet[Any, Row]]",
) -> Callable[Arguments, list[Row]]:
    """Turn a function that returns a queryset into one that returns the rows, as a prepared query.

    The queryset must give whole models or a plain `values_list`. The function must do nothing with
    its arguments but filter by them. Each is a number, a string, or a list of ids for `__in`.
    """
    compiled = cache(lambda are_lists: _CompiledQuery(query, are_lists))

    @wraps(query)
    def rows(*values: Arguments.args, **named: Arguments.kwargs) -> list[Row]:
        id_lists = [value for value in values if isinstance(value, list)]
        if not all(id_lists):
            return []
        if named or not on_postgresql() or any(len(ids) > MAX_IDS for ids in id_lists):
            return list(query(*values, **named))
        return compiled(tuple(isinstance(value, list) for value in values)).rows(values)

    return rows


class _ArgumentPosition(int):
    """A placeholder among a query's parameters for the function's argument at this position."""


class _CompiledQuery:
    """A queryset's SQL, with what is needed to turn the database's rows into its results."""

    def __init__(self, query: Callable[..., QuerySet[Any, Any]], are_lists: Sequence[bool]) -> None:
        placeholders = []
        for position, is_list in enumerate(are_lists):
            sql = "SELECT unnest(%s::bigint[])" if is_list else "%s"
            placeholders.append(RawSQL(sql, [_ArgumentPosition(position)]))
        queryset = query(*placeholders)
        self.compiler = compiler = queryset.query.get_compiler(DEFAULT_DB_ALIAS)
        self.sql, self.parameters = compiler.as_sql()
        self.converters = compiler.get_converters([column for column, *_ in compiler.select])
        self.make_row: Callable[[Sequence[Any]], object] = tuple
        if not queryset.query.values_select:
            names = [field.attname for field in queryset.model._meta.concrete_fields]
            assert len(names) == len(compiler.select), "it must select whole rows of one model"
            self.make_row = partial(queryset.model.from_db, DEFAULT_DB_ALIAS, names)

    def rows(self, arguments: Sequence[object]) -> list[Any]:
        parameters = [
            arguments[parameter] if type(parameter) is _ArgumentPosition else parameter
            for parameter in self.parameters
        ]
        converted = self.compiler.apply_converters(run(self.sql, parameters), self.converters)
        return list(map(self.make_row, converted))
