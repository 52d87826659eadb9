"""Middleware for every request: the source of audited changes, time zones and response headers."""

from collections.abc import Callable
from typing import cast

from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse, HttpResponsePermanentRedirect, JsonResponse
from django.urls import is_valid_path
from django.utils import timezone
from django_htmx.http import HttpResponseClientRefresh

from scheduling.config import audit
from scheduling.models import Preferences

CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "frame-ancestors 'none'; form-action 'self'; base-uri 'none'"
)
View = Callable[[HttpRequest], HttpResponse]


def audit_source_middleware(view: View) -> View:
    """Record in the audit log who made a request's changes, and through which interface."""

    def middleware(request: HttpRequest) -> HttpResponse:
        source = {"admin": "admin", "api": "API"}.get(request.path.split("/")[1], "portal")
        with audit.attributed_to(source, lambda: request.user):  # The API authenticates only later.
            return view(request)

    return middleware


def _no_such_route(request: HttpRequest) -> HttpResponse:
    """Answer an unknown API route in JSON, or redirect it if only the final slash is missing.

    The redirect keeps the method. After the usual 301, most clients would repeat a POST as a GET,
    and seem to succeed.
    """
    if is_valid_path(f"{request.path_info}/"):
        address = request.get_full_path(force_append_slash=True)
        return HttpResponsePermanentRedirect(address, preserve_request=request.method != "GET")
    return JsonResponse({"detail": "There is no such route: see /api/v1/docs/."}, status=404)


def page_middleware(view: View) -> View:
    """Use the user's time zone, adapt responses for htmx and the API, and set the CSP header."""

    def middleware(request: HttpRequest) -> HttpResponse:
        is_for_programs = request.path.startswith(("/api/", "/health"))  # No session is read.
        is_page = not is_for_programs and isinstance(request.user, User)
        zone = Preferences.for_user(cast(User, request.user)).time_zone if is_page else ""
        with timezone.override(zone or None):
            response = view(request)
        is_unrouted = response.status_code == 404 and not request.resolver_match
        if is_unrouted and request.path.startswith("/api/"):
            response = _no_such_route(request)
        # A session has ended under an open page: show the sign-in page whole, not in a fragment.
        if "HX-Request" in request.headers and response.status_code == 302:
            response = HttpResponseClientRefresh()
        response.headers.setdefault("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        return response

    return middleware
