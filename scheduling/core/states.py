"""The states of a task and the transitions between them, as tabled in docs/architecture.md."""

import enum
from collections.abc import Collection


class State(enum.StrEnum):
    """The state of a task. A job's state is derived from those of its tasks by `job_state`."""

    QUEUED = "queued"
    DEFERRED = "deferred"  # Until its start time.
    BLOCKED = "blocked"  # By a dependency.
    HELD = "held"
    ERROR = "error"  # Until someone clears it.
    STARTING = "starting"  # An attempt is committed; the node has not yet confirmed it.
    RUNNING = "running"
    SUSPENDED = "suspended"
    EXITING = "exiting"  # A stop was sent; the resources stay booked until the node confirms it.
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


WAITING = frozenset({State.QUEUED, State.DEFERRED, State.BLOCKED, State.HELD})
ACTIVE = frozenset({State.STARTING, State.RUNNING, State.SUSPENDED, State.EXITING})
FINISHED = frozenset({State.COMPLETED, State.FAILED, State.CANCELLED})
UNFINISHED = frozenset(State) - FINISHED

_AFTER_AN_ATTEMPT = WAITING | FINISHED | {State.ERROR}
TRANSITIONS: dict[str, frozenset[State]] = {
    **dict.fromkeys(WAITING | {State.ERROR}, WAITING | {State.CANCELLED}),
    State.QUEUED: WAITING | {State.CANCELLED, State.STARTING},
    State.STARTING: _AFTER_AN_ATTEMPT | {State.RUNNING, State.SUSPENDED, State.EXITING},
    State.RUNNING: _AFTER_AN_ATTEMPT | {State.SUSPENDED, State.EXITING},
    State.SUSPENDED: _AFTER_AN_ATTEMPT | {State.RUNNING, State.EXITING},
    State.EXITING: _AFTER_AN_ATTEMPT,
    **dict.fromkeys(FINISHED, WAITING),  # Only when a user requeues it.
}

JOB_STATES = ("queued", "held", "running", "suspended", "completed", "failed", "cancelled")
_TASK_STATES_BY_JOB_STATE = {
    "running": {State.STARTING, State.RUNNING, State.EXITING},
    "suspended": {State.SUSPENDED},
    "queued": {State.QUEUED, State.DEFERRED},
    "held": {State.HELD, State.BLOCKED, State.ERROR},
    "failed": {State.FAILED},
    "cancelled": {State.CANCELLED},
    "completed": {State.COMPLETED},
}


class IllegalTransitionError(RuntimeError):
    """A bug in Fairway, since callers check a user's request before they change a task's state."""


def check_transition(old: str, new: State) -> None:
    """Raise `IllegalTransitionError` unless `TRANSITIONS` allows the change."""
    if new not in TRANSITIONS[old]:
        raise IllegalTransitionError(f"a task cannot go from {old} to {new}")


def job_state(task_states: Collection[str]) -> str:
    """Return a job's state: the first one in the table above that matches any of its tasks."""
    table = _TASK_STATES_BY_JOB_STATE
    return next(name for name, states in table.items() if not states.isdisjoint(task_states))
