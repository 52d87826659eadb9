"""The site as a file that `apply` takes back."""

from typing import Any, TypeVar

import tomli_w
from django.contrib.auth.models import User
from django.db import models

from nodes.models import Node
from scheduling.models import Limit, ParallelEnvironment, Project, Queue, Resource, Route, Site
from scheduling.sitefile import schema

AnyTable = TypeVar("AnyTable", bound=schema.Table)


def export() -> str:
    # Each entry as a [[table]] of its own, which tomli_w would write inline if it were short.
    return "\n".join(
        (f"[[{key}]]\n" if isinstance(section, list) else f"[{key}]\n") + _lines(entry)
        for key, section in sections().items()
        for entry in (section if isinstance(section, list) else [section])
    )


def sections() -> dict[str, Any]:
    site, routes = Site.objects.get(), Route.by_name()
    file = schema.SiteFile.model_construct(
        site=_table(
            schema.SiteTable,
            site,
            default_queue=site.default_queue and str(site.default_queue),
            keep_environment_days=site.keep_environment_days or "forever",  # It has a default.
        ),
        defaults=_table(schema.DefaultsTable, site),
        resources=[_table(schema.ResourceTable, row) for row in Resource.objects.all()],
        nodes=[_node(row) for row in Node.objects.all()],
        queues=[
            _table(
                schema.QueueTable,
                row,
                route_to=routes.get(row.name),
                nodes=_names(row.nodes),
                users=_names(row.users),
                projects=_names(row.projects),
            )
            for row in Queue.objects.prefetch_related("nodes")
        ],
        parallel_environments=[
            _table(schema.EnvironmentTable, row, queues=_names(row.queues))
            for row in ParallelEnvironment.objects.prefetch_related("queues")
        ],
        projects=[_project(row) for row in Project.objects.order_by("id")],
        users=[_user(row) for row in User.objects.select_related("profile").order_by("id")],
        limits=[
            _table(
                schema.LimitTable,
                row,
                **{k: str(getattr(row, k) or "") for k in ("queue", "project", "user")},
            )
            for row in Limit.objects.all()
        ],
    )
    return file.model_dump(by_alias=True, exclude_defaults=True)


def _lines(entry: dict[str, Any]) -> str:
    return "".join(f"{key} = {_value(value)}\n" for key, value in entry.items())


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_value(k)} = {_value(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()


def _names(related: "models.Manager[Any]") -> list[str]:
    return [str(row) for row in related.all()]


def _table(table: type[AnyTable], row: models.Model, **others: Any) -> AnyTable:
    values = {name: getattr(row, name, None) for name in table.model_fields.keys() - others.keys()}
    kept = {name: value for name, value in (values | others).items() if value not in ("", [], {})}
    return table.model_construct(**{name: v for name, v in kept.items() if v is not None})


def _node(node: Node) -> schema.NodeTable:
    of_workstations = (name for name in schema.NodeTable.model_fields if "harvest" in name)
    return _table(
        schema.NodeTable, node, **({} if node.harvest else dict.fromkeys(of_workstations))
    )


def _project(project: Project) -> schema.ProjectTable:
    memberships = list(project.memberships.select_related("user"))
    allocations = list(project.allocations.all())
    simple = [a for a in allocations if (a.starts_on, a.ends_on, a.gpu_hours) == (None,) * 3][:1]
    return _table(
        schema.ProjectTable,
        project,
        core_hours=simple[0].core_hours if simple else None,
        allocations=[_table(schema.AllocationTable, a) for a in allocations if a not in simple],
        leads=[m.user.username for m in memberships if m.lead],
        members=[m.user.username for m in memberships],
        member_shares={m.user.username: m.shares for m in memberships if m.shares != 1},
        member_cores={m.user.username: m.max_cores for m in memberships if m.max_cores is not None},
        member_core_hours={
            m.user.username: m.max_core_hours for m in memberships if m.max_core_hours is not None
        },
    )


def _user(user: User) -> schema.UserTable:
    entry = _table(schema.UserTable, user, name=user.username)
    entry.account = user.profile.account if hasattr(user, "profile") else ""
    entry.admin, entry.active = user.is_superuser or None, None if user.is_active else False
    return entry
