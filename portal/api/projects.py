"""The API for projects: their status, usage reports and ledger."""

from datetime import date
from typing import Any

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http.response import HttpResponseBase
from django.shortcuts import get_object_or_404
from django.urls import path
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_serializer
from rest_framework import generics, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import validated
from portal.projects import usage_csv
from portal.projects.permissions import PeriodForm, ProjectAccess, check_access, visible_to
from scheduling.accounting import corrections, project_status, reports
from scheduling.accounting.reports import UsageQuery
from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.models import Charge, Job, Project

PERIOD_PARAMETERS = [
    OpenApiParameter("since", date, description="The first day, in the site's time zone."),
    OpenApiParameter("until", date, description="The last day."),
    OpenApiParameter("user", str),
    OpenApiParameter("queue", str),
]


class ProjectSummarySerializer(serializers.ModelSerializer[Project]):
    class Meta:
        model = Project
        fields = ("id", "name", "description", "shares", "open")


class BudgetSerializer(serializers.Serializer[project_status.Budget]):
    """In core-seconds or GPU-seconds. With no limit, `allocated` and `left` are null."""

    allocated = serializers.IntegerField(allow_null=True)
    used = serializers.IntegerField()
    set_aside = serializers.IntegerField(source="reserved")
    left = serializers.IntegerField(allow_null=True)
    runs_out_on = serializers.DateField(allow_null=True)


class FairShareSerializer(serializers.Serializer[project_status.FairShare]):
    target = serializers.FloatField()
    used = serializers.FloatField()
    place = serializers.IntegerField()
    projects = serializers.IntegerField()
    meaning = serializers.CharField()


@extend_schema_serializer(component_name="Standing")
class ProjectStatusSerializer(serializers.Serializer[dict[str, Any]]):
    name = serializers.CharField()
    cores = BudgetSerializer()
    gpus = BudgetSerializer()
    fair_share = FairShareSerializer()
    ends_on = serializers.DateField(allow_null=True)


class FiguresSerializer(serializers.Serializer[reports.Figures]):
    core_seconds = serializers.IntegerField()
    gpu_seconds = serializers.IntegerField()
    runs = serializers.IntegerField()


class ReportSerializer(serializers.Serializer[dict[str, Any]]):
    total = FiguresSerializer()
    by_user = serializers.DictField(
        child=FiguresSerializer(), help_text="For a member, only their own."
    )
    by_queue = serializers.DictField(child=FiguresSerializer())
    by_month = serializers.DictField(
        child=FiguresSerializer(), help_text="By each month's first day."
    )
    waits = serializers.DictField(child=serializers.IntegerField())
    mean_wait_seconds = serializers.FloatField(allow_null=True)
    most_wasteful = serializers.ListField(child=serializers.IntegerField(), help_text="Jobs' ids.")


@extend_schema_serializer(component_name="Entry")
class LedgerEntrySerializer(serializers.ModelSerializer[Charge]):
    user = serializers.CharField(source="user.username")

    class Meta:
        model = Charge
        fields = (
            *("id", "day", "job", "user", "queue", "core_seconds", "gpu_seconds", "wait_seconds"),
            *("reservation", "reason", "author", "written_at"),
        )


class CorrectionSerializer(serializers.Serializer[None]):
    """Give a job, to refund it whole; or a user and amounts, which are negative to give back."""

    reason = serializers.CharField(max_length=300)
    job = serializers.IntegerField(required=False, min_value=1, max_value=2**62)
    user = serializers.CharField(default="", max_length=150)
    core_seconds = serializers.IntegerField(default=0)
    gpu_seconds = serializers.IntegerField(default=0)
    day = serializers.DateField(default=None, allow_null=True)


def _usage_query(request: Request, name: str) -> tuple[ProjectAccess, UsageQuery]:
    """Check the caller's access to a project, and read the period from the query string."""
    access = check_access(caller(request), name)
    form = PeriodForm(request.query_params)
    if not form.is_valid():
        raise RequestError(ErrorCode.VALUE, form.error_text)
    return access, UsageQuery(access.project, **form.cleaned_data)


