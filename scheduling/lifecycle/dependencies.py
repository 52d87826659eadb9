"""Finding the jobs that a request's conditions name, and storing its dependencies.

`prepare` does the searching, and needs no lock. `record` then only writes. dependency_rules.py says
when a dependency is met.
"""

import dataclasses
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from django.db.models import Max

from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Condition
from scheduling.core.name_patterns import WILDCARD
from scheduling.core.states import WAITING
from scheduling.db.bulk_insert import insert_values
from scheduling.indices import IndexSet
from scheduling.lifecycle import dependency_graph, loading, lookup
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.lifecycle.dependency_rules import ONLY_TASK
from scheduling.models import Dependency, Job

# These bound one request, which is stored in one hold of the scheduler lock.
MAX_DEPENDENCIES = 20_000  # After names have been replaced by the jobs that have them.
MAX_MIRRORED = 200  # Each of them changes another job.
MAX_INDEX_CHARACTERS = 4_000_000  # In the lists of the awaited tasks.
MAX_NAME_COMPARISONS = 2_000_000
_IDS_PER_QUERY = 10_000
_CYCLE = "the jobs would wait for each other for ever"


class NewDependency(NamedTuple):
    """The columns of a dependency that has yet to be stored, without the id of its job."""

    kind: str
    target_id: int | None
    task_by_task: bool
    alternative: bool
    needs_run: bool
    count: int  # type: ignore[assignment]  # The column has the name of a tuple's method.
    awaited: str

    def to_model(self) -> Dependency:
        awaited = IndexSet.parse(self.awaited)
        return Dependency(**self._asdict() | {"awaited": awaited, "unsettled": awaited})


_COLUMNS = (*NewDependency._fields, "unsettled", "contrary", "mirrored", "job_id")
_Row = tuple[object, ...]  # The values of those columns.


class _CycleSearch(NamedTuple):
    """The jobs that a job would wait for, directly or not, when this dependency was the latest."""

    reached: set[int]
    last_dependency_id: int


class Prepared(NamedTuple):
    """The dependencies that one job asks for."""

    own: list[NewDependency]
    mirrored: list[tuple[int, Condition]]  # Each with the id of the job that is to wait.
    cycle_search: _CycleSearch | None  # None if no cycle can arise.


