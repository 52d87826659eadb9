"""The pages for changing a local password, and for resetting one by mail."""

import time
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth import update_session_auth_hash
from django.contrib.auth import views as auth
from django.contrib.auth.decorators import login_required
from django.contrib.auth.forms import PasswordChangeForm, SetPasswordForm
from django.core.cache import cache
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_post_parameters

from portal.pages.requests import SignedInRequest
from portal.sign_on import lock_out, passwords
from portal.sign_on.models import configured_sources
from scheduling.config import audit

MAX_REQUESTS_PER_HOUR = 20  # From one address, to each web process.
_RESET_REQUESTED = (
    "If that user may have a password here, and their profile names an address for password "
    "resets, a link is on its way there. It works for an hour, and at most "
    f"{passwords.MAX_MAILS_PER_HOUR} are sent in an hour. The address for jobs' mail gets none. "
    "If none comes, ask an admin."
)


def _shorten_texts(form: Any) -> Any:
    """Replace the long labels and help of Django's password forms."""
    form.label_suffix = ""
    first = form.fields["new_password1"]
    first.help_text = "At least 8 characters. Not a common one, or your name."
    second = form.fields["new_password2"]
    second.label = "Once more"
    second.help_text = ""
    return form


@sensitive_post_parameters()
@login_required
@never_cache
def change_password(request: SignedInRequest) -> HttpResponse:
    if source := passwords.password_source(request.user):
        messages.error(request, f"Your password is kept by {source}, so change it there.")
        return redirect("profile")
    form_class = PasswordChangeForm if request.user.has_usable_password() else SetPasswordForm
    form = _shorten_texts(
        form_class(request.user, request.POST if request.method == "POST" else None)
    )
    if not form.is_valid():
        return render(request, "sign_on/password.html", {"form": form})
    update_session_auth_hash(request, form.save())
    messages.success(request, "Your password is saved, and you are signed out everywhere else.")
    return redirect("profile")


class ResetRequestForm(forms.Form):
    """Asks whose password is to be reset."""

    who = forms.CharField(label="Username or mail address", max_length=254)
    who.widget.attrs.update(autofocus=True, autocapitalize="none", autocomplete="username")


def _is_over_rate_limit(request: HttpRequest) -> bool:
    key = f"reset/{int(time.time() // 3600)}/{lock_out.client_address(request)}"
    cache.add(key, 0, timeout=3600)
    return cache.incr(key) > MAX_REQUESTS_PER_HOUR


def request_reset(request: HttpRequest) -> HttpResponse:
    """Queue the mail with a reset link. The response does not reveal whether the user exists."""
    from django_q.tasks import async_task

    form = ResetRequestForm(request.POST if request.method == "POST" else None, label_suffix="")
    status = 200
    if form.is_valid():
        if not _is_over_rate_limit(request):
            async_task("portal.sign_on.passwords.mail_reset_links", form.cleaned_data["who"])
            messages.success(request, _RESET_REQUESTED)
            return redirect("login")
        form.add_error("who", "Too many requests have come from your address. Try in an hour.")
        status = 429
    context = {"form": form, "sources": configured_sources()}
    return render(request, "sign_on/forgotten.html", context, status=status)


class PasswordResetView(auth.PasswordResetConfirmView):
    """The page that a reset link leads to. A reset also lifts a lock-out from that address."""

    template_name = "sign_on/password.html"
    token_generator = passwords.Tokens()
    success_url = "/login/"

    def get_form(self, form_class: Any = None) -> Any:
        return _shorten_texts(super().get_form(form_class))

    def form_valid(self, form: Any) -> HttpResponse:
        name = form.user.username
        with audit.attributed_to("password reset", lambda: name):
            response = super().form_valid(form)
            here = {"ip_address": lock_out.client_address(self.request)}
            lock_out.lift(
                lock_out.recent_failures().filter(username=lock_out.normalise_name(name), **here)
            )
        messages.success(self.request, f"Your password is saved. Sign in with it, as {name}.")
        return response


urlpatterns = [
    path("profile/password/", change_password, name="password"),
    path("login/password/forgotten/", request_reset, name="forgotten"),
    path(
        "login/password/<slug:uidb64>/<slug:token>/",
        PasswordResetView.as_view(),
        name="new-password",
    ),
]
