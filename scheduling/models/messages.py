"""Rows that one process writes for another, in the transaction of the change they are about."""

from django.db import models
from django.utils import timezone


class Inbox(models.Model):
    """A notice to the scheduler to read a job again. The scheduler deletes the rows it has read."""

    job_id = models.PositiveBigIntegerField()
    order = models.JSONField(null=True, help_text="For an agent, such as a signal to send.")
    task_ids = models.JSONField(null=True, help_text="The changed rows, if not all may be.")

    def __str__(self) -> str:
        return f"news of job {self.job_id}"


class Mail(models.Model):
    """A mail that is waiting to be sent, or the record of one. See mail/outbox.py."""

    job = models.ForeignKey("Job", models.CASCADE, null=True, related_name="+")
    fairness_key = models.TextField(
        default="", editable=False, help_text="The id of the job's owner, or else the address."
    )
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
            models.Index(
                fields=("fairness_key", "id"), name="mail_queue", condition=~models.Q(due_at=None)
            ),
            models.Index(
                fields=("fairness_key", "due_at"),
                name="mail_retry",
                condition=~models.Q(due_at=None),
            ),
        )

    def __str__(self) -> str:
        return self.subject


class ForecastCache(models.Model):
    """The scheduler's latest forecast of start times, in one row. reports/estimates.py reads it."""

    planned_starts = models.JSONField(default=dict, help_text="By job: start, protected, advice.")
    curve = models.JSONField(default=list, help_text="Ranks, each with a start.")
    factors = models.JSONField(default=list, help_text="User, project and fair-share factor.")
    # The backfill reservations. The column keeps the name that the API uses for them.
    protected = models.JSONField(default=list, help_text="Those starts, with cores by node.")

    class Meta:
        db_table = "scheduling_outlook"  # The name that backups know.

    def __str__(self) -> str:
        return "forecast"
