"""What is remembered of other systems' accounting. Only importing/storing.py writes it."""

from django.db import models

from scheduling.models.jobs import Attempt, Job


class ImportedJob(models.Model):
    """A job's id in the system that ran it. Such ids come round again, so they are not unique."""

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="+")
    original_id = models.CharField(max_length=40, db_index=True)

    def __str__(self) -> str:
        return self.original_id


class ImportedRecord(models.Model):
    """A record that has been taken in, and so never is again."""

    key = models.UUIDField(primary_key=True)
    attempt = models.ForeignKey(Attempt, models.CASCADE, null=True, related_name="records")
    sums = models.JSONField(null=True, help_text="What Grid Engine's qacct adds up, in its order.")
    # A parallel job's slave record comes before that of the job, perhaps in an earlier file.
    awaits = models.CharField(max_length=200, blank=True, help_text="The task that it is part of.")
    started_at = models.DateTimeField(null=True)

    class Meta:
        indexes = (
            models.Index(fields=("awaits",), name="record_awaits", condition=~models.Q(awaits="")),
        )

    def __str__(self) -> str:
        return str(self.key)
