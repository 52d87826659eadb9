"""Setting aside a job that the loop could not handle, so that all the others go on.

Its waiting tasks get an admin's hold. A run is ended too if it is the one at fault, or if holding
the waiting tasks has not been enough. The loop reads such a job no more until someone releases it.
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
from scheduling.mail.people import admins, letters
from scheduling.models import Job, Mail, Task
from scheduling.planner.errors import JobError

log = logging.getLogger(__name__)
CAUSE = "fault"
REASON = "Set aside after an error in Fairway. The admins have been told, and can release it"
SUBJECT = "The scheduler has set aside"
MAX_MAILS_AN_HOUR = 10  # To each admin.


def is_outage(error: BaseException | None) -> bool:
    """Whether it is the database's or the machine's, whichever job was being handled."""
    return isinstance(error, OperationalError | InterfaceError | OSError | MemoryError)


def is_harmless(error: JobError) -> bool:
    """Whether the pass can go on after it, if it came while nothing was being changed."""
    cause = error.__cause__
    return error.run is None and not (is_outage(cause) or isinstance(cause, DatabaseError))


def is_set_aside(job: Job) -> bool:
    return bool(job.live_tasks) and all(task.cause == CAUSE for task in job.live_tasks)


def jobs_set_aside() -> list[int]:
    tasks = Task.objects.filter(ended_at=None, cause=CAUSE).order_by("job")
    return list(tasks.values_list("job", flat=True).distinct())


def set_aside(changes: JobChangeSet, jobs: Sequence[Job], error: JobError) -> None:
    log.error("job %d is set aside", error.job, exc_info=error.__cause__)
    for job in jobs:
        tasks = [
            task for task in job.live_tasks if task.state not in ACTIVE and task.cause != CAUSE
        ]
        if error.run or not tasks:
            runs = {
                planner_input.run_key(task.attempt): task for task in job.live_tasks if task.attempt
            }
            tasks += [task for key, task in runs.items() if error.run in (None, key)]
        for task in tasks:
            _hold(changes, task)
    _tell_admins(changes, [job.id for job in jobs], error)


def _hold(changes: JobChangeSet, task: Task) -> None:
    changes.add_event(task, "held", REASON)
    if attempt := task.attempt:  # Its nodes kill it when they next meet a leader.
        attempt.ended_at, attempt.cause = changes.now, "requeue"
        attempt.unconfirmed = attempt.lost_by_site = True
        changes.ended.append(attempt)
        changes.mark_dirty(task.job, attempt)
    task.holds = task.holds.replace("s", "") + "s"
    changes.set_waiting_state(task)
    task.cause, task.message, task.attempt = CAUSE, REASON, None


def _tell_admins(changes: JobChangeSet, ids: list[int], error: JobError) -> None:
    which = f"job {error.job}" + f" and {len(ids) - 1:,} like it" * (len(ids) > 1)
    text = f"Fairway could not handle {which}, because of this error. Other jobs go on."
    advice = f"The log has the traceback. To try again, run `scontrol release {error.job}`."
    advice += " `fairway doctor` lists all that are set aside."
    cause = printable(repr(error.__cause__))[:2000]
    mails = letters(admins(), f"{SUBJECT} {which}", text, cause, advice)
    lately = Mail.objects.filter(created_at__gt=changes.now - timedelta(hours=1))
    if lately.filter(subject__startswith=SUBJECT).count() < MAX_MAILS_AN_HOUR * len(mails):
        mail.post(mails)


def unsavable(changes: JobChangeSet, error: Exception) -> JobError | None:
    """The job that kept a batch from being saved, once that has been rolled back."""
    for job in changes.jobs.values():
        try:
            with scheduler_lock():
                changes.only(job).save()
                transaction.set_rollback(True)
        except Exception as own:
            if type(own) is type(error):
                (found := JobError(job.id)).__cause__ = own
                return found
    return None
