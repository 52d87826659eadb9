"""What is kept about accounting imported from other systems. importing/storing.py writes it."""

from django.db import models

from scheduling.models.attempts import Attempt
from scheduling.models.jobs import Job


class ImportedJob(models.Model):
    """A job's id in the system that ran it. Such ids wrap around, so they are not unique."""

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="+")
    original_id = models.CharField(max_length=40, db_index=True)

    def __str__(self) -> str:
        return self.original_id


class ImportedRecord(models.Model):
    """The key of an accounting record that has been imported, so that a repeat is skipped."""

    key = models.UUIDField(primary_key=True)
    attempt = models.ForeignKey(Attempt, models.CASCADE, null=True, related_name="records")
    sums = models.JSONField(null=True, help_text="What Grid Engine's qacct adds up, in its order.")
    # A parallel job's slave record comes before the job's main record, perhaps in an earlier file.
    # These two fields let it be joined to its attempt later.
    awaits = models.CharField(max_length=200, blank=True, help_text="The task that it is part of.")
    started_at = models.DateTimeField(null=True)

    class Meta:
        indexes = (
            models.Index(fields=("awaits",), name="record_awaits", condition=~models.Q(awaits="")),
        )

    def __str__(self) -> str:
        return str(self.key)
