"""Qualities of service (QOS): terms that a job may choose, whichever queue it runs in.

lifecycle/qos.py chooses a job's QOS, and `Cluster.queue_rule` combines it with the job's queue. The
limits of a QOS are the `Limit` rows that name it.
"""

import math

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models

from nodes.models import plain_name
from scheduling.models.projects import Project
from scheduling.models.queues import MAX_PREEMPTION_TIER, Queue


class Qos(models.Model):
    """A QOS. Jobs refer to it by its name, which they keep if it is deleted."""

    name = models.CharField(max_length=64, unique=True, validators=[plain_name])
    description = models.CharField(max_length=300, blank=True)
    priority = models.IntegerField(default=0, help_text="Points added to its jobs' priority.")
    max_walltime_seconds = models.PositiveBigIntegerField(
        "max walltime", null=True, blank=True, validators=[MinValueValidator(1)]
    )
    overrides_queue_walltime = models.BooleanField(
        "overrides the queue's walltime",
        default=False,
        help_text="Its jobs may run for longer than their queue's maximum.",
    )
    charge_factor = models.FloatField(
        default=1.0,
        validators=[MinValueValidator(0), MaxValueValidator(1000)],
        help_text="Its jobs' charges are multiplied by this. 0 makes them free.",
    )
    users = models.ManyToManyField(
        settings.AUTH_USER_MODEL,
        blank=True,
        related_name="+",
        help_text="With any users or projects chosen, only their jobs may use it.",
    )
    projects = models.ManyToManyField(Project, blank=True, related_name="+")
    queues = models.ManyToManyField(
        Queue, blank=True, related_name="+", help_text="None chosen: all of them."
    )
    preemption_tier = models.PositiveSmallIntegerField(
        null=True,
        blank=True,
        validators=[MaxValueValidator(MAX_PREEMPTION_TIER)],
        help_text="Its jobs go before those of lower tiers, and preempt them. Empty: the queue's.",
    )
    preemption = models.CharField(
        max_length=8,
        blank=True,
        choices=[(how, how) for how in ("suspend", "requeue", "cancel", "never")],
        help_text="How its jobs give way to higher tiers and reservations. Empty: the queue's way.",
    )
    preemption_grace_seconds = models.PositiveBigIntegerField(
        "preemption grace", null=True, blank=True, help_text="Empty: the queue's."
    )

    class Meta:
        ordering = ("id",)
        verbose_name = "QOS"
        verbose_name_plural = "QOS"

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        if isinstance(self.charge_factor, float) and math.isnan(self.charge_factor):
            raise ValidationError({"charge_factor": "Give a number."})
