"""The steps that srun has run in an attempt."""

from datetime import datetime

from django.db import models

from scheduling.dialects import hostlist
from scheduling.indices import IndexSet
from scheduling.models.attempts import Attempt


class Step(models.Model):
    """One run of srun. The job's own processes report it, so nothing is charged by it."""

    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="steps", db_index=False)
    number = models.PositiveIntegerField()
    name = models.CharField(max_length=64)
    nodes = models.TextField(help_text="Positions among the attempt's nodes, such as 0-3,6.")
    ntasks = models.PositiveIntegerField("tasks")
    ncpus = models.PositiveIntegerField("cores")
    ngpus = models.PositiveIntegerField("GPUs")
    mem_bytes = models.PositiveBigIntegerField("memory")
    time_limit_seconds = models.PositiveBigIntegerField(null=True)

    started_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True, help_text="Also empty if its node was lost.")
    cause = models.CharField(max_length=16, blank=True)
    exit_code = models.PositiveSmallIntegerField(default=0)
    signal = models.PositiveSmallIntegerField(default=0)

    cpu_seconds = models.FloatField(default=0)
    min_cpu_seconds = models.FloatField(default=0, help_text="Of any one task.")
    max_rss_bytes = models.PositiveBigIntegerField(default=0, help_text="Of any one task.")
    max_rss_rank = models.PositiveIntegerField(default=0)
    max_rss_node = models.PositiveIntegerField(default=0, help_text="A position, as in `nodes`.")
    total_rss_bytes = models.PositiveBigIntegerField(default=0, help_text="The tasks' peaks.")
    max_vmem_bytes = models.PositiveBigIntegerField(default=0)
    total_vmem_bytes = models.PositiveBigIntegerField(default=0)

    class Meta:
        constraints = (models.UniqueConstraint(fields=("attempt", "number"), name="step_number"),)

    def __str__(self) -> str:
        return f"step {self.number} of attempt {self.attempt_id}"

    @property
    def node_names(self) -> list[str]:
        placement = self.attempt.placement
        return [placement[position]["name"] for position in IndexSet.parse(self.nodes)]

    @property
    def node_list(self) -> str:
        return hostlist.fold(self.node_names)

    @property
    def end(self) -> datetime | None:
        """When the step ended, or else when its attempt did."""
        return self.ended_at or (
            self.attempt.ended_at and max(self.attempt.ended_at, self.started_at)
        )

    @property
    def state(self) -> str:
        """`running`, `completed`, `failed`, `cancelled`, `timeout`, `out of memory` or `lost`."""
        if not self.ended_at:
            return "lost" if self.attempt.ended_at else "running"
        if self.cause == "exit" and not self.exit_code:
            return "completed"
        return _STATES.get(self.cause, "cancelled")

    @property
    def exit_status(self) -> int | None:
        """The status that srun exited with."""
        if not self.ended_at:
            return None
        return 128 + self.signal if self.signal else self.exit_code

    def elapsed_seconds(self, now: datetime) -> float:
        return max(((self.end or now) - self.started_at).total_seconds(), 0)


# Any other cause is a signal, or a reason for which the whole job was stopped.
_STATES = {
    "exit": "failed",
    "launch": "failed",
    "limit": "timeout",
    "memory": "out of memory",
    "lost": "lost",
}