class Resolver:
    """Looks up the targets of one request, and refuses it once it passes a limit.

    The request may have several jobs, all of one owner.
    """

    def __init__(self, owner_id: int) -> None:
        self._owner_id = owner_id
        self._dependencies = self._mirrored = self._characters = self._comparisons = 0

    def prepare(self, job: Job, conditions: Sequence[Condition]) -> Prepared:
        """Find what the conditions refer to. A new job has no id yet."""
        own: list[NewDependency] = []
        mirrored: list[tuple[int, Condition]] = []
        for condition, target_id, awaited in self._targets(job, conditions):
            if condition.mirrored and target_id:
                mirrored.append((target_id, condition))
                self._mirrored += 1
                self._characters += len(job.array)
            else:
                own.append(_new_dependency(job, condition, target_id, awaited))
                self._characters += len(own[-1].awaited)
            self._check_limits()
        # Nothing waits for a new job, unless the job asks for that.
        cycle_search = _search_from(job, own) if mirrored or (job.id and own) else None
        return Prepared(own, mirrored, cycle_search)

    def _check_limits(self) -> None:
        for amount, limit, what in (
            (self._dependencies, MAX_DEPENDENCIES, "dependencies, counting each job of a name"),
            (self._mirrored, MAX_MIRRORED, "dependencies of the kinds `before`"),
            (self._characters, MAX_INDEX_CHARACTERS, "characters in the indices that it awaits"),
            (self._comparisons, MAX_NAME_COMPARISONS, "comparisons of patterns with jobs' names"),
        ):
            if amount > limit:
                raise RequestError(ErrorCode.TOO_BIG, f"one request may have {limit:,} {what}")

    def _targets(
        self, job: Job, conditions: Sequence[Condition]
    ) -> Iterator[tuple[Condition, int | None, str]]:
        """Yield each condition with each job that it names, and that job's indices as text."""
        named = [*_targets_by_id(conditions), *self._targets_by_name(job, conditions)]
        named = _without_repeats(named)
        self._dependencies += len(named)
        self._check_limits()
        for start in range(0, len(named), _IDS_PER_QUERY):
            part = named[start : start + _IDS_PER_QUERY]
            arrays = dict(lookup.arrays_of([each.job_id for _, each in part if not each.indices]))
            for condition, (job_id, indices) in part:
                yield condition, job_id, str(indices) if indices else arrays[job_id]
        # Of several `on`, the highest count includes the others.
        without_target = (each for each in conditions if not (each.job or each.name))
        by_kind = {each.kind: each for each in sorted(without_target, key=lambda each: each.count)}
        for condition in by_kind.values():
            yield condition, None, ""

    def _targets_by_name(
        self, job: Job, conditions: Sequence[Condition]
    ) -> Iterator[tuple[Condition, lookup.Selection]]:
        """A name is a pattern, which is matched against the owner's other unfinished jobs."""
        matches: dict[tuple[int, Condition], None] = {}
        for condition in dict.fromkeys(each for each in conditions if each.name):
            unnamed = dataclasses.replace(condition, name="")
            for other_id in self._ids_matching(condition.name):
                if other_id != job.id:
                    matches[other_id, unnamed] = None
            self._check_limits()
            if len(matches) > MAX_DEPENDENCIES:
                break  # The request will be refused.
        for other_id, condition in sorted(matches, key=lambda match: match[0]):
            yield condition, lookup.Selection(other_id)

    def _ids_matching(self, pattern: str) -> list[int]:
        """Compare the pattern only with the names that begin as it does."""
        prefix = WILDCARD.split(pattern, maxsplit=1)[0]
        if prefix == pattern:
            jobs = lookup.unfinished_jobs().filter(owner=self._owner_id, name=pattern)
            return list(jobs.values_list("id", flat=True)[: MAX_DEPENDENCIES + 2])
        names = self._sorted_names
        ids: list[int] = []
        position = bisect_left(names, prefix)
        while position < len(names) and names[position].startswith(prefix):
            if fnmatchcase(names[position], pattern):
                ids += self._ids_by_name[names[position]]
            position += 1
            self._comparisons += 1
        self._comparisons += len(ids)
        return ids

    @cached_property
    def _ids_by_name(self) -> dict[str, list[int]]:
        ids = defaultdict(list)
        jobs = lookup.unfinished_jobs().filter(owner=self._owner_id)
        for job_id, name in jobs.values_list("id", "name").iterator():
            ids[name].append(job_id)
        return ids

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._ids_by_name)


def prepare(job: Job, conditions: Sequence[Condition]) -> Prepared:
    """Prepare the dependencies of a request that has only this job."""
    return Resolver(job.owner_id).prepare(job, conditions)


def _targets_by_id(conditions: Sequence[Condition]) -> Iterator[tuple[Condition, lookup.Selection]]:
    with_refs = [(condition, condition.job) for condition in conditions if condition.job]
    selections = lookup.find_all([ref for _, ref in with_refs])
    components = lookup.components_among(each.job_id for each in selections if each)
    for (condition, ref), selection in zip(with_refs, selections, strict=True):
        if selection is None:
            message = f"the job depends on {ref.text}, but there is no such job"
            raise RequestError(ErrorCode.UNKNOWN_JOB, message, ref.text)
        # A heterogeneous job has the outcome of its first component, but the others end later.
        leader_id, *later_ids = components.get(selection.job_id, [selection.job_id])
        yield condition, selection._replace(job_id=leader_id)
        if condition.kind != "after" and not (condition.alternative or condition.mirrored):
            yield from ((Condition("afterany"), lookup.Selection(each)) for each in later_ids)


