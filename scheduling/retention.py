"""Removing old records that nothing is worked out from. Jobs, attempts and the ledger all stay.

Each statement is short, so even on SQLite a start hardly waits. Only the erasing of jobs'
environments takes the turn.
None of these tables has an index by time: their ids are in the order of time, and are walked.
"""

import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from auditlog.models import LogEntry
from django.contrib.sessions.models import Session
from django.db import models
from django.utils import timezone

from scheduling.lifecycle import environments
from scheduling.models import Event, LoginLink, Mail, Samples, SentForm, Site

TASK = "scheduling.retention.prune"
BATCH_SIZE = 500
PAUSE_SECONDS = 0.03
WORK_SECONDS = 5  # Of each minute: the same worker sends the mail.
REST_SECONDS = 3600


class _Rule(NamedTuple):
    model: Any
    made: str  # The time that follows the order of the ids.
    over: str  # The time from which a row's age counts. Empty while it is in use.
    only: models.Q = models.Q()


_RULES = {
    "keep_events_days": _Rule(Event, "at", "job__ended_at"),
    "keep_samples_days": _Rule(Samples, "attempt__dispatched_at", "attempt__job__ended_at"),
    "keep_mail_days": _Rule(Mail, "created_at", "created_at", models.Q(due_at=None)),
    "keep_audit_days": _Rule(LogEntry, "timestamp", "timestamp"),
}


def _old_rows(rule: _Rule, before: datetime) -> Iterator[None]:
    rows, last = rule.model._default_manager.order_by("pk"), 0
    while ids := list(rows.filter(pk__gt=last).values_list("pk", flat=True)[:BATCH_SIZE]):
        last, some = ids[-1], rows.filter(pk__in=ids)
        if not some.filter(**{f"{rule.made}__lt": before}).exists():
            return
        some.filter(rule.only, **{f"{rule.over}__lt": before}).delete()
        yield


def _round(days: dict[str, int | None]) -> Iterator[None]:
    now = timezone.now()
    if count := days["keep_environment_days"]:
        yield from environments.erase_ended_before(now - timedelta(days=count))
    expired = Session.objects.filter(expire_date__lt=now)
    while keys := list(expired.values_list("pk", flat=True)[:BATCH_SIZE]):
        expired.filter(pk__in=keys).delete()
        yield
    LoginLink.objects.filter(created_at__lt=now - LoginLink.LIFETIME).delete()
    SentForm.prune()
    for name, rule in _RULES.items():
        if count := days[name]:
            yield from _old_rows(rule, now - timedelta(days=count))


class Pruner:
    """A round of all the tables begins each hour, and whenever the settings have changed."""

    def __init__(self) -> None:
        self._days: dict[str, int | None] = {}
        self._steps: Iterator[None] = iter(())
        self._due_at = 0.0

    def work(self) -> None:
        days = dict(Site.objects.values("keep_environment_days", *_RULES).get())
        began = time.monotonic()
        if days != self._days or began >= self._due_at:
            self._days, self._steps, self._due_at = days, _round(days), began + REST_SECONDS
        for _ in self._steps:
            self._due_at = time.monotonic() + REST_SECONDS
            if time.monotonic() - began > WORK_SECONDS:
                return
            time.sleep(PAUSE_SECONDS)


_pruner = Pruner()


def prune() -> None:
    """A django-q2 task, run once a minute."""
    _pruner.work()
