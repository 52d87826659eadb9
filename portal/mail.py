"""The email backend that all mail goes through."""

from typing import Any

from django.conf import settings
from django.core.mail import get_connection
from django.core.mail.backends.base import BaseEmailBackend

from portal.models import Rehearsal
from scheduling.mail.files import OneFileEach


def backend(**options: Any) -> BaseEmailBackend:
    """Return the configured backend or, on a rehearsal site, one that only writes files.

    A rehearsal is a copy of a site with its real users, and must send mail to none of them.
    """
    if Rehearsal.objects.exists():
        return OneFileEach(**options)
    chosen: BaseEmailBackend = get_connection(settings.CHOSEN_EMAIL_BACKEND, **options)
    return chosen
