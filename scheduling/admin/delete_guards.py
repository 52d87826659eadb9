"""What may not be deleted or renamed, and what to do instead."""

import json
from collections.abc import Iterator
from typing import Any

from auditlog.models import LogEntry
from django.contrib.auth.models import Group, User
from django.db import models
from django.db.models import Count, Q

from nodes.models import Node
from scheduling.accounting import days
from scheduling.cluster import draining
from scheduling.config import user_rules
from scheduling.models import (
    Allocation,
    Attempt,
    Job,
    Limit,
    ParallelEnvironment,
    Project,
    Queue,
    Reservation,
    Resource,
    Route,
    Site,
    Template,
    Usage,
)

_INSTEAD: dict[type[models.Model], str] = {
    User: "Untick “Active” instead, which ends their access.",
    Project: "Remove its members and untick “Open” instead.",
    Queue: "Close it instead.",
}


def has_live_jobs(row: models.Model) -> bool:
    """Jobs hold most names as text, in their specs."""
    name = json.dumps(str(row))
    about: dict[type[models.Model], Q] = {
        Queue: Q(queue=row.pk) | _says(name) | _says(f"{name[:-1]}@"),
        Project: Q(project=row.pk),
        Node: _says(name) | _says(f"@{name[1:]}"),
        Resource: _says(f"{name}:"),
        ParallelEnvironment: _says(f'"parallel_environment": {name}'),
        Reservation: _says(f'"reservation": "{row.pk}"'),
    }
    wanted = about.get(type(row))
    return wanted is not None and Job.objects.filter(wanted, ended_at=None).exists()


def _says(text: str) -> Q:
    return Q(spec_json__icontains=text)


def obstacles(row: models.Model) -> list[str]:
    """Each is found without reading the history itself, which may be a million jobs."""
    return [*_history(row), *_settings(row)]


def _history(row: models.Model) -> Iterator[str]:
    kept = set()
    for link in row._meta.get_fields(include_hidden=True):
        if isinstance(link, models.ManyToOneRel) and link.on_delete is models.PROTECT:
            other: Any = link.related_model
            if (
                other not in (Route, Site)
                and other.objects.filter(**{link.field.name: row}).exists()
            ):
                kept.add("recorded use" if other is Usage else str(other._meta.verbose_name_plural))
    if isinstance(row, User) and LogEntry.objects.filter(actor=row).exists():
        kept.add("changes in the audit log")
    if kept:
        yield f"It has {', '.join(sorted(kept))}. {_INSTEAD.get(type(row), '')}".strip()
    elif has_live_jobs(row):
        yield "Unfinished jobs ask for it. Wait for them, or cancel them first."
    if isinstance(row, Node):
        if why := draining.why_not_removable([row]):
            yield f"{why[0].upper()}{why[1:]}."
        elif Attempt.objects.filter(node=row).exists():
            yield (
                f"Jobs have run on it. Drain it or, if it is gone for good, run "
                f"`fairway node remove {row}`, which keeps their history."
            )
    if isinstance(row, Allocation):
        period = {"day__gte": row.starts_on, "day__lte": row.ends_on}
        used = Usage.objects.filter(project=row.project, **{k: v for k, v in period.items() if v})
        running = Attempt.objects.filter(ended_at=None, job__project=row.project)
        if used.exists() or (row.covers(days.today()) and running.exists()):
            yield "Jobs have drawn on it. Lower its hours, or give it an earlier end, instead."


def _settings(row: models.Model) -> Iterator[str]:
    """What would silently go with it, or come to mean something else."""

    def each(rows: "models.QuerySet[Any]", text: str) -> Iterator[str]:
        return (text.format(found) for found in rows[:10])

    def only_of(model: Any, field: str) -> Any:
        listing = model.objects.filter(pk__in=model.objects.filter(**{field: row}))
        return listing.annotate(size=Count(field)).filter(size=1)

    if isinstance(row, Queue | Project | User):
        limits = Limit.objects.filter(**{str(row._meta.model_name): row})
        yield from each(limits, "The limit {} is about it. Delete or change that first.")
    if isinstance(row, Project | User):
        own, other = ("users", "projects") if isinstance(row, User) else ("projects", "users")
        yield from each(
            only_of(Queue, own).filter(**{other: None}),
            "The queue {} is open to it alone, and would be open to all. Change its access first.",
        )
    if isinstance(row, Queue):
        routes = Route.objects.filter(Q(queue=row) | Q(destination=row))
        yield from each(routes, "There is a route from {}. Remove it first.")
        yield from each(
            only_of(ParallelEnvironment, "queues"),
            "The parallel environment {} is in it alone, and would be in all. Change that first.",
        )
        if Site.objects.filter(default_queue=row).exists():
            yield "It is the default queue. Choose another in the site settings first."
    if isinstance(row, User):
        shared = Template.objects.filter(owner=row).exclude(site_wide=False, project=None)
        yield from each(shared, "Others use their template {}. Give it another owner first.")
        if Site.objects.filter(operator=row).exists():
            yield "They run `fairway up`."
        if why := user_rules.why_needed_as_admin(row):
            yield why
    if isinstance(row, Group) and row.user_set.exists():
        yield "It has members, who would lose its permissions. Take them out first."
    if isinstance(row, Resource):
        nodes = Node.objects.filter(resources__has_key=row.name)
        yield from each(nodes, "The node {} has it. Take it out of that node's resources first.")
