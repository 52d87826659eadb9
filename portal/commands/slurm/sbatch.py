"""sbatch."""

from portal.commands.common import job_submission
from portal.commands.common.call import Call
from portal.commands.slurm.formatting import timestamp
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Submission
from scheduling.dialects import SLURM, reading, script
from scheduling.dialects.slurm.options import FROM_ENVIRONMENT
from scheduling.models import SchedulerState

OPTIONS = SLURM.options


def run(call: Call) -> int:
    if call.resume:
        job, _ = job_submission.poll_job(call)
        # As in Slurm, an end by a signal or without a run gives 1.
        exited = job.tasks.filter(cause="exit", state="failed").exists()
        return (job.exit_status or 1) if exited else int(job.state != "completed")
    submission = _read(call)
    if submission.spec.interactive:
        raise RequestError(ErrorCode.UNSUPPORTED, "the script has #PBS -I; use qsub, or srun --pty")
    if submission.test_only:
        admitted, (reason, expected) = job_submission.dry_run(call, submission)
        number = SchedulerState.objects.get().next_number
        call.print_error(
            f"sbatch: Job {number} to start at "
            f"{timestamp(call, expected.start, 'an unknown time')} "
            f"using {admitted.spec.total_cpus} processors on nodes {admitted.nodes} "
            f"in partition {admitted.queue}",
            *(f"sbatch: {text}" for text in (reason, expected.advice) if text),
        )
        return 0
    job = job_submission.submit_job(call, submission)
    if submission.terse or not submission.quiet:
        call.print(str(job.id) if submission.terse else f"Submitted batch job {job.id}")
    if submission.wait:
        job_submission.start_waiting(call, job, "end")
    return 0


def _read(call: Call) -> Submission:
    options = OPTIONS.scan(call.arguments)
    call.handle_help(options, OPTIONS)
    path, *arguments = options.operands or ["-"]
    if "wrap" in options:
        if options.operands:
            raise RequestError(
                ErrorCode.SCRIPT, "Script arguments not permitted with --wrap option"
            )
        text, header, path = script.clean(f"#!/bin/sh\n{options['wrap']}\n"), None, "wrap"
    else:
        text = call.script("" if path == "-" else path)
        header = SLURM if "ignore-pbs" in options else reading.dialect_of(text, SLURM) or SLURM
    given = [
        f"{o}={call.environment[n]}" for n, o in FROM_ENVIRONMENT.items() if call.environment.get(n)
    ]
    return reading.read(
        text,
        call.origin,
        SLURM,
        header=header,
        options=[OPTIONS.scan(given), options],
        arguments=arguments,
        path="sbatch" if path == "-" else path,
        aliases=call.config.aliases,
    )
