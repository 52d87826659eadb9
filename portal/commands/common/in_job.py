"""Support for commands that run inside a job: finding that job, and reaching its other nodes."""

import json

from django.db.models import Q

from portal.commands.common.call import Call
from portal.commands.common.inherited_limits import from_caller
from portal.server import served_request
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import MAX_COMPONENTS
from scheduling.core.units import id_or_none
from scheduling.dialects import mpi
from scheduling.execution import file_staging
from scheduling.models import Attempt

STAGING_RETRY_SECONDS = 2


def own_attempt(call: Call, job_id: str = "") -> Attempt | None:
    """Return the open attempt of the caller's job with that id, by default the enclosing job."""
    attempts = Attempt.objects.filter(ended_at=None, job__owner=call.user)
    attempts = attempts.select_related("job", "task")
    if job_id:
        digits, plus, offset = job_id.partition("+")
        digits, underscore, index = digits.partition("_")
        number = id_or_none(digits) or 0
        named = attempts.filter(Q(task__number=number) | Q(job=number))
        if underscore:
            if (first_index := id_or_none(index)) is None:
                return None
            named = attempts.filter(job=number, task__first_index=first_index)
        if plus:
            if (component := id_or_none(offset)) is None or component >= MAX_COMPONENTS:
                return None
            named = attempts.filter(job=number + component, job__het_offset=component)
        # In a Slurm array, prefer the task that has this id as its own.
        attempt = min(named, key=lambda each: each.task.number != number, default=None)
    else:
        attempt = attempts.filter(pk=call.attempt_id or 0).first()
    if attempt:
        attempt.task.job = attempt.job
        attempt.task.attempt = attempt
    return attempt


def component_attempts(attempt: Attempt) -> list[Attempt]:
    """Return the open attempts of all the components of a heterogeneous job, or else nothing."""
    job = attempt.job
    if not job.het_size:
        return []
    attempts = Attempt.objects.filter(ended_at=None, job__in=job.component_ids).order_by("job")
    components = list(attempts.select_related("job", "task"))
    if len(components) < job.het_size:
        message = f"job {job.leader_id}: Job/step already completing or completed"
        raise RequestError(ErrorCode.STATE, message)
    for each in components:
        each.task.job = each.job
        each.task.attempt = each
    return components


def enclosing_attempt(call: Call) -> Attempt:
    """Return the attempt that the caller runs in, or whose salloc it runs under."""
    is_inside = "FAIRWAY_JOB_ATTEMPT" in call.environment
    job_id = "" if is_inside else call.environment.get("SLURM_JOB_ID", "")
    if attempt := own_attempt(call, job_id):
        return attempt
    raise RequestError(ErrorCode.UNSUPPORTED, f"{call.name} works only inside a running job")


def node_name(call: Call, attempt: Attempt, host: str) -> str:
    """Return the name of the job's node that `host` means. MPI may give its host name."""
    names = {part["node"]: str(part["name"]) for part in attempt.placement}
    for name in (host, host.removeprefix(mpi.ALIAS_PREFIX)):
        if name in names.values():
            return name
    for known in call.config.cluster.hosts:
        if known.id in names and known.is_called(host):
            return names[known.id]
    message = f"{excerpt(host)} is not one of the nodes of job {attempt.job_id}"
    raise RequestError(ErrorCode.UNSUPPORTED, message)


def remote_shell(call: Call, host: str, words: list[str], *, stdin: bool) -> int:
    """Run the words in a shell on another node of the enclosing job, as rsh does."""
    attempt = enclosing_attempt(call)
    call.run_in_job(
        attempt=attempt.pk,
        nodes=[(node_name(call, attempt, host), {})],
        command=["/bin/sh", "-c", " ".join(words)],
        stdin=stdin,
        caller=from_caller(call, attempt),
    )
    call.exit(None)


def is_attempt_open(attempt: str) -> bool:
    return Attempt.objects.filter(pk=id_or_none(attempt) or 0, ended_at=None).exists()


def stage(call: Call) -> int:
    """Run fairway-stage, which the shepherd calls to copy a job's files in or out.

    Its arguments are the direction, the job's working directory, and the directory that holds the
    job's output, if there is one.
    """
    direction, workdir, jobdir = [*call.arguments, "", "", ""][:3]
    attempt = enclosing_attempt(call)
    config = call.config
    # A copy that kept its user's turn would hold up that user's other commands, even a cancel.
    if not served_request.begin_long_wait():
        call.call_again("", STAGING_RETRY_SECONDS)
    problems, output = file_staging.stage(attempt, config, direction, workdir, jobdir)
    call.print(json.dumps(output))
    if not problems:
        return 0
    more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
    call.print_error("; ".join(problems[:3]) + more)
    return 1
