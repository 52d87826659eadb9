"""PBS's qstat, for jobs. queues.py has its tables of queues and the server."""

from collections.abc import Iterable
from datetime import timedelta
from itertools import groupby

from django.db.models import Q

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.pbs import attributes, errors, long_format, qstat_queues
from portal.commands.pbs.attributes import Entry
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import Option, ParsedOptions, Table, one_of
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Job, Task

HISTORY = timedelta(days=14)  # How far -x goes back, unless a job is named.

OPTIONS = Table(
    "qstat [options] [job | queue | @server ...]",
    Option("-f", help="Show every attribute."),
    Option("-F", "json", "With -f: as JSON.", one_of("json")),
    Option("-w", help="Wider columns; with -f, do not wrap lines."),
    Option("-x", help="Add the jobs that ended in the last 14 days, and any that are named."),
    Option("-H", help="Only finished jobs, in the layout of -a."),
    Option("-t", help="Add each subjob of an array."),
    Option("-J", help="Only arrays; with -t, only subjobs."),
    Option("-p", help="Show the percentage done in place of the CPU time."),
    Option("-E", help="Sort the named jobs by id."),
    Option("-a", help="The layout with requested and elapsed time."),
    Option("-u", "USER,...", "Only these users' jobs, in the layout of -a."),
    Option("-r", help="Only running and suspended jobs, in the layout of -a."),
    Option("-i", help="Only waiting jobs, in the layout of -a."),
    Option("-n", help="As -a, with each job's nodes."),
    Option("-s", help="As -a, with each job's comment."),
    Option("-1", help="With -n or -s, on the job's own line; with -f, do not wrap lines."),
    Option("-T", help="The same as -a."),
    Option("-Q", help="Show queues."),
    Option("-q", help="Show queues with their limits."),
    Option("-B", help="Show the server."),
    Option("--version", help="Print the version."),
    Option("--help", help="Print this text."),
)


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    if options.occurrences("Q", "q", "B"):
        return qstat_queues.show(call, options)
    targets = Targets(call, errors.report)
    found = _filter_entries(_entries(call, options, targets), options)
    if "f" in options or "F" in options:
        described = {entry.id(call): attributes.job_attributes(entry, call) for entry in found}
        if "F" in options:
            long_format.print_json(call, "Jobs", described)
        else:
            long_format.print_text(
                call, "Job Id", described, wrap=not options.occurrences("w", "1")
            )
    elif found and options.occurrences(*"aurinsHT"):
        call.print(*_alternative_table(call, found, options))
    elif found:
        call.print(*_table(call, found, options))
    return targets.status


def to_entries(rows: Iterable[Task], *, subjobs: bool) -> list[Entry]:
    found = []
    for _, group in groupby(rows, lambda task: task.job_id):
        tasks = list(group)
        found.append(Entry(job := tasks[0].job, tasks))
        if subjobs and job.array:
            found += [Entry(job, [task], True) for task in listing.expand_arrays(tasks)]
    return found


def listed_jobs(call: Call, *, history: bool) -> Q:
    recent = Q(ended_at__gt=call.origin.now - HISTORY) if history else Q()
    return Q(ended_at=None) | recent


def is_in_queue(entry: Entry, queue: str, call: Call) -> bool:
    return not queue or any(listing.is_in_queues(t, [queue], call.config) for t in entry.tasks)


def _entries(call: Call, options: ParsedOptions, targets: Targets) -> list[Entry]:
    history, subjobs = bool(options.occurrences("x", "H")), "t" in options
    places = [word.partition("@") for word in options.operands if not word[:1].isdigit()]
    call.check_servers(*(server for _, _, server in places))
    found = []
    for queue in [queue for queue, _, _ in places] if options.operands else [""]:
        jobs = Job.objects.filter(listed_jobs(call, history=history))
        if queue and queue not in call.config.queues:
            targets.refuse(RequestError(ErrorCode.QUEUE, f"there is no queue {queue}"))
            continue
        if "u" in options:
            jobs = jobs.filter(account__in=[u.partition("@")[0] for u in options.get_list("u")])
        read = listing.load_tasks if options.occurrences("f", "F") else listing.load_table_rows
        entries = to_entries(read(jobs, finished_too=history or subjobs), subjobs=subjobs)
        found += [entry for entry in entries if is_in_queue(entry, queue, call)]
    named = targets.add_ids([word for word in options.operands if word[:1].isdigit()]).selections
    rows = listing.load_tasks(
        Job.objects.filter(id__in=[s.job_id for s in named]), finished_too=True
    )
    whole = {entry.job.id: entry for entry in to_entries(rows, subjobs=False)}
    for selection in sorted(named, key=lambda s: s.job_id) if "E" in options else named:
        entry = whole[selection.job_id]
        if entry.job.ended_at and not history:
            advice = "Job has finished, use -x or -H to obtain historical job information"
            call.print_error(f"qstat: {entry.id(call)} {advice}")
            targets.status = 35
        else:
            found += _selected_entries(entry, selection, subjobs)
    return found


