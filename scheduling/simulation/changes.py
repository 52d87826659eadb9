"""Proposed changes to shares and limits, which are validated, simulated, and perhaps then saved."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Model

from scheduling.config.change_checks import checked_change
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.db.locking import scheduler_lock
from scheduling.models import Limit, Project, Queue, Site
from scheduling.planner.cluster import LimitRule
from scheduling.simulation import history

_QUEUE_CAPS = {"cores": "cap on cores", "running_jobs": "cap on running jobs"}
# The settings that a replay may change. For each kind of row, the field names and their labels.
SETTINGS = {
    "project": {"shares": "shares"},
    "queue": {
        "min_walltime_seconds": "min walltime",
        "max_walltime_seconds": "max walltime",
        "default_walltime_seconds": "default walltime",
        "priority": "priority",
        **_QUEUE_CAPS,  # These are stored in the `Limit` that covers the whole queue.
    },
    "limit": {**_QUEUE_CAPS, "gpus": "cap on GPUs"},
    "site": {"backfill_depth": "backfill depth"},
}
_MODELS: dict[str, Any] = {"project": Project, "queue": Queue, "limit": Limit}
MAX_CHANGES = 1000


class Change(NamedTuple):
    """A new value for one setting of one row. `Replay.changes` stores these fields by name."""

    kind: str  # A key of `SETTINGS`.
    name: str  # Empty for the site.
    setting: str
    new: int | None
    old: int | None = None

    @property
    def subject(self) -> str:
        """The row as messages name it, such as "queue short"."""
        return f"{self.kind} {self.name}".strip()

    @property
    def label(self) -> str:
        return SETTINGS[self.kind][self.setting]

    @property
    def old_text(self) -> str:
        return self._format(self.old)

    @property
    def new_text(self) -> str:
        return self._format(self.new)

    def _format(self, value: int | None) -> str:
        if value is None:
            return "none"
        return units.format_duration(value) if self.setting.endswith("_seconds") else f"{value:,}"


class _EditedRow(NamedTuple):
    """A row that has been changed in memory, and the changes with their old values."""

    row: Model
    changes: list[Change]


def whole_queue_limits() -> dict[int | None, Limit]:
    """Return, by queue id, the first limit that covers all of that queue's jobs together."""
    limits = Limit.objects.filter(qos=None, project=None, user=None, per="").exclude(queue=None)
    return {limit.queue_id: limit for limit in limits.reverse()}


def validate(proposed: Iterable[Change]) -> list[Change]:
    """Return the changes that differ from the present settings, each with its old value.

    They are saved and rolled back, because saving has checks of its own.
    """
    with scheduler_lock():
        changes = [change for edited in _edit_rows(proposed) for change in edited.changes]
        save(changes)
        transaction.set_rollback(True)
    return changes


def apply_in_memory(changes: Iterable[Change]) -> history.SiteSettings:
    """Return the site's settings with these changes. It writes nothing, and so takes no lock."""
    settings = history.present_settings()
    config = settings.config
    queues = dict(config.cluster.queues)
    limits = {rule.name: rule for rule in config.cluster.limits}
    policy = config.cluster.policy
    for row, _ in _edit_rows(changes):
        if isinstance(row, Project):
            settings.shares.of_projects[row.name] = row.shares
        elif isinstance(row, Site):
            policy = replace(policy, backfill_depth=row.backfill_depth)
        elif isinstance(row, Queue):
            for field_name in SETTINGS["queue"].keys() - _QUEUE_CAPS.keys():
                setattr(config.queues[row.name], field_name, getattr(row, field_name))
            if row.name in queues:
                queues[row.name] = replace(queues[row.name], priority=row.priority)
        elif isinstance(row, Limit):
            rule = limits.get(row.name) or LimitRule(row.name, str(row.queue))
            limits[row.name] = replace(rule, caps=row.caps)
    config.cluster = replace(
        config.cluster, queues=queues, limits=tuple(limits.values()), policy=policy
    )
    return settings


def save(changes: list[Change]) -> list[str]:
    """Save validated changes, and return any warnings. The caller must hold the scheduler lock.

    They are refused if a setting no longer has its old value. A limit left with no cap is deleted.
    """
    edited_rows = _edit_rows(changes)
    for edited in edited_rows:
        for change in edited.changes:
            if change not in changes:
                problem = f"its {change.label} became {change.old_text} after the replay"
                raise RequestError(ErrorCode.STATE, f"{change.subject}: {problem}; replay again")
    with checked_change() as warnings:
        for row, _ in edited_rows:
            if _is_limit_without_caps(row):
                row.delete()
            else:
                row.save()
    return warnings


def _edit_rows(changes: Iterable[Change]) -> list[_EditedRow]:
    """Apply changes to their rows without saving, and return the rows that differ, validated."""
    by_row: dict[Model | str, _EditedRow] = {}
    for change in changes:
        row = _find_row(change)
        key = row if row.pk else str(row)  # An unsaved row cannot be hashed.
        edited = by_row.setdefault(key, _EditedRow(row, []))
        if any(earlier.setting == change.setting for earlier in edited.changes):
            message = f"{change.subject}: its {change.label} is given twice"
            raise RequestError(ErrorCode.VALUE, message)
        old = getattr(edited.row, change.setting)
        if old != change.new:
            setattr(edited.row, change.setting, change.new)
            edited.changes.append(change._replace(old=old))
    edited_rows = [edited for edited in by_row.values() if edited.changes]
    for edited in edited_rows:
        if not _is_limit_without_caps(edited.row):
            _validate_row(edited.row, edited.changes)
    return edited_rows


def _find_row(change: Change) -> Model:
    """Return the row that stores a setting. For a queue's first cap, that is a new `Limit`."""
    if change.setting not in SETTINGS[change.kind]:
        known = ", ".join(SETTINGS[change.kind])
        raise RequestError(ErrorCode.VALUE, f"a {change.kind}'s settings are: {known}")
    if change.kind == "site":
        return Site.objects.get()
    row: Model | None = _MODELS[change.kind].objects.filter(name=printable(change.name)).first()
    if not row:
        raise RequestError(ErrorCode.VALUE, f"there is no {change.kind} {excerpt(change.name)}")
    if isinstance(row, Queue) and change.setting in _QUEUE_CAPS:
        return _limit_for_queue(row)
    return row


def _limit_for_queue(queue: Queue) -> Limit:
    if queue.routes.exists():
        raise RequestError(ErrorCode.VALUE, f"the queue {queue} only routes, so it takes no cap")
    if limit := whole_queue_limits().get(queue.pk):
        return limit
    name = queue.name
    while Limit.objects.filter(name=name).exists():
        name += "_"
    return Limit(name=name, queue=queue)


def _validate_row(row: Model, changes: list[Change]) -> None:
    unchanged = {field.name for field in row._meta.fields} - {change.setting for change in changes}
    try:
        row.clean_fields(exclude=unchanged)
        row.clean()
    except ValidationError as error:
        field_name, messages = next(iter(error.message_dict.items()))
        label = SETTINGS[changes[0].kind].get(field_name, field_name)
        message = f"{changes[0].subject}, {label}: {messages[0].rstrip('.')}"
        raise RequestError(ErrorCode.VALUE, message) from None


def _is_limit_without_caps(row: Model) -> bool:
    return isinstance(row, Limit) and not row.caps