def _without_repeats(
    named: list[tuple[Condition, lookup.Selection]],
) -> list[tuple[Condition, lookup.Selection]]:
    """Keep the first of the conditions that ask the same of the same tasks."""
    unique: dict[object, tuple[Condition, lookup.Selection]] = {}
    for each, selection in named:
        tasks = selection.indices and selection.indices.ranges
        asked = (each.kind, each.task_by_task, each.mirrored, each.count)
        unique.setdefault((selection.job_id, tasks, asked), (each, selection))
    return list(unique.values())


def _new_dependency(
    job: Job, condition: Condition, target_id: int | None, awaited: str
) -> NewDependency:
    """`awaited` has the target's indices, and is empty unless the target is an array."""
    # Between jobs that are not both arrays, "task by task" can only mean the whole job.
    by_task = bool(condition.task_by_task and job.array and awaited)
    if by_task:
        awaited = str(IndexSet.parse(awaited) & job.spec.indices)
    return NewDependency(
        condition.kind,
        target_id,
        by_task,
        condition.alternative,
        condition.needs_run,
        condition.count,
        awaited if awaited or by_task else str(ONLY_TASK),
    )


def record(changes: JobChangeSet, jobs: Iterable[tuple[Job, Prepared]]) -> None:
    """Add the dependencies that these jobs ask for.

    The jobs' waiting tasks are blocked until the loop has evaluated the dependencies.
    """
    rows: list[_Row] = []
    for job, prepared in jobs:
        if prepared.cycle_search:  # It must see the dependencies of the jobs before this one.
            insert_values(Dependency, _COLUMNS, rows)
            rows = []
        _check_for_cycle(job, prepared)
        rows += (_row(job, each, mirrored=False) for each in prepared.own)
        job.dependency_count += len(prepared.own)
        rows += _mirrored_rows(changes, job, prepared)
        changes.mark_dirty(job)
        _set_blocked(changes, job, blocked=job.dependency_count > 0)
    insert_values(Dependency, _COLUMNS, rows)


def replace(changes: JobChangeSet, job: Job, prepared: Prepared) -> None:
    """Replace a job's dependencies, except those that other jobs have put on it."""
    deleted, _ = job.dependencies.filter(mirrored=False).delete()
    job.dependency_count -= deleted
    job.dependency_version += 1
    record(changes, [(job, prepared)])


def _row(job: Job, new: NewDependency, *, mirrored: bool) -> _Row:
    return (*new, new.awaited, "", mirrored, job.id)


def _mirrored_rows(changes: JobChangeSet, job: Job, prepared: Prepared) -> Iterator[_Row]:
    """Make other jobs wait for this one, and yield their new dependencies."""
    unloaded_ids = {each for each, _ in prepared.mirrored if each not in changes.jobs}
    loaded = {each.id: each for each in loading.by_ids(unloaded_ids)}
    for dependent_id, condition in prepared.mirrored:
        dependent = changes.jobs.get(dependent_id) or loaded[dependent_id]
        _make_wait(changes, dependent, job)
        new = _new_dependency(dependent, condition, job.id, job.array)
        yield _row(dependent, new, mirrored=True)


def _make_wait(changes: JobChangeSet, dependent: Job, job: Job) -> None:
    """Check that a job may be given a mirrored dependency on `job`, and block it."""
    if not dependent.is_open_to(job.owner):
        message = f"job {dependent.id} is not yours"
        raise RequestError(ErrorCode.PERMISSION, message, str(dependent.id))
    tasks = dependent.live_tasks
    if dependent.started_at or not tasks or any(task.runs for task in tasks):
        message = f"job {dependent.id} has already started or ended, so it cannot be made to wait"
        raise RequestError(ErrorCode.DEPENDENCY, message)
    dependent.dependency_count += 1
    changes.add_event(dependent, "altered", f"Made to wait for job {job.id}")
    _set_blocked(changes, dependent, blocked=True)


