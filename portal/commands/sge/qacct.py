"""qacct: a record for each attempt that has ended, or their sums."""

import signal
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from fnmatch import fnmatchcase

from django.db.models import QuerySet

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.sge import formatting
from scheduling.core import units
from scheduling.dialects import values
from scheduling.dialects.options import Option, ParsedOptions, Table
from scheduling.dialects.sge.options import task_range
from scheduling.models import Attempt

OPTIONS = Table(
    "qacct [options]",
    Option("-j", "[JOB]", "Each job's record; an id or a name's pattern picks some."),
    Option("-o", "[USER]", "Sum by user, or only this one."),
    Option("-P", "[PROJECT]", "Sum by project, or only this one."),
    Option("-q", "[QUEUE]", "Sum by queue, or only this one."),
    Option("-h", "[NODE]", "Sum by node, or only this one."),
    Option("-pe", "[NAME]", "Sum by parallel environment, or only this one."),
    Option("-slots", "[N]", "Sum by number of slots, or only this one."),
    Option("-t", "FIRST[-LAST[:STEP]]", "Only these tasks.", task_range),
    Option(
        "-d",
        "DAYS",
        "Only jobs started in the last days.",
        lambda t: units.parse_count(t, 0, 36500),
    ),
    Option("-b", "TIME", "Only jobs started from then: [[CC]YY]MMDDhhmm.", values.touch_time),
    Option("-e", "TIME", "Only jobs started before then.", values.touch_time),
    Option("--help -help", help="Print this text."),
    whole_words=True,
)
_GROUPS: dict[str, tuple[str, Callable[[Attempt], str]]] = {
    "h": ("HOST", lambda attempt: attempt.node_name),
    "q": ("CLUSTER QUEUE", lambda attempt: attempt.queue),
    "o": ("OWNER", lambda attempt: attempt.job.account),
    "P": ("PROJECT", lambda attempt: attempt.job.project.name),
    "pe": ("PE", lambda attempt: attempt.parallel_environment or "NONE"),
    "slots": ("SLOTS", lambda attempt: str(attempt.ncpus)),
}
_SUMS = (
    "    WALLCLOCK         UTIME         STIME           CPU"
    "             MEMORY                 IO                IOW"
)
_NOTHING = (0.0,) * len(_SUMS.split())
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
    chosen = (a for a in _attempts(call, options).iterator(2000) if _is_wanted(a, options))
    if "j" in options:
        records = [line for attempt in chosen for line in _record(attempt, call)]
        if options["j"] and not records:
            kind = "id" if options["j"].isdigit() else "name"
            call.print_error(f"error: job {kind} {options['j']} not found")
            return 1
        call.print(*records)
        return 0
    keys = [key for key in _GROUPS if key in options or (key == "h" and "q" in options)]
    sums: defaultdict[tuple[str, ...], list[float]] = defaultdict(lambda: list(_NOTHING))
    for attempt in chosen:
        total = sums[tuple(_GROUPS[key][1](attempt) for key in keys)]
        total[:] = map(sum, zip(total, _use(attempt), strict=True))
    _print_sums(
        call,
        [_GROUPS[key][0] for key in keys],
        dict(sums) or ({} if keys else {(): list(_NOTHING)}),
    )
    return 0


def _attempts(call: Call, options: ParsedOptions) -> QuerySet[Attempt]:
    found = Attempt.objects.exclude(ended_at=None).select_related("job__project", "task")
    now = call.origin.now
    if (job := options.get("j", "")).isdecimal():
        found = found.filter(job=int(job[:18]))
    if "d" in options:
        found = found.filter(dispatched_at__gte=now - timedelta(days=options["d"]))
    for given in options.occurrences("b", "e"):
        with given.quoted_in_errors():
            moment = values.next_moment(given.value, now - timedelta(days=1))
        found = found.filter(**{f"dispatched_at__{'gte' if given.name == '-b' else 'lt'}": moment})
    return found.prefetch_related("records").order_by("ended_at", "id")


def _is_wanted(attempt: Attempt, options: ParsedOptions) -> bool:
    job = options.get("j", "")
    if job and not job.isdecimal() and not fnmatchcase(attempt.job.name, job):
        return False
    if "t" in options and attempt.task.first_index not in options["t"]:
        return False
    queue, _, node = options.get("q", "").partition("@")
    wanted = {key: options.get(key) for key in _GROUPS} | {
        "q": queue,
        "h": node or options.get("h"),
    }
    return all(fnmatchcase(_GROUPS[key][1](attempt), text) for key, text in wanted.items() if text)


def _use(attempt: Attempt) -> list[float]:
    """The columns of _SUMS. Memory is gigabytes (at the peak) times CPU seconds.

    A run imported from Grid Engine has the figures of its records, those of its slaves included.
    """
    if imported := [record.sums for record in attempt.records.all() if record.sums]:
        return [sum(column) for column in zip(*imported, strict=True)]
    cpu = attempt.cpu_seconds
    return [attempt.charged_seconds, cpu, 0, cpu, formatting.gigabyte_seconds(attempt), 0, 0]


def _print_sums(call: Call, titles: list[str], sums: dict[tuple[str, ...], list[float]]) -> None:
    widths = [max(map(len, column)) for column in zip(titles, *sums, strict=True)]

    def names(cells: tuple[str, ...]) -> str:
        columns = zip(cells, titles, widths, strict=True)
        return "".join(f"{c:{'>' if t == 'SLOTS' else '<'}{width}} " for c, t, width in columns)

    heading = names(tuple(titles)) + _SUMS
    call.print(*["Total System Usage"] * (not titles), heading, "=" * len(heading))
    for group, (wall, *times, memory, io, iow) in sorted(sums.items()):
        figures = [f"{wall:13.0f}", *(f"{time:13.3f}" for time in times)]
        call.print(names(group) + " ".join(figures + [f"{n:18.3f}" for n in (memory, io, iow)]))


def _record(attempt: Attempt, call: Call) -> list[str]:
    job, ended = attempt.job, attempt.ended_at or attempt.dispatched_at
    # With no status of its own, a job that had begun counts as killed.
    unreported = 128 + signal.SIGKILL if attempt.started_at else 0
    status = f"{unreported if attempt.exit_status is None else attempt.exit_status:<20}"
    if attempt.signal:
        status += f" ({signal.strsignal(attempt.signal)})"
    _, user_time, system_time, _, memory, io, iow = _use(attempt)
    facts = {
        "qname": attempt.queue,
        "hostname": attempt.node_name,
        "group": listing.unix_group(job)[0],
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
        "ru_utime": f"{user_time:.3f}s",
        "ru_stime": f"{system_time:.3f}s",
        "ru_maxrss": f"{formatting.size(attempt.peak_mem_bytes, 3)}B",
        "cpu": f"{attempt.cpu_seconds:.3f}s",
        "mem": f"{memory:.3f}GBs",
        "io": f"{formatting.size(int(io * units.GB), 3)}B" if io else "0.000B",
        "iow": f"{iow:.3f}s",
        "maxvmem": f"{formatting.size(attempt.peak_vmem_bytes, 3)}B",
        "arid": "undefined",
        "category": "-l "
        + ",".join(f"{n}={v}" for n, v in formatting.requests(attempt.request).items()),
    }
    facts |= {"imported": job.spec.imported} if job.spec.imported else {}
    return ["=" * 62, *(f"{name:<12} {value!s:<20}" for name, value in facts.items())]
