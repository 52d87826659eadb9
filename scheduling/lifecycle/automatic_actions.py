"""Changes to jobs that the scheduler makes by itself, without a user's or a node's request.

The loop decides when to call each function, and sends the results to the nodes.
"""

import math

from scheduling import planner_input
from scheduling.core.mail_events import MailEvent
from scheduling.core.states import WAITING, State
from scheduling.lifecycle import control
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Attempt, Job
from scheduling.planner.resource_map import ResourceMap

# An attempt whose walltime ends within this time of its reservation's end is left to time out.
WALLTIME_MARGIN_SECONDS = 2


def hold_if_owner_is_disabled(changes: JobChangeSet, job: Job) -> None:
    """Hold a job's waiting tasks if its owner is disabled, and release them if no longer so.

    A task that a user or an admin has held is left as it is.
    """
    is_disabled = job.owner_id in changes.config.disabled
    for task in job.live_tasks:
        if task.state not in WAITING or task.holds:
            continue
        if is_disabled and task.state != State.HELD:
            changes.set_waiting_state(task)
            changes.add_event(task, "held", "Its owner was disabled")
        elif not is_disabled and task.state == State.HELD:
            changes.set_waiting_state(task)
            changes.add_event(task, "released", "Its owner was enabled")


def apply_due_times(changes: JobChangeSet, job: Job) -> None:
    """Queue the deferred tasks whose start time has come, and drop lapsed migration constraints."""
    for task in job.live_tasks:
        if task.state == State.DEFERRED:
            changes.set_waiting_state(task)
        constraint = task.migration_constraint
        if constraint and constraint.get("until", math.inf) <= changes.now.timestamp():
            task.migration_constraint = None
            changes.mark_dirty(job, task)


def has_reservation_ended(changes: JobChangeSet, job: Job) -> bool:
    """Return whether the advance reservation that the job names has ended or been deleted."""
    reservation = changes.config.cluster.reservations.get(job.shape.reservation)
    return not (reservation and reservation.current(int(changes.now.timestamp())))


def cancel_for_ended_reservation(
    changes: JobChangeSet, job: Job, resource_map: ResourceMap
) -> list[Attempt]:
    """Cancel a job whose reservation is over, and return the attempts that nodes must stop.

    An attempt that has run to the planned end of the reservation is stopped by its own walltime.
    """
    text = "Its reservation has ended, or was deleted"
    stopped = []
    for task in list(job.live_tasks):
        attempt = task.attempt
        if not attempt:
            changes.add_event(task, "cancelled", text)
            changes.transition(task, State.CANCELLED, "cancelled", text)
            changes.queue_mail(task, MailEvent.ABORT, MailEvent.FAIL)
        elif not attempt.stop_cause:
            planned_end = resource_map.runs[planner_input.run_key(attempt)].end
            if planned_end > changes.now.timestamp() + WALLTIME_MARGIN_SECONDS:
                control.stop(changes, task, "cancelled", text)
                stopped.append(attempt)
    return stopped


def cancel_if_immediate(changes: JobChangeSet, job: Job) -> bool:
    """Cancel the tasks that were to start now or never, and return whether there were any.

    Call it after the planner has had its chance to start the job. A task that has already run
    once, and was requeued, may wait.
    """
    if not job.spec.immediate:
        return False
    text = "It was to start at once or not at all, and could not"
    unstarted = [task for task in job.live_tasks if task.state in WAITING and not task.runs]
    for task in unstarted:
        changes.add_event(task, "cancelled", text)
        changes.transition(task, State.CANCELLED, "immediate", text)
    return bool(unstarted)
