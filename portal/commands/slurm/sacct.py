"""sacct."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from django.db.models import Q

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.slurm import records
from portal.commands.slurm.formatting import duration, size, timestamp
from portal.commands.slurm.records import JobRecord
from scheduling.core.errors import ErrorCode, RequestError, printable, suggestion
from scheduling.dialects import hostlist, values
from scheduling.dialects.options import Option, ParsedOptions, Table
from scheduling.dialects.slurm import forms
from scheduling.lifecycle import lookup
from scheduling.models import Job

TABLE_OPTIONS = (
    Option("-n --noheader", help="No heading."),
    Option("-p --parsable", help="End each field with a |."),
    Option("-P --parsable2", help="Put a | between fields."),
)
OPTIONS = Table(
    "sacct [options]",
    Option("-j --job --jobs", "JOB,...", "Only these jobs, whenever they ran."),
    Option("-u --uid --user", "USER,...", "These users' jobs, in place of yours."),
    Option("-a --allusers", help="Everyone's jobs."),
    Option("-S --starttime", "TIME", "Jobs that had not ended by then; by default, by midnight."),
    Option("-E --endtime", "TIME", "Jobs that had been submitted by then."),
    Option("-s --state", "STATE,...", "Only these states."),
    Option("--name", "NAME,...", "Only jobs with these names."),
    Option("-r --partition", "QUEUE,...", "Only these queues."),
    Option("-A --account --accounts", "PROJECT,...", "Only these projects."),
    Option("-N --nodelist", "NODES", "Only jobs on these nodes.", hostlist.expand),
    Option("-X --allocations", help="Leave out the `.batch` line of each job."),
    Option("-o --fields --format", "FIELD[%WIDTH],...", "The columns."),
    Option("-b --brief", help="Only id, state and exit code."),
    Option("-l --long", help="Many columns."),
    Option("-e --helpformat", help="List the fields."),
    *TABLE_OPTIONS,
    Option("--delimiter", "TEXT", "With -p or -P, in place of |."),
    Option("--array", help="A line for each waiting task of an array."),
    Option("--units", "K|M|G", ignored="sizes are printed with their unit"),
    Option("-D --duplicates", help="A line for each run of a job that was requeued."),
    Option("-T --truncate", refused="times are always a job's own, and not cut to -S and -E"),
    Option("-q --qos", "QOS,...", refused="jobs have no QOS; choose them with -r or -A"),
    Option("--json --yaml", refused="use --parsable2, or the portal's API"),
    Option("-L --allclusters --local --noconvert", help="Accepted; there is one cluster."),
    Option("-M --cluster --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("-h --usage --help", help="Print this text."),
)


class Field(NamedTuple):
    width: int  # Negative for a column that is flush left.
    value: Callable[[JobRecord], object]
    rows: str = "both"  # Or only the "job" row, or only the "step" row.


def _cpu_time(record: JobRecord) -> str:
    seconds = record.attempt.cpu_seconds if record.attempt else 0
    if seconds >= 3600 or not seconds:
        return duration(seconds, full=True)
    return f"{int(seconds // 60):02}:{seconds % 60:06.3f}"


def _kilobytes(name: str) -> Callable[[JobRecord], str]:
    return lambda record: f"{getattr(record.attempt, name) // 1024}K"


def _state(record: JobRecord) -> str:
    state = record.state.replace("COMPLETING", "RUNNING")
    return "CANCELLED" if record.step and state == "TIMEOUT" else state


FIELDS = {
    "JobID": Field(-12, lambda r: r.id),
    "JobIDRaw": Field(-12, lambda r: f"{r.number}.{r.step}".removesuffix(".")),
    "JobName": Field(10, lambda r: r.step or r.job.name),
    "Partition": Field(10, lambda r: r.partition, "job"),
    "Account": Field(10, lambda r: r.job.spec.project),
    "User": Field(9, lambda r: r.job.account, "job"),
    "UID": Field(6, lambda r: listing.unix_uid(r.job.account), "job"),
    "Group": Field(9, lambda r: listing.unix_group(r.job)[0], "job"),
    "Cluster": Field(10, lambda r: r.call.config.site.name),
    "State": Field(10, _state),
    "Reason": Field(22, lambda r: r.reason, "job"),
    "ExitCode": Field(8, lambda r: r.exit_code),
    "DerivedExitCode": Field(15, lambda r: r.exit_code, "job"),
    "AllocCPUS": Field(10, lambda r: r.cpus),
    "NCPUS": Field(10, lambda r: r.cpus),
    "ReqCPUS": Field(8, lambda r: r.request.ncpus),
    "NNodes": Field(8, lambda r: r.node_count),
    "AllocNodes": Field(10, lambda r: r.node_count if r.attempt else 0),
    "ReqNodes": Field(8, lambda r: r.request.node_count),
    "NTasks": Field(8, lambda r: 1, "step"),
    "NodeList": Field(15, lambda r: r.nodes or "None assigned"),
    "ReqMem": Field(10, lambda r: size(r.request.mem_bytes), "job"),
    "AllocTRES": Field(10, lambda r: r.tres if r.attempt else ""),
    "ReqTRES": Field(10, lambda r: r.tres, "job"),
    "Submit": Field(19, lambda r: timestamp(r.call, r.job.submitted_at)),
    "Eligible": Field(19, lambda r: timestamp(r.call, r.job.not_before or r.job.submitted_at)),
    "Start": Field(
        19, lambda r: timestamp(r.call, r.started_at, "None" if r.task.ended_at else "Unknown")
    ),
    "End": Field(19, lambda r: timestamp(r.call, r.task.ended_at, "Unknown")),
    "Elapsed": Field(10, lambda r: duration(r.elapsed, full=True)),
    "ElapsedRaw": Field(10, lambda r: int(r.elapsed)),
    "Timelimit": Field(10, lambda r: duration(r.time_limit, full=True), "job"),
    "TimelimitRaw": Field(12, lambda r: -(-(r.time_limit or 0) // 60) or "UNLIMITED", "job"),
    "CPUTime": Field(10, lambda r: duration(int(r.elapsed) * r.cpus, full=True)),
    "CPUTimeRAW": Field(10, lambda r: int(r.elapsed) * r.cpus),
    "TotalCPU": Field(10, _cpu_time),
    "AveCPU": Field(10, _cpu_time, "step"),
    "MaxRSS": Field(10, _kilobytes("peak_mem_bytes"), "step"),
    "AveRSS": Field(10, _kilobytes("peak_mem_bytes"), "step"),
    "MaxVMSize": Field(10, _kilobytes("peak_vmem_bytes"), "step"),
    "Comment": Field(14, lambda r: r.label("comment", ""), "job"),
    "WCKey": Field(10, lambda r: r.label("wckey", ""), "job"),
    "Constraints": Field(19, lambda r: r.features.replace("(null)", ""), "job"),
    "Priority": Field(10, lambda r: r.priority, "job"),
    "WorkDir": Field(20, lambda r: r.path("workdir"), "job"),
    # Not measured, and so empty, as on a Slurm that does not gather them.
    **dict.fromkeys(
        ("QOS", "UserCPU", "SystemCPU", "MaxDiskRead", "MaxDiskWrite", "AveVMSize", "MaxPages"),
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
    usual = call.environment.get("SACCT_FORMAT") or _DEFAULT_LAYOUT
    usual = next((text for key, text in _LAYOUTS.items() if key in options), usual)
    wanted = options.get_list("format") or usual.split(",")
    columns = read_columns(wanted, {name: field.width for name, field in FIELDS.items()})
    fields = [FIELDS[name] for name, _ in columns]
    rows = [
        [
            field.value(r) if field.rows in ("both", "step" if r.step else "job") else ""
            for field in fields
        ]
        for r in _records(call, options)
    ]
    print_table(call, options, columns, rows)
    return 0


def read_columns(words: list[str], widths: dict[str, int]) -> list[tuple[str, int]]:
    """Each of `Name%width`, where the name may be cut short, as its full name and a width."""
    columns: list[tuple[str, int]] = []
    for word in " ".join(words).split():
        match = re.fullmatch(r"([A-Za-z]+)(?:%(-?\d{1,4}))?", word, re.A)
        start = match[1].lower() if match else "?"
        if start == "all":
            columns += widths.items()
            continue
        if not match or not (names := [name for name in widths if name.lower().startswith(start)]):
            raise RequestError(
                ErrorCode.VALUE, f'Invalid field requested: "{word}"{suggestion(word, widths)}'
            )
        name = next((name for name in names if name.lower() == start), names[0])
        columns.append((name, int(match[2] or 0) or widths[name]))
    return columns


def print_table(
    call: Call, options: ParsedOptions, columns: list[tuple[str, int]], rows: list[list[object]]
) -> None:
    def line(cells: list[object]) -> str:
        texts = [printable(str(cell)) for cell in cells]
        if options.occurrences("parsable", "parsable2"):
            mark = options.get("delimiter", "|")
            return mark.join(texts) + mark * ("parsable2" not in options)  # type: ignore[no-any-return]
        pieces = []
        for text, (_, width) in zip(texts, columns, strict=True):
            text = text if len(text) <= abs(width) else text[: abs(width) - 1] + "+"
            pieces.append(text.rjust(width) if width > 0 else text.ljust(-width))
        return " ".join(pieces) + " "

    if "noheader" not in options:
        call.print(line([name for name, _ in columns]))
        if not options.occurrences("parsable", "parsable2"):
            call.print(line(["-" * abs(width) for _, width in columns]))
    call.print(*map(line, rows))


def _time(call: Call, options: ParsedOptions, key: str) -> datetime:
    with options.last(key).quoted_in_errors():
        return forms.moment(options[key], call.origin.now, upcoming=False)


def _records(call: Call, options: ParsedOptions) -> list[JobRecord]:
    words = records.split_ids(*(given.text for given in options.occurrences("jobs")))
    # Of a job's steps only the script is recorded, so an id such as 12.0 matches nothing.
    kept = [word for word in words if not re.search(r"\.(extern|\d+)\Z", word)]
    refs = [values.job_ref(word.removesuffix(".batch")) for word in kept]
    named = [selection for selection in lookup.find_all(refs) if selection]
    jobs = Job.objects.filter(id__in=[s.job_id for s in named]) if words else Job.objects.all()
    if "starttime" in options or not words:
        midnight = forms.moment("today", call.origin.now)
        since = _time(call, options, "starttime") if "starttime" in options else midnight
        jobs = jobs.filter(Q(ended_at=None) | Q(ended_at__gte=since))
    if "endtime" in options:
        jobs = jobs.filter(submitted_at__lte=_time(call, options, "endtime"))
    everyone = words or "allusers" in options or call.user.is_superuser
    filters = {
        "account__in": records.require_accounts(options.get_list("user"))
        or ([] if everyone else [call.account]),
        "name__in": options.get_list("name"),
        "project__name__in": options.get_list("accounts"),
    }
    jobs = jobs.filter(**{key: [*map(printable, texts)] for key, texts in filters.items() if texts})
    queues, tasks = options.get_list("partition"), listing.load_tasks(jobs, finished_too=True)
    tasks = [task for task in tasks if listing.is_in_queues(task, queues, call.config)]
    tasks = list(listing.select(tasks, named)) if words else tasks
    states = records.parse_states(options.get_list("state"))
    rows = []
    tasks = listing.expand_arrays(tasks) if "array" in options else listing.fold_arrays(tasks)
    for task in listing.with_earlier_runs(tasks, jobs) if "duplicates" in options else tasks:
        row, node = JobRecord(task, call), task.attempt.node_name if task.attempt else ""
        if (not states or _state(row) in states) and node in options.get("nodelist", [node]):
            rows.append(row)
            if task.attempt and "allocations" not in options:
                rows.append(JobRecord(task, call, "batch"))
    return rows
