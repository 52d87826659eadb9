"""srun, which runs a step in a job, or a new job for one step.

In a job, the server plans the step (steps.py), and the client starts its ranks. Outside a job, srun
submits an interactive job whose command is srun again.
"""

from portal.commands.common import in_job, inherited_limits, interactive
from portal.commands.common.call import Call
from portal.commands.slurm import steps
from portal.commands.slurm.salloc import report_if_busy
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import SLURM, job_environment, values, variables
from scheduling.dialects.options import GivenOption, Option, OptionTable, ParsedOptions, one_of
from scheduling.dialects.slurm.options import ALLOCATION_OPTIONS
from scheduling.execution.launch_requests import run_context
from scheduling.models import Attempt, Job

_STEP_OPTIONS = (
    Option("-l --label", help="Start each line of output with the task's rank."),
    Option("-o --output", "PATH", "The tasks' output file; %t is the rank.", values.path),
    Option("-e --error", "PATH", "The tasks' error file.", values.path),
    Option("-i --input", "PATH", "The tasks' input file. By default rank 0 reads srun's own."),
    Option("--open-mode", "append|truncate", "How to open those.", one_of("append", "truncate")),
    Option("-K --kill-on-bad-exit", "[0|1]", "End the other tasks when one fails."),
    Option("--overlap", help="Do not wait for other steps to free their cores."),
    Option("-O --overcommit", help="Allow more tasks than cores."),
    Option("--mpi", "TYPE", "With none, start even an MPI program as separate copies."),
)
OPTIONS = OptionTable(
    "srun [options] program [arguments]",
    *_STEP_OPTIONS,
    Option("--pty", help="Run one task, with a terminal."),
    Option("--x11", "[WHICH]", "Show its windows on your DISPLAY."),
    Option("--jobid", "JOB", "Run in that job of yours."),
    Option("--export", "ALL|NAME=VALUE,...", "Variables to add.", variables.parse_list),
    Option("-u --unbuffered --exact", help="Accepted; it is always so."),
    Option("--cpu_bind --cpu-bind", "TYPE", "Accepted; tasks share the job's cores."),
    *(option for option in ALLOCATION_OPTIONS if option.key != "overcommit"),
    Option("-W --wait", "SECONDS", ignored="a step lasts until all of its tasks have ended"),
    Option("--multi-prog", refused="let a script choose by $SLURM_PROCID"),
)


def run(call: Call) -> int:
    if call.resume:  # The first call has already printed any warnings.
        options = OPTIONS.scan(call.arguments)
    else:
        options = call.parse_options(OPTIONS, anywhere=False)
    if not options.operands:
        raise RequestError(ErrorCode.SCRIPT, "No command given to execute.")
    call.require_cluster_host()
    if "pty" in options and not call.resume:
        files = options.occurrences("output", "error", "input", "label")
        call.warn(*(f"{given.name} has no effect with --pty" for given in files))
    job_id = options.get("jobid", "")
    if not job_id and "FAIRWAY_JOB_ATTEMPT" not in call.environment:
        job_id = call.environment.get("SLURM_JOB_ID", "")  # Set under salloc.
        if not job_id:
            return _run_in_new_job(call, options)
    attempt = in_job.own_attempt(call, job_id)
    if not attempt:
        job = job_id or call.environment.get("FAIRWAY_JOB_ID", "")
        message = f"Unable to confirm allocation for job {job}: it is not a running job of yours"
        raise RequestError(ErrorCode.UNSUPPORTED, message)
    return _run_step(call, options, attempt)


def _run_step(call: Call, options: ParsedOptions, attempt: Attempt) -> int:
    if "time" in options:
        call.warn("--time has no effect: only the job has a time limit")
    plan = steps.place_ranks(call, options, attempt)
    variables = _step_variables(call, options, attempt)
    caller = inherited_limits.from_caller(call, attempt, options.get("propagate"))
    if "gid" in options:
        call.warn("--gid has no effect in a job: start srun with sg")
    if options.has_any("pty", "x11"):  # One task, in a session on the step's first node.
        first_node = next(node["name"] for node in plan["nodes"] if node[steps.MAX_RANKS_KEY])
        call.run_in_job(
            attempt=attempt.pk,
            nodes=[(first_node, variables)],
            command=options.operands,
            terminal="pty" in options,
            x11="x11" in options,
            caller=caller,
            directory=steps.step_directory(call, options) or call.origin.directory,
        )
    else:
        step = steps.describe(call, options, attempt) | {"variables": variables}
        call.run_in_job(**plan, caller=caller, step=step)
    call.exit(None)


def _step_variables(call: Call, options: ParsedOptions, attempt: Attempt) -> dict[str, str]:
    """Return the variables to add to the caller's own, on every node of the step.

    They include the job's, since some callers unset those, and one outside the job never had them.
    """
    run = run_context(attempt.task, call.config.site)
    added = {
        name: value
        for name, value in job_environment.build(attempt.job.spec, run).variables.items()
        if name.startswith("SLURM_") or name not in call.environment
        if name not in job_environment.PER_NODE_VARIABLES and name != "FAIRWAY_JOB_NODE"
    }
    added |= _exported(options)
    if "cpus-per-task" in options:
        added["SLURM_CPUS_PER_TASK"] = str(options["cpus-per-task"])
    return added


def _exported(options: ParsedOptions) -> dict[str, str]:
    return {n: value for n, value in options.get("export", {}).items() if value is not None}


def _run_in_new_job(call: Call, options: ParsedOptions) -> int:
    def report(job: Job, news: str) -> None:
        if "quiet" not in options:
            call.print_error(f"srun: job {job.id} {news}")

    def on_start(job: Job, attempt: Attempt) -> None:
        if call.resume.endswith(interactive.WAITING):
            report(job, "has been allocated resources")

    def on_wait(job: Job) -> None:
        report(job, "queued and waiting for resources")

    if call.resume:
        hooks = interactive.StageHooks(on_wait, on_start, report_if_busy(call))
        return interactive.resume(call, hooks)

    # With --overcommit the tasks need no cores of their own, so their number only sizes the step.
    counts = options.occurrences("ntasks", "ntasks-per-node") if "overcommit" in options else []
    job_options = ParsedOptions(
        given
        for given in options.given
        if given.option in ALLOCATION_OPTIONS and not given.option.ignored and given not in counts
    )
    submission = interactive.read_submission(call, SLURM, [job_options], options.operands[0])
    submission.variables |= _exported(options)
    submission.spec.x11 = "x11" in options
    words = options.operands
    if "pty" not in options:
        step_options = [given for given in options.given if given.option in _STEP_OPTIONS] + counts
        words = ["srun", *map(_as_long_option, step_options), "--", *words]
    job = interactive.submit(call, submission, words[:1], words[1:], terminal="pty" in options)
    return interactive.start_waiting(call, job)


def _as_long_option(given: GivenOption) -> str:
    name = given.option.names[-1]
    return f"{name}={given.text}" if given.text else name
