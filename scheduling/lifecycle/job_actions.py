"""What the job page and the API do to one job."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from django.contrib.auth.models import User

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.states import State
from scheduling.db.locking import scheduler_lock
from scheduling.indices import IndexSet
from scheduling.lifecycle import control, job_request, loading, lookup, migration, resubmission
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.lookup import Selection
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Job


def _rerun_failed() -> control.Action:
    """Whoever asks for this means it, so it does not matter whether the job is rerunnable."""
    again = control.requeue(force=True, finished_too=True)
    states, otherwise = frozenset({State.FAILED}), "without failed tasks"
    return replace(again, states=states, otherwise=otherwise, applies=lambda changes, task: True)


BY_VERB: dict[str, Callable[..., control.Action]] = {
    **control.BY_VERB,
    "requeue": lambda: control.requeue(finished_too=True),
    "rerun-failed": _rerun_failed,
    "suspend": control.suspend,
    "resume": control.resume,
    "checkpoint": migration.checkpoint,
    "migrate": migration.migrate,
    "clear-error": control.clear_error,
}


def act(
    job: Job, verb: str, user: User, index: int | None = None, **options: Any
) -> control.Result:
    """On the whole job, or on one task of an array. `options` are those of the verb's action."""
    control.check_owner(job, user)
    indices = None
    if index is not None:
        if not (job.array and lookup.task_at(job, index)):
            raise RequestError(ErrorCode.UNKNOWN_JOB, f"job {job.id} has no task {index}")
        indices = IndexSet.of(index)
    if verb in ("requeue", "rerun-failed") and job.spec.interactive:
        raise RequestError(
            ErrorCode.UNSUPPORTED, f"job {job.id} is interactive, and cannot be run again"
        )
    if verb == "rerun-failed":
        if not job.failed_count:
            raise RequestError(ErrorCode.STATE, f"job {job.id} is without failed tasks")
        indices = indices or job.spec.indices  # Finished tasks of a live array must be named.
    actor = Actor(user, job_request.HOST)
    [result] = control.perform(BY_VERB[verb](**options), [Selection(job.id, indices)], actor)
    if result.refusal:
        raise result.refusal
    return result


def resubmit(job: Job, user: User, memory: int | None, walltime: int | None, key: str) -> Job:
    """A new job like it. A repeat with the same key and size gives the same new job."""
    if job.owner_id != user.pk:  # An admin would be running someone else's script as their own.
        raise RequestError(ErrorCode.PERMISSION, f"only {job.account} may resubmit job {job.id}")
    digest = hashlib.sha256(f"{memory} {walltime} {key}".encode(errors="replace")).hexdigest()
    own_key = f"again/{job.id}/{digest[:32]}"
    with scheduler_lock():
        keyed = Job.objects.exclude(submit_key="").filter(owner=user, submit_key=own_key)
        if key and (earlier := keyed.first()):
            return earlier
        new = resubmission.resubmit(job, user, memory=memory, walltime=walltime)
        if key:
            Job.objects.filter(id=new.id).update(submit_key=own_key)
        with job_transaction(Actor(user, job_request.HOST)) as changes:
            both = loading.with_live_tasks(Job.objects.filter(id__in=(job.id, new.id)))
            changes.add_event(both[job.id], "resubmitted", f"Resubmitted as job {new.id}")
            changes.add_event(both[new.id], "resubmitted", f"Made from job {job.id}")
    return new
