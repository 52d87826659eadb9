"""The API for reservations and maintenance windows. Anyone may read them, as with `pbs_rstat`."""

from datetime import UTC, datetime
from typing import Any

from django.db.models import QuerySet
from django.urls import path
from django.utils import timezone
from drf_spectacular.utils import extend_schema, extend_schema_field, extend_schema_serializer
from rest_framework import generics, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from portal.api.access import caller
from portal.api.errors import validated
from portal.api.serializers import ListInput, ParsedField, StrictSerializer
from scheduling import reservations
from scheduling.core import units
from scheduling.dialects import hostlist, job_fields
from scheduling.models import Reservation
from scheduling.reservations import changing

MAX_NAMES = 5000


def _names(help_text: str) -> ListInput:
    name = serializers.CharField(max_length=150)
    return ListInput(child=name, default=list, max_length=MAX_NAMES, help_text=help_text)


class NewReservationSerializer(StrictSerializer[None]):
    subject = "a reservation"
    name = serializers.CharField(default="", allow_blank=True, max_length=64)
    starts_at = serializers.DateTimeField(default=timezone.now, help_text="Now, if unsaid.")
    duration = ParsedField(job_fields.parse_duration, "Such as 02:00:00.", required=True)
    recurrence = serializers.CharField(
        default="", allow_blank=True, max_length=200, help_text="Such as FREQ=WEEKLY;COUNT=20."
    )
    nodes = ParsedField(hostlist.expand, "Such as n[01-04],g1. Whole, unless `cores` is given.")
    cores = serializers.IntegerField(required=False, min_value=1, max_value=units.MAX_COUNT)
    maintenance = serializers.BooleanField(default=False, help_text="For admins' jobs only.")
    ignores_jobs = serializers.BooleanField(
        default=False, help_text="For admins: make it even if running jobs may last into it."
    )
    users = _names("Who else may use it.")
    projects = _names("Whose jobs may use it.")

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        if not data.keys() & {"nodes", "cores"}:
            raise serializers.ValidationError({"nodes": ["Give nodes, or a number of cores."]})
        return data


class ReservationChangeSerializer(StrictSerializer[None]):
    subject = "a change to a reservation"
    starts_at = serializers.DateTimeField(required=False)
    duration = ParsedField(job_fields.parse_duration, "Such as 02:00:00.")
    nodes = ParsedField(hostlist.expand, "Such as n[01-04],g1. Whole, unless `cores` is given.")
    cores = serializers.IntegerField(required=False, min_value=1, max_value=units.MAX_COUNT)
    maintenance = serializers.BooleanField(required=False)
    ignores_jobs = serializers.BooleanField(required=False)
    users = _names("Who else may use it.")
    projects = _names("Whose jobs may use it.")


class OccurrenceSerializer(serializers.Serializer[Any]):
    starts_at = serializers.DateTimeField()
    ends_at = serializers.DateTimeField()


@extend_schema_serializer(component_name="MadeReservation")
class ReservationSerializer(serializers.ModelSerializer[Reservation]):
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
            "ignores_jobs",
        )

    @extend_schema_field(OccurrenceSerializer(many=True))
    def get_occurrences(self, reservation: Reservation) -> Any:
        occurrences = [
            {
                "starts_at": datetime.fromtimestamp(start, UTC),
                "ends_at": datetime.fromtimestamp(end, UTC),
            }
            for start, end in reservation.times
        ]
        return OccurrenceSerializer(occurrences, many=True).data


class _CurrentReservationView(generics.GenericAPIView[Reservation]):
    """Reservations that have not ended."""

    serializer_class = ReservationSerializer

    def get_queryset(self) -> QuerySet[Reservation]:
        return reservations.unexpired().prefetch_related("users", "projects")


class ReservationListView(_CurrentReservationView, generics.ListAPIView[Reservation]):
    @extend_schema(request=NewReservationSerializer, responses={201: ReservationSerializer})
    def post(self, request: Request) -> Response:
        """For admins and leads: reserve cores or nodes. A refusal names what is in the way.

        A lead's is paid for by their project, and a large one holds nothing until it is `approved`.
        """
        data = validated(NewReservationSerializer(data=request.data))
        size = reservations.cores_or_nodes(data.pop("cores", None), data.pop("nodes", []))
        users = data.pop("users")
        projects = data.pop("projects")
        seconds = data.pop("duration")
        reservation = Reservation(owner=caller(request), duration_seconds=seconds, **data)
        zone = timezone.get_current_timezone()
        reservations.create(reservation, size, zone, users, projects, users_by="username")
        return Response(ReservationSerializer(reservation).data, status=201)


class ReservationDetailView(_CurrentReservationView, generics.RetrieveAPIView[Reservation]):
    @extend_schema(request=ReservationChangeSerializer)
    def patch(self, request: Request, pk: int) -> Response:
        """For admins: change an admin's reservation. What is left out stays as it is."""
        reservation = self.get_object()
        data = validated(ReservationChangeSerializer(data=request.data, partial=True))
        users, projects = reservations.find_invited(
            data.get("users", []), data.get("projects", []), users_by="username"
        )
        change = changing.Change(
            starts_at=data.get("starts_at"),
            duration_seconds=data.get("duration"),
            maintenance=data.get("maintenance"),
            ignores_jobs=data.get("ignores_jobs"),
            users=users if "users" in data else None,
            projects=projects if "projects" in data else None,
        )
        if data.keys() & {"nodes", "cores"}:
            change.resources = reservations.cores_or_nodes(data.get("cores"), data.get("nodes", []))
        changing.change(reservation, change, caller(request), timezone.get_current_timezone())
        return Response(ReservationSerializer(self.get_object()).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, pk: int) -> Response:
        """For its owner and admins: delete it, which cancels its jobs."""
        reservations.delete(self.get_object(), caller(request))
        return Response(status=204)


class ReservationApproveView(_CurrentReservationView):
    @extend_schema(request=None)
    def post(self, request: Request, pk: int) -> Response:
        """For admins: approve a lead's reservation. To refuse one, delete it."""
        reservation = self.get_object()
        reservations.approve(reservation, caller(request))
        return Response(ReservationSerializer(reservation).data)


urlpatterns = [
    path("reservations/", ReservationListView.as_view()),
    path("reservations/<int:pk>/", ReservationDetailView.as_view()),
    path("reservations/<int:pk>/approve/", ReservationApproveView.as_view()),
]
