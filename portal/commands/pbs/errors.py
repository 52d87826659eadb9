"""Refusals in PBS's words and with its exit status, then a line that says what to change."""

from portal.commands.common.call import Call
from scheduling.core.errors import Fault, Refusal

_LIMITS = ("Job violates queue and/or server resource limits", 188)
# The status is PBS's error number modulo 256.
_WORDING = {
    Fault.DIRECTIVE: ("directive error: {subject}", 1),
    Fault.UNREADABLE: ("", 1),
    Fault.RESOURCE: ("Unknown resource: {subject}", 187),
    Fault.RESOURCE_VALUE: ("Illegal attribute or resource value", 166),
    Fault.SELECT_WITH_RESOURCE: (
        '"-lresource=" cannot be used with "select" or "place", resource is: {subject}',
        5,
    ),
    Fault.SELECT_WITH_NODES: ("Cannot be used with select or place: {subject}", 6),
    Fault.QUEUE: ("Unknown queue", 170),
    Fault.QUEUE_CLOSED: ("Queue is not enabled", 173),
    Fault.PROJECT: ("Unauthorized Request ", 159),
    Fault.HOST: _LIMITS,
    Fault.FEATURE: _LIMITS,
    Fault.GPUS: _LIMITS,
    Fault.WALLTIME: _LIMITS,
    Fault.LIMIT: _LIMITS,
    Fault.RESERVATION: ("Unknown Reservation Id {subject}", 1),
    Fault.TIME: ("Bad time specification(s)", 1),
    Fault.CONFLICT: ("Reservation DENIED", 1),
    Fault.NEVER_FITS: _LIMITS,
    Fault.ARRAY: ("illegal -J value", 2),
    Fault.ARRAY_SIZE: ("Array job exceeds server or queue size limit", 3),
    Fault.DEPENDENCY: ("illegal -W value", 2),
    Fault.VALUE: ("illegal {subject} value", 2),
    Fault.OPTION: ("", 2),
    Fault.BAD_ID: ("illegally formed job identifier: {subject}", 1),
    Fault.UNKNOWN_JOB: ("Unknown Job Id {job}", 153),
    Fault.FINISHED: ("Job has finished {job}", 35),
    Fault.STATE: ("Request invalid for state of job {job}", 168),
    Fault.PERMISSION: ("Unauthorized Request  {job}", 159),
}
_SAY_IT_ALL = (Fault.BAD_ID, Fault.UNKNOWN_JOB, Fault.FINISHED)


def report(call: Call, refusal: Refusal) -> int:
    headline, status = _WORDING.get(refusal.fault, ("", 1))
    job = refusal.subject
    if "{job}" in headline and job and "." not in job:
        job = f"{job}.{call.view.site.name}"
    lines = [headline.format(subject=refusal.subject, job=job)] if headline else []
    if refusal.fault not in _SAY_IT_ALL or call.name == "qsub":
        lines.append(str(refusal))
    call.complain(*(f"{call.name}: {line}" for line in lines))
    return status
