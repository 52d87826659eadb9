"""Storing new jobs, once admission.py has accepted them."""

import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime

from django.contrib.auth.models import User
from django.db.models import BooleanField, QuerySet
from django.db.models.expressions import RawSQL

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec, Submission
from scheduling.core.states import State
from scheduling.db.prepared_queries import prepared
from scheduling.lifecycle import cancelled_callers, dependencies, queued_limits
from scheduling.lifecycle.admission import Admitted
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.queued_limits import Arrival
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Job, Payload, SchedulerState, Task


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
    """Store all of the jobs, or none.

    `key` makes the call idempotent: a repeat with the same key returns the first call's jobs.
    `attempt_id` is the attempt that submits them, if they come from inside a job.
    """
    account = account_of(owner)
    digest = hashlib.sha256(key.encode("utf-8", "replace")).hexdigest()[:32]
    job_keys = [f"{digest}/{position}" if key else "" for position in range(len(requests))]
    with job_transaction(Actor(owner, host, attempt_id)) as changes:
        if key and _ids_with_key(owner.pk, job_keys[0]):
            return list(_jobs_with_keys(owner.pk).filter(submit_key__in=job_keys).order_by("id"))
        cancelled_callers.check(changes.actor)
        state = changes.scheduler_state
        new_jobs = [admitted for _, admitted in requests]
        state.submitted_tasks += check_queued_limits(owner, new_jobs, state, changes.config)
        jobs = []
        for (submission, admitted), job_key in zip(requests, job_keys, strict=True):
            job = Job(owner=owner, account=account, submit_key=job_key)
            _add_job(changes, job, submission, admitted)
            jobs.append(job)
        return jobs


def _jobs_with_keys(owner_id: int) -> QuerySet[Job]:
    """Return the user's jobs that have a key. The raw condition matches the partial index's."""
    return Job.objects.filter(RawSQL("NOT (submit_key = '')", [], BooleanField()), owner=owner_id)


@prepared
def _ids_with_key(owner_id: int, key: str) -> QuerySet[Job, tuple[int]]:
    return _jobs_with_keys(owner_id).filter(submit_key=key).values_list("id")


def check_queued_limits(
    owner: User, jobs: Sequence[Admitted], scheduler_state: SchedulerState, config: ClusterConfig
) -> int:
    """Refuse jobs that would pass a limit on queued jobs. Return the number of their tasks."""
    arrivals = [Arrival(job.project.name, job.queue.name, len(job.spec.indices)) for job in jobs]
    tasks = sum(arrival.tasks for arrival in arrivals)
    queued_limits.check(owner, arrivals, config)
    queued_limits.check_site_limit(owner, tasks, scheduler_state.submitted_tasks, config)
    return tasks


def start_time(spec: JobSpec) -> datetime | None:
    """Return the earliest start that the request allows, if it sets one."""
    return datetime.fromtimestamp(spec.not_before, UTC) if spec.not_before else None


def _add_job(changes: JobChangeSet, job: Job, submission: Submission, admitted: Admitted) -> None:
    """Fill in a new job, and add it to the change set with its payload and one row of tasks."""
    spec = admitted.spec
    job.id = changes.new_number()
    job.submitted_at = changes.now
    job.not_before = start_time(spec)
    job.queue = admitted.queue
    job.project = admitted.project
    job.set_spec(spec)
    task = Task(
        job=job,
        indices=spec.indices,
        first_index=spec.indices.first,
        state=State.QUEUED,
        holds="u" if submission.hold else "",
    )
    job.live_tasks = [task]
    launch = {
        "arguments": submission.arguments,
        "environment": submission.environment,
        "named": submission.variables,
    }
    payload = Payload(job=job, script=submission.script, launch_json=json.dumps(launch))
    changes.mark_dirty(job, task, payload)
    text = f"Submitted to the queue {job.queue}, for the project {job.project}"
    changes.add_event(job, "submitted", text)
    if submission.hold:
        changes.add_event(job, "held", "Holds u set")
    if submission.conditions:
        dependencies.record(changes, job, submission.conditions, is_new=True)
    changes.set_waiting_state(task)
