"""Changing a job after its submission, as `scontrol update` and `qalter` do."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from django.contrib.auth.models import User

from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import units
from scheduling.core.charging import OPEN_ENDED_SECONDS
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobRef, JobSpec, Origin, Submission
from scheduling.core.states import ACTIVE, UNFINISHED, WAITING, State
from scheduling.db import slices
from scheduling.dialects import parsing, values
from scheduling.dialects.slurm import components
from scheduling.indices import IndexSet
from scheduling.lifecycle import (
    action_runner,
    dependencies,
    het_admission,
    loading,
    lookup,
    overrides,
    queued_limits,
)
from scheduling.lifecycle.admission import Admitted, admit
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.lifecycle.lookup import Selection
from scheduling.lifecycle.submit import start_time
from scheduling.lifecycle.transactions import job_transaction
from scheduling.models import Job, Task
from scheduling.planner.cluster import UNLIMITED

# The fields of `JobSpec` that may change while a job runs. The others have been sent to its nodes,
# or decided what it was granted.
_ALTERABLE_WHILE_RUNNING = {
    "name", "labels", "priority", "walltime_seconds", "walltime_is_default",
    "walltime_is_granted", "array_limit", "rerunnable",
    "mail_events", "mail_each_task", "mail_to",
}  # fmt: skip
# The fields that a task's state or its attempt depends on.
_FIELDS_THAT_TASKS_FOLLOW = {"walltime_seconds", "not_before", "rerunnable"}
JOBS_PER_SLICE = 50
MAX_ROWS_AT_ONCE = 200  # An array with more unfinished rows has them updated in slices.


class _NewRequest(NamedTuple):
    """A job's edited and admitted request."""

    seen: Job  # The copy of the job from which it was made.
    edited: Submission
    admitted: Admitted
    changed: set[str]  # The names of the fields of `JobSpec` that differ.
    new_dependencies: dependencies.Prepared | None  # None keeps the job's own.

    @property
    def needs_own_transaction(self) -> bool:
        """Whether it may be large, may be refused half way, or counts against queued limits."""
        return bool(self.seen.array or self.new_dependencies or _moves(self.seen, self.admitted))


def _moves(job: Job, admitted: Admitted) -> bool:
    """Tell whether the job comes under other limits."""
    new = admitted.queue.pk, admitted.project.pk, admitted.spec.qos
    return new != (job.queue_id, job.project_id, job.qos)


class Outcome(NamedTuple):
    """The warnings of a job that was changed, or why it was not."""

    job_id: int
    warnings: Sequence[str] = ()
    refusal: RequestError | None = None


def alter(
    job_ids: Iterable[int], edit: Callable[[Submission], None], origin: Origin, actor: Actor
) -> Iterator[list[Outcome]]:
    """Let `edit` change a copy of each job's request, and admit the result.

    The outcomes are yielded a slice at a time, in order. Admission can be slow, so it is done
    before the lock is taken, and again under the lock only if the job or the settings have changed.
    """

    def admit_edit(job: Job, config: ClusterConfig) -> _NewRequest:
        return _admit_edit(job, edit, origin, actor, config)

    for ids in slices.in_slices(job_ids, JOBS_PER_SLICE):
        config = cluster_config.current()
        outcomes: dict[int, Outcome] = {}
        together: list[_NewRequest] = []
        for job in Job.objects.filter(id__in=ids).order_by("id"):
            try:
                new = admit_edit(job, config)
                if new.needs_own_transaction:
                    slices.between_slices()
                    outcomes |= _commit([new], admit_edit, config, actor)
                else:
                    together.append(new)
            except RequestError as refusal:
                outcomes[job.id] = Outcome(job.id, refusal=refusal)
        if together:
            outcomes |= _commit(together, admit_edit, config, actor)
        yield [
            outcomes.get(job_id)
            or Outcome(job_id, refusal=lookup.unknown_job_error(JobRef(job_id)))
            for job_id in ids
        ]


def _commit(
    requests: list[_NewRequest],
    admit_edit: Callable[[Job, ClusterConfig], _NewRequest],
    config: ClusterConfig,
    actor: Actor,
) -> dict[int, Outcome]:
    """Store new requests in one transaction, and then update the other rows of a large array."""
    outcomes = {}
    update_other_rows = None
    with job_transaction(actor) as changes:
        jobs = _load(requests)
        for new in requests:
            job = jobs[new.seen.id]
            is_stale = job.spec_json != new.seen.spec_json or changes.config is not config
            try:
                current = admit_edit(job, changes.config) if is_stale or job.ended_at else new
                update_task = _apply(changes, job, current)
            except RequestError as refusal:
                if new.needs_own_transaction:
                    raise
                outcomes[job.id] = Outcome(job.id, refusal=refusal)
                continue
            outcomes[job.id] = Outcome(job.id, current.edited.warnings)
            if job.is_partly_loaded and current.changed & _FIELDS_THAT_TASKS_FOLLOW:
                update_other_rows = action_runner.Action(UNFINISHED, update_task, "")
    if update_other_rows:
        with slices.watching_client(lambda: False):  # Left half done, the change would be uneven.
            action_runner.perform(update_other_rows, [Selection(job.id)], actor)
    return outcomes


def _load(requests: list[_NewRequest]) -> dict[int, Job]:
    """Read the jobs with their rows, or a large array with only a few of them."""
    first = requests[0]
    live_rows = Task.objects.filter(job=first.seen.id, ended_at=None)
    if first.seen.array and not first.new_dependencies and live_rows[MAX_ROWS_AT_ONCE:].exists():
        job = Job.objects.get(id=first.seen.id)
        loading.with_some_tasks(job, IndexSet(), ())
        return {job.id: job}
    return {job.id: job for job in loading.by_ids(new.seen.id for new in requests)}


