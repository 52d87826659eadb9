"""Showing an entry of the audit log as the fields that it changed."""

from collections.abc import Iterator

from auditlog.models import LogEntry
from django.core.exceptions import FieldDoesNotExist

from scheduling.core import units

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
