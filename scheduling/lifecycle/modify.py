"""Changing a job after its submission."""

import copy
import dataclasses
import math
from collections.abc import Callable

from scheduling.core import units
from scheduling.core.charging import OPEN_ENDED_SECONDS
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec, Origin, Submission
from scheduling.core.states import ACTIVE, WAITING
from scheduling.dialects import reading, values
from scheduling.lifecycle import dependencies, loading, queued_limits
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.control import check_open
from scheduling.lifecycle.submit import start_time
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Job
from scheduling.planner.cluster import UNLIMITED

# All that may change while a job runs: the rest has been granted, or told to the node.
_ALTERABLE_WHILE_RUNNING = {
    "name", "labels", "priority", "walltime_seconds", "walltime_is_default",
    "array_limit", "rerunnable",
    "mail_events", "mail_each_task", "mail_to",
}  # fmt: skip


def alter(
    job_id: int, edit: Callable[[Submission], None], origin: Origin, actor: Actor
) -> list[str]:
    """Change a job within the limits that a submission has. Returns warnings."""
    with job_transaction(actor) as changes:
        job = loading.with_live_tasks(Job.objects.filter(id=job_id).select_related("owner"))[job_id]
        check_open(changes, job)
        if not job.live_tasks:
            raise RequestError(
                ErrorCode.FINISHED, f"job {job.id} has already finished", str(job.id)
            )
        old, change = job.spec, Submission(copy.deepcopy(job.spec), origin)
        if job.spec_error:
            raise RequestError(
                ErrorCode.STATE, f"the request of job {job.id} cannot be read", str(job.id)
            )
        edit(change)
        reading.check(change)
        change.warnings += values.server_warnings(change.servers, changes.config.site.name)
        labels = change.spec.labels
        if change.conditions is not None and labels.get("hold_jid") == old.labels.get("hold_jid"):
            labels.pop("hold_jid", None)  # Another system's command has replaced them.
        if change.spec.walltime_seconds != old.walltime_seconds:
            change.spec.walltime_is_default = False
        # The actor may be its owner with fewer rights, as on a node.
        owner = actor.user if actor.user and actor.user.pk == job.owner_id else job.owner
        admitted = admit(change, owner, changes.config, new=change.spec.queues != old.queues)
        changed = {name for name, value in vars(change.spec).items() if value != getattr(old, name)}
        if any(task.state in ACTIVE for task in job.live_tasks):
            _check_running(changes, job, change, changed)
        if changed <= _ALTERABLE_WHILE_RUNNING:  # Its size stays as it was admitted.
            job.set_spec(change.spec)
        else:
            tasks = job.task_count - job.finished_count
            arrival = queued_limits.Arrival(admitted.project.name, admitted.queue.name, tasks)
            queued_limits.check(owner, [arrival], changes.config, moved=job)
            admitted.spec.earlier = _history(changes, job)
            job.set_spec(admitted.spec)
            job.queue, job.project = admitted.queue, admitted.project
        for task in job.live_tasks if "walltime_seconds" in changed else ():
            if task.attempt:
                # A run is charged no more than its walltime, so that must cover what it has had.
                used = math.ceil(
                    task.attempt.elapsed_seconds(changes.now, task.state == "suspended")
                )
                task.attempt.walltime_seconds = job.walltime_seconds and max(
                    job.walltime_seconds, used
                )
                changes.mark_dirty(job, task.attempt)
        if "not_before" in changed:
            job.not_before = start_time(job.spec)
        if change.conditions is not None:
            dependencies.record(changes, job, change.conditions, new=False)
            changed.add("dependencies")
        for task in job.live_tasks:
            if task.state in WAITING:
                changes.set_waiting_state(task)
        words = sorted(
            name.removesuffix("_seconds").removesuffix("_bytes")
            for name in changed - {"walltime_is_default"}
        )
        changes.add_event(
            job, "altered", f"Changed: {', '.join(words).replace('_', ' ') or 'nothing'}"
        )
        return change.warnings


def _history(changes: JobChangeSet, job: Job) -> list[tuple[float, JobSpec]]:
    """Keep the request that is being replaced, if a task has started with it."""
    earlier = job.spec.earlier
    last = job.attempts.order_by("id").values_list("dispatched_at", flat=True).last()
    if not last or (earlier and last.timestamp() <= earlier[-1][0]):
        return earlier
    return [*earlier, (changes.now.timestamp(), dataclasses.replace(job.spec, earlier=[]))]


def _check_running(changes: JobChangeSet, job: Job, change: Submission, changed: set[str]) -> None:
    waits_too = any(task.state not in ACTIVE for task in job.live_tasks)
    # An array's waiting tasks may change, but not the kinds of chunk that its attempts count.
    same_kinds = len(change.spec.chunks) == len(job.spec.chunks)
    fixed = changed - _ALTERABLE_WHILE_RUNNING if not (waits_too and same_kinds) else set()
    if fixed or "project" in changed or (change.conditions is not None and not waits_too):
        message = f"job {job.id} is running: only its name, walltime, mail and labels can change"
        raise RequestError(ErrorCode.STATE, message, str(job.id))
    if "walltime_seconds" in changed:
        new, old = change.spec.walltime_seconds, job.walltime_seconds
        if job.spec.reservation:
            message = "the walltime of a job that is running in a reservation cannot change"
            raise RequestError(ErrorCode.STATE, message, str(job.id))
        if old and (not new or new > old) and not changes.actor.is_admin:
            message = "only an admin may lengthen the walltime of a running job"
            raise RequestError(ErrorCode.PERMISSION, message, str(job.id))
        if new and not old and not changes.actor.is_admin:
            _check_covered(changes, job, new)


def _check_covered(changes: JobChangeSet, job: Job, walltime_seconds: int) -> None:
    """A job with no walltime has only a day's hours set aside, which a walltime must not pass."""
    scopes = changes.config.cluster.scopes(changes.config.owner(job.owner_id, job.project_id), "")
    if job.project.allocations.exists() or any(s.rule.core_seconds < UNLIMITED for s in scopes):
        for attempt in filter(None, (task.attempt for task in job.live_tasks)):
            covered = int(attempt.elapsed_seconds(changes.now)) + OPEN_ENDED_SECONDS
            if walltime_seconds > (covered := attempt.walltime_seconds or covered):
                message = f"job {job.id} has hours set aside for {units.clock(covered)} at most"
                raise RequestError(
                    ErrorCode.PERMISSION, f"{message}; ask an admin for more", str(job.id)
                )
