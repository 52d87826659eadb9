"""sprio shows the parts that make up each waiting job's priority."""

import re
from collections.abc import Iterator

from portal.commands.common import listing, task_facts
from portal.commands.common.call import Call
from portal.commands.common.pending_rows import job_model
from portal.commands.slurm import formatting, records
from portal.commands.slurm.formatting import Field
from portal.commands.slurm.records import JobRecord
from scheduling import privacy
from scheduling.core.states import ACTIVE
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.lifecycle import lookup

OPTIONS = OptionTable(
    "sprio [options]",
    Option("-j --jobs", "JOB,...", "Only these jobs."),
    Option("-u --user", "USER,...", "Only these users' jobs."),
    Option("-p --partition", "QUEUE,...", "Only these queues."),
    Option("-l --long", help="Add the user and the project."),
    Option("-n --norm", help="Age in weeks and the fair-share factor, in place of points."),
    Option("-w --weights", help="The points for a week's wait, and for the best fair share."),
    Option("-o --format", "FORMAT", "Columns by letter: i r u o Y A a F f J j P Q N."),
    Option("-S --sort", "LETTERS", "The order, such as `-Y`."),
    Option("-h --noheader", help="No heading."),
    Option("-V --version", help="Print the version."),
    Option("--usage --help", help="Print this text."),
)
FIELDS: list[Field[JobRecord]] = [
    Field("i", "", "JOBID", lambda r: r.job.id),
    Field("r", "", "PARTITION", lambda r: r.partition),
    Field("u", "", "USER", lambda r: r.job.account),
    Field("o", "", "ACCOUNT", lambda r: r.job.spec.project),
    Field("Y", "", "PRIORITY", lambda r: r.points.total),
    Field("A", "", "AGE", lambda r: round(r.points.age)),
    Field("a", "", "AGE", lambda r: f"{r.points.age / r.call.config.site.age_points:.7f}"),
    Field("F", "", "FAIRSHARE", lambda r: round(r.points.fair_share)),
    Field("f", "", "FAIRSHARE", lambda r: f"{r.call.estimator.factor(job_model(r.job)):.7f}"),
    Field("J", "", "JOBSIZE", lambda r: round(r.points.size)),
    Field(
        "j", "", "JOBSIZE", lambda r: f"{r.points.size / (r.call.config.site.size_points or 1):.7f}"
    ),
    Field("P", "", "PARTITION", lambda r: r.points.queue),
    Field("Q", "", "QOS", lambda r: r.points.qos),
    Field("N", "", "NICE", lambda r: -r.points.own),
]


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    site = call.config.site
    if "weights" in options:
        call.print(
            f"{'':15}        AGE  FAIRSHARE" + ("    JOBSIZE" if site.size_points else ""),
            f"{'Weights':>15} {site.age_points:10} {site.fair_share_points:10}"
            + (f" {site.size_points:10}" if site.size_points else ""),
        )
        return 0
    owner = "%.8u %.8o " if "long" in options else ""
    factors = "%.10a %.10f" if "norm" in options else "%.10A %.10F"
    if site.size_points:
        factors += " %.10j" if "norm" in options else " %.10J"
    qos = "%.10Q " if call.config.qos else ""
    layout = options.get("format", f"%.15i %-9r {owner}%.10Y {factors} %.10P {qos}%.10N")
    columns = formatting.columns_by_letter(layout, FIELDS)
    rows = _load_records(call, options)
    key = formatting.sort_key(options["sort"], FIELDS) if "sort" in options else None
    call.print(*formatting.lines(columns, [], heading="noheader" not in options))
    formatting.print_rows(call, columns, rows, key)
    return 0


def _load_records(call: Call, options: ParsedOptions) -> Iterator[JobRecord]:
    """Return a record for each selected job that has a waiting task."""
    selections = None
    if words := options.get_list("jobs"):
        selections = [lookup.Selection(int(w)) for w in words if re.fullmatch(r"[0-9]{1,18}", w)]
    jobs = privacy.visible_jobs(call.user, lookup.unfinished_jobs())
    if accounts := records.require_accounts(options.get_list("user")):
        jobs = jobs.filter(account__in=accounts)
    queues = options.get_list("partition")
    listed = listing.by_job(jobs, selections, light=True)
    waiting = ([task for task in rows if task.state not in ACTIVE] for rows in listed)
    return (
        JobRecord(tasks[-1], call)
        for tasks in waiting
        if tasks and task_facts.is_in_queues(tasks[-1], queues, call.config)
    )
