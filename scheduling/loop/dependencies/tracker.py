"""Passes each change of a job to those that depend on it, and bounds what one pass does about it.

The users who have work outstanding take turns, one step each, so one user's 100,000 dependents do
not delay another user's one.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

from scheduling.lifecycle import dependency_rules as rules
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop.dependencies import unblocking
from scheduling.loop.dependencies.user_work import Context, Steps, UserWork
from scheduling.models import Job

MAX_COST_PER_PASS = 1500  # In the units of user_work.py. The step that reaches it is the last.


class DependencyTracker:
    """The dependencies of the blocked jobs.

    `jobs` is the loop's live mapping of jobs by id. It must have each blocked job from `load` to
    `forget`, but need not have their targets.
    """

    def __init__(self, jobs: Mapping[int, Job]) -> None:
        self._context = Context(jobs)
        self._work: dict[int, UserWork] = {}  # By user id.
        self._turns = OrderedDict[int, Steps]()  # The users who have work, next first.
        self._changes: JobChangeSet | None = None
        self._transitions_seen = 0  # Of those in `_changes`.

    @property
    def has_unfinished_work(self) -> bool:
        return bool(self._turns)

    @property
    def unsettled_count(self) -> int:
        return self._context.index.size

    def is_evaluated(self, job: Job) -> bool:
        """Return whether the job's tasks are blocked only by dependencies known to be unmet."""
        work = self._work.get(job.owner_id)
        return work is None or job.id not in work.unevaluated_ids

    def load(self, jobs: Iterable[Job]) -> None:
        """Take in jobs that were just read from the database, whether new, changed or finished."""
        for job in jobs:
            self._context.targets.forget(job.id)
            for watch in self._context.index.all_watches_on(job.id):
                if watch.outcomes is not None:
                    self._work[watch.owner_id].on_outcome(watch, None)
                    self._give_turn(watch.owner_id)
            if unblocking.is_blocked(job):
                if job.owner_id not in self._work:
                    self._work[job.owner_id] = UserWork(self._context, job.owner_id)
                self._work[job.owner_id].on_loaded(job.id)
            elif job.owner_id in self._work:
                self._work[job.owner_id].forget(job.id)
            self._on_ended_or_changed(job)

    def forget(self, job: Job) -> None:
        """Drop a job that has finished."""
        self._context.targets.forget(job.id)
        if job.owner_id in self._work:
            self._work[job.owner_id].forget(job.id)
            self._give_turn(job.owner_id)

    def resolve(self, changes: JobChangeSet) -> None:
        """Do one pass's share of the work, including any that follows from its own results."""
        self.note_transitions(changes)
        cost = 0
        while self._turns and cost < MAX_COST_PER_PASS:
            owner_id, steps = next(iter(self._turns.items()))
            step_cost = next(steps, None)
            if step_cost is None:
                del self._turns[owner_id]
            else:
                cost += step_cost
                self._turns.move_to_end(owner_id)
            self.note_transitions(changes)

    def note_transitions(self, changes: JobChangeSet) -> None:
        """Queue the work that follows from the change set's transitions since the last call."""
        if changes is not self._changes:
            self._changes = self._context.changes = changes
            self._transitions_seen = 0
            self._context.targets.on_new_pass()
        for task in changes.transitioned[self._transitions_seen :]:
            if task.state not in rules.DECISIVE:
                continue
            outcome = rules.TaskOutcome(task.indices, task.state, task.runs > 0)
            self._context.targets.on_outcome(task.job.id, outcome)
            for watch in self._context.index.watches_on(task.job.id, task.indices):
                if watch.for_start or task.is_finished:
                    self._work[watch.owner_id].on_outcome(watch, outcome)
                    self._give_turn(watch.owner_id)
            if not task.job.live_tasks:
                self._on_ended_or_changed(task.job)
        self._transitions_seen = len(changes.transitioned)

    def _on_ended_or_changed(self, job: Job) -> None:
        if job.owner_id in self._work:
            self._work[job.owner_id].singletons.on_ended_or_changed(job.id)
            self._give_turn(job.owner_id)

    def _give_turn(self, owner_id: int) -> None:
        """Put a user who had no work first, since most have very little."""
        if owner_id not in self._turns and self._work[owner_id].is_due:
            self._turns[owner_id] = self._work[owner_id].steps()
            self._turns.move_to_end(owner_id, last=False)
