"""Who may see which project. Leads and admins see its books; members its totals and their own."""

from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from django import forms
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.shortcuts import get_object_or_404

from scheduling.accounting.reports import UsageQuery
from scheduling.core.errors import printable
from scheduling.models import Membership, Project


def visible_to(user: User) -> QuerySet[Project]:
    if user.is_superuser:
        return Project.objects.all()
    own = Membership.objects.filter(user=user).values("project")
    return Project.objects.filter(Q(open=True) | Q(pk__in=own))


@dataclass(frozen=True)
class Access:
    project: Project
    user: User
    leads: bool

    def own(self, extract: UsageQuery) -> UsageQuery:
        """As much of it as the user may see job by job."""
        if self.leads:
            return extract
        if extract.user not in ("", self.user.username):
            raise PermissionDenied("Another member's use is for the project's leads.")
        return replace(extract, user=self.user.username)


def access(user: User, name: str, *, to_lead: bool = False) -> Access:
    project = get_object_or_404(Project, name=printable(name))
    leads = user.is_superuser or project.memberships.filter(user=user, lead=True).exists()
    if not leads and (to_lead or not visible_to(user).filter(pk=project.pk).exists()):
        raise PermissionDenied(f"That is for the {'leads' if to_lead else 'members'} of {project}.")
    return Access(project, user, leads)


class Period(forms.Form):
    """The query that a project's pages, its CSV and its API share."""

    since = forms.DateField(label="From", required=False, widget=forms.DateInput({"type": "date"}))
    until = forms.DateField(label="Until", required=False, widget=forms.DateInput({"type": "date"}))
    user = forms.CharField(required=False, max_length=150)
    queue = forms.CharField(required=False, max_length=64)

    def clean(self) -> dict[str, Any]:
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if any(day and not date(1970, 1, 1) <= day < date(9000, 1, 1) for day in (since, until)):
            raise forms.ValidationError("Give dates from 1970 on, with the year in full.")
        if since and until and until < since:
            raise forms.ValidationError("The period ends before it begins.")
        return self.cleaned_data

    @property
    def complaint(self) -> str:
        return " ".join(str(message) for field in self.errors.values() for message in field)
