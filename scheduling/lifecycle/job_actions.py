"""The registry of job actions: hold, release, suspend, requeue, cancel and the rest.

To add an action, add an entry to `ACTIONS`. The buttons of the job page and the job list, the
API's verbs and the admin's menu are all built from it, so they need no change. A batch
command has the verbs of its own system, so add it there if it should have one. What an action does
to a task is in control.py or migration.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from django.contrib.auth.models import User

from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.states import WAITING, State
from scheduling.indices import IndexSet
from scheduling.lifecycle import action_runner, control, job_request, lookup, migration, overrides
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Attempt, Job, Task


@dataclass
class Target:
    """The job, or the one task of an array, that a user is offered buttons for."""

    job: Job
    user: User
    task: Task | None  # The job's only task, or the one that the user has chosen in an array.
    attempt: Attempt | None  # The latest attempt of that task, or else of the job.
    is_task: bool = False  # The buttons act on `task`, and not on the whole job.

    @cached_property
    def _unfinished(self) -> list[tuple[str, str]]:
        """The distinct pairs of state and holds among the target's unfinished tasks."""
        if self.is_task and self.task:
            return [] if self.task.is_finished else [(self.task.state, self.task.holds)]
        return list(self.job.tasks.filter(ended_at=None).values_list("state", "holds").distinct())

    def has_task_in(self, *states: State) -> bool:
        return any(state in states for state, _ in self._unfinished)

    @property
    def has_task_waiting_without_hold(self) -> bool:
        return any(state in WAITING and not holds for state, holds in self._unfinished)

    @property
    def has_releasable_hold(self) -> bool:
        kinds = control.ALL_HOLDS if self.user.is_superuser else control.USER_HOLD
        return any(set(holds) & set(kinds) for _, holds in self._unfinished)

    @property
    def is_running(self) -> bool:
        return self.has_task_in(State.RUNNING)

    @property
    def is_single(self) -> bool:
        return self.is_task or not self.job.array

    @property
    def is_rerunnable(self) -> bool:
        return self.job.spec.rerunnable and not self.job.spec.interactive

    @cached_property
    def takes_checkpoints(self) -> bool:
        if not (self.is_running and self.attempt):
            return False
        return bool(migration.checkpointing_of(self.attempt, cluster_config.current()))

    @property
    def has_run_and_finished(self) -> bool:
        if self._unfinished or not self.is_single:
            return False
        return self.task.runs > 0 if self.is_task and self.task else bool(self.job.started_at)

    @property
    def has_failed(self) -> bool:
        return self.task is not None and self.task.state == State.FAILED


class Button(NamedTuple):
    """A button on the job page.

    In its texts, `{noun}` becomes "job" or "task", and `{restart}` becomes a sentence that says
    whether the work continues from a checkpoint. `applies_to` must be cheap, since open pages
    ask often. It only decides what is shown: the action makes its own checks, under the lock.
    """

    label: str
    applies_to: Callable[[Target], bool]
    confirmation: str = ""


class AdminMenuItem(NamedTuple):
    """An entry in the action menu of the admin's job list."""

    label: str
    question: str = ""  # The verb of "Cancel 3 jobs?". If it is empty, nothing is asked.
    consequence: str = ""  # Shown under the question.
    build: Callable[[], action_runner.Action] | None = None  # If the admin's variant differs.


@dataclass(frozen=True)
class JobAction:
    """Something that a job's owner, or an admin, may do to the job."""

    verb: str  # In the routes of the job page and the API, and in the admin's form.
    build: Callable[..., action_runner.Action]  # What it does. The arguments are its options.
    past_tense: str  # Completes "3 jobs ...".
    buttons: Sequence[Button] = ()
    admin: AdminMenuItem | None = None
    staff_only: bool = False  # It is offered only in the admin, and not by pages or the API.
    in_bulk: bool = False  # The job list and the API offer it for many jobs at once.
    bulk_confirmation: str = ""
    success_message: str = ""  # For an action whose effect the job page does not show at once.
    # Checks a request from the job page or the API, and returns the tasks to act on.
    select_tasks: Callable[[Job, IndexSet | None], IndexSet | None] = lambda job, indices: indices


