"""The API for admins' reports: the site overview, and what-if replays of changed settings."""

from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from django.urls import path
from drf_spectacular.utils import extend_schema, extend_schema_field, extend_schema_serializer
from rest_framework import generics, serializers, status
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.admin_site.overview_period import SitePeriod
from portal.api.access import IsSuperuser, caller
from portal.api.errors import validated
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.models import Replay
from scheduling.reports import overview
from scheduling.simulation import changes, comparison, replays


class SiteDatesSerializer(serializers.Serializer[None]):
    since = serializers.DateField(required=False, help_text="If unsaid, for 30 days in all.")
    until = serializers.DateField(required=False, help_text="Today if unsaid.")


class SiteUseSerializer(serializers.Serializer[overview.Utilisation]):
    core_seconds = serializers.FloatField()
    gpu_seconds = serializers.FloatField()
    core_capacity_seconds = serializers.FloatField(help_text="Of today's nodes.")
    gpu_capacity_seconds = serializers.FloatField()
    utilisation = serializers.FloatField()
    gpu_utilisation = serializers.FloatField()


class SiteDaySerializer(SiteUseSerializer):
    day = serializers.DateField()


class QueueWaitsSerializer(serializers.Serializer[overview.QueueWaits]):
    name = serializers.CharField()
    started = serializers.IntegerField()
    queued_now = serializers.IntegerField()
    mean_wait_seconds = serializers.FloatField(allow_null=True)
    bands = serializers.DictField(
        child=serializers.IntegerField(),
        help_text="Waits under a minute, a quarter, an hour, a shift of six, a day, and longer.",
    )


class ProjectPartSerializer(serializers.Serializer[overview.ProjectUse]):
    name = serializers.CharField()
    shares = serializers.IntegerField()
    core_seconds = serializers.FloatField()
    part_of_use = serializers.FloatField()
    part_of_shares = serializers.FloatField()


class FailingNodeSerializer(serializers.Serializer[None]):
    name = serializers.CharField()
    note = serializers.CharField()
    down = serializers.BooleanField()
    drained_by_fairway = serializers.BooleanField()
    lost = serializers.IntegerField()
    faults = serializers.IntegerField()
    runs = serializers.IntegerField()
    failures = serializers.IntegerField()
    usual_failure_rate = serializers.FloatField(help_text="Of all other nodes.")
    unusual = serializers.BooleanField()


class PendingMailSerializer(serializers.Serializer[overview.PendingMail]):
    count = serializers.IntegerField()
    last_error = serializers.CharField()
    oldest_at = serializers.DateTimeField(allow_null=True)


class SiteOverviewSerializer(serializers.Serializer[overview.Overview]):
    since = serializers.DateField()
    until = serializers.DateField()
    cores = serializers.IntegerField()
    gpus = serializers.IntegerField()
    total = SiteUseSerializer()
    days = SiteDaySerializer(many=True)
    queues = QueueWaitsSerializer(many=True)
    projects = ProjectPartSerializer(many=True)
    failing_nodes = FailingNodeSerializer(many=True)
    mail = PendingMailSerializer()
    uncounted_entries = serializers.IntegerField(
        help_text="About how many ledger entries utilisation and failing nodes still lack."
    )


class SettingChangeSerializer(serializers.Serializer[None]):
    kind = serializers.CharField(help_text=", ".join(changes.SETTINGS))
    name = serializers.CharField(default="", allow_blank=True, max_length=64)
    setting = serializers.CharField(
        help_text=" ".join(
            f"Of a {kind}: {', '.join(names)}." for kind, names in changes.SETTINGS.items()
        )
    )
    old = serializers.IntegerField(read_only=True, allow_null=True)
    new = serializers.IntegerField(allow_null=True, min_value=-(2**31), max_value=2**31 - 1)

    def validate_kind(self, kind: str) -> str:
        if kind not in changes.SETTINGS:
            raise serializers.ValidationError(f"Give one of {', '.join(changes.SETTINGS)}.")
        return kind


class ReplayFiguresSerializer(serializers.Serializer[None]):
    jobs = serializers.IntegerField(help_text="Each task counts.")
    unfinished = serializers.IntegerField()
    max_wait_s = serializers.IntegerField()
    mean_wait_s = serializers.FloatField()
    utilisation = serializers.FloatField()
    mean_bounded_slowdown = serializers.FloatField()


class ReplayedProjectSerializer(serializers.Serializer[None]):
    name = serializers.CharField()
    present = ReplayFiguresSerializer()
    changed = ReplayFiguresSerializer()


class AffectedJobSerializer(serializers.Serializer[None]):
    id = serializers.IntegerField()
    name = serializers.CharField()
    project = serializers.CharField()
    why = serializers.CharField()


