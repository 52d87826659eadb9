"""Telling a site's other controllers of this one's troubles, through the database."""

import socket
from collections.abc import Collection, Iterable
from datetime import timedelta

from django.db import transaction
from django.db.models.functions import Now

from portal.config import home
from portal.models import ProcessFault
from portal.monitoring.processes import Trouble

REPEAT_SECONDS = 5  # A trouble is published again for as long as it lasts.
_FRESH = timedelta(seconds=20)  # An older row is of a controller that has stopped.


def _own_name() -> str:
    return f"{socket.gethostname()}:{home.HOME}"


def publish(parts: Collection[str], troubles: Iterable[Trouble]) -> None:
    with transaction.atomic():
        ProcessFault.objects.filter(controller=_own_name(), part__in=parts).delete()
        for trouble in troubles:
            ProcessFault.objects.create(controller=_own_name(), seen_at=Now(), **trouble._asdict())


def of_others() -> list[tuple[str, Trouble]]:
    rows = ProcessFault.objects.filter(seen_at__gt=Now() - _FRESH).exclude(controller=_own_name())
    return [
        (row.controller, Trouble(row.part, row.condition, row.error, row.message))
        for row in rows.order_by("controller", "part")
    ]
