"""Queues (Slurm's partitions), the routes between them, and parallel environments.

A new queue setting passes through these files, all under scheduling/ unless a path says otherwise:

- This file gets the field on `Queue`, and migrations/ a migration.
- admin/queues.py lists it in `fieldsets`, which puts it on the admin's form.
- sitefile/schema.py gives it a key in `QueueTable`, and docs/site-file.md describes the key.
  Applying and exporting then work by the field's name.
- If it decides whether a job is accepted, lifecycle/admission.py checks it.
- If it affects scheduling, config/cluster_config.py copies it into the planner's own queue type in
  planner/cluster.py.
- config/validation.py finds any contradiction with other settings.
- portal/commands/slurm/scontrol_show.py and portal/cluster_guide/queues.py show it to users.
"""

from collections.abc import Collection, Mapping

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator, RegexValidator
from django.db import models

from nodes.models import Node, plain_name
from scheduling.dialects import checkpointing
from scheduling.models.projects import Project
from scheduling.models.site import BILLING_CHOICES, billing_weights_field, checked_weights

MAX_PREEMPTION_TIER = 100


def check_method(text: str) -> None:
    """Validate a checkpoint method. Migrations import this function by name."""
    try:
        checkpointing.parse_method(text)
    except ValueError as error:
        raise ValidationError(f"{text}: {error}.") from None


def _memory_field(
    label: str, text: str
) -> "models.PositiveBigIntegerField[int | None, int | None]":
    return models.PositiveBigIntegerField(
        label, null=True, blank=True, validators=[MinValueValidator(1 << 20)], help_text=text
    )


def _is_group_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and bool(name.strip())


class Queue(models.Model):
    """A set of nodes with limits and policies. A queue with routes only passes jobs to others."""

    name = models.CharField(max_length=64, unique=True, validators=[plain_name])
    nodes = models.ManyToManyField(Node, blank=True, help_text="None chosen: all of them.")
    min_walltime_seconds = models.PositiveBigIntegerField("min walltime", null=True, blank=True)
    max_walltime_seconds = models.PositiveBigIntegerField("max walltime", null=True, blank=True)
    default_walltime_seconds = models.PositiveBigIntegerField(
        "default walltime", null=True, blank=True, help_text="Empty: the maximum."
    )
    max_array_size = models.PositiveIntegerField(
        null=True, blank=True, validators=[MinValueValidator(1)], help_text="Empty: the site's."
    )
    default_mem_per_core_bytes = _memory_field(
        "default memory for each core", "Empty: the site's default."
    )
    max_mem_per_core_bytes = _memory_field(
        "most memory for each core", "A job that asks for more gets more cores."
    )
    max_mem_per_node_bytes = _memory_field(
        "most memory on a node", "A job that asks for more is refused."
    )
    exclusive = models.BooleanField(default=False, help_text="Each job gets whole nodes.")
    hidden = models.BooleanField(
        default=False, help_text="It is left out of lists of queues, but can be used by its name."
    )
    unix_groups = models.JSONField(
        "Unix groups", default=list, blank=True, help_text='Such as ["physics", "staff"].'
    )
    users = models.ManyToManyField(
        settings.AUTH_USER_MODEL,
        blank=True,
        related_name="+",
        help_text="With any users, projects or Unix groups chosen, only their jobs are taken.",
    )
    projects = models.ManyToManyField(Project, blank=True, related_name="+")
    priority = models.IntegerField(default=0, help_text="Points added to its jobs' priority.")
    placement = models.CharField(
        max_length=8,
        default="pack",
        choices=[("pack", "pack: the fullest node"), ("spread", "spread: the least loaded node")],
    )
    urgent = models.BooleanField(default=False, help_text="The same as preemption tier 1.")
    preemption_tier = models.PositiveSmallIntegerField(
        default=0,
        validators=[MaxValueValidator(MAX_PREEMPTION_TIER)],
        help_text="Its jobs go before those of lower tiers, and preempt them.",
    )
    preemption = models.CharField(
        max_length=8,
        blank=True,
        choices=[(how, how) for how in ("suspend", "requeue", "cancel")],
        help_text="How its jobs give way to higher tiers and reservations. Empty: they do not.",
    )
    preemption_grace_seconds = models.PositiveBigIntegerField(
        "preemption grace", default=0, help_text="The notice that they get."
    )
    checkpoint = models.CharField(
        max_length=20,
        blank=True,
        validators=[check_method],
        help_text="For jobs that name no method: signal, signal:NAME or criu.",
    )
    checkpoint_interval_seconds = models.PositiveBigIntegerField(
        "checkpoint interval", null=True, blank=True, help_text="Empty: no periodic checkpoints."
    )
    billing = models.CharField(
        max_length=16,
        choices=BILLING_CHOICES,
        blank=True,
        help_text="What its jobs pay for. Empty: as the site has it, with the site's weights.",
    )
    billing_weights = billing_weights_field()
    enabled = models.BooleanField(default=True, help_text="Takes new jobs.")
    started = models.BooleanField(default=True, help_text="Starts the jobs that it has.")

    class Meta:
        ordering = ("id",)

    def __str__(self) -> str:
        return self.name

    @property
    def tier(self) -> int:
        """Its tier of preemption, whichever of the two settings gives it."""
        return self.preemption_tier or int(self.urgent)

    def clean(self) -> None:
        self.billing_weights = checked_weights(self.billing, self.billing_weights)
        minimum = self.min_walltime_seconds or 0
        maximum = self.max_walltime_seconds
        default = self.default_walltime_seconds
        if maximum is not None and maximum < max(minimum, 1):
            raise ValidationError({"max_walltime_seconds": "It is zero, or below the minimum."})
        if default is not None and not max(minimum, 1) <= default <= (maximum or default):
            raise ValidationError({"default_walltime_seconds": "It is outside the queue's limits."})
        most = min(
            filter(None, (self.max_mem_per_core_bytes, self.max_mem_per_node_bytes)), default=0
        )
        if 0 < most < (self.default_mem_per_core_bytes or 0):
            raise ValidationError({"default_mem_per_core_bytes": "It is above the queue's limit."})
        names = self.unix_groups = self.unix_groups or []
        if not (isinstance(names, list) and all(map(_is_group_name, names))):
            raise ValidationError({"unix_groups": 'Give a list, such as ["physics", "staff"].'})


