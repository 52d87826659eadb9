"""Exporting the site's settings as a site file that can be applied again."""

from typing import Any, TypeVar

import tomli_w
from django.contrib.auth.models import User
from django.db import models

from nodes.models import Node
from scheduling.models import Limit, ParallelEnvironment, Project, Qos, Queue, Resource, Route, Site
from scheduling.sitefile import schema

AnyTable = TypeVar("AnyTable", bound=schema.Table)


def export() -> str:
    """Return the site file as TOML."""
    # Each entry gets a [[table]] of its own, whereas tomli_w would write short ones inline.
    tables = []
    for key, section in sections().items():
        if isinstance(section, list):
            tables += [f"[[{key}]]\n{_format_table(entry)}" for entry in section]
        else:
            tables.append(f"[{key}]\n{_format_table(section)}")
    return "\n".join(tables)


def sections() -> dict[str, Any]:
    """Return the site file as plain data, without the values that are defaults."""
    site = Site.objects.get()
    routes = Route.by_name()
    file = schema.SiteFile.model_construct(
        site=_to_table(
            schema.SiteTable,
            site,
            default_queue=site.default_queue and str(site.default_queue),
            default_qos=str(site.default_qos or ""),
            # Leaving this key out would bring back its default.
            keep_environment_days=site.keep_environment_days or "forever",
        ),
        defaults=_to_table(schema.DefaultsTable, site),
        resources=[_to_table(schema.ResourceTable, row) for row in Resource.objects.all()],
        nodes=[_node_table(row) for row in Node.objects.all()],
        queues=[
            _to_table(
                schema.QueueTable,
                row,
                route_to=routes.get(row.name),
                nodes=_names(row.nodes),
                users=_names(row.users),
                projects=_names(row.projects),
            )
            for row in Queue.objects.prefetch_related("nodes")
        ],
        qos=[
            _to_table(
                schema.QosTable,
                row,
                **{key: _names(getattr(row, key)) for key in ("users", "projects", "queues")},
            )
            for row in Qos.objects.all()
        ],
        parallel_environments=[
            _to_table(schema.EnvironmentTable, row, queues=_names(row.queues))
            for row in ParallelEnvironment.objects.prefetch_related("queues")
        ],
        projects=[_project_table(row) for row in Project.objects.order_by("id")],
        users=[
            _user_table(row)
            for row in User.objects.select_related("profile__default_project").order_by("id")
        ],
        limits=[
            _to_table(
                schema.LimitTable,
                row,
                **{k: str(getattr(row, k) or "") for k in ("queue", "qos", "project", "user")},
            )
            for row in Limit.objects.all()
        ],
    )
    return file.model_dump(by_alias=True, exclude_defaults=True)


def _format_table(entry: dict[str, Any]) -> str:
    return "".join(f"{key} = {_format_value(value)}\n" for key, value in entry.items())


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{ "
            + ", ".join(f"{_format_value(k)} = {_format_value(v)}" for k, v in value.items())
            + " }"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()


def _names(related: "models.Manager[Any]") -> list[str]:
    return [str(row) for row in related.all()]


def _to_table(table: type[AnyTable], row: models.Model, **overrides: Any) -> AnyTable:
    """Copy a row's non-empty fields into a schema table. `overrides` replace fields."""
    values = {
        name: getattr(row, name, None) for name in table.model_fields.keys() - overrides.keys()
    }
    kept = {
        name: value for name, value in (values | overrides).items() if value not in ("", [], {})
    }
    return table.model_construct(**{name: v for name, v in kept.items() if v is not None})


def _node_table(node: Node) -> schema.NodeTable:
    """Leave the workstation settings out for a node that is no workstation."""
    fields = schema.NodeTable.model_fields
    omitted = [] if node.harvest else [name for name in fields if "harvest" in name]
    return _to_table(schema.NodeTable, node, **dict.fromkeys(omitted))


def _project_table(project: Project) -> schema.ProjectTable:
    memberships = list(project.memberships.select_related("user"))
    allocations = list(project.allocations.all())
    # The first allocation with no dates and no GPU-hours is written as the key `core_hours`.
    simple = [a for a in allocations if not (a.starts_on or a.ends_on) and a.gpu_hours is None][:1]
    return _to_table(
        schema.ProjectTable,
        project,
        default_qos=str(project.default_qos or ""),
        core_hours=simple[0].core_hours if simple else None,
        allocations=[_to_table(schema.AllocationTable, a) for a in allocations if a not in simple],
        leads=[m.user.username for m in memberships if m.lead],
        members=[m.user.username for m in memberships],
        member_shares={m.user.username: m.shares for m in memberships if m.shares != 1},
        member_cores={m.user.username: m.max_cores for m in memberships if m.max_cores is not None},
        member_core_hours={
            m.user.username: m.max_core_hours for m in memberships if m.max_core_hours is not None
        },
    )


def _user_table(user: User) -> schema.UserTable:
    entry = _to_table(schema.UserTable, user, name=user.username)
    entry.account = user.profile.account if hasattr(user, "profile") else ""
    if hasattr(user, "profile") and user.profile.default_qos:
        entry.default_qos = user.profile.default_qos.name
    if hasattr(user, "profile") and (project := user.profile.default_project):
        if project.open or project.memberships.filter(user=user).exists():
            entry.default_project = project.name
    entry.admin = True if user.is_superuser else None
    entry.active = None if user.is_active else False
    return entry
