"""Sets aside a job that made the loop raise an exception, so that all other jobs can go on.

To *set a job aside* is to give its waiting tasks an admin's hold, and to mail the admins. A running
attempt is ended too if it caused the error, or if holding the waiting tasks has not been enough.
A new leader does not load such a job until someone releases it.
"""

import logging
from collections.abc import Sequence
from datetime import timedelta

from django.db import DatabaseError, InterfaceError, OperationalError, transaction

from scheduling import mail, planner_input
from scheduling.core.errors import printable
from scheduling.core.states import ACTIVE
from scheduling.db.locking import scheduler_lock
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.lifecycle.control import SYSTEM_HOLD
from scheduling.mail.people import active_admins, mails_to
from scheduling.models import Job, Mail, Task
from scheduling.planner.errors import JobError

log = logging.getLogger(__name__)
CAUSE = "fault"  # The stored `Task.cause` of a task that has been set aside.
REASON = "Set aside after an error in Fairway. The admins have been told, and can release it"
SUBJECT = "The scheduler has set aside"
MAX_MAILS_PER_HOUR = 10  # To each admin.
MAX_ERROR_CHARACTERS = 2000  # In a mail.


def is_outage(error: BaseException | None) -> bool:
    """Return whether an error is a failure of the database or the machine, and so of no job."""
    return isinstance(error, OperationalError | InterfaceError | OSError | MemoryError)


def is_recoverable(error: JobError) -> bool:
    """Return whether the pass can go on after an error in a step that changes nothing."""
    cause = error.__cause__
    return error.run is None and not (is_outage(cause) or isinstance(cause, DatabaseError))


def is_set_aside(job: Job) -> bool:
    """Return whether all of a job's unfinished tasks have been set aside."""
    return bool(job.live_tasks) and all(task.cause == CAUSE for task in job.live_tasks)


def jobs_set_aside() -> list[int]:
    """Return the ids of the jobs that have a task set aside."""
    tasks = Task.objects.filter(ended_at=None, cause=CAUSE).order_by("job")
    return list(tasks.values_list("job", flat=True).distinct())


def set_aside(changes: JobChangeSet, jobs: Sequence[Job], error: JobError) -> None:
    """Set these jobs aside because of one error."""
    log.error("job %d is set aside", error.job, exc_info=error.__cause__)
    for job in jobs:
        for task in _tasks_to_hold(job, error):
            _hold(changes, task)
    _mail_admins(changes, len(jobs), error)


def _tasks_to_hold(job: Job, error: JobError) -> list[Task]:
    waiting = [task for task in job.live_tasks if task.state not in ACTIVE and task.cause != CAUSE]
    if waiting and not error.run:
        return waiting
    running = {planner_input.run_key(task.attempt): task for task in job.live_tasks if task.attempt}
    if error.run is None:
        return list(running.values())
    return waiting + [task for run_key, task in running.items() if run_key == error.run]


def _hold(changes: JobChangeSet, task: Task) -> None:
    changes.add_event(task, "held", REASON)
    if attempt := task.attempt:  # Its nodes kill it when they next connect to a leader.
        attempt.ended_at = changes.now
        attempt.cause = "requeue"
        attempt.unconfirmed = True
        attempt.lost_by_site = True
        changes.ended.append(attempt)
        changes.mark_dirty(task.job, attempt)
    task.holds = task.holds.replace(SYSTEM_HOLD, "") + SYSTEM_HOLD
    changes.set_waiting_state(task)
    task.cause = CAUSE
    task.message = REASON
    task.attempt = None


def _mail_admins(changes: JobChangeSet, job_count: int, error: JobError) -> None:
    which = f"job {error.job}"
    if job_count > 1:
        which += f" and {job_count - 1:,} like it"
    text = f"Fairway could not handle {which}, because of this error. Other jobs go on."
    cause = printable(repr(error.__cause__))[:MAX_ERROR_CHARACTERS]
    advice = (
        f"The log has the traceback. To try again, run `scontrol release {error.job}`."
        " `fairway doctor` lists all that are set aside."
    )
    mails = mails_to(active_admins(), f"{SUBJECT} {which}", text, cause, advice)
    last_hour = Mail.objects.filter(created_at__gt=changes.now - timedelta(hours=1))
    if last_hour.filter(subject__startswith=SUBJECT).count() < MAX_MAILS_PER_HOUR * len(mails):
        mail.enqueue(mails)


def find_unsavable_job(changes: JobChangeSet, error: Exception) -> JobError | None:
    """Find the job that made a change set's save fail. Call it after the rollback.

    Each job's changes are saved alone and rolled back, until one raises the same type of error.
    """
    for job in changes.jobs.values():
        try:
            with scheduler_lock():
                changes.only(job).save()
                transaction.set_rollback(True)
        except Exception as cause:
            if type(cause) is type(error):
                job_error = JobError(job.id)
                job_error.__cause__ = cause
                return job_error
    return None
