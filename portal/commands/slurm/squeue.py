"""squeue."""

from django.db.models import Q

from portal.commands.common import listing, pending_rows
from portal.commands.common.call import Call
from portal.commands.slurm import formatting, records, squeue_grouped
from portal.commands.slurm.formatting import Field, duration, timestamp
from portal.commands.slurm.records import JobRecord
from scheduling.core.errors import RequestError, printable
from scheduling.dialects import hostlist, values
from scheduling.dialects.options import Option, ParsedOptions, Table
from scheduling.lifecycle import lookup
from scheduling.models import Job

OPTIONS = Table(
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
    Option("-s --steps", help="The scripts that are running, as steps."),
    Option("-h --noheader", help="No heading."),
    Option("--only-job-state", help="Only ids and states."),
    Option("-i --iterate", "SECONDS", refused="use `watch squeue`"),
    Option("-q --qos", "QOS,...", refused="jobs have no QOS; choose them with -p or -A"),
    Option("--json --yaml", refused="use -o with a separator, or the portal's API"),
    Option("-a --all --local --federation --noconvert", help="Accepted; nothing is hidden."),
    Option("-M --cluster --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("--usage --help", help="Print this text."),
)
FIELDS: list[Field[JobRecord]] = [
    Field("i", "jobarrayid stepid", "JOBID", lambda r: r.id),
    Field("A", "jobid", "JOBID", lambda r: r.number),
    Field("F", "arrayjobid", "ARRAY_JOB_ID", lambda r: r.job.id),
    Field("K", "arraytaskid", "ARRAY_TASK_ID", lambda r: r.array_tasks if r.job.array else "N/A"),
    Field("j", "name", "NAME", lambda r: r.step or r.job.name),
    Field("P", "partition", "PARTITION", lambda r: r.partition),
    Field("u", "username", "USER", lambda r: r.job.account),
    Field("U", "userid", "UID", lambda r: listing.unix_uid(r.job.account)),
    Field("g", "groupname", "GROUP", lambda r: listing.unix_group(r.job)[0]),
    Field("G", "groupid", "GROUP", lambda r: listing.unix_group(r.job)[1]),
    Field("a", "account", "ACCOUNT", lambda r: r.job.spec.project),
    Field("T", "state", "STATE", lambda r: r.state),
    Field("t", "statecompact", "ST", lambda r: records.STATE_CODES[r.state]),
    Field("r", "reason", "REASON", lambda r: r.reason),
    Field("R", "reasonlist", "NODELIST(REASON)", lambda r: r.nodes_or_reason),
    Field("N", "nodelist", "NODELIST", lambda r: r.nodes),
    Field("B", "batchhost", "EXEC_HOST", lambda r: r.attempt.node_name if r.attempt else "n/a"),
    Field("n", "reqnodes", "REQ_NODES", lambda r: hostlist.fold(r.job.spec.required_hosts)),
    Field("x", "excnodes", "EXC_NODES", lambda r: hostlist.fold(r.job.spec.excluded_hosts)),
    Field("Y", "schednodes", "SCHEDNODES", lambda r: "(null)"),
    Field("M", "timeused", "TIME", lambda r: duration(r.elapsed), overflows=True),
    Field("l", "timelimit", "TIME_LIMIT", lambda r: duration(r.time_limit), overflows=True),
    Field("L", "timeleft", "TIME_LEFT", lambda r: duration(r.time_left), overflows=True),
    Field("V", "submittime", "SUBMIT_TIME", lambda r: timestamp(r.call, r.job.submitted_at)),
    Field("S", "starttime", "START_TIME", lambda r: timestamp(r.call, r.starts_at)),
    Field("e", "endtime", "END_TIME", lambda r: timestamp(r.call, r.ends_at)),
    Field("C", "numcpus", "CPUS", lambda r: r.cpus),
    Field("D", "numnodes", "NODES", lambda r: r.node_count),
    Field("c", "mincpus", "MIN_CPUS", lambda r: r.request.spec.chunks[0].ncpus),
    Field("m", "minmemory", "MIN_MEMORY", lambda r: r.memory),
    Field("d", "mintmpdisk", "MIN_TMP_DISK", lambda r: r.job.spec.node_resources.get("scratch", 0)),
    Field("b", "gres tres-per-node", "TRES_PER_NODE", lambda r: r.gres),
    Field("f", "feature", "FEATURES", lambda r: r.features),
    Field("E", "dependency", "DEPENDENCY", lambda r: r.dependency),
    Field("k", "comment", "COMMENT", lambda r: r.label("comment")),
    Field("w", "wckey", "WCKEY", lambda r: r.label("wckey")),
    Field("o", "command", "COMMAND", lambda r: r.path("command")),
    Field("Z", "workdir", "WORK_DIR", lambda r: r.path("workdir")),
    Field("q", "qos", "QOS", lambda r: "(null)"),
    Field("v", "reservation", "RESERVATION", lambda r: r.job.spec.reservation or "(null)"),
    Field("y", "nice", "NICE", lambda r: -r.job.spec.priority),
    Field("Q", "prioritylong", "PRIORITY", lambda r: r.priority),
    Field("p", "priority", "PRIORITY", lambda r: f"{r.priority / 2**32:.14f}"),
    Field("", "numtasks", "TASKS", lambda r: r.request.spec.chunk_count),
    Field("", "cpus-per-task", "CPUS_PER_TASK", lambda r: r.request.spec.chunks[0].ncpus),
    Field("", "tres tres-alloc", "TRES_ALLOC", lambda r: r.tres),
    Field("", "exit_code", "EXIT_CODE", lambda r: r.exit_code),
    Field("", "restartcnt", "RESTART_COUNT", lambda r: r.restarts),
    Field("", "requeue", "REQUEUE", lambda r: int(r.job.spec.rerunnable)),
    Field("", "stdout", "STDOUT", lambda r: r.output(0)),
    Field("", "stderr", "STDERR", lambda r: r.output(1)),
    Field("", "cluster", "CLUSTER", lambda r: r.call.config.site.name),
]
_LAYOUTS = {
    "only-job-state": "%.18i %.2t",
    "steps": "%.15i %.8j %.9P %.8u %.9M %N",
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
}
_DEFAULT_LAYOUT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    columns = _columns(call, options)
    words = records.split_ids(*(g.text for g in options.occurrences("jobs")), *options.operands)
    try:
        found = lookup.find_all([values.job_ref(word.removesuffix(".batch")) for word in words])
    except RequestError as error:
        call.print_error(f"squeue: error: Invalid job id: {error.subject}")
        return 1
    if found == [None] and "_" not in words[0]:
        call.print_error("slurm_load_jobs error: Invalid job id specified")
        return 1
    order = options.get("sort", call.environment.get("SQUEUE_SORT", ""))
    sections = _sections(call, options, [s for s in found if s] if words else None, bool(order))
    if order:
        formatting.sort(rows := [row for section in sections for row in section], order, FIELDS)
        lines = formatting.lines(columns, rows, heading=False)
    else:
        lines = [line for section in sections for line in squeue_grouped.lines(columns, section)]
    heading = "noheader" not in options
    if heading and "long" in options:
        call.print(call.origin.now.ctime())
    call.print(*formatting.lines(columns, [], heading=heading), *lines)
    return 0


def _columns(call: Call, options: ParsedOptions) -> list[formatting.Column[JobRecord]]:
    fields = FIELDS
    if "steps" in options:
        fields = [FIELDS[0]._replace(title="STEPID"), *FIELDS[1:]]
    letters = next((text for key, text in _LAYOUTS.items() if key in options), None)
    letters = options.get("format", letters)
    if names := options.get("Format", None if letters else call.environment.get("SQUEUE_FORMAT2")):
        return formatting.columns_by_name(names, fields)
    return formatting.columns_by_letter(
        letters or call.environment.get("SQUEUE_FORMAT") or _DEFAULT_LAYOUT, fields
    )


def _sections(
    call: Call, options: ParsedOptions, named: list[lookup.Selection] | None, one_by_one: bool
) -> list[list[JobRecord]]:
    """Of each queue, the jobs that wait and then the others. They are in crowds if they may be."""
    states = records.parse_states(options.get_list("states") or ["PENDING"] * ("start" in options))
    with_ended = bool(states - {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"})
    since = call.origin.now - records.MIN_JOB_AGE
    jobs = Job.objects.filter(Q(ended_at=None) | (Q(ended_at__gt=since) if with_ended else Q()))
    if named is not None:
        jobs = Job.objects.filter(id__in=[selection.job_id for selection in named])
    users = {word: records.find_account(word) for word in options.get_list("user")}
    call.print_error(*(f"squeue: error: Invalid user: {word}" for word in users if not users[word]))
    filters = {
        "account__in": [users[word] or word for word in users] + [call.account] * ("me" in options),
        "name__in": options.get_list("name"),
        "project__name__in": options.get_list("account"),
    }
    jobs = jobs.filter(**{key: [*map(printable, words)] for key, words in filters.items() if words})
    if states and not with_ended and "PENDING" not in states:
        jobs = jobs.filter(state__in=("running", "suspended"))
    tasks, queues = (
        listing.grouped_pending_jobs(jobs, finished_too=with_ended),
        options.get_list("partition"),
    )
    if one_by_one or named is not None or call.config.routes.keys() & queues:
        tasks = pending_rows.spread(tasks)
    if queues:
        tasks = [task for task in tasks if listing.is_in_queues(task, queues, call.config)]
    if named is not None:
        tasks = list(listing.select(tasks, named))
    tasks = listing.expand_arrays(tasks) if "array" in options else listing.fold_arrays(tasks)
    step = "batch" if "steps" in options else ""
    rows = [JobRecord(task, call, step) for task in tasks if task.attempt or not step]
    if "nodelist" in options:
        rows = [r for r in rows if r.attempt and {*r.attempt.node_names} & {*options["nodelist"]}]
    sections: dict[tuple[str, bool], list[JobRecord]] = {}
    for row in rows:
        if not states or row.state in states:
            sections.setdefault((row.partition, row.state != "PENDING"), []).append(row)
    return [sections[key] for key in sorted(sections)]
