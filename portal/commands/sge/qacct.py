"""qacct prints an accounting record for each attempt that has ended, or sums of their usage."""

import signal
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import NamedTuple

from django.db.models import QuerySet

from portal.commands.common import chunks, task_facts
from portal.commands.common.call import Call
from portal.commands.sge import formatting
from scheduling import privacy
from scheduling.core import units
from scheduling.dialects import values
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.dialects.sge.options import task_range
from scheduling.models import Attempt

OPTIONS = OptionTable(
    "qacct [options]",
    Option("-j", "[JOB]", "Each job's record; an id or a name's pattern picks some."),
    Option("-o", "[USER]", "Sum by user, or only this one."),
    Option("-P", "[PROJECT]", "Sum by project, or only this one."),
    Option("-q", "[QUEUE]", "Sum by queue, or only this one."),
    Option("-h", "[NODE]", "Sum by node, or only this one."),
    Option("-pe", "[NAME]", "Sum by parallel environment, or only this one."),
    Option("-slots", "[N]", "Sum by number of slots, or only this one."),
    Option("-t", "FIRST[-LAST[:STEP]]", "Only these tasks.", task_range),
    Option("-d", "DAYS", "Only jobs started in the last days.", lambda t: units.parse_count(t, 0)),
    Option("-b", "TIME", "Only jobs started from then: [[CC]YY]MMDDhhmm.", values.touch_time),
    Option("-e", "TIME", "Only jobs started before then.", values.touch_time),
    Option("--help -help", help="Print this text."),
    whole_words=True,
)


class _Grouping(NamedTuple):
    """A column by which attempts can be selected and summed."""

    title: str
    value: Callable[[Attempt], str]


class _Usage(NamedTuple):
    """The columns of `_USAGE_HEADING`. Times are in seconds."""

    wallclock: float = 0
    user_time: float = 0
    system_time: float = 0
    cpu: float = 0
    memory: float = 0  # Gigabytes times CPU seconds.
    io: float = 0  # Gigabytes.
    io_wait: float = 0


def _total(usages: Iterable[Sequence[float]]) -> _Usage:
    return _Usage(*map(sum, zip(*usages, strict=True)))


_GROUPINGS = {  # By option.
    "h": _Grouping("HOST", lambda attempt: attempt.node_name),
    "q": _Grouping("CLUSTER QUEUE", lambda attempt: attempt.queue),
    "o": _Grouping("OWNER", lambda attempt: attempt.job.account),
    "P": _Grouping("PROJECT", lambda attempt: attempt.job.project.name),
    "pe": _Grouping("PE", lambda attempt: attempt.parallel_environment or "NONE"),
    "slots": _Grouping("SLOTS", lambda attempt: str(attempt.ncpus)),
}
_USAGE_HEADING = (
    "    WALLCLOCK         UTIME         STIME           CPU"
    "             MEMORY                 IO                IOW"
)
_MAX_DAYS = 36500  # No job is older.
_LIMIT = "37  : qmaster enforced h_rt, h_cpu, or h_vmem limit"
_FAILURES = {
    "walltime": _LIMIT,
    "memory": _LIMIT,
    "requeue": "25  : rescheduling",
    "launch": "1   : assumedly before job",
    **dict.fromkeys(("signal", "cancelled", "lost"), "100 : assumedly after job"),
}


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    source = Attempt.objects.select_related("job__project", "task").prefetch_related("records")
    candidates = chunks.read(_select_attempts(call, options), source)
    attempts = (attempt for attempt in candidates if _matches(attempt, options))
    if "j" in options:
        is_found = False
        for attempt in attempts:
            is_found = True
            call.print(*_record(attempt, call))
        if options["j"] and not is_found:
            kind = "id" if options["j"].isdigit() else "name"
            call.print_error(f"error: job {kind} {options['j']} not found")
            return 1
        return 0
    groupings = [
        grouping
        for key, grouping in _GROUPINGS.items()
        if key in options or (key == "h" and "q" in options)  # -q sums by queue instance.
    ]
    sums: dict[tuple[str, ...], _Usage] = {} if groupings else {(): _Usage()}
    for attempt in attempts:
        group = tuple(grouping.value(attempt) for grouping in groupings)
        sums[group] = _total([sums.get(group, _Usage()), _usage(attempt)])
    _print_sums(call, [grouping.title for grouping in groupings], sums)
    return 0


def _select_attempts(call: Call, options: ParsedOptions) -> QuerySet[Attempt]:
    """Return the ended attempts, filtered by the options that the database can apply."""
    attempts = Attempt.objects.exclude(ended_at=None)
    if privacy.hides_jobs_from(call.user):
        attempts = attempts.filter(job__in=privacy.visible_jobs(call.user))
    now = call.origin.now
    job = options.get("j", "")
    if job.isdecimal():
        attempts = attempts.filter(job=int(job[:18]))
    if "d" in options:
        age = timedelta(days=min(options["d"], _MAX_DAYS))
        attempts = attempts.filter(dispatched_at__gte=now - age)
    for given in options.occurrences("b", "e"):
        with given.quoted_in_errors():
            moment = values.resolve_past_touch_time(given.value, now)
        if given.name == "-b":
            attempts = attempts.filter(dispatched_at__gte=moment)
        else:
            attempts = attempts.filter(dispatched_at__lt=moment)
    return attempts.order_by("ended_at", "id")


