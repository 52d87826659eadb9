"""sbatch submits a batch script.

To add an option, start at scheduling/dialects/slurm/options.py, which has the table of options and
names the other files.
"""

from portal.commands.common import job_submission
from portal.commands.common.call import Call
from portal.commands.slurm.formatting import timestamp
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Submission
from scheduling.dialects import SLURM, parsing, script
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.slurm import components
from scheduling.dialects.slurm.options import FROM_ENVIRONMENT
from scheduling.models import SchedulerState

OPTIONS = SLURM.options


def run(call: Call) -> int:
    if call.resume:
        return _wait_for_exit_status(call)
    submission = _read_submission(call)
    if submission.spec.interactive:
        raise RequestError(ErrorCode.UNSUPPORTED, "the script has #PBS -I; use qsub, or srun --pty")
    if submission.test_only:
        print_dry_run(call, submission)
        return 0
    job = job_submission.submit_job(call, submission)
    if submission.terse:
        call.print(str(job.id))
    elif not submission.quiet:
        call.print(f"Submitted batch job {job.id}")
    if submission.wait:
        job_submission.start_waiting(call, job, "end")
    return 0


def _wait_for_exit_status(call: Call) -> int:
    """Return the status for --wait. As in Slurm, an end by a signal or without a run gives 1."""
    job, _ = job_submission.poll_job(call)
    if job.tasks.filter(cause="exit", state="failed").exists():
        return job.exit_status or 1
    return 0 if job.state == "completed" else 1


def print_dry_run(call: Call, submission: Submission) -> None:
    admitted, (reason, estimate) = job_submission.predict_start(call, submission)
    number = SchedulerState.objects.get().next_number
    start = timestamp(call, estimate.start, "an unknown time")
    for offset, each in enumerate(admitted.components):
        call.print_error(
            f"{call.name}: Job {number + offset} to start at {start} using {each.spec.total_cpus} "
            f"processors on nodes {each.nodes} in partition {each.queue}"
        )
    call.print_error(*(f"{call.name}: {text}" for text in (reason, estimate.advice) if text))


def _read_submission(call: Call) -> Submission:
    segments = components.scan(OPTIONS, call.arguments)
    given = [each for segment in segments for each in segment.given]
    options = ParsedOptions(given, segments[-1].operands)  # For what concerns the command itself.
    call.handle_help(options, OPTIONS)
    path, *arguments = options.operands or ["-"]
    if "wrap" in options:
        if options.operands:
            raise RequestError(
                ErrorCode.SCRIPT, "Script arguments not permitted with --wrap option"
            )
        text = script.clean(f"#!/bin/sh\n{options['wrap']}\n")
        header = None
        path = "wrap"
    else:
        text = call.script("" if path == "-" else path)
        header = SLURM if "ignore-pbs" in options else parsing.detect_dialect(text, SLURM) or SLURM
    return parsing.parse_submission(
        text,
        call.origin,
        SLURM,
        header=header,
        options=[OPTIONS.scan(call.options_from(FROM_ENVIRONMENT)), segments[0]],
        later_options=segments[1:],
        arguments=arguments,
        path="sbatch" if path == "-" else path,
        aliases=call.config.aliases,
    )
