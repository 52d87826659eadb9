"""Reading jobs and nodes for the commands that list them."""

import grp
import pwd
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache

from django.contrib.auth.models import User
from django.db.models import QuerySet

from nodes.agent.util import accounts
from nodes.models import Node
from portal.commands.common import pending_rows
from scheduling import privacy
from scheduling.cluster import occupancy
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import printable
from scheduling.core.states import State
from scheduling.dialects import job_environment
from scheduling.execution.launch_requests import run_context
from scheduling.indices import IndexSet
from scheduling.lifecycle import loading, task_reasons
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Attempt, Job, Site, Task
from scheduling.planner.limits import Reason
from scheduling.reports.estimates import StartEstimate, StartEstimator

_MAX_IDS_PER_QUERY = 10_000  # Ids in one query.
_ATTEMPT_COLUMNS = (
    *("placement", "queue", "ncpus", "dispatched_at"),
    *("task__indices", "task__state", "task__holds", "task__blocked"),
    *("job__array", "job__name", "job__account"),
)


def load_tasks(jobs: QuerySet[Job], *, finished_too: bool = False) -> list[Task]:
    """In order of job and index, each with its job (and that job's `live`) and its attempt."""
    found = {job.id: job for job in jobs.order_by("id")}
    rows = loading.tasks_of(found, jobs, **({} if finished_too else {"ended_at": None}))
    for job in found.values():
        job.live_tasks = []
    for task in rows:
        if not task.is_finished:
            task.job.live_tasks.append(task)
    return rows


def load_table_rows(jobs: QuerySet[Job], *, finished_too: bool = False) -> list[Task]:
    """As `load_tasks`, for a table: see pending_rows.py."""
    return pending_rows.spread(grouped_pending_jobs(jobs, finished_too=finished_too))


def grouped_pending_jobs(jobs: QuerySet[Job], *, finished_too: bool = False) -> list[Task]:
    """As `load_table_rows`, with one row for jobs that wait alike."""
    rows, others = pending_rows.read(jobs)
    for start in range(0, len(others), _MAX_IDS_PER_QUERY):
        some = Job.objects.filter(id__in=others[start : start + _MAX_IDS_PER_QUERY])
        rows += load_tasks(some, finished_too=finished_too)
    return rows


def with_indices(task: Task, indices: IndexSet) -> Task:
    """A copy, for showing only, that stands for just these indices."""
    if indices == task.indices:
        return task
    copy = Task(**{f.attname: getattr(task, f.attname) for f in Task._meta.concrete_fields})
    copy.job, copy.attempt = task.job, task.attempt
    copy.indices, copy.first_index = indices, indices.first
    return copy


def with_earlier_runs(rows: Iterable[Task], jobs: QuerySet[Job]) -> Iterator[Task]:
    """Before each task, a copy for showing for each attempt after which it was run again."""
    ended = defaultdict(list)
    for attempt in Attempt.objects.filter(job__in=jobs, ended_at__isnull=False).order_by("id"):
        ended[attempt.task_id].append(attempt)
    for task in rows:
        for attempt in ended[task.pk]:
            if attempt != task.attempt:
                run = Task(job=task.job, indices=task.indices, first_index=task.first_index)
                run.state, run.cause = (
                    State.FAILED,
                    "lost" if attempt.cause == "lost" else "requeue",
                )
                run.number, run.ended_at, run.attempt = task.number, attempt.ended_at, attempt
                attempt.job = task.job
                yield run
        yield task


def select(rows: Iterable[Task], selections: Sequence[Selection]) -> Iterator[Task]:
    wanted: defaultdict[int, list[IndexSet | None]] = defaultdict(list)
    for job_id, indices in selections:
        wanted[job_id].append(indices)
    for task in rows:
        rest = task.indices
        for indices in wanted.get(task.job_id, ()):
            rest = IndexSet() if indices is None else rest - indices
        if chosen := task.indices - rest:
            yield with_indices(task, chosen)


def expand_arrays(rows: Iterable[Task]) -> list[Task]:
    single = [with_indices(task, IndexSet.of(index)) for task in rows for index in task.indices]
    return sorted(single, key=lambda task: (task.job_id, task.first_index))


def fold_arrays(rows: Iterable[Task]) -> list[Task]:
    """With the tasks of a job that have never run, and wait alike, in one row."""
    found: list[Task] = []
    groups: dict[object, tuple[int, list[Task]]] = {}
    for task in rows:
        if not task.runs and task.job.array:
            key = (task.job_id, task.state, task.holds, task.cause)
            place, group = groups.setdefault(key, (len(found), []))
            group.append(task)
            if place < len(found):
                continue
        found.append(task)
    for place, group in groups.values():
        if len(group) > 1:
            found[place] = with_indices(
                group[0], IndexSet(p for t in group for p in t.indices.pieces)
            )
    return found


