"""scancel cancels or signals the jobs that it names, or that its filters select."""

import re
from functools import partial

from portal.commands.common import listing, task_facts
from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.slurm import records
from portal.commands.slurm.records import JobRecord
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import hostlist, values
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.lifecycle import control, lookup
from scheduling.lifecycle.lookup import Selection

OPTIONS = OptionTable(
    "scancel [options] [job[_tasks] ...]",
    Option("-u --user", "USER", "This user's jobs."),
    Option("--me", help="Your jobs."),
    Option("-n --jobname --name", "NAME", "Jobs with this name."),
    Option("-t --state", "STATE", "Jobs that are PENDING, RUNNING or SUSPENDED."),
    Option("-p --partition", "QUEUE", "Jobs in this queue."),
    Option("-A --account", "PROJECT", "Jobs of this project."),
    Option("-w --nodelist", "NODES", "Jobs on these nodes.", hostlist.expand),
    Option("-s --signal", "SIGNAL", "Signal srun's tasks, and do not cancel.", values.signal_name),
    Option("-b --batch", help="Send the signal to the script alone."),
    Option("-f --full", help="Send the signal to every process."),
    Option("-v --verbose", help="Say what is done, and which jobs are unknown."),
    Option("-Q --quiet", help="Say nothing of jobs that have ended (the default)."),
    Option(
        "-i --interactive", refused="it cannot ask; check first with squeue and the same filters"
    ),
    Option("-M --cluster --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("--usage --help", help="Print this text."),
)
_FILTERS = ("user", "me", "name", "state", "partition", "account", "nodelist")
# Slurm's words for a job that is gone. It shows them only with --verbose, and exits with 0.
_ALREADY_GONE = {
    ErrorCode.UNKNOWN_JOB: "Invalid job id specified",
    ErrorCode.FINISHED: "Job/step already completing or completed",
}


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    if not options.operands and not options.has_any(*_FILTERS):
        raise RequestError(ErrorCode.VALUE, "No job identification provided")
    options.refuse_empty(*_FILTERS)
    words = records.split_ids(*options.operands)
    if steps := [word for word in words if re.fullmatch(r"[\d_]+\.(\d+|extern)", word)]:
        raise RequestError(
            ErrorCode.UNSUPPORTED, f"{steps[0]} names a step; cancel the job, or use --signal"
        )
    verbose = "verbose" in options
    targets = Targets(call, partial(_report, verbose=verbose))
    targets.add_ids([word.removesuffix(".batch") for word in words])
    if options.has_any(*_FILTERS):
        targets.selections = _apply_filters(call, options, targets.selections if words else None)
    if verbose:
        call.print_error(*(f"scancel: Terminating job {s.job_id}" for s in targets.selections))

    signal_name = options.get("signal", "KILL")
    if signal_name == "KILL":
        action = control.cancel()
    elif "full" in options:
        action = control.send_signal(signal_name, "all")
    else:
        action = control.send_signal(signal_name, "script" if "batch" in options else "steps")
    return targets.perform_quietly(action)


def _report(call: Call, error: RequestError, *, verbose: bool) -> int:
    if error.error_code == ErrorCode.BAD_ID:
        call.print_error(f"scancel: error: Invalid job id {error.subject}")
        return 1
    prefix = f"scancel: error: Kill job error on job id {error.subject}"
    if error.error_code in _ALREADY_GONE:
        if verbose:
            if error.error_code == ErrorCode.UNKNOWN_JOB:
                call.print_error(f"scancel: Terminating job {error.subject}")
            call.print_error(f"{prefix}: {_ALREADY_GONE[error.error_code]}")
        return 0
    is_denied = error.error_code == ErrorCode.PERMISSION
    call.print_error(f"{prefix}: {'Access/permission denied' if is_denied else error}")
    return 1


def _apply_filters(
    call: Call, options: ParsedOptions, named: list[Selection] | None
) -> list[Selection]:
    """Return the tasks that pass every filter, among the `named` jobs if any ids were given."""
    jobs = lookup.unfinished_jobs()
    if "me" in options or not (call.user.is_superuser or "user" in options or named):
        jobs = jobs.filter(owner=call.user)
    states = records.parse_states(options.get_list("state"))
    accounts = records.require_accounts(options.get_list("user"))
    projects = options.get_list("account")
    queues = options.get_list("partition")
    tasks = listing.load_tasks(jobs)
    if named is not None:
        tasks = list(listing.select(tasks, named))
    selections = []
    for task in tasks:
        job = task.job
        nodes = set(task.attempt.node_names if task.attempt else ())
        if (
            ("user" not in options or job.account in accounts)
            and ("account" not in options or job.spec.project in projects)
            and ("name" not in options or job.name == options["name"])
            and ("nodelist" not in options or nodes.intersection(options["nodelist"]))
            and ("state" not in options or JobRecord(task, call).state in states)
            and task_facts.is_in_queues(task, queues, call.config)
        ):
            selections.append(Selection(job.id, task.indices if job.array else None))
    return selections
