"""Jobs, their scripts and their tasks. attempts.py has their runs.

A job is what was submitted, a task is one index of it, and an attempt is one run of a task. Only
lifecycle/ writes these tables, except for the finished jobs that importing/ adds.
"""

import json
from datetime import datetime
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.contrib.auth.models import User
from django.db import models

from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.core.states import FINISHED, JOB_STATES, State
from scheduling.indices import IndexSet
from scheduling.models.fields import IndexSetField, OsTextField
from scheduling.models.projects import Project
from scheduling.models.queues import Queue

if TYPE_CHECKING:
    from pydantic import TypeAdapter

    from scheduling.models.attempts import Attempt


@cache
def spec_adapter() -> "TypeAdapter[JobSpec]":
    """Return the converter between a `JobSpec` and plain data.

    It is built on first use, because that is slow and most commands read no job.
    """
    from pydantic import TypeAdapter

    return TypeAdapter(JobSpec)


# The `JobSpec` fields that differ from job to job and have no bearing on where a job can run.
# `Job.shape` leaves them out, so that similar jobs share one parsed spec and are matched against
# the nodes only once. The planner gets the project, walltime, array and start time from the job's
# columns. A new field that is not listed here is safe, but makes scheduling slower if its value
# varies. A field that is listed here has its default value in every shape.
_FIELDS_IGNORED_BY_PLANNER = frozenset(
    {"name", "project", "labels", "walltime_seconds", "array", "array_as_given", "array_limit"}
    | {"not_before", "submit_dir", "submit_host", "command", "workdir", "interpreter", "stdin"}
    | {"stdout", "stderr", "staging", "mail_events", "mail_to", "earlier"}
    | {"group", "group_is_required", "submit_gid", "submit_limits", "step_defaults"}
    | {"container", "container_is_for_steps"}
)


@lru_cache(maxsize=4096)
def _parse_shape(text: str) -> JobSpec:
    return spec_adapter().validate_python(json.loads(text))


def age_at(now: datetime, age_seconds: float, ageing_since: datetime | None) -> float:
    """Return a job's age from its two stored columns: see `Job.age`."""
    return age_seconds + max((now - (ageing_since or now)).total_seconds(), 0)