def _rerun_failed() -> action_runner.Action:
    """Requeue failed tasks. The request is explicit, so the job need not be rerunnable."""
    return replace(
        control.requeue(force=True, finished_too=True),
        states=frozenset({State.FAILED}),
        otherwise="without failed tasks",
        applies=lambda changes, task: True,
    )


def _select_for_rerun(job: Job, indices: IndexSet | None) -> IndexSet | None:
    if job.spec.interactive:
        message = f"job {job.id} is interactive, and cannot be run again"
        raise RequestError(ErrorCode.UNSUPPORTED, message)
    return indices


def _select_failed(job: Job, indices: IndexSet | None) -> IndexSet | None:
    indices = _select_for_rerun(job, indices)
    if not job.failed_count:
        raise RequestError(ErrorCode.STATE, f"job {job.id} is without failed tasks")
    return indices or job.spec.indices  # Finished tasks of a live array must be named.


def _can_put_first(target: Target) -> bool:
    return target.user.is_superuser and not target.is_task and target.has_task_in(*WAITING)


def _can_resume(target: Target) -> bool:
    if not target.has_task_in(State.SUSPENDED):
        return False
    running = (target.task or target.job).attempts.filter(ended_at=None)
    return target.user.is_superuser or running.exclude(suspended_by="admin").exists()


def _can_restart(target: Target) -> bool:
    return target.is_running and target.is_rerunnable and target.is_single


def _can_migrate(target: Target) -> bool:
    has_other_nodes = len(cluster_config.current().nodes) > 1
    return _can_restart(target) and target.takes_checkpoints and has_other_nodes


def _can_run_again(target: Target) -> bool:
    return target.has_run_and_finished and target.is_rerunnable and not target.has_failed


def _can_rerun_failed(target: Target) -> bool:
    return target.has_run_and_finished and target.has_failed and not target.job.spec.interactive


def _can_cancel(target: Target) -> bool:
    return target.has_task_in(*(state for state in State if state != State.EXITING))


_RUN_AGAIN = "Run this {noun} again? What it prints is added to its output files."

