"""Project leads' requests for hours, and the record of the alerts that leads were sent."""

from django.conf import settings
from django.db import models
from django.utils import timezone

from scheduling.core import units
from scheduling.models.projects import Allocation, Project


class AllocationRequest(models.Model):
    """A request for a new allocation, or for more hours in one. See accounting/requests.py."""

    class State(models.TextChoices):
        PENDING = "pending"
        APPROVED = "approved"
        REFUSED = "refused"
        WITHDRAWN = "withdrawn"

    project = models.ForeignKey(Project, models.PROTECT, related_name="requests")
    asked_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    asked_at = models.DateTimeField(default=timezone.now)
    enlarges = models.ForeignKey(
        Allocation, models.PROTECT, null=True, blank=True, related_name="+"
    )
    core_hours = models.PositiveBigIntegerField("core-hours", default=0)
    gpu_hours = models.PositiveBigIntegerField("GPU-hours", default=0)
    starts_on = models.DateField(null=True, blank=True)
    ends_on = models.DateField(null=True, blank=True)
    justification = models.TextField()
    state = models.CharField(max_length=9, choices=State, default=State.PENDING)
    granted_core_hours = models.PositiveBigIntegerField("core-hours granted", null=True, blank=True)
    granted_gpu_hours = models.PositiveBigIntegerField("GPU-hours granted", null=True, blank=True)
    note = models.TextField(blank=True)
    closed_by = models.CharField(max_length=150, blank=True)
    closed_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        ordering = ("-id",)

    def __str__(self) -> str:
        return f"Request {self.pk} of {self.project}"

    @property
    def asked(self) -> str:
        """The requested hours in words."""
        return _format_hours(self.core_hours, self.gpu_hours)

    @property
    def granted(self) -> str:
        """The granted hours in words."""
        return _format_hours(self.granted_core_hours, self.granted_gpu_hours)

    @property
    def purpose(self) -> str:
        """Words that say which allocation the hours are for."""
        if self.enlarges:
            return f"added to the allocation {self.enlarges.period}"
        dates = Allocation(starts_on=self.starts_on, ends_on=self.ends_on)
        return f"as a new allocation {dates.period}"


def _format_hours(cores: int | None, gpus: int | None) -> str:
    amounts = {"core-hour": cores, "GPU-hour": gpus}
    return " and ".join(units.format_count(hours, noun) for noun, hours in amounts.items() if hours)


class AllocationNotice(models.Model):
    """The record that an alert was mailed. See accounting/allocation_alerts.py."""

    allocation = models.ForeignKey(Allocation, models.CASCADE, related_name="+")
    kind = models.CharField(max_length=16)
    mark = models.PositiveBigIntegerField(help_text="Its hours then, or its last day's ordinal.")

    class Meta:
        constraints = (
            models.UniqueConstraint(fields=("allocation", "kind", "mark"), name="one_notice"),
        )

    def __str__(self) -> str:
        return f"{self.kind} of {self.allocation}"
