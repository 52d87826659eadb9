"""The audit log, which nobody can change here."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from auditlog.models import LogEntry
from django.contrib import admin
from django.core.exceptions import FieldDoesNotExist
from django.http import HttpRequest
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.text import Truncator, capfirst

from scheduling.admin.base import LongList, ReadOnly
from scheduling.core import units

import_module("auditlog.admin")
admin.site.unregister(LogEntry)
_NOTHING = ("None", "", "null", "[]", "{}")


def _plain(name: str, value: str) -> str:
    if value.isdecimal() and name.endswith(("_seconds", "_bytes")):
        return (units.clock if name.endswith("_seconds") else units.exact_size)(int(value))
    return "" if value in _NOTHING else {"True": "yes", "False": "no"}.get(value, value)


def differences(entry: LogEntry) -> Iterator[tuple[str, str, str]]:
    """Each field's label, with its value before and after."""
    model = entry.content_type.model_class()
    for name, change in sorted(entry.changes_dict.items()):
        try:
            label = str(model._meta.get_field(name).verbose_name) if model else name
        except FieldDoesNotExist:
            label = name
        if isinstance(change, dict):
            names = ", ".join(change["objects"])
            added = change["operation"] == "add"
            yield (f"{label} added", "", names) if added else (f"{label} removed", names, "")
        elif any(values := [_plain(name, value) for value in change]):
            yield label, values[0], values[1]


@admin.register(LogEntry)
class AuditAdmin(ReadOnly, LongList):
    list_display = ("when", "who", "through", "did", "what", "summary")
    list_filter = ("action", ("content_type", admin.RelatedOnlyFieldListFilter), "timestamp")
    list_select_related = ("content_type",)
    search_fields = ("object_repr", "additional_data__who")
    search_help_text = "The name of what was changed, or of who changed it"
    fields = ("when", "who", "through", "did", "what", "values")

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """It shows every kind of setting, so no lesser permission is enough."""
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
        return ("added", "changed", "deleted", "read")[int(entry.action)]

    def what(self, entry: LogEntry) -> str:
        return f"{capfirst(entry.content_type.name)} {entry.object_repr}"

    def summary(self, entry: LogEntry) -> str:
        if entry.action != LogEntry.Action.UPDATE:
            return ""
        parts = (f"{name}: {old or '-'} → {new or '-'}" for name, old, new in differences(entry))
        return Truncator("; ".join(parts)).chars(160)

    @admin.display(description="before and after")
    def values(self, entry: LogEntry) -> str:
        return render_to_string("admin/differences.html", {"rows": differences(entry)})
