"""The admin page for queues and their routes."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import Count, OuterRef, QuerySet, Subquery
from django.http import HttpRequest
from django.utils.html import format_html

from scheduling.admin.base import LabelledInline, SettingsAdmin, SettingsForm
from scheduling.admin.node_lists import HostListField, add_listed_nodes
from scheduling.config import audit, cluster_config
from scheduling.config.change_checks import Contradiction, checked_change
from scheduling.config.settings_log import Part
from scheduling.core import units
from scheduling.dialects import hostlist
from scheduling.models import Job, Queue, Route


class RouteFormSet(forms.BaseInlineFormSet):  # type: ignore[type-arg]
    """Refuses routes that would form a loop."""

    def clean(self) -> None:
        super().clean()
        rows = [getattr(form, "cleaned_data", {}) for form in self.forms]
        names = [str(r["destination"]) for r in rows if r.get("destination") and not r["DELETE"]]
        stored = Queue.objects.filter(pk=self.instance.pk).first() or self.instance
        Route.refuse_loop(stored.name, {**Route.by_name(), stored.name: names})


class RouteInline(LabelledInline):
    """The destinations of a routing queue."""

    model = Route
    fk_name = "queue"
    formset = RouteFormSet
    extra = 0
    verbose_name_plural = (
        "Routes: with any, this queue only passes jobs to the first that admits them"
    )


class QueueForm(SettingsForm):
    """A queue's form, on which nodes can also be given as a host list."""

    host_list = HostListField()

    def clean(self) -> Any:
        add_listed_nodes(self.cleaned_data)
        return super().clean()


def _count_jobs(*states: str) -> Subquery:
    """Return a subquery that counts a queue's jobs in these states."""
    jobs = Job.objects.filter(ended_at=None, queue=OuterRef("pk"), state__in=states)
    return Subquery(jobs.values("queue").annotate(count=Count("id")).values("count"))


@admin.register(Queue)
class QueueAdmin(SettingsAdmin):
    """Edits queues. A field of `Queue` is on the form only if `fieldsets` lists it."""

    list_display = (
        "name",
        "state",
        "running",
        "waiting",
        "walltime",
        "runs_on",
        "open_to",
        "priority",
    )
    form = QueueForm
    search_fields = ("name",)
    filter_horizontal = ("nodes", "users", "projects")
    inlines = (RouteInline,)
    actions = ("open", "close", "start", "stop")
    fieldsets = (
        (None, {"fields": ("name", "enabled", "started", "hidden")}),
        (
            "Limits",
            {
                "fields": (
                    *("min_walltime_seconds", "max_walltime_seconds"),
                    *("default_walltime_seconds", "max_array_size"),
                    *("default_mem_per_core_bytes", "max_mem_per_core_bytes"),
                    "max_mem_per_node_bytes",
                )
            },
        ),
        ("Where its jobs run", {"fields": ("nodes", "host_list", "placement", "exclusive")}),
        ("Access", {"fields": ("users", "projects", "unix_groups")}),
        (
            "Priority and preemption",
            {
                "fields": (
                    "priority",
                    "urgent",
                    "preemption_tier",
                    "preemption",
                    "preemption_grace_seconds",
                )
            },
        ),
        ("Charging", {"fields": ("billing", "billing_weights")}),
        ("Checkpoints", {"fields": ("checkpoint", "checkpoint_interval_seconds")}),
    )

    def get_queryset(self, request: HttpRequest) -> Any:
        counts = {
            "running": _count_jobs("running", "suspended"),
            "waiting": _count_jobs("queued", "held"),
        }
        queues = super().get_queryset(request).annotate(**counts)
        return queues.prefetch_related("routes__destination", "nodes", "users", "projects")

    def host_list(self, queue: Queue) -> str:
        """What those who may only view the queue see in place of the form's field."""
        return hostlist.fold(node.name for node in queue.nodes.all())

    def state(self, queue: Queue) -> str:
        state = "open" if queue.enabled else "closed"
        return state if queue.started else f"{state}, stopped"

    def running(self, queue: Any) -> str:
        return self._job_list_link(queue, "active", queue.running)

    def waiting(self, queue: Any) -> str:
        return self._job_list_link(queue, "waiting", queue.waiting)

    def _job_list_link(self, queue: Queue, state: str, count: int | None) -> str:
        link = '<a href="/admin/scheduling/job/?queue__id__exact={}&amp;state={}">{}</a>'
        return format_html(link, queue.pk, state, count) if count else "0"

    def walltime(self, queue: Queue) -> str:
        limits = {"from": queue.min_walltime_seconds, "up to": queue.max_walltime_seconds}
        return (
            " ".join(f"{word} {units.format_duration(s)}" for word, s in limits.items() if s)
            or "any"
        )

    def runs_on(self, queue: Queue) -> str:
        if routes := queue.routes.all():
            return "routes to " + ", ".join(route.destination.name for route in routes)
        return hostlist.fold(node.name for node in queue.nodes.all()) or "all nodes"

    def open_to(self, queue: Queue) -> str:
        names = [*map(str, queue.projects.all()), *map(str, queue.users.all())]
        names += (f"@{name}" for name in queue.unix_groups)
        if len(names) > 5:
            return f"{', '.join(names[:5])} and {len(names) - 5} more"
        return ", ".join(names) or "all"

    @admin.action(description="Open: take new jobs", permissions=["change"])
    def open(self, request: HttpRequest, queues: QuerySet[Queue]) -> None:
        self._set_flags(request, queues, "opened", enabled=True)

    @admin.action(description="Close: take no new jobs", permissions=["change"])
    def close(self, request: HttpRequest, queues: QuerySet[Queue]) -> None:
        self._set_flags(request, queues, "closed", enabled=False)

    @admin.action(description="Start: let its waiting jobs start", permissions=["change"])
    def start(self, request: HttpRequest, queues: QuerySet[Queue]) -> None:
        self._set_flags(request, queues, "started", started=True)

    @admin.action(description="Stop: keep its jobs waiting", permissions=["change"])
    def stop(self, request: HttpRequest, queues: QuerySet[Queue]) -> None:
        self._set_flags(request, queues, "stopped", started=False)

    def _set_flags(
        self, request: HttpRequest, queues: QuerySet[Queue], done: str, **flags: bool
    ) -> None:
        """Set flags on the queues, unless that brings a contradiction, and report the result."""
        try:
            with checked_change() as warnings:
                count = audit.update(Queue.objects.filter(pk__in=[q.pk for q in queues]), **flags)
                cluster_config.announce_change(Part.QUEUES)
        except Contradiction as contradiction:
            messages.error(request, f"Nothing was {done}. {contradiction}.")
        else:
            for text in warnings:
                messages.warning(request, text)
            messages.success(request, f"{units.format_count(count, 'queue')} {done}.")
