"""The admin page for the audit log, which is read-only."""

from importlib import import_module
from typing import Any

from auditlog.models import LogEntry
from django.contrib import admin
from django.http import HttpRequest
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.text import Truncator, capfirst

from scheduling.admin.audit_entries import changed_fields
from scheduling.admin.base import LargeTableAdmin, ReadOnlyMixin

import_module("auditlog.admin")  # It registers django-auditlog's own page, which this replaces.
admin.site.unregister(LogEntry)

_ACTION_VERBS = {
    LogEntry.Action.CREATE: "added",
    LogEntry.Action.UPDATE: "changed",
    LogEntry.Action.DELETE: "deleted",
    LogEntry.Action.ACCESS: "read",
}


@admin.register(LogEntry)
class AuditAdmin(ReadOnlyMixin, LargeTableAdmin):
    """Lists the entries of the audit log. The methods' names are the columns' headings."""

    list_display = ("when", "who", "through", "did", "what", "summary")
    list_filter = ("action", ("content_type", admin.RelatedOnlyFieldListFilter), "timestamp")
    list_select_related = ("content_type",)
    search_fields = ("object_repr", "additional_data__who")
    search_help_text = "The name of what was changed, or of who changed it"
    fields = ("when", "who", "through", "did", "what", "values")

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Allow only superusers, since the log shows every kind of setting."""
        return request.user.is_superuser

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return super().changelist_view(request, {"title": "Audit log"})

    def when(self, entry: LogEntry) -> str:
        return f"{timezone.localtime(entry.timestamp):%Y-%m-%d %H:%M:%S}"

    def who(self, entry: LogEntry) -> str:
        return str((entry.additional_data or {}).get("who", ""))

    def through(self, entry: LogEntry) -> str:
        return str((entry.additional_data or {}).get("through", ""))

    def did(self, entry: LogEntry) -> str:
        return _ACTION_VERBS[entry.action]

    def what(self, entry: LogEntry) -> str:
        return f"{capfirst(entry.content_type.name)} {entry.object_repr}"

    def summary(self, entry: LogEntry) -> str:
        if entry.action != LogEntry.Action.UPDATE:
            return ""
        parts = (f"{name}: {old or '-'} → {new or '-'}" for name, old, new in changed_fields(entry))
        return Truncator("; ".join(parts)).chars(160)

    @admin.display(description="before and after")
    def values(self, entry: LogEntry) -> str:
        return render_to_string("admin/differences.html", {"rows": changed_fields(entry)})
