"""Unblocks tasks whose dependencies are met, and marks tasks whose dependencies never can be.

lifecycle/dependencies.py has the rules. This module keeps indexes, so that a job's change of state
leads only to the jobs that depend on it. A *dependent* is a job that waits for a *target* job.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from scheduling.core.mail_events import MailEvent
from scheduling.core.states import WAITING, State
from scheduling.indices import IndexSet
from scheduling.lifecycle import dependencies as rules
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Dependency, Job, Task
from scheduling.planner.errors import handling

_JOBS_PER_QUERY = 500
_AWAITED_VERBS = {"after": "start", "afterany": "end", "afterok": "succeed", "afternotok": "fail"}
_UNSATISFIABLE_EVENT = "doomed"  # The event's kind, as it is stored in jobs' histories.
_OwnerAndName = tuple[int, str]  # What a `singleton` dependency compares.


class DependencyTracker:
    """The dependencies of the blocked jobs. `jobs` is the loop's live mapping of jobs by id."""

    def __init__(self, jobs: Mapping[int, Job]) -> None:
        self._jobs = jobs
        self._dependencies: dict[int, list[Dependency]] = {}  # By dependent.
        self._dependents: defaultdict[int, set[int]] = defaultdict(set)  # By target.
        self._jobs_by_name: defaultdict[_OwnerAndName, set[int]] = defaultdict(set)
        self._names: dict[int, _OwnerAndName] = {}
        self._to_evaluate: set[int] = set()  # The dependents that the next `resolve` must check.

    def load(self, changes: JobChangeSet, jobs: Collection[Job]) -> None:
        """Index newly loaded jobs, and bring their dependencies and dependents up to date.

        Targets' states are read from the database, so call it before the pass changes any task.
        """
        for job in jobs:
            self.forget(job.id)
            name = (job.owner_id, job.name)
            self._names[job.id] = name
            self._jobs_by_name[name].add(job.id)
        blocked_ids = [job.id for job in jobs if any(task.blocked for task in job.live_tasks)]
        target_ids = {job.id for job in jobs if job.id in self._dependents}
        for start in range(0, len(blocked_ids), _JOBS_PER_QUERY):
            for dependency in rules.dependencies_of(blocked_ids[start : start + _JOBS_PER_QUERY]):
                dependency.job = self._jobs[dependency.job_id]
                self._dependencies.setdefault(dependency.job_id, []).append(dependency)
                if dependency.target_id and dependency.unsettled:
                    self._dependents[dependency.target_id].add(dependency.job_id)
                    target_ids.add(dependency.target_id)
        self._to_evaluate.update(blocked_ids)
        for target_id in target_ids:
            self._apply_outcomes(changes, target_id, rules.outcomes_of(target_id))
        for job in jobs:
            if not job.live_tasks:
                self._release_name(job.id)

    def forget(self, job_id: int) -> None:
        """Drop a job's name and its own dependencies from the indexes."""
        self._release_name(job_id)
        for dependency in self._dependencies.pop(job_id, ()):
            target_id = dependency.target_id
            if target_id and target_id in self._dependents:
                self._dependents[target_id].discard(job_id)
                if not self._dependents[target_id]:
                    del self._dependents[target_id]

    def resolve(self, changes: JobChangeSet) -> None:
        """Apply the change set's transitions to their dependents, until no more follow."""
        applied = 0
        while applied < len(changes.transitioned) or self._to_evaluate:
            outcomes = defaultdict(list)
            for task in changes.transitioned[applied:]:
                outcomes[task.job.id].append(rules.TaskOutcome(task.indices, task.state, task.runs))
                if not task.job.live_tasks:
                    self._release_name(task.job.id)
            applied = len(changes.transitioned)
            for target_id in outcomes.keys() & self._dependents.keys():
                self._apply_outcomes(changes, target_id, outcomes[target_id])
            job_ids = sorted(self._to_evaluate)
            self._to_evaluate = set()
            for job_id in job_ids:
                if job := self._jobs.get(job_id):
                    with handling(job_id):
                        self._evaluate(changes, job, self._dependencies.get(job_id, []))

    def _release_name(self, job_id: int) -> None:
        """Stop counting a job under its name, since the next of that name may be a singleton."""
        name = self._names.pop(job_id, None)
        if not name:
            return
        same_name = self._jobs_by_name[name]
        same_name.remove(job_id)
        if not same_name:
            del self._jobs_by_name[name]
        elif self._dependencies:  # With no dependencies at all, the search can be skipped.
            oldest_id = min(same_name)
            if oldest_id in self._dependencies:
                self._to_evaluate.add(oldest_id)

    def _apply_outcomes(
        self, changes: JobChangeSet, target_id: int, outcomes: list[rules.TaskOutcome]
    ) -> None:
        """Record the states of some of a target's tasks in every dependency on that target."""
        for job_id in self._dependents.get(target_id, ()):
            with handling(job_id):
                for dependency in self._dependencies[job_id]:
                    if dependency.target_id == target_id and rules.observe(dependency, outcomes):
                        changes.mark_dirty(dependency.job, dependency)
                        self._to_evaluate.add(job_id)
                        if dependency.count and not dependency.unsettled:
                            rules.defer_after_start(
                                dependency.job, target_id, dependency.count, changes.now
                            )

    def _evaluate(self, changes: JobChangeSet, job: Job, dependencies: list[Dependency]) -> None:
        """Update a job's blocked tasks from its dependencies, splitting an array's rows to suit."""
        for dependency in dependencies:
            if not dependency.target_id and dependency.unsettled and self._is_met(dependency):
                dependency.unsettled = IndexSet()
                changes.mark_dirty(job, dependency)
        unmet, unsatisfiable = rules.evaluate(dependencies, job.spec.indices)
        blocked_rows = [task for task in job.live_tasks if task.blocked and task.state in WAITING]
        for row in blocked_rows:
            if met := row.indices - unmet:
                if task := changes.split(row, met):
                    _unblock(changes, task)
            if row.blocked and row.cause != "dependency":
                if task := changes.split(row, unsatisfiable):
                    _mark_unsatisfiable(changes, task, dependencies)
            if row.blocked and not row.cause:
                reason = _wait_reason(dependencies)
                if row.message != reason:
                    row.message = reason
                    changes.mark_dirty(job, row)

    def _is_met(self, dependency: Dependency) -> bool:
        """Evaluate a dependency that has no target: PBS's `on:COUNT`, or `singleton`."""
        job = dependency.job
        if dependency.kind == "on":
            submitted = sum(1 for other in self._dependencies[job.id] if other.mirrored)
            return submitted >= dependency.count
        same_name = self._jobs_by_name.get((job.owner_id, job.name))
        return not same_name or min(same_name) == job.id


def _unblock(changes: JobChangeSet, task: Task) -> None:
    task.blocked = False
    changes.set_waiting_state(task)
    changes.add_event(task, "unblocked", "Its dependencies are met")


def _mark_unsatisfiable(changes: JobChangeSet, task: Task, dependencies: list[Dependency]) -> None:
    text = rules.explain_unsatisfiable(dependencies)
    changes.add_event(task, _UNSATISFIABLE_EVENT, text)
    if task.job.spec.cancel_if_dependency_fails:
        changes.transition(task, State.CANCELLED, "dependency", text)
    else:
        task.cause = "dependency"
        task.message = text
        changes.mark_dirty(task.job, task)
    changes.queue_mail(task, MailEvent.ABORT, MailEvent.FAIL)


def _wait_reason(dependencies: list[Dependency]) -> str:
    """Describe the first dependency whose outcome is not yet known."""
    first = next(dependency for dependency in dependencies if dependency.unsettled)
    if first.kind == "singleton":
        return "Waiting for its owner's earlier jobs of the same name"
    if first.kind == "on":
        return "Waiting for the jobs that go before it to be submitted"
    return f"Waiting for job {first.target_id} to {_AWAITED_VERBS[first.kind]}"
