"""Changing a job after its submission, as `scontrol update` and `qalter` do."""

import copy
import dataclasses
import math
from collections.abc import Callable

from django.contrib.auth.models import User

from scheduling.core import units
from scheduling.core.charging import OPEN_ENDED_SECONDS
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec, Origin, Submission
from scheduling.core.states import ACTIVE, WAITING, State
from scheduling.dialects import parsing, values
from scheduling.lifecycle import dependencies, loading, queued_limits
from scheduling.lifecycle.admission import Admitted, admit
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.control import check_actor
from scheduling.lifecycle.submit import start_time
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Job
from scheduling.planner.cluster import UNLIMITED

# The fields of `JobSpec` that may change while a job runs. The others have been sent to its nodes,
# or decided what it was granted.
_ALTERABLE_WHILE_RUNNING = {
    "name", "labels", "priority", "walltime_seconds", "walltime_is_default",
    "array_limit", "rerunnable",
    "mail_events", "mail_each_task", "mail_to",
}  # fmt: skip


def alter(
    job_id: int, edit: Callable[[Submission], None], origin: Origin, actor: Actor
) -> list[str]:
    """Let `edit` change a copy of the job's request, admit the result, and return any warnings."""
    with job_transaction(actor) as changes:
        job = loading.with_live_tasks(Job.objects.filter(id=job_id).select_related("owner"))[job_id]
        check_actor(changes, job)
        if not job.live_tasks:
            message = f"job {job.id} has already finished"
            raise RequestError(ErrorCode.FINISHED, message, str(job.id))
        old_spec = job.spec
        if job.spec_error:
            message = f"the request of job {job.id} cannot be read"
            raise RequestError(ErrorCode.STATE, message, str(job.id))

        edited = _edit_request(old_spec, edit, origin, changes.config.site.name)
        # If the owner is the actor, use the actor's user, who may have fewer rights, as on a node.
        owner = actor.user if actor.user and actor.user.pk == job.owner_id else job.owner
        is_new_to_queue = edited.spec.queues != old_spec.queues
        admitted = admit(edited, owner, changes.config, is_new=is_new_to_queue)
        changed = {
            name for name, value in vars(edited.spec).items() if value != getattr(old_spec, name)
        }
        if any(task.state in ACTIVE for task in job.live_tasks):
            _check_running(changes, job, edited, changed)

        if changed <= _ALTERABLE_WHILE_RUNNING:  # The job keeps the size that it was admitted with.
            job.set_spec(edited.spec)
        else:
            _replace_request(changes, job, owner, admitted)
        if "walltime_seconds" in changed:
            _update_attempt_walltimes(changes, job)
        if "not_before" in changed:
            job.not_before = start_time(job.spec)
        if edited.conditions is not None:
            dependencies.record(changes, job, edited.conditions, is_new=False)
            changed.add("dependencies")
        for task in job.live_tasks:
            if task.state in WAITING:
                changes.set_waiting_state(task)
        changes.add_event(job, "altered", f"Changed: {_describe_fields(changed)}")
        return edited.warnings


def _edit_request(
    old_spec: JobSpec, edit: Callable[[Submission], None], origin: Origin, site_name: str
) -> Submission:
    edited = Submission(copy.deepcopy(old_spec), origin)
    edit(edited)
    parsing.check_submission(edited)
    edited.warnings += values.server_warnings(edited.servers, site_name)
    # This label is Grid Engine's text for the dependencies. It is stale if a command of another
    # dialect has replaced them.
    labels = edited.spec.labels
    if edited.conditions is not None and labels.get("hold_jid") == old_spec.labels.get("hold_jid"):
        labels.pop("hold_jid", None)
    if edited.spec.walltime_seconds != old_spec.walltime_seconds:
        edited.spec.walltime_is_default = False
    return edited


def _replace_request(changes: JobChangeSet, job: Job, owner: User, admitted: Admitted) -> None:
    """Give the job its newly admitted request, queue and project, within the queued limits."""
    unfinished_tasks = job.task_count - job.finished_count
    arrival = queued_limits.Arrival(admitted.project.name, admitted.queue.name, unfinished_tasks)
    queued_limits.check(owner, [arrival], changes.config, moved=job)
    admitted.spec.earlier = _earlier_requests(changes, job)
    job.set_spec(admitted.spec)
    job.queue = admitted.queue
    job.project = admitted.project