class Job(models.Model):
    """A submitted job or array. Its request is `spec`, and its state follows from its tasks."""

    id = models.PositiveBigIntegerField(primary_key=True)
    owner = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, related_name="jobs", db_index=False
    )
    account = models.CharField(max_length=64)
    project = models.ForeignKey(Project, models.PROTECT, related_name="jobs", db_index=False)
    queue = models.ForeignKey(Queue, models.PROTECT, related_name="jobs", db_index=False)
    submit_key = models.CharField(max_length=100, blank=True)
    spec_json = models.TextField()

    # Copied from the spec, for lists and searches.
    name = models.CharField(max_length=255)
    dialect = models.CharField(max_length=8)
    qos = models.CharField("QOS", max_length=64, blank=True, default="", db_default="")
    array = models.TextField(blank=True)
    array_limit = models.PositiveIntegerField(null=True)
    task_count = models.PositiveIntegerField()
    ncpus = models.PositiveIntegerField("cores")
    mem_bytes = models.PositiveBigIntegerField("memory")
    ngpus = models.PositiveIntegerField("GPUs")
    node_count = models.PositiveIntegerField()
    walltime_seconds = models.PositiveBigIntegerField("walltime", null=True)
    not_before = models.DateTimeField(null=True)
    queue_choices = models.TextField(
        blank=True, default="", db_default="", help_text="With commas, if it names several queues."
    )

    # The components of a heterogeneous job are jobs with consecutive ids: see lifecycle/hetjobs.py.
    het_size = models.PositiveSmallIntegerField(
        default=0, db_default=0, help_text="How many components there are, or 0."
    )
    het_offset = models.PositiveSmallIntegerField(default=0, db_default=0)

    # By these the loop sees whether it must read the job's dependencies again.
    dependency_count = models.PositiveIntegerField(default=0, db_default=0)
    dependency_version = models.PositiveIntegerField(
        default=0, db_default=0, help_text="How often they have been replaced."
    )

    # Derived from the tasks.
    state = models.CharField(max_length=16, choices=[(state, state) for state in JOB_STATES])
    reason = models.TextField(blank=True)
    exit_status = models.IntegerField(null=True)
    completed_count = models.PositiveIntegerField(default=0)
    failed_count = models.PositiveIntegerField(default=0)
    cancelled_count = models.PositiveIntegerField(default=0)
    aborted_count = models.PositiveIntegerField(default=0, help_text="Ended by the system.")
    core_seconds = models.PositiveBigIntegerField(default=0, help_text="Its attempts' charges.")
    idle_core_seconds = models.PositiveBigIntegerField(
        default=0, help_text="Of those, what it did not use."
    )
    submitted_at = models.DateTimeField()
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)

    # A job's age, which raises its priority, counts only the time in which it could have started.
    age_seconds = models.FloatField(default=0, db_default=0, help_text="Before `ageing_since`.")
    ageing_since = models.DateTimeField(null=True, help_text="Empty while it could not start.")

    # Why the planner has not started its queued tasks.
    wait_code = models.CharField(max_length=32, blank=True)
    wait_reason = models.TextField(blank=True)

    live_tasks: list["Task"]  # Its unfinished tasks, once lifecycle.loading has read them.
    # Set if `live_tasks` has only some rows of an array: see `loading.with_some_tasks`.
    is_partly_loaded = False
    unloaded_active_tasks = 0
    has_new_spec = False  # `set_spec` has been called since it was read.
    spec_error: Exception | None = None  # Set if `spec` or `shape` could not be parsed.

    class Meta:
        constraints = (
            models.UniqueConstraint(
                fields=("owner", "submit_key"), condition=~models.Q(submit_key=""), name="one_key"
            ),
        )
        indexes = (
            models.Index(fields=("id",), name="job_live", condition=models.Q(ended_at=None)),
            models.Index(
                fields=("account",), name="job_live_of", condition=models.Q(ended_at=None)
            ),
            models.Index(
                fields=("owner", "name", "id"),
                name="job_live_by_name",
                condition=models.Q(ended_at=None),
            ),
            models.Index(
                fields=("ended_at",), name="job_ended", condition=models.Q(ended_at__isnull=False)
            ),
            # For lists, newest first. On PostgreSQL, migration 0014 adds one for parts of names.
            models.Index(fields=("owner", "id"), name="job_by_owner"),
            models.Index(fields=("project", "id"), name="job_by_project"),
            models.Index(fields=("queue", "id"), name="job_by_queue"),
            models.Index(fields=("state", "id"), name="job_by_state"),
            models.Index(fields=("id", "submitted_at"), name="job_submitted"),
            models.Index(
                fields=("project", "idle_core_seconds"),
                name="job_idle",
                condition=models.Q(idle_core_seconds__gt=0),
            ),
        )

    def __str__(self) -> str:
        return f"{self.id} {self.name}"

    def get_absolute_url(self) -> str:
        return f"/jobs/{self.id}/"

    @cached_property
    def spec(self) -> JobSpec:
        """The job's request. Change it through `set_spec`."""
        try:
            return spec_adapter().validate_python(json.loads(self.spec_json))
        except ValueError as error:
            return self._placeholder_spec(error)

    @cached_property
    def shape(self) -> JobSpec:
        """The spec without `_FIELDS_IGNORED_BY_PLANNER`. Similar jobs share it: never change it."""
        try:
            fields = dict(json.loads(self.spec_json))
            for name in _FIELDS_IGNORED_BY_PLANNER.intersection(fields):
                del fields[name]
            return _parse_shape(json.dumps(fields))
        except (ValueError, TypeError) as error:
            return self._placeholder_spec(error)

    def _placeholder_spec(self, error: Exception) -> JobSpec:
        """Return just enough to list and cancel a job whose spec is damaged. It fits no queue."""
        self.spec_error = error
        chunks = [Chunk(ncpus=self.ncpus or 1)]
        return JobSpec(self.dialect or "slurm", name=self.name, array=self.array, chunks=chunks)

    def set_spec(self, spec: JobSpec) -> None:
        """Store a spec, and update the columns that are copied from it."""
        self.__dict__.pop("shape", None)
        self.has_new_spec = True
        self.spec = spec
        self.spec_json = json.dumps(spec_adapter().dump_python(spec, exclude_defaults=True))
        self.name = spec.name
        self.dialect = spec.dialect
        self.qos = spec.qos
        self.array = spec.array
        self.array_limit = spec.array_limit
        self.task_count = len(spec.indices)
        self.ncpus = spec.total_cpus
        self.mem_bytes = spec.total_mem_bytes
        self.ngpus = spec.total_gpus
        self.node_count = spec.node_count
        self.walltime_seconds = spec.walltime_seconds or None
        queue_names = dict.fromkeys(entry.partition("@")[0] for entry in spec.queues)
        self.queue_choices = ",".join(queue_names) if len(queue_names) > 1 else ""

    def copy_row_from(self, other: "Job") -> None:
        """Take over the stored values of a newer copy of this job."""
        if other.spec_json != self.spec_json:
            for name in ("spec", "shape", "spec_error"):
                vars(self).pop(name, None)
        for field in self._meta.concrete_fields:
            setattr(self, field.attname, getattr(other, field.attname))

    @property
    def leader_id(self) -> int:
        """The id of the first component of a heterogeneous job. Any other job is its own leader."""
        return self.id - self.het_offset

    @property
    def component_ids(self) -> range:
        """The ids of all the components of a heterogeneous job, or else just the job's own."""
        return range(self.leader_id, self.leader_id + (self.het_size or 1))

    @property
    def slurm_id(self) -> str:
        """The id as Slurm writes it, which is such as `12+1` for a component."""
        return f"{self.leader_id}+{self.het_offset}" if self.het_size else str(self.id)

    @property
    def why(self) -> str:
        """The reason why the job waits, or why it did not complete."""
        return self.reason or (self.wait_reason if self.state == "queued" else "")

    def age(self, now: datetime) -> float:
        """Return the seconds for which the job has waited while it could have started."""
        return age_at(now, self.age_seconds, self.ageing_since)

    @property
    def finished_count(self) -> int:
        return self.completed_count + self.failed_count + self.cancelled_count

    def is_open_to(self, user: User) -> bool:
        """Return whether the user may control the job and see its script, variables and output."""
        return user.is_superuser or user.pk == self.owner_id


