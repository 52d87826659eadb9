"""The site's own past jobs, to replay under its present settings or under changed ones."""

from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db import transaction
from django.utils import timezone

from scheduling import picture
from scheduling.accounting import ledger
from scheduling.lifecycle.turn import take_turn
from scheduling.models import Attempt, Job
from scheduling.planner.cluster import BOUNDLESS, CPUS, Cluster
from scheduling.simulation.engine import Arrival, Simulation
from scheduling.site_view import SiteView
from scheduling.sitefile import applying
from scheduling.sitefile.schema import SiteFile


class Setting(NamedTuple):
    view: SiteView
    shares: ledger.Shares

    @property
    def cluster(self) -> Cluster:
        hosts = tuple(h for h in self.view.cluster.hosts if h.capacity[CPUS] < BOUNDLESS)
        return replace(self.view.cluster, hosts=hosts, reservations={})


def setting(changes: SiteFile | None) -> Setting:
    """The site as it would be with those changes, which are then undone."""
    with take_turn():
        if changes:
            applying.apply(changes)
        view = SiteView("")
        found = Setting(view, ledger.shares(view, (), (), timezone.now()))
        transaction.set_rollback(True)
    return found


def replay(under: Setting, days: int) -> Simulation:
    """Each task's last run, from when it was free to start. Fair share starts from nothing."""
    since, last_runs = timezone.now() - timedelta(days=days), {}
    ran = Attempt.objects.filter(job__submitted_at__gte=since, task__ended_at__isnull=False)
    jobs = Job.objects.filter(submitted_at__gte=since).in_bulk()
    freed: dict[int, datetime] = {}
    for job_id, at in Job.objects.filter(
        submitted_at__gte=since, events__kind__in=("released", "unblocked")
    ).values_list("id", "events__at"):
        freed[job_id] = max(at, freed.get(job_id, at))
    for attempt in ran.exclude(started_at=None).order_by("id").iterator():
        job = jobs[attempt.job_id]
        kind = picture.kind_of(job, under.view)
        ready = max(filter(None, (job.submitted_at, job.not_before, freed.get(job.id))))
        last_runs[attempt.task_id] = Arrival(
            submitted=int(min(ready, attempt.dispatched_at).timestamp()),
            owner=kind.owner,
            demand=replace(kind.need.demand, reservation=""),
            walltime=kind.seconds,
            runs_for=min(max(round(attempt.running_seconds), 1), kind.seconds),
        )
    return Simulation(
        under.cluster, [*last_runs.values()], under.shares.of_projects, under.shares.of_members
    )