def queue_names(task: Task, config: ClusterConfig) -> list[str]:
    """The queue that it started in or, until then, each that it may start in."""
    if task.attempt:
        return [task.attempt.queue]
    return (task.job.queue_choices or config.queue_names[task.job.queue_id]).split(",")


def is_in_queues(task: Task, wanted: Sequence[str], config: ClusterConfig) -> bool:
    """A routing queue has the jobs that it routed. With no queue wanted, any will do."""
    if not wanted or not (own := set(queue_names(task, config))).isdisjoint(wanted):
        return True
    routes = [name for name in wanted if not own.isdisjoint(config.destinations(name))]
    return bool(routes) and task.job.spec.labels.get("sent_to") in routes


def reason(task: Task, user: User) -> Reason:
    job = task.job
    limited = (
        task.state == State.QUEUED and bool(job.array) and not task_reasons.startable_tasks(job)
    )
    found = task_reasons.task_reason(task, limited)
    if task.message and found.text == task.message:
        return found._replace(text=privacy.text_for(user, job, found.text))
    return found


def start_estimate(task: Task, reader: StartEstimator) -> StartEstimate:
    """That of a job's next task stands for all its queued ones."""
    return reader.of(task.job) if task.state in (State.QUEUED, State.DEFERRED) else StartEstimate()


def explanation(task: Task, reader: StartEstimator, user: User) -> str:
    """The reason, and what smaller request would start now."""
    return ". ".join(filter(None, (reason(task, user).text, start_estimate(task, reader).advice)))


def elapsed(task: Task, now: datetime) -> float:
    return task.attempt.elapsed_seconds(now, task.state == State.SUSPENDED) if task.attempt else 0


def output_paths(task: Task, site: Site, user: User) -> tuple[str, str]:
    """Where stdout and stderr are or, before the start, are expected to be."""
    if not privacy.is_open(task.job, user):
        return privacy.HIDDEN, privacy.HIDDEN
    if task.attempt and task.attempt.stdout:
        return task.attempt.stdout, task.attempt.stderr
    spec = task.job.spec
    out, error = job_environment.outputs(spec, run_context(task, site))
    paths = [t.path + t.name_in_directory * t.path.endswith("/") for t in (out, error or out)]
    stdout, stderr = (p if p[0] in "/~" else f"{spec.workdir}/{p}" for p in paths)
    return stdout, stderr


def unix_uid(account: str) -> str:
    """As this machine knows it."""
    try:
        return str(pwd.getpwnam(account).pw_uid)
    except KeyError:
        return "?"


def unix_group(job: Job) -> tuple[str, str]:
    """The name and id of the group that the job runs with, as this machine knows them."""
    spec = job.spec
    try:
        gid = pwd.getpwnam(job.account).pw_gid
        if named := [str(group) for group in (spec.group, spec.submit_gid) if group]:
            own = map(accounts.find(job.account).own_gid, named)
            gid = next((found for found in own if found is not None), gid)
        return grp.getgrgid(gid).gr_name, str(gid)
    except KeyError:
        return "?", "?"


@dataclass
class NodeUsage:
    node: Node
    used: Counter[str]
    _attempts: Callable[[], dict[int, list[Attempt]]]

    @property
    def attempts(self) -> list[Attempt]:
        """Read when first wanted, for all the nodes at once."""
        return self._attempts()[self.node.pk]

    @property
    def cpus(self) -> int:
        return (self.node.total_cpus or 0) * self.node.jobs_per_core

    @property
    def mem_bytes(self) -> int:
        return self.node.total_mem_bytes or 0

    @property
    def load(self) -> float | None:
        return self.node.facts.get("load") if self.node.connected else None


def load_nodes(names: Sequence[str] = ()) -> dict[int, NodeUsage]:
    """Those of these names, or else all."""
    rows, attempts = Node.objects.exclude(cpus=0), occupancy.open_attempts()
    if 0 < len(names) <= _MAX_IDS_PER_QUERY:
        names = [*map(printable, names)]
        rows, attempts = rows.filter(name__in=names), occupancy.open_attempts(names)

    @cache
    def by_node() -> dict[int, list[Attempt]]:
        found = defaultdict(list)
        live = attempts.filter(
            task__ended_at=None
        )  # True of all, and lets an index find the tasks.
        for attempt in live.select_related("task", "job").only(*_ATTEMPT_COLUMNS).order_by("id"):
            attempt.task.job, attempt.task.attempt = attempt.job, attempt
            for node_id in attempt.node_ids:
                found[node_id].append(attempt)
        return found

    used = occupancy.in_use(attempts)
    return {node.pk: NodeUsage(node, used[node.pk], by_node) for node in rows}
