"""Slowing whoever guesses passwords. django-axes keeps the count.

A name is locked at one address only, so that nobody can lock another out everywhere.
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


def plain_name(text: str) -> str:
    """The spellings that sign in as one name share one count."""
    return printable(unicodedata.normalize("NFKC", text[:150])).strip().lower()[:150]


def plain_address(text: str) -> str:
    """One host on IPv6 has a whole /64 to choose from. Raises ValueError."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv4Address):
        return str(address)
    return str(address.ipv4_mapped or ipaddress.IPv6Address(int(address) >> 64 << 64))


def name_in(request: HttpRequest, credentials: dict[str, Any] | None) -> str:
    return plain_name((credentials or request.POST).get("username") or "")


def address_of(request: HttpRequest) -> str:
    try:
        return plain_address(request.META.get("REMOTE_ADDR", ""))
    except ValueError:
        return "0.0.0.0"


def recent() -> "QuerySet[Any]":
    since = timezone.now() - timedelta(minutes=settings.LOCK_OUT.minutes)
    found: QuerySet[Any] = AccessAttempt.objects.filter(attempt_time__gte=since)
    return found


def _count(**about: str) -> int:
    return recent().filter(**about).aggregate(sum=Sum("failures_since_start"))["sum"] or 0


def is_locked(name: str, address: str) -> bool:
    return bool(
        _count(username=name, ip_address=address) >= settings.LOCK_OUT.failures
        or _count(ip_address=address) >= settings.LOCK_OUT.address_failures
    )


def lift(failures: "QuerySet[Any]") -> int:
    rows = list(failures)
    for row in rows:
        LogEntry.objects.log_create(
            row,
            action=LogEntry.Action.DELETE,
            object_repr=f"of {_known(row.username)} from {row.ip_address}",
            changes={"failures": [str(row.failures_since_start), "None"]},
        )
        row.delete()
    return len(rows)


def _known(name: str) -> str:
    """What is no user's name may be a password in the wrong field, and so is not kept."""
    return name if User.objects.filter(username__iexact=name).exists() else "an unknown name"


class Handler(AxesDatabaseHandler):  # type: ignore[misc]
    """It adds a limit for each address, against trying one password on many names."""

    def is_locked(self, request: HttpRequest, credentials: dict[str, Any] | None = None) -> bool:
        return is_locked(name_in(request, credentials), address_of(request))

    def user_login_failed(
        self, sender: object, credentials: dict[str, Any], request: Any = None, **more: Any
    ) -> None:
        was_locked = request.axes_locked_out
        super().user_login_failed(sender, credentials, request, **more)
        if not was_locked:
            name, address = name_in(request, credentials), address_of(request)
            result = ", which is now locked out" * is_locked(name, address)
            log.warning("Failed sign-in as %s from %s%s", _known(name), address, result)
