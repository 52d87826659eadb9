"""The site's own past jobs, to replay under its present settings or under changed ones."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Max
from django.utils import timezone

from scheduling.accounting import ledger
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import RequestError
from scheduling.core.jobspec import UNLIMITED_WALLTIME, Chunk, JobSpec
from scheduling.db.locking import scheduler_lock
from scheduling.lifecycle import admission
from scheduling.models import Attempt, Event, Job, Project
from scheduling.planner.cluster import CPUS, INFINITE_SECONDS, UNLIMITED, Cluster
from scheduling.planner.resource_request import ResourceRequest, to_resource_request
from scheduling.simulation.engine import Arrival, Simulation
from scheduling.sitefile import applying
from scheduling.sitefile.schema import SiteFile

_JOBS_AT_ONCE = 500
# What a replay leaves out of a spec, so that more jobs are alike and are admitted only once.
_NO_BEARING = {
    *("name", "labels", "imported", "array", "array_as_given", "not_before", "reservation"),
    *("command", "submit_dir", "workdir", "stdout", "stderr", "staging", "earlier"),
}


class Setting(NamedTuple):
    config: ClusterConfig
    shares: ledger.Shares

    @property
    def cluster(self) -> Cluster:
        """With every queue started, since one that is stopped today was not when its jobs ran."""
        cluster = self.config.cluster
        hosts = tuple(h for h in cluster.hosts if h.capacity[CPUS] < UNLIMITED)
        queues = {name: replace(rule, started=True) for name, rule in cluster.queues.items()}
        return replace(cluster, hosts=hosts, queues=queues, reservations={})


class PastRequest(NamedTuple):
    """What a job asked for before it was routed. Many jobs share one."""

    owner: User
    project: Project
    spec: JobSpec


class PastJob(NamedTuple):
    id: int
    name: str
    wish: int
    runs: list[tuple[int, int]]  # When each task was free to start, and for how long it ran.


class Verdict(NamedTuple):
    """What admission makes of a wish."""

    request: ResourceRequest | None
    walltime: int = 0
    refusal: str = ""


@dataclass
class Past:
    wishes: list[PastRequest] = field(default_factory=list)
    jobs: list[PastJob] = field(default_factory=list)
    is_whole: bool = True  # Else it has only the newest runs.


def present() -> Setting:
    """With a view of its own, which the caller may change."""
    config = ClusterConfig("")
    return Setting(config, ledger.shares(config, (), (), timezone.now()))


def setting(changes: SiteFile | None) -> Setting:
    """The site as it would be with those changes, which are then undone."""
    with scheduler_lock():
        if changes:
            applying.apply(changes)
        found = present()
        transaction.set_rollback(True)
    return found


def read(days: int, most_runs: int | None = None) -> Past:
    """Each finished task's last run, of the jobs that were submitted in those days."""
    since, past, config = timezone.now() - timedelta(days=days), Past(), ClusterConfig("")
    ran = Attempt.objects.filter(job__submitted_at__gte=since, task__ended_at__isnull=False)
    ran = ran.exclude(started_at=None).order_by("-dispatched_at", "-id")
    rows = ran.values_list("job", "task", "dispatched_at", "running_seconds", "task__freed_at")
    tasks: dict[int, dict[int, tuple[float, float, float]]] = {}
    for count, (job_id, task, sent, seconds, freed) in enumerate(rows.iterator()):
        if count == most_runs:
            past.is_whole = False
            break
        run = (sent.timestamp(), seconds, freed.timestamp() if freed else 0)
        tasks.setdefault(job_id, {}).setdefault(task, run)
    users, projects, ids = User.objects.in_bulk(), Project.objects.in_bulk(), sorted(tasks)
    known: dict[Hashable, int] = {}
    for start in range(0, len(ids), _JOBS_AT_ONCE):
        some = ids[start : start + _JOBS_AT_ONCE]
        events = Event.objects.filter(job__in=some, kind__in=("released", "unblocked"))
        released = dict(events.order_by().values_list("job").annotate(Max("at")))
        for job in Job.objects.filter(id__in=some).order_by("id"):
            spec = _as_asked(job, config)
            key = (job.owner_id, job.project_id, repr(spec))
            if (wish := known.setdefault(key, len(known))) == len(past.wishes):
                past.wishes.append(PastRequest(users[job.owner_id], projects[job.project_id], spec))
            ready = max(filter(None, (job.submitted_at, job.not_before))).timestamp()
            # Tasks that ran before their own release was recorded take the job's last one.
            last = released[job.id].timestamp() if job.id in released else 0
            runs = [
                (int(min(max(ready, freed or last), sent)), max(round(seconds), 1))
                for sent, seconds, freed in reversed(tasks[job.id].values())
            ]
            past.jobs.append(PastJob(job.id, job.name, wish, runs))
    return past


def _as_asked(job: Job, config: ClusterConfig) -> JobSpec:
    """Only admission's result is stored, so a default walltime is known by its value."""
    spec, name = job.spec, config.queue_names[job.queue_id]
    entry = spec.labels.get("sent_to", "")
    entry, walltime = entry if entry in config.routes else "", spec.walltime_seconds
    steps = [config.queues[step] for step in (entry, name) if step]
    defaults = [q.default_walltime_seconds or q.max_walltime_seconds for q in steps]
    usual = next(
        filter(None, (*defaults, config.site.default_walltime_seconds)), UNLIMITED_WALLTIME
    )
    is_default = spec.walltime_is_default or walltime in (usual, UNLIMITED_WALLTIME)
    spec = JobSpec(**{key: value for key, value in vars(spec).items() if key not in _NO_BEARING})
    spec.queues = [entry] if entry else spec.queues or [name]
    spec.walltime_seconds = None if is_default else walltime
    cores, nodes = spec.total_cpus, spec.min_nodes
    if spec.chunk_count == 1 < nodes <= cores and not spec.slots:  # An import knows only totals.
        each, more = divmod(cores, nodes)
        sizes = ((more, each + 1), (nodes - more, each))
        spec.chunks = [Chunk(count=count, ncpus=size) for count, size in sizes if count]
    return spec


def judge(past: Past, under: Setting) -> list[Verdict]:
    """One for each wish."""

    def verdict(wish: PastRequest) -> Verdict:
        try:
            spec, _ = admission.route(wish.spec, wish.owner, wish.project, under.config, False)
            request = to_resource_request(spec, under.config.cluster.resources)
        except RequestError as refusal:
            return Verdict(None, refusal=refusal.message)
        return Verdict(request, spec.walltime_seconds or INFINITE_SECONDS)

    return [verdict(wish) for wish in past.wishes]


def simulation(past: Past, verdicts: list[Verdict], under: Setting) -> Simulation:
    """Of the jobs that are admitted. Fair share starts from nothing."""
    arrivals = []
    for job in past.jobs:
        wish, (request, walltime, _) = past.wishes[job.wish], verdicts[job.wish]
        if request:
            owner = under.config.owner(wish.owner.pk, wish.project.pk)
            arrivals += [
                Arrival(
                    ready, owner, request, walltime, min(seconds, walltime), wish.spec.rerunnable
                )
                for ready, seconds in job.runs
            ]
    return Simulation(under.cluster, arrivals, under.shares.of_projects, under.shares.of_members)


def replay(under: Setting, days: int) -> Simulation:
    past = read(days)
    return simulation(past, judge(past, under), under)