# Buttons and menu items appear in this order.
ACTIONS = (
    JobAction(
        "hold",
        control.hold,
        "held",
        buttons=[Button("Hold", lambda target: target.has_task_waiting_without_hold)],
        admin=AdminMenuItem(
            "Hold, so that the owner cannot release",
            build=partial(control.hold, control.SYSTEM_HOLD),
        ),
        in_bulk=True,
    ),
    JobAction(
        "release",
        control.release,
        "released",
        buttons=[Button("Release", lambda target: target.has_releasable_hold)],
        admin=AdminMenuItem("Release"),
        in_bulk=True,
    ),
    JobAction(
        "clear-error",
        control.clear_error,
        "cleared",
        buttons=[Button("Clear the error", lambda target: target.has_task_in(State.ERROR))],
    ),
    JobAction(
        "top",
        overrides.put_first,
        "put first",
        buttons=[Button("Put first", _can_put_first)],
        admin=AdminMenuItem("Put first"),
        success_message="It now goes before the other waiting jobs.",
        select_tasks=lambda job, indices: overrides.refuse_tasks(job.id, indices),
    ),
    JobAction(
        "suspend",
        control.suspend,
        "suspended",
        buttons=[
            Button("Suspend", lambda target: target.is_running and not target.job.spec.interactive)
        ],
        admin=AdminMenuItem("Suspend"),
    ),
    JobAction(
        "resume",
        control.resume,
        "resumed",
        buttons=[Button("Resume", _can_resume)],
        admin=AdminMenuItem("Resume"),
    ),
    JobAction(
        "checkpoint",
        migration.checkpoint,
        "asked for a checkpoint",
        buttons=[Button("Checkpoint", lambda target: target.takes_checkpoints)],
        admin=AdminMenuItem("Checkpoint"),
        success_message="A checkpoint was asked for.",
    ),
    JobAction(
        "migrate",
        migration.migrate,
        "moved",
        buttons=[Button("Migrate", _can_migrate, "Move this {noun} to other nodes? {restart}")],
        admin=AdminMenuItem(
            "Migrate: checkpoint if possible, and continue elsewhere",
            "Migrate",
            "A job that takes no checkpoints starts again from the beginning.",
        ),
        success_message="It is being moved.",
    ),
    JobAction(
        "requeue",
        partial(control.requeue, finished_too=True),
        "requeued",
        buttons=[
            Button("Requeue", _can_restart, "Stop this {noun} and queue it again? {restart}"),
            Button("Run again", _can_run_again, _RUN_AGAIN),
        ],
        admin=AdminMenuItem(
            "Requeue: stop, and run again",
            "Requeue",
            "They are stopped, and start again from their last checkpoint or afresh.",
            build=control.requeue,
        ),
        select_tasks=_select_for_rerun,
    ),
    JobAction(
        "rerun-failed",
        _rerun_failed,
        "requeued",
        buttons=[Button("Run again", _can_rerun_failed, _RUN_AGAIN)],
        select_tasks=_select_failed,
    ),
    JobAction(
        "cancel",
        control.cancel,
        "cancelled",
        buttons=[Button("Cancel {noun}", _can_cancel, "Cancel this {noun}?")],
        admin=AdminMenuItem(
            "Cancel", "Cancel", "Running jobs are stopped, and what they have not saved is lost."
        ),
        in_bulk=True,
        bulk_confirmation="Cancel the ticked jobs?",
    ),
    JobAction(
        "force_cancel",
        partial(control.cancel, force=True),
        "cancelled",
        admin=AdminMenuItem(
            "Cancel by force, without waiting for the node",
            "Forcibly cancel",
            "They end at once. Their processes run on until their nodes next answer.",
        ),
        staff_only=True,
    ),
)
BY_VERB = {action.verb: action for action in ACTIONS if not action.staff_only}
BULK_ACTIONS = {verb: action for verb, action in BY_VERB.items() if action.in_bulk}


class OfferedButton(NamedTuple):
    """A button that applies to a target, with its texts filled in."""

    verb: str
    label: str
    confirmation: str


def buttons_for(target: Target) -> list[OfferedButton]:
    """Return the buttons that the job page shows for a job or a task."""
    if target.job.spec.imported:
        return []
    words = {"noun": "task" if target.is_task else "job"}
    if target.takes_checkpoints:
        words["restart"] = "It goes on from its checkpoint."
    else:
        words["restart"] = "It starts from the beginning."
    return [
        OfferedButton(verb, button.label.format_map(words), button.confirmation.format_map(words))
        for verb, action in BY_VERB.items()
        for button in action.buttons
        if button.applies_to(target)
    ]


def perform(
    job: Job, verb: str, user: User, index: int | None = None, **options: Any
) -> action_runner.Result:
    """Do an action to a whole job, or to one task of an array, and raise if it is refused.

    `options` are passed to the action's `build`.
    """
    action_runner.check_owner(job, user)
    indices = None
    if index is not None:
        if not (job.array and lookup.task_at(job, index)):
            raise RequestError(ErrorCode.UNKNOWN_JOB, f"job {job.id} has no task {index}")
        indices = IndexSet.of(index)
    action = BY_VERB[verb]
    selection = Selection(job.id, action.select_tasks(job, indices))
    [result] = action_runner.perform(
        action.build(**options), [selection], Actor(user, job_request.SUBMIT_HOST)
    )
    if result.refusal:
        raise result.refusal
    return result


def perform_in_bulk(
    selections: Sequence[Selection], verb: str, user: User
) -> list[action_runner.Result]:
    """Do an action to many jobs. A refusal is noted in that job's result, and stops no other."""
    return action_runner.perform(
        BULK_ACTIONS[verb].build(), selections, Actor(user, job_request.SUBMIT_HOST)
    )
