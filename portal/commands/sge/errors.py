"""Prints errors in Grid Engine's words and with its exit status, then what to change."""

from portal.commands.common.call import Call
from scheduling.core.errors import ErrorCode, RequestError

_NO_QUEUE = "error: no suitable queues"
_REJECTIONS = {
    ErrorCode.QUEUE: 'Job was rejected because job requests unknown queue "{}"',
    ErrorCode.PROJECT: 'job rejected: the requested project "{}" does not exist',
    ErrorCode.PARALLEL_ENVIRONMENT: (
        'job rejected: the requested parallel environment "{}" does not exist'
    ),
    ErrorCode.RESOURCE: 'unknown resource "{}"',
    **dict.fromkeys(
        (ErrorCode.WALLTIME, ErrorCode.NEVER_FITS, ErrorCode.GPUS, ErrorCode.FEATURE), _NO_QUEUE
    ),
}


def report(call: Call, error: RequestError) -> int:
    """Print the error, and return the exit status."""
    error_code = error.error_code
    subject = error.subject
    if error_code == ErrorCode.OPTION:
        if error.message.startswith("unknown"):
            call.print_error(f'{call.name}: invalid option argument "{subject}"')
        call.print_error(f"{call.name}: {error}")
        return 2 if call.name == "qsub" else 1
    if call.name == "qsub":
        return _report_submission(call, error)
    if call.name in ("qrsh", "qlogin", "qsh"):
        call.print_error(f"{call.name}: {error}")
        return 1
    # Grid Engine's qdel, qhold and qmod print their errors on standard output.
    if error_code in (ErrorCode.UNKNOWN_JOB, ErrorCode.FINISHED, ErrorCode.BAD_ID):
        if call.name == "qmod":
            call.print(f'invalid queue or job "{subject}"')
        else:
            call.print(f'denied: job "{subject}" does not exist')
        return 3 if call.name in ("qhold", "qrls") else 1
    if call.name in ("qstat", "qacct", "qhost", "qrsub", "qrstat", "qrdel"):
        call.print_error(f"error: {error}")
    else:
        call.print(f"denied: {error}")
    return 1


def _report_submission(call: Call, error: RequestError) -> int:
    error_code = error.error_code
    subject = error.subject
    if error_code == ErrorCode.UNREADABLE:
        cause = error.message.rpartition(": ")[2]
        call.print_error(
            f"Unable to read script file because of error: error opening {subject}: {cause}"
        )
        return 14
    if error_code == ErrorCode.VALUE and "digit" not in error.message:
        call.print_error(f"qsub: {error}")
        return 7 if subject == "-m" else 2
    lines = [f"job rejected: {error}"]
    if subject == "empty":
        lines = ["job rejected: no script in your request"]
    elif error_code in _REJECTIONS and (subject or "{}" not in _REJECTIONS[error_code]):
        lines = [_REJECTIONS[error_code].format(subject), str(error)]
    call.print_error(f"Unable to run job: {lines[0]}", *lines[1:], "Exiting.")
    return 1
