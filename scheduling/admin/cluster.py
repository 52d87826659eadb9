"""The site's settings, nodes and queues."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest

from nodes import keys
from nodes.models import Node
from scheduling import draining, site_view, units
from scheduling.admin.base import SettingsAdmin, SettingsForm, actor_of, report
from scheduling.models import ParallelEnvironment, Queue, Resource, Route, Site


@admin.register(Site)
class SiteAdmin(SettingsAdmin):
    list_display = ("name", "flavour", "default_queue")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class NodeForm(SettingsForm):
    def clean_features(self) -> Any:
        return self.cleaned_data["features"] or []

    def clean_gpu_devices(self) -> Any:
        return self.cleaned_data["gpu_devices"] or []

    def clean_resources(self) -> Any:
        values = self.cleaned_data["resources"] or {}
        try:
            site_view.check_node_resources(values if isinstance(values, dict) else {})
        except ValueError as error:
            raise ValidationError(str(error)) from None
        return values


@admin.register(Node)
class NodeAdmin(SettingsAdmin):
    form = NodeForm
    list_display = ("name", "condition", "total_cores", "total_memory", "confinement", "comment")
    list_filter = ("connected", "drained")
    search_fields = ("name", "ssh")
    readonly_fields = ("condition", "confinement", "key_offered")
    actions = ("drain", "evacuate", "resume", "trust_key")
    fieldsets = (
        (None, {"fields": ("name", "condition", "confinement", "drained", "comment")}),
        ("Reaching it", {"fields": ("local", "ssh", "host_key", "key_offered", "spool")}),
        (
            "What it has",
            {"fields": ("cpus", "mem_bytes", "jobs_per_core", "features", "resources")},
        ),
        ("GPUs", {"fields": ("gpus", "gpu_devices")}),
        ("Its users", {"fields": ("scratch", "shared_files", "submit_host", "require_cgroups")}),
        (
            "As a workstation",
            {"fields": [field.name for field in Node._meta.fields if "harvest" in field.name]},
        ),
    )

    def get_deleted_objects(self, nodes: Any, request: HttpRequest) -> Any:
        *found, protected = super().get_deleted_objects(nodes, request)
        return *found, [*protected, *filter(None, [draining.why_not_removable(list(nodes))])]

    def condition(self, node: Node) -> str:
        return node.problem or ("connected; takes no jobs" if node.cpus == 0 else "takes jobs")

    @admin.display(description="cores")
    def total_cores(self, node: Node) -> int | None:
        return node.total_cpus

    @admin.display(description="memory")
    def total_memory(self, node: Node) -> str:
        return units.size_text(node.total_mem_bytes) if node.total_mem_bytes else "-"

    def confinement(self, node: Node) -> str:
        kind = str(node.facts.get("confinement", "-"))
        return "no cgroups: CPU affinity and a memory watchdog" if kind == "none" else kind

    def key_offered(self, node: Node) -> str:
        return keys.parse_host_key(node.offered_key).fingerprint if node.offered_key else "-"

    @admin.action(description="Drain: let jobs finish, and start no more", permissions=["change"])
    def drain(self, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        self._change(request, [(node, {"drained": True}) for node in nodes], "drained")

    @admin.action(description="Drain, and migrate its jobs", permissions=["change"])
    def evacuate(self, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        chosen = list(nodes)
        self.drain(request, nodes)
        report(request, draining.migrate_jobs(chosen, actor_of(request)), "moved")

    @admin.action(description="Resume: start jobs again", permissions=["change"])
    def resume(self, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        self._change(request, [(node, {"drained": False}) for node in nodes], "resumed")

    @admin.action(description="Trust the host key that it offered", permissions=["change"])
    def trust_key(self, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        offers = [
            (n, {"host_key": n.offered_key, "offered_key": ""}) for n in nodes if n.offered_key
        ]
        self._change(request, offers, "given the key offered")

    def _change(self, request: HttpRequest, changes: list[tuple[Node, Any]], what: str) -> None:
        for node, values in changes:
            Node.objects.filter(pk=node.pk).update(**values)
            self.log_change(request, node, what.capitalize())
        site_view.announce_change()
        messages.success(request, f"{units.counted(len(changes), 'node')} {what}.")


class RouteSet(forms.BaseInlineFormSet):  # type: ignore[type-arg]
    def clean(self) -> None:
        super().clean()
        rows = [getattr(form, "cleaned_data", {}) for form in self.forms]
        names = [str(r["destination"]) for r in rows if r.get("destination") and not r["DELETE"]]
        stored = Queue.objects.filter(pk=self.instance.pk).first() or self.instance
        Route.refuse_loop(stored.name, {**Route.by_name(), stored.name: names})


class RouteInline(admin.TabularInline):  # type: ignore[type-arg]
    model, fk_name, formset, extra = Route, "queue", RouteSet, 0
    verbose_name_plural = (
        "Routes: with any, this queue only passes jobs to the first that admits them"
    )


@admin.register(Queue)
class QueueAdmin(SettingsAdmin):
    list_display = ("name", "walltime", "routes_to", "priority", "urgent", "enabled", "started")
    list_editable = ("enabled", "started")
    filter_horizontal = ("nodes", "users", "projects")
    inlines = (RouteInline,)

    def walltime(self, queue: Queue) -> str:
        low, high = queue.min_walltime_seconds, queue.max_walltime_seconds
        limits = {"from": low, "up to": high}
        return " ".join(f"{word} {units.clock(s)}" for word, s in limits.items() if s) or "any"

    def routes_to(self, queue: Queue) -> str:
        return ", ".join(route.destination.name for route in queue.routes.all())


@admin.register(ParallelEnvironment)
class ParallelEnvironmentAdmin(SettingsAdmin):
    list_display = ("name", "rule")
    filter_horizontal = ("queues",)


@admin.register(Resource)
class ResourceAdmin(SettingsAdmin):
    list_display = ("name", "kind", "means", "total")
