"""Reservations and maintenance windows. Anyone may read them, as with `pbs_rstat`."""

from datetime import UTC, datetime
from typing import Any

from django.db.models import QuerySet
from django.urls import path
from django.utils import timezone
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import generics, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from portal.api.access import caller
from portal.api.errors import checked
from portal.api.serializers import Parsed, Strict
from scheduling import reservations
from scheduling.core import units
from scheduling.dialects import hostlist, job_fields
from scheduling.models import Reservation

MAX_NAMES = 5000


def _names(help_text: str) -> serializers.ListField:
    name = serializers.CharField(max_length=150)
    return serializers.ListField(
        child=name, default=list, max_length=MAX_NAMES, help_text=help_text
    )


class NewReservation(Strict[None]):
    subject = "a reservation"
    name = serializers.CharField(default="", allow_blank=True, max_length=64)
    starts_at = serializers.DateTimeField(default=timezone.now, help_text="Now, if unsaid.")
    duration = Parsed(job_fields.parse_duration, "Such as 02:00:00.", required=True)
    recurrence = serializers.CharField(
        default="", allow_blank=True, max_length=200, help_text="Such as FREQ=WEEKLY;COUNT=20."
    )
    nodes = Parsed(hostlist.expand, "Such as n[01-04],g1. Whole, unless `cores` is given.")
    cores = serializers.IntegerField(required=False, min_value=1, max_value=units.MAX_COUNT)
    maintenance = serializers.BooleanField(default=False, help_text="For admins' jobs only.")
    users = _names("Who else may use it.")
    projects = _names("Whose jobs may use it.")

    def validate(self, given: dict[str, Any]) -> dict[str, Any]:
        if not given.keys() & {"nodes", "cores"}:
            raise serializers.ValidationError({"nodes": ["Give nodes, or a number of cores."]})
        return given


class Occurrence(serializers.Serializer[Any]):
    starts_at = serializers.DateTimeField()
    ends_at = serializers.DateTimeField()


class MadeReservation(serializers.ModelSerializer[Reservation]):
    owner = serializers.CharField(source="owner.username")
    cores = serializers.IntegerField()
    nodes = serializers.ListField(child=serializers.CharField(), source="node_names")
    users: Any = serializers.StringRelatedField(many=True)
    projects: Any = serializers.StringRelatedField(many=True)
    occurrences = serializers.SerializerMethodField()
    paid_by = serializers.CharField(source="project", allow_null=True, help_text="A project.")

    class Meta:
        model = Reservation
        fields = (
            *("id", "name", "owner", "maintenance", "cores", "nodes", "users", "projects"),
            *("duration_seconds", "recurrence", "occurrences", "paid_by", "approved"),
        )

    @extend_schema_field(Occurrence(many=True))
    def get_occurrences(self, reservation: Reservation) -> Any:
        moments = ([datetime.fromtimestamp(at, UTC) for at in time] for time in reservation.times)
        found = [{"starts_at": start, "ends_at": end} for start, end in moments]
        return Occurrence(found, many=True).data


class _Current(generics.GenericAPIView[Reservation]):
    """Reservations that have not ended."""

    serializer_class = MadeReservation

    def get_queryset(self) -> QuerySet[Reservation]:
        return reservations.current().prefetch_related("users", "projects")


class Reservations(_Current, generics.ListAPIView[Reservation]):
    @extend_schema(request=NewReservation, responses={201: MadeReservation})
    def post(self, request: Request) -> Response:
        """For admins and leads: reserve cores or nodes. A refusal names what is in the way.

        A lead's is paid for by their project, and a large one holds nothing until it is `approved`.
        """
        given = checked(NewReservation(data=request.data))
        wanted = reservations.cores_or_nodes(given.pop("cores", None), given.pop("nodes", []))
        users, projects, seconds = map(given.pop, ("users", "projects", "duration"))
        made = Reservation(owner=caller(request), duration_seconds=seconds, **given)
        zone = timezone.get_current_timezone()
        reservations.create(made, wanted, zone, users, projects, users_by="username")
        return Response(MadeReservation(made).data, status=201)


class OneReservation(_Current, generics.RetrieveAPIView[Reservation]):
    @extend_schema(responses={204: None})
    def delete(self, request: Request, pk: int) -> Response:
        """For its owner and admins: delete it, which cancels its jobs."""
        reservations.delete(self.get_object(), caller(request))
        return Response(status=204)


class Approval(_Current):
    @extend_schema(request=None)
    def post(self, request: Request, pk: int) -> Response:
        """For admins: approve a lead's reservation. To refuse one, delete it."""
        reservations.approve(reservation := self.get_object(), caller(request))
        return Response(MadeReservation(reservation).data)


urlpatterns = [
    path("reservations/", Reservations.as_view()),
    path("reservations/<int:pk>/", OneReservation.as_view()),
    path("reservations/<int:pk>/approve/", Approval.as_view()),
]
