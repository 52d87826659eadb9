"""A project's Allocations page, on which its leads also request more hours."""

from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path
from django.views.decorators.http import require_POST

from portal.pages.requests import SignedInRequest
from portal.projects.permissions import check_access
from scheduling.accounting import days, requests
from scheduling.core.errors import RequestError
from scheduling.models import Allocation

REQUESTS_SHOWN = 100


def _hours(label: str) -> forms.IntegerField:
    return forms.IntegerField(
        label=label, required=False, min_value=0, max_value=requests.MAX_HOURS
    )


def _day(label: str) -> forms.DateField:
    return forms.DateField(label=label, required=False, widget=forms.DateInput({"type": "date"}))


class AllocationRequestForm(forms.Form):
    """A request for a new allocation, or for more hours in an existing one."""

    enlarges = forms.TypedChoiceField(label="Add to", coerce=int, required=False, empty_value=None)
    core_hours = _hours("Core-hours")
    gpu_hours = _hours("GPU-hours")
    starts_on = _day("First day")
    ends_on = _day("Last day")
    justification = forms.CharField(
        max_length=requests.MAX_CHARACTERS,
        widget=forms.Textarea({"rows": 5}),
        help_text="What the hours are for, and how you reached the figure.",
    )

    def __init__(self, data: Any, allocations: list[Allocation]) -> None:
        choices = [
            (allocation.pk, f"The allocation {allocation.period}") for allocation in allocations
        ]
        super().__init__(data, initial={"enlarges": choices and choices[0][0]}, label_suffix="")
        self.fields["enlarges"].choices = [*choices, ("", "A new allocation")]  # type: ignore[attr-defined]

    def clean(self) -> dict[str, Any]:
        """Drop empty fields, and the dates, which are hidden while an allocation is chosen."""
        unused = ("starts_on", "ends_on") if self.cleaned_data.get("enlarges") else ()
        return {
            name: value
            for name, value in self.cleaned_data.items()
            if value is not None and name not in unused
        }


@login_required
def allocations_page(request: SignedInRequest, name: str) -> HttpResponse:
    project = check_access(request.user, name, to_lead=True).project
    today = days.today()
    allocations = sorted(
        project.allocations.all(),
        key=lambda allocation: (not allocation.covers(today), -allocation.pk),
    )
    unexpired = [allocation for allocation in allocations if (allocation.ends_on or today) >= today]
    form = AllocationRequestForm(request.POST if request.method == "POST" else None, unexpired)
    if form.is_valid():
        try:
            requests.ask(project, request.user, **form.cleaned_data)
        except RequestError as refusal:
            form.add_error(None, f"Nothing was sent: {refusal}.")
        else:
            messages.success(request, "The admins have your request. Their answer comes by mail.")
            return redirect("project-allocations", project.name)
    context = {"project": project, "leads": True, "request_form": form, "today": today}
    recent_requests = project.requests.select_related("asked_by", "enlarges")[:REQUESTS_SHOWN]
    context |= {"allocations": allocations, "requests": recent_requests}
    return render(request, "projects/allocations.html", context)


@login_required
@require_POST
def withdraw_request(request: SignedInRequest, name: str, request_id: int) -> HttpResponse:
    project = check_access(request.user, name, to_lead=True).project
    try:
        requests.withdraw(get_object_or_404(project.requests, pk=request_id), request.user)
        messages.success(request, "The request is withdrawn.")
    except RequestError as refusal:
        messages.error(request, f"Nothing was changed: {refusal}.")
    return redirect("project-allocations", project.name)


urlpatterns = [
    path("projects/<str:name>/allocations/", allocations_page, name="project-allocations"),
    path(
        "projects/<str:name>/requests/<int:request_id>/withdraw/", withdraw_request, name="withdraw"
    ),
]
