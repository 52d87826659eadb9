"""Formats squeue's lines for groups of waiting jobs, with each shared column formatted once.

This is what keeps squeue fast on a long backlog. See ../common/pending_rows.py for the groups.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, repeat

from portal.commands.common.pending_rows import PendingJobGroup
from portal.commands.slurm.formatting import Column
from portal.commands.slurm.records import JobRecord
from portal.commands.slurm.squeue_fields import InGroup, SqueueField
from scheduling.core.errors import printable


def is_fast(columns: Sequence[Column[JobRecord]]) -> bool:
    """Return whether the columns show nothing but what the groups hold themselves."""
    return InGroup.PER_JOB not in map(_in_group, columns)


def _in_group(column: Column[JobRecord]) -> InGroup:
    field = column.field  # None for the literal text between fields.
    return field.in_group if isinstance(field, SqueueField) else InGroup.SHARED


def lines(
    columns: Sequence[Column[JobRecord]],
    first_records: Sequence[JobRecord],
    groups: Sequence[PendingJobGroup],
) -> list[str]:
    """Return a line for each job of the groups. `first_records` has a record for each group."""
    sizes = [len(group.ids) for group in groups]
    if not columns:
        return [""] * sum(sizes)

    @cache
    def all_records() -> list[JobRecord]:
        pairs = zip(first_records, groups, strict=True)
        return [JobRecord(row, first.call) for first, group in pairs for row in group.rows()]

    def cells(column: Column[JobRecord]) -> Iterable[str]:
        pad = column.pattern().__mod__
        match _in_group(column):
            case InGroup.SHARED:
                once_per_group = map(pad, column.texts(first_records))
                return chain.from_iterable(map(repeat, once_per_group, sizes))
            case InGroup.JOB_ID:
                return map(pad, chain.from_iterable(group.ids for group in groups))
            case InGroup.JOB_NAME:
                names = chain.from_iterable(group.names for group in groups)
                return map(pad, map(printable, names))
            case InGroup.PER_JOB:
                return map(pad, column.texts(all_records()))

    return list(map("".join, zip(*map(cells, columns), strict=True)))
