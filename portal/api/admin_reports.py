"""For admins: the site's overview, and trying changes before saving them."""

from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from django.urls import path
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import generics, serializers, status
from rest_framework.permissions import BasePermission
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.admin_site.overview_period import SitePeriod
from portal.api.access import caller
from portal.api.errors import checked
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.models import Replay
from scheduling.reports import overview
from scheduling.simulation import changes, comparison, replays


class Superuser(BasePermission):
    message = "That is for admins."

    def has_permission(self, request: Request, view: APIView) -> bool:
        return bool(request.user.is_superuser)


class SiteDates(serializers.Serializer[None]):
    since = serializers.DateField(required=False, help_text="If unsaid, for 30 days in all.")
    until = serializers.DateField(required=False, help_text="Today if unsaid.")


class SiteUse(serializers.Serializer[overview.Use]):
    core_seconds, gpu_seconds = serializers.FloatField(), serializers.FloatField()
    core_capacity_seconds = serializers.FloatField(help_text="Of today's nodes.")
    gpu_capacity_seconds = serializers.FloatField()
    utilisation, gpu_utilisation = serializers.FloatField(), serializers.FloatField()


class SiteDay(SiteUse):
    day = serializers.DateField()


class QueueWaits(serializers.Serializer[overview.QueueWaits]):
    name = serializers.CharField()
    started, queued_now = serializers.IntegerField(), serializers.IntegerField()
    mean_wait_seconds = serializers.FloatField(allow_null=True)
    bands = serializers.DictField(
        child=serializers.IntegerField(),
        help_text="Waits under a minute, a quarter, an hour, a shift of six, a day, and longer.",
    )


class ProjectPart(serializers.Serializer[overview.ProjectUse]):
    name, shares = serializers.CharField(), serializers.IntegerField()
    core_seconds = serializers.FloatField()
    part_of_use, part_of_shares = serializers.FloatField(), serializers.FloatField()


class FailingNode(serializers.Serializer[None]):
    name, note = serializers.CharField(), serializers.CharField()
    down, drained_by_fairway = serializers.BooleanField(), serializers.BooleanField()
    lost, faults = serializers.IntegerField(), serializers.IntegerField()
    runs, failures = serializers.IntegerField(), serializers.IntegerField()
    usual_failure_rate = serializers.FloatField(help_text="Of all other nodes.")
    unusual = serializers.BooleanField()


class PendingMail(serializers.Serializer[overview.PendingMail]):
    count, last_error = serializers.IntegerField(), serializers.CharField()
    oldest_at = serializers.DateTimeField(allow_null=True)


class SiteOverview(serializers.Serializer[overview.Overview]):
    since, until = serializers.DateField(), serializers.DateField()
    cores, gpus = serializers.IntegerField(), serializers.IntegerField()
    total, days = SiteUse(), SiteDay(many=True)
    queues, projects = QueueWaits(many=True), ProjectPart(many=True)
    failing_nodes, mail = FailingNode(many=True), PendingMail()


class SettingChange(serializers.Serializer[None]):
    kind = serializers.CharField(help_text=", ".join(changes.SETTINGS))
    name = serializers.CharField(default="", allow_blank=True, max_length=64)
    setting = serializers.CharField(
        help_text=" ".join(f"Of a {k}: {', '.join(v)}." for k, v in changes.SETTINGS.items())
    )
    old = serializers.IntegerField(read_only=True, allow_null=True)
    new = serializers.IntegerField(allow_null=True, min_value=-(2**31), max_value=2**31 - 1)

    def validate_kind(self, kind: str) -> str:
        if kind not in changes.SETTINGS:
            raise serializers.ValidationError(f"Give one of {', '.join(changes.SETTINGS)}.")
        return kind


class ReplayFigures(serializers.Serializer[None]):
    jobs = serializers.IntegerField(help_text="Each task counts.")
    unfinished, max_wait_s = serializers.IntegerField(), serializers.IntegerField()
    mean_wait_s, utilisation = serializers.FloatField(), serializers.FloatField()
    mean_bounded_slowdown = serializers.FloatField()


class ReplayedProject(serializers.Serializer[None]):
    name, present, changed = serializers.CharField(), ReplayFigures(), ReplayFigures()


