"""Pages of our own inside the admin."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib import admin
from django.contrib.auth.decorators import login_required
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from portal.pages.requests import SignedIn


def for_admins(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    @wraps(view)
    def guarded(request: SignedIn, **arguments: Any) -> HttpResponse:
        if not request.user.is_superuser:
            raise PermissionDenied("That is for admins.")
        return view(request, **arguments)

    return never_cache(login_required(guarded))


def show(request: SignedIn, name: str, title: str, context: dict[str, Any]) -> HttpResponse:
    frame = admin.site.each_context(request) | {"title": title, "subtitle": None}
    return render(request, f"oversight/{name}.html", frame | context)
