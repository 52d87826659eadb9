"""The signal handlers by which saving or deleting a row announces the part that it changes."""

from typing import Any

from django.contrib.auth.models import User
from django.db.models import Model, signals

from nodes.models import Node
from scheduling.config.cluster_config import announce_change
from scheduling.config.settings_log import Part
from scheduling.models import (
    Allocation,
    Limit,
    Membership,
    ParallelEnvironment,
    Project,
    Qos,
    Queue,
    Reservation,
    Resource,
    Route,
    Site,
)

PARTS: dict[type[Model], Part] = {
    Site: Part.SITE,
    Queue: Part.QUEUES,
    Qos: Part.QUEUES,
    Route: Part.QUEUES,
    ParallelEnvironment: Part.QUEUES,
    Node: Part.NODES,
    Resource: Part.EVERYTHING,
    Limit: Part.LIMITS,
    Reservation: Part.RESERVATIONS,
    Project: Part.PROJECTS,
    Membership: Part.MEMBERS,
    Allocation: Part.BUDGETS,
    User: Part.USERS,
}
_CHANGED_PART = "_changed_part"  # An attribute by which a row's two signals communicate.


def _before_saving_user(instance: User, **_: Any) -> None:
    """Note what the save changes. Most, as at sign-in, change nothing that is cached."""
    rows = User.objects.filter(pk=instance.pk).values_list("username", "is_active", "is_superuser")
    name, *flags = (instance.pk and rows.first()) or (
        instance.username,
        True,
        instance.is_superuser,
    )
    part = None
    if name != instance.username:
        part = Part.EVERYTHING
    elif flags != [instance.is_active, instance.is_superuser]:
        part = Part.USERS
    vars(instance)[_CHANGED_PART] = part


def _before_saving_project(instance: Project, **_: Any) -> None:
    if Project.objects.filter(pk=instance.pk).exclude(name=instance.name).exists():
        vars(instance)[_CHANGED_PART] = Part.EVERYTHING


def _after_saving(sender: type[Model], instance: Model, **_: Any) -> None:
    if part := vars(instance).pop(_CHANGED_PART, PARTS[sender]):
        announce_change(part, [instance.pk])


def _after_deleting(sender: type[Model], instance: Model, **_: Any) -> None:
    """Links to a deleted row go without a signal, so the parts that hold them are named too."""
    announce_change(Part.EVERYTHING if sender in (User, Project) else PARTS[sender], [instance.pk])
    if sender is Node:
        announce_change(Part.QUEUES)


def _after_linking(
    instance: Model, action: str, reverse: bool, pk_set: set[int] | None, **_: Any
) -> None:
    if action.startswith("post_") and pk_set != set():
        announce_change(Part.EVERYTHING if reverse else PARTS[type(instance)], [instance.pk])


def watch_for_changes() -> None:
    """Connect the signals. The app calls this at start-up."""
    signals.pre_save.connect(_before_saving_user, User)
    signals.pre_save.connect(_before_saving_project, Project)
    for model in PARTS:
        signals.post_save.connect(_after_saving, model)
        signals.post_delete.connect(_after_deleting, model)
        for field in model._meta.many_to_many if model is not User else ():
            signals.m2m_changed.connect(_after_linking, field.remote_field.through)
