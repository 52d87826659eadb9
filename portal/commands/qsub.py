"""qsub, for both PBS and Grid Engine.

Its options are in scheduling/dialects/pbs/options.py and scheduling/dialects/sge/options.py.
"""

import shlex
from contextlib import suppress

from portal.commands.common import flavours, interactive, job_submission
from portal.commands.common.call import Call
from portal.commands.pbs import ids
from portal.commands.sge import formatting
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Submission
from scheduling.core.states import State
from scheduling.dialects import DIALECTS, PBS, SGE, parsing
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.sge import request_files
from scheduling.models import Job, Task

TABLES = {"pbs": PBS.options, "sge": SGE.options}


def run(call: Call) -> int:
    if call.resume.endswith(interactive.STAGES):
        return interactive.resume(call, _interactive_hooks(call))
    if call.resume:
        return _report_outcome(call)
    submission = _read_submission(call)
    if submission.spec.x11 and not (submission.spec.interactive and "DISPLAY" in call.environment):
        raise RequestError(ErrorCode.UNSUPPORTED, "-X needs -I, and DISPLAY to be set")
    if submission.spec.interactive:
        return _begin_interactive(call, submission)
    if submission.test_only:
        _print_dry_run(call, submission)
        return 0
    job = job_submission.submit_job(call, submission)
    if call.system == "sge":
        _print_sge_confirmation(call, job, submission.terse)
    elif not submission.quiet:
        call.print(ids.job_id(job, call))
    if submission.wait or submission.spec.immediate:
        job_submission.start_waiting(call, job, "end" if submission.wait else "start")
    return 0


def _print_dry_run(call: Call, submission: Submission) -> None:
    _, (reason, estimate) = job_submission.predict_start(call, submission)
    call.print(*filter(None, (reason, estimate.advice)))
    if estimate.start:
        call.print(f"Expected to start at {call.local_time(estimate.start):%m/%d/%Y %T}")
    call.print("verification: found suitable queue(s)")


def _begin_interactive(call: Call, submission: Submission) -> int:
    options = PBS.options.scan(call.arguments)
    if _is_command(call, options):
        words = options.operands
    else:
        words = [submission.spec.shell] if submission.spec.shell else []
    job = interactive.submit(call, submission, words[:1], words[1:], call.at_terminal)
    call.print(f"qsub: waiting for job {ids.job_id(job, call)} to start")
    return interactive.start_waiting(call, job)


def _interactive_hooks(call: Call) -> interactive.StageHooks:
    return interactive.StageHooks(
        on_start=lambda job, _: call.print(f"qsub: job {ids.job_id(job, call)} ready", ""),
        on_end=lambda job, _: call.print("", f"qsub: job {ids.job_id(job, call)} completed"),
    )


def _read_submission(call: Call) -> Submission:
    """Parse the options and the script.

    So far `call.system` was chosen from the options alone. The script's directives override that.
    """
    options = _scan_with_either_system(call)
    call.handle_help(options, TABLES[call.system])
    for given in options.given:
        if given.option.refused:
            raise RequestError(ErrorCode.UNSUPPORTED, f"{given.name}: {given.option.refused}")
    path, *arguments = options.operands or ["-"]
    with_defaults = _with_defaults(call, options)
    if _is_command(call, with_defaults):
        return _read_command(call, options)
    if call.system == "pbs" and "I" in options and not options.operands:
        return interactive.read_submission(call, PBS, [options], "STDIN")
    if path == "-" and call.at_terminal and not call.has_script:
        call.print_error("Job script will be read from standard input. Submit with CTRL+D.")
    text = call.script("" if path == "-" else path)
    prefix = with_defaults.get(
        "C", call.environment.get("PBS_DPREFIX") if call.system == "pbs" else None
    )
    header = DIALECTS[call.system]
    if prefix is None:
        header = parsing.detect_dialect(text, header) or header
    system_by_options = call.system
    if header in (PBS, SGE):
        call.system = header.name
    try:
        options = TABLES[call.system].scan(call.arguments)
    except RequestError as error:
        if call.system != system_by_options:
            error.message += f" (the script has {header.title} directives)"
        raise
    if call.request_files and call.system == "pbs" and not parsing.detect_dialect(text, PBS):
        call.warn(
            ".sge_request is not read for a PBS job; FAIRWAY_FLAVOUR=sge makes it Grid Engine's"
        )
    return parsing.parse_submission(
        text,
        call.origin,
        DIALECTS[call.system],
        header=header,
        defaults=_defaults(call),
        options=[options],
        arguments=arguments,
        path="STDIN" if path == "-" else path,
        prefix=prefix,
        aliases=call.config.aliases,
    )


