"""The admin's pages for qualities of service."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest

from scheduling.admin.base import SettingsAdmin
from scheduling.core import units
from scheduling.models import Qos


@admin.register(Qos)
class QosAdmin(SettingsAdmin):
    """Edits a QOS. Its limits are on the pages for limits."""

    list_display = (
        "name",
        "priority",
        "walltime",
        "charge_factor",
        "preemption_tier",
        "description",
    )
    search_fields = ("name",)
    filter_horizontal = ("users", "projects", "queues")
    fieldsets = (
        (None, {"fields": ("name", "description", "charge_factor")}),
        ("Walltime", {"fields": ("max_walltime_seconds", "overrides_queue_walltime")}),
        ("Access", {"fields": ("users", "projects", "queues")}),
        (
            "Priority and preemption",
            {"fields": ("priority", "preemption_tier", "preemption", "preemption_grace_seconds")},
        ),
    )

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        """Jobs refer to a QOS by its name, so that cannot change."""
        return (*super().get_readonly_fields(request, obj), *(["name"] if obj else []))

    def walltime(self, qos: Qos) -> str:
        seconds = qos.max_walltime_seconds
        return f"up to {units.format_duration(seconds)}" if seconds else "any"
