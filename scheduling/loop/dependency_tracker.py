"""Following dependencies: releasing the tasks whose conditions are met, and dooming the others."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import timedelta

from scheduling.core.mail_events import MailEvent
from scheduling.core.states import WAITING, State
from scheduling.indices import IndexSet
from scheduling.lifecycle import dependencies as rules
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.models import Dependency, Job, Task
from scheduling.planner.errors import handling

_WHAT_IS_AWAITED = {"after": "start", "afterany": "end", "afterok": "succeed", "afternotok": "fail"}


class DependencyTracker:
    def __init__(self, jobs: Mapping[int, Job]) -> None:
        self._jobs = jobs
        self._of_job: dict[int, list[Dependency]] = {}
        self._on_target: defaultdict[int, set[int]] = defaultdict(set)
        self._namesakes: defaultdict[tuple[int, str], set[int]] = defaultdict(set)
        self._names: dict[int, tuple[int, str]] = {}
        self._unjudged: set[int] = set()

    def read(self, changes: JobChangeSet, fresh: Collection[Job]) -> None:
        """Catch up with jobs that have just been read, before the batch has changed anything."""
        for job in fresh:
            self.forget(job.id)
            self._names[job.id] = name = (job.owner_id, job.name)
            self._namesakes[name].add(job.id)
        blocked = [job.id for job in fresh if any(task.blocked for task in job.live_tasks)]
        targets = {job.id for job in fresh if job.id in self._on_target}
        for start in range(0, len(blocked), 500):
            for dependency in rules.of_jobs(blocked[start : start + 500]):
                dependency.job = self._jobs[dependency.job_id]
                self._of_job.setdefault(dependency.job_id, []).append(dependency)
                if dependency.target_id and dependency.unsettled:
                    self._on_target[dependency.target_id].add(dependency.job_id)
                    targets.add(dependency.target_id)
        self._unjudged.update(blocked)
        for target in targets:
            self._observe(changes, target, rules.outcomes_of(target))
        for job in fresh:
            if not job.live_tasks:
                self._leave_name(job.id)

    def forget(self, job_id: int) -> None:
        self._leave_name(job_id)
        for dependency in self._of_job.pop(job_id, ()):
            if waiters := self._on_target.get(dependency.target_id or 0):
                waiters.discard(job_id)
                if not waiters:
                    del self._on_target[dependency.target_id or 0]

    def _leave_name(self, job_id: int) -> None:
        if name := self._names.pop(job_id, None):
            self._namesakes[name].remove(job_id)
            if not self._namesakes[name]:
                del self._namesakes[name]
            elif self._of_job and (first := min(self._namesakes[name])) in self._of_job:
                self._unjudged.add(first)

    def settle(self, changes: JobChangeSet) -> None:
        """Follow up on every move in the batch, and on those that follow from them."""
        seen = 0
        while seen < len(changes.moved) or self._unjudged:
            outcomes = defaultdict(list)
            for task in changes.moved[seen:]:
                outcomes[task.job.id].append(rules.Outcome(task.indices, task.state, task.runs))
                if not task.job.live_tasks:
                    self._leave_name(task.job.id)
            seen = len(changes.moved)
            for target in outcomes.keys() & self._on_target.keys():
                self._observe(changes, target, outcomes[target])
            unjudged, self._unjudged = sorted(self._unjudged), set()
            for job_id in unjudged:
                if job_id in self._jobs:
                    with handling(job_id):
                        self._judge(changes, self._jobs[job_id], self._of_job.get(job_id, []))

    def _observe(self, changes: JobChangeSet, target: int, outcomes: list[rules.Outcome]) -> None:
        for waiter in self._on_target.get(target, ()):
            with handling(waiter):
                for dependency in self._of_job[waiter]:
                    if dependency.target_id == target and rules.observe(dependency, outcomes):
                        job = dependency.job
                        changes.mark_dirty(job, dependency)
                        self._unjudged.add(waiter)
                        if dependency.count and not dependency.unsettled:
                            began = Job.objects.get(id=target).started_at or changes.now
                            due = began + timedelta(seconds=dependency.count)
                            job.not_before = max(due, job.not_before or due)

    def _judge(self, changes: JobChangeSet, job: Job, dependencies: list[Dependency]) -> None:
        for dependency in dependencies:
            if not dependency.target_id and dependency.unsettled and self._is_met(dependency):
                dependency.unsettled = IndexSet()
                changes.mark_dirty(job, dependency)
        unmet, hopeless = rules.verdict(dependencies, job.spec.indices)
        for row in [task for task in job.live_tasks if task.blocked and task.state in WAITING]:
            if (free := row.indices - unmet) and (task := changes.split(row, free)):
                task.blocked = False
                changes.set_waiting_state(task)
                changes.add_event(task, "unblocked", "Its dependencies are met")
            if row.blocked and row.cause != "dependency" and (task := changes.split(row, hopeless)):
                _mark_unsatisfiable(changes, task, dependencies)
            if row.blocked and not row.cause and row.message != (text := _awaited(dependencies)):
                row.message = text
                changes.mark_dirty(job, row)

    def _is_met(self, dependency: Dependency) -> bool:
        job = dependency.job
        if dependency.kind == "on":
            return sum(other.mirrored for other in self._of_job[job.id]) >= dependency.count
        return min(self._namesakes.get((job.owner_id, job.name)) or [job.id]) == job.id


def _mark_unsatisfiable(changes: JobChangeSet, task: Task, dependencies: list[Dependency]) -> None:
    text = rules.explain_unsatisfiable(dependencies)
    changes.add_event(task, "doomed", text)
    if task.job.spec.cancel_if_dependency_fails:
        changes.transition(task, State.CANCELLED, "dependency", text)
    else:
        task.cause, task.message = "dependency", text
        changes.mark_dirty(task.job, task)
    changes.queue_mail(task, MailEvent.ABORT, MailEvent.FAIL)


def _awaited(dependencies: list[Dependency]) -> str:
    first = next(d for d in dependencies if d.unsettled)
    if first.kind == "singleton":
        return "Waiting for its owner's earlier jobs of the same name"
    if first.kind == "on":
        return "Waiting for the jobs that go before it to be submitted"
    return f"Waiting for job {first.target_id} to {_WHAT_IS_AWAITED[first.kind]}"
