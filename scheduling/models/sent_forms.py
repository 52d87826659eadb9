"""The record of submitted forms, with which portal/pages/idempotency.py detects repeats."""

from datetime import timedelta

from django.db import models
from django.utils import timezone


class SentForm(models.Model):
    """A form that is being handled or has taken effect, so that a repeat of it does nothing.

    The encrypted columns can be decrypted only with the form's id, which the browser has and
    Fairway does not store.
    """

    LIFETIME = timedelta(days=90)
    ANSWER_LIFETIME = timedelta(hours=1)

    digest = models.CharField(max_length=64, unique=True, help_text="Of user, id and content.")
    form_digest = models.CharField(max_length=64, db_index=True, help_text="Of user and id.")
    sent_at = models.DateTimeField(default=timezone.now, db_index=True)
    location = models.TextField(null=True, help_text="Of the result. Null until there is one.")  # noqa: DJ001
    answer = models.TextField(blank=True, help_text="Encrypted: the messages, and any page.")
    content = models.TextField(blank=True, help_text="Encrypted: the values of an edit.")

    def __str__(self) -> str:
        return f"form sent at {self.sent_at}"
