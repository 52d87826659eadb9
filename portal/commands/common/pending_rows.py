"""Light rows for waiting jobs, so that listing a long backlog builds no Django model per job.

Only a plain job that has never run gets such a row: it has one task, no attempt and no components.
The database returns these jobs in groups, with one result row for all the jobs that have the same
owner, size, queue and reason to wait. squeue formats the shared columns once for each group.

The row classes use the attribute names of `Job` and `Task`. A listing command therefore writes
each column once, for `ListedJob` or `ListedTask`, and mypy checks it against both classes. For an
attribute that a row lacks, add it here, or call the slower `job_model` or `task_model`.
"""

import json
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, lru_cache
from typing import Any

from django.db.models import Aggregate, F, FilteredRelation, Q, QuerySet, TextField

from scheduling.core.jobspec import JobSpec
from scheduling.core.states import WAITING, State
from scheduling.indices import IndexSet
from scheduling.models import Job, Task
from scheduling.models.jobs import age_at


class _JobLoader:
    """Reads what a group's jobs do not share, when it is first needed and for all jobs at once.

    A job that has left the listing since the groups were read is fetched by itself.
    """

    def __init__(self, jobs: QuerySet[Job]) -> None:
        self._jobs = jobs
        self._column = cache(lambda name: dict(jobs.values_list("id", name)))
        self._parse_spec = cache(lambda text: Job(spec_json=text).spec)

    def value(self, column_name: str, job_id: int) -> Any:
        column = self._column(column_name)
        if job_id not in column:
            column.update(Job.objects.filter(id=job_id).values_list("id", column_name))
        return column[job_id]

    def spec(self, job_id: int) -> JobSpec:
        return self._parse_spec(self.value("spec_json", job_id))

    @cached_property
    def _models(self) -> dict[int, Job]:
        return {job.id: job for job in self._jobs.all()}

    def model(self, job_id: int) -> Job:
        job = self._models.get(job_id) or Job.objects.get(id=job_id)
        # Jobs with the same spec share one parsed copy, which has all that `shape` has.
        job.spec = job.shape = self._parse_spec(job.spec_json)
        return job


@dataclass(eq=False, slots=True)
class PendingJobGroup:
    """Waiting jobs that agree in every field below, apart from their ids and names."""

    loader: _JobLoader
    ids: list[int]
    names: list[str]  # In the same order as `ids`.

    # Columns of the job.
    owner_id: int
    account: str
    queue_id: int
    queue_choices: str
    qos: str
    wait_code: str
    wait_reason: str
    ncpus: int
    node_count: int
    walltime_seconds: int | None

    # Columns of its task.
    task_state: str
    holds: str
    blocked: bool
    cause: str
    message: str

    def first_row(self) -> "PendingTaskRow":
        return PendingTaskRow(PendingJobRow(self.ids[0], self.names[0], self))

    def rows(self) -> list["PendingTaskRow"]:
        jobs = zip(self.ids, self.names, strict=True)
        return [PendingTaskRow(PendingJobRow(job_id, name, self)) for job_id, name in jobs]


class PendingJobRow:
    """The attributes of `Job` that listings show, for one job of a group."""

    array = ""
    array_limit = None
    started_at = None
    ended_at = None

    def __init__(self, job_id: int, name: str, group: PendingJobGroup) -> None:
        self.id = job_id
        self.name = name
        self.group = group
        self.owner_id = group.owner_id
        self.account = group.account
        self.queue_id = group.queue_id
        self.queue_choices = group.queue_choices
        self.qos = group.qos
        self.ncpus = group.ncpus
        self.node_count = group.node_count
        self.walltime_seconds = group.walltime_seconds

    @property
    def slurm_id(self) -> str:
        return str(self.id)

    @property
    def spec(self) -> JobSpec:
        return self.group.loader.spec(self.id)

    @property
    def project_id(self) -> int:
        return int(self.group.loader.value("project_id", self.id))

    def age(self, now: datetime) -> float:
        column = self.group.loader.value
        return age_at(now, column("age_seconds", self.id), column("ageing_since", self.id))

    @property
    def mem_bytes(self) -> int:
        return int(self.group.loader.value("mem_bytes", self.id))

    @property
    def ngpus(self) -> int:
        return int(self.group.loader.value("ngpus", self.id))

    @property
    def submitted_at(self) -> datetime:
        moment: datetime = self.group.loader.value("submitted_at", self.id)
        return moment

    @property
    def not_before(self) -> datetime | None:
        moment: datetime | None = self.group.loader.value("not_before", self.id)
        return moment

    @property
    def live_tasks(self) -> list["PendingTaskRow"]:
        return [PendingTaskRow(self)]


