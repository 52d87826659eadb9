from django.contrib.auth.decorators import login_required
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render
from django.urls import path
from django.utils import timezone

from portal.pages.requests import SignedIn
from scheduling import site_view
from scheduling.accounting import ledger, usage
from scheduling.lifecycle.admission import projects_of
from scheduling.models import Project
from scheduling.refusals import printable


def _visible(request: SignedIn) -> list[Project]:
    if request.user.is_superuser:
        return list(Project.objects.all())
    return projects_of(request.user, site_view.current())


@login_required
def index(request: SignedIn) -> HttpResponse:
    return render(request, "projects/list.html", {"projects": _visible(request)})


@login_required
def page(request: SignedIn, name: str) -> HttpResponse:
    """Leads and admins see each member's use; members see the total and their own."""
    project, user = get_object_or_404(Project, name=printable(name)), request.user
    if project not in _visible(request):
        raise PermissionDenied
    leads = project.memberships.filter(lead=True).values_list("user__username", flat=True)
    hours = usage.core_hours_by_user(project)
    members = (
        dict.fromkeys(project.memberships.values_list("user__username", flat=True), 0.0) | hours
    )
    sees_books = user.is_superuser or user.username in leads
    balance = ledger.balances(timezone.localdate()).get(project.name)
    context = {
        "project": project,
        "leads": leads,
        "left": balance and max(balance[0], 0) / 3600,
        "used": sum(hours.values()),
        "members": [row for row in members.items() if sees_books or row[0] == user.username],
    }
    return render(request, "projects/project.html", context)


urlpatterns = [
    path("projects/", index, name="projects"),
    path("projects/<str:name>/", page, name="project"),
]
