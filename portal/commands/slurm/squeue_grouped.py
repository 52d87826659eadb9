"""squeue's lines, with what a crowd of jobs shares laid out once. See pending_rows.py."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, repeat
from operator import itemgetter

from portal.commands.common import pending_rows
from portal.commands.slurm.formatting import Column
from portal.commands.slurm.records import JobRecord
from scheduling.core.errors import printable

_SHARED = set("KPuUTtrRNBYMlLCDq")  # The columns that follow from a crowd's standing.
_LISTED = {"i": "ids", "A": "ids", "F": "ids", "j": "names"}  # Those that it has a list for.


def lines(columns: Sequence[Column[JobRecord]], rows: Sequence[JobRecord]) -> list[str]:
    """In order of job."""
    ids = [getattr(row.task, "ids", [row.task.job_id]) for row in rows]

    @cache
    def everyone() -> list[JobRecord]:
        return [
            JobRecord(task, r.call, r.step) for r in rows for task in pending_rows.members(r.task)
        ]

    def cells(column: Column[JobRecord]) -> Iterable[str]:
        fill = column.pattern().__mod__
        if not column.field or column.field.letter in _SHARED:
            return chain.from_iterable(map(repeat, map(fill, column.texts(rows)), map(len, ids)))
        if listed := _LISTED.get(column.field.letter):
            pairs = zip(rows, column.texts(rows), strict=True)
            values = chain.from_iterable(getattr(row.task, listed, [text]) for row, text in pairs)
            return map(fill, map(printable, values) if listed == "names" else values)
        return map(fill, column.texts(everyone()))

    made = map("".join, zip(*map(cells, columns), strict=True)) if columns else repeat("")
    numbered = sorted(zip(chain.from_iterable(ids), made, strict=False), key=itemgetter(0))
    return [line for _, line in numbered]
