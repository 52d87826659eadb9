"""The serializers and fields that several modules of the API share.

To add a job's attribute to the API's job list, add it to `JobSummarySerializer`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from rest_framework import serializers

from scheduling import privacy
from scheduling.config import cluster_config
from scheduling.core import units
from scheduling.core.errors import did_you_mean, excerpt, printable
from scheduling.dialects.job_fields import FIELDS, Field, Kind
from scheduling.lifecycle.job_request import JobRequest
from scheduling.models import Job
from scheduling.reports import estimates

Instance = TypeVar("Instance")

# The order in which the API's documentation lists a job's fields. Any others follow these.
_DOCUMENTED_ORDER = (
    *("script", "workdir", "name", "project", "queue", "cores", "tasks", "nodes", "gpus"),
    *("gpu_type", "qos"),
    *("memory", "walltime", "mail", "mail_to", "requirements", "reservation", "array"),
    *("dependencies", "checkpoint", "checkpoint_every", "harvest", "container"),
    *("arguments", "hold"),
)


# Its docstring is published as the description of each of its subclasses.
class StrictSerializer(serializers.Serializer[Instance]):
    """It refuses a key that it does not know, where a slip would change what is asked for."""

    subject: str  # Completes "This is not a field of ...".

    def to_internal_value(self, data: Any) -> Any:
        unknown = data.keys() - self.fields.keys() if isinstance(data, dict) else set()
        if unknown:
            key = unknown.pop()
            message = f"This is not a field of {self.subject}{did_you_mean(key, self.fields)}"
            raise serializers.ValidationError({printable(excerpt(key)): [message]})
        return super().to_internal_value(data)


class ParsedField(serializers.CharField):
    """A text field whose value is the result of a parser, which raises ValueError."""

    def __init__(
        self, parse: Callable[[str], Any], help_text: str | None = None, required: bool = False
    ) -> None:
        super().__init__(required=required, max_length=4000, help_text=help_text)
        self.parse = parse

    def run_validation(self, data: Any = serializers.empty) -> Any:
        try:
            return self.parse(super().run_validation(data))
        except ValueError as error:
            raise serializers.ValidationError(str(error)) from None


class ListInput(serializers.ListField):
    """A list that is refused for its length, or for its first bad item, before the rest is read.

    DRF's own keeps an error for every item, which takes several hundred times the request's size.
    """

    def run_child_validation(self, data: Any) -> list[Any]:
        if self.max_length is not None and len(data) > self.max_length:
            self.fail("max_length", max_length=self.max_length)
        items = []
        for position, item in enumerate(data):
            try:
                items.append(self.child.run_validation(item))
            except serializers.ValidationError as error:
                raise serializers.ValidationError({str(position): error.detail}) from None
        return items


def serializer_field(field: Field) -> "serializers.Field[Any, Any, Any, Any]":
    """Return the API's form of an entry in the table of job fields."""
    match field.kind:
        case Kind.TEXT | Kind.MENU:
            return ParsedField(field.parse, field.api_help)
        case Kind.COUNT:
            return serializers.IntegerField(
                required=False,
                min_value=field.min_count,
                max_value=units.MAX_COUNT,
                help_text=field.api_help,
            )
        case Kind.FLAG:
            return serializers.BooleanField(required=False, help_text=field.api_help)
        case Kind.MAIL_EVENTS:
            return serializers.RegexField(
                r"\A[abe]{1,3}\Z",
                required=False,
                error_messages={"invalid": "give letters from abe, such as ae"},
            )


# A job to submit: a script, and the fields of dialects/job_fields.py.
class NewJobSerializer(StrictSerializer[JobRequest]):
    subject = "a job"
    script = serializers.CharField(trim_whitespace=False)
    workdir = serializers.CharField(required=False, allow_blank=True, max_length=4000)
    arguments = ListInput(
        child=serializers.CharField(allow_blank=True, trim_whitespace=False), required=False
    )

    def get_fields(self) -> dict[str, Any]:
        fields = super().get_fields()
        fields |= {name: serializer_field(field) for name, field in FIELDS.items()}
        return {name: fields[name] for name in _DOCUMENTED_ORDER} | fields

    def to_internal_value(self, data: Any) -> Any:
        self._given = data if isinstance(data, dict) else {}
        return super().to_internal_value(data)

    @property
    def _writable_fields(self) -> list[Any]:
        """Validate only the fields that were sent, overriding a private property of DRF.

        Skipping each absent field in DRF's usual way takes an eighth of a long list's time.
        """
        return [
            field for name, field in self.fields.items() if field.required or name in self._given
        ]


def start_estimate_data(expected: estimates.StartEstimate) -> dict[str, Any]:
    """Return the API's fields for a job's start estimate."""
    return {
        "expected_start": expected.start,
        "protected": expected.protected,
        "advice": expected.advice,
    }


# What any user may see of a job.
class JobSummarySerializer(serializers.ModelSerializer[Job]):
    # These three are filled in below, and declared for the schema.
    expected_start = serializers.DateTimeField(read_only=True, allow_null=True)
    protected = serializers.BooleanField(read_only=True, default=False)
    advice = serializers.CharField(read_only=True, default="")
    reason = serializers.SerializerMethodField()
    exit_status = serializers.SerializerMethodField()
    user = serializers.CharField(source="owner.username")
    project = serializers.CharField(source="project.name")
    queue = serializers.CharField(source="queue.name")
    components = serializers.SerializerMethodField(
        help_text="If it is part of a heterogeneous job, the ids of all the components."
    )

    class Meta:
        model = Job
        fields = (
            *("id", "name", "state", "reason", "exit_status", "user", "project", "queue", "qos"),
            *("dialect", "ncpus", "mem_bytes", "ngpus", "walltime_seconds", "array", "task_count"),
            *("completed_count", "failed_count", "cancelled_count", "components"),
            *("submitted_at", "started_at", "ended_at"),
            *("expected_start", "protected", "advice"),
        )

    def to_representation(self, job: Job) -> dict[str, Any]:
        expected = estimates.StartEstimate()
        if job.state == "queued":
            if "estimator" not in self.context:  # One estimator serves a whole list.
                self.context["estimator"] = estimates.StartEstimator(cluster_config.current())  # type: ignore[index]
            expected = self.context["estimator"].estimate(job)
        return super().to_representation(job) | start_estimate_data(expected)

    def get_reason(self, job: Job) -> str:
        return privacy.visible_reason(self.context["request"].user, job)

    def get_components(self, job: Job) -> list[int]:
        return list(job.component_ids) if job.het_size else []

    def get_exit_status(self, job: Job) -> int | None:
        return job.exit_status if job.ended_at else None
