"""Light stand-ins for waiting jobs, so that a table of a long backlog builds no model for a row.

Only a job that is no array and has never run gets one: it has a single task and no attempt. They
answer to the names of `Job` and `Task`, so what a column means is written once, for both.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, cast

from django.db.models import FilteredRelation, Q, QuerySet

from scheduling.dialects.spec import JobSpec
from scheduling.indices import IndexSet
from scheduling.models import Job, Task
from scheduling.states import WAITING

_OWN = ("id", "name", "account", "ncpus", "node_count", "walltime_seconds")
_STANDING = (
    *("task__state", "task__holds", "task__blocked", "task__cause", "task__message"),
    *("queue_id", "queue_choices", "wait_code", "wait_reason"),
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
class Standing:
    """Where jobs wait, and why. All those that agree in this share one."""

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


def _shared(name: str) -> property:
    return property(attrgetter(f"standing.{name}"))


class JobBrief:
    array, array_limit, ended_at = "", None, None
    queue_id, queue_choices, wait_code, wait_reason = map(_shared, _STANDING[5:])

    def __init__(self, own: tuple[Any, ...], standing: Standing) -> None:
        self.id, self.name, self.account, self.ncpus, self.node_count, self.walltime_seconds = own
        self.standing = standing

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := self.standing.columns.value(name, self.id))
        return value

    @cached_property
    def spec(self) -> JobSpec:
        columns = self.standing.columns
        return columns.parse(columns.value("spec_json", self.id))

    shape = property(attrgetter("spec"))

    @property
    def live(self) -> list["TaskBrief"]:
        return [TaskBrief(self, self.id, self.standing)]

    @property
    def dependencies(self) -> Any:
        return Job(id=self.id).dependencies


@dataclass(slots=True)
class TaskBrief:
    job: JobBrief
    job_id: int
    standing: Standing

    indices, first_index, index, number = IndexSet.of(0), 0, None, None
    runs, attempt, ended_at, is_finished = 0, None, None, False
    state, holds, blocked = _shared("state"), _shared("holds"), _shared("blocked")
    cause, message = _shared("cause"), _shared("message")

    @property
    def request(self) -> JobBrief:
        return self.job


def read(jobs: QuerySet[Job]) -> tuple[list[Task], list[int]]:
    """The task of each job that can have a brief, and the ids of the other jobs."""
    columns = Columns(jobs)
    briefs, others = [], []
    standings: dict[tuple[Any, ...], Standing | None] = {}
    # Every job comes once. One that can have no brief comes without a task, and so has no state.
    single = FilteredRelation("tasks", condition=Q(array="", tasks__ended_at=None, tasks__runs=0))
    rows = jobs.alias(task=single).values_list(*_OWN, *_STANDING)
    split = len(_OWN)
    for row in rows:
        key = row[split:]
        try:
            standing = standings[key]
        except KeyError:
            standing = standings[key] = Standing(columns, *key) if key[0] in WAITING else None
        if standing:
            briefs.append(TaskBrief(JobBrief(row[:split], standing), row[0], standing))
        else:
            others.append(row[0])
    return cast(list[Task], briefs), others


def kind(task: Task) -> object:
    """The same for tasks that are sure to agree in their state, reason and queues."""
    return getattr(task, "standing", None) or id(task)
