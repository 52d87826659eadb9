"""Shares a controller's process faults with the site's other controllers, through the database."""

import socket
from collections.abc import Collection, Iterable
from datetime import timedelta

from django.db import transaction
from django.db.models.functions import Now

from portal.config import home
from portal.models import ProcessFault
from portal.monitoring.processes import Fault

REPEAT_SECONDS = 5  # A fault is published again this often, for as long as it lasts.
_MAX_AGE = timedelta(seconds=20)  # An older row comes from a controller that has stopped.


def _own_name() -> str:
    return f"{socket.gethostname()}:{home.HOME}"


def publish(parts: Collection[str], faults: Iterable[Fault]) -> None:
    """Replace this controller's rows for these parts with their present faults."""
    with transaction.atomic():
        ProcessFault.objects.filter(controller=_own_name(), part__in=parts).delete()
        for fault in faults:
            ProcessFault.objects.create(controller=_own_name(), seen_at=Now(), **fault._asdict())


def other_controllers_faults() -> list[tuple[str, Fault]]:
    """Return the present faults of the other controllers, each with its controller's name."""
    rows = ProcessFault.objects.filter(seen_at__gt=Now() - _MAX_AGE).exclude(controller=_own_name())
    return [
        (row.controller, Fault(row.part, row.condition, row.error, row.message))
        for row in rows.order_by("controller", "part")
    ]
