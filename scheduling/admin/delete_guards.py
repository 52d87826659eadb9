"""Which rows the admin may not delete or rename, and what to do instead."""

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
    Profile,
    Project,
    Qos,
    Queue,
    Reservation,
    Resource,
    Route,
    Site,
    Template,
    Usage,
)

_ALTERNATIVES: dict[type[models.Model], str] = {
    User: "Untick “Active” instead, which ends their access.",
    Project: "Remove its members and untick “Open” instead.",
    Queue: "Close it instead.",
}


def has_unfinished_jobs(row: models.Model) -> bool:
    """Return whether an unfinished job refers to the row. Most references are names in specs."""
    name = json.dumps(str(row))  # In quotes, as in the stored JSON.
    filters: dict[type[models.Model], Q] = {
        Queue: Q(queue=row.pk) | _spec_contains(name) | _spec_contains(f"{name[:-1]}@"),
        Project: Q(project=row.pk),
        Node: _spec_contains(name) | _spec_contains(f"@{name[1:]}"),
        Resource: _spec_contains(f"{name}:"),
        ParallelEnvironment: _spec_contains(f'"parallel_environment": {name}'),
        Reservation: _spec_contains(f'"reservation": "{row.pk}"'),
    }
    job_filter = filters.get(type(row))
    return job_filter is not None and Job.objects.filter(job_filter, ended_at=None).exists()


def _spec_contains(text: str) -> Q:
    return Q(spec_json__icontains=text)


def reasons_not_to_delete(row: models.Model) -> list[str]:
    """Return a sentence for each reason not to delete the row.

    None of the checks reads the history itself, which may be a million jobs.
    """
    return [*_reasons_from_history(row), *_reasons_from_settings(row)]


def reasons_from_settings(row: models.Model) -> list[str]:
    """Return only the reasons that come from other settings."""
    return list(_reasons_from_settings(row))


def _reasons_from_history(row: models.Model) -> Iterator[str]:
    """Yield the reasons that come from jobs and other records that refer to the row."""
    kept = set()
    for relation in row._meta.get_fields(include_hidden=True):
        if isinstance(relation, models.ManyToOneRel) and relation.on_delete is models.PROTECT:
            other: Any = relation.related_model
            # These are settings, which have their own messages.
            if other in (Route, Site) or isinstance(row, Qos):
                continue
            if other.objects.filter(**{relation.field.name: row}).exists():
                kept.add("recorded use" if other is Usage else str(other._meta.verbose_name_plural))
    if isinstance(row, User) and LogEntry.objects.filter(actor=row).exists():
        kept.add("changes in the audit log")
    if kept:
        yield f"It has {', '.join(sorted(kept))}. {_ALTERNATIVES.get(type(row), '')}".strip()
    elif has_unfinished_jobs(row):
        yield "Unfinished jobs ask for it. Wait for them, or cancel them first."
    if isinstance(row, Node):
        if reason := draining.explain_not_removable([row]):
            yield f"{reason[0].upper()}{reason[1:]}."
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


def _reasons_from_settings(row: models.Model) -> Iterator[str]:
    """Yield the settings that would silently go with the row, or change their meaning."""

    def describe_each(rows: "models.QuerySet[Any]", text: str) -> Iterator[str]:
        return (text.format(setting) for setting in rows[:10])

    def listing_only_row(model: Any, field: str) -> Any:
        listing = model.objects.filter(pk__in=model.objects.filter(**{field: row}))
        return listing.annotate(size=Count(field)).filter(size=1)

    if isinstance(row, Queue | Qos | Project | User):
        limits = Limit.objects.filter(**{str(row._meta.model_name): row})
        yield from describe_each(limits, "The limit {} is about it. Delete or change that first.")
    if isinstance(row, Project | User):
        own, other = ("users", "projects") if isinstance(row, User) else ("projects", "users")
        yield from describe_each(
            listing_only_row(Queue, own).filter(**{other: None}),
            "The queue {} is open to it alone, and would be open to all. Change its access first.",
        )
        yield from describe_each(
            listing_only_row(Qos, own).filter(**{other: None}),
            "The QOS {} is open to it alone, and would be open to all. Change its access first.",
        )
    if isinstance(row, Qos):
        if Job.objects.filter(ended_at=None, qos=row.name).exists():
            yield "Jobs that have not finished have it. Wait for them, or change them."
        for model, whose in ((Site, "the site's"), (Project, "a project's"), (Profile, "a user's")):
            if model._default_manager.filter(default_qos=row).exists():
                yield f"It is {whose} default QOS. Choose another first."
    if isinstance(row, Queue):
        routes = Route.objects.filter(Q(queue=row) | Q(destination=row))
        yield from describe_each(routes, "There is a route from {}. Remove it first.")
        yield from describe_each(
            listing_only_row(ParallelEnvironment, "queues"),
            "The parallel environment {} is in it alone, and would be in all. Change that first.",
        )
        yield from describe_each(
            listing_only_row(Qos, "queues"),
            "The QOS {} is in it alone, and would be in all. Change that first.",
        )
        if Site.objects.filter(default_queue=row).exists():
            yield "It is the default queue. Choose another in the site settings first."
    if isinstance(row, User):
        shared = Template.objects.filter(owner=row).exclude(site_wide=False, project=None)
        yield from describe_each(
            shared, "Others use their template {}. Give it another owner first."
        )
        if Site.objects.filter(operator=row).exists():
            yield "They run `fairway up`."
        if reason := user_rules.explain_needed_as_admin(row):
            yield reason
    if isinstance(row, Group) and row.user_set.exists():
        yield "It has members, who would lose its permissions. Take them out first."
    if isinstance(row, Resource):
        nodes = Node.objects.filter(resources__has_key=row.name)
        yield from describe_each(
            nodes, "The node {} has it. Take it out of that node's resources first."
        )
