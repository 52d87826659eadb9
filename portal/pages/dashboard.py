"""The first page: the user's own jobs, then what the cluster has free."""

from collections import Counter
from datetime import timedelta
from typing import NamedTuple

from django.contrib.auth.decorators import login_required
from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import path
from django.utils import timezone

from portal.job_filter import SUMMARIES
from portal.pages.job_list import with_starts
from portal.pages.requests import SignedIn
from scheduling import picture, site_view
from scheduling.models import Attempt, Job
from scheduling.planner.cluster import BOUNDLESS, CPUS, GPUS, MEM
from scheduling.site_view import SiteView

ROWS_SHOWN = 8
RECENT = timedelta(days=7)


class Room(NamedTuple):
    """What a queue's nodes that are in service have, and have free."""

    queue: str
    max_walltime_seconds: int | None
    total: Counter[str]
    free: Counter[str]
    most_cores: int  # Free on one node.
    waiting: int


def _rooms(view: SiteView) -> list[Room]:
    up = picture.available_nodes()
    total = {
        host.id: Counter({n: host.capacity[n] % BOUNDLESS for n in (CPUS, MEM, GPUS)})
        for host in view.cluster.hosts
        if host.id in up
    }
    free = {pk: amounts.copy() for pk, amounts in total.items()}
    for placement in Attempt.objects.filter(ended_at=None).values_list("placement", flat=True):
        for part in placement:
            if part["node"] in free:
                free[part["node"]] -= Counter(part["amounts"])
    queued = Job.objects.filter(ended_at=None, state="queued")
    waiting = dict(queued.values_list("queue").annotate(Count("id")))
    rooms = []
    for name, rule in view.cluster.queues.items():
        if (queue := view.queues[name]).enabled:
            ids = [pk for pk in total if rule.hosts is None or pk in rule.hosts]
            has, left = (sum((amounts[pk] for pk in ids), Counter()) for amounts in (total, free))
            most = max((free[pk][CPUS] for pk in ids), default=0)
            rooms.append(
                Room(name, queue.max_walltime_seconds, has, left, most, waiting.get(queue.pk, 0))
            )
    return rooms


@login_required
def page(request: SignedIn) -> HttpResponse:
    own = SUMMARIES.filter(owner=request.user)
    live, ended = own.filter(ended_at=None), own.filter(ended_at__gt=timezone.now() - RECENT)
    counts = Counter[str]()
    for jobs in (live, ended):
        counts.update(dict(jobs.order_by().values_list("state").annotate(Count("id"))))
    shown = list(live[:ROWS_SHOWN])
    shown += own.exclude(ended_at=None)[: max(ROWS_SHOWN - len(shown), 3)]
    context = {"counts": counts, "rows": with_starts(shown), "rooms": _rooms(site_view.current())}
    return render(request, "dashboard_body.html" if request.htmx else "dashboard.html", context)


urlpatterns = [path("", page, name="dashboard")]
