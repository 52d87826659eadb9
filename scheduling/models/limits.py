"""Limits on users' jobs, and advance reservations. core/limit_types.py lists the types of limit."""

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models
from django.utils import timezone

from nodes.models import plain_name
from scheduling.core import limit_types
from scheduling.core.limit_types import LIMIT_TYPES, LimitType
from scheduling.core.size import Size
from scheduling.models.projects import Project
from scheduling.models.qos import Qos
from scheduling.models.queues import Queue


class Limit(models.Model):
    """Caps on the jobs that match a queue, QOS, project and user. An empty field matches all."""

    CAPS = tuple(limit_type.name for limit_type in LIMIT_TYPES)

    name = models.CharField(max_length=64, unique=True, validators=[plain_name])
    queue = models.ForeignKey(Queue, models.CASCADE, null=True, blank=True, related_name="+")
    qos = models.ForeignKey(
        Qos, models.CASCADE, null=True, blank=True, related_name="+", verbose_name="QOS"
    )
    project = models.ForeignKey(Project, models.CASCADE, null=True, blank=True, related_name="+")
    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.CASCADE, null=True, blank=True, related_name="+"
    )
    per = models.CharField(
        max_length=8,
        blank=True,
        choices=[("user", "each user"), ("project", "each project"), ("job", "each job")],
        help_text="Empty: all the matching jobs count together.",
    )
    running_jobs = models.PositiveIntegerField(null=True, blank=True, help_text="Each task counts.")
    cores = models.PositiveIntegerField(null=True, blank=True)
    gpus = models.PositiveIntegerField("GPUs", null=True, blank=True)
    mem_bytes = models.PositiveBigIntegerField("memory", null=True, blank=True)
    nodes = models.PositiveIntegerField(
        null=True, blank=True, help_text="A node counts once for each job on it."
    )
    resources = models.JSONField(
        default=dict,
        blank=True,
        help_text='Types of GPU and site resources, such as {"gpu:a100": 2, "ansys": 4}.',
    )
    queued_jobs = models.PositiveIntegerField(
        null=True, blank=True, help_text="Queued or held. An array counts once."
    )
    queued_tasks = models.PositiveIntegerField(
        null=True, blank=True, help_text="Those that wait or run. Each task of an array counts."
    )

    class Meta:
        ordering = ("name",)

    def __str__(self) -> str:
        return self.name

    @property
    def caps(self) -> dict[LimitType, int]:
        """The caps that are set."""
        values = ((limit_type, getattr(self, limit_type.name)) for limit_type in LIMIT_TYPES)
        caps = {limit_type: cap for limit_type, cap in values if cap is not None}
        return caps | limit_types.parse_resource_caps(self.resources)

    def clean(self) -> None:
        self.resources = self.resources or {}
        try:
            caps = self.caps
        except ValueError as error:
            raise ValidationError({"resources": f"{error}."}) from None
        if not caps:
            names = ", ".join(self.CAPS).replace("_bytes", "")
            raise ValidationError(f"Give one of {names} or resources at least.")
        if self.per == "job" and any(each.counts_jobs for each in caps):
            raise ValidationError({"per": "A limit for each job caps resources, and not jobs."})


class Reservation(models.Model):
    """Resources that are kept for certain jobs at set times. See scheduling/reservations/."""

    id = models.PositiveBigIntegerField("number", primary_key=True, editable=False)
    name = models.CharField(max_length=64, blank=True, validators=[plain_name])
    owner = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, related_name="+", editable=False
    )
    maintenance = models.BooleanField(default=False, help_text="Only admins' jobs may run in it.")
    ignores_jobs = models.BooleanField(
        "ignore running jobs",
        default=False,
        db_default=False,
        help_text="Make it even if running jobs may last into it. They run on.",
    )
    starts_at = models.DateTimeField()
    duration_seconds = models.PositiveBigIntegerField("duration")
    recurrence = models.CharField(
        max_length=200, blank=True, help_text="Such as FREQ=WEEKLY;BYDAY=MO,TH;COUNT=20."
    )
    users = models.ManyToManyField(
        settings.AUTH_USER_MODEL, blank=True, related_name="+", help_text="Who else may use it."
    )
    projects = models.ManyToManyField(Project, blank=True, related_name="+")
    times = models.JSONField(editable=False, help_text="Each start and end, in Unix time.")
    placement = models.JSONField(
        editable=False, help_text="For each node: its id, name and amounts."
    )
    ends_at = models.DateTimeField(editable=False, db_index=True)
    created_at = models.DateTimeField(default=timezone.now, editable=False)

    # These are for a project lead's reservation. An admin's is free, and under no limit.
    project = models.ForeignKey(
        Project, models.PROTECT, null=True, editable=False, related_name="+", verbose_name="paid by"
    )
    queue = models.CharField(
        max_length=64, default="", editable=False, help_text="Whose nodes and limits it has."
    )
    approved = models.BooleanField(
        default=True, editable=False, help_text="Until an admin approves it, it holds nothing."
    )
    request_json = models.TextField(default="", editable=False, help_text="What was asked for.")
    charged_until = models.DateTimeField(null=True, editable=False)

    class Meta:
        ordering = ("starts_at", "id")

    def __str__(self) -> str:
        """Return the id as PBS writes it: M for maintenance, S for standing, and otherwise R."""
        if self.maintenance:
            return f"M{self.id}"
        return f"S{self.id}" if self.recurrence else f"R{self.id}"

    @property
    def cores(self) -> int:
        return sum(part["amounts"]["cpus"] for part in self.placement)

    @property
    def size(self) -> Size:
        mem_bytes = sum(part["amounts"].get("mem", 0) for part in self.placement)
        return Size(self.cores, mem_bytes, self.gpus)

    @property
    def paid_cores(self) -> float:
        """The cores charged for: more than `cores` if it holds a larger share of the memory."""
        return sum(part.get("paid_cores", part["amounts"]["cpus"]) for part in self.placement)

    @property
    def gpus(self) -> int:
        return sum(part["amounts"].get("gpus", 0) for part in self.placement)

    @property
    def node_names(self) -> list[str]:
        return [part["name"] for part in self.placement]
