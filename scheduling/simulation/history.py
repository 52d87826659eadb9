"""Turns the site's own past jobs into a simulation, under its present or under changed settings.

There are three steps: `read` the jobs, `admit` them, and then call `build_simulation`.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Max
from django.utils import timezone

from scheduling.accounting import fair_share
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import RequestError
from scheduling.core.jobspec import UNLIMITED_WALLTIME, Chunk, JobSpec, Origin, Submission
from scheduling.db.locking import scheduler_lock
from scheduling.lifecycle import admission, qos
from scheduling.models import Attempt, Event, Job, Project
from scheduling.planner.cluster import CPUS, INFINITE_SECONDS, UNLIMITED, Cluster
from scheduling.planner.resource_request import ResourceRequest, to_resource_request
from scheduling.simulation.engine import Arrival, Simulation
from scheduling.sitefile import applying
from scheduling.sitefile.schema import SiteFile

_JOBS_PER_QUERY = 500
# A replay drops these fields of a spec, so that more jobs are alike and are admitted only once.
_IGNORED_SPEC_FIELDS = {
    *("name", "labels", "imported", "array", "array_as_given", "not_before", "reservation"),
    *("command", "submit_dir", "workdir", "stdout", "stderr", "staging", "earlier"),
}


class SiteSettings(NamedTuple):
    """The settings under which a history is simulated."""

    config: ClusterConfig
    shares: fair_share.Shares

    @property
    def cluster(self) -> Cluster:
        """The simulated cluster, which has no reservations and no node of unknown size.

        Every queue is started, since one that is stopped today was not when its jobs ran.
        """
        cluster = self.config.cluster
        hosts = tuple(host for host in cluster.hosts if host.capacity[CPUS] < UNLIMITED)
        queues = {name: replace(rule, started=True) for name, rule in cluster.queues.items()}
        return replace(cluster, hosts=hosts, queues=queues, reservations={})


class PastRequest(NamedTuple):
    """What a job asked for before it was routed. Many jobs share one request."""

    owner: User
    project: Project
    spec: JobSpec


class PastRun(NamedTuple):
    """One task of a past job."""

    eligible_at: int  # The Unix time from which the task was free to start.
    seconds: int  # How long its last attempt ran.


class PastJob(NamedTuple):
    """A job that has run, with one run for each of its finished tasks."""

    id: int
    name: str
    request_index: int  # Its position in `JobHistory.requests`.
    runs: list[PastRun]


@dataclass
class JobHistory:
    """Past jobs, oldest first, and the distinct requests that they made."""

    requests: list[PastRequest] = field(default_factory=list)
    jobs: list[PastJob] = field(default_factory=list)
    is_complete: bool = True  # If false, the history has only the newest runs.


class AdmissionResult(NamedTuple):
    """A past request as admission routes it, or else the message with which it is refused."""

    request: ResourceRequest | None
    walltime: int = 0
    refusal: str = ""


class _LastAttempt(NamedTuple):
    """What `read` needs of a task's last attempt. Times are Unix times."""

    dispatched_at: float
    running_seconds: float
    freed_at: float  # When the task last left a hold or a dependency, or 0 if that is unrecorded.


def present_settings() -> SiteSettings:
    """Return a private copy of the site's settings, which the caller may change."""
    config = ClusterConfig("")
    return SiteSettings(config, fair_share.load(config, (), (), timezone.now()))


def settings_with(site_file: SiteFile | None) -> SiteSettings:
    """Return the settings as they would be if a site file were applied. Nothing is saved."""
    if not site_file:
        return present_settings()
    with scheduler_lock():
        applying.apply(site_file)
        settings = present_settings()
        transaction.set_rollback(True)
    return settings


def read(days: int, max_runs: int | None = None) -> JobHistory:
    """Read the jobs submitted in the last `days`, with the last run of each finished task."""
    last_attempts, is_complete = _read_last_attempts(days, max_runs)
    past = JobHistory(is_complete=is_complete)
    config = ClusterConfig("")
    users = User.objects.in_bulk()
    projects = Project.objects.in_bulk()
    request_indexes: dict[Hashable, int] = {}
    all_ids = sorted(last_attempts)
    for start in range(0, len(all_ids), _JOBS_PER_QUERY):
        job_ids = all_ids[start : start + _JOBS_PER_QUERY]
        releases = Event.objects.filter(job__in=job_ids, kind__in=("released", "unblocked"))
        last_releases = dict(releases.order_by().values_list("job").annotate(Max("at")))
        for job in Job.objects.filter(id__in=job_ids).order_by("id"):
            spec = _spec_as_submitted(job, config)
            key = (job.owner_id, job.project_id, repr(spec))
            if key not in request_indexes:
                request_indexes[key] = len(past.requests)
                request = PastRequest(users[job.owner_id], projects[job.project_id], spec)
                past.requests.append(request)
            oldest_first = reversed(last_attempts[job.id].values())
            runs = _to_runs(job, oldest_first, last_releases.get(job.id))
            past.jobs.append(PastJob(job.id, job.name, request_indexes[key], runs))
    return past


