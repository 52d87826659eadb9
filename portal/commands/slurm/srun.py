"""srun, which runs a step in a job, or a new job for one step.

In a job, the server plans the step (step_plan.py), and the client runs it (portal/client/steps).
Outside a job, srun submits an interactive job whose command is srun again. With several
programs, that job is heterogeneous, and has a component for each.
"""

from portal.commands.common import in_job, inherited_limits, interactive
from portal.commands.common.call import Call
from portal.commands.slurm import het_steps, multi_prog, srun_options, step_request, step_streams
from portal.commands.slurm.salloc import report_if_busy
from portal.commands.slurm.sbatch import print_dry_run
from portal.commands.slurm.srun_options import OPTIONS
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import SLURM, paths, script
from scheduling.dialects.options import GivenOption, ParsedOptions
from scheduling.models import Attempt, Job

__all__ = ["OPTIONS", "run"]
_STEP_OPTIONS = {*srun_options.WHOLE_STEP_OPTIONS, *srun_options.PROGRAM_OPTIONS}
# The options of a new job that its one step needs too.
_ALSO_FOR_THE_STEP = ("job-name", "quiet", "ntasks-per-gpu")


def run(call: Call) -> int:
    programs = srun_options.parse(call.arguments)
    first = programs[0]
    if call.resume:  # The first call has already printed any warnings.
        options = srun_options.with_variables(call, first, None)
        return _wait_for_new_job(call, options, is_heterogeneous=len(programs) > 1)
    call.handle_help(first, OPTIONS)
    if first.get("mpi") == "list":
        call.print("MPI plugin types are...", *(f"\t{name}" for name in srun_options.MPI_TYPES))
        return 0
    if "test-only" in first:
        for program in programs:
            program.operands = program.operands or ["true"]
        return _submit_new_job(call, programs)
    if not all(program.operands for program in programs):
        raise RequestError(ErrorCode.SCRIPT, "No command given to execute.")
    call.require_cluster_host()
    if not (attempt := _choose_job(call, first)):
        return _submit_new_job(call, programs)
    if call.has_old_client:
        _run_new_client(call, attempt)
    else:
        plan = het_steps.plan(call, attempt, programs)
        _warn_of_options(call, programs)
        call.run_in_job(**plan)
    call.exit(None)


def _choose_job(call: Call, options: ParsedOptions) -> Attempt | None:
    """Return the job to run the step in, or None if it needs a new one.

    As in Slurm, SLURM_JOB_ID decides. Only a job of another dialect need not have that variable.
    """
    options.refuse_empty("jobid")
    variables = call.environment
    job_id = options.get("jobid") or variables.get("SLURM_JOB_ID")
    attempt = None
    if "jobid" not in options and "FAIRWAY_JOB_ATTEMPT" in variables:
        attempt = in_job.own_attempt(call)
        if attempt and not job_id:
            return None if attempt.job.spec.dialect == "slurm" else attempt
        if attempt and job_id != str(attempt.task.number or attempt.job_id):
            attempt = in_job.own_attempt(call, job_id or "")
    elif job_id:
        attempt = in_job.own_attempt(call, job_id)
    else:
        return None
    if not attempt:
        job = job_id or variables.get("FAIRWAY_JOB_ID", "")
        message = f"Unable to confirm allocation for job {job}: it is not a running job of yours"
        raise RequestError(ErrorCode.UNSUPPORTED, message)
    return attempt


def _warn_of_options(call: Call, programs: list[ParsedOptions]) -> None:
    """Call this once the command has all of its files, so that it warns only once."""
    for options in programs:
        call.check_options(options)
    if "pty" in programs[0]:
        files = programs[0].occurrences("output", "error", "input", "label")
        call.warn(*(f"{given.name} has no effect with --pty" for given in files))


def _run_new_client(call: Call, attempt: Attempt) -> None:
    """Have an srun that has waited through an upgrade run the new one, which can read its plan."""
    node = call.environment.get("FAIRWAY_JOB_NODE", "")
    call.run_in_job(
        attempt=attempt.pk,
        nodes=[(node if node in attempt.node_names else attempt.node_name, {})],
        command=[call.name, *call.arguments],
        caller=inherited_limits.from_caller(call, attempt),
    )


