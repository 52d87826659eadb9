"""Statements that run for every job, at little cost.

The ORM builds a query's SQL anew each time, and PostgreSQL then plans it anew, which together take
several times as long as running it. What comes through here is built once in each process and
planned once in each connection. SQLite, which is for one machine, takes the usual way.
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
MAX_IDS = 200  # For more, a plan that knows how many there are is worth its cost.


def on_postgresql() -> bool:
    return connections[DEFAULT_DB_ALIAS].vendor == "postgresql"


def run(sql: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
    """The rows that a statement returns, if any. Its text must be one of few."""
    connection = connections[DEFAULT_DB_ALIAS]
    if connection.vendor != "postgresql":
        with connection.cursor() as cursor:
            return list(cursor.execute(sql, values).fetchall())
    connection.close_if_health_check_failed()
    connection.ensure_connection()
    connection.validate_no_broken_transaction()
    with connection.wrap_database_errors:  # Django's own cursor would put the values in the text.
        answer = psycopg.Cursor(connection.connection).execute(sql, values)
        return [] if answer.rownumber is None else answer.fetchall()


def prepared(
    query: "Callable[Arguments, QuerySet[Any, Row]]",
) -> Callable[Arguments, list[Row]]:
    """Make a function that returns a queryset return its rows: models, or a plain `values_list`.

    It must do nothing with its arguments but filter by them. Each is a number, a text, or a list
    of ids for `__in`.
    """
    compiled = cache(lambda are_lists: _Compiled(query, are_lists))

    @wraps(query)
    def rows(*values: Arguments.args, **named: Arguments.kwargs) -> list[Row]:
        lists = [value for value in values if isinstance(value, list)]
        if not all(lists):
            return []
        if named or not on_postgresql() or any(len(ids) > MAX_IDS for ids in lists):
            return list(query(*values, **named))
        return compiled(tuple(isinstance(value, list) for value in values)).rows(values)

    return rows


class _Argument(int):
    """Stands for the one at this position."""


class _Compiled:
    def __init__(self, query: Callable[..., QuerySet[Any, Any]], are_lists: Sequence[bool]) -> None:
        places = [
            RawSQL("SELECT unnest(%s::bigint[])" if is_list else "%s", [_Argument(position)])
            for position, is_list in enumerate(are_lists)
        ]
        queryset = query(*places)
        self.compiler = compiler = queryset.query.get_compiler(DEFAULT_DB_ALIAS)
        self.sql, self.parameters = compiler.as_sql()
        self.converters = compiler.get_converters([column for column, *_ in compiler.select])
        self.make: Callable[[Sequence[Any]], object] = tuple
        if not queryset.query.values_select:
            names = [field.attname for field in queryset.model._meta.concrete_fields]
            assert len(names) == len(compiler.select), "it must select whole rows of one model"
            self.make = partial(queryset.model.from_db, DEFAULT_DB_ALIAS, names)

    def rows(self, values: Sequence[object]) -> list[Any]:
        found = run(self.sql, [values[p] if type(p) is _Argument else p for p in self.parameters])
        return list(map(self.make, self.compiler.apply_converters(found, self.converters)))
