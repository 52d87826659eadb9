"""Storing new jobs, once admission.py has accepted them.

All that can be is done before the scheduler lock is taken, so that the hold has only the writing.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import BooleanField, QuerySet
from django.db.models.expressions import RawSQL

from scheduling.config import cluster_config
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec, Submission
from scheduling.core.states import State
from scheduling.db.prepared_queries import prepared
from scheduling.lifecycle import cancelled_callers, dependencies, queued_limits
from scheduling.lifecycle.admission import Admitted
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.queued_limits import Arrival
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Job, Payload, Task

MAX_BYTES = 16 * 1024**2  # Of all the scripts, variables and requests of one submission.


class _NewJob(NamedTuple):
    """A job with its rows, which lack only its id and the time."""

    job: Job
    task: Task
    payload: Payload
    prepared: dependencies.Prepared | None

    @property
    def size(self) -> int:
        return len(self.job.spec_json) + len(self.payload.script) + len(self.payload.launch_json)


def account_of(user: User) -> str:
    """Return the Unix account that the user's jobs run as, or raise `RequestError`."""
    if not hasattr(user, "profile"):
        message = f"{user.username} has no Unix account to run jobs as; an admin can bind one"
        raise RequestError(ErrorCode.PERMISSION, message)
    return user.profile.account


def submit(
    requests: Sequence[tuple[Submission, Admitted]],
    owner: User,
    host: str,
    key: str = "",
    attempt_id: int | None = None,
) -> list[Job]:
    """Store all of the jobs, or none. Of a heterogeneous job, the first component is returned.

    `key` makes the call idempotent: a repeat with the same key returns the first call's jobs.
    `attempt_id` is the attempt that submits them, if they come from inside a job.
    """
    return store(requests, _job_keys(key, len(requests)), owner, Actor(owner, host, attempt_id))


def submitted_already(owner: User, key: str, count: int = 1) -> list[Job]:
    """Return the jobs that `submit` has stored under this key, if any.

    Call it before passing on a refusal, since the settings may have changed since the first call.
    """
    return stored_already(owner, _job_keys(key, count))


def _job_keys(key: str, count: int) -> list[str]:
    digest = hashlib.sha256(key.encode("utf-8", "replace")).hexdigest()[:32]
    return [f"{digest}/{position}" if key else "" for position in range(count)]


def store(
    requests: Sequence[tuple[Submission, Admitted]],
    job_keys: list[str],
    owner: User,
    actor: Actor,
    on_added: Callable[[JobChangeSet, Job], None] | None = None,
) -> list[Job]:
    """Store jobs under these idempotency keys. `on_added` may add to each one's transaction."""
    account = account_of(owner)
    arrivals = [arrival_of(each) for _, admitted in requests for each in admitted.components]
    try:
        counts = queued_limits.check(owner, arrivals, cluster_config.current())
        new_jobs = _prepare(requests, job_keys, owner, account)
    except RequestError:
        if earlier := stored_already(owner, job_keys):  # They may be what has reached a limit.
            return earlier
        raise
    with job_transaction(actor) as changes:
        if earlier := stored_already(owner, job_keys):
            return earlier
        cancelled_callers.check(changes.actor)
        state = changes.scheduler_state
        queued_limits.check(owner, arrivals, changes.config, state, counts=counts)
        state.submitted_tasks += sum(arrival.tasks for arrival in arrivals)
        for new_job in new_jobs:
            _add_job(changes, new_job)
            if on_added:
                on_added(changes, new_job.job)
        dependencies.record(changes, ((new.job, new.prepared) for new in new_jobs if new.prepared))
    return [new_job.job for new_job in new_jobs if not new_job.job.het_offset]


def stored_already(owner: User, job_keys: list[str]) -> list[Job]:
    """Return the jobs of an earlier call with the same key, if there was one."""
    if not (job_keys[0] and _ids_with_key(owner.pk, job_keys[0])):
        return []
    return list(_jobs_with_keys(owner.pk).filter(submit_key__in=job_keys).order_by("id"))


def _jobs_with_keys(owner_id: int) -> QuerySet[Job]:
    """Return the user's jobs that have a key. The raw condition matches the partial index's."""
    return Job.objects.filter(RawSQL("NOT (submit_key = '')", [], BooleanField()), owner=owner_id)


@prepared
def _ids_with_key(owner_id: int, key: str) -> QuerySet[Job, tuple[int]]:
    return _jobs_with_keys(owner_id).filter(submit_key=key).values_list("id")


def arrival_of(admitted: Admitted) -> Arrival:
    return Arrival(
        admitted.project.name,
        admitted.queue.name,
        len(admitted.spec.indices),
        qos=admitted.spec.qos,
    )


def start_time(spec: JobSpec) -> datetime | None:
    """Return the earliest start that the request allows, if it sets one."""
    return datetime.fromtimestamp(spec.not_before, UTC) if spec.not_before else None


def _prepare(
    requests: Sequence[tuple[Submission, Admitted]], job_keys: list[str], owner: User, account: str
) -> list[_NewJob]:
    """Build the jobs' rows and find their targets, unless that is too much to store at once."""
    resolver = dependencies.Resolver(owner.pk)
    new_jobs = []
    size = 0
    for (submission, admitted), job_key in zip(requests, job_keys, strict=True):
        components = list(zip(submission.components, admitted.components, strict=True))
        for offset, component in enumerate(components):
            job = Job(owner=owner, account=account, submit_key="" if offset else job_key)
            job.het_size, job.het_offset = len(components) if len(components) > 1 else 0, offset
            new_jobs.append(_prepare_job(job, *component, resolver))
            size += new_jobs[-1].size
        if size > MAX_BYTES:
            message = f"the jobs of one request may take {units.format_size(MAX_BYTES)} in all"
            raise RequestError(ErrorCode.TOO_BIG, message)
    return new_jobs


def _prepare_job(
    job: Job, submission: Submission, admitted: Admitted, resolver: dependencies.Resolver
) -> _NewJob:
    spec = admitted.spec
    job.not_before = start_time(spec)
    job.queue = admitted.queue
    job.project = admitted.project
    job.set_spec(spec)
    task = Task(job=job, state=State.QUEUED, holds="u" if submission.hold else "")
    task.set_indices(spec.indices)
    job.live_tasks = [task]
    launch = {
        "arguments": submission.arguments,
        "environment": submission.environment,
        "named": submission.variables,
    }
    payload = Payload(job=job, script=submission.script, launch_json=json.dumps(launch))
    prepared = resolver.prepare(job, submission.conditions) if submission.conditions else None
    return _NewJob(job, task, payload, prepared)


def _add_job(changes: JobChangeSet, new_job: _NewJob) -> None:
    """Give a job its id, and add it to the change set."""
    job, task, payload, _ = new_job
    job.id = changes.new_number()
    job.submitted_at = changes.now
    task.job = payload.job = job
    changes.mark_dirty(job, task, payload)
    text = f"Submitted to the queue {job.queue}, for the project {job.project}"
    if job.het_size:
        text += f", as the component {job.slurm_id} of a heterogeneous job"
    changes.add_event(job, "submitted", text)
    if task.holds:
        changes.add_event(job, "held", "Holds u set")
    changes.set_waiting_state(task)
