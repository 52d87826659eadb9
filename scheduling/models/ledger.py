"""The ledger of charges, and its sums by day. Only accounting/ledger.py writes them."""

from django.conf import settings
from django.db import models
from django.utils import timezone

from scheduling.models.attempts import Attempt
from scheduling.models.jobs import Job
from scheduling.models.projects import Project


def seconds_of_entry(running_seconds: int | None, core_seconds: int, cores: int) -> int:
    """Return the running time that an attempt's entry pays for.

    Release 0.1.0 did not store it, and always charged one core-second for each core and second.
    """
    return core_seconds // max(cores, 1) if running_seconds is None else running_seconds


class Charge(models.Model):
    """A ledger entry: one day of an attempt or a reservation, or a correction. It never changes."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="+", db_index=False)
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, related_name="+", db_index=False
    )
    job = models.ForeignKey(Job, models.PROTECT, null=True, related_name="+", db_index=False)
    attempt = models.ForeignKey(Attempt, models.PROTECT, null=True, related_name="+")
    is_first = models.BooleanField(default=True, db_default=True, help_text="Of its attempt's.")
    is_last = models.BooleanField(default=True, db_default=True, help_text="Likewise.")
    reservation = models.PositiveBigIntegerField(null=True, help_text="Its number.")
    queue = models.CharField(max_length=64, blank=True)
    day = models.DateField(help_text="In the site's time zone.")
    core_seconds = models.BigIntegerField()
    gpu_seconds = models.BigIntegerField("GPU seconds")
    running_seconds = models.BigIntegerField(null=True, editable=False)  # See `seconds`.
    weight = models.FloatField(
        null=True, help_text="In fair share. Empty: it has all of its attempt, on the first day."
    )
    wait_seconds = models.PositiveBigIntegerField(
        null=True, help_text="Of a task's first attempt, from when it was free to start."
    )
    reason = models.CharField(max_length=300, blank=True)
    author = models.CharField(max_length=150, blank=True)
    written_at = models.DateTimeField(default=timezone.now)

    class Meta:
        verbose_name = "ledger entry"
        verbose_name_plural = "ledger entries"
        indexes = (
            models.Index(fields=("project", "day", "id"), name="charge_day"),
            models.Index(fields=("project", "job"), name="charge_job"),
        )

    def __str__(self) -> str:
        return f"ledger entry {self.pk}"

    @property
    def seconds(self) -> int:
        """The seconds of its attempt's running time that the entry pays for."""
        if not self.attempt:
            return 0
        return seconds_of_entry(self.running_seconds, self.core_seconds, self.attempt.ncpus)

    @property
    def cores_charged(self) -> float:
        """The rate at which that time was charged."""
        if not self.seconds:
            return self.attempt.ncpus if self.attempt else 0
        return self.core_seconds / self.seconds


class Usage(models.Model):
    """The sum of a member's charges for one day and queue."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="+")
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    day = models.DateField(db_index=True)
    queue = models.CharField(max_length=64, blank=True, default="")
    core_seconds = models.FloatField(default=0)
    gpu_seconds = models.FloatField(default=0)
    weight = models.FloatField(default=0, help_text="For fair share: decayed to the day, in UTC.")
    runs = models.PositiveIntegerField(default=0)
    wait_seconds = models.PositiveBigIntegerField(default=0)
    # How many tasks waited up to a minute, and so on: see accounting/waits.py.
    waits_minute = models.PositiveIntegerField(default=0)
    waits_quarter = models.PositiveIntegerField(default=0)
    waits_hour = models.PositiveIntegerField(default=0)
    waits_shift = models.PositiveIntegerField(default=0)
    waits_day = models.PositiveIntegerField(default=0)
    waits_longer = models.PositiveIntegerField(default=0)

    class Meta:
        constraints = (
            models.UniqueConstraint(fields=("project", "user", "day", "queue"), name="one_usage"),
        )

    def __str__(self) -> str:
        return f"{self.user} in {self.project} on {self.day}"
