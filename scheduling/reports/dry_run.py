"""Works out when a job would start if it were submitted now, for previews and `--test-only`."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain, groupby
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db import DatabaseError
from django.db.models import Count
from django.utils import timezone

from scheduling import planner_input
from scheduling.accounting import budget_loader, days, fair_share, open_attempts
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.jobspec import Condition, Submission
from scheduling.core.states import ACTIVE
from scheduling.lifecycle import (
    dependencies,
    dependency_rules,
    lookup,
    queued_limits,
    task_reasons,
)
from scheduling.lifecycle.admission import Admitted
from scheduling.lifecycle.dependency_rules import DECISIVE, TaskOutcome
from scheduling.lifecycle.submit import arrival_of, start_time
from scheduling.models import Dependency, Job, Task
from scheduling.planner import fair_tree, hetjobs
from scheduling.planner.backlog import Backlog, PendingJob
from scheduling.planner.cluster import Owner
from scheduling.planner.forecast import forecast
from scheduling.planner.search import Snapshot
from scheduling.reports.estimates import StartEstimate

log = logging.getLogger(__name__)
MAX_COMPETING_JOBS = 2000  # Only this many of the oldest unfinished jobs are taken into account.
MAX_COMPETING_ROWS = 10_000  # Likewise, of the rows of their waiting tasks.
_JOBS_PER_READ = 50  # A spec can be a megabyte.
_NEW_JOB_ID = 0


class DryRun(NamedTuple):
    reason: str  # Empty if it would start now.
    start_estimate: StartEstimate = StartEstimate()


def estimate_start(
    submission: Submission, admitted: Admitted, owner: User, config: ClusterConfig
) -> DryRun:
    """Say what would become of a job. Raises `RequestError` where a submission would."""
    queued_limits.check(owner, [*map(arrival_of, admitted.components)], config)
    components = [_new_job(each, owner) for each in admitted.components]
    job = components[0]
    job.not_before = max(filter(None, (start_time(each.spec) for each in components)), default=None)
    awaited = _dependencies_of(job, submission.conditions or ())
    try:
        if blocked := _why_ineligible(job, awaited, is_held=bool(submission.hold)):
            return blocked
        _add_dependency_delays(job, awaited)
        return _forecast_with(components, config)
    except DatabaseError:
        raise
    except Exception:
        log.exception("the start of a job of %s could not be estimated", owner)
        return DryRun("Fairway could not work out when it would start")


def _new_job(admitted: Admitted, owner: User) -> Job:
    job = Job(id=_NEW_JOB_ID, owner=owner, project=admitted.project)
    job.set_spec(admitted.spec)
    return job


def _dependencies_of(job: Job, conditions: Sequence[Condition]) -> list[Dependency]:
    """Return the unsaved, up-to-date dependencies that the job would have."""
    awaited = [new.to_model() for new in dependencies.prepare(job, conditions).own]
    outcomes = defaultdict(list)
    tasks = Task.objects.filter(job__in={each.target_id for each in awaited}, state__in=DECISIVE)
    for job_id, indices, state, runs in tasks.values_list("job", "indices", "state", "runs"):
        outcomes[job_id].append(TaskOutcome(indices, state, runs > 0))
    merged = {job_id: dependency_rules.merge(each) for job_id, each in outcomes.items()}
    namesakes = lookup.unfinished_jobs().filter(owner=job.owner_id, name=job.name)
    for dependency in awaited:
        if dependency.target_id:
            dependency_rules.observe(dependency, merged.get(dependency.target_id, ()))
        elif dependency.kind == "singleton" and not namesakes.exists():
            dependency.unsettled = dependency_rules.NO_TASKS
    return awaited


def _why_ineligible(job: Job, awaited: list[Dependency], *, is_held: bool) -> DryRun | None:
    """Find what would keep all of the job's tasks out of the backlog."""
    indices = job.spec.indices
    tally = dependency_rules.Tally(awaited)
    met, hopeless = tally.verdict(indices)
    if not indices - hopeless:
        return DryRun(tally.failure_text, StartEstimate(is_hopeless=True))
    if is_held:
        return DryRun("Once you release it")
    if not met:
        targets = sorted({d.target_id for d in awaited if d.target_id and d.unsettled})[:5]
        names = ", ".join(map(str, targets))
        return DryRun(f"After job {names}" if targets else "Once its dependencies are met")
    return None


