"""Announcements from the admins to all users."""

from django.core.exceptions import ValidationError
from django.db import models
from django.utils import timezone


class Announcement(models.Model):
    """A message that the portal shows to every user for a period of time."""

    title = models.CharField(max_length=200)
    text = models.TextField(max_length=4000, blank=True, help_text="Plain text, shown as typed.")
    level = models.CharField(
        max_length=8,
        default="info",
        choices=[(level, level) for level in ("info", "warning", "urgent")],
        help_text="An urgent one is on every page, and the others on the dashboard.",
    )
    starts_at = models.DateTimeField("shown from", default=timezone.now)
    ends_at = models.DateTimeField(
        "shown until", null=True, blank=True, help_text="Empty: until it is changed or deleted."
    )

    class Meta:
        ordering = ("-starts_at", "-id")

    def __str__(self) -> str:
        return self.title

    def clean(self) -> None:
        self.text = self.text.replace("\r\n", "\n")
        if self.starts_at and self.ends_at and self.ends_at <= self.starts_at:
            raise ValidationError({"ends_at": "It is not after the start."})

    @classmethod
    def current(cls) -> "models.QuerySet[Announcement]":
        """Return the announcements that are shown now."""
        now = timezone.now()
        return cls.objects.filter(starts_at__lte=now).exclude(ends_at__lte=now)
