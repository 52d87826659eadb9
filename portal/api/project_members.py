"""The API for a project's members and allocations, and for its leads' requests for hours."""

from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from django.urls import path
from drf_spectacular.utils import extend_schema, extend_schema_serializer
from rest_framework import generics, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import IsSuperuser, caller
from portal.api.errors import validated
from portal.api.serializers import StrictSerializer
from portal.projects.permissions import check_access
from scheduling.accounting import days, member_caps, members, requests
from scheduling.core import units
from scheduling.models import Allocation, AllocationRequest, Membership, Project


def _amount(max_value: int, **options: Any) -> serializers.IntegerField:
    return serializers.IntegerField(required=False, min_value=0, max_value=max_value, **options)


class MemberTermsSerializer(serializers.Serializer[Membership]):
    shares = _amount(units.MAX_COUNT)
    max_cores = _amount(units.MAX_COUNT, allow_null=True, help_text="At once. Null is no cap.")
    max_core_hours = _amount(
        requests.MAX_HOURS, allow_null=True, help_text="In the current allocation period."
    )


class NewMemberSerializer(MemberTermsSerializer):
    user = serializers.CharField(max_length=150, help_text="An existing user's exact name.")


class MemberSerializer(NewMemberSerializer):
    _used: dict[str, int] | None = None
    id = serializers.IntegerField()
    lead = serializers.BooleanField()
    core_seconds = serializers.SerializerMethodField(help_text="Used in the current period.")

    def get_core_seconds(self, member: Membership) -> int:
        if self._used is None:  # Read once for a whole list.
            self._used = member_caps.used_by_members(member.project, days.today())
        return self._used.get(member.user.username, 0)


class ProjectAllocationSerializer(serializers.ModelSerializer[Allocation]):
    class Meta:
        model = Allocation
        fields = ("id", "core_hours", "gpu_hours", "starts_on", "ends_on")


@extend_schema_serializer(component_name="Asking")
class NewAllocationRequestSerializer(serializers.Serializer[None]):
    justification = serializers.CharField(max_length=requests.MAX_CHARACTERS)
    core_hours = _amount(requests.MAX_HOURS)
    gpu_hours = _amount(requests.MAX_HOURS)
    enlarges = _amount(2**62, allow_null=True, help_text="An allocation's id; null for a new one.")
    starts_on = serializers.DateField(required=False, allow_null=True)
    ends_on = serializers.DateField(required=False, allow_null=True)


class AnswerSerializer(StrictSerializer[None]):
    subject = "an answer"
    note = serializers.CharField(default="", allow_blank=True, max_length=requests.MAX_CHARACTERS)


class GrantingSerializer(AnswerSerializer):
    core_hours = _amount(requests.MAX_HOURS)
    gpu_hours = _amount(requests.MAX_HOURS)


@extend_schema_serializer(component_name="Asked")
class AllocationRequestSerializer(serializers.ModelSerializer[AllocationRequest]):
    asked_by = serializers.CharField(source="asked_by.username")
    state = serializers.CharField(help_text="pending, approved, refused or withdrawn.")

    class Meta:
        model = AllocationRequest
        exclude = ("project",)


def _get_led_project(request: Request, name: str) -> Project:
    """Return a project that the caller leads, or any project for an admin."""
    return check_access(caller(request), name, to_lead=True).project


def _get_allocation_request(request: Request, name: str, request_id: int) -> AllocationRequest:
    return get_object_or_404(_get_led_project(request, name).requests, pk=request_id)


class MemberListView(generics.ListAPIView[Membership]):
    """For leads: the members, with their shares and caps."""

    queryset = Membership.objects.none()
    serializer_class = MemberSerializer

    def get_queryset(self) -> QuerySet[Membership]:
        return _get_led_project(self.request, self.kwargs["name"]).memberships.select_related(
            "user"
        )

    @extend_schema(request=NewMemberSerializer, responses={201: MemberSerializer})
    def post(self, request: Request, name: str) -> Response:
        """Add a user of the site to the project."""
        project = _get_led_project(request, name)
        data = validated(NewMemberSerializer(data=request.data))
        member = members.add(project, data.pop("user"), **data)
        return Response(MemberSerializer(member).data, status=201)


