"""The portal's own models: the failures of controllers' processes, and the rehearsal flag."""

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
