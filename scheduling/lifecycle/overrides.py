"""What only an admin may do to a job: change its priority, and lengthen it past the limits.

Both are kept in the job's spec, and go into the audit log as well as the job's history.
"""

from collections.abc import Callable

from auditlog.models import LogEntry

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.core.states import WAITING
from scheduling.indices import IndexSet
from scheduling.lifecycle.action_runner import Action
from scheduling.lifecycle.change_set import Actor, JobChangeSet
from scheduling.models import Job, Task

FIRST_POINTS = 2**32  # More than any priority that `scontrol update` takes.
# The owner may change these and keep a granted walltime. None of them asks for more.
_HARMLESS_FIELDS = {
    "name", "labels", "priority", "not_before", "stdout", "stderr", "rerunnable",
    "mail_events", "mail_each_task", "mail_to", "walltime_seconds", "walltime_is_default",
}  # fmt: skip


def put_first() -> Action:
    """Put a waiting job ahead of all others, except those of urgent queues."""
    return set_points(lambda job: FIRST_POINTS, "Put first")


def set_points(points_for: Callable[[Job], int], event_text: str) -> Action:
    """Give each waiting job the points that `points_for` returns, in place of any it was given."""
    points_by_job: dict[int, int] = {}  # An array has many rows, which may come in several slices.

    def applies(changes: JobChangeSet, task: Task) -> bool:
        if not changes.actor.is_admin:
            message = "only an admin may set a priority; put your other jobs behind with Nice=N"
            raise RequestError(ErrorCode.PERMISSION, message, str(task.job_id))
        return True

    def run(changes: JobChangeSet, task: Task) -> None:
        job = task.job
        if job.id not in points_by_job:
            points_by_job[job.id] = points_for(job)
        if (points := points_by_job[job.id]) != job.spec.admin_points:
            _audit(job, "admin's points", job.spec.admin_points, points)
            spec = job.spec.copy()
            spec.admin_points = points
            job.set_spec(spec)
            changes.mark_dirty(job, task)
            changes.add_event(job, "altered", event_text)

    return Action(frozenset(WAITING), run, "not waiting", applies)


def refuse_tasks(job_id: int, indices: IndexSet | None) -> None:
    """Refuse to set the priority of only some tasks of an array."""
    if indices:
        message = f"an array's tasks share their priority; name job {job_id} whole"
        raise RequestError(ErrorCode.UNSUPPORTED, message, str(job_id))


def _is_longer(old_seconds: int | None, new_seconds: int | None) -> bool:
    """No walltime is the longest of all."""
    return bool(old_seconds and (not new_seconds or new_seconds > old_seconds))


def update_grant(old: JobSpec, new: JobSpec, actor: Actor) -> None:
    """Decide whether an edited request may be admitted whatever its walltime."""
    is_longer = _is_longer(old.walltime_seconds, new.walltime_seconds)
    if actor.is_admin:
        new.walltime_is_granted |= is_longer and not new.reservation
    elif new.walltime_is_granted:
        changed = {name for name, value in vars(new).items() if value != getattr(old, name)}
        new.walltime_is_granted = not is_longer and changed <= _HARMLESS_FIELDS


def audit_lengthening(job: Job, new: JobSpec, actor: Actor) -> None:
    """Log it if an admin lengthens a job. Call this before the job gets its new spec."""
    if actor.is_admin and _is_longer(job.walltime_seconds, new.walltime_seconds):
        _audit(job, "walltime_seconds", job.walltime_seconds, new.walltime_seconds or "unlimited")


def _audit(job: Job, field: str, old: object, new: object) -> None:
    changes = {field: [str(old), str(new)]}
    LogEntry.objects.log_create(job, action=LogEntry.Action.UPDATE, changes=changes)
