"""The admin pages for the site's settings, nodes, parallel environments and resources."""

from contextlib import suppress
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ActionForm
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from nodes.models import Node
from nodes.ssh import keys
from scheduling.admin.base import (
    SettingsAdmin,
    SettingsForm,
    confirmation_page,
    confirmed_rows,
    report_results,
    request_actor,
)
from scheduling.cluster import draining, node_access, rebooting
from scheduling.config import audit, cluster_config, conversion
from scheduling.config.settings_log import Part
from scheduling.core import units
from scheduling.core.errors import RequestError
from scheduling.dialects import hostlist
from scheduling.models import ParallelEnvironment, Resource, Site


@admin.register(Site)
class SiteAdmin(SettingsAdmin):
    """Edits the one row of site-wide settings."""

    list_display = ("name", "flavour", "default_queue")
    for_superusers = (
        *("prolog", "epilog", "health_check", "fence", "reboot", "checkpoint_directory"),
        *("submit_filter", "submit_filter_time_limit_seconds", "private_jobs"),
        *("private_tmp", "ssh_needs_job", "ssh_always_allowed", "keep_environment_days"),
        *("keep_events_days", "keep_samples_days", "keep_mail_days", "keep_audit_days"),
    )

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        """Group the fields by the start of their names. Any others come first, with no title."""
        prefixes_by_title = {
            "What a job gets by default": ("default_",),
            "Scheduling": (
                *(
                    "max_array",
                    "max_queued",
                    "lead_",
                    "backfill",
                    "fair_share",
                    "age_",
                    "size_",
                    "overload",
                ),
            ),
            "Charging": ("billing",),
            "Scripts": ("prolog", "epilog", "health", "fence", "reboot", "script"),
            "Failures and checkpoints": ("node_grace", "kill", "max_proc", "checkpoint"),
            "Submit filter": ("submit_filter",),
            "Access to nodes": ("private_tmp", "ssh_"),
            "Retention": ("keep_",),
        }
        names = [f.name for f in Site._meta.fields if f.editable and not f.primary_key]
        groups = {
            title: [name for name in names if name.startswith(prefixes)]
            for title, prefixes in prefixes_by_title.items()
        }
        others = [name for name in names if not any(name in group for group in groups.values())]
        titled = [(title, {"fields": fields}) for title, fields in groups.items()]
        return [(None, {"fields": others}), *titled]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class NodeForm(SettingsForm):
    """A node's form, in which an empty JSON field means an empty list or mapping."""

    def clean_features(self) -> Any:
        return self.cleaned_data["features"] or []

    def clean_gpu_devices(self) -> Any:
        return self.cleaned_data["gpu_devices"] or []

    def clean_gpu_types(self) -> Any:
        return self.cleaned_data["gpu_types"] or []

    def clean_resources(self) -> Any:
        values = self.cleaned_data["resources"] or {}
        try:
            conversion.check_node_resources(
                values if isinstance(values, dict) else {}, Resource.objects.all()
            )
        except ValueError as error:
            raise ValidationError(str(error)) from None
        return values


class DrainActionForm(ActionForm):
    """The list's action bar, with a field for the reason for draining."""

    reason = forms.CharField(label="Reason for draining:", required=False, max_length=300)


