"""The API through which admins read and change the site's settings, by a site file's keys."""

from typing import Any

from django.contrib.auth.models import User
from django.db import models
from django.http import Http404
from django.shortcuts import get_object_or_404
from django.urls import path
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from nodes.models import Node
from portal.api.access import IsSuperuser, caller
from portal.api.errors import validated
from portal.api.serializers import ParsedField, StrictSerializer
from portal.projects.permissions import check_access
from scheduling.admin import delete_guards, pruning, site_changes
from scheduling.cluster import rebooting
from scheduling.config import validation
from scheduling.config.change_checks import checked_change
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.db.locking import scheduler_lock
from scheduling.dialects import hostlist
from scheduling.models import Limit, ParallelEnvironment, Project, Qos, Queue, Resource
from scheduling.sitefile import applying, exporting, node_tables, schema

# For each section of a site file: its model, and the field that names an entry.
_SECTIONS: dict[str, tuple[type[models.Model], str]] = {
    "resources": (Resource, "name"),
    "nodes": (Node, "name"),
    "queues": (Queue, "name"),
    "qos": (Qos, "name"),
    "parallel_environments": (ParallelEnvironment, "name"),
    "projects": (Project, "name"),
    "users": (User, "username"),
    "limits": (Limit, "name"),
}


class AppliedSerializer(serializers.Serializer[None]):
    warnings = serializers.ListField(
        child=serializers.CharField(), help_text="Settings that now contradict each other."
    )
    changes = serializers.ListField(
        child=serializers.CharField(), required=False, help_text="With `dry_run` or `prune`."
    )


class ApplyQuerySerializer(serializers.Serializer[None]):
    dry_run = serializers.BooleanField(default=False, help_text="Only list what would change.")
    prune = serializers.BooleanField(
        default=False, help_text="Also remove what the body's sections lack."
    )


class SiteSettingsView(APIView):
    """Exports the site's settings, and applies changes to them."""

    permission_classes = (IsSuperuser,)

    @extend_schema(responses=dict)
    def get(self, request: Request) -> Response:
        """For admins: what `fairway site export` prints, as JSON."""
        return Response(exporting.sections())

    @extend_schema(request=dict, parameters=[ApplyQuerySerializer], responses=AppliedSerializer)
    def patch(self, request: Request) -> Response:
        """For admins: add or change queues, nodes, projects, allocations and the rest.

        The body has the keys of a site file, and is taken whole or not at all. What is left out
        stays as it is, and null empties a setting.
        """
        query = validated(ApplyQuerySerializer(data=request.query_params))
        if unknown := request.query_params.keys() - query.keys() - {"format"}:
            # A misspelt `dry_run` must not apply the changes.
            message = f"there is no parameter {excerpt(min(unknown))}; there are: dry_run, prune"
            raise RequestError(ErrorCode.VALUE, message)
        try:
            file = schema.parse(request.data)
            if any(query.values()):
                return Response(site_changes.apply(file, is_site_file=False, **query)._asdict())
            applying.apply(file, keep_grants=False, lock=checked_change)
        except schema.SiteFileError as error:
            raise RequestError(ErrorCode.VALUE, str(error)) from None
        return Response(
            {"warnings": [finding.text for finding in validation.find_contradictions()]}
        )


def _delete(rows: "models.QuerySet[Any]") -> Response:
    with scheduler_lock():
        row = get_object_or_404(rows)
        if reasons := delete_guards.reasons_not_to_delete(row):
            raise RequestError(ErrorCode.STATE, f"{row} cannot be deleted. {' '.join(reasons)}")
        row.delete()
    return Response(status=204)


def _delete_nodes(text: str) -> Response:
    """Delete all the nodes of a host list, or none."""
    try:
        names = set(node_tables.expand([text]))
    except ValueError as error:
        raise RequestError(ErrorCode.VALUE, str(error)) from None
    with scheduler_lock():
        nodes = [node for node in Node.objects.all() if node.name in names]
        if len(nodes) != len(names):
            raise Http404
        if reason := pruning.explain_nodes_in_use(nodes):
            raise RequestError(ErrorCode.STATE, f"{excerpt(text)} cannot be deleted. {reason}")
        for node in nodes:
            _delete(Node.objects.filter(pk=node.pk))
    return Response(status=204)


class SiteEntryView(APIView):
    """One named entry in a section of the site's settings."""

    permission_classes = (IsSuperuser,)

    @extend_schema(
        operation_id="site_delete",
        parameters=[OpenApiParameter("section", str, OpenApiParameter.PATH, enum=[*_SECTIONS])],
        responses={204: None},
    )
    def delete(self, request: Request, section: str, name: str) -> Response:
        """For admins: delete an entry, unless it has history or other settings rest on it."""
        if section not in _SECTIONS or not name.isprintable():
            raise Http404
        if section == "nodes" and {"[", ","} & set(name):
            return _delete_nodes(name)
        model, key = _SECTIONS[section]
        return _delete(model._default_manager.filter(**{key: name}))


class RebootSerializer(StrictSerializer[None]):
    subject = "a reboot"
    nodes = ParsedField(hostlist.expand, "Such as n[01-04],g1.", required=True)
    asap = serializers.BooleanField(default=False, help_text="Start no jobs on them meanwhile.")
    then = serializers.ChoiceField(("", "resume", "drain"), default="")
    reason = serializers.CharField(default="", allow_blank=True, max_length=200)
    cancel = serializers.BooleanField(default=False, help_text="Withdraw the request.")


class RebootView(APIView):
    """Reboots of nodes."""

    permission_classes = (IsSuperuser,)

    @extend_schema(request=RebootSerializer, responses={204: None})
    def post(self, request: Request) -> Response:
        """For admins: have nodes run the site's `reboot` command once they are idle."""
        data = validated(RebootSerializer(data=request.data))
        names, by_name = data.pop("nodes"), dict(Node.objects.values_list("name", "pk"))
        if unknown := [name for name in names if name not in by_name]:
            raise RequestError(ErrorCode.HOST, f"there is no node {excerpt(unknown[0])}")
        ids = [by_name[name] for name in names]
        if not data.pop("cancel"):
            rebooting.request(ids, **data)
        elif too_late := rebooting.cancel(ids):
            message = f"the command has been sent to {hostlist.fold(too_late)} already"
            raise RequestError(ErrorCode.STATE, message)
        return Response(status=204)


class AllocationDetailView(APIView):
    """One allocation of a project."""

    permission_classes = (IsSuperuser,)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, name: str, allocation_id: int) -> Response:
        """For admins: delete an allocation that no job has drawn on."""
        project = check_access(caller(request), name, to_lead=True).project
        return _delete(project.allocations.filter(pk=allocation_id))


urlpatterns = [
    path("nodes/reboot/", RebootView.as_view()),
    path("site/", SiteSettingsView.as_view()),
    path("site/<slug:section>/<str:name>/", SiteEntryView.as_view()),
    path("projects/<str:name>/allocations/<int:allocation_id>/", AllocationDetailView.as_view()),
]
