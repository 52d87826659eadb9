"""sstat shows what a job's running steps have used so far. Its fields are among sacct's."""

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.slurm import accounting_tables, records, sacct, step_ids, step_rows
from portal.commands.slurm.records import JobRecord
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import Option, OptionTable
from scheduling.models import Job

OPTIONS = OptionTable(
    "sstat [options] job[.step],...",
    Option("-j --jobs", "JOB[.STEP],...", "These steps. A job alone means its first running step."),
    Option("-a --allsteps", help="A job alone means all of its running steps."),
    Option("-o --fields --format", "FIELD[%WIDTH],...", "The columns."),
    Option("-e --helpformat", help="List the fields."),
    *accounting_tables.OPTIONS,
    Option("-i --pidformat", refused="use `scontrol listpids` on the node"),
    Option("--noconvert -v --verbose", help="Accepted."),
    Option("-V --version", help="Print the version."),
    Option("-h --usage --help", help="Print this text."),
)
_NAMES = [
    *("JobID", "NTasks", "NodeList"),
    *(name for name in sacct.FIELDS if name.startswith(("Max", "Ave", "Min", "TRESUsage"))),
]
_DEFAULT_LAYOUT = (
    "JobID,MaxVMSize,AveVMSize,MaxRSS,MaxRSSNode,MaxRSSTask,AveRSS,MinCPU,AveCPU,NTasks"
)


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    if "helpformat" in options:
        call.print(*sorted(_NAMES))
        return 0
    words = records.split_ids(*(g.text for g in options.occurrences("jobs")), *options.operands)
    if not words:
        raise RequestError(ErrorCode.VALUE, "You didn't give me any jobs to stat.")
    widths = {name: sacct.FIELDS[name].width for name in _NAMES}
    layout = options.get_list("format") or _DEFAULT_LAYOUT.split(",")
    columns = accounting_tables.parse_columns(layout, widths)
    fields = {column.name: sacct.FIELDS[column.name] for column in columns}
    steps = (step for word in words for step in _steps(call, word, "allsteps" in options))
    rows = ({name: field.value(step) for name, field in fields.items()} for step in steps)
    accounting_tables.print_table(call, options, columns, rows)
    return 0


def _steps(call: Call, word: str, wants_all: bool) -> list[JobRecord]:
    """Return the running steps that an id names, or say that there are none."""
    named = step_ids.NamedSteps([word])
    jobs = Job.objects.all() if call.user.is_superuser else Job.objects.filter(owner=call.user)
    listed = listing.by_job(jobs, named.selections, finished_too=False)
    rows = (JobRecord(task, call) for job in listed for task in job.folded())
    steps = list(filter(named.includes, step_rows.running_steps(rows)))
    if not steps:
        call.print_error(f"sstat: error: no steps of yours are running for job {word}")
    if wants_all or named.has_steps:
        return steps
    return [step for step in steps if step.step != "batch"][:1] or steps[:1]
