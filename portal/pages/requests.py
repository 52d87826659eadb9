"""The type of the requests that pages get."""

from django.contrib.auth.models import User
from django.http import HttpRequest
from django_htmx.middleware import HtmxDetails


class SignedInRequest(HttpRequest):
    """A request to a view behind `login_required`. It exists only for type checking."""

    user: User
    htmx: HtmxDetails
