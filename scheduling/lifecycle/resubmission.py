"""Making a new job from an earlier one."""

import copy

from django.contrib.auth.models import User
from django.utils import timezone

from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Origin, Submission
from scheduling.lifecycle import environments, job_request
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit
from scheduling.models import Job


def as_submitted(job: Job, user: User, config: ClusterConfig) -> Submission:
    """What the job asked for, less what tied it to that one time: dependencies, a start time, and
    a reservation that is over. Not even an admin may: another's script would run as them."""
    if job.owner_id != user.pk:
        message = f"job {job.id} belongs to {job.owner}; only your own jobs can be copied"
        raise RequestError(ErrorCode.PERMISSION, message, str(job.id))
    if job.spec.imported:
        raise RequestError(
            ErrorCode.UNSUPPORTED, f"job {job.id} was imported, so it has no script to copy"
        )
    if job.spec.interactive:
        raise RequestError(
            ErrorCode.UNSUPPORTED, f"job {job.id} was interactive, so it cannot be copied"
        )
    spec, launch = copy.deepcopy(job.spec), copy.deepcopy(job.payload.launch)
    if job.spec_error or "damaged" in launch:
        raise RequestError(ErrorCode.UNSUPPORTED, f"the request of job {job.id} cannot be read")
    spec.earlier, spec.not_before, spec.immediate = [], None, False
    spec.labels.pop("hold_jid", None)
    if entry := spec.labels.pop("sent_to", ""):  # At another size it may be routed elsewhere.
        spec.queues = [entry] if spec.queues[0] in config.destinations(entry) else spec.queues
    spec.login_environment |= environments.is_erased(job)  # Or it might have no PATH.
    if spec.mem_is_default:
        spec.clear_memory()
    if spec.reservation:
        try:
            spec.reservation = str(config.reservation(spec.reservation))
        except RequestError:
            spec.reservation, spec.walltime_is_default = "", False
    return Submission(
        spec,
        Origin(timezone.localtime(), spec.submit_dir, job_request.HOST),
        job.payload.script,
        arguments=launch["arguments"],
        environment=launch["environment"],
        variables=launch.get("named", {}),
    )


def resubmit(
    job: Job, user: User, *, memory: int | None = None, walltime: int | None = None
) -> Job:
    """The same again, or with so many bytes for the whole job, or so many seconds."""
    config = cluster_config.current()
    submission = as_submitted(job, user, config)
    environments.check_kept(job)
    spec = submission.spec
    if memory:
        job_request.set_memory(spec, memory)
    if walltime:
        for warning in spec.warning_signals:  # It comes as long before the end as it did.
            if warning.from_start and spec.walltime_seconds:
                warning.seconds = max(warning.seconds + walltime - spec.walltime_seconds, 1)
        spec.walltime_seconds, spec.walltime_is_default = walltime, False
    return submit([(submission, admit(submission, user, config))], user, job_request.HOST)[0]
