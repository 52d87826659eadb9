"""Admitting a finished task again when it is requeued.

The task comes back into the queue as a new one would, so what has changed since its submission
applies: a queue that has closed, a project that its owner has left, a limit on queued jobs.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from django.utils import timezone

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Origin, Submission
from scheduling.lifecycle import cancelled_callers, environments, queued_limits
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.lifecycle.queued_limits import Arrival
from scheduling.models import Job, Task


@dataclass
class _Admitted:
    """The jobs that one change set has admitted, which the database does not count as queued."""

    verdicts: dict[int, RequestError | None] = field(default_factory=dict)  # By job id.
    arrivals: dict[int, dict[int, Arrival]] = field(default_factory=dict)  # By owner and job.


_admitted = WeakKeyDictionary[JobChangeSet, _Admitted]()


def admit_again(changes: JobChangeSet, task: Task) -> None:
    """Raise `RequestError` unless a finished task may go back into the queue."""
    job = task.job
    admitted = _admitted.setdefault(changes, _Admitted())
    if job.het_size and job.id in admitted.arrivals.get(job.owner_id, {}):
        return  # `admit_together` has done it.
    try:
        if job.id not in admitted.verdicts:
            admitted.verdicts[job.id] = _refusal_of_request(changes, job)
        if refusal := admitted.verdicts[job.id]:
            raise refusal
        _check_queued_limits(changes, task, admitted.arrivals.setdefault(job.owner_id, {}))
    except RequestError as error:
        message = error.message
        if error.subject != str(job.id):
            message = f"job {job.id} cannot run again: {message}"
        raise RequestError(error.error_code, message, str(job.id)) from None


def admit_together(changes: JobChangeSet, tasks: list[Task]) -> None:
    """Admit all the components of a heterogeneous job, before any of them is changed."""
    for task in tasks:
        admit_again(changes, task)


def _refusal_of_request(changes: JobChangeSet, job: Job) -> RequestError | None:
    """Admit the job's request, and keep only those of its queues that still take it."""
    origin = Origin(timezone.localtime(changes.now), job.spec.submit_dir, job.spec.submit_host)
    try:
        cancelled_callers.check(changes.actor)
        environments.check_not_erased(job)
        if job.spec_error:
            raise RequestError(ErrorCode.STATE, "its request cannot be read")
        submission = Submission(job.spec.copy(), origin)
        result = admit(submission, changes.actor.as_owner_of(job), changes.config, purpose=None)
    except RequestError as error:
        return error
    if (result.spec.queues, result.spec.qos) != (job.spec.queues, job.qos):
        spec = job.spec.copy()
        spec.queues, spec.qos = result.spec.queues, result.spec.qos
        job.set_spec(spec)
        job.queue = result.queue
    return None


def _check_queued_limits(changes: JobChangeSet, task: Task, arrivals: dict[int, Arrival]) -> None:
    job = task.job
    config = changes.config
    project = config.owner(job.owner_id, job.project_id).project
    tasks = len(task.indices) + (arrivals[job.id].tasks if job.id in arrivals else 0)
    is_new = job.state not in ("queued", "held")
    arrival = Arrival(
        project, config.queue_names[job.queue_id], tasks, jobs=int(is_new), qos=job.qos
    )
    with_this = [*(arrivals | {job.id: arrival}).values()]
    owner = changes.actor.as_owner_of(job)
    state = changes.scheduler_state
    queued_limits.check(owner, with_this, config, state)
    state.submitted_tasks += len(task.indices)
    arrivals[job.id] = arrival