def _earlier_requests(changes: JobChangeSet, job: Job) -> list[tuple[float, JobSpec]]:
    """Return the replaced requests that tasks have started with, each with when it was replaced."""
    earlier = job.spec.earlier
    last_dispatch = job.attempts.order_by("id").values_list("dispatched_at", flat=True).last()
    if not last_dispatch:
        return earlier
    if earlier:
        last_replaced_at, _ = earlier[-1]
        if last_dispatch.timestamp() <= last_replaced_at:
            return earlier
    return [*earlier, (changes.now.timestamp(), dataclasses.replace(job.spec, earlier=[]))]


def _update_attempt_walltimes(changes: JobChangeSet, job: Job) -> None:
    for task in job.live_tasks:
        if attempt := task.attempt:
            attempt.walltime_seconds = job.walltime_seconds
            if job.walltime_seconds:
                # A run is charged no more than its walltime, so that must cover its time so far.
                elapsed = attempt.elapsed_seconds(changes.now, task.state == State.SUSPENDED)
                attempt.walltime_seconds = max(job.walltime_seconds, math.ceil(elapsed))
            changes.mark_dirty(job, attempt)


def _describe_fields(names: set[str]) -> str:
    """List fields of `JobSpec` in words, for the job's history."""
    words = sorted(
        name.removesuffix("_seconds").removesuffix("_bytes")
        for name in names - {"walltime_is_default"}
    )
    return ", ".join(words).replace("_", " ") or "nothing"


def _check_running(changes: JobChangeSet, job: Job, edited: Submission, changed: set[str]) -> None:
    """Refuse the changes that a job with a running task cannot take."""
    has_waiting_tasks = any(task.state not in ACTIVE for task in job.live_tasks)
    # An array's waiting tasks may get a new request. Its list of chunks must keep its length,
    # because the placements of the running attempts have a count for each chunk.
    may_change_request = has_waiting_tasks and len(edited.spec.chunks) == len(job.spec.chunks)
    if (
        "project" in changed
        or (changed - _ALTERABLE_WHILE_RUNNING and not may_change_request)
        or (edited.conditions is not None and not has_waiting_tasks)
    ):
        message = f"job {job.id} is running: only its name, walltime, mail and labels can change"
        raise RequestError(ErrorCode.STATE, message, str(job.id))
    if "walltime_seconds" in changed:
        _check_running_walltime(changes, job, edited.spec.walltime_seconds)


def _check_running_walltime(changes: JobChangeSet, job: Job, new_seconds: int | None) -> None:
    if job.spec.reservation:
        message = "the walltime of a job that is running in a reservation cannot change"
        raise RequestError(ErrorCode.STATE, message, str(job.id))
    if changes.actor.is_admin:
        return
    old_seconds = job.walltime_seconds
    if old_seconds and (not new_seconds or new_seconds > old_seconds):
        message = "only an admin may lengthen the walltime of a running job"
        raise RequestError(ErrorCode.PERMISSION, message, str(job.id))
    if new_seconds and not old_seconds:
        _check_within_reserved_charge(changes, job, new_seconds)


def _check_within_reserved_charge(changes: JobChangeSet, job: Job, walltime_seconds: int) -> None:
    """Refuse a first walltime that is longer than the job's budget has been reserved for.

    A job with no walltime has a reserved charge for only `OPEN_ENDED_SECONDS` ahead.
    """
    config = changes.config
    scopes = config.cluster.scopes(config.owner(job.owner_id, job.project_id), "")
    has_cap = any(scope.rule.core_seconds < UNLIMITED for scope in scopes)
    if not (has_cap or job.project.allocations.exists()):
        return
    for task in job.live_tasks:
        if attempt := task.attempt:
            open_ended = int(attempt.elapsed_seconds(changes.now)) + OPEN_ENDED_SECONDS
            covered = attempt.walltime_seconds or open_ended
            if walltime_seconds > covered:
                message = (
                    f"job {job.id} has hours set aside for {units.format_duration(covered)} "
                    "at most; ask an admin for more"
                )
                raise RequestError(ErrorCode.PERMISSION, message, str(job.id))
