"""The outstanding work on the dependencies of one user's jobs, as a sequence of short steps.

The steps are those of a generator, which yields the cost of each. A pass may end at any `yield`,
and users may then change or end any job. So no job or dependency is kept across one, only ids.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from django.db.models import QuerySet

from scheduling.db.bulk_upsert import write
from scheduling.db.prepared_queries import prepared
from scheduling.indices import IndexSet
from scheduling.lifecycle import dependency_rules as rules
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.lifecycle.dependency_rules import ALL_TASKS, TaskOutcome
from scheduling.loop.dependencies import unblocking
from scheduling.loop.dependencies.index import DependencyIndex, Dependent, Watch, count_ranges
from scheduling.loop.dependencies.rows import RowStore, with_ids
from scheduling.loop.dependencies.singletons import Singletons
from scheduling.loop.dependencies.targets import TargetReader
from scheduling.models import Dependency, Job
from scheduling.planner.errors import handling

ROWS_PER_STEP = 500
JOBS_PER_STEP = 100
RANGES_PER_STEP = 2000  # Of an array's outcomes.
# The unit of cost is the reading of one row.
QUERY_COST = 15
UPDATE_COST = 3  # Of one dependency.
JOB_COST = 15  # Of one job that has changed, and that the pass must plan for and save.
RANGES_PER_COST = 10  # Of the ranges in a row's sets of indices.
ROWS_PER_COST = 100  # Of the rows of tasks that are in memory.

Steps = Iterator[int]


@dataclass
class Context:
    """What the work of all users shares. `jobs` is the loop's live mapping of jobs by id."""

    jobs: Mapping[int, Job]
    index: DependencyIndex = field(default_factory=DependencyIndex)
    targets: TargetReader = field(default_factory=TargetReader)
    changes: JobChangeSet = field(init=False)  # Of the current pass.


class _Update(NamedTuple):
    """Dependencies of one watch, with the outcomes that they are to observe."""

    watch: Watch
    ids: Sequence[int]
    outcomes: list[TaskOutcome] | None  # None if they must be read.