def _matches(attempt: Attempt, options: ParsedOptions) -> bool:
    job = options.get("j", "")
    if job and not job.isdecimal() and not fnmatchcase(attempt.job.name, job):
        return False
    if "t" in options and attempt.task.first_index not in options["t"]:
        return False
    patterns = {key: options.get(key) for key in _GROUPINGS}
    patterns["q"], _, node = options.get("q", "").partition("@")
    patterns["h"] = node or patterns["h"]
    return all(
        fnmatchcase(_GROUPINGS[key].value(attempt), pattern)
        for key, pattern in patterns.items()
        if pattern
    )


def _usage(attempt: Attempt) -> _Usage:
    """Return what the attempt used.

    A run that was imported from Grid Engine has the sum of its records, its slave tasks included.
    """
    if imported := [record.sums for record in attempt.records.all() if record.sums]:
        return _total(imported)
    return _Usage(
        wallclock=attempt.charged_seconds,
        user_time=attempt.cpu_seconds,
        cpu=attempt.cpu_seconds,
        memory=formatting.gigabyte_seconds(attempt),
    )


def _print_sums(call: Call, titles: list[str], sums: dict[tuple[str, ...], _Usage]) -> None:
    widths = [max(map(len, column)) for column in zip(titles, *sums, strict=True)]

    def group_columns(cells: Sequence[str]) -> str:
        return "".join(
            (cell.rjust(width) if title == "SLOTS" else cell.ljust(width)) + " "
            for cell, title, width in zip(cells, titles, widths, strict=True)
        )

    if not titles:
        call.print("Total System Usage")
    heading = group_columns(titles) + _USAGE_HEADING
    call.print(heading, "=" * len(heading))
    for group, usage in sorted(sums.items()):
        call.print(
            f"{group_columns(group)}{usage.wallclock:13.0f} {usage.user_time:13.3f} "
            f"{usage.system_time:13.3f} {usage.cpu:13.3f} "
            f"{usage.memory:18.3f} {usage.io:18.3f} {usage.io_wait:18.3f}"
        )


def _record(attempt: Attempt, call: Call) -> list[str]:
    """Return the lines that `qacct -j` prints for one attempt."""
    job = attempt.job
    ended = attempt.ended_at or attempt.dispatched_at
    # A job that started but reported no status counts as killed.
    unreported = 128 + signal.SIGKILL if attempt.started_at else 0
    status = f"{unreported if attempt.exit_status is None else attempt.exit_status:<20}"
    if attempt.signal:
        status += f" ({signal.strsignal(attempt.signal)})"
    usage = _usage(attempt)
    requests = formatting.requests(attempt.request)
    facts = {
        "qname": attempt.queue,
        "hostname": attempt.node_name,
        "group": task_facts.unix_group(job).name,
        "owner": job.account,
        "project": job.project.name,
        "department": "defaultdepartment",
        "jobname": job.name,
        "jobnumber": job.id,
        "taskid": attempt.task.first_index if job.array else "undefined",
        "account": job.spec.labels.get("account", "sge"),
        "priority": job.spec.priority,
        "qsub_time": call.local_time(job.submitted_at).ctime(),
        "start_time": call.local_time(attempt.started_at).ctime() if attempt.started_at else "-/-",
        "end_time": call.local_time(ended).ctime(),
        "granted_pe": attempt.parallel_environment or "NONE",
        "slots": attempt.ncpus,
        "failed": _FAILURES.get(attempt.cause, "0"),
        "exit_status": status,
        "ru_wallclock": f"{attempt.charged_seconds}s",
        "ru_utime": f"{usage.user_time:.3f}s",
        "ru_stime": f"{usage.system_time:.3f}s",
        "ru_maxrss": f"{formatting.size(attempt.peak_mem_bytes, 3)}B",
        "cpu": f"{attempt.cpu_seconds:.3f}s",
        "mem": f"{usage.memory:.3f}GBs",
        "io": f"{formatting.size(int(usage.io * units.GB), 3)}B" if usage.io else "0.000B",
        "iow": f"{usage.io_wait:.3f}s",
        "maxvmem": f"{formatting.size(attempt.peak_vmem_bytes, 3)}B",
        "arid": "undefined",
        "category": "-l " + ",".join(f"{n}={v}" for n, v in requests.items()),
    }
    if job.spec.imported:
        facts["imported"] = job.spec.imported
    return ["=" * 62, *(f"{name:<12} {value!s:<20}" for name, value in facts.items())]
