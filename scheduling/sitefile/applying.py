"""Making the site agree with a file: all or nothing, and without removing anything."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar, cast

from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.core.exceptions import NON_FIELD_ERRORS, ValidationError
from django.db import models

from nodes.models import Node
from scheduling.config import cluster_config, user_rules
from scheduling.config.change_checks import Contradiction, checked_change
from scheduling.core.errors import printable, suggestion
from scheduling.db.locking import scheduler_lock
from scheduling.models import (
    Allocation,
    AllocationRequest,
    Limit,
    Membership,
    ParallelEnvironment,
    Profile,
    Project,
    Queue,
    Resource,
    Route,
    Site,
)
from scheduling.sitefile import schema
from scheduling.sitefile.schema import SiteFile, SiteFileError

Row = TypeVar("Row", bound=models.Model)


def apply_file(file: SiteFile) -> list[str]:
    """As `apply`, with the check for contradictions that a site file gets."""
    try:
        with checked_change(is_site_file=True):
            return apply(file)
    except Contradiction as found:
        raise SiteFileError(str(found)) from None


def apply(file: SiteFile, *, keep_grants: bool = True) -> list[str]:
    """A file may be older than an approved request for hours, so with `keep_grants` it lowers no
    allocation that one has enlarged. Returns a warning for each figure that was not taken."""
    warnings = []
    with scheduler_lock():
        users_before = user_rules.snapshot()
        for resource in file.resources:
            with _at("resources", resource):
                _put(Resource, {"name": resource.name}, resource.given())
        for node in file.nodes:
            with _at("nodes", node):
                _apply_node(node)
        for user in file.users:
            with _at("users", user):
                _apply_user(user)
        for project in file.projects:
            with _at("projects", project):
                warnings += _apply_project(project, keep_grants)
        if why := next(user_rules.violations(users_before, user_rules.snapshot()), ""):
            raise SiteFileError(printable(f"users: {why}"))
        _apply_queues(file.queues)
        for environment in file.parallel_environments:
            with _at("parallel_environments", environment):
                row = _put(
                    ParallelEnvironment, {"name": environment.name}, environment.given("queues")
                )
                if environment.queues is not None:
                    row.queues.set(_named(Queue, environment.queues))
        for limit in file.limits:
            with _at("limits", limit):
                values = limit.given()
                for key, model in {"queue": Queue, "project": Project, "user": User}.items():
                    if key in values:
                        values[key] = _named(model, [values[key]])[0] if values[key] else None
                _put(Limit, {"name": limit.name}, values)
        with _at("defaults", file.defaults):
            _put(Site, {}, file.defaults.given())
        with _at("site", file.site):
            settings = file.site.given()
            if file.site.default_queue is not None:
                settings["default_queue"] = _named(Queue, [file.site.default_queue])[0]
            _put(Site, {}, settings)
    return warnings


@contextmanager
def _at(section: str, table: schema.Table) -> Iterator[None]:
    place = f'{section} "{table.name}"' if isinstance(table, schema.Named) else section
    try:
        yield
    except ValidationError as error:
        field, messages = next(iter(error.update_error_dict({}).items()))
        known = type(table).model_fields.get(field)
        key = "" if field == NON_FIELD_ERRORS else f", {(known and known.alias) or field}"
        raise SiteFileError(printable(f"{place}{key}: {messages[0].messages[0]}")) from None
    except ValueError as error:
        raise SiteFileError(printable(f"{place}: {error}")) from None


def _put(model: type[Row], key: dict[str, Any], values: dict[str, Any]) -> Row:
    row = model._default_manager.filter(**key).first() or model(**key)
    for name, value in values.items():
        if value is None and not (field := cast(Any, model._meta.get_field(name))).null:
            value = field.get_default()  # A null of JSON's.
        setattr(row, name, value)
    row.full_clean()
    row.save()
    return row


def _named(model: type[Row], names: Sequence[str]) -> list[Row]:
    rows = {str(row): row for row in model._default_manager.all()}
    for name in names:
        if name not in rows:
            raise ValueError(
                f"there is no {model._meta.verbose_name} {name}{suggestion(name, rows)}"
            )
    return [rows[name] for name in dict.fromkeys(names)]


def _apply_node(node: schema.NodeTable) -> None:
    values = node.given()
    if node.local or node.ssh:  # Either way of reaching it replaces the other.
        values = {"local": False, "ssh": "", **values}
    cluster_config.check_node_resources(node.resources or {})
    _put(Node, {"name": node.name}, values)


def _apply_queues(queues: list[schema.QueueTable]) -> None:
    rows = {}
    for queue in queues:
        with _at("queues", queue):
            rows[queue.name] = _put(
                Queue, {"name": queue.name}, queue.given("route_to", "nodes", "users", "projects")
            )
    for queue in queues:
        with _at("queues", queue):
            row = rows[queue.name]
            for key, model in {"nodes": Node, "users": User, "projects": Project}.items():
                if (names := getattr(queue, key)) is not None:
                    getattr(row, key).set(_named(model, names))
            if queue.route_to is not None:
                destinations = _named(Queue, queue.route_to)
                row.routes.exclude(destination__in=destinations).delete()
                for position, destination in enumerate(destinations):
                    _put(Route, {"queue": row, "destination": destination}, {"position": position})
    routes = Route.by_name()
    for queue in queues:
        with _at("queues", queue):
            Route.refuse_loop(queue.name, routes)


def _apply_user(entry: schema.UserTable) -> User:
    is_new = not User.objects.filter(username=entry.name).exists()
    values: dict[str, Any] = {"password": make_password(None)} if is_new else {}
    given = {"email": entry.email, "is_active": entry.active}
    given |= {"is_staff": entry.admin, "is_superuser": entry.admin}
    values |= {name: value for name, value in given.items() if value is not None}
    user = _put(User, {"username": entry.name}, values)
    if entry.account or (is_new and entry.account is None):
        _put(Profile, {"user": user}, {"account": entry.account or entry.name})
    return user


def _apply_allocation(
    project: Project, entry: schema.AllocationTable, keep_grants: bool
) -> list[str]:
    dates, values = {"starts_on": entry.starts_on, "ends_on": entry.ends_on}, entry.given()
    warnings = []
    if keep_grants and (stored := project.allocations.filter(**dates).first()):
        approved = project.requests.filter(
            models.Q(enlarges=stored) | models.Q(enlarges=None, **dates),
            state=AllocationRequest.State.APPROVED,
        )
        for field, noun in {"core_hours": "core", "gpu_hours": "GPU"}.items():
            has, wanted = getattr(stored, field), values.get(field)
            is_lower = has is not None and wanted is not None and wanted < has
            if is_lower and (grant := approved.filter(**{f"granted_{field}__gt": 0}).first()):
                del values[field]
                warnings.append(
                    f"{project} keeps {has:,} {noun}-hours, not the file's {wanted:,}, since "
                    f"{grant.closed_by} approved request {grant.pk}. Put {has} in the file, or "
                    "lower the allocation in the admin."
                )
    _put(Allocation, {"project": project, **dates}, values)
    return warnings


def _apply_project(entry: schema.ProjectTable, keep_grants: bool) -> list[str]:
    terms = {"shares": entry.member_shares, "max_cores": entry.member_cores}
    terms["max_core_hours"] = entry.member_core_hours
    of_members = ("leads", "members", "member_shares", "member_cores", "member_core_hours")
    own = entry.given("core_hours", "allocations", *of_members)
    project = _put(Project, {"name": entry.name}, own)
    allocations, warnings = entry.allocations, []
    if entry.core_hours is not None:
        allocations = [schema.AllocationTable(core_hours=entry.core_hours), *allocations]
    for allocation in allocations:
        warnings += _apply_allocation(project, allocation, keep_grants)
    for name in dict.fromkeys(chain(entry.members, entry.leads, *terms.values())):
        user = _apply_user(schema.UserTable(name=name))
        values: dict[str, Any] = {"lead": True} if name in entry.leads else {}
        values |= {field: table[name] for field, table in terms.items() if name in table}
        _put(Membership, {"project": project, "user": user}, values)
    return warnings
