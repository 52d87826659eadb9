"""The pages on which users change their mail address, and confirm it by a link."""

from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_post_parameters

from portal.pages.requests import SignedInRequest
from portal.sign_on import addresses, passwords
from scheduling.core.errors import RequestError


class AddressForm(forms.Form):
    """Asks for the new address, and for the password if the user has one."""

    address = forms.EmailField(label="New address", max_length=254)
    password = forms.CharField(
        label="Your password",
        strip=False,
        widget=forms.PasswordInput({"autocomplete": "current-password"}),
    )

    def __init__(self, user: User, data: Any) -> None:
        super().__init__(data, label_suffix="")
        self.user = user
        if not user.has_usable_password():
            del self.fields["password"]

    def clean_address(self) -> str:
        address = str(self.cleaned_data["address"])
        if address == self.user.email:
            raise forms.ValidationError("That is your address already.")
        return address

    def clean_password(self) -> None:
        if not self.user.check_password(self.cleaned_data["password"]):
            raise forms.ValidationError("That is not your password.")


@sensitive_post_parameters()
@login_required
@never_cache
def change_address(request: SignedInRequest) -> HttpResponse:
    if source := passwords.password_source(request.user):
        messages.error(request, f"Your address comes from {source}, so change it there.")
        return redirect("profile")
    form = AddressForm(request.user, request.POST if request.method == "POST" else None)
    if form.is_valid():
        address = form.cleaned_data["address"]
        try:
            addresses.request_change(request.user, address)
        except RequestError as refusal:
            form.add_error("address", f"No link was sent: {refusal}.")
        else:
            messages.success(request, f"A link is on its way to {address}. It works for an hour.")
            return redirect("profile")
    return render(request, "profile/address.html", {"form": form})


@login_required
@never_cache
def confirm_address(request: SignedInRequest, secret: str) -> HttpResponse:
    if not (link := addresses.find(request.user, secret)):
        text = "That link has been used or replaced, is more than an hour old, or is not for"
        messages.error(request, f"{text} {request.user.username}.")
        return redirect("profile")
    if request.method != "POST":
        return render(request, "profile/address.html", {"link": link})
    addresses.confirm(request.user, link)
    messages.success(request, f"Your address is now {link.address}.")
    return redirect("profile")


urlpatterns = [
    path("profile/address/", change_address, name="address"),
    # It is under /login/ because the access log hides the secrets in those paths.
    path("login/address/<slug:secret>/", confirm_address, name="confirm-address"),
]
