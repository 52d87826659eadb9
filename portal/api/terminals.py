"""The API for terminals. docs/agent-protocol.md describes what travels on their WebSockets."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponse
from django.urls import path
from drf_spectacular.utils import OpenApiParameter, OpenApiResponse, extend_schema
from rest_framework import generics, serializers, status
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import validated
from portal.api.serializers import JobSummarySerializer, NewJobSerializer
from portal.jobs import terminals
from scheduling.core.errors import printable
from scheduling.indices import MAX_INDEX
from scheduling.models import Job


class NewTerminalSerializer(NewJobSerializer):
    def get_fields(self) -> dict[str, Any]:
        fields = super().get_fields()
        fields["gpus"].help_text = None  # "In all" is for jobs that have several tasks.
        return {
            name: fields[name]
            for name in ("project", "queue", "cores", "memory", "gpus", "walltime")
        }


class TerminalQuerySerializer(serializers.Serializer[None]):
    task = serializers.IntegerField(required=False, min_value=0, max_value=MAX_INDEX)


class TerminalStateSerializer(serializers.Serializer[terminals.Terminal]):
    job = JobSummarySerializer()
    is_job = serializers.BooleanField(help_text="Whether the job ends when the shell does.")
    node = serializers.CharField(
        source="attempt.node_name", allow_null=True, help_text="Null unless it can be attached to."
    )
    # The field's name is part of the API.
    wish = serializers.DictField(
        source="start_request", help_text="For the `start` note, with `size` added."
    )


def _get_terminal(request: Request, job_id: int) -> terminals.Terminal:
    query = validated(TerminalQuerySerializer(data=request.query_params))
    return terminals.Terminal.for_user(caller(request), job_id, query.get("task"))


class TerminalListView(generics.ListAPIView[Job]):
    """Your terminals that wait or run. To end one, cancel its job."""

    queryset = Job.objects.none()
    serializer_class = JobSummarySerializer

    def get_queryset(self) -> QuerySet[Job]:
        return terminals.own_terminals(caller(self.request))

    @extend_schema(
        request=NewTerminalSerializer,
        responses={201: JobSummarySerializer},
        parameters=[OpenApiParameter("Idempotency-Key", str, OpenApiParameter.HEADER)],
    )
    def post(self, request: Request) -> Response:
        """Start a job whose command is your shell. Left unattached for five minutes, it ends."""
        fields = validated(NewTerminalSerializer(data=request.data))
        key = printable(request.headers.get("Idempotency-Key", ""))
        job = terminals.start(caller(request), **fields, key=key)
        return Response(
            JobSummarySerializer(job, context={"request": request}).data, status.HTTP_201_CREATED
        )


class TerminalDetailView(APIView):
    """The terminal of one job."""

    @extend_schema(parameters=[TerminalQuerySerializer], responses=TerminalStateSerializer)
    def get(self, request: Request, job_id: int) -> Response:
        """A terminal of yours, or the shell that any other job of yours would give."""
        terminal = _get_terminal(request, job_id)
        return Response(TerminalStateSerializer(terminal, context={"request": request}).data)


class TerminalSocketView(APIView):
    """The WebSocket of one job's terminal."""

    @extend_schema(
        parameters=[TerminalQuerySerializer],
        responses={101: OpenApiResponse(description="A WebSocket.")},
    )
    def get(self, request: Request, job_id: int) -> HttpResponse:
        """Attach to the shell by a WebSocket, whose binary messages carry a session's frames."""
        token = request.headers["Authorization"].split()[-1]
        return _get_terminal(request, job_id).attach(request, token=token)


urlpatterns = [
    path("terminals/", TerminalListView.as_view()),
    path("terminals/<int:job_id>/", TerminalDetailView.as_view()),
    path("terminals/<int:job_id>/socket/", TerminalSocketView.as_view()),
]