class MemberDetailView(APIView):
    """One member of a project."""

    @extend_schema(request=MemberTermsSerializer, responses=MemberSerializer)
    def patch(self, request: Request, name: str, member_id: int) -> Response:
        """Set a member's shares or caps. What is left out stays as it is."""
        member = get_object_or_404(_get_led_project(request, name).memberships, pk=member_id)
        terms = validated(MemberTermsSerializer(data=request.data))
        return Response(MemberSerializer(members.change(member, **terms)).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, name: str, member_id: int) -> Response:
        """Remove a member, but not the last lead. Their running jobs run on; no others start."""
        members.remove(get_object_or_404(_get_led_project(request, name).memberships, pk=member_id))
        return Response(status=204)


class AllocationListView(generics.ListAPIView[Allocation]):
    """For leads: past, current and future ones."""

    queryset = Allocation.objects.none()
    serializer_class = ProjectAllocationSerializer

    def get_queryset(self) -> QuerySet[Allocation]:
        return _get_led_project(self.request, self.kwargs["name"]).allocations.all()


class RequestListView(generics.ListAPIView[AllocationRequest]):
    """For leads: the project's requests for hours, with the answers."""

    queryset = AllocationRequest.objects.none()
    serializer_class = AllocationRequestSerializer

    def get_queryset(self) -> QuerySet[AllocationRequest]:
        return _get_led_project(self.request, self.kwargs["name"]).requests.select_related(
            "asked_by"
        )

    @extend_schema(
        request=NewAllocationRequestSerializer, responses={201: AllocationRequestSerializer}
    )
    def post(self, request: Request, name: str) -> Response:
        """Ask the admins for a new allocation, or for more hours in one."""
        project = _get_led_project(request, name)
        data = validated(NewAllocationRequestSerializer(data=request.data))
        allocation_request = requests.ask(project, caller(request), **data)
        return Response(AllocationRequestSerializer(allocation_request).data, status=201)


class RequestWithdrawView(APIView):
    """Withdraws a request for hours."""

    @extend_schema(request=None, responses=AllocationRequestSerializer)
    def post(self, request: Request, name: str, request_id: int) -> Response:
        """Withdraw a request that has no answer yet."""
        allocation_request = _get_allocation_request(request, name, request_id)
        requests.withdraw(allocation_request, caller(request))
        return Response(AllocationRequestSerializer(allocation_request).data)


class RequestApproveView(APIView):
    """Approves a request for hours."""

    permission_classes = (IsSuperuser,)

    @extend_schema(request=GrantingSerializer, responses=AllocationRequestSerializer)
    def post(self, request: Request, name: str, request_id: int) -> Response:
        """For admins: grant the hours that were asked for, or others."""
        allocation_request = _get_allocation_request(request, name, request_id)
        data = validated(GrantingSerializer(data=request.data))
        hours = {
            "core_hours": allocation_request.core_hours,
            "gpu_hours": allocation_request.gpu_hours,
        }
        requests.approve(allocation_request, caller(request), **(hours | data))
        return Response(AllocationRequestSerializer(allocation_request).data)


class RequestRefuseView(APIView):
    """Refuses a request for hours."""

    permission_classes = (IsSuperuser,)

    @extend_schema(request=AnswerSerializer, responses=AllocationRequestSerializer)
    def post(self, request: Request, name: str, request_id: int) -> Response:
        """For admins: refuse a request, with a note that says why."""
        allocation_request = _get_allocation_request(request, name, request_id)
        requests.refuse(
            allocation_request, caller(request), **validated(AnswerSerializer(data=request.data))
        )
        return Response(AllocationRequestSerializer(allocation_request).data)


urlpatterns = [
    path("projects/<str:name>/members/", MemberListView.as_view()),
    path("projects/<str:name>/members/<int:member_id>/", MemberDetailView.as_view()),
    path("projects/<str:name>/allocations/", AllocationListView.as_view()),
    path("projects/<str:name>/requests/", RequestListView.as_view()),
    path("projects/<str:name>/requests/<int:request_id>/withdraw/", RequestWithdrawView.as_view()),
    path("projects/<str:name>/requests/<int:request_id>/approve/", RequestApproveView.as_view()),
    path("projects/<str:name>/requests/<int:request_id>/refuse/", RequestRefuseView.as_view()),
]
