"""Removing what a site file no longer has, after the file has been applied.

Only the sections that the file has are pruned. A row with history is kept, and put out of use. A
row that is still in use refuses the whole file. delete_guards.py has most of the reasons.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from django.contrib.auth.models import User
from django.db import models
from django.db.models import Q
from django.utils import timezone

from nodes.models import Node
from scheduling.admin import delete_guards
from scheduling.cluster import draining
from scheduling.config import cluster_config, user_rules
from scheduling.core.errors import excerpt, printable
from scheduling.dialects import hostlist
from scheduling.models import (
    AllocationRequest,
    Job,
    Limit,
    Membership,
    ParallelEnvironment,
    Project,
    Qos,
    Queue,
    Reservation,
    Resource,
    Site,
)
from scheduling.sitefile import node_tables
from scheduling.sitefile.schema import ProjectTable, SiteFile, SiteFileError


def prune(file: SiteFile) -> list[str]:
    """Remove what the file lacks, and return warnings. Hold the scheduler lock."""
    pruner = _Pruner(file)
    pruner.run()
    return pruner.warnings


def _refusal(section: str, row: object, *reasons: str) -> SiteFileError:
    text = f'{section} "{excerpt(str(row))}" cannot be removed. {" ".join(reasons)}'
    return SiteFileError(printable(text.removesuffix(".")))


def _delete(section: str, row: models.Model) -> None:
    if reasons := delete_guards.reasons_not_to_delete(row):
        raise _refusal(section, row, *reasons)
    row.delete()


def _member_names(entry: ProjectTable) -> set[str]:
    capped = chain(entry.member_shares, entry.member_cores, entry.member_core_hours)
    return {*entry.members, *entry.leads, *capped}


class _Pruner:
    """Prunes the sections, each before those that it refers to."""

    def __init__(self, file: SiteFile) -> None:
        self.warnings: list[str] = []
        self._file = file

    def run(self) -> None:
        file = self._file
        for limit in self._absent("limits", Limit):
            _delete("limits", limit)
        for environment in self._absent("parallel_environments", ParallelEnvironment):
            _delete("parallel_environments", environment)
        for qos in self._absent("qos", Qos):
            _delete("qos", qos)
        nodes = self._absent("nodes", Node, node_tables.expand(each.name for each in file.nodes))
        self._prune_queues(nodes)
        self._prune_nodes(nodes)
        for resource in self._absent("resources", Resource):
            _delete("resources", resource)
        projects = {project.name: project for project in Project.objects.all()}
        for entry in file.projects:
            _prune_members(projects[entry.name], _member_names(entry), set(entry.leads))
            self._prune_allocations(projects[entry.name], entry)
        for project in self._absent("projects", Project):
            self._remove_project(project)
        if "users" in file.model_fields_set:
            self._disable_users()

    def _absent(self, section: str, model: Any, names: Iterable[str] | None = None) -> list[Any]:
        """Return the rows that a section lacks, or none if the file has no such section."""
        if section not in self._file.model_fields_set:
            if model.objects.exists():
                self.warnings.append(
                    f"The file has no [[{section}]], so the site keeps its own. To remove them "
                    f"all, put `{section} = []` at the top."
                )
            return []
        kept = set(names or (entry.name for entry in getattr(self._file, section)))
        return [row for row in model.objects.all() if row.name not in kept]

    def _prune_queues(self, going_nodes: list[Node]) -> None:
        queues = self._absent("queues", Queue)
        named = {self._file.site.default_queue, *(limit.queue for limit in self._file.limits)}
        named.update(*(entry.route_to or () for entry in self._file.queues))
        named.update(*(entry.queues or () for entry in self._file.parallel_environments))
        named.update(*(entry.queues or () for entry in self._file.qos))
        for queue in queues:
            if queue.name in named:
                raise _refusal("queues", queue, "The file still refers to it.")
            if delete_guards.has_unfinished_jobs(queue):
                raise _refusal("queues", queue, "It has unfinished jobs. Close it, and wait.")
            queue.routes.all().delete()
        going_ids = {node.pk for node in going_nodes}
        for queue in queues:
            if not queue.jobs.exists():
                _delete("queues", queue)
                continue
            if reasons := delete_guards.reasons_from_settings(queue):
                raise _refusal("queues", queue, *reasons)
            if queue.enabled:
                queue.enabled = False
                queue.save()
                self.warnings.append(f"The queue {queue} has history, so it is only closed.")
            if (node_ids := set(queue.nodes.values_list("pk", flat=True))) <= going_ids:
                queue.nodes.remove(*node_ids)

    def _prune_nodes(self, nodes: list[Node]) -> None:
        if not nodes:
            return
        names = {node.name for node in nodes}
        for entry in self._file.queues:
            if listed := names.intersection(node_tables.expand(entry.nodes or ())):
                reason = f"The file's queue {entry.name} still lists it."
                raise _refusal("nodes", hostlist.fold(sorted(listed)), reason)
        if reason := explain_nodes_in_use(nodes):
            raise _refusal("nodes", hostlist.fold(sorted(names)), reason)
        for node in nodes:
            node.delete()

    def _prune_allocations(self, project: Project, entry: ProjectTable) -> None:
        """A project with no allocation has no limit, so a table that gives none changes none."""
        periods = {(each.starts_on, each.ends_on) for each in entry.allocations}
        if entry.core_hours is not None:
            periods.add((None, None))
        if not entry.model_fields_set & {"core_hours", "allocations"}:
            return
        approved = project.requests.filter(state=AllocationRequest.State.APPROVED)
        periods.update(approved.values_list("starts_on", "ends_on"))
        for allocation in project.allocations.all():
            if (allocation.starts_on, allocation.ends_on) in periods:
                continue
            if reasons := delete_guards.reasons_not_to_delete(allocation):
                self.warnings.append(f"{allocation} {allocation.period} stay. {reasons[0]}")
            else:
                allocation.delete()

    def _remove_project(self, project: Project) -> None:
        named = {limit.project for limit in self._file.limits}
        if project.name in named.union(*(entry.projects or () for entry in self._file.queues)):
            raise _refusal("projects", project, "The file still refers to it.")
        if delete_guards.has_unfinished_jobs(project):
            raise _refusal("projects", project, "It has unfinished jobs. Wait, or cancel them.")
        if Reservation.objects.filter(project=project, ends_at__gt=timezone.now()).exists():
            raise _refusal("projects", project, "It pays for a reservation. Delete that first.")
        if not _has_records(project):
            for allocation in project.allocations.all():
                allocation.delete()
            _delete("projects", project)
        elif project.open or project.memberships.exists():
            project.open = False
            project.save()
            _prune_members(project, set(), set())
            self.warnings.append(
                f"The project {project} has history or group rules, so it is only closed, and "
                "loses the members that no group rule has added."
            )

    def _disable_users(self) -> None:
        """Users are never deleted, since their templates and tokens would go with them."""
        file = self._file
        named: set[str | None] = {entry.name for entry in file.users}
        named.update(*map(_member_names, file.projects), (limit.user for limit in file.limits))
        named.update(
            *(entry.users or () for entry in file.queues), *(q.users or () for q in file.qos)
        )
        before = user_rules.snapshot()
        users = User.objects.filter(is_active=True, identities=None, memberships=None)
        for user in users.exclude(pk__in=Site.objects.exclude(operator=None).values("operator")):
            if user.username not in named:
                user.is_active = False
                user.save(update_fields=["is_active"])
        if violation := next(user_rules.violations(before, user_rules.snapshot()), ""):
            raise SiteFileError(printable(f"users: {violation}"))


def _has_records(project: Project) -> bool:
    """Return whether anything refers to a project, other than what a site file can describe."""
    for relation in Project._meta.get_fields(include_hidden=True):
        if isinstance(relation, models.ManyToOneRel):
            other: Any = relation.related_model
            is_setting = other in (Limit, Membership, project.allocations.model, Project)
            rows = other._default_manager.filter(**{relation.field.name: project})
            if not (is_setting or other._meta.auto_created) and rows.exists():
                return True
    return False


def _prune_members(project: Project, members: set[str], leads: set[str]) -> None:
    """Remove the other members, and demote the other leads. What a group rule gave stays."""
    for member in project.memberships.select_related("user", "grant"):
        grant = getattr(member, "grant", None)
        name = member.user.username
        if name not in members and not (grant and (grant.made or grant.made_lead)):
            member.delete()
        elif member.lead and name not in leads and not (grant and grant.made_lead):
            member.lead = False
            member.save()


def explain_nodes_in_use(nodes: list[Node]) -> str:
    """Return a sentence on why these nodes cannot be removed together, or "" if they can."""
    if reason := draining.explain_not_removable(nodes):
        return f"{reason[0].upper()}{reason[1:]}."
    ids = {node.pk for node in nodes}
    called = cluster_config.current().cluster.index.called
    may_name_nodes = Q()
    for text in ('hosts":', '"host":', "@"):
        may_name_nodes |= Q(spec_json__contains=text)
    for job in Job.objects.filter(may_name_nodes, ended_at=None).iterator():
        spec = job.spec
        needed = [*spec.required_hosts, *(chunk.host for chunk in spec.chunks if chunk.host)]
        in_queues = [entry.partition("@")[2] for entry in spec.queues]
        choices = (called(names) for names in (spec.hosts, in_queues) if names and all(names))
        if called(needed) & ids or any(choice and choice <= ids for choice in choices):
            return f"Job {job.id} asks for it. Wait for that job, or cancel it first."
    return ""
