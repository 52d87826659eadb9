"""Resubmitting a job: making a new job from the stored request of an earlier one."""

import copy
import hashlib

from django.contrib.auth.models import User
from django.utils import timezone

from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Origin, Submission
from scheduling.db.locking import scheduler_lock
from scheduling.lifecycle import environments, job_request, loading
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.submit import submit
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Job


def as_submitted(job: Job, user: User, config: ClusterConfig) -> Submission:
    """Rebuild a job's submission, without its dependencies, its start time or an ended reservation.

    Only the owner may do this. An admin would be running someone else's script as themselves.
    """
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
    spec = copy.deepcopy(job.spec)
    launch = copy.deepcopy(job.payload.launch)
    if job.spec_error or "damaged" in launch:
        raise RequestError(ErrorCode.UNSUPPORTED, f"the request of job {job.id} cannot be read")
    spec.earlier = []
    spec.not_before = None
    spec.immediate = False
    spec.labels.pop("hold_jid", None)
    # Submit to the routing queue again, since a job of another size may be routed elsewhere.
    routing_queue = spec.labels.pop("sent_to", "")
    if routing_queue and spec.queues[0] in config.destinations(routing_queue):
        spec.queues = [routing_queue]
    if environments.is_erased(job):
        spec.login_environment = True  # Otherwise the new job might have no PATH.
    if spec.mem_is_default:
        spec.clear_memory()
    if spec.reservation:
        try:
            spec.reservation = str(config.reservation(spec.reservation))
        except RequestError:
            spec.reservation = ""
            spec.walltime_is_default = False
    return Submission(
        spec,
        Origin(timezone.localtime(), spec.submit_dir, job_request.SUBMIT_HOST),
        job.payload.script,
        arguments=launch["arguments"],
        environment=launch["environment"],
        variables=launch.get("named", {}),
    )


def resubmit(
    job: Job, user: User, *, memory: int | None = None, walltime: int | None = None
) -> Job:
    """Submit a job again, optionally with other `memory` (bytes in all) or `walltime` (seconds)."""
    config = cluster_config.current()
    submission = as_submitted(job, user, config)
    environments.check_not_erased(job)
    spec = submission.spec
    if memory:
        job_request.set_memory(spec, memory)
    if walltime:
        for warning in spec.warning_signals:  # Keep each signal's distance from the end.
            if warning.from_start and spec.walltime_seconds:
                warning.seconds = max(warning.seconds + walltime - spec.walltime_seconds, 1)
        spec.walltime_seconds = walltime
        spec.walltime_is_default = False
    return submit([(submission, admit(submission, user, config))], user, job_request.SUBMIT_HOST)[0]


def resubmit_once(job: Job, user: User, memory: int | None, walltime: int | None, key: str) -> Job:
    """Resubmit a job, and note that in the history of both jobs.

    A repeated request with the same idempotency `key` and size returns the same new job.
    """
    if job.owner_id != user.pk:
        raise RequestError(ErrorCode.PERMISSION, f"only {job.account} may resubmit job {job.id}")
    digest = hashlib.sha256(f"{memory} {walltime} {key}".encode(errors="replace")).hexdigest()
    submit_key = f"again/{job.id}/{digest[:32]}"
    with scheduler_lock():
        same_key = Job.objects.exclude(submit_key="").filter(owner=user, submit_key=submit_key)
        if key and (earlier := same_key.first()):
            return earlier
        new = resubmit(job, user, memory=memory, walltime=walltime)
        if key:
            Job.objects.filter(id=new.id).update(submit_key=submit_key)
        with job_transaction(Actor(user, job_request.SUBMIT_HOST)) as changes:
            jobs = loading.with_live_tasks(Job.objects.filter(id__in=(job.id, new.id)))
            changes.add_event(jobs[job.id], "resubmitted", f"Resubmitted as job {new.id}")
            changes.add_event(jobs[new.id], "resubmitted", f"Made from job {job.id}")
    return new
