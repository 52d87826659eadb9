"""Prints errors in PBS's words and with its exit status, then a line that says what to change."""

from portal.commands.common.call import Call
from scheduling.core.errors import ErrorCode, RequestError

_LIMITS = ("Job violates queue and/or server resource limits", 188)
# PBS's message and exit status for each error. The status is PBS's error number modulo 256.
_WORDING = {
    ErrorCode.DIRECTIVE: ("directive error: {subject}", 1),
    ErrorCode.UNREADABLE: ("", 1),
    ErrorCode.RESOURCE: ("Unknown resource: {subject}", 187),
    ErrorCode.RESOURCE_VALUE: ("Illegal attribute or resource value", 166),
    ErrorCode.SELECT_WITH_RESOURCE: (
        '"-lresource=" cannot be used with "select" or "place", resource is: {subject}',
        5,
    ),
    ErrorCode.SELECT_WITH_NODES: ("Cannot be used with select or place: {subject}", 6),
    ErrorCode.QUEUE: ("Unknown queue", 170),
    ErrorCode.QUEUE_CLOSED: ("Queue is not enabled", 173),
    ErrorCode.PROJECT: ("Unauthorized Request ", 159),
    ErrorCode.QOS: ("Illegal attribute or resource value", 166),
    ErrorCode.HOST: _LIMITS,
    ErrorCode.FEATURE: _LIMITS,
    ErrorCode.GPUS: _LIMITS,
    ErrorCode.WALLTIME: _LIMITS,
    ErrorCode.LIMIT: _LIMITS,
    ErrorCode.RESERVATION: ("Unknown Reservation Id {subject}", 1),
    ErrorCode.TIME: ("Bad time specification(s)", 1),
    ErrorCode.CONFLICT: ("Reservation DENIED", 1),
    ErrorCode.NEVER_FITS: _LIMITS,
    ErrorCode.ARRAY: ("illegal -J value", 2),
    ErrorCode.ARRAY_SIZE: ("Array job exceeds server or queue size limit", 3),
    ErrorCode.DEPENDENCY: ("illegal -W value", 2),
    ErrorCode.VALUE: ("illegal {subject} value", 2),
    ErrorCode.OPTION: ("", 2),
    ErrorCode.BAD_ID: ("illegally formed job identifier: {subject}", 1),
    ErrorCode.UNKNOWN_JOB: ("Unknown Job Id {job}", 153),
    ErrorCode.FINISHED: ("Job has finished {job}", 35),
    ErrorCode.STATE: ("Request invalid for state of job {job}", 168),
    ErrorCode.PERMISSION: ("Unauthorized Request  {job}", 159),
}
_NEED_NO_ADVICE = (ErrorCode.BAD_ID, ErrorCode.UNKNOWN_JOB, ErrorCode.FINISHED)


def report(call: Call, error: RequestError) -> int:
    """Print the error, and return the exit status."""
    headline, status = _WORDING.get(error.error_code, ("", 1))
    job = error.subject
    if "{job}" in headline and job and "." not in job:
        job = f"{job}.{call.config.site.name}"
    lines = [headline.format(subject=error.subject, job=job)] if headline else []
    if error.error_code not in _NEED_NO_ADVICE or call.name == "qsub":
        lines.append(str(error))
    call.print_error(*(f"{call.name}: {line}" for line in lines))
    return status
