"""Applying a site file to the database: all or nothing, and without removing anything."""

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
from scheduling.core.errors import did_you_mean, printable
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
    """Apply a site file as `apply` does, and refuse it if it brings a contradiction."""
    try:
        with checked_change(is_site_file=True):
            return apply(file)
    except Contradiction as contradiction:
        raise SiteFileError(str(contradiction)) from None


def apply(file: SiteFile, *, keep_grants: bool = True) -> list[str]:
    """Create or update everything that the file gives, and return any warnings.

    A file may be older than an approved request for hours. So with `keep_grants`, an allocation
    that such a request has enlarged is not lowered, and a warning names the figure that was not
    taken.
    """
    warnings = []
    with scheduler_lock():
        users_before = user_rules.snapshot()
        for resource in file.resources:
            with _locating_errors("resources", resource):
                _update_or_create(Resource, {"name": resource.name}, resource.given())
        for node in file.nodes:
            with _locating_errors("nodes", node):
                _apply_node(node)
        for user in file.users:
            with _locating_errors("users", user):
                _apply_user(user)
        for project in file.projects:
            with _locating_errors("projects", project):
                warnings += _apply_project(project, keep_grants)
        if violation := next(user_rules.violations(users_before, user_rules.snapshot()), ""):
            raise SiteFileError(printable(f"users: {violation}"))
        _apply_queues(file.queues)
        for environment in file.parallel_environments:
            with _locating_errors("parallel_environments", environment):
                _apply_parallel_environment(environment)
        for limit in file.limits:
            with _locating_errors("limits", limit):
                _apply_limit(limit)
        with _locating_errors("defaults", file.defaults):
            _update_or_create(Site, {}, file.defaults.given())
        with _locating_errors("site", file.site):
            settings = file.site.given()
            if file.site.default_queue is not None:
                settings["default_queue"] = _rows_named(Queue, [file.site.default_queue])[0]
            _update_or_create(Site, {}, settings)
    return warnings


@contextmanager
def _locating_errors(section: str, table: schema.Table) -> Iterator[None]:
    """Turn an error in the block into a `SiteFileError` that names the table and the key."""
    place = f'{section} "{table.name}"' if isinstance(table, schema.Named) else section
    try:
        yield
    except ValidationError as error:
        errors = getattr(error, "message_dict", None) or {NON_FIELD_ERRORS: error.messages}
        field, messages = next(iter(errors.items()))
        if field != NON_FIELD_ERRORS:
            declared = type(table).model_fields.get(field)
            place += f", {(declared and declared.alias) or field}"
        raise SiteFileError(printable(f"{place}: {messages[0]}")) from None
    except ValueError as error:
        raise SiteFileError(printable(f"{place}: {error}")) from None


def _update_or_create(model: type[Row], key: dict[str, Any], values: dict[str, Any]) -> Row:
    """Set the values on the row with this key, or on a new row, then validate and save it."""
    row = model._default_manager.filter(**key).first() or model(**key)
    for name, value in values.items():
        if value is None:  # The API's JSON has null, which TOML lacks.
            field = cast(Any, model._meta.get_field(name))
            value = None if field.null else field.get_default()
        setattr(row, name, value)
    row.full_clean()
    row.save()
    return row


def _rows_named(model: type[Row], names: Sequence[str]) -> list[Row]:
    """Return the rows with these names, in order, or raise ValueError for an unknown name."""
    rows = {str(row): row for row in model._default_manager.all()}
    for name in names:
        if name not in rows:
            raise ValueError(
                f"there is no {model._meta.verbose_name} {name}{did_you_mean(name, rows)}"
            )
    return [rows[name] for name in dict.fromkeys(names)]


def _apply_node(node: schema.NodeTable) -> None:
    values = node.given()
    if node.local or node.ssh:  # Either way of reaching it replaces the other.
        values = {"local": False, "ssh": "", **values}
    cluster_config.check_node_resources(node.resources or {})
    _update_or_create(Node, {"name": node.name}, values)