def _read_last_attempts(
    days: int, max_runs: int | None
) -> tuple[dict[int, dict[int, _LastAttempt]], bool]:
    """Return the last attempts by job id and task id, newest first, and whether all were read."""
    since = timezone.now() - timedelta(days=days)
    attempts = Attempt.objects.filter(job__submitted_at__gte=since, task__ended_at__isnull=False)
    attempts = attempts.exclude(started_at=None).order_by("-dispatched_at", "-id")
    rows = attempts.values_list("job", "task", "dispatched_at", "running_seconds", "task__freed_at")
    by_job: defaultdict[int, dict[int, _LastAttempt]] = defaultdict(dict)
    for count, (job_id, task_id, dispatched_at, seconds, freed_at) in enumerate(rows.iterator()):
        if count == max_runs:
            return by_job, False
        freed_stamp = freed_at.timestamp() if freed_at else 0
        attempt = _LastAttempt(dispatched_at.timestamp(), seconds, freed_stamp)
        by_job[job_id].setdefault(task_id, attempt)
    return by_job, True


def _to_runs(
    job: Job, attempts: Iterable[_LastAttempt], last_release: datetime | None
) -> list[PastRun]:
    job_eligible_at = max(job.submitted_at, job.not_before or job.submitted_at).timestamp()
    job_released_at = last_release.timestamp() if last_release else 0
    runs = []
    for attempt in attempts:
        # A task whose own release was not recorded takes the job's last one.
        released_at = attempt.freed_at or job_released_at
        eligible_at = min(max(job_eligible_at, released_at), attempt.dispatched_at)
        runs.append(PastRun(int(eligible_at), max(round(attempt.running_seconds), 1)))
    return runs


def _spec_as_submitted(job: Job, config: ClusterConfig) -> JobSpec:
    """Return a job's spec with its routing and its default walltime undone.

    Only the result of admission is stored, so a default walltime is recognised by its value.
    """
    stored = job.spec
    kept = {key: value for key, value in vars(stored).items() if key not in _IGNORED_SPEC_FIELDS}
    spec = JobSpec(**kept)
    queue = config.queue_names[job.queue_id]
    routing_queue = stored.labels.get("sent_to", "")
    if routing_queue in config.routes:
        spec.queues = [routing_queue]
        default_walltime = _default_walltime([routing_queue, queue], config)
    else:
        spec.queues = stored.queues or [queue]
        default_walltime = _default_walltime([queue], config)
    if spec.walltime_is_default or spec.walltime_seconds in (default_walltime, UNLIMITED_WALLTIME):
        spec.walltime_seconds = None
    # An imported job has only its totals of cores and nodes.
    if spec.chunk_count == 1 and 1 < spec.min_nodes <= spec.total_cpus and not spec.slots:
        spec.chunks = _spread_evenly(spec.total_cpus, spec.min_nodes)
    return spec


def _default_walltime(queue_names: list[str], config: ClusterConfig) -> int:
    """Return the walltime of a job that names none, and passes through these queues in order."""
    for name in queue_names:
        queue = config.queues[name]
        if seconds := queue.default_walltime_seconds or queue.max_walltime_seconds:
            return seconds
    return config.site.default_walltime_seconds or UNLIMITED_WALLTIME


def _spread_evenly(cores: int, nodes: int) -> list[Chunk]:
    cores_per_node, larger_nodes = divmod(cores, nodes)
    chunks = [
        Chunk(count=larger_nodes, ncpus=cores_per_node + 1),
        Chunk(count=nodes - larger_nodes, ncpus=cores_per_node),
    ]
    return [chunk for chunk in chunks if chunk.count]


def admit(past: JobHistory, settings: SiteSettings) -> list[AdmissionResult]:
    """Put each of the history's requests through admission, and return the results in order."""
    return [_admit(request, settings.config) for request in past.requests]


def _admit(request: PastRequest, config: ClusterConfig) -> AdmissionResult:
    # A QOS that the site does not have, as that of an imported job may be, yields to the default.
    spec = replace(request.spec, qos=request.spec.qos if request.spec.qos in config.qos else "")
    try:
        submission = Submission(spec, Origin(timezone.now()))
        spec.qos = qos.choose(submission, request.owner, request.project, config, is_new=True)
        spec, _ = admission.route(spec, request.owner, request.project, config, False)
        resources = to_resource_request(spec, config.cluster.resources)
    except RequestError as error:
        return AdmissionResult(None, refusal=error.message)
    return AdmissionResult(resources, spec.walltime_seconds or INFINITE_SECONDS)


def build_simulation(
    past: JobHistory, admitted: list[AdmissionResult], settings: SiteSettings
) -> Simulation:
    """Return a simulation of the admitted jobs, not yet run. Fair share starts from no usage."""
    arrivals = []
    for job in past.jobs:
        result = admitted[job.request_index]
        if not result.request:
            continue
        request = past.requests[job.request_index]
        owner = settings.config.owner(request.owner.pk, request.project.pk)
        for run in job.runs:
            arrival = Arrival(
                submitted=run.eligible_at,
                owner=owner,
                request=result.request,
                walltime=result.walltime,
                runs_for=min(run.seconds, result.walltime),
                rerunnable=request.spec.rerunnable,
            )
            arrivals.append(arrival)
    shares = settings.shares
    return Simulation(settings.cluster, arrivals, shares.of_projects, shares.of_members)
