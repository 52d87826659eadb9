"""scancel cancels or signals the jobs that it names, or that its filters select."""

from collections.abc import Iterator
from functools import partial

from django.db.models import QuerySet

from portal.commands.common import task_facts
from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.slurm import records, step_ids
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.states import UNFINISHED, State
from scheduling.db import slices
from scheduling.dialects import hostlist, values
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.indices import IndexSet
from scheduling.lifecycle import action_slices, control, loading, lookup
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Job, Step

OPTIONS = OptionTable(
    "scancel [options] [job[_tasks][.step] ...]",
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
_JOBS_PER_QUERY = 1000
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
    verbose = "verbose" in options
    ids = [step_ids.split(word) for word in words]
    status = _signal_steps(
        call, options, [(job, step) for job, step in ids if step not in ("", "batch")]
    )
    targets = Targets(call, partial(_report, verbose=verbose))
    targets.add_ids([job for job, step in ids if step in ("", "batch")])
    signal_name = options.get("signal", "KILL")
    if signal_name == "KILL":
        _refuse_lone_components(targets)
    else:
        targets.add_later_components()
    if options.has_any(*_FILTERS):
        named = targets.selections if words else None
        targets.selections = []
        targets.add_matches(partial(_select, call, options, named))
    if verbose:
        call.print_error(*(f"scancel: Terminating job {s.job_id}" for s in targets.selections))

    if signal_name == "KILL":
        action = control.cancel(states=_task_states(options))
    elif "full" in options:
        action = control.send_signal(signal_name, "all")
    else:
        to_script = "batch" in options or any(step == "batch" for _, step in ids)
        action = control.send_signal(signal_name, "script" if to_script else "steps")
    return targets.perform_quietly(action) or status


def _signal_steps(call: Call, options: ParsedOptions, steps: list[tuple[str, str]]) -> int:
    """Kill or signal each of these steps, given by their jobs' ids and their numbers."""
    if steps and options.has_any(*_FILTERS):
        raise RequestError(ErrorCode.UNSUPPORTED, "the ids of steps cannot be filtered")
    status = 0
    for job, number in steps:
        slices.check_client()
        targets = Targets(call, partial(_report, verbose="verbose" in options)).add_ids([job])
        targets.add_later_components()
        job_ids = [selection.job_id for selection in targets.selections]
        of_job = Step.objects.filter(attempt__job__in=job_ids, attempt__ended_at=None)
        with_step = of_job.filter(number=number) if number.isdigit() else of_job.none()
        if found := set(with_step.values_list("attempt__job", flat=True)):
            targets.selections = [each for each in targets.selections if each.job_id in found]
            action = control.send_signal(options.get("signal", "KILL"), "steps", int(number))
            targets.perform_quietly(action)
        elif Job.objects.filter(id__in=job_ids, ended_at=None).exists():
            problem = f"Kill job error on job step id {job}.{number}: Invalid job id specified"
            call.print_error(f"scancel: error: {problem}")
            status = 1
        status = targets.status or status
    return status


def _refuse_lone_components(targets: Targets) -> None:
    """Keep the id of a later component from ending a whole job, which it never does in Slurm."""
    named = {selection.job_id for selection in targets.selections}
    lone = {n: ids for n, ids in lookup.components_among(named).items() if ids[0] not in named}
    for job_id in lookup.unfinished_jobs().filter(id__in=lone).values_list("id", flat=True):
        leader = lone[job_id][0]
        message = (
            "Operation not permitted on individual component of heterogeneous job; "
            f"`scancel {leader}` cancels all of it"
        )
        targets.refuse(RequestError(ErrorCode.UNSUPPORTED, message, f"{leader}+{job_id - leader}"))
    targets.selections = [each for each in targets.selections if each.job_id not in lone]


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


def _task_states(options: ParsedOptions) -> frozenset[State]:
    """Return the states that --state allows. They are checked again as each task is cancelled."""
    if "state" not in options:
        return UNFINISHED
    names = records.parse_states(options.get_list("state"))
    return frozenset(state for state in UNFINISHED if records.state_name(state) in names)


def _select(
    call: Call, options: ParsedOptions, named: list[Selection] | None, jobs: QuerySet[Job]
) -> list[Selection]:
    """Return the tasks of `jobs` that pass every filter, and are among any `named` ones."""
    if "me" in options or not (call.user.is_superuser or "user" in options or named):
        jobs = jobs.filter(owner=call.user)
    if "user" in options:
        jobs = jobs.filter(account__in=records.require_accounts(options.get_list("user")))
    if "account" in options:
        jobs = jobs.filter(project__name__in=options.get_list("account"))
    if "name" in options:
        jobs = jobs.filter(name=printable(options["name"]))
    if "nodelist" in options:
        jobs = jobs.filter(state__in=("running", "suspended"))
    ids = jobs.order_by("id").values_list("id", flat=True)
    if named is None:
        selections = [Selection(job_id) for job_id in ids.iterator()]
    else:
        matching = set(ids.iterator())
        selections = [selection for selection in named if selection.job_id in matching]
    if options.has_any("state", "partition", "nodelist"):
        return list(_select_tasks(call, options, selections))
    return selections


def _select_tasks(
    call: Call, options: ParsedOptions, selections: list[Selection]
) -> Iterator[Selection]:
    """Apply the filters that can differ between the tasks of one array."""
    states = _task_states(options)
    queues = options.get_list("partition")
    nodes = set(options.get("nodelist", ()))
    for targets in slices.in_slices(action_slices.targets_of(selections), _JOBS_PER_QUERY):
        jobs = {job.id: job for job in loading.by_ids(target.job_id for target in targets)}
        for target in targets:
            job = jobs.get(target.job_id)
            passing = IndexSet.union(
                task.indices
                for task in (job.live_tasks if job else ())
                if task.state in states
                and task_facts.is_in_queues(task, queues, call.config)
                and (not nodes or (task.attempt and nodes.intersection(task.attempt.node_names)))
            )
            if target.named:
                passing &= IndexSet.union(target.named)
            if job and passing:
                yield Selection(job.id, passing if job.array else None)
