"""The API for a job's records: events, tasks, attempts, steps, usage, script and diagnosis.

Only the job's owner and admins may read them.
"""

from typing import Any

from django.db.models import QuerySet
from django.http import Http404, HttpResponse
from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import generics, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import validated
from portal.api.job_detail import TaskQuerySerializer, get_own_job
from scheduling.accounting import usage_samples
from scheduling.config import cluster_config
from scheduling.core.states import State
from scheduling.execution import output
from scheduling.lifecycle import lookup
from scheduling.models import Attempt, Event, Job, Step, Task
from scheduling.reports import diagnosis, workflow


class JobEventSerializer(serializers.ModelSerializer[Event]):
    class Meta:
        model = Event
        fields = ("id", "at", "kind", "indices", "attempt", "actor", "text")


class JobTasksSerializer(serializers.ModelSerializer[Task]):
    indices = serializers.CharField(help_text="Such as 7, or 1-99:2 for tasks that are alike.")
    state = serializers.CharField()

    class Meta:
        model = Task
        fields = ("id", "indices", "state", "holds", "runs", "cause", "message", "checkpoint")


class JobAttemptSerializer(serializers.ModelSerializer[Attempt]):
    task = serializers.IntegerField(source="task.first_index")
    nodes = serializers.ListField(source="node_names", child=serializers.CharField())
    gpu_types = serializers.DictField(source="gpus_by_type", child=serializers.IntegerField())
    exit_status = serializers.IntegerField(allow_null=True)
    stdout = serializers.SerializerMethodField()
    stderr = serializers.SerializerMethodField()

    class Meta:
        model = Attempt
        fields = (
            *("id", "task", "queue", "nodes", "ncpus", "mem_bytes", "ngpus", "walltime_seconds"),
            *("dispatched_at", "started_at", "ended_at", "cause", "exit_status", "signal"),
            *("running_seconds", "cpu_seconds", "peak_mem_bytes", "checkpointed_at"),
            *("stdout", "stderr", "gpu_types"),
        )

    def get_stdout(self, attempt: Attempt) -> str:
        return output.displayable(attempt.stdout)

    def get_stderr(self, attempt: Attempt) -> str:
        return output.displayable(attempt.stderr)


class JobStepSerializer(serializers.ModelSerializer[Step]):
    task = serializers.IntegerField(source="attempt.task.first_index")
    nodes = serializers.CharField(source="node_list", help_text="Such as n[01-04].")
    state = serializers.CharField()
    ended_at = serializers.DateTimeField(source="end", allow_null=True)
    exit_status = serializers.IntegerField(allow_null=True)

    class Meta:
        model = Step
        fields = (
            *("id", "task", "attempt", "number", "name", "state", "nodes", "ntasks", "ncpus"),
            *("mem_bytes", "ngpus", "time_limit_seconds", "started_at", "ended_at", "exit_status"),
            *("cpu_seconds", "max_rss_bytes", "max_rss_rank"),
        )


class JobSampleSerializer(serializers.Serializer[usage_samples.UsageInterval]):
    running_seconds = serializers.FloatField()
    cores = serializers.FloatField(help_text="Busy on average since the sample before.")
    mem_bytes = serializers.IntegerField(help_text="The most since the sample before.")


class JobDiagnosisSerializer(serializers.Serializer[diagnosis.Diagnosis]):
    cause = serializers.CharField()
    title = serializers.CharField()
    detail = serializers.CharField()
    advice = serializers.CharField()
    mem_bytes = serializers.IntegerField(allow_null=True, help_text="What to ask for instead.")
    walltime_seconds = serializers.IntegerField(allow_null=True, help_text="Likewise.")
    task = serializers.IntegerField(allow_null=True, help_text="The one that is described.")


class WorkflowJobSerializer(serializers.Serializer[Job]):
    id = serializers.IntegerField()
    name = serializers.CharField()
    state = serializers.CharField()


class WorkflowLinkSerializer(serializers.Serializer[workflow.Link]):
    job = serializers.IntegerField(help_text="It waits for the target.")
    target = serializers.IntegerField()
    kind = serializers.CharField()
    task_by_task = serializers.BooleanField()


class JobWorkflowSerializer(serializers.Serializer[workflow.Workflow]):
    jobs = WorkflowJobSerializer(many=True)
    links = WorkflowLinkSerializer(many=True)
    is_whole = serializers.BooleanField(help_text="False if it goes on beyond these jobs.")


class StateQuerySerializer(serializers.Serializer[None]):
    state = serializers.ChoiceField([state.value for state in State], required=False)


class SampleQuerySerializer(TaskQuerySerializer):
    attempt = serializers.IntegerField(
        default=None, min_value=1, max_value=2**62, help_text="The latest if unsaid."
    )


