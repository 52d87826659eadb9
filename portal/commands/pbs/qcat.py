"""qcat prints a job's output, and qtail its last lines. Both work while the job runs."""

from portal.commands.common.call import Call
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import values
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.execution import output
from scheduling.lifecycle import action_runner, lookup
from scheduling.models import Attempt, Job

_BYTES_PER_CALL = 4 * units.MB

_ERRORS = Option("-e", help="Show standard error, not standard output.")
_HELP = Option("-h --help", help="Print this text.")
QCAT = OptionTable("qcat [-e] job", _ERRORS, _HELP)
QTAIL = OptionTable(
    "qtail [-e] [-f] [-n lines] job",
    _ERRORS,
    Option("-n", "LINES", "How many of the last lines (10).", lambda t: units.parse_count(t, 0)),
    Option("-f", help="Go on showing what the job writes, until it ends."),
    _HELP,
)


def _find_attempt(call: Call, options: ParsedOptions) -> Attempt:
    """Return the named job's latest attempt. `qtail -f` waits for the job to start."""
    if len(options.operands) != 1:
        raise RequestError(ErrorCode.OPTION, "name one job, such as 12 or 12[3]")
    ref = values.job_ref(options.operands[0])
    job_id, indices = lookup.find(ref)
    job = Job.objects.get(id=job_id)
    if job.array and len(indices or job.spec.indices) > 1:
        raise RequestError(
            ErrorCode.OPTION, f"name one subjob, such as {job.id}[{job.spec.indices.first}]"
        )
    if attempt := output.latest_attempt(job, indices.first if indices else None):
        return attempt
    if "f" in options and not job.spec.interactive:
        action_runner.check_owner(job, call.user)
        waiting = job.tasks.filter(ended_at=None).values_list("indices", flat=True)
        if any(not indices or indices & each for each in waiting):
            if not call.resume:
                call.print_error(f"qtail: waiting for job {job.id} to start")
            call.call_again("0", 1)
    problem = "is interactive" if job.spec.interactive else "has not run"
    raise RequestError(ErrorCode.STATE, f"job {job.id} {problem}, so it has no output", str(job.id))


def _print_output(call: Call, options: ParsedOptions, attempt: Attempt, offset: int) -> int:
    """Print one block of output, and have the client call again for the next.

    A negative `offset` counts from the end, and only the last lines of that block are printed.
    """
    stream = "stderr" if "e" in options else "stdout"
    data, start, size = output.read(attempt, stream, offset, _BYTES_PER_CALL, call.user)
    end = start + len(data)
    if offset < 0:
        lines = data.splitlines(keepends=True)
        data = b"".join(lines[max(0, len(lines) - options.get("n", 10)) :])
    call.send("stdout", data)
    if end < size:
        call.call_again(str(end), 0)
    if "f" in options and not attempt.ended_at:
        call.call_again(str(end), 0.5)
    return 0


def qcat(call: Call) -> int:
    options = call.parse_options(QCAT)
    return _print_output(call, options, _find_attempt(call, options), int(call.resume or 0))


def qtail(call: Call) -> int:
    options = call.parse_options(QTAIL)
    return _print_output(
        call, options, _find_attempt(call, options), int(call.resume or -_BYTES_PER_CALL)
    )
