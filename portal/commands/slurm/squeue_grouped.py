"""Formats squeue's lines for groups of waiting jobs, with each shared column formatted once.

This is what keeps squeue fast on a long backlog. See ../common/pending_rows.py for the groups.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, repeat
from operator import itemgetter

from portal.commands.common.pending_rows import PendingJobGroup, PendingTaskRow
from portal.commands.slurm import formatting
from portal.commands.slurm.formatting import Column
from portal.commands.slurm.records import JobRecord
from portal.commands.slurm.squeue_fields import InGroup, SqueueField
from scheduling.core.errors import printable


def lines(columns: Sequence[Column[JobRecord]], records: Sequence[JobRecord]) -> list[str]:
    """Return the lines in order of job. The record of a light row stands for its whole group."""
    grouped = []
    groups = []
    others = []
    for record in records:
        if isinstance(record.task, PendingTaskRow):
            grouped.append(record)
            groups.append(record.task.job.group)
        else:
            others.append(record)
    job_ids = [job_id for group in groups for job_id in group.ids]
    job_ids += [record.task.job_id for record in others]
    texts = _group_lines(columns, grouped, groups)
    texts += formatting.lines(columns, others, heading=False)
    return [text for _, text in sorted(zip(job_ids, texts, strict=True), key=itemgetter(0))]


def _group_lines(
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
        field = column.field  # None for the literal text between fields.
        match field.in_group if isinstance(field, SqueueField) else InGroup.SHARED:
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
