"""Taking jobs in."""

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
from scheduling.lifecycle import dependencies, queued_limits
from scheduling.lifecycle.admission import Admitted
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.queued_limits import Arrival
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Job, Payload, SchedulerState, Task


def account_of(user: User) -> str:
    if not hasattr(user, "profile"):
        message = f"{user.username} has no Unix account to run jobs as; an admin can bind one"
        raise RequestError(ErrorCode.PERMISSION, message)
    return user.profile.account


def submit(
    requests: Sequence[tuple[Submission, Admitted]], owner: User, host: str, key: str = ""
) -> list[Job]:
    """All or none. A repeat with the same `key` returns the jobs that the first call made."""
    account = account_of(owner)
    digest = hashlib.sha256(key.encode("utf-8", "replace")).hexdigest()[:32]
    keys = [key and f"{digest}/{position}" for position in range(len(requests))]
    with job_transaction(Actor(owner, host)) as changes:
        if key and _made_with(owner.pk, keys[0]):
            return list(_keyed(owner.pk).filter(submit_key__in=keys).order_by("id"))
        new = [admitted for _, admitted in requests]
        changes.scheduler_state.submitted_tasks += check_queued_limits(
            owner, new, changes.scheduler_state, changes.config
        )
        return [
            _add(changes, Job(owner=owner, account=account, submit_key=own_key), *request)
            for request, own_key in zip(requests, keys, strict=True)
        ]


def _keyed(owner_id: int) -> QuerySet[Job]:
    """The exclusion lets the database use the index, which leaves out jobs with no key."""
    return Job.objects.filter(RawSQL("NOT (submit_key = '')", [], BooleanField()), owner=owner_id)


@prepared
def _made_with(owner_id: int, key: str) -> QuerySet[Job, tuple[int]]:
    return _keyed(owner_id).filter(submit_key=key).values_list("id")


def check_queued_limits(
    owner: User, new: Sequence[Admitted], scheduler_state: SchedulerState, config: ClusterConfig
) -> int:
    """Refuse jobs that the queue has no room for. Returns the number of their tasks."""
    arrivals = [Arrival(job.project.name, job.queue.name, len(job.spec.indices)) for job in new]
    tasks = sum(arrival.tasks for arrival in arrivals)
    queued_limits.check(owner, arrivals, config)
    queued_limits.check_site_limit(owner, tasks, scheduler_state.submitted_tasks, config)
    return tasks


def start_time(spec: JobSpec) -> datetime | None:
    return datetime.fromtimestamp(spec.not_before, UTC) if spec.not_before else None


def _add(changes: JobChangeSet, job: Job, submission: Submission, admitted: Admitted) -> Job:
    spec = admitted.spec
    job.id, job.submitted_at, job.not_before = changes.new_number(), changes.now, start_time(spec)
    job.queue, job.project = admitted.queue, admitted.project
    job.set_spec(spec)
    task = Task(job=job, indices=spec.indices, first_index=spec.indices.first, state=State.QUEUED)
    task.holds, job.live_tasks = "u" if submission.hold else "", [task]
    launch = {"arguments": submission.arguments, "environment": submission.environment}
    launch["named"] = submission.variables
    changes.mark_dirty(
        job, task, Payload(job=job, script=submission.script, launch_json=json.dumps(launch))
    )
    changes.add_event(
        job, "submitted", f"Submitted to the queue {job.queue}, for the project {job.project}"
    )
    if submission.hold:
        changes.add_event(job, "held", "Holds u set")
    if submission.conditions:
        dependencies.record(changes, job, submission.conditions, new=True)
    changes.set_waiting_state(task)
    return job
