"""The admin pages for limits and advance reservations."""

from typing import Any, cast

from django import forms
from django.contrib import admin, messages
from django.contrib.admin import widgets
from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils import timezone

from nodes.models import Node
from scheduling import reservations
from scheduling.admin.base import SettingsAdmin, SettingsForm, rolled_back
from scheduling.admin.node_lists import HostListField, add_listed_nodes
from scheduling.config import cluster_config, conversion
from scheduling.core import units
from scheduling.core.errors import RequestError
from scheduling.forms.form_fields import DurationField
from scheduling.models import Limit, Reservation, Resource
from scheduling.reservations import changing
from scheduling.reservations.occupied import Occupied


class LimitForm(SettingsForm):
    """Checks the names of the resources that a limit caps."""

    def clean_resources(self) -> object:
        given = self.cleaned_data["resources"]
        try:
            if isinstance(given, dict):  # The model refuses anything else.
                conversion.check_limited_resources(given, Resource.objects.all())
        except ValueError as error:
            raise forms.ValidationError(f"{error}.") from None
        return given


@admin.register(Limit)
class LimitAdmin(SettingsAdmin):
    """Edits limits. The list has a column for each type of limit."""

    form = LimitForm
    list_display = (
        *("name", "queue", "qos", "project", "user", "per"),
        *(name.replace("mem_bytes", "memory") for name in Limit.CAPS),
        "other_resources",
    )
    list_select_related = ("queue", "qos", "project", "user")
    autocomplete_fields = ("project", "user")

    @admin.display(ordering="mem_bytes")
    def memory(self, limit: Limit) -> str | None:
        return None if limit.mem_bytes is None else units.format_size(limit.mem_bytes)

    def other_resources(self, limit: Limit) -> str | None:
        return ", ".join(f"{name}={amount}" for name, amount in limit.resources.items()) or None


class NewReservationForm(forms.ModelForm):  # type: ignore[type-arg]
    """Describes a new reservation. Validating it also chooses the reservation's nodes."""

    owner: User
    occupied: Occupied | None  # As it was before the scheduler lock was taken.
    nodes = forms.ModelMultipleChoiceField(
        Node.objects.exclude(cpus=0),
        required=False,
        help_text="Whole, unless you give a number of cores.",
    )
    host_list = HostListField()
    cores = forms.IntegerField(required=False, min_value=1, max_value=units.MAX_COUNT)

    def full_clean(self) -> None:
        """Validate the form, which fills in `self.instance`, and then prepare that reservation."""
        super().full_clean()
        if not self.is_bound or self.errors:
            return
        add_listed_nodes(self.cleaned_data)
        node_names = [node.name for node in self.cleaned_data["nodes"]]
        cores = self.cleaned_data["cores"]
        if not (node_names or cores):
            self.add_error("nodes", "Choose nodes, or give a number of cores.")
            return
        self.instance.owner = self.owner
        invited = list(self.cleaned_data.get("projects", ()))
        try:
            spec = reservations.cores_or_nodes(cores, node_names)
            zone = timezone.get_current_timezone()
            reservations.prepare(self.instance, spec, zone, invited, self._occupied_now())
        except RequestError as error:
            self.add_error(None, f"It cannot be made: {error}.")

    def _occupied_now(self) -> Occupied:
        if self.occupied and self.occupied.config.version == cluster_config.current().version:
            self.occupied.add_new_runs()
            return self.occupied
        return Occupied()


class ChangeReservationForm(SettingsForm):
    """Changes an admin's reservation. Validating it tries the change, and undoes that."""

    admin_user: User
    new_start = forms.SplitDateTimeField(required=False, widget=widgets.AdminSplitDateTime)
    new_length = DurationField(required=False, help_text="HH:MM:SS.")
    new_nodes = HostListField("New nodes", "Such as n[001-400]. It then holds these, whole.")

    def clean(self) -> Any:
        try:
            with rolled_back():
                self.make_change()
        except RequestError as error:
            raise forms.ValidationError(f"It cannot be changed: {error}.") from None
        return super().clean()

    def make_change(self) -> None:
        data, stored = self.cleaned_data, Reservation.objects.get(pk=self.instance.pk)
        change = changing.Change(data.get("new_start"), data.get("new_length"))
        if nodes := data.get("new_nodes"):
            change.resources = reservations.whole_nodes([node.name for node in nodes])
        if data.get("ignores_jobs", stored.ignores_jobs) != stored.ignores_jobs:
            change.ignores_jobs = data["ignores_jobs"]
        if change != changing.Change():
            changing.change(stored, change, self.admin_user, timezone.get_current_timezone())


