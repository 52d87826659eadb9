"""Who may see what of a project, and the form that chooses a period of its usage.

Leads and admins see the whole ledger. Members see the totals, and their own entries.
"""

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
    """Return the projects that are open or that the user belongs to. Admins see all."""
    if user.is_superuser:
        return Project.objects.all()
    own = Membership.objects.filter(user=user).values("project")
    return Project.objects.filter(Q(open=True) | Q(pk__in=own))


@dataclass(frozen=True)
class ProjectAccess:
    """A user's access to a project. `leads` is true for its leads and for admins."""

    project: Project
    user: User
    leads: bool

    def restrict(self, query: UsageQuery) -> UsageQuery:
        """Narrow a query to the entries that the user may see one by one."""
        if self.leads:
            return query
        if query.user not in ("", self.user.username):
            raise PermissionDenied("Another member's use is for the project's leads.")
        return replace(query, user=self.user.username)


def check_access(user: User, name: str, *, to_lead: bool = False) -> ProjectAccess:
    """Find a project by name, and refuse unless the user may see it or, with `to_lead`, lead it."""
    project = get_object_or_404(Project, name=printable(name))
    leads = user.is_superuser or project.memberships.filter(user=user, lead=True).exists()
    if not leads and (to_lead or not visible_to(user).filter(pk=project.pk).exists()):
        raise PermissionDenied(f"That is for the {'leads' if to_lead else 'members'} of {project}.")
    return ProjectAccess(project, user, leads)


class PeriodForm(forms.Form):
    """The period, user and queue that a project's pages, its CSV and its API filter by."""

    since = forms.DateField(label="From", required=False, widget=forms.DateInput({"type": "date"}))
    until = forms.DateField(label="Until", required=False, widget=forms.DateInput({"type": "date"}))
    user = forms.CharField(required=False, max_length=150)
    queue = forms.CharField(required=False, max_length=64)

    def clean(self) -> dict[str, Any]:
        since = self.cleaned_data.get("since")
        until = self.cleaned_data.get("until")
        if any(day and not date(1970, 1, 1) <= day < date(9000, 1, 1) for day in (since, until)):
            raise forms.ValidationError("Give dates from 1970 on, with the year in full.")
        if since and until and until < since:
            raise forms.ValidationError("The period ends before it begins.")
        return self.cleaned_data

    @property
    def error_text(self) -> str:
        """All of the form's errors as one text, which is empty if the form is valid."""
        return " ".join(str(message) for field in self.errors.values() for message in field)