class UserWork:
    """Collects what has happened to one user's dependents, and works it off in `steps`."""

    def __init__(self, context: Context, owner_id: int) -> None:
        self._context = context
        self._rows = RowStore()
        self.singletons = Singletons(owner_id)
        self.unevaluated_ids: set[int] = set()  # Blocked jobs, not judged since they were loaded.
        self._to_read: dict[int, None] = {}  # An ordered set of job ids, as is `_to_describe`.
        self._due_watches: deque[Watch] = deque()
        self._to_evaluate: dict[int, list[IndexSet]] = {}  # The tasks to judge, by job.
        self._to_describe: dict[int, None] = {}  # Only their wait reasons may have changed.
        self._to_remove: deque[Dependent] = deque()

    @property
    def is_due(self) -> bool:
        """Whether any work waits for `steps`."""
        return self._has_urgent_work or bool(self._to_describe or self._to_remove)

    @property
    def _has_urgent_work(self) -> bool:
        due_names = self.singletons.due_names
        return bool(self._to_read or self._due_watches or due_names or self._to_evaluate)

    # Taking in

    def on_loaded(self, job_id: int) -> None:
        """Have a blocked job's dependencies read as far as they are new, and the job judged."""
        self._to_read[job_id] = None
        self.unevaluated_ids.add(job_id)

    def on_outcome(self, watch: Watch, outcome: TaskOutcome | None) -> None:
        """Have a watch's dependencies observe an outcome or, for None, read their target again."""
        if watch.outcomes == []:
            self._due_watches.append(watch)
        if outcome is None:
            watch.outcomes = None
        elif watch.outcomes is not None:
            watch.outcomes.append(outcome)

    def forget(self, job_id: int) -> None:
        """Stop following the dependencies of a job that is no longer blocked."""
        self._to_read.pop(job_id, None)
        self.unevaluated_ids.discard(job_id)
        self._discard_dependent(job_id)

    def _discard_dependent(self, job_id: int) -> None:
        self.singletons.remove(job_id)
        self._rows.forget(job_id)
        dependent = self._context.index.dependents.pop(job_id, None)
        if dependent and dependent.ids:
            self._to_remove.append(dependent)

    # Working off

    def steps(self) -> Steps:
        """Do all the work, including any that comes meanwhile."""
        while self.is_due:
            yield from self._remove_dependents()
            yield from self._read_dependencies()
            yield from self._update_due_watches()
            yield from self._release_singletons()
            yield from self._evaluate_jobs()
            if not self._has_urgent_work:  # In a burst of ends, each reason is then written once.
                yield from self._describe_jobs()

    def _remove_dependents(self) -> Steps:
        for _ in range(len(self._to_remove)):
            dependent = self._to_remove.popleft()
            while ids := dependent.ids[-ROWS_PER_STEP:]:
                for dependency_id in reversed(ids):
                    self._context.index.remove(dependent, dependency_id)
                yield 1 + len(ids) // 10

    def _read_dependencies(self) -> Steps:
        """Read the new dependencies of the next few jobs that have been loaded."""
        jobs = self._context.jobs
        new_ids: list[int] = []
        unread_ids: list[int] = []  # Of the jobs that are known already, or need several steps.
        rows = 0
        job_ids = []
        for job_id in list(islice(self._to_read, JOBS_PER_STEP)):
            if rows >= ROWS_PER_STEP:
                break
            del self._to_read[job_id]
            job_ids.append(job_id)
            dependent = self._dependent_for(jobs[job_id])
            unread = jobs[job_id].dependency_count - dependent.count
            rows += unread
            if not dependent.count and unread < ROWS_PER_STEP:
                new_ids.append(job_id)
            elif unread:
                unread_ids.append(job_id)
        if new_ids:
            yield from self._add(_dependencies_of(new_ids))
        for job_id in unread_ids:
            while known := self._context.index.dependents.get(job_id):
                dependencies = _dependencies_after(job_id, known.last_id, ROWS_PER_STEP)
                yield from self._add(dependencies)
                if len(dependencies) < ROWS_PER_STEP:
                    break
        self._check_dependencies_without_target(job_ids)
        for job_id in job_ids:
            self._to_evaluate[job_id] = [ALL_TASKS]

    def _dependent_for(self, job: Job) -> Dependent:
        dependents = self._context.index.dependents
        if job.id not in dependents or dependents[job.id].version != job.dependency_version:
            self._discard_dependent(job.id)
            dependents[job.id] = Dependent(job)
        return dependents[job.id]

    def _add(self, dependencies: list[Dependency]) -> Steps:
        """Index dependencies, and have them observe what their targets have done so far."""
        index = self._context.index
        new_ids: dict[Watch, list[int]] = {}
        for dependency in dependencies:
            with handling(dependency.job_id):
                if watch := index.add(index.dependents[dependency.job_id], dependency):
                    new_ids.setdefault(watch, []).append(dependency.pk)
                    if (
                        watch.outcomes
                    ):  # They may be from before a requeue, and so not for this one.
                        watch.outcomes = None
        yield QUERY_COST + len(dependencies)
        yield from self._update([_Update(watch, ids, None) for watch, ids in new_ids.items()])

    def _check_dependencies_without_target(self, job_ids: list[int]) -> None:
        """Settle each `on:COUNT` that has its mirrored dependencies, and queue each `singleton`."""
        dependents = self._context.index.dependents
        known = (dependents[job_id] for job_id in job_ids if job_id in dependents)
        met = []
        for dependency in with_ids([pk for each in known for pk in each.ids_without_target]):
            if dependency.kind == "singleton":
                self.singletons.add(self._context.jobs[dependency.job_id])
            elif dependents[dependency.job_id].mirrored_count >= dependency.count:
                met.append(dependency)
        self._settle_as_met(met)

    def _release_singletons(self) -> Steps:
        for name in list(islice(self.singletons.due_names, JOBS_PER_STEP)):
            if job_id := self.singletons.release(self._context.changes, name):
                ids = self._context.index.dependents[job_id].ids_without_target
                self._settle_as_met([each for each in with_ids([*ids]) if each.kind != "on"])
            yield 3 * QUERY_COST if job_id else QUERY_COST

    def _settle_as_met(self, dependencies: list[Dependency]) -> None:
        for dependency in dependencies:
            old = rules.effect_of(dependency)
            dependency.unsettled = rules.NO_TASKS
            self._on_changed(dependency, old, ALL_TASKS)
        write(dependencies)

    def _update_due_watches(self) -> Steps:
        updates: list[_Update] = []
        rows = 0
        while self._due_watches and rows < ROWS_PER_STEP:
            watch = self._due_watches.popleft()
            outcomes, watch.outcomes = watch.outcomes, []
            rows += len(watch.ids) or 1
            if watch.ids:
                updates.append(_Update(watch, watch.ids[:], outcomes and rules.merge(outcomes)))
        if rows:
            yield len(updates)
        yield from self._update(updates)

    def _update(self, updates: list[_Update]) -> Steps:
        """Have dependencies observe outcomes, in steps that each read and write their rows once."""
        read: Mapping[int, list[TaskOutcome]] = {}
        if unknown := [update for update in updates if update.outcomes is None]:
            target_ids = {update.watch.target_id for update in unknown}
            first_id = min(update.ids[0] for update in unknown)
            read = yield from self._context.targets.read(target_ids, first_id)
        step: dict[int, tuple[Watch, list[TaskOutcome]]] = {}
        cost = 0
        for watch, ids, outcomes in updates:
            for portion in _in_portions(
                outcomes or _relevant(watch, read.get(watch.target_id, []))
            ):
                ranges = watch.ranges + sum(len(outcome.indices.ranges) for outcome in portion)
                for dependency_id in ids:
                    step.setdefault(dependency_id, (watch, []))[1].extend(portion)
                    cost += UPDATE_COST + ranges // RANGES_PER_COST
                    if cost >= ROWS_PER_STEP:
                        self._observe(step)
                        yield 2 * QUERY_COST + cost
                        step, cost = {}, 0
        if step:
            self._observe(step)
            yield 2 * QUERY_COST + cost

    def _observe(self, outcomes_by_id: dict[int, tuple[Watch, list[TaskOutcome]]]) -> None:
        changed = []
        for dependency in self._rows.read([*outcomes_by_id]):
            dependent = self._context.index.dependents.get(dependency.job_id)
            if not (dependent and dependent.awaits(dependency.pk)):
                continue
            watch, outcomes = outcomes_by_id[dependency.pk]
            with handling(dependency.job_id):
                old, old_status = rules.effect_of(dependency), rules.status(dependency)
                if settled := rules.observe(dependency, outcomes):
                    self._on_changed(dependency, old, settled)
                    watch.ranges = max(watch.ranges, count_ranges(dependency))
                    changed.append((dependency, old_status))
        self._rows.save(changed)
        self._apply_delays([each for each, _ in changed if each.count and not each.unsettled])

    def _on_changed(self, dependency: Dependency, old: rules.Effect, settled: IndexSet) -> None:
        job_id = dependency.job_id
        dependent = self._context.index.dependents[job_id]
        if dependent.tally.replace(old, dependency):
            tasks = settled if dependency.task_by_task else ALL_TASKS
            self._to_evaluate.setdefault(job_id, []).append(tasks)
        if not dependency.unsettled:
            if dependency.pk == dependent.ids[0]:
                self._to_describe[job_id] = None
            self._context.index.remove(dependent, dependency.pk)

    def _apply_delays(self, dependencies: list[Dependency]) -> None:
        """Defer the jobs whose `after:ID+TIME` has just been met."""
        changes = self._context.changes
        starts = dict(_start_times([each.target_id for each in dependencies if each.target_id]))
        for dependency in dependencies:
            with handling(dependency.job_id):
                job = self._context.jobs[dependency.job_id]
                started_at = starts.get(dependency.target_id or 0) or changes.now
                rules.defer_after_start(job, started_at, dependency.count)
                changes.mark_dirty(job)

    def _evaluate_jobs(self) -> Steps:
        to_evaluate, self._to_evaluate = self._to_evaluate, {}
        for job_id, parts in to_evaluate.items():
            for tasks in [ALL_TASKS] if ALL_TASKS in parts else dict.fromkeys(parts):
                yield self._evaluate(job_id, tasks)

    def _evaluate(self, job_id: int, tasks: IndexSet) -> int:
        """Judge some tasks of a job, and return the cost."""
        dependent = self._current_dependent(job_id)
        if not dependent:
            return 1
        job, changes = self._context.jobs[job_id], self._context.changes
        with handling(job_id):
            unblocking.apply_verdict(changes, job, dependent.tally, tasks)
            self.unevaluated_ids.discard(job_id)
            if job.shape.immediate:
                changes.mark_dirty(job)  # So that the pass cancels it unless it starts.
        if unblocking.is_blocked(job):
            self._to_describe[job_id] = None
        else:
            self.forget(job_id)
            self._to_describe.pop(job_id, None)
        return _cost_of(job, changes) + len(tasks.ranges) // RANGES_PER_COST

    def _describe_jobs(self) -> Steps:
        job_ids = list(islice(self._to_describe, JOBS_PER_STEP))
        first_ids: list[int] = []
        for job_id in job_ids:
            del self._to_describe[job_id]
            if dependent := self._current_dependent(job_id):
                first_ids += dependent.ids[:1]
        for job_id, kind, target_id in _kinds_and_targets(first_ids):
            if self._current_dependent(job_id):
                job, changes = self._context.jobs[job_id], self._context.changes
                with handling(job_id):
                    unblocking.set_wait_reason(changes, job, kind, target_id)
                yield _cost_of(job, changes)

    def _current_dependent(self, job_id: int) -> Dependent | None:
        """Return what is known of a job's dependencies, unless they may have changed since."""
        return None if job_id in self._to_read else self._context.index.dependents.get(job_id)