def _search_from(job: Job, own: list[NewDependency]) -> _CycleSearch:
    """Find all that a job would wait for, with these dependencies and those put on it by others."""
    last_id = _last_dependency_id()
    target_ids = {each.target_id for each in own if each.target_id}
    if any(each.kind == "singleton" for each in own):
        target_ids |= _earlier_namesakes(job.owner_id, job.name, job.id or lookup.next_job_id())
    if job.id:
        mirrored = Dependency.objects.filter(job=job.id, mirrored=True)
        target_ids.update(mirrored.values_list("target", flat=True))
    return _CycleSearch(_awaited_by(target_ids), last_id)


def _check_for_cycle(job: Job, prepared: Prepared) -> None:
    """Refuse a job that would wait for itself, or for one that it makes wait.

    The search was made without the lock, so it goes on along any dependency that has come since.
    """
    dependent_ids = {dependent_id for dependent_id, _ in prepared.mirrored}
    reached: set[int] = set()
    if search := prepared.cycle_search:
        reached = search.reached
        since = Dependency.objects.filter(id__gt=search.last_dependency_id).exclude(target=None)
        links = since.values_list("job", "target")
        while reached and (new_ids := {to for start, to in links if start in reached} - reached):
            reached |= _awaited_by(new_ids)
    if job.id in dependent_ids or not reached.isdisjoint({job.id, *dependent_ids}):
        raise RequestError(ErrorCode.DEPENDENCY, _CYCLE)


def check_new_name(job: Job, name: str, prepared: Prepared | None) -> None:
    """Refuse a name by which the job and a `singleton` would wait for each other.

    `prepared` has the dependencies that replace the job's own in the same request, if any do.
    """
    if not (job.dependency_count or prepared):
        return
    new = prepared.own if prepared else []
    kept = job.dependencies.filter(mirrored=True) if prepared else job.dependencies.all()
    singletons = Dependency.objects.filter(kind="singleton", unsettled=ONLY_TASK)
    later = singletons.filter(job__owner=job.owner_id, job__name=name, job__gt=job.id)
    dependent_ids = set(later.values_list("job", flat=True))
    target_ids = {each.target_id for each in new} | set(kept.values_list("target", flat=True))
    if any(each.kind == "singleton" for each in new) or (singletons & kept).exists():
        target_ids |= _earlier_namesakes(job.owner_id, name, job.id)
    elif not dependent_ids:
        return
    if not _awaited_by(set(filter(None, target_ids))).isdisjoint({job.id, *dependent_ids}):
        raise RequestError(ErrorCode.DEPENDENCY, _CYCLE)


def _awaited_by(job_ids: Collection[int]) -> set[int]:
    """Return these jobs and all that they wait for. A `singleton` waits for earlier namesakes."""
    reached: set[int] = set()
    while job_ids:
        awaited = dependency_graph.awaited_by_unfinished(job_ids)
        reached.update(job_ids, awaited.values_list("id", flat=True))
        singletons = Dependency.objects.filter(
            job__in=awaited, kind="singleton", unsettled=ONLY_TASK
        )
        by_name = singletons.values_list("job__owner", "job__name").annotate(Max("job"))
        job_ids = set().union(*(_earlier_namesakes(*row) for row in by_name)) - reached
    return reached


def _earlier_namesakes(owner_id: int, name: str, job_id: int) -> set[int]:
    jobs = lookup.unfinished_jobs().filter(owner=owner_id, name=name, id__lt=job_id)
    return set(jobs.values_list("id", flat=True))


def _last_dependency_id() -> int:
    """Dependencies are stored under the lock, so any that is committed later has a higher id."""
    return int(Dependency.objects.aggregate(last=Max("id", default=0))["last"])


def _set_blocked(changes: JobChangeSet, job: Job, *, blocked: bool) -> None:
    for task in job.live_tasks:
        if task.state in WAITING:
            task.blocked = blocked
            task.cause = task.message = ""
            changes.set_waiting_state(task)
