"""Keeps the components of a heterogeneous job in step, so that none runs or waits alone.

Each component is a job, with its own task, attempts and charges. The first is the *leader*: it has
the script, the dependencies and the mail. het_admission.py accepts such a job, planner/hetjobs.py
starts it, and action_runner.py applies a user's action to all the components in one transaction.

Whatever else befalls one component, `keep_in_step` passes on to the others. It goes by stored
states alone, so it may be repeated, and a new leader of the loop needs to remember nothing.
"""

from collections.abc import Sequence

from scheduling import privacy
from scheduling.core.mail_events import MailEvent
from scheduling.core.states import State
from scheduling.core.wait_reasons import Reason, WaitReason
from scheduling.lifecycle import control, preemption
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.lifecycle.task_reasons import task_reason
from scheduling.models import Attempt, Task


def keep_in_step(
    changes: JobChangeSet, tasks: Sequence[Task], others: Sequence[Task] = ()
) -> list[Attempt]:
    """Bring these unfinished components' tasks in line, and return the attempts that changed.

    `others` are the tasks of the remaining components, which are only looked at.
    """
    everyone = sorted((*tasks, *others), key=lambda task: task.job_id)
    if finished := next((task for task in everyone if task.is_finished), None):
        return _end(changes, tasks, finished, _cause_after(finished))
    if ending := next((task for task in everyone if _is_ending(task)), None):
        assert ending.attempt
        return _end(changes, tasks, ending, ending.attempt.stop_cause)
    running = [task for task in tasks if task.attempt and not task.attempt.stop_cause]
    if not running:
        _explain_waits(changes, tasks, everyone)
        return []
    if stopped := next((t for t in everyone if not t.attempt or t.attempt.stop_cause), None):
        has_begun = any(task.attempt and task.attempt.started_at for task in running)
        if has_begun and not (stopped.attempt or running[0].job.spec.rerunnable):
            return _end(changes, tasks, stopped, "failed")
        changed = [_requeue(changes, task, stopped) for task in running]
        _explain_waits(changes, tasks, everyone)
        return changed
    return _share_preemption(changes, [task.attempt for task in running if task.attempt])


def _is_ending(task: Task) -> bool:
    return task.attempt is not None and task.attempt.stop_cause not in ("", "requeue")


def _cause_after(finished: Task) -> str:
    """Return the cause with which the other components are stopped, so that all end alike."""
    if finished.state == State.COMPLETED:
        return "done"
    if finished.state == State.CANCELLED:
        return "cancelled"
    return "walltime" if finished.cause == "walltime" else "failed"


def _end(changes: JobChangeSet, tasks: Sequence[Task], first: Task, cause: str) -> list[Attempt]:
    text = f"Ended with the component {first.job.slurm_id}"
    if first.message:
        text += f": {first.message}"
    stopped = []
    for task in tasks:
        if not task.attempt:
            changes.add_event(task, "cancelled", text)
            changes.transition(task, State.CANCELLED, "cancelled", text)
            changes.queue_mail(task, MailEvent.ABORT, MailEvent.FAIL)
        elif not _is_ending(task):
            control.stop(changes, task, cause, text)
            stopped.append(task.attempt)
    return stopped


def _requeue(changes: JobChangeSet, task: Task, stopped: Task) -> Attempt:
    assert task.attempt
    text = f"Stopped with the component {stopped.job.slurm_id}"
    changes.add_event(task, "requeue", text)
    control.stop(changes, task, "requeue", text)
    if stopped.attempt:  # Whether the site is at fault, and refunds the run, is the same for all.
        task.attempt.lost_by_site = stopped.attempt.lost_by_site
    return task.attempt


def _share_preemption(changes: JobChangeSet, attempts: list[Attempt]) -> list[Attempt]:
    """Give every component the earliest notice of preemption that any of them has."""
    notices = [(each.preempt_at, each.job_id, each) for each in attempts if each.preempt_at]
    if not notices:
        return []
    at, _, first = min(notices)
    later = [each for each in attempts if not each.preempt_at or each.preempt_at > at]
    text = f"Preempted with the component {first.job.slurm_id}"
    for attempt in later:
        preemption.set_notice(changes, attempt, at, attempt.preempt_how or first.preempt_how, text)
    return later


def _explain_waits(changes: JobChangeSet, tasks: Sequence[Task], everyone: list[Task]) -> None:
    """Give queued components the reason of one that is not, since the planner does not see them."""
    obstacle = next((task for task in everyone if task.state != State.QUEUED), None)
    if not obstacle:
        return
    reason = Reason(WaitReason.RESOURCES, "Waiting for it to stop")
    if not obstacle.attempt:
        reason = task_reason(obstacle)
    code = reason.code if reason.code in set(WaitReason) else WaitReason.ADMIN_HOLD
    # Every user sees a wait reason, so the details stay with the component that has them.
    text = f"Component {obstacle.job.het_offset}: {privacy.public_text(reason.text)}"
    for job in (task.job for task in tasks if task.state == State.QUEUED):
        if (job.wait_code, job.wait_reason) != (code, text):
            job.wait_code, job.wait_reason = code, text
            changes.mark_dirty(job)