def _relevant(watch: Watch, outcomes: list[TaskOutcome]) -> list[TaskOutcome]:
    """Return what may settle the watch's dependencies, so that none is read for nothing."""
    outcomes = [each for each in outcomes if watch.for_start or each.state not in rules.STARTED]
    if watch.index is None:
        return outcomes
    task = IndexSet.of(watch.index)
    return [each._replace(indices=task) for each in outcomes if watch.index in each.indices]


def _in_portions(outcomes: list[TaskOutcome]) -> Iterator[list[TaskOutcome]]:
    """Yield the outcomes in their order, in portions that one step can observe."""
    if any(len(each.indices.ranges) > RANGES_PER_STEP for each in outcomes):
        for outcome in outcomes:
            for part in outcome.indices.in_parts(RANGES_PER_STEP):
                yield [outcome._replace(indices=part)]
    elif outcomes:
        yield outcomes


def _cost_of(job: Job, changes: JobChangeSet) -> int:
    """Return the cost of looking through a job's rows, and of saving the job if it has changed."""
    return (JOB_COST if job.id in changes.jobs else 1) + len(job.live_tasks) // ROWS_PER_COST


@prepared
def _dependencies_of(job_ids: list[int]) -> QuerySet[Dependency]:
    return Dependency.objects.filter(job__in=job_ids).order_by("job", "id")


def _dependencies_after(job_id: int, last_id: int, limit: int) -> list[Dependency]:
    return list(Dependency.objects.filter(job=job_id, id__gt=last_id).order_by("id")[:limit])


@prepared
def _kinds_and_targets(ids: list[int]) -> QuerySet[Dependency, tuple[int, str, int | None]]:
    return Dependency.objects.filter(id__in=ids).order_by("id").values_list("job", "kind", "target")


@prepared
def _start_times(job_ids: list[int]) -> QuerySet[Job, tuple[int, datetime | None]]:
    return Job.objects.filter(id__in=job_ids).values_list("id", "started_at")
