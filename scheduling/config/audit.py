"""Who changed a setting, when, and from what to what. django-auditlog keeps the entries.

It sees `save` and `delete`, and not a queryset's `update` or `bulk_create`: use `update` here.
Jobs have their events and the ledger is its own record, so a pass of the loop writes no entry.
"""

import os
import pwd
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from auditlog.models import LogEntry
from auditlog.registry import auditlog
from auditlog.signals import post_log, pre_log
from django.contrib.auth.models import Group, User
from django.db import models, transaction

from nodes.models import Node
from scheduling import models as tables
from scheduling.core.errors import printable

SYSTEM_ACTOR = "Fairway"
_door = ContextVar[tuple[str, Callable[[], object]] | None]("door", default=None)

_WATCHED: tuple[type[models.Model], ...] = (
    *(tables.Site, Node, tables.Queue, tables.Route, tables.ParallelEnvironment, tables.Resource),
    *(tables.Limit, tables.Reservation, tables.Project, tables.Membership, tables.Allocation),
    *(tables.Template, tables.Announcement, User, Group, tables.Profile, tables.Token),
    tables.AllocationRequest,
)
_LEFT_OUT = {
    *("id", "key", "digest", "last_login", "used_at", "times", "request_json", "charged_until"),
    *("connected", "facts", "last_error", "last_fault", "offered_key"),  # The loop's, of a node.
}
# Rows that are edited on another's page, and so belong in its history.
_PART_OF: dict[type[models.Model], tuple[str, ...]] = {
    tables.Route: ("queue",),
    tables.Membership: ("project", "user"),
    tables.Allocation: ("project",),
    tables.AllocationRequest: ("project",),
    tables.Profile: ("user",),
    tables.Token: ("user",),
}


@contextmanager
def through(door: str, who: Callable[[], object]) -> Iterator[None]:
    """Sign the changes in the block. `who` gives a user or a name, and is asked only if needed."""
    token = _door.set((door, who))
    try:
        yield
    finally:
        _door.reset(token)


def update(rows: "models.QuerySet[Any]", **values: Any) -> int:
    """As the queryset's own, with an entry for each row that changes. Returns how many did."""
    changed = 0
    with transaction.atomic():
        for row in rows.all():
            old = {name: getattr(row, name) for name in values}
            if old != values and rows.filter(pk=row.pk).update(**values):
                changed += 1
                names = [n for n in values if old[n] != values[n] and n not in _LEFT_OUT]
                changes = {name: [str(old[name]), str(values[name])] for name in names}
                LogEntry.objects.log_create(
                    row, action=LogEntry.Action.UPDATE, changes=changes or None
                )
    return changed


def history(row: models.Model) -> "models.QuerySet[Any]":
    parts = LogEntry.objects.filter(**{f"additional_data__{row._meta.model_name}_id": row.pk})
    found: models.QuerySet[Any] = LogEntry.objects.get_for_object(row) | parts
    return found


def hide(value: str) -> str:
    return "(hidden)"


def _account() -> str:
    try:
        account = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        account = f"uid {os.getuid()}"
    behind = os.environ.get("SUDO_USER", account)
    return printable(account if behind == account else f"{behind} as {account}")


def _signer() -> tuple[str, object]:
    """What came through no other door came from a `fairway` command."""
    door, who = _door.get() or (" ".join(["fairway", *sys.argv[1:2]]), _account)
    return printable(door), who()


def _sign(instance: LogEntry, **_: Any) -> None:
    if instance.pk is None:
        door, who = _signer()
        instance.actor_id = who.pk if isinstance(who, User) else None
        instance.additional_data = {"who": str(who), "through": door}


def _file_under_owners(instance: models.Model, log_entry: LogEntry | None, **_: Any) -> None:
    if log_entry and (owners := _PART_OF.get(type(instance))):
        log_entry.additional_data |= {f"{o}_id": getattr(instance, f"{o}_id") for o in owners}
        log_entry.save(update_fields=["additional_data"])


def _concerns_others(instance: tables.Template, **_: Any) -> bool:
    """What users do with their private templates is no setting of the site's."""
    if instance.site_wide or instance.project_id or _signer()[1] != instance.owner:
        return True
    stored = tables.Template.objects.filter(pk=instance.pk)
    return stored.exclude(site_wide=False, project=None).exists()


def watch() -> None:
    for model in _WATCHED:
        auditlog.register(
            model,
            include_fields=[f.name for f in model._meta.fields if f.name not in _LEFT_OUT],
            m2m_fields={field.name for field in model._meta.many_to_many},
            mask_fields=["password"],
            mask_callable=f"{__name__}.hide",
        )
    models.signals.pre_save.connect(_sign, LogEntry)
    pre_log.connect(_concerns_others, tables.Template)
    post_log.connect(_file_under_owners)