class PendingTaskRow:
    """The attributes of `Task` that listings show, for the only task of a `PendingJobRow`."""

    indices = IndexSet.of(0)
    first_index = 0
    number = None
    runs = 0
    attempt = None
    ended_at = None
    is_finished = False

    def __init__(self, job: PendingJobRow) -> None:
        group = job.group
        self.job = self.request = job
        self.job_id = job.id
        self.state = group.task_state
        self.holds = group.holds
        self.blocked = group.blocked
        self.cause = group.cause


ListedJob = Job | PendingJobRow
ListedTask = Task | PendingTaskRow


class _JsonArray(Aggregate):
    """A group's values as JSON text. All such arrays of one query list the rows in one order."""

    function = "json_agg"
    template = "CAST(%(function)s(%(expressions)s) AS text)"
    output_field = TextField()

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        return self.as_sql(compiler, connection, function="json_group_array", **extra)


def load_groups(jobs: QuerySet[Job]) -> tuple[list[PendingJobGroup], list[int]]:
    """Return the groups of the jobs that can have a light row, and the ids of the other jobs."""
    # The outer join returns every job once. One that gets no light row comes without a task.
    never_run = Q(array="", het_size=0, tasks__ended_at=None, tasks__runs=0)
    with_task = jobs.alias(task=FilteredRelation("tasks", condition=never_run)).order_by()
    results = with_task.values(
        "owner_id",
        "account",
        "queue_id",
        "queue_choices",
        "qos",
        "wait_code",
        "wait_reason",
        "ncpus",
        "node_count",
        "walltime_seconds",
        task_state=F("task__state"),
        holds=F("task__holds"),
        blocked=F("task__blocked"),
        cause=F("task__cause"),
        message=F("task__message"),
    ).annotate(ids=_JsonArray("id"), names=_JsonArray("name"))

    loader = _JobLoader(jobs)
    groups = []
    other_ids = []
    for result in results:
        columns: dict[str, Any] = dict(result)
        ids = json.loads(columns.pop("ids"))
        names = json.loads(columns.pop("names"))
        group = PendingJobGroup(loader, ids, names, **columns)
        if group.task_state in WAITING:
            groups.append(group)
        else:
            other_ids += group.ids
    return groups, other_ids


def job_model(job: ListedJob) -> Job:
    """Return the whole `Job`. The first call for a light row reads all jobs of its chunk."""
    return job.group.loader.model(job.id) if isinstance(job, PendingJobRow) else job


def task_model(task: ListedTask) -> Task:
    """Return the task as a `Task` with its whole `Job`. For a light row it is an unsaved copy."""
    if not isinstance(task, PendingTaskRow):
        return task
    return Task(
        job=job_model(task.job),
        indices=task.indices,
        first_index=task.first_index,
        state=task.state,
        holds=task.holds,
        blocked=task.blocked,
        cause=task.cause,
        message=task.job.group.message,
    )


def status_model(task: ListedTask) -> Task:
    """Return a `Task` that holds only who owns the job and why it waits.

    This is much cheaper than `task_model`, because light rows that agree in those share one.
    """
    if not isinstance(task, PendingTaskRow):
        return task
    group = task.job.group
    return _status_model(
        group.owner_id,
        group.wait_code,
        group.wait_reason,
        task.job.not_before if task.state == State.DEFERRED else None,
        state=task.state,
        holds=task.holds,
        cause=task.cause,
        message=group.message,
    )


@lru_cache(maxsize=256)
def _status_model(
    owner_id: int, wait_code: str, wait_reason: str, not_before: datetime | None, **task_fields: str
) -> Task:
    job = Job(
        owner_id=owner_id, wait_code=wait_code, wait_reason=wait_reason, not_before=not_before
    )
    return Task(job=job, **task_fields)
