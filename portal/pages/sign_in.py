from django.contrib import messages
from django.contrib.auth import login
from django.contrib.auth import views as auth
from django.contrib.auth.decorators import login_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import path
from django.views.decorators.http import require_GET

from scheduling.models import LoginLink


@require_GET
def by_link(request: HttpRequest, secret: str) -> HttpResponse:
    if user := LoginLink.redeem(secret):
        login(request, user)
    elif not request.user.is_authenticated:
        messages.error(request, "That sign-in link has been used, or is more than a day old.")
        return redirect("login")
    return redirect("jobs")


@login_required
def signed_in(request: HttpRequest) -> HttpResponse:
    """Asked by static/fairway/drafts.js."""
    return HttpResponse(status=204, headers={"Cache-Control": "no-store"})


urlpatterns = [
    path("signed-in/", signed_in),
    path("login/", auth.LoginView.as_view(template_name="sign_in.html"), name="login"),
    path("login/<slug:secret>/", by_link, name="login-link"),
    path("logout/", auth.LogoutView.as_view(), name="logout"),
]