def _selected_entries(entry: Entry, selection: Selection, subjobs: bool) -> list[Entry]:
    if selection.indices is None:
        return to_entries(entry.tasks, subjobs=subjobs)
    return to_entries(listing.select(entry.tasks, [selection]), subjobs=True)[1:]


def _filter_entries(entries: list[Entry], options: ParsedOptions) -> list[Entry]:
    letters = {"r": "RSEB", "i": "QHW", "H": "FX"}
    wanted = "".join(letters[given.option.key] for given in options.occurrences(*letters))
    if "J" in options:
        entries = [e for e in entries if (e.is_subjob if "t" in options else e.job.array)]
    users = [user.partition("@")[0] for user in options.get_list("u")]
    return [
        e
        for e in entries
        if (not wanted or e.letter in wanted) and (not users or e.job.account in users)
    ]


def _cut(text: str, width: int) -> str:
    return text.ljust(width) if len(text) <= width else text[: width - 1] + "*"


def _table(call: Call, entries: list[Entry], options: ParsedOptions) -> list[str]:
    wide = "w" in options
    id_width, width = (30, 15) if wide else (17, 16)
    use = "% done" if "p" in options else "Time Use"
    lines = [
        f"{'Job id':<{id_width}} {'Name':<{width}} {'User':<{width}}  {use:>8} S Queue",
        f"{'-' * (id_width - 1)}  {'-' * width} {'-' * width}  -------- - -----" + "-" * 10 * wide,
    ]
    server = call.config.site.name
    short, as_percent = server.split(".")[0], "p" in options
    for entry in entries:
        job, attempt = entry.job, entry.attempt
        used = _cut(units.clock(attempt.cpu_seconds), 8) if attempt else "0"
        job_id = entry.id(call).removesuffix(server) + short
        lines.append(
            f"{_cut(job_id, id_width)} {_cut(job.name, width)} {_cut(job.account, width)}  "
            f"{_percent(entry, call) if as_percent else used:>8} {entry.letter} "
            f"{_cut(call.config.queue_names[job.queue_id], width)}"
        )
    return lines


def _percent(entry: Entry, call: Call) -> str:
    job, task = entry.job, entry.task
    if entry.letter in "QWH":
        return "--"
    if not task:
        return str(100 * job.finished_count // job.task_count)
    if task.is_finished:
        return "100"
    walltime = job.walltime_seconds
    return (
        str(min(int(100 * listing.elapsed(task, call.origin.now) / walltime), 100))
        if walltime
        else "--"
    )


def _alternative_table(call: Call, entries: list[Entry], options: ParsedOptions) -> list[str]:
    widths = (30, 15, 15, 15, 8, 4, 5) if "w" in options else (15, 8, 8, 10, 6, 3, 3)

    def row(*cells: object) -> str:
        left = (_cut(str(cell), width) for cell, width in zip(cells[:4], widths, strict=False))
        sizes = (*widths[4:], 6, 5, 1, 5)
        right = (_cut(f"{c!s:>{w}}", w) for c, w in zip(cells[4:], sizes, strict=True))
        return " ".join([*left, *right])

    def hours(seconds: float | None) -> str:
        """From 100 hours on, the minutes give way: `168:0`, `4320:`."""
        return "-- " if seconds is None else units.clock(seconds)[:5]

    titles = ("Job ID", "Username", "Queue", "Jobname", "SessID", "NDS", "TSK")
    lines = [
        "",
        f"{call.config.site.name}: ",
        " " * (sum(widths) + 7) + "Req'd  Req'd   Elap",
        " ".join(f"{t:<{w}}" for t, w in zip(titles, widths, strict=True)) + " Memory Time  S Time",
        " ".join("-" * width for width in (*widths, 6, 5, 1, 5)),
    ]
    for entry in entries:
        job, attempt = entry.job, entry.attempt
        asked = attempt.request if attempt else job
        memory = attributes.size(asked.mem_bytes)
        if len(memory) > 6:
            memory = f"{-(-asked.mem_bytes // units.GB)}gb"
        elapsed = listing.elapsed(attempt.task, call.origin.now) if attempt else None
        cells = (entry.id(call), job.account, call.config.queue_names[job.queue_id], job.name)
        sizes = ("-- ", asked.spec.chunk_count, asked.ncpus, memory, hours(asked.walltime_seconds))
        lines.append(row(*cells, *sizes, entry.letter, hours(elapsed)))
        extras = [attributes.exec_host(attempt) if attempt else " -- "] * ("n" in options)
        extras += [attributes.comment(entry, call) or " -- "] if "s" in options else []
        if extras and "1" in options:
            lines[-1] += " " + extras.pop(0)
        lines += [f"   {extra}" for extra in extras]
    return lines