@admin.register(Node)
class NodeAdmin(SettingsAdmin):
    """Edits nodes, and drains and resumes them."""

    form = NodeForm
    action_form = DrainActionForm
    for_superusers = (
        *("name", "local", "ssh", "host_key", "spool", "scratch", "gpu_devices", "submit_host"),
        "require_cgroups",
    )
    list_display = (
        "name",
        "condition",
        "jobs",
        "total_cores",
        "total_memory",
        "confinement",
        "comment",
    )
    list_filter = ("connected", "drained")
    search_fields = ("name", "ssh")
    readonly_fields = (
        "condition",
        "last_error",
        "last_fault",
        "fingerprint",
        "confinement",
        "ssh_access",
        "key_offered",
        "processors",
        "gpus_in_service",
    )
    actions = ("drain", "evacuate", "resume", "reboot_when_idle", "trust_key")
    fieldsets = (
        (
            None,
            {
                "fields": (
                    "name",
                    "condition",
                    "last_error",
                    "last_fault",
                    "confinement",
                    "ssh_access",
                    "drained",
                    "comment",
                )
            },
        ),
        (
            "Reaching it",
            {"fields": ("local", "ssh", "host_key", "fingerprint", "key_offered", "spool")},
        ),
        (
            "What it has",
            {
                "fields": (
                    *("processors", "cpus", "count_threads", "mem_bytes", "jobs_per_core"),
                    "weight",
                    *("features", "resources"),
                )
            },
        ),
        (
            "GPUs",
            {
                "fields": (
                    "gpus_in_service",
                    "gpus",
                    "gpu_devices",
                    "gpu_types",
                    "count_mig_instances",
                )
            },
        ),
        ("Its users", {"fields": ("scratch", "shared_files", "submit_host", "require_cgroups")}),
        (
            "As a workstation",
            {"fields": [field.name for field in Node._meta.fields if "harvest" in field.name]},
        ),
    )

    def has_add_permission(self, request: HttpRequest) -> bool:
        return request.user.is_superuser

    def has_trust_permission(self, request: HttpRequest) -> bool:
        return request.user.is_superuser

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        """Also search by a host list, so that an action can be done to all of its nodes."""
        if {"[", ","} & set(search_term):
            with suppress(ValueError):
                names = set(hostlist.expand(search_term.strip()))
                ids = [pk for pk, name in Node.objects.values_list("pk", "name") if name in names]
                return queryset.filter(pk__in=ids), False
        return super().get_search_results(request, queryset, search_term)

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        """Give each listed node its `job_count`, with one query for the whole page."""
        listing = super().get_changelist_instance(request)
        jobs = draining.running_jobs_by_node(listing.result_list)
        for node in listing.result_list:
            node.job_count = len(jobs.get(node.pk, ()))
        return listing

    def save_model(self, request: HttpRequest, obj: Node, form: Any, change: bool) -> None:
        if "drained" in form.changed_data:
            obj.failed_check = False
        super().save_model(request, obj, form, change)

    def jobs(self, node: Any) -> int:
        return int(node.job_count)

    @admin.display(description="pinned key")
    def fingerprint(self, node: Node) -> str:
        try:
            return keys.parse_host_key(node.host_key).fingerprint if node.host_key else "-"
        except ValueError:  # The form is being shown again, with what was typed.
            return "-"

    def condition(self, node: Node) -> str:
        if node.reboot and not node.problem:
            return f"takes jobs; {node.reboot_note}"
        return node.problem or ("connected; takes no jobs" if node.cpus == 0 else "takes jobs")

    @admin.display(description="cores")
    def total_cores(self, node: Node) -> int | None:
        return node.total_cpus

    def processors(self, node: Node) -> str:
        if not node.topology:
            return "-"
        nouns = {"sockets": "socket", "cores": "core", "cpus": "thread", "numa_nodes": "NUMA node"}
        return ", ".join(units.format_count(node.facts[fact], noun) for fact, noun in nouns.items())

    @admin.display(description="GPUs in service")
    def gpus_in_service(self, node: Node) -> str:
        # The form may be shown again with what was typed, which need not be a list.
        saved = Node.objects.filter(pk=node.pk).first() or Node()
        typed = ", ".join(f"{count} of type {name}" for name, count in saved.gpus_by_type.items())
        return typed or str(saved.total_gpus or "-")

    @admin.display(description="memory")
    def total_memory(self, node: Node) -> str:
        return units.format_size(node.total_mem_bytes) if node.total_mem_bytes else "-"

    def confinement(self, node: Node) -> str:
        backend = str(node.facts.get("confinement", "-"))
        return "no cgroups: CPU affinity and a memory watchdog" if backend == "none" else backend

    @admin.display(description="users' ssh")
    def ssh_access(self, node: Node) -> str:
        return node_access.describe_ssh(node, Site.objects.get())

    def key_offered(self, node: Node) -> str:
        return keys.parse_host_key(node.offered_key).fingerprint if node.offered_key else "-"

    @admin.action(description="Drain: let jobs finish, and start no more", permissions=["change"])
    def drain(self, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        reason = request.POST.get("reason", "").strip() or None
        ids = [node.pk for node in nodes]
        draining.set_drained(ids, drained=True, comment=reason)
        messages.success(request, f"{units.format_count(len(ids), 'node')} drained.")

    @admin.action(description="Drain, and migrate its jobs", permissions=["change"])
    def evacuate(self, request: HttpRequest, nodes: QuerySet[Node]) -> HttpResponse | None:
        agreed = confirmed_rows(request, nodes)
        if agreed is None:
            consequence = (
                "Their rerunnable jobs move elsewhere. One with no checkpoint starts again."
            )
            return confirmation_page(self, request, nodes, "Drain and empty", consequence)
        chosen = list(agreed)  # Read now, since a drained node may no longer match the filter.
        self.drain(request, agreed)
        report_results(request, draining.migrate_jobs(chosen, request_actor(request)), "moved")
        return None

    @admin.action(description="Resume: start jobs again", permissions=["change"])
    def resume(self, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        ids = [node.pk for node in nodes]
        draining.set_drained(ids, drained=False)
        messages.success(request, f"{units.format_count(len(ids), 'node')} resumed.")

    @admin.action(description="Reboot: start no jobs, and reboot when idle", permissions=["trust"])
    def reboot_when_idle(self, request: HttpRequest, nodes: QuerySet[Node]) -> HttpResponse | None:
        agreed = confirmed_rows(request, nodes)
        if agreed is None:
            consequence = "Each reboots when its jobs have ended. Resuming a node withdraws this."
            return confirmation_page(self, request, nodes, "Reboot", consequence)
        ids = [node.pk for node in agreed]
        try:
            rebooting.request(ids, asap=True)
        except RequestError as error:
            messages.error(request, f"Nothing will reboot: {error}.")
        else:
            messages.success(request, f"{units.format_count(len(ids), 'node')} will reboot.")
        return None

    @admin.action(description="Trust the host key that it offered", permissions=["trust"])
    def trust_key(self, request: HttpRequest, nodes: QuerySet[Node]) -> None:
        offering = list(nodes.exclude(offered_key=""))
        for node in offering:
            audit.update(Node.objects.filter(pk=node.pk), host_key=node.offered_key, offered_key="")
        cluster_config.announce_change(Part.NODES, (node.pk for node in offering))
        messages.success(
            request, f"{units.format_count(len(offering), 'node')} given the key offered."
        )


@admin.register(ParallelEnvironment)
class ParallelEnvironmentAdmin(SettingsAdmin):
    """Edits Grid Engine's parallel environments."""

    list_display = ("name", "rule", "offered_in")
    filter_horizontal = ("queues",)

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).prefetch_related("queues")

    def offered_in(self, environment: ParallelEnvironment) -> str:
        return ", ".join(map(str, environment.queues.all())) or "all queues"


@admin.register(Resource)
class ResourceAdmin(SettingsAdmin):
    """Edits the resources that the site has defined."""

    list_display = ("name", "kind", "means", "total")
