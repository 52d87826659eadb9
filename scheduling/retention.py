"""Deleting old records from which nothing is computed. Jobs, attempts and the ledger all stay.

Each statement is short, so even on SQLite a job's start hardly waits. Only the erasing of jobs'
environments takes the scheduler lock. None of these tables has an index by time, so they are read
in the order of their ids, which follows time.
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
from scheduling.models import Event, LoginLink, Mail, Samples, SentForm, Site, Step

TASK = "scheduling.retention.prune"
BATCH_SIZE = 500
PAUSE_SECONDS = 0.03
WORK_SECONDS = 5  # In each minute, because other tasks wait for the same worker.
ROUND_INTERVAL_SECONDS = 3600


class _Rule(NamedTuple):
    """How to find the expired rows of one table."""

    model: Any
    created_field: str  # A time that rises with the ids.
    age_field: str  # The time from which a row's age counts. It is null while the row is in use.
    condition: models.Q = models.Q()


_RULES = {
    "keep_events_days": [
        _Rule(Event, "at", "job__ended_at"),
        _Rule(Step, "started_at", "attempt__job__ended_at"),
    ],
    "keep_samples_days": [_Rule(Samples, "attempt__dispatched_at", "attempt__job__ended_at")],
    "keep_mail_days": [_Rule(Mail, "created_at", "created_at", models.Q(due_at=None))],
    "keep_audit_days": [_Rule(LogEntry, "timestamp", "timestamp")],
}


def _delete_old_rows(rule: _Rule, before: datetime) -> Iterator[None]:
    """Delete a table's expired rows, yielding after each batch."""
    rows = rule.model.objects.order_by("pk")
    last_id = 0
    while ids := list(rows.filter(pk__gt=last_id).values_list("pk", flat=True)[:BATCH_SIZE]):
        last_id = ids[-1]
        batch = rows.filter(pk__in=ids)
        if not batch.filter(**{f"{rule.created_field}__lt": before}).exists():
            return
        batch.filter(rule.condition, **{f"{rule.age_field}__lt": before}).delete()
        yield


def _batches(rows: "models.QuerySet[Any]") -> "Iterator[models.QuerySet[Any]]":
    """Yield batches of the rows until none is left. The caller must take each out of `rows`."""
    while keys := list(rows.values_list("pk", flat=True)[:BATCH_SIZE]):
        yield rows.filter(pk__in=keys)


def _prune_all_tables(days: dict[str, int | None]) -> Iterator[None]:
    """Prune every table once, yielding after each batch. `days` has the site's `keep_*` values."""
    now = timezone.now()
    if count := days["keep_environment_days"]:
        yield from environments.erase_ended_before(now - timedelta(days=count))
    for expired in (
        Session.objects.filter(expire_date__lt=now),
        LoginLink.objects.filter(created_at__lt=now - LoginLink.LIFETIME),
        SentForm.objects.filter(sent_at__lt=now - SentForm.LIFETIME),
    ):
        for batch in _batches(expired):
            batch.delete()
            yield
    answered = SentForm.objects.filter(sent_at__lt=now - SentForm.ANSWER_LIFETIME)
    for batch in _batches(answered.exclude(answer="")):
        batch.update(answer="")
        yield
    for name, rules in _RULES.items():
        if count := days[name]:
            for rule in rules:
                yield from _delete_old_rows(rule, now - timedelta(days=count))


class Pruner:
    """Prunes a few seconds at a time. A round begins each hour, and when the settings change."""

    def __init__(self) -> None:
        self._days: dict[str, int | None] = {}
        self._steps: Iterator[None] = iter(())
        self._due_at = 0.0

    def work(self) -> None:
        """Continue the current round for at most `WORK_SECONDS`."""
        days = dict(Site.objects.values("keep_environment_days", *_RULES).get())
        began = time.monotonic()
        if days != self._days or began >= self._due_at:
            self._days = days
            self._steps = _prune_all_tables(days)
            self._due_at = began + ROUND_INTERVAL_SECONDS
        for _ in self._steps:
            self._due_at = time.monotonic() + ROUND_INTERVAL_SECONDS
            if time.monotonic() - began > WORK_SECONDS:
                return
            time.sleep(PAUSE_SECONDS)


_pruner = Pruner()


def prune() -> None:
    """Delete some expired records. This django-q2 task runs once a minute."""
    _pruner.work()
