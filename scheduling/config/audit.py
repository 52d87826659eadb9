"""The audit log: who changed a setting, when, and from what to what.

django-auditlog keeps the entries. It sees `save` and `delete`, but not a queryset's `update` or
`bulk_create`, so use this module's `update`. Jobs have their events and the ledger is its own
record, so a pass of the scheduler writes no entry.
"""

import os
import pwd
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from auditlog.diff import model_instance_diff
from auditlog.models import LogEntry
from auditlog.registry import auditlog
from auditlog.signals import post_log, pre_log
from django.contrib.auth.models import Group, User
from django.contrib.contenttypes.models import ContentType
from django.db import models, transaction

from nodes.models import Node
from scheduling import models as tables
from scheduling.core.errors import printable
from scheduling.db import bulk_upsert, lock_holds

SYSTEM_ACTOR = "Fairway"
_current_source = ContextVar[tuple[str, Callable[[], object]] | None]("audit_source", default=None)

_AUDITED_MODELS: tuple[type[models.Model], ...] = (
    *(tables.Site, Node, tables.Queue, tables.Route, tables.ParallelEnvironment, tables.Resource),
    *(tables.Limit, tables.Reservation, tables.Project, tables.Membership, tables.Allocation),
    *(tables.Template, tables.Announcement, User, Group, tables.Profile, tables.Token),
    *(tables.AllocationRequest, tables.Qos),
)
_IGNORED_FIELDS = {
    *("id", "key", "digest", "last_login", "used_at", "times", "request_json", "charged_until"),
    *("connected", "facts", "last_error", "last_fault", "offered_key"),  # Written by the scheduler.
    "failed_check",
}
# Rows that are edited on another row's page, and so belong in that row's history too.
_PARENT_FIELDS: dict[type[models.Model], tuple[str, ...]] = {
    tables.Route: ("queue",),
    tables.Membership: ("project", "user"),
    tables.Allocation: ("project",),
    tables.AllocationRequest: ("project",),
    tables.Profile: ("user",),
    tables.Token: ("user",),
}


@contextmanager
def attributed_to(source: str, author: Callable[[], object]) -> Iterator[None]:
    """Record the block's changes as made through `source`, such as "portal", by `author`.

    `author` returns a user or a name. It is called only if it is needed. The block's holds of the
    scheduler lock are attributed in the same way.
    """
    token = _current_source.set((source, author))
    try:
        with lock_holds.operation(source, author):
            yield
    finally:
        _current_source.reset(token)


def update(rows: "models.QuerySet[Any]", **values: Any) -> int:
    """Update the rows, with an audit entry for each that changes. Return how many changed."""
    changed = 0
    with transaction.atomic():
        for row in rows.all():
            old = {name: getattr(row, name) for name in values}
            if old != values and rows.filter(pk=row.pk).update(**values):
                changed += 1
                names = [n for n in values if old[n] != values[n] and n not in _IGNORED_FIELDS]
                changes = {name: [str(old[name]), str(values[name])] for name in names}
                LogEntry.objects.log_create(
                    row, action=LogEntry.Action.UPDATE, changes=changes or None
                )
    return changed


def new_entry(old: models.Model | None, new: models.Model) -> LogEntry | None:
    """Return the entry that saving a row would make, if any. The row need not be stored yet."""
    if not (changes := model_instance_diff(old, new)):
        return None
    entry = LogEntry(
        content_type=ContentType.objects.get_for_model(new),
        object_repr=str(new),
        action=LogEntry.Action.UPDATE if old else LogEntry.Action.CREATE,
        changes=changes,
    )
    _set_author(entry)
    return entry


def write_entries(entries: Sequence[tuple[models.Model, LogEntry]]) -> None:
    """Store entries from `new_entry`, each given with its row, once the rows are stored."""
    for row, entry in entries:
        entry.object_id, entry.object_pk = row.pk, str(row.pk)
        entry.additional_data |= _parent_ids(row)
    bulk_upsert.write(entry for _, entry in entries)


def history(row: models.Model) -> "models.QuerySet[Any]":
    """Return the entries about a row and about the rows that are edited on its page."""
    child_entries = LogEntry.objects.filter(
        **{f"additional_data__{row._meta.model_name}_id": row.pk}
    )
    entries: models.QuerySet[Any] = LogEntry.objects.get_for_object(row) | child_entries
    return entries


def mask_value(value: str) -> str:
    """Return what the log shows in place of a password."""
    return "(hidden)"


def unix_account() -> str:
    """Return this process's Unix account, with the user behind it if `sudo` was used."""
    try:
        account = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        account = f"uid {os.getuid()}"
    sudo_user = os.environ.get("SUDO_USER", account)
    return printable(account if sudo_user == account else f"{sudo_user} as {account}")


def _source_and_author() -> tuple[str, object]:
    """Return the current source and author. If none was set, it is the `fairway` command."""
    source, author = _current_source.get() or (" ".join(["fairway", *sys.argv[1:2]]), unix_account)
    return printable(source), author()


def _set_author(instance: LogEntry, **_: Any) -> None:
    if instance.pk is None:
        source, author = _source_and_author()
        instance.actor_id = author.pk if isinstance(author, User) else None
        instance.additional_data = {"who": str(author), "through": source}


def _parent_ids(row: models.Model) -> dict[str, int]:
    return {f"{name}_id": getattr(row, f"{name}_id") for name in _PARENT_FIELDS.get(type(row), ())}


def _link_to_parents(instance: models.Model, log_entry: LogEntry | None, **_: Any) -> None:
    if log_entry and (parent_ids := _parent_ids(instance)):
        log_entry.additional_data |= parent_ids
        log_entry.save(update_fields=["additional_data"])


def _should_log_template(instance: tables.Template, **_: Any) -> bool:
    """Skip what users do to their own private templates, which are not settings of the site."""
    if instance.site_wide or instance.project_id:
        return True
    _source, author = _source_and_author()
    if author != instance.owner:
        return True
    stored = tables.Template.objects.filter(pk=instance.pk)
    return stored.exclude(site_wide=False, project=None).exists()


def register_models() -> None:
    """Register the audited models with django-auditlog. The app calls this at start-up."""
    for model in _AUDITED_MODELS:
        auditlog.register(
            model,
            include_fields=[f.name for f in model._meta.fields if f.name not in _IGNORED_FIELDS],
            m2m_fields={field.name for field in model._meta.many_to_many},
            mask_fields=["password"],
            mask_callable=f"{__name__}.{mask_value.__name__}",
        )
    models.signals.pre_save.connect(_set_author, LogEntry)
    pre_log.connect(_should_log_template, tables.Template)
    post_log.connect(_link_to_parents)
