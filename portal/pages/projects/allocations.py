"""A project's allocations, and its leads' requests for more."""

from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path
from django.views.decorators.http import require_POST

from portal.pages.requests import SignedIn
from portal.projects.permissions import access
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


class Asking(forms.Form):
    enlarges = forms.TypedChoiceField(label="Add to", coerce=int, required=False, empty_value=None)
    core_hours, gpu_hours = _hours("Core-hours"), _hours("GPU-hours")
    starts_on, ends_on = _day("First day"), _day("Last day")
    justification = forms.CharField(
        max_length=requests.MAX_CHARACTERS,
        widget=forms.Textarea({"rows": 5}),
        help_text="What the hours are for, and how you reached the figure.",
    )

    def __init__(self, data: Any, allocations: list[Allocation]) -> None:
        choices = [(a.pk, f"The allocation {a.period}") for a in allocations]
        super().__init__(data, initial={"enlarges": choices and choices[0][0]}, label_suffix="")
        self.fields["enlarges"].choices = [*choices, ("", "A new allocation")]  # type: ignore[attr-defined]

    def clean(self) -> dict[str, Any]:
        """The dates are hidden while an allocation is chosen."""
        unused = ("starts_on", "ends_on") if self.cleaned_data.get("enlarges") else ()
        return {k: v for k, v in self.cleaned_data.items() if v is not None and k not in unused}


@login_required
def page(request: SignedIn, name: str) -> HttpResponse:
    project, today = access(request.user, name, to_lead=True).project, days.today()
    allocations = sorted(project.allocations.all(), key=lambda a: (not a.covers(today), -a.pk))
    unexpired = [each for each in allocations if (each.ends_on or today) >= today]
    form = Asking(request.POST if request.method == "POST" else None, unexpired)
    if form.is_valid():
        try:
            requests.ask(project, request.user, **form.cleaned_data)
        except RequestError as refusal:
            form.add_error(None, f"Nothing was sent: {refusal}.")
        else:
            messages.success(request, "The admins have your request. Their answer comes by mail.")
            return redirect("project-allocations", project.name)
    context = {"project": project, "leads": True, "asking": form, "today": today}
    asked = project.requests.select_related("asked_by", "enlarges")[:REQUESTS_SHOWN]
    context |= {"allocations": allocations, "requests": asked}
    return render(request, "projects/allocations.html", context)


@login_required
@require_POST
def withdraw(request: SignedIn, name: str, request_id: int) -> HttpResponse:
    project = access(request.user, name, to_lead=True).project
    try:
        requests.withdraw(get_object_or_404(project.requests, pk=request_id), request.user)
        messages.success(request, "The request is withdrawn.")
    except RequestError as refusal:
        messages.error(request, f"Nothing was changed: {refusal}.")
    return redirect("project-allocations", project.name)


urlpatterns = [
    path("projects/<str:name>/allocations/", page, name="project-allocations"),
    path("projects/<str:name>/requests/<int:request_id>/withdraw/", withdraw, name="withdraw"),
]
