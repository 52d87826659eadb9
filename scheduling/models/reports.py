"""The daily sums behind the admins' overview, and the replays that admins have asked for."""

from django.db import models
from django.utils import timezone


class DailyRollup(models.Model):
    """What ran on one day, for a node or the site. Only accounting/daily_rollups.py writes it."""

    day = models.DateField()
    node = models.CharField(max_length=64, blank=True, help_text="Empty: the whole site.")
    core_seconds = models.FloatField(default=0, help_text="For the whole site only.")
    gpu_seconds = models.FloatField(default=0)
    runs = models.PositiveIntegerField(default=0, help_text="For a node: those that ended then.")
    failures = models.PositiveIntegerField(default=0)

    class Meta:
        constraints = (models.UniqueConstraint(fields=("day", "node"), name="one_tally"),)

    def __str__(self) -> str:
        return f"{self.node or 'the site'} on {self.day}"


class Capacity(models.Model):
    """The site's size from the end of a day on. Only accounting/daily_rollups.py writes it."""

    day = models.DateField(unique=True)
    cores = models.PositiveBigIntegerField()
    gpus = models.PositiveBigIntegerField()

    class Meta:
        verbose_name_plural = "capacities"

    def __str__(self) -> str:
        return f"{self.cores} cores from {self.day}"


class RollupCursor(models.Model):
    """The last ledger entry that is in the daily rollups. There is one row at most."""

    entry = models.PositiveBigIntegerField(default=0)

    def __str__(self) -> str:
        return f"rolled up to entry {self.entry}"


class Replay(models.Model):
    """A simulation of recent history under changed settings. See simulation/replays.py."""

    STATES = ("running", "done", "failed", "stopped")

    author = models.CharField(max_length=150)
    changes = models.JSONField()
    state = models.CharField(max_length=8, default="running", choices=[(s, s) for s in STATES])
    percent = models.PositiveIntegerField(default=0)
    error = models.TextField(blank=True)
    result = models.JSONField(null=True)
    created_at = models.DateTimeField(default=timezone.now)
    beat_at = models.DateTimeField(default=timezone.now)
    saved_at = models.DateTimeField(null=True)

    class Meta:
        constraints = (
            models.UniqueConstraint(
                fields=("state",), condition=models.Q(state="running"), name="one_replay"
            ),
        )

    def __str__(self) -> str:
        return f"replay {self.pk}"

    def get_absolute_url(self) -> str:
        return f"/admin/what-if/{self.pk}/"
