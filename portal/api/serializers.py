from collections.abc import Callable
from typing import Any, TypeVar

from rest_framework import serializers

from scheduling import privacy
from scheduling.config import cluster_config
from scheduling.core import requirements, units
from scheduling.core.errors import excerpt, printable, suggestion
from scheduling.dialects import checkpointing, values
from scheduling.dialects.script_editing import fields as forms
from scheduling.lifecycle.job_request import JobRequest
from scheduling.models import Job
from scheduling.reports import estimates

Instance = TypeVar("Instance")


class Strict(serializers.Serializer[Instance]):
    """It refuses a key that it does not know, where a slip would change what is asked for."""

    subject: str

    def to_internal_value(self, data: Any) -> Any:
        for key in data.keys() - self.fields.keys() if isinstance(data, dict) else ():
            message = f"This is not a field of {self.subject}{suggestion(key, self.fields)}"
            raise serializers.ValidationError({printable(excerpt(key)): [message]})
        return super().to_internal_value(data)


class Parsed(serializers.CharField):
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


def _count(least: int, help_text: str) -> serializers.IntegerField:
    return serializers.IntegerField(
        required=False, min_value=least, max_value=units.MAX_COUNT, help_text=help_text
    )


class NewJob(Strict[JobRequest]):
    subject = "a job"
    script = serializers.CharField(trim_whitespace=False)
    workdir = serializers.CharField(required=False, allow_blank=True, max_length=4000)
    name = Parsed(values.file_safe_name)
    project = Parsed(values.word)
    queue = Parsed(values.word)
    cores = _count(1, "With `tasks` or `nodes`, for each task.")
    tasks = _count(1, "Processes of a parallel job, in all.")
    nodes = _count(1, "To spread the tasks over.")
    gpus = _count(0, "In all.")
    memory = Parsed(forms.memory)
    walltime = Parsed(forms.duration)
    mail = serializers.RegexField(
        r"\A[abe]{1,3}\Z",
        required=False,
        error_messages={"invalid": "give letters from abe, such as ae"},
    )
    mail_to = Parsed(values.addresses)
    requirements = Parsed(requirements.checked)
    reservation = Parsed(values.word)
    array = Parsed(forms.array, "Such as 1-100, or 1-100%10 for ten at a time.")
    dependencies = Parsed(forms.dependencies, "Such as afterok:12:13,afterany:14.")
    checkpoint = Parsed(checkpointing.method, "signal, signal:NAME, criu or none.")
    checkpoint_every = Parsed(forms.duration)
    harvest = serializers.BooleanField(required=False)
    arguments = serializers.ListField(
        child=serializers.CharField(allow_blank=True, trim_whitespace=False), required=False
    )
    hold = serializers.BooleanField(required=False)

    def to_internal_value(self, data: Any) -> Any:
        self._given = data if isinstance(data, dict) else {}
        return super().to_internal_value(data)

    @property
    def _writable_fields(self) -> list[Any]:
        """Passing over each absent field the usual way takes an eighth of a long list's time."""
        return [f for name, f in self.fields.items() if f.required or name in self._given]


def start_estimate(expected: estimates.StartEstimate) -> dict[str, Any]:
    return {
        "expected_start": expected.start,
        "protected": expected.protected,
        "advice": expected.advice,
    }


class JobSummary(serializers.ModelSerializer[Job]):
    # These three are filled in below, and declared for the schema.
    expected_start = serializers.DateTimeField(read_only=True, allow_null=True)
    protected = serializers.BooleanField(read_only=True, default=False)
    advice = serializers.CharField(read_only=True, default="")
    reason = serializers.SerializerMethodField()
    exit_status = serializers.SerializerMethodField()
    user = serializers.CharField(source="owner.username")
    project = serializers.CharField(source="project.name")
    queue = serializers.CharField(source="queue.name")

    class Meta:
        model = Job
        fields = (
            *("id", "name", "state", "reason", "exit_status", "user", "project", "queue"),
            *("dialect", "ncpus", "mem_bytes", "ngpus", "walltime_seconds", "array", "task_count"),
            *("completed_count", "failed_count", "cancelled_count"),
            *("submitted_at", "started_at", "ended_at"),
            *("expected_start", "protected", "advice"),
        )

    def to_representation(self, job: Job) -> dict[str, Any]:
        expected = estimates.StartEstimate()
        if job.state == "queued":
            if "outlook" not in self.context:  # One reading serves a whole list.
                self.context["outlook"] = estimates.StartEstimator(cluster_config.current())  # type: ignore[index]
            expected = self.context["outlook"].of(job)
        return super().to_representation(job) | start_estimate(expected)

    def get_reason(self, job: Job) -> str:
        return privacy.why_for(self.context["request"].user, job)

    def get_exit_status(self, job: Job) -> int | None:
        return job.exit_status if job.ended_at else None
