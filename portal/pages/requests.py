from django.contrib.auth.models import User
from django.http import HttpRequest
from django_htmx.middleware import HtmxDetails


class SignedIn(HttpRequest):
    """What a view behind `login_required` gets."""

    user: User
    htmx: HtmxDetails
