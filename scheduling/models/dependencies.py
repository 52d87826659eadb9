"""What jobs wait for. lifecycle/dependency_rules.py has the rules."""

from django.db import models

from scheduling.indices import IndexSet
from scheduling.models.fields import IndexSetField
from scheduling.models.jobs import Job


class Dependency(models.Model):
    """One condition that `job` waits for. lifecycle/dependency_rules.py gives the rules."""

    # PostgreSQL would check each row's keys in turn, which costs more than storing the row.
    job = models.ForeignKey(
        Job, models.CASCADE, related_name="dependencies", db_index=False, db_constraint=False
    )
    kind = models.CharField(max_length=16)
    target = models.ForeignKey(
        Job, models.CASCADE, null=True, related_name="dependents", db_constraint=False
    )
    task_by_task = models.BooleanField(default=False)
    alternative = models.BooleanField(default=False)
    needs_run = models.BooleanField(default=False)
    mirrored = models.BooleanField(default=False, help_text="The target asked for it.")
    count = models.PositiveBigIntegerField(default=0)
    awaited = IndexSetField(default=IndexSet, help_text="The target's tasks that it is about.")
    unsettled = IndexSetField(default=IndexSet, help_text="Those whose outcome is not yet known.")
    contrary = IndexSetField(default=IndexSet, help_text="Those whose outcome went against it.")

    class Meta:
        verbose_name_plural = "dependencies"
        indexes = (models.Index(fields=("job", "id"), name="dependency_by_job"),)

    def __str__(self) -> str:
        if self.kind == "singleton":
            return self.kind
        return f"{self.kind}:{self.target_id or self.count}"


class EarlierEnd(models.Model):
    """How some tasks had ended before they were requeued.

    The loop may record an end in a job's dependents some time later. This keeps the end for those
    that were waiting when it happened.
    """

    job = models.ForeignKey(Job, models.CASCADE, related_name="+")
    indices = IndexSetField()
    state = models.CharField(max_length=16)
    last_dependency_id = models.PositiveBigIntegerField(help_text="Later ones do not see it.")

    def __str__(self) -> str:
        return f"{self.job_id}[{self.indices}] was {self.state}"