def _admit_edit(
    job: Job,
    edit: Callable[[Submission], None],
    origin: Origin,
    actor: Actor,
    config: ClusterConfig,
) -> _NewRequest:
    if actor.user:
        action_runner.check_owner(job, actor.user)
    if job.ended_at:
        raise RequestError(ErrorCode.FINISHED, f"job {job.id} has already finished", str(job.id))
    old_spec = job.spec
    if job.spec_error:
        message = f"the request of job {job.id} cannot be read"
        raise RequestError(ErrorCode.STATE, message, str(job.id))
    edited = _edit_request(old_spec, edit, origin, config.site.name)
    if job.het_size:
        _check_component(job, edited)
    overrides.update_grant(old_spec, edited.spec, actor)
    is_new_to_queue = edited.spec.queues != old_spec.queues
    admitted = admit(
        edited, actor.as_owner_of(job), config, purpose="alter", is_new=is_new_to_queue
    )
    if job.het_size and not job.attempts.filter(ended_at=None).exists():
        others = Job.objects.filter(id__in=job.component_ids).exclude(id=job.id)
        specs = [admitted.spec, *(other.spec for other in others)]
        het_admission.check_together(specs, job.owner.username, config)
    changed = {
        name for name, value in vars(edited.spec).items() if value != getattr(old_spec, name)
    }
    conditions = edited.conditions
    prepared = None if conditions is None else dependencies.prepare(job, conditions)
    if "name" in changed:
        dependencies.check_new_name(job, edited.spec.name, prepared)
    return _NewRequest(job, edited, admitted, changed, prepared)


def _check_component(job: Job, edited: Submission) -> None:
    components.check(edited.spec)
    if edited.spec.reservation != job.spec.reservation:
        message = "the reservation of a heterogeneous job cannot change"
        raise RequestError(ErrorCode.UNSUPPORTED, message, str(job.id))
    if job.het_offset:
        if edited.conditions is not None:
            edited.warnings.append(f"only the dependencies of {job.leader_id}+0 count")
        edited.conditions = None
        het_admission.leave_only_resources(edited.spec)


def _apply(
    changes: JobChangeSet, job: Job, new: _NewRequest
) -> Callable[[JobChangeSet, Task], None]:
    """Change the job and its loaded rows, and return the function that updates any other row."""
    _, edited, admitted, changed, prepared = new
    if any(task.state in ACTIVE for task in job.live_tasks):
        _check_running(changes, job, edited, changed)
    overrides.audit_lengthening(job, edited.spec, changes.actor)
    if changed <= _ALTERABLE_WHILE_RUNNING:  # The job keeps the size that it was admitted with.
        job.set_spec(edited.spec)
    else:
        _replace_request(changes, job, changes.actor.as_owner_of(job), admitted)
    if "not_before" in changed:
        job.not_before = start_time(job.spec)
    if prepared:
        dependencies.replace(changes, job, prepared)
        changed.add("dependencies")
    update_task = partial(_update_task, has_new_walltime="walltime_seconds" in changed)
    for task in job.live_tasks:
        update_task(changes, task)
    changes.add_event(job, "altered", f"Changed: {_describe_fields(changed)}")
    return update_task


def _edit_request(
    old_spec: JobSpec, edit: Callable[[Submission], None], origin: Origin, site_name: str
) -> Submission:
    edited = Submission(old_spec.copy(), origin)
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
    arrival = queued_limits.Arrival(
        admitted.project.name, admitted.queue.name, unfinished_tasks, qos=admitted.spec.qos
    )
    queued_limits.check(owner, [arrival], changes.config, changes.scheduler_state, moved=job)
    if _moves(job, admitted):
        changes.scheduler_state.submitted_tasks += unfinished_tasks
    admitted.spec.earlier = _earlier_requests(job)
    job.set_spec(admitted.spec)
    job.queue = admitted.queue
    job.project = admitted.project


def _earlier_requests(job: Job) -> list[tuple[int, JobSpec]]:
    """Return the replaced requests that tasks have started with: see `JobSpec.earlier`."""
    earlier = job.spec.earlier
    last_attempt_id = job.attempts.order_by("id").values_list("id", flat=True).last()
    if not last_attempt_id or any(last_attempt_id == listed_id for listed_id, _ in earlier):
        return earlier
    return [*earlier, (last_attempt_id, dataclasses.replace(job.spec, earlier=[]))]


def _update_task(changes: JobChangeSet, task: Task, *, has_new_walltime: bool) -> None:
    """Bring a task's state, or its attempt's walltime, in line with the job's request."""
    job = task.job
    if task.state in WAITING:
        changes.set_waiting_state(task)
    elif attempt := task.attempt:
        if has_new_walltime:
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
        for name in names - {"walltime_is_default", "walltime_is_granted"}
    )
    return ", ".join(words).replace("_", " ") or "nothing"


def _check_running(changes: JobChangeSet, job: Job, edited: Submission, changed: set[str]) -> None:
    """Refuse the changes that a job with a running task cannot take."""
    has_waiting_tasks = any(task.state not in ACTIVE for task in job.live_tasks)
    # An array's waiting tasks may get a new request. Its list of chunks must keep its length,
    # because the placements of the running attempts have a count for each chunk.
    may_change_request = has_waiting_tasks and len(edited.spec.chunks) == len(job.spec.chunks)
    if (
        changed & {"project", "qos"}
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
