"""Light stand-ins for waiting jobs, so that a table of a long backlog builds no model for a row.

Only a job that is no array and has never run gets one: it has a single task and no attempt. They
answer to the names of `Job` and `Task`, so what a column means is written once, for both.

The database hands over jobs that wait alike as one row, a crowd.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, cast

from django.db.models import Aggregate, FilteredRelation, Q, QuerySet, TextField

from scheduling.core.jobspec import JobSpec
from scheduling.core.states import WAITING
from scheduling.indices import IndexSet
from scheduling.models import Job, Task

_STANDING = (
    *("task__state", "task__holds", "task__blocked", "task__cause", "task__message"),
    *("queue_id", "queue_choices", "wait_code", "wait_reason"),
    *("account", "ncpus", "node_count", "walltime_seconds"),
)


class Columns:
    """The jobs' other columns. Each is read when it is first wanted, for all of them at once."""

    def __init__(self, jobs: QuerySet[Job]) -> None:
        self._column = cache(lambda name: dict(jobs.values_list("id", name)))
        self.parse = cache(lambda text: Job(spec_json=text).spec)

    def value(self, name: str, job_id: int) -> Any:
        if job_id not in (column := self._column(name)):  # It has left the list meanwhile.
            column.update(Job.objects.filter(id=job_id).values_list("id", name))
        return column[job_id]


@dataclass(eq=False)
class SharedColumns:
    """Whose jobs they are, how large, and where and why they wait. A crowd has one."""

    columns: Columns
    state: str
    holds: str
    blocked: bool
    cause: str
    message: str
    queue_id: int
    queue_choices: str
    wait_code: str
    wait_reason: str
    account: str
    ncpus: int
    node_count: int
    walltime_seconds: int | None


def _shared(name: str) -> property:
    return property(attrgetter(f"standing.{name}"))


class PendingJobRow:
    array, array_limit, ended_at = "", None, None
    queue_id, queue_choices, wait_code, wait_reason = map(_shared, _STANDING[5:9])
    account, ncpus, node_count, walltime_seconds = map(_shared, _STANDING[9:])

    def __init__(self, job_id: int, name: str, standing: SharedColumns) -> None:
        self.id, self.name, self.standing = job_id, name, standing

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := self.standing.columns.value(name, self.id))
        return value

    @cached_property
    def spec(self) -> JobSpec:
        columns = self.standing.columns
        return columns.parse(columns.value("spec_json", self.id))

    shape = property(attrgetter("spec"))
    age = Job.age

    @property
    def live_tasks(self) -> list["PendingTaskRow"]:
        return [PendingTaskRow(self, self.id, self.standing)]

    @property
    def dependencies(self) -> Any:
        return Job(id=self.id).dependencies


@dataclass
class PendingTaskRow:
    # Not `slots=True`, which from Python 3.13 on fails on a property that is no Python function.
    __slots__ = ("job", "job_id", "standing")

    job: PendingJobRow
    job_id: int
    standing: SharedColumns

    indices, first_index, index, number = IndexSet.of(0), 0, None, None
    runs, attempt, ended_at, is_finished = 0, None, None, False
    state, holds, blocked = _shared("state"), _shared("holds"), _shared("blocked")
    cause, message = _shared("cause"), _shared("message")

    @property
    def request(self) -> PendingJobRow:
        return self.job


@dataclass(slots=True)
class JobGroup(PendingTaskRow):
    """One of the jobs, which stands for them all."""

    ids: list[int]
    names: list[str]


class _Listed(Aggregate):
    """As JSON. Those of one query list their rows in the same order."""

    function, template = "json_agg", "CAST(%(function)s(%(expressions)s) AS text)"
    output_field = TextField()

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        return self.as_sql(compiler, connection, function="json_group_array", **extra)


def read(jobs: QuerySet[Job]) -> tuple[list[Task], list[int]]:
    """The crowds of the jobs that can have a brief, and the ids of the other jobs."""
    columns = Columns(jobs)
    crowds, others = [], []
    # Every job comes once. One that can have no brief comes without a task, and so has no state.
    single = FilteredRelation("tasks", condition=Q(array="", tasks__ended_at=None, tasks__runs=0))
    rows = jobs.alias(task=single).order_by().values_list(*_STANDING)
    for *shared, id_list, name_list in rows.annotate(ids=_Listed("id"), names=_Listed("name")):
        ids, standing = json.loads(id_list), SharedColumns(columns, *shared)
        if standing.state in WAITING:
            names = json.loads(name_list)
            crowds.append(
                JobGroup(PendingJobRow(ids[0], names[0], standing), ids[0], standing, ids, names)
            )
        else:
            others += ids
    return cast(list[Task], crowds), others


def members(task: Task) -> list[Task]:
    """Of a crowd. Any other task is its only one."""
    if not isinstance(crowd := cast(object, task), JobGroup):
        return [task]
    standing, jobs = crowd.standing, zip(crowd.ids, crowd.names, strict=True)
    return cast(
        list[Task],
        [PendingTaskRow(PendingJobRow(i, name, standing), i, standing) for i, name in jobs],
    )


def spread(tasks: Iterable[Task]) -> list[Task]:
    """With each crowd's members in its place, and in order of job."""
    return sorted((member for task in tasks for member in members(task)), key=attrgetter("job_id"))
