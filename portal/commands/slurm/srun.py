"""srun. In a job, the server describes a step and the client starts its ranks. Outside one, it
makes an interactive job whose command is that step."""

from portal.commands.common import in_job, inherited_limits, interactive
from portal.commands.common.call import Call
from portal.commands.slurm import steps
from portal.commands.slurm.salloc import report_if_busy
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import SLURM, job_environment, values, variables
from scheduling.dialects.options import Option, ParsedOptions, Table, one_of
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
OPTIONS = Table(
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
    options = (
        call.parse_options(OPTIONS, anywhere=False)
        if not call.resume
        else OPTIONS.scan(call.arguments)
    )
    if not options.operands:
        raise RequestError(ErrorCode.SCRIPT, "No command given to execute.")
    call.require_cluster_host()
    if "pty" in options and not call.resume:
        files = options.occurrences("output", "error", "input", "label")
        call.warn(*(f"{given.name} has no effect with --pty" for given in files))
    number = options.get("jobid", "")
    if not number and "FAIRWAY_JOB_ATTEMPT" not in call.environment:
        if not (number := call.environment.get("SLURM_JOB_ID", "")):
            return _run_in_new_job(call, options)
    if not (attempt := in_job.own_attempt(call, number)):
        job = number or call.environment.get("FAIRWAY_JOB_ID", "")
        message = f"Unable to confirm allocation for job {job}: it is not a running job of yours"
        raise RequestError(ErrorCode.UNSUPPORTED, message)
    if "time" in options:
        call.warn("--time has no effect: only the job has a time limit")
    plan = steps.place_ranks(call, options, attempt)
    # Some callers drop the job's variables first, and one outside the job never had them.
    of_job = job_environment.setting(
        attempt.job.spec, run_context(attempt.task, call.config.site)
    ).variables
    wanted = (n for n in of_job if n.startswith("SLURM_") or n not in call.environment)
    shared = {name: of_job[name] for name in wanted if name not in job_environment.OF_EACH_NODE}
    shared.pop("FAIRWAY_JOB_NODE", None)
    shared |= _exported(options)
    if "cpus-per-task" in options:
        shared["SLURM_CPUS_PER_TASK"] = str(options["cpus-per-task"])
    plan["caller"] = inherited_limits.from_caller(call, attempt, options.get("propagate"))
    if "gid" in options:
        call.warn("--gid has no effect in a job: start srun with sg")
    if "pty" in options or "x11" in options:
        first = next(node["name"] for node in plan["nodes"] if node["most"])
        how: dict[str, object] = {"terminal": "pty" in options, "x11": "x11" in options}
        how["caller"] = plan["caller"]
        how["directory"] = steps.step_directory(call, options) or call.origin.directory
        call.run_in_job(
            attempt=attempt.pk, nodes=[(first, shared)], command=options.operands, **how
        )
    else:
        call.run_in_job(**plan, step=steps.describe(call, options, attempt) | {"variables": shared})
    call.exit(None)


def _exported(options: ParsedOptions) -> dict[str, str]:
    return {n: value for n, value in options.get("export", {}).items() if value is not None}


def _run_in_new_job(call: Call, options: ParsedOptions) -> int:
    def say(job: Job, what: str) -> None:
        call.print_error(*[f"srun: job {job.id} {what}"] * ("quiet" not in options))

    def on_start(job: Job, attempt: Attempt) -> None:
        if call.resume.endswith("waiting"):
            say(job, "has been allocated resources")

    def on_wait(job: Job) -> None:
        say(job, "queued and waiting for resources")

    if call.resume:
        return interactive.resume(
            call, interactive.StageHooks(on_wait, on_start, report_if_busy(call))
        )
    # With --overcommit, the tasks need no cores of their own.
    counts = options.occurrences("ntasks", "ntasks-per-node") * ("overcommit" in options)
    kept = (g for g in options.given if g.option in ALLOCATION_OPTIONS and g not in counts)
    of_job = ParsedOptions(given for given in kept if not given.option.ignored)
    submission = interactive.read_submission(call, SLURM, [of_job], options.operands[0])
    submission.variables |= _exported(options)
    submission.spec.x11, words = "x11" in options, options.operands
    if "pty" not in options:
        own = [given for given in options.given if given.option in _STEP_OPTIONS] + counts
        step_options = [g.option.names[-1] + f"={g.text}" * bool(g.text) for g in own]
        words = ["srun", *step_options, "--", *words]
    job = interactive.submit(call, submission, words[:1], words[1:], "pty" in options)
    return interactive.start_waiting(call, job)
