"""Applying a site file with a list of what that changes, or only previewing it.

A preview makes the real changes, with every check, and then rolls them back. The list is read from
the audit entries that they made, so it cannot differ from what applying would do.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

from auditlog.models import LogEntry
from django.db import transaction
from django.db.models import Max

from scheduling.admin import pruning
from scheduling.admin.audit_entries import changed_fields
from scheduling.config import cluster_config, validation
from scheduling.config.change_checks import checked_change
from scheduling.db.locking import scheduler_lock
from scheduling.dialects import hostlist
from scheduling.sitefile import applying
from scheduling.sitefile.schema import SiteFile

# Others write these without the scheduler lock, and no site file does.
_UNRELATED_MODELS = ("token", "template", "announcement")
_VERBS = {LogEntry.Action.CREATE: "add", LogEntry.Action.DELETE: "remove"}


class Outcome(NamedTuple):
    """A line for each change, and warnings, which include the contradictions that then stand."""

    changes: list[str]
    warnings: list[str]


def apply(file: SiteFile, *, prune: bool, dry_run: bool, is_site_file: bool = True) -> Outcome:
    """Apply a file, or the API's keys. Raises `SiteFileError` or `Contradiction`."""
    last_entry_id: int | None = None
    with ExitStack() as stack:

        def lock() -> AbstractContextManager[object]:
            """Take the lock when it is first needed, after the comparison, and then keep it."""
            nonlocal last_entry_id
            if last_entry_id is None:
                cluster_config.current()
                stack.enter_context(scheduler_lock())
                stack.enter_context(transaction.atomic())
                if dry_run:
                    stack.callback(transaction.set_rollback, True)
                stack.enter_context(checked_change(is_site_file=is_site_file))
                last_entry_id = LogEntry.objects.aggregate(id=Max("id"))["id"] or 0
            return transaction.atomic()

        warnings = applying.apply(file, keep_grants=is_site_file, lock=lock)
        if prune:
            with lock():
                warnings += pruning.prune(file)
        entries = []
        if last_entry_id is not None:
            made = LogEntry.objects.filter(id__gt=last_entry_id).select_related("content_type")
            entries = list(made.exclude(content_type__model__in=_UNRELATED_MODELS).order_by("id"))
        warnings += [finding.text for finding in validation.find_contradictions()]
    return Outcome(_describe(entries), warnings)


def _describe(entries: Iterable[LogEntry]) -> list[str]:
    """Return a line for each entry. Nodes that change alike share one."""
    names: defaultdict[tuple[str, str, str, int], list[str]] = defaultdict(list)
    for entry in entries:
        kind = str(entry.content_type.name)
        details = "" if entry.action in _VERBS else ": " + "; ".join(_describe_fields(entry))
        verb = _VERBS.get(entry.action, "change")
        names[verb, kind, details, 0 if kind == "node" else entry.pk].append(entry.object_repr)
    return [
        f"{verb} {kind} {hostlist.fold(each) if kind == 'node' else each[0]}{details}"
        for (verb, kind, details, _), each in names.items()
    ]


def _describe_fields(entry: LogEntry) -> Iterable[str]:
    for label, old, new in changed_fields(entry):
        if label in ("nodes added", "nodes removed"):
            yield f"{label}: {hostlist.fold(sorted((old or new).split(', ')))}"
        elif label.endswith((" added", " removed")):
            yield f"{label}: {old or new}"
        else:
            yield f"{label} {old or '(none)'} -> {new or '(none)'}"
