"""Resubmitting a job: making a new job from the stored request of an earlier one."""

import copy
import hashlib

from django.contrib.auth.models import User
from django.utils import timezone

from scheduling import privacy
from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Origin, Submission
from scheduling.lifecycle import environments, job_request
from scheduling.lifecycle.admission import Admitted, admit
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.submit import store, stored_already
from scheduling.models import Event, Job


def as_submitted(job: Job, user: User, config: ClusterConfig) -> Submission:
    """Rebuild a job's submission, without its dependencies, its start time or an ended reservation.

    Only the owner may do this. An admin would be running someone else's script as themselves.
    """
    if job.owner_id != user.pk:
        owner = privacy.owner_text(user, job)
        message = f"job {job.id} belongs to {owner}; only your own jobs can be copied"
        raise RequestError(ErrorCode.PERMISSION, message, str(job.id))
    if job.spec.imported:
        raise RequestError(
            ErrorCode.UNSUPPORTED, f"job {job.id} was imported, so it has no script to copy"
        )
    if job.spec.interactive:
        raise RequestError(
            ErrorCode.UNSUPPORTED, f"job {job.id} was interactive, so it cannot be copied"
        )
    if job.het_size:
        message = f"job {job.id} is part of a heterogeneous job; submit its script again"
        raise RequestError(ErrorCode.UNSUPPORTED, message)
    spec = copy.deepcopy(job.spec)
    launch = copy.deepcopy(job.payload.launch)
    if job.spec_error or "damaged" in launch:
        raise RequestError(ErrorCode.UNSUPPORTED, f"the request of job {job.id} cannot be read")
    spec.earlier = []
    spec.admin_points, spec.walltime_is_granted = 0, False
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


def _admit_resized(
    job: Job, user: User, memory: int | None, walltime: int | None
) -> tuple[Submission, Admitted]:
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
    return submission, admit(submission, user, config)


def resubmit(
    job: Job, user: User, memory: int | None = None, walltime: int | None = None, key: str = ""
) -> Job:
    """Submit a job again, optionally with other `memory` (bytes in all) or `walltime` (seconds).

    A repeated request with the same idempotency `key` and size returns the same new job.
    """
    if job.owner_id != user.pk:
        owner = privacy.owner_text(user, job)
        raise RequestError(ErrorCode.PERMISSION, f"only {owner} may resubmit job {job.id}")
    digest = hashlib.sha256(f"{memory} {walltime} {key}".encode(errors="replace")).hexdigest()
    submit_key = f"again/{job.id}/{digest[:32]}" if key else ""
    if earlier := stored_already(user, [submit_key]):  # It may no longer be admissible.
        return earlier[0]

    def note_in_histories(changes: JobChangeSet, new: Job) -> None:
        changes.add_event(new, "resubmitted", f"Made from job {job.id}")
        # The old job does not change, so its tasks need not be loaded into the change set.
        text = f"Resubmitted as job {new.id}"
        actor = str(changes.actor)
        Event.objects.create(job=job, at=changes.now, kind="resubmitted", actor=actor, text=text)

    request = _admit_resized(job, user, memory, walltime)
    actor = Actor(user, job_request.SUBMIT_HOST)
    return store([request], [submit_key], user, actor, note_in_histories)[0]
