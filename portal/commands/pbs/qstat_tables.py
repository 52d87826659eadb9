"""The two tables of jobs that PBS's qstat prints: the default, and the alternative of `-a`."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from portal.commands.common import pending_rows, task_facts
from portal.commands.common.call import Call
from portal.commands.pbs import attributes
from portal.commands.pbs.attributes import Entry
from scheduling.core import units
from scheduling.dialects.options import ParsedOptions

_NO_VALUE = "-- "


class _Column(NamedTuple):
    """A column of the alternative table."""

    title: str
    width: int
    wide_width: int  # With -w.
    right: bool = False  # Whether values are aligned to the right. Titles never are.


_ALTERNATIVE_COLUMNS = (
    _Column("Job ID", 15, 30),
    _Column("Username", 8, 15),
    _Column("Queue", 8, 15),
    _Column("Jobname", 10, 15),
    _Column("SessID", 6, 8, right=True),
    _Column("NDS", 3, 4, right=True),
    _Column("TSK", 3, 5, right=True),
    _Column("Memory", 6, 6, right=True),
    _Column("Time", 5, 5, right=True),
    _Column("S", 1, 1, right=True),
    _Column("Time", 5, 5, right=True),
)
_UPPER_HEADING = "Req'd  Req'd   Elap "  # Above the last four of those columns.


def _fit(text: str, width: int) -> str:
    """Pad the text to the width, or cut it and mark the cut with `*`."""
    return text.ljust(width) if len(text) <= width else text[: width - 1] + "*"


def default_table(call: Call, entries: Iterable[Entry], options: ParsedOptions) -> Iterator[str]:
    wide = "w" in options
    as_percent = "p" in options
    id_width, width = (30, 15) if wide else (17, 16)
    usage_title = "% done" if as_percent else "Time Use"
    queue_rule = "-" * (15 if wide else 5)
    yield from [
        f"{'Job id':<{id_width}} {'Name':<{width}} {'User':<{width}}  {usage_title:>8} S Queue",
        f"{'-' * (id_width - 1)}  {'-' * width} {'-' * width}  -------- - {queue_rule}",
    ]
    server = call.config.site.name
    short_server = server.partition(".")[0]
    for entry in entries:
        job = entry.job
        if as_percent:
            usage = _percent_done(entry, call)
        elif attempt := entry.attempt:
            usage = _fit(units.format_duration(attempt.cpu_seconds), 8)
        else:
            usage = "0"
        job_id = entry.id(call).removesuffix(server) + short_server
        yield (
            f"{_fit(job_id, id_width)} {_fit(job.name, width)} {_fit(job.account, width)}  "
            f"{usage:>8} {entry.letter} {_fit(call.config.queue_names[job.queue_id], width)}"
        )


def _percent_done(entry: Entry, call: Call) -> str:
    """Return the share of an array's subjobs that have finished, or of a job's walltime."""
    if entry.letter in "QWH":
        return "--"
    if not entry.task:
        array = pending_rows.job_model(entry.job)
        return str(100 * array.finished_count // array.task_count)
    if entry.task.is_finished:
        return "100"
    if not entry.job.walltime_seconds:
        return "--"
    elapsed = task_facts.elapsed(entry.task, call.origin.now)
    return str(min(int(100 * elapsed / entry.job.walltime_seconds), 100))


def alternative_table(
    call: Call, entries: Iterable[Entry], options: ParsedOptions
) -> Iterator[str]:
    columns = [
        (column, column.wide_width if "w" in options else column.width)
        for column in _ALTERNATIVE_COLUMNS
    ]
    titles = " ".join(column.title.ljust(width) for column, width in columns)
    yield from [
        "",
        f"{call.config.site.name}: ",
        _UPPER_HEADING.rjust(len(titles)).rstrip(),
        titles.rstrip(),
        " ".join("-" * width for _, width in columns),
    ]
    for entry in entries:
        cells = [
            _fit(text.rjust(width) if column.right else text, width)
            for text, (column, width) in zip(_alternative_values(entry, call), columns, strict=True)
        ]
        extras = []
        if "n" in options:
            extras.append(attributes.exec_host(entry.attempt) if entry.attempt else " -- ")
        if "s" in options:
            extras.append(attributes.comment(entry, call) or " -- ")
        if extras and "1" in options:
            cells.append(extras.pop(0))
        yield " ".join(cells)
        yield from (f"   {extra}" for extra in extras)


def _alternative_values(entry: Entry, call: Call) -> list[str]:
    """Return the entry's value for each of `_ALTERNATIVE_COLUMNS`."""
    job = entry.job
    attempt = entry.attempt
    request = attempt.request if attempt else job
    memory = attributes.size(request.mem_bytes)
    if len(memory) > 6:
        memory = f"{-(-request.mem_bytes // units.GB)}gb"
    return [
        entry.id(call),
        job.account,
        call.config.queue_names[job.queue_id],
        job.name,
        _NO_VALUE,
        str(request.spec.chunk_count),
        str(request.ncpus),
        memory,
        _hours_and_minutes(request.walltime_seconds),
        entry.letter,
        _hours_and_minutes(task_facts.elapsed(attempt.task, call.origin.now) if attempt else None),
    ]


def _hours_and_minutes(seconds: float | None) -> str:
    """Write a time in five characters. From 100 hours on, that cuts the minutes: `168:0`."""
    return _NO_VALUE if seconds is None else units.format_duration(seconds)[:5]