# The base of lists whose rows belong to the job that the route names.
class _JobRowsView(generics.ListAPIView[Any]):
    job_field = "job"

    def get_queryset(self) -> QuerySet[Any]:
        rows = super().get_queryset()
        if getattr(self, "swagger_fake_view", False):  # The schema is being generated.
            return rows
        return rows.filter(**{self.job_field: get_own_job(self.request, self.kwargs["job_id"])})


class EventListView(_JobRowsView):
    """A job's history, newest first."""

    queryset = Event.objects.all()
    serializer_class = JobEventSerializer


@extend_schema(parameters=[StateQuerySerializer])
class TaskListView(_JobRowsView):
    """A job's tasks. Those that have not yet run share a row."""

    queryset = Task.objects.all()
    serializer_class = JobTasksSerializer

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(**validated(StateQuerySerializer(data=self.request.query_params)))


@extend_schema(parameters=[TaskQuerySerializer])
class AttemptListView(_JobRowsView):
    """Each run of each of a job's tasks, newest first."""

    queryset = Attempt.objects.select_related("task")
    serializer_class = JobAttemptSerializer

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        index = validated(TaskQuerySerializer(data=self.request.query_params))["task"]
        return queryset if index is None else queryset.filter(task__first_index=index)


@extend_schema(parameters=[TaskQuerySerializer])
class StepListView(_JobRowsView):
    """The steps that srun has run in a job, newest first."""

    queryset = Step.objects.prefetch_related("attempt__task")
    serializer_class = JobStepSerializer
    job_field = "attempt__job"

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        index = validated(TaskQuerySerializer(data=self.request.query_params))["task"]
        return queryset if index is None else queryset.filter(attempt__task__first_index=index)


class SampleListView(APIView):
    """An attempt's samples of resource use."""

    @extend_schema(parameters=[SampleQuerySerializer], responses=JobSampleSerializer(many=True))
    def get(self, request: Request, job_id: int) -> Response:
        """One run's use of CPU and memory over time, in a few hundred samples at most."""
        job = get_own_job(request, job_id)
        query = validated(SampleQuerySerializer(data=request.query_params))
        attempts = job.attempts.order_by("id")
        if query["attempt"]:
            attempts = attempts.filter(pk=query["attempt"])
        if query["task"] is not None:
            attempts = attempts.filter(task__first_index=query["task"])
        attempt = attempts.last()
        return Response(
            [sample._asdict() for sample in usage_samples.intervals_of(attempt)] if attempt else []
        )


class DependenciesView(APIView):
    """The workflow around a job."""

    @extend_schema(responses=JobWorkflowSerializer)
    def get(self, request: Request, job_id: int) -> Response:
        """The nearest jobs that dependencies join to this one, before it and after it."""
        graph = workflow.connected_jobs(get_own_job(request, job_id), caller(request))
        return Response(JobWorkflowSerializer(graph).data)


class ScriptView(APIView):
    """A job's stored script."""

    @extend_schema(responses={(200, "application/octet-stream"): bytes})
    def get(self, request: Request, job_id: int) -> HttpResponse:
        """The script that the job runs."""
        script = get_own_job(request, job_id).payload.script.encode("utf-8", "surrogateescape")
        return HttpResponse(script, content_type="application/octet-stream")


class DiagnosisView(APIView):
    """The explanation of how a job ended."""

    @extend_schema(
        parameters=[TaskQuerySerializer], responses={200: JobDiagnosisSerializer, 204: None}
    )
    def get(self, request: Request, job_id: int) -> Response:
        """Why a job failed, or that it asked for far too much. 204 if there is nothing to say."""
        job = get_own_job(request, job_id)
        task = None
        index = validated(TaskQuerySerializer(data=request.query_params))["task"]
        if index is not None:
            task = lookup.task_at(job, index)
            if not task:
                raise Http404
        result = diagnosis.diagnose(job, cluster_config.current(), task)
        return Response(JobDiagnosisSerializer(result).data) if result else Response(status=204)


urlpatterns = [
    path("jobs/<int:job_id>/events/", EventListView.as_view()),
    path("jobs/<int:job_id>/tasks/", TaskListView.as_view()),
    path("jobs/<int:job_id>/attempts/", AttemptListView.as_view()),
    path("jobs/<int:job_id>/steps/", StepListView.as_view()),
    path("jobs/<int:job_id>/samples/", SampleListView.as_view()),
    path("jobs/<int:job_id>/dependencies/", DependenciesView.as_view()),
    path("jobs/<int:job_id>/script/", ScriptView.as_view()),
    path("jobs/<int:job_id>/diagnosis/", DiagnosisView.as_view()),
]
