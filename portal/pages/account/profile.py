"""The Profile page: a user's own settings and API tokens."""

import zoneinfo
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from portal.pages import idempotency
from portal.pages.requests import SignedInRequest
from portal.sign_on import addresses, passwords, unix_accounts
from scheduling.core.errors import RequestError
from scheduling.dialects.job_fields import MAIL_CHOICES
from scheduling.forms.form_merging import with_merging
from scheduling.models import Preferences, Token


@with_merging
class PreferencesForm(forms.ModelForm):  # type: ignore[type-arg]
    """A user's time zone, and the default mail settings of their jobs."""

    time_zone = forms.ChoiceField(required=False, help_text="For the times on these pages.")
    mail_events = forms.MultipleChoiceField(
        label="Mail me when a job",
        choices=MAIL_CHOICES,
        widget=forms.CheckboxSelectMultiple,
        required=False,
        help_text="What a new job starts with in the portal.",
    )

    class Meta:
        model = Preferences
        fields = ("time_zone", "mail_events", "mail_to")

    def __init__(self, data: Any, instance: Preferences) -> None:
        initial = {"mail_events": list(instance.mail_events)}
        super().__init__(data, instance=instance, initial=initial, label_suffix="")
        zones = [(name, name) for name in sorted(zoneinfo.available_timezones())]
        site_zone = ("", f"The site's ({settings.TIME_ZONE})")
        self.fields["time_zone"].choices = [site_zone, *zones]  # type: ignore[attr-defined]
        self.fields["mail_to"].widget.attrs["placeholder"] = instance.user.email
        self.fields["mail_to"].label = "Send jobs' mail to"
        self.fields["mail_to"].help_text += " Password resets do not go here."

    def clean_mail_events(self) -> str:
        return "".join(sorted(set(self.cleaned_data["mail_events"])))


class TokenForm(forms.Form):
    """Asks for the name of a new API token."""

    name = forms.CharField(label="What is it for?", max_length=100)


@login_required
@never_cache
def profile_page(request: SignedInRequest) -> HttpResponse:
    data = request.POST if request.method == "POST" else None
    secret = ""
    wants_token = "new_token" in request.POST
    form = PreferencesForm(None if wants_token else data, Preferences.for_user(request.user))
    token_form = TokenForm(data if wants_token else None, label_suffix="")
    if form.is_valid():
        form.save()
        messages.success(request, "Your settings are saved.")
        return redirect("profile")
    if token_form.is_valid():
        try:
            _, secret = Token.issue_named(request.user, token_form.cleaned_data["name"])
            token_form = TokenForm(label_suffix="")
        except RequestError as refusal:
            token_form.add_error("name", f"No token was made: {refusal}.")
    tokens = Token.objects.filter(user=request.user).order_by("-id")
    context = {"form": form, "token_form": token_form, "tokens": tokens, "secret": secret}
    context["password_source"] = passwords.password_source(request.user)
    context["may_reset"] = passwords.may_reset(request.user)
    context["pending"] = addresses.pending(request.user)
    context["why_no_account"] = unix_accounts.explain_missing_account(request.user)
    response = render(request, "profile/profile.html", context)
    return idempotency.mark_acted(response) if secret else response


@login_required
@require_POST
def revoke_token(request: SignedInRequest, token_id: int) -> HttpResponse:
    get_object_or_404(Token, user=request.user, id=token_id).delete()
    messages.success(request, "The token is revoked.")
    return redirect("profile")


urlpatterns = [
    path("profile/", profile_page, name="profile"),
    path("profile/tokens/<int:token_id>/revoke/", revoke_token, name="revoke-token"),
]
