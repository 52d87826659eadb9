"""The portal's own models: what monitoring shares among controllers, and the rehearsal flag."""

from django.db import models


class ProcessFault(models.Model):
    """A process of a controller that is failing now. See monitoring/controllers.py."""

    controller = models.TextField()
    part = models.TextField()
    condition = models.TextField()
    error = models.TextField()
    message = models.TextField()
    seen_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"{self.controller}: {self.part} {self.condition}"


class Rehearsal(models.Model):
    """A flag: the table has a row if this database was made by `fairway restore --rehearsal`."""

    restored_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"rehearsal of {self.restored_at:%Y-%m-%d}"


class LockBucket(models.Model):
    """One bar of a histogram of the scheduler lock. See monitoring/lock_monitor.py."""

    kind = models.TextField(help_text="hold or wait.")
    operation = models.TextField()
    position = models.PositiveSmallIntegerField(help_text="Among the histogram's upper bounds.")
    count = models.BigIntegerField(default=0)
    seconds = models.FloatField(default=0)

    class Meta:
        constraints = (
            models.UniqueConstraint(fields=("kind", "operation", "position"), name="lock_bucket"),
        )

    def __str__(self) -> str:
        return f"{self.kind}s of {self.operation}"


class LongHold(models.Model):
    """A recent long hold of the scheduler lock. See monitoring/lock_monitor.py."""

    seconds = models.FloatField()
    operation = models.TextField()
    step = models.TextField()
    user = models.TextField()
    jobs = models.TextField()
    published_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"{self.operation}: {self.seconds:.2f} s"
