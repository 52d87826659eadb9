from collections.abc import Callable
from typing import cast

from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django_htmx.http import HttpResponseClientRefresh

from scheduling import audit
from scheduling.models import Preferences

POLICY = (
    "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "frame-ancestors 'none'; form-action 'self'; base-uri 'none'"
)
View = Callable[[HttpRequest], HttpResponse]


def sign_changes(view: View) -> View:
    def middleware(request: HttpRequest) -> HttpResponse:
        door = {"admin": "admin", "api": "API"}.get(request.path.split("/")[1], "portal")
        with audit.through(door, lambda: request.user):  # The API learns its user only later.
            return view(request)

    return middleware


def page_rules(view: View) -> View:
    def middleware(request: HttpRequest) -> HttpResponse:
        is_for_programs = request.path.startswith(("/api/", "/health"))  # No session is read.
        is_page = not is_for_programs and isinstance(request.user, User)
        zone = Preferences.of(cast(User, request.user)).time_zone if is_page else ""
        with timezone.override(zone or None):
            response = view(request)
        # A session has ended under an open page: show the sign-in page whole, not in a fragment.
        if "HX-Request" in request.headers and response.status_code == 302:
            response = HttpResponseClientRefresh()
        response.headers.setdefault("Content-Security-Policy", POLICY)
        return response

    return middleware
