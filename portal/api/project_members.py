"""What a project's leads do: keep its members, and ask for hours. Admins answer them."""

from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import generics, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.admin_reports import Superuser
from portal.api.errors import checked
from portal.api.serializers import Strict
from portal.projects.permissions import access
from scheduling.accounting import days, member_caps, members, requests
from scheduling.core import units
from scheduling.models import Allocation, AllocationRequest, Membership, Project


def _amount(most: int, **options: Any) -> serializers.IntegerField:
    return serializers.IntegerField(required=False, min_value=0, max_value=most, **options)


class MemberTerms(serializers.Serializer[Membership]):
    shares = _amount(units.MAX_COUNT)
    max_cores = _amount(units.MAX_COUNT, allow_null=True, help_text="At once. Null is no cap.")
    max_core_hours = _amount(
        requests.MAX_HOURS, allow_null=True, help_text="In the current allocation period."
    )


class NewMember(MemberTerms):
    user = serializers.CharField(max_length=150, help_text="An existing user's exact name.")


class Member(NewMember):
    _used: dict[str, int] | None = None
    id, lead = serializers.IntegerField(), serializers.BooleanField()
    core_seconds = serializers.SerializerMethodField(help_text="Used in the current period.")

    def get_core_seconds(self, member: Membership) -> int:
        if self._used is None:  # Read once for a whole list.
            self._used = member_caps.used_by_members(member.project, days.today())
        return self._used.get(member.user.username, 0)


class ProjectAllocation(serializers.ModelSerializer[Allocation]):
    class Meta:
        model = Allocation
        fields = ("id", "core_hours", "gpu_hours", "starts_on", "ends_on")


class Asking(serializers.Serializer[None]):
    justification = serializers.CharField(max_length=requests.MAX_CHARACTERS)
    core_hours, gpu_hours = _amount(requests.MAX_HOURS), _amount(requests.MAX_HOURS)
    enlarges = _amount(2**62, allow_null=True, help_text="An allocation's id; null for a new one.")
    starts_on = serializers.DateField(required=False, allow_null=True)
    ends_on = serializers.DateField(required=False, allow_null=True)


class Answer(Strict[None]):
    subject = "an answer"
    note = serializers.CharField(default="", allow_blank=True, max_length=requests.MAX_CHARACTERS)


class Granting(Answer):
    core_hours, gpu_hours = _amount(requests.MAX_HOURS), _amount(requests.MAX_HOURS)


class Asked(serializers.ModelSerializer[AllocationRequest]):
    asked_by = serializers.CharField(source="asked_by.username")
    state = serializers.CharField(help_text="pending, approved, refused or withdrawn.")

    class Meta:
        model = AllocationRequest
        exclude = ("project",)


def _led(request: Request, name: str) -> Project:
    return access(caller(request), name, to_lead=True).project


def _asked(request: Request, name: str, request_id: int) -> AllocationRequest:
    return get_object_or_404(_led(request, name).requests, pk=request_id)


class Members(generics.ListAPIView[Membership]):
    """For leads: the members, with their shares and caps."""

    queryset, serializer_class = Membership.objects.none(), Member

    def get_queryset(self) -> QuerySet[Membership]:
        return _led(self.request, self.kwargs["name"]).memberships.select_related("user")

    @extend_schema(request=NewMember, responses={201: Member})
    def post(self, request: Request, name: str) -> Response:
        """Add a user of the site to the project."""
        project, given = _led(request, name), checked(NewMember(data=request.data))
        return Response(Member(members.add(project, given.pop("user"), **given)).data, status=201)


class OneMember(APIView):
    @extend_schema(request=MemberTerms, responses=Member)
    def patch(self, request: Request, name: str, member_id: int) -> Response:
        """Set a member's shares or caps. What is left out stays as it is."""
        member = get_object_or_404(_led(request, name).memberships, pk=member_id)
        return Response(
            Member(members.change(member, **checked(MemberTerms(data=request.data)))).data
        )

    @extend_schema(responses={204: None})
    def delete(self, request: Request, name: str, member_id: int) -> Response:
        """Remove a member, but not the last lead. Their running jobs run on; no others start."""
        members.remove(get_object_or_404(_led(request, name).memberships, pk=member_id))
        return Response(status=204)


class Allocations(generics.ListAPIView[Allocation]):
    """For leads: past, current and future ones."""

    queryset, serializer_class = Allocation.objects.none(), ProjectAllocation

    def get_queryset(self) -> QuerySet[Allocation]:
        return _led(self.request, self.kwargs["name"]).allocations.all()


class Requests(generics.ListAPIView[AllocationRequest]):
    """For leads: the project's requests for hours, with the answers."""

    queryset, serializer_class = AllocationRequest.objects.none(), Asked

    def get_queryset(self) -> QuerySet[AllocationRequest]:
        return _led(self.request, self.kwargs["name"]).requests.select_related("asked_by")

    @extend_schema(request=Asking, responses={201: Asked})
    def post(self, request: Request, name: str) -> Response:
        """Ask the admins for a new allocation, or for more hours in one."""
        asked = requests.ask(
            _led(request, name), caller(request), **checked(Asking(data=request.data))
        )
        return Response(Asked(asked).data, status=201)


class Withdrawal(APIView):
    @extend_schema(request=None, responses=Asked)
    def post(self, request: Request, name: str, request_id: int) -> Response:
        """Withdraw a request that has no answer yet."""
        asked = _asked(request, name, request_id)
        requests.withdraw(asked, caller(request))
        return Response(Asked(asked).data)


class Approval(APIView):
    permission_classes = (Superuser,)

    @extend_schema(request=Granting, responses=Asked)
    def post(self, request: Request, name: str, request_id: int) -> Response:
        """For admins: grant the hours that were asked for, or others."""
        asked, wish = _asked(request, name, request_id), checked(Granting(data=request.data))
        hours = {"core_hours": asked.core_hours, "gpu_hours": asked.gpu_hours}
        requests.approve(asked, caller(request), **(hours | wish))
        return Response(Asked(asked).data)


class Refusing(APIView):
    permission_classes = (Superuser,)

    @extend_schema(request=Answer, responses=Asked)
    def post(self, request: Request, name: str, request_id: int) -> Response:
        """For admins: refuse a request, with a note that says why."""
        asked = _asked(request, name, request_id)
        requests.refuse(asked, caller(request), **checked(Answer(data=request.data)))
        return Response(Asked(asked).data)


urlpatterns = [
    path("projects/<str:name>/members/", Members.as_view()),
    path("projects/<str:name>/members/<int:member_id>/", OneMember.as_view()),
    path("projects/<str:name>/allocations/", Allocations.as_view()),
    path("projects/<str:name>/requests/", Requests.as_view()),
    path("projects/<str:name>/requests/<int:request_id>/withdraw/", Withdrawal.as_view()),
    path("projects/<str:name>/requests/<int:request_id>/approve/", Approval.as_view()),
    path("projects/<str:name>/requests/<int:request_id>/refuse/", Refusing.as_view()),
]