def _apply_queues(queues: list[schema.QueueTable]) -> None:
    """Save all the queues before their routes, which may name a queue further down the file."""
    rows = {}
    for queue in queues:
        with _locating_errors("queues", queue):
            rows[queue.name] = _update_or_create(
                Queue, {"name": queue.name}, queue.given("route_to", "nodes", "users", "projects")
            )
    for queue in queues:
        with _locating_errors("queues", queue):
            row = rows[queue.name]
            for key, model in {"nodes": Node, "users": User, "projects": Project}.items():
                if (names := getattr(queue, key)) is not None:
                    getattr(row, key).set(_rows_named(model, names))
            if queue.route_to is not None:
                destinations = _rows_named(Queue, queue.route_to)
                row.routes.exclude(destination__in=destinations).delete()
                for position, destination in enumerate(destinations):
                    _update_or_create(
                        Route, {"queue": row, "destination": destination}, {"position": position}
                    )
    routes = Route.by_name()
    for queue in queues:
        with _locating_errors("queues", queue):
            Route.refuse_loop(queue.name, routes)


def _apply_parallel_environment(entry: schema.EnvironmentTable) -> None:
    row = _update_or_create(ParallelEnvironment, {"name": entry.name}, entry.given("queues"))
    if entry.queues is not None:
        row.queues.set(_rows_named(Queue, entry.queues))


def _apply_limit(entry: schema.LimitTable) -> None:
    values = entry.given()
    for key, model in {"queue": Queue, "project": Project, "user": User}.items():
        if key in values:
            values[key] = _rows_named(model, [values[key]])[0] if values[key] else None
    _update_or_create(Limit, {"name": entry.name}, values)


def _apply_user(entry: schema.UserTable) -> User:
    is_new = not User.objects.filter(username=entry.name).exists()
    values: dict[str, Any] = {"password": make_password(None)} if is_new else {}
    given = {"email": entry.email, "is_active": entry.active}
    given |= {"is_staff": entry.admin, "is_superuser": entry.admin}
    values |= {name: value for name, value in given.items() if value is not None}
    user = _update_or_create(User, {"username": entry.name}, values)
    if entry.account or (is_new and entry.account is None):
        _update_or_create(Profile, {"user": user}, {"account": entry.account or entry.name})
    return user


def _apply_allocation(
    project: Project, entry: schema.AllocationTable, keep_grants: bool
) -> list[str]:
    dates = {"starts_on": entry.starts_on, "ends_on": entry.ends_on}
    values = entry.given()
    warnings = []
    if keep_grants and (stored := project.allocations.filter(**dates).first()):
        approved = project.requests.filter(
            models.Q(enlarges=stored) | models.Q(enlarges=None, **dates),
            state=AllocationRequest.State.APPROVED,
        )
        for field, noun in {"core_hours": "core", "gpu_hours": "GPU"}.items():
            current = getattr(stored, field)
            wanted = values.get(field)
            is_lower = current is not None and wanted is not None and wanted < current
            if is_lower and (grant := approved.filter(**{f"granted_{field}__gt": 0}).first()):
                del values[field]
                warnings.append(
                    f"{project} keeps {current:,} {noun}-hours, not the file's {wanted:,}, since "
                    f"{grant.closed_by} approved request {grant.pk}. Put {current} in the file, or "
                    "lower the allocation in the admin."
                )
    _update_or_create(Allocation, {"project": project, **dates}, values)
    return warnings


def _apply_project(entry: schema.ProjectTable, keep_grants: bool) -> list[str]:
    # For each field of a membership, its values by user name.
    member_values = {
        "shares": entry.member_shares,
        "max_cores": entry.member_cores,
        "max_core_hours": entry.member_core_hours,
    }
    member_keys = ("leads", "members", "member_shares", "member_cores", "member_core_hours")
    project_values = entry.given("core_hours", "allocations", *member_keys)
    project = _update_or_create(Project, {"name": entry.name}, project_values)
    warnings = []
    allocations = entry.allocations
    if entry.core_hours is not None:
        allocations = [schema.AllocationTable(core_hours=entry.core_hours), *allocations]
    for allocation in allocations:
        warnings += _apply_allocation(project, allocation, keep_grants)
    for name in dict.fromkeys(chain(entry.members, entry.leads, *member_values.values())):
        user = _apply_user(schema.UserTable(name=name))
        values: dict[str, Any] = {"lead": True} if name in entry.leads else {}
        values |= {field: table[name] for field, table in member_values.items() if name in table}
        _update_or_create(Membership, {"project": project, "user": user}, values)
    return warnings
