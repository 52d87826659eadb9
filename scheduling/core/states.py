"""The states of a task, and the moves between them. docs/architecture.md has the same table."""

import enum
from collections.abc import Collection


class State(enum.StrEnum):
    QUEUED = "queued"
    DEFERRED = "deferred"  # Until its start time.
    BLOCKED = "blocked"  # By a dependency.
    HELD = "held"
    ERROR = "error"  # Until someone clears it.
    STARTING = "starting"  # An attempt is committed; the node has not yet confirmed it.
    RUNNING = "running"
    SUSPENDED = "suspended"
    EXITING = "exiting"  # Told to stop; its resources are booked until the node confirms.
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


WAITING = frozenset({State.QUEUED, State.DEFERRED, State.BLOCKED, State.HELD})
ACTIVE = frozenset({State.STARTING, State.RUNNING, State.SUSPENDED, State.EXITING})
FINISHED = frozenset({State.COMPLETED, State.FAILED, State.CANCELLED})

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
_SHOWN_AS = {
    "running": {State.STARTING, State.RUNNING, State.EXITING},
    "suspended": {State.SUSPENDED},
    "queued": {State.QUEUED, State.DEFERRED},
    "held": {State.HELD, State.BLOCKED, State.ERROR},
    "failed": {State.FAILED},
    "cancelled": {State.CANCELLED},
    "completed": {State.COMPLETED},
}


class IllegalTransitionError(RuntimeError):
    """A fault in Fairway: callers check a user's request before they move a task."""


def check_transition(old: str, new: State) -> None:
    if new not in TRANSITIONS[old]:
        raise IllegalTransitionError(f"a task cannot go from {old} to {new}")


def job_state(task_states: Collection[str]) -> str:
    """The first of the public states that any of the tasks is in."""
    return next(shown for shown, states in _SHOWN_AS.items() if not states.isdisjoint(task_states))