def _add_dependency_delays(job: Job, awaited: list[Dependency]) -> None:
    """Apply Slurm's `after:ID+MINUTES`, which waits for some time after another job's start."""
    delays = [(each.target_id, each.count) for each in awaited if each.target_id and each.count]
    targets = Job.objects.filter(id__in={target_id for target_id, _ in delays})
    starts = dict(targets.values_list("id", "started_at"))
    for target_id, seconds in delays:
        dependency_rules.defer_after_start(job, starts[target_id] or timezone.now(), seconds)


def _forecast_with(components: list[Job], config: ClusterConfig) -> DryRun:
    now = timezone.now()
    job = components[0]
    job.id = _NEW_JOB_ID + 1 - len(components)  # So no component has the id of a real job.
    snapshot, backlog = _planner_state_with(components, config, now)
    result = forecast(snapshot, backlog, int(now.timestamp()), also=job.id)
    if result.errors:
        log.error("some reasons or estimates could not be worked out", exc_info=result.errors[0])
    planned = result.planned_starts[job.id]
    class_queue, _ = backlog.by_job[job.id]
    reason = result.reasons[class_queue.job_class]
    text = "" if planned.start == int(now.timestamp()) else reason.text
    if text and reason.until:
        return DryRun(text, StartEstimate(advice=planned.advice, not_until=reason.until))
    if job.not_before and job.not_before > now:
        text = f"Waiting until {timezone.localtime(job.not_before):%Y-%m-%d %H:%M:%S %Z}"
    return DryRun(text, StartEstimate.from_planned(planned, job.not_before))


def _planner_state_with(
    new: list[Job], config: ClusterConfig, now: datetime
) -> tuple[Snapshot, Backlog]:
    """Read from the database what the loop has in memory, and add the new job to the backlog."""
    waiting = []
    owners: set[Owner] = set()
    for jobs, tasks in chain(_by_leader(_competing_jobs()), [(new, 1)]):
        owners.update(config.owner(job.owner_id, job.project_id) for job in jobs)
        if tasks:
            arrival = max(planner_input.effective_arrival(job, config, now) for job in jobs)
            classes = [planner_input.to_job_class(job, config) for job in jobs]
            job_class = hetjobs.whole_class(classes) if len(jobs) > 1 else classes[0]
            waiting.append(
                (job_class, PendingJob(arrival, jobs[0].id, tasks, jobs[0].shape.priority))
            )
    shares = fair_share.load(config, open_attempts.read(), owners, now)
    backlog = Backlog(config.cluster, fair_tree.factors(shares.ranks()))
    backlog.set_time(now.timestamp())
    for job_class, pending in waiting:
        backlog.put(job_class, pending)
    snapshot = Snapshot(
        planner_input.to_resource_map(planner_input.open_attempts(), config, now),
        planner_input.available_nodes(),
        budget_loader.load(days.today(), owners),
    )
    return snapshot, backlog


def _by_leader(jobs: Iterator[tuple[Job, int]]) -> Iterator[tuple[list[Job], int]]:
    """Yield each job as a list of its components, which can start only if all of them can."""
    for _, group in groupby(jobs, lambda pair: pair[0].leader_id):
        components, counts = zip(*group, strict=True)
        is_whole = len(components) == len(components[0].component_ids)
        yield list(components), min(counts) if is_whole else 0


def _competing_jobs() -> Iterator[tuple[Job, int]]:
    """Yield the oldest unfinished jobs, each with how many of its tasks could start.

    Running tasks are only counted, since one array may have tens of thousands.
    """
    unfinished = Job.objects.filter(ended_at=None, state__in=("queued", "running")).order_by("id")
    ids = list(unfinished.values_list("id", flat=True)[:MAX_COMPETING_JOBS])
    live = Task.objects.filter(job__in=ids, ended_at=None)
    active = dict(live.filter(state__in=ACTIVE).values_list("job").annotate(Count("id")))
    rows = defaultdict(list)
    # Only tasks that have never run share a row, so those rows come first.
    for row in live.exclude(state__in=ACTIVE).order_by("runs", "first_index")[:MAX_COMPETING_ROWS]:
        rows[row.job_id].append(row)
    for job in unfinished.filter(id__in=ids).iterator(_JOBS_PER_READ):
        job.live_tasks = rows[job.id]
        job.unloaded_active_tasks = active.get(job.id, 0)
        yield job, task_reasons.startable_tasks(job)
