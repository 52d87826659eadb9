"""The backend that all mail goes through. A rehearsal has real users, and must reach none."""

from typing import Any

from django.conf import settings
from django.core.mail import get_connection
from django.core.mail.backends.base import BaseEmailBackend

from portal.models import Rehearsal
from scheduling.mail.files import OneFileEach


def backend(**options: Any) -> BaseEmailBackend:
    if Rehearsal.objects.exists():
        return OneFileEach(**options)
    chosen: BaseEmailBackend = get_connection(settings.CHOSEN_EMAIL_BACKEND, **options)
    return chosen