def _may_change_terms(request: HttpRequest, reservation: Reservation | None) -> bool:
    is_admins = reservation and not reservation.project_id and reservation.ends_at > timezone.now()
    return bool(is_admins and request.user.is_superuser)


@admin.register(Reservation)
class ReservationAdmin(SettingsAdmin):
    """Creates, approves and deletes reservations.

    The times and nodes of a lead's reservation are fixed. One with jobs cannot be deleted here.
    """

    list_display = ("title", "approved", "holds", "period", "owner", "project")
    list_filter = ("approved",)
    list_select_related = ("owner", "project")
    filter_horizontal = ("users", "projects")
    actions = ("approve",)

    @admin.action(description="Approve", permissions=["change"])
    def approve(self, request: HttpRequest, chosen: QuerySet[Reservation]) -> None:
        for reservation in chosen:
            try:
                reservations.approve(reservation, cast(User, request.user))
            except RequestError as error:
                messages.error(request, f"{reservation} was not approved: {error}.")
            else:
                messages.success(request, f"{reservation} is approved.")

    def response_change(self, request: HttpRequest, obj: Reservation) -> HttpResponse:
        """Handle the Approve button on a reservation's own page."""
        if "_approve" not in request.POST:
            return super().response_change(request, obj)
        self.approve(request, Reservation.objects.filter(pk=obj.pk))
        return HttpResponseRedirect(request.get_full_path())

    @admin.display(description="reservation", ordering="id")
    def title(self, reservation: Reservation) -> str:
        return f"{reservation} {reservation.name}"

    @admin.display(ordering="starts_at")
    def period(self, reservation: Reservation) -> str:
        start = timezone.localtime(reservation.starts_at)
        times = f", {len(reservation.times)} times" if len(reservation.times) > 1 else ""
        return f"{start:%b %-d, %Y, %H:%M} for {self.length(reservation)}{times}"

    def length(self, reservation: Reservation) -> str:
        return units.format_duration(reservation.duration_seconds)

    def holds(self, reservation: Reservation) -> str:
        return reservations.describe_resources(reservation)

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        fixed = ("name", "owner", "maintenance", "starts_at", "length", "recurrence", "holds")
        return (*fixed, "project", "approved") if obj else ()

    def get_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        fields_when_new = (
            "name",
            "maintenance",
            "ignores_jobs",
            "starts_at",
            "duration_seconds",
            "recurrence",
            "nodes",
            "host_list",
            "cores",
        )
        fields = self.get_readonly_fields(request, obj) or fields_when_new
        if _may_change_terms(request, obj):
            fields += ("new_start", "new_length", "new_nodes", "ignores_jobs")
        return (*fields, "users", "projects")

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if request.method == "POST" and self.has_add_permission(request):
            vars(request)["occupied"] = Occupied()
        return super().add_view(request, *args, **kwargs)

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        if obj is None:
            given = {"owner": request.user, "occupied": vars(request).get("occupied")}
            kwargs["form"] = type("Form", (NewReservationForm,), given)
        elif _may_change_terms(request, obj):
            kwargs["form"] = type("Form", (ChangeReservationForm,), {"admin_user": request.user})
        return super().get_form(request, obj, change, **kwargs)

    def save_model(self, request: HttpRequest, obj: Reservation, form: Any, change: bool) -> None:
        if not change:
            reservations.save(obj)
        elif isinstance(form, ChangeReservationForm):
            form.make_change()

    def delete_model(self, request: HttpRequest, obj: Reservation) -> None:
        reservations.delete_unchecked(obj, cast(User, request.user))