class AffectedJob(serializers.Serializer[None]):
    id, name = serializers.IntegerField(), serializers.CharField()
    project, why = serializers.CharField(), serializers.CharField()


class AffectedJobs(serializers.Serializer[None]):
    count = serializers.IntegerField()
    jobs = AffectedJob(many=True, help_text=f"The newest {comparison.MAX_NAMED}.")


class ReplayResult(serializers.Serializer[None]):
    is_whole = serializers.BooleanField(help_text="Else only the newest runs were replayed.")
    present, changed, projects = ReplayFigures(), ReplayFigures(), ReplayedProject(many=True)
    refused, rerouted, cut_short = AffectedJobs(), AffectedJobs(), AffectedJobs()
    left_out = AffectedJobs(help_text="Those that the present settings refuse.")
    assumptions = serializers.SerializerMethodField()

    @extend_schema_field(serializers.ListField(child=serializers.CharField()))
    def get_assumptions(self, _: object) -> list[str]:
        return list(comparison.ASSUMPTIONS)


class ReplayWish(serializers.Serializer[None]):
    changes = SettingChange(many=True, max_length=changes.MAX_CHANGES)  # type: ignore[call-arg]


class ReplaySummary(serializers.Serializer[Replay]):
    id, author = serializers.IntegerField(), serializers.CharField()
    changes = SettingChange(many=True)
    state = serializers.CharField(help_text=", ".join(Replay.STATES))
    percent, error = serializers.IntegerField(), serializers.CharField()
    created_at, saved_at = serializers.DateTimeField(), serializers.DateTimeField(allow_null=True)


class WholeReplay(ReplaySummary):
    result = ReplayResult(allow_null=True)


class ForAdmins(APIView):
    permission_classes = (Superuser,)


class Overview(ForAdmins):
    @extend_schema(parameters=[SiteDates], responses=SiteOverview)
    def get(self, request: Request) -> Response:
        """Utilisation by day, waits by queue, use by project, failing nodes and pending mail."""
        if complaint := (period := SitePeriod(request.query_params)).complaint:
            raise RequestError(ErrorCode.VALUE, complaint)
        return Response(SiteOverview(overview.overview(**period.cleaned_data)).data)


class Replays(ForAdmins, generics.ListAPIView[Replay]):
    """The replays that admins have asked for."""

    serializer_class, filter_backends = ReplaySummary, ()

    def get_queryset(self) -> QuerySet[Replay]:
        return replays.listed().defer("result")

    @extend_schema(request=ReplayWish, responses={202: WholeReplay})
    def post(self, request: Request) -> Response:
        """Replay the last 30 days under the present and the changed settings. Nothing is saved."""
        wish = checked(ReplayWish(data=request.data))
        wanted = [changes.Change(**change) for change in wish["changes"]]
        replay = replays.start(wanted, caller(request))
        return Response(WholeReplay(replay).data, status.HTTP_202_ACCEPTED)


def _shown(pk: int) -> Any:
    return WholeReplay(get_object_or_404(replays.listed(), pk=pk)).data


class OneReplay(ForAdmins):
    @extend_schema(responses=WholeReplay)
    def get(self, request: Request, pk: int) -> Response:
        """How far it has come and, once it is done, the comparison."""
        return Response(_shown(pk))


class Stop(ForAdmins):
    @extend_schema(request=None, responses=WholeReplay)
    def post(self, request: Request, pk: int) -> Response:
        """End a replay that is running."""
        replays.stop(get_object_or_404(Replay, pk=pk))
        return Response(_shown(pk))


class Save(ForAdmins):
    @extend_schema(request=None, responses=WholeReplay)
    def post(self, request: Request, pk: int) -> Response:
        """Put the changes in force, unless one of those settings has been changed since."""
        replays.save(get_object_or_404(Replay, pk=pk))
        return Response(_shown(pk))


urlpatterns = [
    path("overview/", Overview.as_view()),
    path("replays/", Replays.as_view()),
    path("replays/<int:pk>/", OneReplay.as_view()),
    path("replays/<int:pk>/stop/", Stop.as_view()),
    path("replays/<int:pk>/save/", Save.as_view()),
]
