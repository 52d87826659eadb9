"""Changes to jobs that the scheduler makes by itself, without a user's or a node's request.

The loop decides when to call each function, and sends the results to the nodes.
"""

import math
from itertools import islice

from scheduling import planner_input
from scheduling.core.mail_events import MailEvent
from scheduling.core.states import WAITING, State
from scheduling.lifecycle import control
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Job, Task
from scheduling.planner.resource_map import ResourceMap

# An attempt whose walltime ends within this time of its reservation's end is left to time out.
WALLTIME_MARGIN_SECONDS = 2


def update_waiting_tasks(changes: JobChangeSet, job: Job, max_rows: int) -> int:
    """Bring up to `max_rows` of a job's rows up to date, and return how many needed that.

    A task is held while its owner is disabled, and queued when its start time has come. A migration
    constraint is dropped when it has lapsed.
    """
    outdated = (task for task in job.live_tasks if is_outdated(changes, task))
    tasks = list(islice(outdated, max_rows))
    for task in tasks:
        if _has_lapsed_constraint(changes, task):
            task.migration_constraint = None
            changes.mark_dirty(job, task)
        if task.state not in WAITING:
            continue
        was_held = task.state == State.HELD
        changes.set_waiting_state(task)
        if task.state == State.HELD and not was_held:
            changes.add_event(task, "held", "Its owner was disabled")
        elif was_held and task.state != State.HELD:
            changes.add_event(task, "released", "Its owner was enabled")
    return len(tasks)


def is_outdated(changes: JobChangeSet, task: Task) -> bool:
    """Return whether `update_waiting_tasks` would change a task."""
    if task.state in WAITING and task.state != changes.waiting_state(task):
        return True
    return _has_lapsed_constraint(changes, task)


def _has_lapsed_constraint(changes: JobChangeSet, task: Task) -> bool:
    constraint = task.migration_constraint
    return bool(constraint and constraint.get("until", math.inf) <= changes.now.timestamp())


def has_reservation_ended(changes: JobChangeSet, number: str) -> bool:
    """Return whether an advance reservation has ended or been deleted."""
    reservation = changes.config.cluster.reservations.get(number)
    return not (reservation and reservation.current(int(changes.now.timestamp())))


def cancel_for_ended_reservation(
    changes: JobChangeSet, job: Job, resource_map: ResourceMap, max_rows: int
) -> list[Task]:
    """Cancel up to `max_rows` of the rows of a job whose reservation is over, and return them.

    An attempt that has run to the planned end of the reservation is stopped by its own walltime.
    """

    def must_be_cancelled(task: Task) -> bool:
        if not task.attempt:
            return True
        planned_end = resource_map.runs[planner_input.run_key(task.attempt)].end
        outlasts = planned_end > changes.now.timestamp() + WALLTIME_MARGIN_SECONDS
        return outlasts and not task.attempt.stop_cause

    text = "Its reservation has ended, or was deleted"
    tasks = list(islice(filter(must_be_cancelled, job.live_tasks), max_rows))
    for task in tasks:
        if task.attempt:
            control.stop(changes, task, "cancelled", text)
        else:
            changes.add_event(task, "cancelled", text)
            changes.transition(task, State.CANCELLED, "cancelled", text)
            changes.queue_mail(task, MailEvent.ABORT, MailEvent.FAIL)
    return tasks


def cancel_if_immediate(changes: JobChangeSet, job: Job) -> bool:
    """Cancel the tasks that were to start now or never, and return whether there were any.

    Call it after the planner has had its chance to start the job. A task that has already run
    once, and was requeued, may wait.
    """
    if not job.shape.immediate:
        return False
    text = "It was to start at once or not at all, and could not"
    unstarted = [task for task in job.live_tasks if task.state in WAITING and not task.runs]
    for task in unstarted:
        changes.add_event(task, "cancelled", text)
        changes.transition(task, State.CANCELLED, "immediate", text)
    return bool(unstarted)