def _submit_new_job(call: Call, programs: list[ParsedOptions]) -> int:
    script.check_component_count(len(programs))
    if any("het-group" in options for options in programs):
        raise RequestError(ErrorCode.UNSUPPORTED, "--het-group works only inside a job")
    complete = []
    for given in het_steps.with_propagated(programs):
        options = srun_options.with_variables(call, given, None)
        options = step_request.with_host_files(call, options)
        if len(programs) == 1:
            options = step_streams.without_local_files(options)
        complete.append(step_streams.with_full_paths(call, multi_prog.read(call, options)[0]))
    _warn_of_options(call, programs)
    first = complete[0]
    for_job, *for_later = map(_options_of_job, complete)
    submission = interactive.read_submission(call, SLURM, [for_job], first.operands[0], for_later)
    submission.spec.x11 = "x11" in first
    submission.spec.container_is_for_steps = bool(submission.spec.container)
    words = _words_of_step(call, first, is_first=True)
    for options in complete[1:]:
        words += [":", *_words_of_step(call, options, is_first=False)]
    is_one_task = submission.spec.chunk_count == 1 and not (for_later or _counts_of_step(first))
    if call.at_terminal and is_one_task:
        words.insert(0, "--unbuffered")  # The srun in the job cannot see the terminal.
    if "test-only" in first:
        interactive.prepare(submission, "pipes", ["srun"], words)
        print_dry_run(call, submission)
        return 0
    job = interactive.submit(call, submission, ["srun"], words, terminal="pty" in first)
    return interactive.start_waiting(call, job)


def _counts_of_step(options: ParsedOptions) -> list[GivenOption]:
    """With --overcommit the tasks need no cores, so their number sizes only the step."""
    return options.occurrences("ntasks", "ntasks-per-node") if "overcommit" in options else []


def _options_of_job(options: ParsedOptions) -> ParsedOptions:
    counts = _counts_of_step(options)
    return ParsedOptions(
        given
        for given in options.given
        if given.option in srun_options.JOB_OPTIONS
        and not given.option.ignored
        and given not in counts
    )


def _words_of_step(call: Call, options: ParsedOptions, *, is_first: bool) -> list[str]:
    """Return one program's part of the command line of the srun in the new job."""
    wanted = _STEP_OPTIONS if is_first else srun_options.PROGRAM_OPTIONS
    for_step = [given for given in options.given if given.option in wanted]
    for_step += [*_counts_of_step(options), *options.occurrences(*_ALSO_FOR_THE_STEP)]
    if not is_first:
        for_step += options.occurrences(*srun_options.OUTPUTS)
    if step_request.is_arbitrary(options):
        for_step += options.occurrences("nodelist")
    words = [*map(_as_long_option, for_step)]
    if "chdir" in options:  # If it is missing, the job starts elsewhere, but the tasks must not.
        words.append(f"--chdir={paths.join(call.origin.directory, options['chdir'])}")
    return [*words, "--", *options.operands]


def _wait_for_new_job(call: Call, options: ParsedOptions, *, is_heterogeneous: bool) -> int:
    def report(job: Job, news: str) -> None:
        if "quiet" not in options:
            call.print_error(f"srun: job {job.id} {news}")

    def on_start(job: Job, attempt: Attempt) -> dict[str, object]:
        if call.resume.endswith(interactive.WAITING):
            report(job, "has been allocated resources")
        return {} if is_heterogeneous else step_streams.local_files(call, options, attempt)

    def on_wait(job: Job) -> None:
        report(job, "queued and waiting for resources")

    patience = options.get("immediate", 0)
    hooks = interactive.StageHooks(on_wait, on_start, report_if_busy(call), patience)
    return interactive.resume(call, hooks)


def _as_long_option(given: GivenOption) -> str:
    name = given.option.names[-1]
    return f"{name}={given.text}" if given.text else name
