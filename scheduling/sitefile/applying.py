"""Applying a site file to the database: all or nothing, and without removing anything.

The file is compared with the database first, and the scheduler lock is held only to write what
differs. A change that another makes in between is kept, as if it had come after the file.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.core.exceptions import NON_FIELD_ERRORS, ValidationError
from django.db import IntegrityError, models

from nodes.models import Node
from scheduling.config import conversion, settings_log, user_rules
from scheduling.config.change_checks import Contradiction, checked_change
from scheduling.config.settings_log import Part
from scheduling.core.errors import printable
from scheduling.db.locking import scheduler_lock
from scheduling.models import (
    Allocation,
    AllocationRequest,
    Limit,
    Membership,
    ParallelEnvironment,
    Profile,
    Project,
    Qos,
    Queue,
    Resource,
    Route,
    SchedulerState,
    Site,
)
from scheduling.sitefile import node_tables, schema
from scheduling.sitefile.schema import SiteFile, SiteFileError
from scheduling.sitefile.staged_rows import Row, StagedRows

TRIES_WITHOUT_LOCK = 2
# Changes to these parts are frequent, and leave a comparison with a file valid.
_INDEPENDENT_PARTS = {Part.NODES, Part.MEMBERS, Part.RESERVATIONS, Part.USERS}
# The fields that identify a row of each model. A model comes after those that it refers to.
_KEY_FIELDS: dict[type[models.Model], tuple[str, ...]] = {
    Resource: ("name",),
    Qos: ("name",),
    Node: ("name",),
    User: ("username",),
    Project: ("name",),
    Profile: ("user",),
    Allocation: ("project", "starts_on", "ends_on"),
    Membership: ("project", "user"),
    Queue: ("name",),
    ParallelEnvironment: ("name",),
    Limit: ("name",),
    Site: (),
}
_QOS_LINKS = ("users", "projects", "queues")
_QUEUE_LINKS = ("nodes", "users", "projects")


def apply_file(file: SiteFile) -> list[str]:
    """Apply a site file as `apply` does, and refuse it if it brings a contradiction."""
    try:
        return apply(file, lock=partial(checked_change, is_site_file=True))
    except Contradiction as contradiction:
        raise SiteFileError(str(contradiction)) from None


def apply(
    file: SiteFile,
    *,
    keep_grants: bool = True,
    lock: Callable[[], AbstractContextManager[object]] = scheduler_lock,
) -> list[str]:
    """Create or update everything that the file gives, and return any warnings.

    A file may be older than an approved request for hours. So with `keep_grants`, an allocation
    that such a request has enlarged is not lowered, and a warning names the figure that was not
    taken. `lock` takes the scheduler lock, and is called only if the file changes something.
    """
    for _ in range(TRIES_WITHOUT_LOCK):
        differences = _Differences(file, keep_grants)
        if not differences.exist:
            return differences.warnings
        # Another process may have added or deleted one of the rows since they were compared.
        with suppress(IntegrityError), lock():
            if not differences.may_be_outdated():
                differences.write()
                return differences.warnings
    with lock():
        differences = _Differences(file, keep_grants)
        differences.write()
    return differences.warnings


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


class _Links(NamedTuple):
    """The rows to which one many-to-many field of a row is to refer."""

    row: models.Model
    field: str
    others: Sequence[models.Model]


class _Differences:
    """What a site file changes. Creating this reads and validates, and writes nothing."""

    def __init__(self, file: SiteFile, keep_grants: bool) -> None:
        self.warnings: list[str] = []
        self._file = file
        self._keep_grants = keep_grants
        self._version = SchedulerState.objects.get().settings_version
        self._tables: dict[type[models.Model], StagedRows[Any]] = {}
        self._links: list[_Links] = []
        self._routes: list[tuple[Queue, list[Queue]]] = []
        for qos in file.qos:
            with _locating_errors("qos", qos):
                self._rows(Qos).put(qos.name, **qos.given(*_QOS_LINKS))
        for resource in file.resources:
            with _locating_errors("resources", resource):
                self._rows(Resource).put(resource.name, **resource.given())
        for name, values in node_tables.values_by_node(file.nodes).items():
            with _locating_errors("nodes", schema.NodeTable.model_construct(name=name)):
                self._put_node(name, values)
        for user in file.users:
            with _locating_errors("users", user):
                self._put_user(user)
        for project in file.projects:
            with _locating_errors("projects", project):
                self._put_project(project)
        for user in file.users:
            with _locating_errors("users", user):
                self._put_default_project(user)
        self._put_queues(file.queues)
        for qos in file.qos:
            with _locating_errors("qos", qos):
                self._put_qos_links(qos)
        for environment in file.parallel_environments:
            with _locating_errors("parallel_environments", environment):
                self._put_parallel_environment(environment)
        for limit in file.limits:
            with _locating_errors("limits", limit):
                self._put_limit(limit)
        self._put_site(file)
        changed_tables = [table for table in self._tables.values() if table.finish()]
        self.exist = bool(changed_tables or self._links or self._routes)

    def _rows(self, model: type[Row]) -> StagedRows[Row]:
        if model not in self._tables:
            self._tables[model] = StagedRows(model, *_KEY_FIELDS[model])
        return self._tables[model]

    def _put_node(self, name: str, values: dict[str, Any]) -> None:
        if values.get("resources"):
            conversion.check_node_resources(values["resources"], self._rows(Resource))
        stored = self._rows(Node).get(name)
        # An exported file repeats the health check's own comment, and is no order to stay drained.
        if stored and values.get("drained") and values.get("comment") != stored.comment:
            values = {**values, "failed_check": False}
        self._rows(Node).put(name, **values)

    def _put_user(self, entry: schema.UserTable) -> User:
        is_new = not self._rows(User).get(entry.name)
        values: dict[str, Any] = {"password": make_password(None)} if is_new else {}
        given = {"email": entry.email, "is_active": entry.active}
        given |= {"is_staff": entry.admin, "is_superuser": entry.admin}
        values |= {name: value for name, value in given.items() if value is not None}
        user = self._rows(User).put(entry.name, **values)
        if entry.account or (is_new and entry.account is None):
            self._rows(Profile).put(user, account=entry.account or entry.name)
        if default := self._default_qos(entry):
            if self._rows(Profile).get(user):
                self._rows(Profile).put(user, **default)
            elif entry.default_qos:
                raise ValueError("a user with no Unix account can have no default_qos")
        return user

    def _put_default_project(self, entry: schema.UserTable) -> None:
        """Do this once the file's projects and members are known. An empty name takes it away."""
        if "default_project" not in entry.model_fields_set:
            return
        [user], name = self._rows(User).named([entry.name]), entry.default_project
        project = self._rows(Project).named([name])[0] if name else None
        profile = self._rows(Profile).get(user)
        is_unchanged = (
            profile and project and project.pk and project.pk == profile.default_project_id
        )
        if project and not is_unchanged:
            if not profile:
                raise ValueError("a user with no Unix account can have no default_project")
            if not (project.open or self._rows(Membership).get(project, user)):
                raise ValueError(f"default_project: {user} is not a member of {project}")
        if profile and not is_unchanged:
            self._rows(Profile).put(user, default_project=project)

    def _put_project(self, entry: schema.ProjectTable) -> None:
        # For each field of a membership, its values by user name.
        member_values = {
            "shares": entry.member_shares,
            "max_cores": entry.member_cores,
            "max_core_hours": entry.member_core_hours,
        }
        member_keys = ("leads", "members", "member_shares", "member_cores", "member_core_hours")
        project_values = entry.given("core_hours", "allocations", *member_keys)
        project_values |= self._default_qos(entry)
        project = self._rows(Project).put(entry.name, **project_values)
        allocations = entry.allocations
        if entry.core_hours is not None:
            allocations = [schema.AllocationTable(core_hours=entry.core_hours), *allocations]
        for allocation in allocations:
            self._put_allocation(project, allocation)
        leads = set(entry.leads)
        for name in dict.fromkeys(chain(entry.members, entry.leads, *member_values.values())):
            user = self._put_user(schema.UserTable(name=name))
            values: dict[str, Any] = {"lead": True} if name in leads else {}
            values |= {
                field: by_name[name] for field, by_name in member_values.items() if name in by_name
            }
            self._rows(Membership).put(project, user, **values)

    def _put_allocation(self, project: Project, entry: schema.AllocationTable) -> None:
        key = (project, entry.starts_on, entry.ends_on)
        values = entry.given()
        stored = self._rows(Allocation).get(*key)
        if self._keep_grants and stored and stored.pk:
            dates = {"starts_on": entry.starts_on, "ends_on": entry.ends_on}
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
                    self.warnings.append(
                        f"{project} keeps {current:,} {noun}-hours, not the file's {wanted:,}, "
                        f"since {grant.closed_by} approved request {grant.pk}. Put {current} in "
                        "the file, or lower the allocation in the admin."
                    )
        self._rows(Allocation).put(*key, **values)

    def _put_queues(self, queues: list[schema.QueueTable]) -> None:
        """Put all the queues before their routes, which may name a queue further down the file."""
        for queue in queues:
            with _locating_errors("queues", queue):
                self._rows(Queue).put(queue.name, **queue.given("route_to", *_QUEUE_LINKS))
        routes = Route.by_name() if queues else {}
        for queue in queues:
            with _locating_errors("queues", queue):
                [row] = self._rows(Queue).named([queue.name])
                for field, model in zip(_QUEUE_LINKS, (Node, User, Project), strict=True):
                    if (names := getattr(queue, field)) is not None:
                        names = node_tables.expand(names) if model is Node else names
                        self._put_links(row, field, self._rows(model).named(names))
                if queue.route_to is not None:
                    destinations = self._rows(Queue).named(queue.route_to)
                    names = [destination.name for destination in destinations]
                    if names != routes.get(queue.name, []):
                        routes[queue.name] = names
                        self._routes.append((row, destinations))

    def _put_links(self, row: models.Model, field: str, others: Sequence[models.Model]) -> None:
        stored = set(getattr(row, field).values_list("pk", flat=True)) if row.pk else set()
        is_put_twice = any(links.row is row and links.field == field for links in self._links)
        if is_put_twice or stored != {other.pk for other in others}:
            self._links.append(_Links(row, field, others))

    def _put_qos_links(self, entry: schema.QosTable) -> None:
        [row] = self._rows(Qos).named([entry.name])
        for field, model in zip(_QOS_LINKS, (User, Project, Queue), strict=True):
            if (names := getattr(entry, field)) is not None:
                self._put_links(row, field, self._rows(model).named(names))

    def _default_qos(
        self, entry: schema.SiteTable | schema.ProjectTable | schema.UserTable
    ) -> dict[str, Qos | None]:
        """Return the field's value, if the table gives one. An empty name takes it away."""
        if "default_qos" not in entry.model_fields_set:
            return {}
        name = entry.default_qos
        return {"default_qos": self._rows(Qos).named([name])[0] if name else None}

    def _put_parallel_environment(self, entry: schema.EnvironmentTable) -> None:
        row = self._rows(ParallelEnvironment).put(entry.name, **entry.given("queues"))
        if entry.queues is not None:
            self._put_links(row, "queues", self._rows(Queue).named(entry.queues))

    def _put_limit(self, entry: schema.LimitTable) -> None:
        values = entry.given()
        for key, model in {"queue": Queue, "qos": Qos, "project": Project, "user": User}.items():
            if key in values:
                values[key] = self._rows(model).named([values[key]])[0] if values[key] else None
        conversion.check_limited_resources(entry.resources or {}, self._rows(Resource))
        self._rows(Limit).put(entry.name, **values)

    def _put_site(self, file: SiteFile) -> None:
        with _locating_errors("defaults", file.defaults):
            self._rows(Site).put(**file.defaults.given())
        with _locating_errors("site", file.site):
            settings = file.site.given() | self._default_qos(file.site)
            if file.site.default_queue is not None:
                [settings["default_queue"]] = self._rows(Queue).named([file.site.default_queue])
            self._rows(Site).put(**settings)

    def may_be_outdated(self) -> bool:
        """Tell whether another admin has changed settings since. Hold the scheduler lock."""
        changes = settings_log.between(self._version, SchedulerState.objects.get().settings_version)
        return changes is None or not changes.keys() <= _INDEPENDENT_PARTS

    def write(self) -> None:
        """Store the differences, and check the rules that others' changes could help to break."""
        has_users = User in self._tables
        users_before = user_rules.snapshot() if has_users else {}
        for model in _KEY_FIELDS:
            if model in self._tables:
                self._tables[model].write()
        users_after = user_rules.snapshot() if has_users else {}
        if violation := next(user_rules.violations(users_before, users_after), ""):
            raise SiteFileError(printable(f"users: {violation}"))
        for row, field, others in self._links:
            getattr(row, field).set(others)
        for queue, destinations in self._routes:
            queue.routes.exclude(destination__in=destinations).delete()
            for position, destination in enumerate(destinations):
                queue.routes.update_or_create(
                    destination=destination, defaults={"position": position}
                )
        routes = Route.by_name() if self._routes else {}
        for entry in self._file.queues:
            with _locating_errors("queues", entry):
                Route.refuse_loop(entry.name, routes)
