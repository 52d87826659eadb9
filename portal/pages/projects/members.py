"""A project's Members page, on which its leads add members and set their shares and caps."""

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path, reverse
from django.views.decorators.http import require_POST

from portal.pages.requests import SignedInRequest
from portal.projects.permissions import check_access
from scheduling.accounting import days, member_caps, members
from scheduling.accounting.requests import MAX_HOURS
from scheduling.core import units
from scheduling.core.errors import RequestError
from scheduling.db.locking import scheduler_lock
from scheduling.forms.form_merging import with_merging
from scheduling.models import Membership, Project

MEMBERS_SHOWN = 50


def _cap(label: str, max_value: int) -> forms.IntegerField:
    widget = forms.NumberInput({"placeholder": "No cap"})
    return forms.IntegerField(
        label=label, required=False, min_value=0, max_value=max_value, widget=widget
    )


@with_merging
class MemberTermsForm(forms.Form):
    """One member's shares and caps."""

    shares = forms.IntegerField(min_value=0, max_value=units.MAX_COUNT)
    max_cores = _cap("Cores at once", units.MAX_COUNT)
    max_core_hours = _cap("Core-hours", MAX_HOURS)


class NewMemberForm(forms.Form):
    """Asks for the name of a user to add."""

    user = forms.CharField(
        label="User name",
        max_length=150,
        widget=forms.TextInput({"autocapitalize": "none", "autocomplete": "off"}),
        help_text="The exact name of someone who is a user of this site.",
    )


class MemberSearchForm(forms.Form):
    """Narrows the list to the members with a text in their names."""

    q = forms.CharField(
        required=False,
        max_length=150,
        widget=forms.SearchInput({"placeholder": "Find a member", "aria-label": "Find a member"}),
    )


def _render(
    request: SignedInRequest,
    project: Project,
    new_member_form: NewMemberForm,
    invalid_forms: dict[int, MemberTermsForm],
) -> HttpResponse:
    """Render the page. `invalid_forms` has the forms with errors, by membership id."""
    today = days.today()
    rows = []
    used = member_caps.used_by_members(project, today)
    search = MemberSearchForm(request.GET)
    everyone = project.memberships.select_related("user").order_by("-lead", "user__username")
    found = everyone.filter(
        user__username__icontains=search.cleaned_data["q"] if search.is_valid() else ""
    )
    shown = Paginator(found, MEMBERS_SHOWN).get_page(request.GET.get("page"))
    # A member whose form has errors is shown even if they have moved to another page meanwhile.
    moved = everyone.filter(pk__in=invalid_forms.keys() - {member.pk for member in shown})
    for member in (*moved, *shown):
        terms = invalid_forms.get(member.pk) or MemberTermsForm(initial=vars(member))
        terms.auto_id = f"member-{member.pk}-%s"
        terms.label_suffix = ""
        rows.append((member, used.get(member.user.username, 0), terms))
    since = member_caps.period_start(project.allocations.all(), today)
    context = {"project": project, "leads": True, "rows": rows, "new_member_form": new_member_form}
    count = everyone.count()
    context |= {"count": count, "shown": shown, "since": since.year > 1 and since}
    context["search"] = search if count > MEMBERS_SHOWN or "q" in request.GET else None
    return render(request, "projects/members.html", context)


@login_required
def members_page(request: SignedInRequest, name: str) -> HttpResponse:
    project = check_access(request.user, name, to_lead=True).project
    form = NewMemberForm(request.POST if request.method == "POST" else None, label_suffix="")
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
def change_member(request: SignedInRequest, name: str, member_id: int) -> HttpResponse:
    """Save a member's shares and caps, or remove the member."""
    project = check_access(request.user, name, to_lead=True).project
    with scheduler_lock():
        member = get_object_or_404(project.memberships, pk=member_id)
        terms = MemberTermsForm(request.POST, initial=vars(member).copy())
        if "remove" in request.POST or terms.is_valid():
            return _remove_or_save(request, project, member, terms)
    return _render(request, project, NewMemberForm(label_suffix=""), {member.pk: terms})


def _remove_or_save(
    request: SignedInRequest, project: Project, member: Membership, terms: MemberTermsForm
) -> HttpResponse:
    try:
        if "remove" in request.POST:
            members.remove(member)
            messages.success(request, f"Removed {member.user} from {project}.")
            if member.user == request.user:
                return redirect("projects")
        else:
            members.change(member, **terms.cleaned_data)
            messages.success(request, f"Saved the shares and caps of {member.user}.")
    except RequestError as refusal:
        messages.error(request, f"Nothing was changed: {refusal}.")
    return redirect(reverse("project-members", args=[project.name], query=request.GET))


urlpatterns = [
    path("projects/<str:name>/members/", members_page, name="project-members"),
    path("projects/<str:name>/members/<int:member_id>/", change_member, name="project-member"),
]
