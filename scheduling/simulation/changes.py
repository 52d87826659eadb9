"""Changes to shares and limits: checked, tried in memory, and at last saved."""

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

_CAPS = {"cores": "cap on cores", "running_jobs": "cap on running jobs"}
SETTINGS = {
    "project": {"shares": "shares"},
    "queue": {
        "min_walltime_seconds": "min walltime",
        "max_walltime_seconds": "max walltime",
        "default_walltime_seconds": "default walltime",
        "priority": "priority",
        **_CAPS,  # Kept in the limit that is for the whole queue.
    },
    "limit": {**_CAPS, "gpus": "cap on GPUs"},
    "site": {"backfill_depth": "backfill depth"},
}
_MODELS: dict[str, Any] = {"project": Project, "queue": Queue, "limit": Limit}
MAX_CHANGES = 1000


class Change(NamedTuple):
    kind: str
    name: str  # Empty for the site.
    setting: str
    new: int | None
    old: int | None = None

    @property
    def subject(self) -> str:
        return f"{self.kind} {self.name}".strip()

    @property
    def label(self) -> str:
        return SETTINGS[self.kind][self.setting]

    @property
    def texts(self) -> list[str]:
        """The old value and the new."""
        show = units.clock if self.setting.endswith("_seconds") else "{:,}".format
        return ["none" if value is None else show(value) for value in (self.old, self.new)]


def whole_queue_limits() -> dict[int | None, Limit]:
    """By queue, the first limit that is for all its jobs together."""
    limits = Limit.objects.filter(project=None, user=None, per="").exclude(queue=None)
    return {limit.queue_id: limit for limit in limits.reverse()}


def _row(change: Change) -> Model:
    if change.setting not in SETTINGS[change.kind]:
        known = ", ".join(SETTINGS[change.kind])
        raise RequestError(ErrorCode.VALUE, f"a {change.kind}'s settings are: {known}")
    if change.kind == "site":
        return Site.objects.get()
    row: Model | None = _MODELS[change.kind].objects.filter(name=printable(change.name)).first()
    if not row:
        raise RequestError(ErrorCode.VALUE, f"there is no {change.kind} {excerpt(change.name)}")
    if not (isinstance(row, Queue) and change.setting in _CAPS):
        return row
    if row.routes.exists():
        raise RequestError(ErrorCode.VALUE, f"the queue {row} only routes, so it takes no cap")
    name = row.name
    while Limit.objects.filter(name=name).exists():
        name += "_"
    return whole_queue_limits().get(row.pk) or Limit(name=name, queue=row)


def _is_empty(row: Model) -> bool:
    return isinstance(row, Limit) and all(getattr(row, cap) is None for cap in Limit.CAPS)


def edit(wanted: Iterable[Change]) -> dict[Model | str, tuple[Model, list[Change]]]:
    """The rows that change, valid and unsaved, each with its changes and their old values."""
    rows: dict[Model | str, tuple[Model, list[Change]]] = {}
    for change in wanted:
        row = _row(change)
        row, made = rows.setdefault(row if row.pk else str(row), (row, []))
        if any(earlier.setting == change.setting for earlier in made):
            raise RequestError(
                ErrorCode.VALUE, f"{change.subject}: its {change.label} is given twice"
            )
        if (old := getattr(row, change.setting)) != change.new:
            setattr(row, change.setting, change.new)
            made.append(change._replace(old=old))
    for row, made in rows.values():
        try:
            if made and not _is_empty(row):
                changed = {change.setting for change in made}
                row.clean_fields({field.name for field in row._meta.fields} - changed)
                row.clean()
        except ValidationError as error:
            setting, (text, *_) = next(iter(error.message_dict.items()))
            label = SETTINGS[made[0].kind].get(setting, setting)
            raise RequestError(
                ErrorCode.VALUE, f"{made[0].subject}, {label}: {text.rstrip('.')}"
            ) from None
    return {key: entry for key, entry in rows.items() if entry[1]}


def checked(wanted: Iterable[Change]) -> list[Change]:
    """With their old values. They are saved and undone, since saving has checks of its own."""
    with scheduler_lock():
        changes = [change for _, made in edit(wanted).values() for change in made]
        save(changes)
        transaction.set_rollback(True)
    return changes


def setting_with(changes: Iterable[Change]) -> history.Setting:
    """Nothing is written, so the turn is not needed."""
    config, shares = found = history.present()
    cluster = config.cluster
    queues, limits = dict(cluster.queues), {rule.name: rule for rule in cluster.limits}
    policy = cluster.policy
    for row, _ in edit(changes).values():
        if isinstance(row, Project):
            shares.of_projects[row.name] = row.shares
        elif isinstance(row, Site):
            policy = replace(policy, backfill_depth=row.backfill_depth)
        elif isinstance(row, Queue):
            for setting in SETTINGS["queue"].keys() - _CAPS.keys():
                setattr(config.queues[row.name], setting, getattr(row, setting))
            if row.name in queues:
                queues[row.name] = replace(queues[row.name], priority=row.priority)
        elif isinstance(row, Limit):
            rule = limits.get(row.name) or LimitRule(row.name, str(row.queue))
            limits[row.name] = replace(rule, caps=row.caps)
    config.cluster = replace(cluster, queues=queues, limits=tuple(limits.values()), policy=policy)
    return found


def save(changes: list[Change]) -> list[str]:
    """Call with the turn. A limit that is left with no cap is deleted. Returns any warnings."""
    rows = edit(changes).values()
    for change in (change for _, made in rows for change in made if change not in changes):
        message = f"{change.subject}: its {change.label} became {change.texts[0]} after the replay"
        raise RequestError(ErrorCode.STATE, f"{message}; replay again")
    with checked_change() as warnings:
        for row, _ in rows:
            if not _is_empty(row):
                row.save()
            else:
                row.delete()
    return warnings