class Payload(models.Model):
    """A job's script, arguments and environment.

    They are apart from the job because only a start needs them, and only the owner and admins may
    see them.
    """

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="payload")
    script = OsTextField()
    launch_json = models.TextField()
    erased_at = models.DateTimeField(null=True, help_text="See lifecycle/environments.py.")

    class Meta:
        indexes = (
            models.Index(fields=("job",), name="payload_kept", condition=models.Q(erased_at=None)),
        )

    def __str__(self) -> str:
        return f"script of job {self.job_id}"

    @cached_property
    def launch(self) -> dict[str, Any]:
        """The parsed `launch_json`, as `read_launch` describes it."""
        return read_launch(self.launch_json)


def read_launch(text: str) -> dict[str, Any]:
    """Parse a payload's JSON into `arguments`, `environment` and `named`.

    `named` has the variables that were passed by name, which override all others. If the text
    cannot be read, all three are empty and `damaged` gives the error, so that the job can still be
    listed.
    """
    try:
        launch = {"named": {}} | json.loads(text)
        parts = {name: dict(launch[name]) for name in ("environment", "named")}
        return dict(launch | parts | {"arguments": list(launch["arguments"])})
    except (ValueError, TypeError, KeyError) as error:
        return {"arguments": [], "environment": {}, "named": {}, "damaged": repr(error)[:100]}


class Task(models.Model):
    """One or more indices of a job. Indices that share a state share a row until one starts."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="tasks", db_index=False)
    indices = IndexSetField()
    first_index = models.PositiveIntegerField()
    last_index = models.PositiveIntegerField(null=True, help_text="Empty if it has one index.")
    number = models.PositiveBigIntegerField(null=True, help_text="A Slurm task's own job id.")
    state = models.CharField(max_length=16, choices=[(state.value, state.value) for state in State])
    holds = models.CharField(max_length=3, blank=True, help_text="u by the user, s by an admin.")
    blocked = models.BooleanField(default=False, help_text="A dependency is not met.")
    runs = models.PositiveIntegerField(default=0)
    cause = models.CharField(max_length=16, blank=True)
    message = models.TextField(blank=True)
    ended_at = models.DateTimeField(null=True)
    checkpoint = models.TextField(default="", db_default="", help_text="Its latest, as a path.")
    freed_at = models.DateTimeField(null=True, help_text="From a hold or a dependency.")
    migration_constraint = models.JSONField(null=True, help_text="See lifecycle/migration.py.")
    failed_launches = models.JSONField(null=True, help_text="See lifecycle/launch_failures.py.")
    balanced = models.BooleanField(
        default=False, db_default=False, help_text="It has been moved off an overloaded node."
    )

    # Its open attempt or, in a listing, the attempt that it ended with.
    attempt: "Attempt | None" = None

    class Meta:
        indexes = (
            models.Index(
                fields=("job", "state", "first_index"),
                name="task_live_by_state",
                condition=models.Q(ended_at=None),
            ),
            models.Index(
                fields=("job", "last_index"),
                name="task_shared",
                condition=models.Q(last_index__isnull=False),
            ),
            models.Index(fields=("number",), name="task_number", condition=~models.Q(number=None)),
            models.Index(fields=("job", "first_index"), name="task_by_index"),
        )

    def __str__(self) -> str:
        return f"{self.job_id}[{self.indices}]"

    def set_indices(self, indices: IndexSet) -> None:
        """Store the row's indices, and the two columns by which it is found."""
        self.indices = indices
        self.first_index = indices.first
        self.last_index = indices.last if indices.last > indices.first else None

    @property
    def is_finished(self) -> bool:
        return self.state in FINISHED

    @property
    def index(self) -> int | None:
        """The first of the task's indices, or None if the job is not an array."""
        return self.first_index if self.job.array else None

    @property
    def request(self) -> Job:
        """The job with the resources that this task asks for, or asked for when it started."""
        return self.attempt.request if self.attempt else self.job
