"""Rows that one process writes for another, in the transaction that gives rise to them."""

from django.db import models
from django.utils import timezone


class Inbox(models.Model):
    """Tells the loop to read a job again. The loop deletes what it has read."""

    job_id = models.PositiveBigIntegerField()
    order = models.JSONField(null=True, help_text="For an agent, such as a signal to send.")

    def __str__(self) -> str:
        return f"news of job {self.job_id}"


class Mail(models.Model):
    job = models.ForeignKey("Job", models.CASCADE, null=True, related_name="+")
    recipients = models.JSONField()
    subject = models.TextField()
    body = models.TextField()
    created_at = models.DateTimeField(default=timezone.now)
    due_at = models.DateTimeField(null=True, help_text="The next try. Empty once sent or given up.")
    sent_at = models.DateTimeField(null=True)
    tries = models.PositiveIntegerField(default=0)
    error = models.TextField(blank=True)

    class Meta:
        verbose_name_plural = "mail"
        indexes = (
            models.Index(fields=("due_at",), name="mail_due", condition=~models.Q(due_at=None)),
        )

    def __str__(self) -> str:
        return self.subject


class ForecastCache(models.Model):
    """The loop's latest forecast. There is one row; scheduling/reports/estimates.py reads it."""

    planned_starts = models.JSONField(default=dict, help_text="By job: start, protected, advice.")
    curve = models.JSONField(default=list, help_text="Ranks, each with a start.")
    factors = models.JSONField(default=list, help_text="User, project and fair-share factor.")
    protected = models.JSONField(default=list, help_text="Those starts, with cores by node.")

    class Meta:
        db_table = "scheduling_outlook"  # The name that backups know.

    def __str__(self) -> str:
        return "forecast"
