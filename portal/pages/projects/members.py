"""A project's members, for its leads."""

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path
from django.views.decorators.http import require_POST

from portal.pages.requests import SignedIn
from portal.projects.permissions import access
from scheduling.accounting import days, member_caps, members
from scheduling.accounting.requests import MAX_HOURS
from scheduling.core import units
from scheduling.core.errors import RequestError
from scheduling.db.locking import scheduler_lock
from scheduling.forms.form_merging import merging
from scheduling.models import Membership, Project


def _cap(label: str, most: int) -> forms.IntegerField:
    widget = forms.NumberInput({"placeholder": "No cap"})
    return forms.IntegerField(
        label=label, required=False, min_value=0, max_value=most, widget=widget
    )


@merging
class Terms(forms.Form):
    shares = forms.IntegerField(min_value=0, max_value=units.MAX_COUNT)
    max_cores = _cap("Cores at once", units.MAX_COUNT)
    max_core_hours = _cap("Core-hours", MAX_HOURS)


class Newcomer(forms.Form):
    user = forms.CharField(
        label="User name",
        max_length=150,
        widget=forms.TextInput({"autocapitalize": "none", "autocomplete": "off"}),
        help_text="The exact name of someone who is a user of this site.",
    )


def _render(
    request: SignedIn, project: Project, newcomer: Newcomer, faulty: dict[int, Terms]
) -> HttpResponse:
    today, rows = days.today(), []
    used = member_caps.used_by_members(project, today)
    for member in project.memberships.select_related("user").order_by("-lead", "user__username"):
        terms = faulty.get(member.pk) or Terms(initial=vars(member))
        terms.auto_id, terms.label_suffix = f"member-{member.pk}-%s", ""
        rows.append((member, used.get(member.user.username, 0), terms))
    since = member_caps.period_start(project.allocations.all(), today)
    context = {"project": project, "leads": True, "rows": rows, "newcomer": newcomer}
    return render(request, "projects/members.html", context | {"since": since.year > 1 and since})


@login_required
def page(request: SignedIn, name: str) -> HttpResponse:
    project = access(request.user, name, to_lead=True).project
    form = Newcomer(request.POST if request.method == "POST" else None, label_suffix="")
    if form.is_valid():
        try:
            member = members.add(project, form.cleaned_data["user"])
        except RequestError as refusal:
            form.add_error("user", f"Nobody was added: {refusal}.")
        else:
            messages.success(request, f"Added {member.user} to {project}.")
            return redirect("project-members", project.name)
    return _render(request, project, form, {})


@login_required
@require_POST
def change(request: SignedIn, name: str, member_id: int) -> HttpResponse:
    project = access(request.user, name, to_lead=True).project
    with scheduler_lock():
        return _change(request, project, get_object_or_404(project.memberships, pk=member_id))


def _change(request: SignedIn, project: Project, member: Membership) -> HttpResponse:
    try:
        if "remove" in request.POST:
            members.remove(member)
            messages.success(request, f"Removed {member.user} from {project}.")
            if member.user == request.user:
                return redirect("projects")
        elif (terms := Terms(request.POST, initial=vars(member).copy())).is_valid():
            members.change(member, **terms.cleaned_data)
            messages.success(request, f"Saved the shares and caps of {member.user}.")
        else:
            return _render(request, project, Newcomer(label_suffix=""), {member.pk: terms})
    except RequestError as refusal:
        messages.error(request, f"Nothing was changed: {refusal}.")
    return redirect("project-members", project.name)


urlpatterns = [
    path("projects/<str:name>/members/", page, name="project-members"),
    path("projects/<str:name>/members/<int:member_id>/", change, name="project-member"),
]
