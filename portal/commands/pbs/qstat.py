"""PBS's qstat, which selects the jobs to show.

The columns of its tables are in qstat_tables.py, the attributes of `-f` in attributes.py, and its
views of queues and the server in qstat_queues.py.
"""

from collections.abc import Iterable
from datetime import timedelta
from itertools import groupby

from django.db.models import Q

from portal.commands.common import listing, task_facts
from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.common.pending_rows import ListedTask
from portal.commands.pbs import attributes, errors, long_format, qstat_queues, qstat_tables
from portal.commands.pbs.attributes import Entry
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
    entries = _queue_entries(call, options, targets) + _named_entries(call, options, targets)
    entries = _filter_entries(entries, options)
    if options.has_any("f", "F"):
        described = {entry.id(call): attributes.job_attributes(entry, call) for entry in entries}
        if "F" in options:
            long_format.print_json(call, "Jobs", described)
        else:
            long_format.print_text(call, "Job Id", described, wrap=not options.has_any("w", "1"))
    elif entries and options.has_any(*_ALTERNATIVE_TABLE_OPTIONS):
        call.print(*qstat_tables.alternative_table(call, entries, options))
    elif entries:
        call.print(*qstat_tables.default_table(call, entries, options))
    return targets.status


def to_entries(rows: Iterable[ListedTask], *, subjobs: bool) -> list[Entry]:
    """Return an entry for each job of the rows, followed by one for each subjob if `subjobs`."""
    entries = []
    for _, group in groupby(rows, lambda task: task.job_id):
        tasks = list(group)
        job = tasks[0].job
        entries.append(Entry(job, tasks))
        if subjobs and job.array:
            entries += [Entry(job, [task], is_subjob=True) for task in listing.expand_arrays(tasks)]
    return entries


def listed_jobs(call: Call, *, history: bool) -> Q:
    """Return the filter for unfinished jobs, and with `history` for recent ones too."""
    recent = Q(ended_at__gt=call.origin.now - HISTORY) if history else Q()
    return Q(ended_at=None) | recent


def is_in_queue(entry: Entry, queue: str, call: Call) -> bool:
    return not queue or any(task_facts.is_in_queues(t, [queue], call.config) for t in entry.tasks)


def _is_job_id(word: str) -> bool:
    return word[:1].isdigit()


def _queue_entries(call: Call, options: ParsedOptions, targets: Targets) -> list[Entry]:
    """Return the jobs of each `queue@server` operand, or all jobs if there are no operands."""
    history = options.has_any("x", "H")
    subjobs = "t" in options
    destinations = [word.partition("@") for word in options.operands if not _is_job_id(word)]
    call.check_servers(*(server for _, _, server in destinations))
    queues = [queue for queue, _, _ in destinations] if options.operands else [""]
    load = listing.load_tasks if options.has_any("f", "F") else listing.load_table_rows
    entries = []
    for queue in queues:
        if queue and queue not in call.config.queues:
            targets.refuse(RequestError(ErrorCode.QUEUE, f"there is no queue {queue}"))
            continue
        jobs = Job.objects.filter(listed_jobs(call, history=history))
        if "u" in options:
            jobs = jobs.filter(account__in=_users(options))
        candidates = to_entries(load(jobs, finished_too=history or subjobs), subjobs=subjobs)
        entries += [entry for entry in candidates if is_in_queue(entry, queue, call)]
    return entries


def _named_entries(call: Call, options: ParsedOptions, targets: Targets) -> list[Entry]:
    """Return the jobs and subjobs whose ids are among the operands."""
    selections = targets.add_ids([*filter(_is_job_id, options.operands)]).selections
    if "E" in options:
        selections = sorted(selections, key=lambda selection: selection.job_id)
    jobs = Job.objects.filter(id__in=[selection.job_id for selection in selections])
    rows = listing.load_tasks(jobs, finished_too=True)
    by_id = {entry.job.id: entry for entry in to_entries(rows, subjobs=False)}
    entries = []
    for selection in selections:
        entry = by_id[selection.job_id]
        if entry.job.ended_at and not options.has_any("x", "H"):
            advice = "Job has finished, use -x or -H to obtain historical job information"
            call.print_error(f"qstat: {entry.id(call)} {advice}")
            targets.status = 35
        else:
            entries += _selected_entries(entry, selection, subjobs="t" in options)
    return entries


def _selected_entries(entry: Entry, selection: Selection, subjobs: bool) -> list[Entry]:
    if selection.indices is None:
        return to_entries(entry.tasks, subjobs=subjobs)
    entries = to_entries(listing.select(entry.tasks, [selection]), subjobs=True)
    return entries[1:]  # The first is the whole array.


def _users(options: ParsedOptions) -> list[str]:
    return [user.partition("@")[0] for user in options.get_list("u")]


def _filter_entries(entries: list[Entry], options: ParsedOptions) -> list[Entry]:
    if "J" in options and "t" in options:
        entries = [entry for entry in entries if entry.is_subjob]
    elif "J" in options:
        entries = [entry for entry in entries if entry.job.array]
    if states := "".join(text for key, text in _STATES_BY_OPTION.items() if key in options):
        entries = [entry for entry in entries if entry.letter in states]
    if users := _users(options):
        entries = [entry for entry in entries if entry.job.account in users]
    return entries