class AffectedJobsSerializer(serializers.Serializer[None]):
    count = serializers.IntegerField()
    jobs = AffectedJobSerializer(many=True, help_text=f"The newest {comparison.MAX_JOBS_LISTED}.")


class ReplayResultSerializer(serializers.Serializer[None]):
    is_whole = serializers.BooleanField(help_text="Else only the newest runs were replayed.")
    present = ReplayFiguresSerializer()
    changed = ReplayFiguresSerializer()
    projects = ReplayedProjectSerializer(many=True)
    refused = AffectedJobsSerializer()
    rerouted = AffectedJobsSerializer()
    cut_short = AffectedJobsSerializer()
    left_out = AffectedJobsSerializer(help_text="Those that the present settings refuse.")
    assumptions = serializers.SerializerMethodField()

    @extend_schema_field(serializers.ListField(child=serializers.CharField()))
    def get_assumptions(self, _: object) -> list[str]:
        return list(comparison.ASSUMPTIONS)


@extend_schema_serializer(component_name="ReplayWish")
class NewReplaySerializer(serializers.Serializer[None]):
    changes = SettingChangeSerializer(many=True, max_length=changes.MAX_CHANGES)  # type: ignore[call-arg]


class ReplaySummarySerializer(serializers.Serializer[Replay]):
    id = serializers.IntegerField()
    author = serializers.CharField()
    changes = SettingChangeSerializer(many=True)
    state = serializers.CharField(help_text=", ".join(Replay.STATES))
    percent = serializers.IntegerField()
    error = serializers.CharField()
    created_at = serializers.DateTimeField()
    saved_at = serializers.DateTimeField(allow_null=True)


class WholeReplaySerializer(ReplaySummarySerializer):
    result = ReplayResultSerializer(allow_null=True)


# The base of views that only admins may use.
class AdminView(APIView):
    permission_classes = (IsSuperuser,)


class OverviewView(AdminView):
    """The site overview for a period."""

    @extend_schema(parameters=[SiteDatesSerializer], responses=SiteOverviewSerializer)
    def get(self, request: Request) -> Response:
        """Utilisation by day, waits by queue, use by project, failing nodes and pending mail."""
        period = SitePeriod(request.query_params)
        if period.error_text:
            raise RequestError(ErrorCode.VALUE, period.error_text)
        return Response(SiteOverviewSerializer(overview.build_overview(**period.cleaned_data)).data)


class ReplayListView(AdminView, generics.ListAPIView[Replay]):
    """The replays that admins have asked for."""

    serializer_class = ReplaySummarySerializer
    filter_backends = ()

    def get_queryset(self) -> QuerySet[Replay]:
        return replays.list_replays().defer("result")

    @extend_schema(request=NewReplaySerializer, responses={202: WholeReplaySerializer})
    def post(self, request: Request) -> Response:
        """Replay the last 30 days under the present and the changed settings. Nothing is saved."""
        data = validated(NewReplaySerializer(data=request.data))
        setting_changes = [changes.Change(**change) for change in data["changes"]]
        replay = replays.start(setting_changes, caller(request))
        return Response(WholeReplaySerializer(replay).data, status.HTTP_202_ACCEPTED)


def _replay_data(pk: int) -> Any:
    return WholeReplaySerializer(get_object_or_404(replays.list_replays(), pk=pk)).data


class ReplayDetailView(AdminView):
    """One replay."""

    @extend_schema(responses=WholeReplaySerializer)
    def get(self, request: Request, pk: int) -> Response:
        """How far it has come and, once it is done, the comparison."""
        return Response(_replay_data(pk))


class ReplayStopView(AdminView):
    """Stops a replay."""

    @extend_schema(request=None, responses=WholeReplaySerializer)
    def post(self, request: Request, pk: int) -> Response:
        """End a replay that is running."""
        replays.stop(get_object_or_404(Replay, pk=pk))
        return Response(_replay_data(pk))


class ReplaySaveView(AdminView):
    """Saves the settings that a replay tried."""

    @extend_schema(request=None, responses=WholeReplaySerializer)
    def post(self, request: Request, pk: int) -> Response:
        """Put the changes in force, unless one of those settings has been changed since."""
        replays.save(get_object_or_404(Replay, pk=pk))
        return Response(_replay_data(pk))


urlpatterns = [
    path("overview/", OverviewView.as_view()),
    path("replays/", ReplayListView.as_view()),
    path("replays/<int:pk>/", ReplayDetailView.as_view()),
    path("replays/<int:pk>/stop/", ReplayStopView.as_view()),
    path("replays/<int:pk>/save/", ReplaySaveView.as_view()),
]
