"""The runs of tasks, what they used, and the events of a job's history."""

import copy
from collections import Counter
from datetime import datetime
from functools import cached_property

from django.db import models

from nodes.models import Node
from scheduling.core import charging, gpu_types
from scheduling.core.size import Size
from scheduling.dialects.base import NodeShare
from scheduling.models.fields import OsTextField
from scheduling.models.jobs import Job, Task


class Attempt(models.Model):
    """One run of a task: where it was placed, how it ended and what it used."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="attempts")
    task = models.ForeignKey(Task, models.CASCADE, related_name="attempts")
    node = models.ForeignKey(
        Node, models.SET_NULL, null=True, related_name="+", help_text="The first node."
    )
    queue = models.CharField(max_length=64)
    parallel_environment = models.CharField(max_length=64, blank=True)
    placement = models.JSONField(help_text="For each node: id, name, boot, chunks and amounts.")
    ncpus = models.PositiveIntegerField("cores")
    mem_bytes = models.PositiveBigIntegerField("memory")
    ngpus = models.PositiveIntegerField("GPUs")
    charge_factor = models.FloatField(default=1, db_default=1, help_text="That of its QOS.")
    billing = models.FloatField(
        null=True, help_text="The cores that it pays for. Empty: those that it has."
    )
    epoch = models.PositiveBigIntegerField()
    reservation = models.PositiveBigIntegerField(null=True, help_text="Its number.")

    walltime_seconds = models.PositiveBigIntegerField(
        null=True, help_text="The job's, or less if its reservation ends sooner."
    )
    preempt_at = models.DateTimeField(null=True)
    preempt_how = models.CharField(max_length=8, blank=True)
    preempted = models.BooleanField(default=False, help_text="Suspended, and without its cores.")
    displaced = models.BooleanField(
        default=False, db_default=False, help_text="Suspended for a workstation's owner."
    )
    suspended_by = models.CharField(
        max_length=8, blank=True, default="", db_default="", help_text="`owner` or `admin`."
    )
    unconfirmed = models.BooleanField(
        default=False, db_default=False, help_text="It was ended without word from a node."
    )
    checkpoints = models.PositiveIntegerField(default=0, db_default=0)
    checkpointed_at = models.DateTimeField(null=True)
    stop_cause = models.CharField(max_length=16, blank=True)
    stop_asked_at = models.DateTimeField(null=True)
    dispatched_at = models.DateTimeField()
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    cause = models.CharField(max_length=16, blank=True)
    exit_code = models.IntegerField(null=True)
    signal = models.IntegerField(null=True)
    stdout = OsTextField(default="")
    stderr = OsTextField(default="")
    output_host = models.CharField(
        max_length=255, blank=True, help_text="Where those two were copied to, if they were."
    )

    running_seconds = models.FloatField(default=0, help_text="The time that is charged.")
    cpu_seconds = models.FloatField(default=0)
    peak_mem_bytes = models.PositiveBigIntegerField(default=0)
    peak_vmem_bytes = models.PositiveBigIntegerField(default=0)
    script_peak_mem_bytes = models.PositiveBigIntegerField(
        null=True, help_text="Of what ran outside its steps, if it had any."
    )
    measured_at = models.DateTimeField(null=True)

    charged_until = models.DateTimeField(
        null=True, help_text="The last midnight at which it was charged while it ran."
    )
    charged_so_far = models.PositiveBigIntegerField(
        default=0, db_default=0, help_text="Its seconds until then."
    )
    lost_by_site = models.BooleanField(
        default=False, db_default=False, help_text="What no checkpoint saved of it is refunded."
    )

    class Meta:
        indexes = (
            models.Index(fields=("job",), name="attempt_open", condition=models.Q(ended_at=None)),
            models.Index(
                fields=("ended_at",),
                name="attempt_mishap",
                condition=models.Q(cause="lost") | models.Q(cause="node"),
            ),
            models.Index(
                fields=("reservation",),
                name="attempt_reserved",
                condition=models.Q(reservation__isnull=False),
            ),
            models.Index(
                fields=("job",), name="attempt_unconfirmed", condition=models.Q(unconfirmed=True)
            ),
        )

    def __str__(self) -> str:
        return f"attempt {self.pk} of job {self.job_id}"

    @property
    def shares(self) -> list[NodeShare]:
        """What the attempt holds on each of its nodes."""
        shares = []
        for part in self.placement:
            mem_bytes = part["amounts"].get("mem", 0)
            ngpus = part["amounts"].get("gpus", 0)
            shares.append(NodeShare(part["name"], part["cores"], mem_bytes, ngpus, part["chunks"]))
        return shares

    def gpu_types_on(self, position: int) -> list[str]:
        """Return the type of each of its GPUs on a node, in the order in which the job has them."""
        amounts = self.placement[position]["amounts"]
        typed = sorted(Counter(gpu_types.by_type(amounts)).elements())
        return typed or [gpu_types.ANY] * amounts.get("gpus", 0)

    @property
    def gpus_by_type(self) -> dict[str, int]:
        """How many GPUs of each type it holds on all of its nodes. Some may have no type."""
        parts = (Counter(gpu_types.by_type(part["amounts"])) for part in self.placement)
        return dict(sorted(sum(parts, Counter[str]()).items()))

    @cached_property
    def request(self) -> Job:
        """The job with the resources that it asked for when this run began. Never save it."""
        job = self.job
        earlier = job.spec.earlier if self.pk else []
        spec = next((spec for last_attempt_id, spec in earlier if self.pk <= last_attempt_id), None)
        if spec or job.array:
            job = copy.copy(job)
            if spec:
                job.set_spec(spec)
            job.walltime_seconds = self.walltime_seconds
        return job

    def accounts_for(self, task: Task) -> bool:
        """Return whether this is the task's open attempt, or one whose end matches the task's.

        Of a finished task's attempts, the last that matches is the one that ended it. The time
        alone is not enough, since one pass can end a run and then cancel the task that it requeued.
        """
        if self.ended_at != task.ended_at:
            return False
        return not self.ended_at or self.cause == task.cause or self.stop_cause == "cancelled"

    @property
    def node_ids(self) -> list[int]:
        return [part["node"] for part in self.placement]

    @property
    def node_names(self) -> list[str]:
        return [part["name"] for part in self.placement]

    @property
    def node_name(self) -> str:
        """The name of the first node, which runs the script."""
        return str(self.placement[0]["name"])

    @property
    def is_suspended_by_choice(self) -> bool:
        """Whether only the owner keeps it suspended, so that its walltime and charge run on."""
        return self.suspended_by == "owner" and not (self.preempted or self.displaced)

    def elapsed_seconds(self, now: datetime, suspended: bool = False) -> float:
        """Return the time that counts as walltime and is charged, carried forward to `now`."""
        is_stopped = suspended and not self.is_suspended_by_choice
        if self.ended_at or is_stopped or not self.started_at or not self.measured_at:
            return self.running_seconds
        return self.running_seconds + max((now - self.measured_at).total_seconds(), 0)

    @property
    def exit_status(self) -> int | None:
        """The status as a shell reports it. A kill for memory always gives 137."""
        if self.cause == "memory":
            return 137
        return 128 + self.signal if self.signal else self.exit_code

    @property
    def size(self) -> Size:
        """What it was granted on all of its nodes."""
        return Size(self.ncpus, self.mem_bytes, self.ngpus)

    @property
    def rate(self) -> charging.Rate:
        """What a second of it costs, as was decided at its start."""
        cores = self.ncpus if self.billing is None else self.billing
        return charging.Rate(cores, self.ngpus).times(self.charge_factor)

    @property
    def charged_seconds(self) -> int:
        """The running time in whole seconds, so that every report gives the same totals."""
        return int(self.running_seconds)

    @property
    def saved_seconds(self) -> int:
        """The charged seconds that lie before the attempt's last checkpoint."""
        if not (self.started_at and self.checkpointed_at):
            return 0
        seconds = int((self.checkpointed_at - self.started_at).total_seconds())
        return min(seconds, self.charged_seconds)

    @property
    def cpu_percent(self) -> int:
        """The average CPU use, where 100 is one busy core."""
        return round(100 * self.cpu_seconds / max(self.running_seconds, 1))


class Samples(models.Model):
    """What an attempt used over time. scheduling/accounting/usage_samples.py gives the format."""

    attempt = models.OneToOneField(Attempt, models.CASCADE, primary_key=True, related_name="+")
    points = models.BinaryField()

    class Meta:
        verbose_name_plural = "samples"

    def __str__(self) -> str:
        return f"samples of attempt {self.attempt_id}"


class Event(models.Model):
    """One entry in a job's history. Entries are never changed."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="events")
    indices = models.TextField(blank=True, help_text="Empty if it is about the whole job.")
    attempt = models.ForeignKey(
        Attempt, models.CASCADE, null=True, db_index=False, related_name="+"
    )
    at = models.DateTimeField()
    kind = models.CharField(max_length=16)
    actor = models.CharField(max_length=400, blank=True, help_text="user@host; empty for Fairway.")
    text = models.TextField()

    class Meta:
        ordering = ("id",)

    def __str__(self) -> str:
        return self.text
