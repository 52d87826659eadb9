"""What Fairway's own pages inside Django admin share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib import admin
from django.contrib.auth.decorators import login_required
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from portal.pages.requests import SignedInRequest


def superuser_required(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """Decorate a view that only admins may use. Its responses are never cached."""

    @wraps(view)
    def guarded(request: SignedInRequest, **arguments: Any) -> HttpResponse:
        if not request.user.is_superuser:
            raise PermissionDenied("That is for admins.")
        return view(request, **arguments)

    return never_cache(login_required(guarded))


def render_admin_page(
    request: SignedInRequest, name: str, title: str, context: dict[str, Any]
) -> HttpResponse:
    """Render a template from admin/reports/ with the admin's header and navigation."""
    frame = admin.site.each_context(request) | {"title": title, "subtitle": None}
    return render(request, f"admin/reports/{name}.html", frame | context)
