"""The log of which part of the settings each new version changed.

A process that holds an earlier version reads the log, and then reads only those parts again. If the
log does not lead from its version to the new one, as after a rollback, it reads everything.
"""

from collections.abc import Iterable
from enum import StrEnum

from scheduling.db.locking import scheduler_lock
from scheduling.models import SchedulerState, SettingsChange
from scheduling.models.site import random_key

ENTRIES_KEPT = 2000
_ENTRIES_BETWEEN_PRUNING = 100


class Part(StrEnum):
    """What a change touched. The first three are logged with the ids of their rows."""

    NODES = "nodes"
    MEMBERS = "members"
    RESERVATIONS = "reservations"
    SITE = "site"
    QUEUES = "queues"  # With their routes, the parallel environments and the QOS.
    LIMITS = "limits"
    PROJECTS = "projects"  # Anything but a name.
    USERS = "users"  # Likewise.
    BUDGETS = "budgets"  # Allocations and the ledger, which only the loop keeps.
    EVERYTHING = "everything"  # Such as a resource, or a name by which other settings refer.


Changes = dict[Part, set[int]]


def record(part: Part, ids: Iterable[int] = ()) -> str:
    """Give the settings a new version in which this part has changed, and return the version."""
    version = random_key()
    with scheduler_lock() as scheduler_state:
        SchedulerState.objects.update(settings_version=version)
        entry = SettingsChange.objects.create(
            previous=scheduler_state.settings_version, version=version, part=part, ids=sorted(ids)
        )
        if entry.pk % _ENTRIES_BETWEEN_PRUNING == 0:
            SettingsChange.objects.filter(pk__lte=entry.pk - ENTRIES_KEPT).delete()
    return version


def between(old_version: str, new_version: str) -> Changes | None:
    """Return what changed from one version to a later one, or None if the log does not say."""
    if old_version == new_version:
        return {}
    first = SettingsChange.objects.filter(previous=old_version).order_by("pk").values("pk")[:1]
    entries = SettingsChange.objects.filter(pk__gte=first).order_by("pk")
    changes: Changes = {}
    reached = old_version
    for previous, version, part, ids in entries.values_list("previous", "version", "part", "ids"):
        if previous != reached:
            return None
        changes.setdefault(Part(part), set()).update(ids)
        if (reached := version) == new_version:
            return changes
    return None
