"""Reads and handles any number of rows a chunk at a time, for listings.

Between two chunks no cursor is open, other listings get their turn, and the command ends if its
client has gone.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from django.db.models import Model, QuerySet

from portal.server import served_request
from scheduling.db.slices import check_client

ROWS = 1000  # In a chunk, unless the caller gives another size.
_IDS_PER_FETCH = 20_000
_Item = TypeVar("_Item")
_Row = TypeVar("_Row", bound=Model)


def split(items: Iterable[_Item], size: int = 0) -> Iterator[list[_Item]]:
    """Yield the items in lists of at most `size`."""
    remaining = iter(items)
    size = size or ROWS
    while chunk := list(islice(remaining, size)):
        yield chunk
        if len(chunk) == size:
            served_request.between_chunks()


def ids_of(rows: QuerySet[Any]) -> "array[int]":
    """Return the rows' ids in the query's order. They take eight bytes each."""
    ids = array("q")
    unread = rows.values_list("pk", flat=True).iterator(_IDS_PER_FETCH)
    while fetched := list(islice(unread, _IDS_PER_FETCH)):
        ids.extend(fetched)
        check_client()
    return ids


def read(selected: QuerySet[_Row], source: QuerySet[_Row]) -> Iterator[_Row]:
    """Yield the selected rows in their order, as `source` reads them, with its related rows."""
    for ids in split(ids_of(selected)):
        by_id = {row.pk: row for row in source.filter(pk__in=ids)}
        yield from (by_id[pk] for pk in ids if pk in by_id)