class ProjectListView(generics.ListAPIView[Project]):
    """Those that you may charge jobs to."""

    queryset = Project.objects.none()
    serializer_class = ProjectSummarySerializer

    def get_queryset(self) -> QuerySet[Project]:
        return visible_to(caller(self.request))


class ProjectDetailView(APIView):
    """One project's budgets and fair share."""

    @extend_schema(responses=ProjectStatusSerializer)
    def get(self, request: Request, name: str) -> Response:
        """Its hours used, set aside and left, when they run out, and its fair share."""
        project = check_access(caller(request), name).project
        share = project_status.fair_share_status(project, cluster_config.current())
        data = {
            **vars(project_status.budget_status(project)),
            "name": project.name,
            "fair_share": share,
        }
        return Response(ProjectStatusSerializer(data).data)


class UsageView(APIView):
    """A project's usage report."""

    @extend_schema(parameters=PERIOD_PARAMETERS, responses=ReportSerializer)
    def get(self, request: Request, name: str) -> Response:
        """What it has been charged in a period."""
        access, query = _usage_query(request, name)
        own = access.restrict(query)
        report = reports.report(query)
        data = vars(report) | {
            "by_user": {
                user: use for user, use in report.by_user.items() if own.user in ("", user)
            },
            "waits": {band.label: count for band, count in report.waits.items()},
            "most_wasteful": [job.id for job in reports.most_wasteful(own)],
        }
        return Response(ReportSerializer(data).data)


class UsageCsvView(APIView):
    """A project's usage as CSV."""

    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        return super().perform_content_negotiation(request, force=True)  # Accept: text/csv.

    @extend_schema(
        operation_id="projects_csv",
        parameters=PERIOD_PARAMETERS,
        responses={(200, "text/csv"): str},
    )
    def get(self, request: Request, name: str) -> HttpResponseBase:
        """A row for each job."""
        access, query = _usage_query(request, name)
        return usage_csv.response(access.restrict(query))


@extend_schema(parameters=PERIOD_PARAMETERS, methods=["GET"])
class LedgerView(generics.ListAPIView[Charge]):
    """An entry for each day of a run or a reservation, and the corrections."""

    queryset = Charge.objects.none()
    serializer_class = LedgerEntrySerializer

    def get_queryset(self) -> QuerySet[Charge]:
        access, query = _usage_query(self.request, self.kwargs["name"])
        return access.restrict(query).charges.select_related("user")

    @extend_schema(request=CorrectionSerializer, responses={201: LedgerEntrySerializer(many=True)})
    def post(self, request: Request, name: str) -> Response:
        """For admins: add a correction or a refund."""
        project = check_access(caller(request), name, to_lead=True).project
        author = caller(request)
        fields = validated(CorrectionSerializer(data=request.data))
        if "job" in fields:
            if fields["core_seconds"] or fields["gpu_seconds"]:
                raise RequestError(
                    ErrorCode.VALUE, "a job is refunded whole: give a job, or amounts"
                )
            job = get_object_or_404(Job, id=fields["job"], project=project)
            entries = corrections.refund(job, reason=fields["reason"], author=author)
        else:
            user = get_object_or_404(User, username=fields.pop("user"))
            entries = [corrections.correct(project, user, **fields, author=author)]
        return Response(LedgerEntrySerializer(entries, many=True).data, status=201)


urlpatterns = [
    path("projects/", ProjectListView.as_view()),
    path("projects/<str:name>/", ProjectDetailView.as_view()),
    path("projects/<str:name>/usage/", UsageView.as_view()),
    path("projects/<str:name>/usage.csv", UsageCsvView.as_view()),
    path("projects/<str:name>/ledger/", LedgerView.as_view()),
]
