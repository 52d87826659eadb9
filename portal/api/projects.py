"""Projects and their books."""

from datetime import date
from typing import Any

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http.response import HttpResponseBase
from django.shortcuts import get_object_or_404
from django.urls import path
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import generics, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import checked
from portal.projects import usage_csv
from portal.projects.permissions import Access, Period, access, visible_to
from scheduling.accounting import corrections, project_status, reports
from scheduling.accounting.reports import UsageQuery
from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.models import Charge, Job, Project

PERIOD = [
    OpenApiParameter("since", date, description="The first day, in the site's time zone."),
    OpenApiParameter("until", date, description="The last day."),
    OpenApiParameter("user", str),
    OpenApiParameter("queue", str),
]


class ProjectSummary(serializers.ModelSerializer[Project]):
    class Meta:
        model = Project
        fields = ("id", "name", "description", "shares", "open")


class Budget(serializers.Serializer[project_status.Budget]):
    """In core-seconds or GPU-seconds. With no limit, `allocated` and `left` are null."""

    allocated = serializers.IntegerField(allow_null=True)
    used, set_aside = serializers.IntegerField(), serializers.IntegerField()
    left = serializers.IntegerField(allow_null=True)
    runs_out_on = serializers.DateField(allow_null=True)


class FairShare(serializers.Serializer[project_status.FairShare]):
    target, used = serializers.FloatField(), serializers.FloatField()
    place, projects = serializers.IntegerField(), serializers.IntegerField()
    meaning = serializers.CharField()


class Standing(serializers.Serializer[dict[str, Any]]):
    name = serializers.CharField()
    cores, gpus, fair_share = Budget(), Budget(), FairShare()
    ends_on = serializers.DateField(allow_null=True)


class Figures(serializers.Serializer[reports.Figures]):
    core_seconds, gpu_seconds = serializers.IntegerField(), serializers.IntegerField()
    runs = serializers.IntegerField()


class Report(serializers.Serializer[dict[str, Any]]):
    total = Figures()
    by_user = serializers.DictField(child=Figures(), help_text="For a member, only their own.")
    by_queue = serializers.DictField(child=Figures())
    by_month = serializers.DictField(child=Figures(), help_text="By each month's first day.")
    waits = serializers.DictField(child=serializers.IntegerField())
    mean_wait_seconds = serializers.FloatField(allow_null=True)
    most_wasteful = serializers.ListField(child=serializers.IntegerField(), help_text="Jobs' ids.")


class Entry(serializers.ModelSerializer[Charge]):
    user = serializers.CharField(source="user.username")

    class Meta:
        model = Charge
        fields = (
            *("id", "day", "job", "user", "queue", "core_seconds", "gpu_seconds", "wait_seconds"),
            *("reservation", "reason", "author", "written_at"),
        )


class Correction(serializers.Serializer[None]):
    """Give a job, to refund it whole; or a user and amounts, which are negative to give back."""

    reason = serializers.CharField(max_length=300)
    job = serializers.IntegerField(required=False, min_value=1, max_value=2**62)
    user = serializers.CharField(default="", max_length=150)
    core_seconds = serializers.IntegerField(default=0)
    gpu_seconds = serializers.IntegerField(default=0)
    day = serializers.DateField(default=None, allow_null=True)


def _extract(request: Request, name: str) -> tuple[Access, UsageQuery]:
    allowed, form = access(caller(request), name), Period(request.query_params)
    if not form.is_valid():
        raise RequestError(ErrorCode.VALUE, form.complaint)
    return allowed, UsageQuery(allowed.project, **form.cleaned_data)


class Projects(generics.ListAPIView[Project]):
    """Those that you may charge jobs to."""

    queryset, serializer_class = Project.objects.none(), ProjectSummary

    def get_queryset(self) -> QuerySet[Project]:
        return visible_to(caller(self.request))


class OneProject(APIView):
    @extend_schema(responses=Standing)
    def get(self, request: Request, name: str) -> Response:
        """Its hours used, set aside and left, when they run out, and its fair share."""
        project = access(caller(request), name).project
        share = project_status.fair_share(project, cluster_config.current())
        found = {**vars(project_status.budgets(project)), "name": project.name, "fair_share": share}
        return Response(Standing(found).data)


class Use(APIView):
    @extend_schema(parameters=PERIOD, responses=Report)
    def get(self, request: Request, name: str) -> Response:
        """What it has been charged in a period."""
        allowed, extract = _extract(request, name)
        own, report = allowed.own(extract), reports.report(extract)
        found = vars(report) | {
            "by_user": {n: use for n, use in report.by_user.items() if own.user in ("", n)},
            "waits": {band.label: count for band, count in report.waits.items()},
            "most_wasteful": [job.id for job in reports.most_wasteful(own)],
        }
        return Response(Report(found).data)


class UseAsCsv(APIView):
    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        return super().perform_content_negotiation(request, force=True)

    @extend_schema(
        operation_id="projects_csv", parameters=PERIOD, responses={(200, "text/csv"): str}
    )
    def get(self, request: Request, name: str) -> HttpResponseBase:
        """A row for each job."""
        allowed, extract = _extract(request, name)
        return usage_csv.response(allowed.own(extract))


@extend_schema(parameters=PERIOD, methods=["GET"])
class Ledger(generics.ListAPIView[Charge]):
    """An entry for each day of a run or a reservation, and the corrections."""

    queryset, serializer_class = Charge.objects.none(), Entry

    def get_queryset(self) -> QuerySet[Charge]:
        allowed, extract = _extract(self.request, self.kwargs["name"])
        return allowed.own(extract).charges.select_related("user")

    @extend_schema(request=Correction, responses={201: Entry(many=True)})
    def post(self, request: Request, name: str) -> Response:
        """For admins: add a correction or a refund."""
        project, author = access(caller(request), name, to_lead=True).project, caller(request)
        fields = checked(Correction(data=request.data))
        if "job" in fields:
            if fields["core_seconds"] or fields["gpu_seconds"]:
                raise RequestError(
                    ErrorCode.VALUE, "a job is refunded whole: give a job, or amounts"
                )
            job = get_object_or_404(Job, id=fields["job"], project=project)
            made = corrections.refund(job, reason=fields["reason"], author=author)
        else:
            user = get_object_or_404(User, username=fields.pop("user"))
            made = [corrections.correct(project, user, **fields, author=author)]
        return Response(Entry(made, many=True).data, status=201)


urlpatterns = [
    path("projects/", Projects.as_view()),
    path("projects/<str:name>/", OneProject.as_view()),
    path("projects/<str:name>/usage/", Use.as_view()),
    path("projects/<str:name>/usage.csv", UseAsCsv.as_view()),
    path("projects/<str:name>/ledger/", Ledger.as_view()),
]
