"""sacct lists past and present jobs with their usage. To add a field, add it to `FIELDS`."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import chain
from typing import Literal, NamedTuple

from django.db.models import Q, QuerySet

from portal.commands.common import listing, task_facts
from portal.commands.common.call import Call
from portal.commands.common.job_rows import JobRows
from portal.commands.common.pending_rows import ListedTask
from portal.commands.slurm import accounting_tables, records, step_ids, step_rows
from portal.commands.slurm.formatting import duration, size, timestamp
from portal.commands.slurm.records import JobRecord
from scheduling import privacy
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import hostlist
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.dialects.slurm import parsers
from scheduling.lifecycle import lookup
from scheduling.models import Job

OPTIONS = OptionTable(
    "sacct [options]",
    Option("-j --job --jobs", "JOB[.STEP],...", "Only these jobs or steps, whenever they ran."),
    Option("-u --uid --user", "USER,...", "These users' jobs, in place of yours."),
    Option("-a --allusers", help="Everyone's jobs."),
    Option("-S --starttime", "TIME", "Jobs that had not ended by then; by default, by midnight."),
    Option("-E --endtime", "TIME", "Jobs that had been submitted by then."),
    Option("-s --state", "STATE,...", "Only these states."),
    Option("--name", "NAME,...", "Only jobs with these names."),
    Option("-r --partition", "QUEUE,...", "Only these queues."),
    Option("-A --account --accounts", "PROJECT,...", "Only these projects."),
    Option("-N --nodelist", "NODES", "Only jobs on these nodes.", hostlist.expand),
    Option("-X --allocations", help="Leave out the lines of each job's steps."),
    Option("-o --fields --format", "FIELD[%WIDTH],...", "The columns."),
    Option("-b --brief", help="Only id, state and exit code."),
    Option("-l --long", help="Many columns."),
    Option("-e --helpformat", help="List the fields."),
    *accounting_tables.OPTIONS,
    Option("--delimiter", "TEXT", "With -p or -P, in place of |."),
    Option("--array", help="A line for each waiting task of an array."),
    Option("--units", "K|M|G", ignored="sizes are printed with their unit"),
    Option("-D --duplicates", help="A line for each run of a job that was requeued."),
    Option("-T --truncate", refused="times are always a job's own, and not cut to -S and -E"),
    Option("-q --qos", "QOS,...", "Only jobs with these QOS."),
    Option("--json --yaml", refused="use --parsable2, or the portal's API"),
    Option("-L --allclusters --local --noconvert", help="Accepted; there is one cluster."),
    Option("-M --cluster --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("-h --usage --help", help="Print this text."),
)


class Field(NamedTuple):
    """A field of sacct. A job that has run has a row of its own, and one for each step."""

    width: int  # Negative for a column that is flush left.
    value: Callable[[JobRecord], object]
    rows: Literal["both", "job", "step"] = "both"  # The rows in which it has a value.


def _cpu_time(seconds: float) -> str:
    if seconds >= 3600 or not seconds:
        return duration(seconds, full=True)
    return f"{int(seconds // 60):02}:{seconds % 60:06.3f}"


def _kilobytes(size_bytes: float) -> str:
    return f"{int(size_bytes) // 1024}K"


def _usage_text(record: JobRecord, divisor: int) -> str:
    usage = record.usage
    cpu = duration(usage.cpu_seconds / divisor, full=True)
    resident, virtual = usage.total_rss_bytes / divisor, usage.total_vmem_bytes / divisor
    return f"cpu={cpu},mem={_kilobytes(resident)},vmem={_kilobytes(virtual)}"


def _largest_usage_text(record: JobRecord) -> str:
    """The CPU time of the busiest task is not kept."""
    usage = record.usage
    return f"mem={_kilobytes(usage.max_rss_bytes)},vmem={_kilobytes(usage.max_vmem_bytes)}"


def _state(record: JobRecord) -> str:
    state = record.state.replace("COMPLETING", "RUNNING")
    return "CANCELLED" if record.step == "batch" and state == "TIMEOUT" else state


FIELDS = {
    "JobID": Field(-12, lambda r: r.id),
    "JobIDRaw": Field(-12, lambda r: f"{r.number}.{r.step}".removesuffix(".")),
    "JobName": Field(10, lambda r: r.name),
    "Partition": Field(10, lambda r: r.partition, "job"),
    "Account": Field(10, lambda r: r.job.spec.project),
    "QOS": Field(10, lambda r: r.job.qos, "job"),
    "User": Field(9, lambda r: r.job.account, "job"),
    "UID": Field(6, lambda r: task_facts.unix_uid(r.job.account), "job"),
    "Group": Field(9, lambda r: task_facts.unix_group(r.job).name, "job"),
    "Cluster": Field(10, lambda r: r.call.config.site.name),
    "State": Field(10, _state),
    "Reason": Field(22, lambda r: r.reason, "job"),
    "ExitCode": Field(8, lambda r: r.exit_code),
    "DerivedExitCode": Field(15, step_rows.highest_exit_code, "job"),
    "AllocCPUS": Field(10, lambda r: r.cpus),
    "NCPUS": Field(10, lambda r: r.cpus),
    "ReqCPUS": Field(8, lambda r: r.request.ncpus),
    "NNodes": Field(8, lambda r: r.node_count),
    "AllocNodes": Field(10, lambda r: r.node_count if r.attempt else 0),
    "ReqNodes": Field(8, lambda r: r.request.node_count),
    "NTasks": Field(8, lambda r: r.usage.tasks, "step"),
    "NodeList": Field(15, lambda r: r.nodes or "None assigned"),
    "ReqMem": Field(10, lambda r: size(r.request.mem_bytes), "job"),
    "AllocTRES": Field(10, lambda r: r.tres if r.attempt else ""),
    "ReqTRES": Field(10, lambda r: r.tres, "job"),
    "Submit": Field(19, lambda r: timestamp(r.call, r.job.submitted_at)),
    "Eligible": Field(19, lambda r: timestamp(r.call, r.job.not_before or r.job.submitted_at)),
    "Start": Field(
        19, lambda r: timestamp(r.call, r.started_at, "None" if r.task.ended_at else "Unknown")
    ),
    "End": Field(19, lambda r: timestamp(r.call, r.ended_at, "Unknown")),
    "Elapsed": Field(10, lambda r: duration(r.elapsed, full=True)),
    "ElapsedRaw": Field(10, lambda r: int(r.elapsed)),
    "Timelimit": Field(10, lambda r: duration(r.time_limit, full=True), "job"),
    "TimelimitRaw": Field(12, lambda r: -(-(r.time_limit or 0) // 60) or "UNLIMITED", "job"),
    "CPUTime": Field(10, lambda r: duration(int(r.elapsed) * r.cpus, full=True)),
    "CPUTimeRAW": Field(10, lambda r: int(r.elapsed) * r.cpus),
    "TotalCPU": Field(10, lambda r: _cpu_time(r.usage.cpu_seconds)),
    "AveCPU": Field(10, lambda r: _cpu_time(r.usage.cpu_seconds / r.usage.tasks), "step"),
    "MinCPU": Field(10, lambda r: _cpu_time(r.usage.min_cpu_seconds), "step"),
    "MaxRSS": Field(10, lambda r: _kilobytes(r.usage.max_rss_bytes), "step"),
    "MaxRSSNode": Field(10, lambda r: r.usage.max_rss_node, "step"),
    "MaxRSSTask": Field(10, lambda r: r.usage.max_rss_rank, "step"),
    "AveRSS": Field(10, lambda r: _kilobytes(r.usage.total_rss_bytes / r.usage.tasks), "step"),
    "MaxVMSize": Field(10, lambda r: _kilobytes(r.usage.max_vmem_bytes), "step"),
    "AveVMSize": Field(10, lambda r: _kilobytes(r.usage.total_vmem_bytes / r.usage.tasks), "step"),
    "TRESUsageInAve": Field(14, lambda r: _usage_text(r, r.usage.tasks), "step"),
    "TRESUsageInMax": Field(14, _largest_usage_text, "step"),
    "TRESUsageInTot": Field(14, lambda r: _usage_text(r, 1), "step"),
    "Comment": Field(14, lambda r: r.label("comment", ""), "job"),
    "WCKey": Field(10, lambda r: r.label("wckey", ""), "job"),
    "Constraints": Field(19, lambda r: r.features.replace("(null)", ""), "job"),
    "Priority": Field(10, lambda r: r.priority, "job"),
    "WorkDir": Field(20, lambda r: r.visible_path(r.job.spec.workdir), "job"),
    # Not measured, and so empty, as on a Slurm that does not gather them.
    **dict.fromkeys(
        ["UserCPU", "SystemCPU"]
        + [kind + name for kind in ("Max", "Ave") for name in ("DiskRead", "DiskWrite", "Pages")],
        Field(10, lambda r: ""),
    ),
}
_LAYOUTS = {
    "brief": "JobID,State,ExitCode",
    "long": "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxRSS,TotalCPU,AllocCPUS,Elapsed,State,"
    "ExitCode,ReqMem,AllocTRES",
}
_DEFAULT_LAYOUT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    if options.operands:
        raise RequestError(ErrorCode.VALUE, f"Unknown arguments: {' '.join(options.operands)}")
    if "helpformat" in options:
        call.print(*sorted(FIELDS))
        return 0
    layout = call.environment.get("SACCT_FORMAT") or _DEFAULT_LAYOUT
    layout = next((text for key, text in _LAYOUTS.items() if key in options), layout)
    widths = {name: field.width for name, field in FIELDS.items()}
    words = options.get_list("format") or layout.split(",")
    columns = accounting_tables.parse_columns(words, widths)
    fields = {column.name: FIELDS[column.name] for column in columns}
    rows = (_row(record, fields) for record in _load_records(call, options))
    accounting_tables.print_table(call, options, columns, rows)
    return 0


def _row(record: JobRecord, fields: dict[str, Field]) -> dict[str, object]:
    shown = ("both", "step" if record.step else "job")
    return {name: field.value(record) for name, field in fields.items() if field.rows in shown}


def _parse_time(call: Call, options: ParsedOptions, key: str) -> datetime:
    with options.last(key).quoted_in_errors():
        return parsers.point_in_time(options[key], call.origin.now, upcoming=False)


def _load_records(call: Call, options: ParsedOptions) -> Iterator[JobRecord]:
    """Check the options, and return the records, which are read only as they are used."""
    words = records.split_ids(*(given.text for given in options.occurrences("jobs")))
    named = step_ids.NamedSteps(words)
    selections = named.selections if words else None
    listed = listing.by_job(_filter_jobs(call, options, selections), selections, finished_too=True)
    tasks: Iterable[ListedTask]
    tasks = chain.from_iterable(
        map(JobRows.expanded if "array" in options else JobRows.folded, listed)
    )
    if queues := options.get_list("partition"):
        tasks = (task for task in tasks if task_facts.is_in_queues(task, queues, call.config))
    if "duplicates" in options:
        tasks = listing.with_earlier_runs(tasks)
    if "nodelist" in options:
        nodes = set(options["nodelist"])
        tasks = (task for task in tasks if task.attempt and task.attempt.node_name in nodes)
    rows = (JobRecord(task, call) for task in tasks)
    if states := records.parse_states(options.get_list("state")):
        rows = (row for row in rows if _state(row) in states)
    return rows if "allocations" in options else filter(named.includes, step_rows.with_steps(rows))


def _filter_jobs(
    call: Call, options: ParsedOptions, selections: list[lookup.Selection] | None
) -> QuerySet[Job]:
    """Apply the options that the database can. By default, these are the caller's jobs of today."""
    jobs = privacy.visible_jobs(call.user)
    since = None
    if selections is None:
        since = parsers.point_in_time("today", call.origin.now)
    if "starttime" in options:
        since = _parse_time(call, options, "starttime")
    if since:
        jobs = jobs.filter(Q(ended_at=None) | Q(ended_at__gte=since))
    if "endtime" in options:
        jobs = jobs.filter(submitted_at__lte=_parse_time(call, options, "endtime"))
    accounts = records.require_accounts(options.get_list("user"))
    everyone = selections is not None or "allusers" in options or call.user.is_superuser
    if not accounts and not everyone:
        accounts = [call.account]
    return records.filter_jobs(
        jobs,
        accounts,
        names=options.get_list("name"),
        projects=options.get_list("accounts"),
        qos=options.get_list("qos"),
    )
