"""Locks out password guessers. django-axes counts the failures.

A name is locked at one address only, so that nobody can lock another user out everywhere.
"""

import ipaddress
import logging
import unicodedata
from datetime import timedelta
from typing import Any

from auditlog.models import LogEntry
from axes.handlers.database import AxesDatabaseHandler
from axes.models import AccessAttempt
from django.conf import settings
from django.contrib.auth.models import User
from django.db.models import QuerySet, Sum
from django.http import HttpRequest
from django.utils import timezone

from scheduling.core.errors import printable

log = logging.getLogger(__name__)


def normalise_name(text: str) -> str:
    """Normalise a user name, so that all spellings that sign in as one user share one count."""
    return printable(unicodedata.normalize("NFKC", text[:150])).strip().lower()[:150]


def normalise_address(text: str) -> str:
    """Normalise an IP address. Raises ValueError.

    An IPv6 address is reduced to its /64, since one host can choose from all of that.
    """
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv4Address):
        return str(address)
    return str(address.ipv4_mapped or ipaddress.IPv6Address(int(address) >> 64 << 64))


def attempted_name(request: HttpRequest, credentials: dict[str, Any] | None) -> str:
    """Return the normalised name of a sign-in attempt, for django-axes."""
    return normalise_name((credentials or request.POST).get("username") or "")


def client_address(request: HttpRequest) -> str:
    """Return the normalised address of a request's client."""
    try:
        return normalise_address(request.META.get("REMOTE_ADDR", ""))
    except ValueError:
        return "0.0.0.0"


def recent_failures() -> "QuerySet[Any]":
    """Return the records of failed sign-ins that still count."""
    since = timezone.now() - timedelta(minutes=settings.LOCK_OUT.minutes)
    attempts: QuerySet[Any] = AccessAttempt.objects.filter(attempt_time__gte=since)
    return attempts


def _count_failures(**lookup: str) -> int:
    return recent_failures().filter(**lookup).aggregate(sum=Sum("failures_since_start"))["sum"] or 0


def is_locked(name: str, address: str) -> bool:
    """Return whether this name at this address, or the address as a whole, is locked out."""
    return bool(
        _count_failures(username=name, ip_address=address) >= settings.LOCK_OUT.failures
        or _count_failures(ip_address=address) >= settings.LOCK_OUT.address_failures
    )


def lift(failures: "QuerySet[Any]") -> int:
    """Delete these records of failures, note that in the audit log, and return their number."""
    rows = list(failures)
    for row in rows:
        LogEntry.objects.log_create(
            row,
            action=LogEntry.Action.DELETE,
            object_repr=f"of {_loggable_name(row.username)} from {row.ip_address}",
            changes={"failures": [str(row.failures_since_start), "None"]},
        )
        row.delete()
    return len(rows)


def _loggable_name(name: str) -> str:
    """Return the name if it is a user's. Any other may be a password typed in the wrong field."""
    return name if User.objects.filter(username__iexact=name).exists() else "an unknown name"


class Handler(AxesDatabaseHandler):  # type: ignore[misc]
    """django-axes's handler, with an added limit for each address.

    That limit stops one password from being tried on many names.
    """

    def is_locked(self, request: HttpRequest, credentials: dict[str, Any] | None = None) -> bool:
        return is_locked(attempted_name(request, credentials), client_address(request))

    def user_login_failed(
        self, sender: object, credentials: dict[str, Any], request: Any = None, **kwargs: Any
    ) -> None:
        was_locked = self.is_locked(request, credentials)
        super().user_login_failed(sender, credentials, request, **kwargs)
        if not was_locked:
            name, address = attempted_name(request, credentials), client_address(request)
            result = ", which is now locked out" if is_locked(name, address) else ""
            log.warning("Failed sign-in as %s from %s%s", _loggable_name(name), address, result)
