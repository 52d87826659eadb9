"""Interactive shells. docs/agent-protocol.md describes what travels on their WebSockets."""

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
from portal.api.errors import checked
from portal.api.serializers import JobSummary, NewJob
from portal.jobs import terminals
from scheduling.core import units
from scheduling.core.errors import printable
from scheduling.indices import MAX_INDEX
from scheduling.models import Job


class NewTerminal(NewJob):
    gpus = serializers.IntegerField(required=False, min_value=0, max_value=units.MAX_COUNT)

    def get_fields(self) -> dict[str, Any]:
        fields = super().get_fields()
        return {n: fields[n] for n in ("project", "queue", "cores", "memory", "gpus", "walltime")}


class WhichTask(serializers.Serializer[None]):
    task = serializers.IntegerField(required=False, min_value=0, max_value=MAX_INDEX)


class TerminalState(serializers.Serializer[terminals.Terminal]):
    job = JobSummary()
    is_job = serializers.BooleanField(help_text="Whether the job ends when the shell does.")
    node = serializers.CharField(
        source="attempt.node_name", allow_null=True, help_text="Null unless it can be attached to."
    )
    wish = serializers.DictField(help_text="For the `start` note, with `size` added.")


def _terminal(request: Request, job_id: int) -> terminals.Terminal:
    query = checked(WhichTask(data=request.query_params))
    return terminals.Terminal.of(caller(request), job_id, query.get("task"))


class Terminals(generics.ListAPIView[Job]):
    """Your terminals that wait or run. To end one, cancel its job."""

    queryset, serializer_class = Job.objects.none(), JobSummary

    def get_queryset(self) -> QuerySet[Job]:
        return terminals.own_terminals(caller(self.request))

    @extend_schema(
        request=NewTerminal,
        responses={201: JobSummary},
        parameters=[OpenApiParameter("Idempotency-Key", str, OpenApiParameter.HEADER)],
    )
    def post(self, request: Request) -> Response:
        """Start a job whose command is your shell. Left unattached for five minutes, it ends."""
        wanted = checked(NewTerminal(data=request.data))
        key = printable(request.headers.get("Idempotency-Key", ""))
        job = terminals.start(caller(request), **wanted, key=key)
        return Response(JobSummary(job, context={"request": request}).data, status.HTTP_201_CREATED)


class OneTerminal(APIView):
    @extend_schema(parameters=[WhichTask], responses=TerminalState)
    def get(self, request: Request, job_id: int) -> Response:
        """A terminal of yours, or the shell that any other job of yours would give."""
        terminal = _terminal(request, job_id)
        return Response(TerminalState(terminal, context={"request": request}).data)


class Socket(APIView):
    @extend_schema(
        parameters=[WhichTask], responses={101: OpenApiResponse(description="A WebSocket.")}
    )
    def get(self, request: Request, job_id: int) -> HttpResponse:
        """Attach to the shell by a WebSocket, whose binary messages carry a session's frames."""
        token = request.headers["Authorization"].split()[-1]
        return _terminal(request, job_id).attach(request._request, token=token)


urlpatterns = [
    path("terminals/", Terminals.as_view()),
    path("terminals/<int:job_id>/", OneTerminal.as_view()),
    path("terminals/<int:job_id>/socket/", Socket.as_view()),
]
