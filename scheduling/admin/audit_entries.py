"""Showing an entry of the audit log as the fields that it changed."""

from collections.abc import Iterator

from auditlog.models import LogEntry
from django.core.exceptions import FieldDoesNotExist

from scheduling.core import units

_EMPTY_VALUES = ("None", "", "null", "[]", "{}")


def _format_value(field_name: str, value: str) -> str:
    """Format a value, which the log stores as text, as the admin's forms would show it."""
    if value.isdecimal() and field_name.endswith("_seconds"):
        return units.format_duration(int(value))
    if value.isdecimal() and field_name.endswith("_bytes"):
        return units.format_exact_size(int(value))
    return "" if value in _EMPTY_VALUES else {"True": "yes", "False": "no"}.get(value, value)


def changed_fields(entry: LogEntry) -> Iterator[tuple[str, str, str]]:
    """Yield the label of each changed field, with its value before and after."""
    model = entry.content_type.model_class()
    for name, change in sorted(entry.changes_dict.items()):
        try:
            label = str(model._meta.get_field(name).verbose_name) if model else name
        except FieldDoesNotExist:
            label = name
        if isinstance(change, dict):  # A many-to-many field.
            names = ", ".join(change["objects"])
            added = change["operation"] == "add"
            yield (f"{label} added", "", names) if added else (f"{label} removed", names, "")
        else:
            old, new = (_format_value(name, value) for value in change)
            if old or new:
                yield label, old, new
