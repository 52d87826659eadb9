"""squeue, which selects the jobs to list and puts them in order.

To add a column, start at squeue_fields.py.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from django.db.models import Q, QuerySet

from portal.commands.common import chunks, listing, task_facts
from portal.commands.common.call import Call
from portal.commands.common.job_rows import JobRows
from portal.commands.common.pending_rows import ListedTask, PendingJobGroup
from portal.commands.common.sorted_lines import SortedLines
from portal.commands.slurm import formatting, records, squeue_grouped, step_ids, step_rows
from portal.commands.slurm.records import JobRecord
from portal.commands.slurm.squeue_fields import FIELDS
from scheduling import privacy
from scheduling.core.errors import RequestError
from scheduling.dialects import hostlist
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.lifecycle import lookup
from scheduling.models import Job

OPTIONS = OptionTable(
    "squeue [options] [job,...]",
    Option("-u --users --user", "USER,...", "Only these users' jobs."),
    Option("--me", help="Only your jobs."),
    Option("-j --job --jobs", "JOB,...", "Only these jobs."),
    Option("-t --state --states", "STATE,...", "Only these states; `all` adds recent ends."),
    Option("-p --partitions --partition", "QUEUE,...", "Only these queues."),
    Option("-n --name", "NAME,...", "Only jobs with these names."),
    Option("-A --account", "PROJECT,...", "Only these projects."),
    Option("-w --nodes --nodelist", "NODES", "Only jobs on these nodes.", hostlist.expand),
    Option("-o --format", "FORMAT", "Columns by letter, such as `%.18i %j %T`."),
    Option("-O --Format", "FORMAT", "Columns by name, such as `jobid:10,name,state`."),
    Option("-S --sort", "LETTERS", "The order, such as `P,-t`."),
    Option("-l --long", help="More columns."),
    Option("--start", help="Pending jobs, with their expected start."),
    Option("-r --array", help="A line for each task of an array."),
    Option("-s", help="The running steps, in place of jobs."),
    Option("--steps", "[JOB.STEP,...]", "The same, or only these steps."),
    Option("-h --noheader", help="No heading."),
    Option("--only-job-state", help="Only ids and states."),
    Option("-i --iterate", "SECONDS", refused="use `watch squeue`"),
    Option("-q --qos", "QOS,...", "Only jobs with these QOS."),
    Option("--json --yaml", refused="use -o with a separator, or the portal's API"),
    Option("-a --all --local --federation --noconvert", help="Accepted; nothing is hidden."),
    Option("-M --cluster --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("--usage --help", help="Print this text."),
)
_LAYOUTS = {
    "only-job-state": "%.18i %.2t",
    **dict.fromkeys(("s", "steps"), "%.15i %.8j %.9P %.8u %.9M %N"),
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
}
_DEFAULT_LAYOUT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
GROUPED_JOBS = 5000  # In a chunk, if the columns need only the groups, which take little memory.
_UNFINISHED_STATES = {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"}


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    columns = _columns(call, options)
    texts = [given.text for given in options.occurrences("jobs")]
    texts += [given.text for given in options.occurrences("steps") if given.text]
    words = records.split_ids(*texts, *options.operands)
    try:
        named = step_ids.NamedSteps(words)
    except RequestError as error:
        call.print_error(f"squeue: error: Invalid job id: {error.subject}")
        return 1
    if named.matches == [None] and "_" not in words[0]:
        call.print_error("slurm_load_jobs error: Invalid job id specified")
        return 1
    selections = named.selections if words else None

    default_states = ["PENDING"] if "start" in options else []
    states = records.parse_states(options.get_list("states") or default_states)
    jobs = _filter_jobs(call, options, selections, states)
    order = options.get("sort", call.environment.get("SQUEUE_SORT", ""))
    table = _Table(call, options, columns, states, named, formatting.sort_key(order, FIELDS))
    finished_too = bool(states - _UNFINISHED_STATES)
    # The jobs of a group may differ in a sort key, and in the routing queue that they came by.
    by_route = any(queue in call.config.routes for queue in options.get_list("partition"))
    with table.lines:
        if order or words or by_route:
            table.add_jobs(listing.by_job(jobs, selections, finished_too=finished_too, light=True))
        else:
            at_most = GROUPED_JOBS if squeue_grouped.is_fast(columns) else chunks.ROWS
            for chunk in listing.job_chunks(jobs, size=formatting.rows_per_chunk(columns, at_most)):
                groups, others = listing.load_grouped(chunk, finished_too=finished_too)
                table.add_groups(groups)
                table.add_jobs(others)
        heading = "noheader" not in options
        if heading and "long" in options:
            call.print(call.origin.now.ctime())
        call.print(*formatting.lines(columns, [], heading=heading))
        call.print_each(table.lines)
    return 0


@dataclass
class _Table:
    """The lines of the tasks that the options select.

    After any order of -S, they are in order of partition, with pending jobs before the others.
    """

    call: Call
    options: ParsedOptions
    columns: list[formatting.Column[JobRecord]]
    states: set[str]
    named: step_ids.NamedSteps
    sort_key: Callable[[JobRecord], bytes]
    lines: SortedLines = field(default_factory=SortedLines)

    def add_groups(self, groups: list[PendingJobGroup]) -> None:
        group_of = {group.ids[0]: group for group in groups}
        firsts = list(self._records(group.first_row() for group in groups))
        shown = [group_of[record.job.id] for record in firsts]
        sections = zip(map(self._section, firsts), shown, strict=True)
        keys = [(section, job_id) for section, group in sections for job_id in group.ids]
        self.lines.add(keys, squeue_grouped.lines(self.columns, firsts, shown))

    def add_jobs(self, jobs: Iterable[JobRows]) -> None:
        arrange = JobRows.expanded if "array" in self.options else JobRows.folded
        rows = self._records(chain.from_iterable(map(arrange, jobs)))
        for chunk in chunks.split(rows, formatting.rows_per_chunk(self.columns)):
            keys = [(self._section(row), row.task.job_id) for row in chunk]
            self.lines.add(keys, formatting.lines(self.columns, chunk, heading=False))

    def _section(self, row: JobRecord) -> bytes:
        return self.sort_key(row) + f"{row.partition}\0{row.state != 'PENDING'}".encode()

    def _records(self, tasks: Iterable[ListedTask]) -> Iterator[JobRecord]:
        """Apply the options that the database cannot."""
        call = self.call
        if queues := self.options.get_list("partition"):
            tasks = (task for task in tasks if task_facts.is_in_queues(task, queues, call.config))
        if "nodelist" in self.options:
            nodes = set(self.options["nodelist"])
            tasks = (t for t in tasks if t.attempt and nodes.intersection(t.attempt.node_names))
        rows: Iterator[JobRecord] = (JobRecord(task, call) for task in tasks)
        if self.options.has_any("s", "steps"):
            rows = filter(self.named.includes, step_rows.running_steps(rows))
        return (row for row in rows if row.state in self.states) if self.states else rows


def _columns(call: Call, options: ParsedOptions) -> list[formatting.Column[JobRecord]]:
    """Return the columns of -O, or else of -o, of an option such as -l, or of the environment."""
    fields = FIELDS
    if options.has_any("s", "steps"):
        fields = [replace(f, title="STEPID") if f.letter == "i" else f for f in FIELDS]
    letters = next((text for key, text in _LAYOUTS.items() if key in options), None)
    letters = options.get("format", letters)
    if names := options.get("Format", None if letters else call.environment.get("SQUEUE_FORMAT2")):
        return formatting.columns_by_name(names, fields)
    letters = letters or call.environment.get("SQUEUE_FORMAT") or _DEFAULT_LAYOUT
    return formatting.columns_by_letter(letters, fields)


def _filter_jobs(
    call: Call, options: ParsedOptions, selections: list[lookup.Selection] | None, states: set[str]
) -> QuerySet[Job]:
    """Apply the options that the database can."""
    if selections is not None:
        jobs = Job.objects.all()
    elif states - _UNFINISHED_STATES:
        since = call.origin.now - records.MIN_JOB_AGE
        jobs = Job.objects.filter(Q(ended_at=None) | Q(ended_at__gt=since))
    else:
        jobs = Job.objects.filter(ended_at=None)
    jobs = privacy.visible_jobs(call.user, jobs)
    if states and states <= _UNFINISHED_STATES - {"PENDING"}:
        jobs = jobs.filter(state__in=("running", "suspended"))

    accounts = [call.account] if "me" in options else []
    for word in dict.fromkeys(options.get_list("user")):
        account = records.find_account(word)
        if not account:
            call.print_error(f"squeue: error: Invalid user: {word}")
        accounts.append(account or word)
    return records.filter_jobs(
        jobs,
        accounts,
        names=options.get_list("name"),
        projects=options.get_list("account"),
        qos=options.get_list("qos"),
    )
