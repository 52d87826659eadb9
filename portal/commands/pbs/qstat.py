"""PBS's qstat, which selects the jobs to show.

The columns of its tables are in qstat_tables.py, the attributes of `-f` in attributes.py, and its
views of queues and the server in qstat_queues.py.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import lru_cache
from itertools import chain, islice

from django.db.models import Q, QuerySet

from portal.commands.common import chunks, listing, task_facts
from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.common.job_rows import JobRows
from portal.commands.pbs import attributes, errors, ids, long_format, qstat_queues, qstat_tables
from portal.commands.pbs.attributes import Entry
from scheduling import privacy
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import Option, OptionTable, ParsedOptions, one_of
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Job

HISTORY = timedelta(days=14)  # How far -x goes back, unless a job is named.

OPTIONS = OptionTable(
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
_ALTERNATIVE_TABLE_OPTIONS = ("a", "u", "r", "i", "n", "s", "H", "T")
_STATES_BY_OPTION = {"r": "RSEB", "i": "QHW", "H": "FX"}


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    if options.has_any("Q", "q", "B"):
        return qstat_queues.show(call, options)
    targets = Targets(call, errors.report)
    entries = chain(_queue_entries(call, options, targets), _named_entries(call, options, targets))
    _print_entries(call, options, _filter_entries(entries, options))
    return targets.status


def _print_entries(call: Call, options: ParsedOptions, entries: Iterator[Entry]) -> None:
    if options.has_any("f", "F"):
        described = ((entry.id(call), attributes.job_attributes(entry, call)) for entry in entries)
        if "F" in options:
            long_format.print_json(call, "Jobs", described)
        else:
            long_format.print_text(call, "Job Id", described, wrap=not options.has_any("w", "1"))
    elif first := next(entries, None):  # With no job there is no heading.
        is_alternative = options.has_any(*_ALTERNATIVE_TABLE_OPTIONS)
        table = qstat_tables.alternative_table if is_alternative else qstat_tables.default_table
        call.print_each(table(call, chain([first], entries), options))


def to_entries(rows: JobRows, *, subjobs: bool) -> Iterator[Entry]:
    """Yield the job's entry, followed by one for each subjob if `subjobs`."""
    # Of a large array's finished runs, its own entry shows nothing but what the first one has.
    tasks = [*islice(rows, 1), *rows.loaded] if rows.read_runs else rows.loaded
    if tasks:
        yield Entry(rows.job, tasks)
    if subjobs and rows.job.array:
        yield from _subjob_entries(rows)


def _subjob_entries(rows: JobRows) -> Iterator[Entry]:
    return (Entry(rows.job, [task], is_subjob=True) for task in rows.expanded())


def listed_jobs(call: Call, *, history: bool) -> QuerySet[Job]:
    """Return the unfinished jobs that the caller may see, and with `history` recent ones too."""
    recent = Q(ended_at__gt=call.origin.now - HISTORY) if history else Q()
    return privacy.visible_jobs(call.user).filter(Q(ended_at=None) | recent)


def is_in_queue(entry: Entry, queue: str, call: Call) -> bool:
    return not queue or any(task_facts.is_in_queues(t, [queue], call.config) for t in entry.tasks)


def _is_job_id(word: str) -> bool:
    return word[:1].isdigit()


def _queue_entries(call: Call, options: ParsedOptions, targets: Targets) -> Iterator[Entry]:
    """Yield the jobs of each `queue@server` operand, or all jobs if there are no operands."""
    history = options.has_any("x", "H")
    subjobs = "t" in options
    destinations = [word.partition("@") for word in options.operands if not _is_job_id(word)]
    call.check_servers(*(server for _, _, server in destinations))
    queues = [queue for queue, _, _ in destinations] if options.operands else [""]
    light = not options.has_any("f", "F")
    for queue in dict.fromkeys(queues):
        if queue and queue not in call.config.queues:
            targets.refuse(RequestError(ErrorCode.QUEUE, f"there is no queue {queue}"))
            continue
        jobs = listed_jobs(call, history=history)
        if "u" in options:
            jobs = jobs.filter(account__in=_users(options))
        for rows in listing.by_job(jobs, finished_too=history or subjobs, light=light):
            for entry in to_entries(rows, subjobs=subjobs):
                if not queue or is_in_queue(entry, queue, call):
                    yield entry


def _named_entries(call: Call, options: ParsedOptions, targets: Targets) -> Iterator[Entry]:
    """Yield the jobs and subjobs whose ids are among the operands, in the operands' order."""
    selections = targets.add_ids([*filter(_is_job_id, options.operands)]).selections
    if "E" in options:
        selections = sorted(selections, key=lambda selection: selection.job_id)
    for chunk in chunks.split(selections):
        load = _loader({selection.job_id for selection in chunk})
        for job_id, indices in chunk:
            if not (rows := load(job_id)):
                continue
            if rows.job.ended_at and not options.has_any("x", "H"):
                advice = "Job has finished, use -x or -H to obtain historical job information"
                call.print_error(f"qstat: {ids.job_id(rows.job, call)} {advice}")
                targets.status = 35
            elif indices is None:
                yield from to_entries(rows, subjobs="t" in options)
            else:
                yield from _subjob_entries(rows.select(indices))


def _loader(job_ids: set[int]) -> Callable[[int], JobRows | None]:
    """Return a function that gives the rows of any of these jobs, in any order.

    Plain jobs are read together. An array may have many rows, so only a few are kept at a time.
    """

    def load(jobs: QuerySet[Job], wanted: Iterable[int]) -> dict[int, JobRows]:
        listed = listing.by_job(jobs, [*map(Selection, wanted)], finished_too=True)
        return {rows.job.id: rows for rows in listed}

    plain = load(Job.objects.filter(array=""), job_ids) if len(job_ids) > 1 else {}

    @lru_cache(maxsize=4)
    def rows_of(job_id: int) -> JobRows | None:
        return plain.get(job_id) or load(Job.objects.all(), [job_id]).get(job_id)

    return rows_of


def _users(options: ParsedOptions) -> set[str]:
    return {user.partition("@")[0] for user in options.get_list("u")}


def _filter_entries(entries: Iterator[Entry], options: ParsedOptions) -> Iterator[Entry]:
    if "J" in options and "t" in options:
        entries = (entry for entry in entries if entry.is_subjob)
    elif "J" in options:
        entries = (entry for entry in entries if entry.job.array)
    if states := "".join(text for key, text in _STATES_BY_OPTION.items() if key in options):
        entries = (entry for entry in entries if entry.letter in states)
    if users := _users(options):
        entries = (entry for entry in entries if entry.job.account in users)
    return entries