class Route(models.Model):
    """One destination of a routing queue. A job goes to the first that admits it."""

    queue = models.ForeignKey(Queue, models.CASCADE, related_name="routes")
    destination = models.ForeignKey(Queue, models.PROTECT, related_name="+")
    position = models.PositiveIntegerField(default=0, help_text="Lower is tried first.")

    class Meta:
        ordering = ("position", "id")
        constraints = (models.UniqueConstraint(fields=("queue", "destination"), name="one_route"),)

    def __str__(self) -> str:
        return f"{self.queue} to {self.destination}"

    @classmethod
    def by_name(cls) -> dict[str, list[str]]:
        """Return the names of each routing queue's destinations, in order."""
        routes: dict[str, list[str]] = {}
        for queue, destination in cls.objects.values_list("queue__name", "destination__name"):
            routes.setdefault(queue, []).append(destination)
        return routes

    @staticmethod
    def refuse_loop(start: str, routes: Mapping[str, Collection[str]]) -> None:
        """Raise ValidationError if the routes lead from the queue `start` back to it."""
        paths = [[start]]
        seen = set()
        while paths:
            path = paths.pop()
            for destination in routes.get(path[-1], ()):
                if destination == start:
                    raise ValidationError(f"The routes form a loop: {' to '.join([*path, start])}.")
                if destination not in seen:
                    seen.add(destination)
                    paths.append([*path, destination])


class ParallelEnvironment(models.Model):
    """A rule for spreading a job's slots over nodes, which Grid Engine's `-pe` names."""

    name = models.CharField(max_length=64, unique=True, validators=[plain_name])
    rule = models.CharField(
        max_length=16,
        default="fill",
        validators=[
            RegexValidator(
                r"\A(fill|single|round_robin|[1-9][0-9]{0,5})\Z",
                "Use fill, single, round_robin, or the number of slots on each node.",
            )
        ],
        help_text="fill, single, round_robin, or the number of slots on each node.",
    )
    queues = models.ManyToManyField(Queue, blank=True, help_text="None chosen: all of them.")

    class Meta:
        ordering = ("id",)

    def __str__(self) -> str:
        return self.name
