"""Projects, their members, and their allocations of hours."""

from datetime import date

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models

from nodes.models import plain_name


class Project(models.Model):
    """The account that a job is charged to, as with Slurm's `--account`."""

    name = models.CharField(max_length=64, unique=True, validators=[plain_name])
    description = models.CharField(max_length=300, blank=True)
    shares = models.PositiveIntegerField(default=1, help_text="Its weight in fair share.")
    open = models.BooleanField(default=False, help_text="Any user may charge jobs to it.")
    default_qos = models.ForeignKey(
        "Qos",
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        verbose_name="default QOS",
        help_text="Empty: the site's.",
    )

    class Meta:
        ordering = ("name",)

    def __str__(self) -> str:
        return self.name


class Membership(models.Model):
    """A user's place in a project. Their oldest one gives the project of a job that names none."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="memberships")
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="memberships")
    lead = models.BooleanField(default=False, help_text="Sees the project's books.")
    shares = models.PositiveIntegerField(default=1, help_text="The weight within the project.")
    max_cores = models.PositiveIntegerField(
        "cap on cores", null=True, blank=True, help_text="At once, in this project."
    )
    max_core_hours = models.PositiveBigIntegerField(
        "cap on core-hours", null=True, blank=True, help_text="In the current allocation period."
    )

    class Meta:
        ordering = ("id",)
        constraints = (models.UniqueConstraint(fields=("project", "user"), name="one_membership"),)

    def __str__(self) -> str:
        return f"{self.user} in {self.project}"


class Allocation(models.Model):
    """Core-hours and GPU-hours for a project, between two dates."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="allocations")
    core_hours = models.PositiveBigIntegerField()
    gpu_hours = models.PositiveBigIntegerField("GPU hours", null=True, blank=True)
    starts_on = models.DateField(null=True, blank=True)
    ends_on = models.DateField(null=True, blank=True, help_text="The last day that it covers.")

    class Meta:
        ordering = ("id",)

    def __str__(self) -> str:
        return f"{self.core_hours:,} core-hours for {self.project}"

    def clean(self) -> None:
        if self.starts_on and self.ends_on and self.ends_on < self.starts_on:
            raise ValidationError({"ends_on": "It is before the start."})

    @property
    def period(self) -> str:
        """The allocation's dates in words."""
        days = {"from": self.starts_on, "until": self.ends_on}
        return " ".join(f"{word} {day}" for word, day in days.items() if day) or "with no end"

    def covers(self, day: date) -> bool:
        """Return whether the day is in the allocation's period, both ends included."""
        return (self.starts_on or day) <= day <= (self.ends_on or day)
