"""The dashboard: the user's own jobs, then what the cluster has free."""

from collections import Counter
from datetime import timedelta

from django.contrib.auth.decorators import login_required
from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import path
from django.utils import timezone

from portal.jobs.filters import JOB_SUMMARIES
from portal.pages.jobs.job_list import with_start_estimates
from portal.pages.requests import SignedInRequest
from scheduling.cluster import occupancy
from scheduling.config import cluster_config
from scheduling.models import Announcement

ROWS_SHOWN = 8
RECENT = timedelta(days=7)


@login_required
def dashboard(request: SignedInRequest) -> HttpResponse:
    own = JOB_SUMMARIES.filter(owner=request.user)
    live = own.filter(ended_at=None)
    ended = own.filter(ended_at__gt=timezone.now() - RECENT)
    counts = Counter[str]()
    for jobs in (live, ended):
        counts.update(dict(jobs.order_by().values_list("state").annotate(Count("id"))))
    shown = list(live[:ROWS_SHOWN])
    shown += own.exclude(ended_at=None)[: max(ROWS_SHOWN - len(shown), 3)]
    queues = occupancy.queue_usage(cluster_config.current(), occupancy.node_usage())
    open_queues = [queue for queue in queues if queue.takes_jobs and not queue.route_to]
    context = {"counts": counts, "rows": with_start_estimates(shown), "queues": open_queues}
    context["announcements"] = Announcement.current().exclude(level="urgent")
    return render(request, "dashboard_body.html" if request.htmx else "dashboard.html", context)


urlpatterns = [path("", dashboard, name="dashboard")]
