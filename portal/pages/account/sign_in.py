"""The pages for signing in: with a password, through an identity provider, or by a link."""

import logging
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import login
from django.contrib.auth import views as auth
from django.contrib.auth.decorators import login_required
from django.contrib.auth.forms import AuthenticationForm
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import redirect, render
from django.urls import path
from django.utils.cache import add_never_cache_headers
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET

from portal.sign_on import provisioning, unix_accounts
from portal.sign_on.config import Provider
from portal.sign_on.models import configured_sources
from portal.sign_on.person import AccessDeniedError, SourceError
from portal.sign_on.settings import SESSION_BACKEND
from scheduling.core import units
from scheduling.models import LoginLink

log = logging.getLogger(__name__)
_TRY_LATER = "Try again in a while, or tell an admin."


def _start_session(request: HttpRequest, user: User) -> None:
    login(request, user, SESSION_BACKEND)
    request.session.set_expiry(None)
    if reason := unix_accounts.explain_missing_account(user):
        messages.warning(request, reason)


class SignInForm(AuthenticationForm):
    """Django's form, with messages for a refused user and for a directory that is down."""

    error_messages = {"invalid_login": "The name or the password is wrong."}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, label_suffix="")

    def clean(self) -> dict[str, Any]:
        try:
            return super().clean()
        except AccessDeniedError as refusal:
            raise ValidationError(str(refusal)) from None
        except SourceError as reason:
            log.error("The directory: %s", reason)
            text = "The directory cannot be asked, so only local passwords work now."
            raise ValidationError(f"{text} {_TRY_LATER}") from None


class SignInView(auth.LoginView):
    """The sign-in page."""

    template_name = "sign_in.html"
    form_class = SignInForm

    def get_context_data(self, **kwargs: Any) -> dict[str, Any]:
        return super().get_context_data(**kwargs, sources=configured_sources())

    def form_valid(self, form: AuthenticationForm) -> HttpResponse:
        _start_session(self.request, form.get_user())
        return HttpResponseRedirect(self.get_success_url())


def locked_out(request: HttpRequest, *_: Any) -> HttpResponse:
    """Show that the user is locked out. django-axes calls this in place of the sign-in page."""
    minutes = settings.LOCK_OUT.minutes
    context = {"form": SignInForm(request), "sources": configured_sources()}
    context |= {"locked_for": units.format_count(minutes, "minute")}
    context |= {"next": request.POST.get("next", "")}
    response = render(request, "sign_in.html", context, status=429)
    response["Retry-After"] = minutes * 60
    add_never_cache_headers(response)
    return response


@require_GET
@never_cache
def sign_in_by_provider(request: HttpRequest, is_callback: bool) -> HttpResponse:
    """Send the user to the identity provider or, on the callback, sign them in."""
    source = configured_sources().get("oidc")
    if not isinstance(source, Provider):
        raise Http404
    from portal.sign_on import provider

    try:
        if not is_callback:
            return provider.start_sign_in(request, source)
        user = provisioning.admit(provider.finish_sign_in(request, source))
        next_url = request.session.pop("oidc_login_next", None)  # The library has checked it.
        _start_session(request, user)
        return HttpResponseRedirect(next_url or settings.LOGIN_REDIRECT_URL)
    except AccessDeniedError as refusal:
        messages.error(request, str(refusal))
    except SourceError as reason:
        log.error("The identity provider: %s", reason)
        messages.error(request, f"The identity provider cannot be used now. {_TRY_LATER}")
    return redirect("login")


@require_GET
def sign_in_by_link(request: HttpRequest, secret: str) -> HttpResponse:
    """Sign in with a one-time link from `fairway login-link`."""
    if user := LoginLink.redeem(secret):
        _start_session(request, user)
    elif not request.user.is_authenticated:
        messages.error(request, "That sign-in link has been used, or is more than a day old.")
        return redirect("login")
    return redirect("jobs")


@login_required
def signed_in(request: HttpRequest) -> HttpResponse:
    """Answer 204 if the session is still valid. drafts.js asks before it sends a form."""
    return HttpResponse(status=204, headers={"Cache-Control": "no-store"})


urlpatterns = [
    path("signed-in/", signed_in),
    path("login/", SignInView.as_view(), name="login"),
    path(
        "admin/login/", SignInView.as_view(next_page="/admin/", extra_context={"for_admins": True})
    ),
    path("login/oidc/start/", sign_in_by_provider, {"is_callback": False}, name="oidc-start"),
    path("login/oidc/callback/", sign_in_by_provider, {"is_callback": True}, name="oidc-callback"),
    path("login/<slug:secret>/", sign_in_by_link, name="login-link"),
    path("logout/", auth.LogoutView.as_view(), name="logout"),
]
