"""The Cluster page: totals, queues, and a timeline of what is booked on each node."""

from django import forms
from django.contrib.auth.decorators import login_required
from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import render
from django.urls import path

from portal.pages.requests import SignedInRequest
from portal.pages.timeline import ROW_HEIGHT, Timeline
from scheduling.cluster import occupancy
from scheduling.cluster.occupancy import Amounts
from scheduling.config import cluster_config

NODES_SHOWN = 40


class TimelineForm(forms.Form):
    """Chooses which nodes, and how much time, the timeline shows."""

    queue = forms.ChoiceField(required=False)
    hours = forms.TypedChoiceField(
        choices=[("", "Next day"), (6, "Next 6 hours"), (168, "Next week"), (720, "Next month")],
        coerce=int,
        required=False,
    )


@login_required
def cluster_page(request: SignedInRequest) -> HttpResponse:
    config = cluster_config.current()
    form = TimelineForm(request.GET)
    nodes = occupancy.node_usage()
    choices = [("", "All nodes"), *((name, name) for name in config.cluster.queues)]
    form.fields["queue"].choices = choices  # type: ignore[attr-defined]
    form.is_valid()  # An invalid choice is ignored.
    timeline = Timeline(form.cleaned_data.get("hours") or 24)
    chosen = nodes
    if queue := form.cleaned_data.get("queue"):
        ids = {host.id for host in config.hosts_of(queue)}
        chosen = [node for node in nodes if node.id in ids]
    shown = Paginator(chosen, NODES_SHOWN).get_page(request.GET.get("page"))
    bookings = occupancy.bookings(
        config, timeline.end, request.user, near=[node.name for node in shown]
    )
    queues = occupancy.queue_usage(config, nodes)
    ahead = [booking for booking in bookings if booking.kind != "running"]
    context = {
        "site": config.site,
        "form": form,
        "total": sum((node.total for node in nodes if node.state != "down"), Amounts()),
        "used": sum((node.used for node in nodes), Amounts()),
        "in_service": sum(1 for node in nodes if node.takes_jobs),
        "node_count": len(nodes),
        "queues": queues,
        "waiting": sum(queue.waiting for queue in queues),
        "shown": shown,
        "timeline": timeline,
        "rows": timeline.rows(list(shown), bookings),
        "row_height": ROW_HEIGHT,
        "ahead": sorted(ahead, key=lambda booking: booking.starts_at),
    }
    return render(request, "cluster/body.html" if request.htmx else "cluster/cluster.html", context)


urlpatterns = [path("cluster/", cluster_page, name="cluster")]