def _defaults(call: Call) -> list[ParsedOptions]:
    return call.sge_defaults if call.system == "sge" else []


def _with_defaults(call: Call, options: ParsedOptions) -> ParsedOptions:
    """Add the options of .sge_request, which may also set how the script is read (-b, -C)."""
    sources = request_files.after_clear([*_defaults(call), options])
    return ParsedOptions((given for source in sources for given in source.given), options.operands)


def _scan_with_either_system(call: Call) -> ParsedOptions:
    """Parse the options well enough to find the script.

    A value that `call.system` refuses may suit the other system, which the script may turn out to
    be written for.
    """
    try:
        return TABLES[call.system].scan(call.arguments)
    except RequestError as error:
        with suppress(RequestError):
            other = TABLES["sge" if call.system == "pbs" else "pbs"].scan(call.arguments)
            is_sge_word = any(flavours.is_sge_word(word, SGE.options) for word in call.arguments)
            if error.error_code != ErrorCode.OPTION and not is_sge_word and "b" not in other:
                return other
        raise


def _is_command(call: Call, options: ParsedOptions) -> bool:
    """Return whether the operands are a command, not a script: after `-b y`, or PBS's `--`."""
    if call.system == "sge":
        return bool(options.get("b"))
    before = call.arguments[: len(call.arguments) - len(options.operands)]
    return before[-1:] == ["--"] and bool(options.operands)


def _read_command(call: Call, options: ParsedOptions) -> Submission:
    words = options.operands
    if not words:
        raise RequestError(ErrorCode.SCRIPT, "-b y needs a command to run", "empty")
    # Grid Engine hands the words to a shell as they are; PBS runs the program itself.
    by_shell = call.system == "sge" and _with_defaults(call, options).get("shell", True)
    command = " ".join(words) if by_shell else f"exec {shlex.join(words)}"
    text = f"#!/bin/sh\n{command}\n"
    name = (words[0].split() or ["STDIN"])[0] if call.system == "sge" else "STDIN"
    return parsing.parse_submission(
        text,
        call.origin,
        DIALECTS[call.system],
        header=None,
        defaults=_defaults(call),
        options=[options],
        path=name,
        aliases=call.config.aliases,
    )


def _print_sge_confirmation(call: Call, job: Job, terse: bool) -> None:
    job_id = f"{job.id}.{formatting.submitted_range(job)}" if job.array else str(job.id)
    kind = "job-array" if job.array else "job"
    call.print(job_id if terse else f'Your {kind} {job_id} ("{job.name}") has been submitted')


def _report_outcome(call: Call) -> int:
    """Go on waiting for the job or, once the wait is over, report it and return a status."""
    job, tasks = job_submission.poll_job(call)
    if call.system == "pbs":
        return _report_pbs_job(call, job)
    if any(task.cause == "immediate" for task in tasks):
        call.print_error("Your qsub request could not be scheduled; try again later.")
        return 1
    if call.resume.endswith("start") and job.started_at:
        call.print(f"Your immediate job {job.id} has been successfully scheduled.")
        return 0
    statuses = [_report_sge_task(call, task) for task in tasks if task.is_finished or task.cause]
    return next(filter(None, statuses), 0)


def _report_pbs_job(call: Call, job: Job) -> int:
    if job.exit_status is None:
        outcome = "ended without an exit status" if job.started_at else "did not run"
        call.print_error(f"qsub: {ids.job_id(job, call)} {outcome}: {job.why}")
        return 3
    if job.state != "completed" and not job.exit_status:
        call.print_error(f"qsub: {ids.job_id(job, call)}: {job.why}")
        return 1
    return job.exit_status


def _report_sge_task(call: Call, task: Task) -> int:
    name = f"{task.job.id}.{task.indices}" if task.job.array else str(task.job.id)
    attempt = task.attempt
    if task.state == State.ERROR or not attempt or attempt.exit_status is None:
        call.print_error(f"Unable to run job {name}: {task.message}")
        return 1
    if task.state == State.COMPLETED:
        call.print(f"Job {name} exited with exit code 0.")
        return 0
    if task.cause == "exit":
        call.print_error(f"Job {name} exited with exit code {attempt.exit_code}.")
        return attempt.exit_status
    call.print_error(f"Job {name} exited because of signal {formatting.signal_name(attempt)}")
    return 1
