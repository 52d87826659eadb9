"""What is on record about one job, for its owner and for admins."""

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
from portal.api.errors import checked
from portal.api.job_detail import TaskQuery, open_job
from scheduling.accounting import usage_samples
from scheduling.config import cluster_config
from scheduling.core.states import State
from scheduling.execution import output
from scheduling.lifecycle import lookup
from scheduling.models import Attempt, Event, Job, Task
from scheduling.reports import diagnosis, workflow


class JobEvent(serializers.ModelSerializer[Event]):
    class Meta:
        model = Event
        fields = ("id", "at", "kind", "indices", "attempt", "actor", "text")


class JobTasks(serializers.ModelSerializer[Task]):
    indices = serializers.CharField(help_text="Such as 7, or 1-99:2 for tasks that are alike.")
    state = serializers.CharField()

    class Meta:
        model = Task
        fields = ("id", "indices", "state", "holds", "runs", "cause", "message", "checkpoint")


class JobAttempt(serializers.ModelSerializer[Attempt]):
    task = serializers.IntegerField(source="task.first_index")
    nodes = serializers.ListField(source="node_names", child=serializers.CharField())
    exit_status = serializers.IntegerField(allow_null=True)
    stdout, stderr = serializers.SerializerMethodField(), serializers.SerializerMethodField()

    class Meta:
        model = Attempt
        fields = (
            *("id", "task", "queue", "nodes", "ncpus", "mem_bytes", "ngpus", "walltime_seconds"),
            *("dispatched_at", "started_at", "ended_at", "cause", "exit_status", "signal"),
            *("running_seconds", "cpu_seconds", "peak_mem_bytes", "checkpointed_at"),
            *("stdout", "stderr"),
        )

    def get_stdout(self, attempt: Attempt) -> str:
        return output.readable(attempt.stdout)

    def get_stderr(self, attempt: Attempt) -> str:
        return output.readable(attempt.stderr)


class JobSample(serializers.Serializer[usage_samples.Use]):
    running_seconds = serializers.FloatField()
    cores = serializers.FloatField(help_text="Busy on average since the sample before.")
    mem_bytes = serializers.IntegerField(help_text="The most since the sample before.")


class JobDiagnosis(serializers.Serializer[diagnosis.Diagnosis]):
    cause = serializers.CharField()
    title = serializers.CharField()
    detail = serializers.CharField()
    advice = serializers.CharField()
    mem_bytes = serializers.IntegerField(allow_null=True, help_text="What to ask for instead.")
    walltime_seconds = serializers.IntegerField(allow_null=True, help_text="Likewise.")
    task = serializers.IntegerField(allow_null=True, help_text="The one that is described.")


class WorkflowJob(serializers.Serializer[Job]):
    id = serializers.IntegerField()
    name = serializers.CharField()
    state = serializers.CharField()


class WorkflowLink(serializers.Serializer[workflow.Link]):
    job = serializers.IntegerField(help_text="It waits for the target.")
    target = serializers.IntegerField()
    kind = serializers.CharField()
    task_by_task = serializers.BooleanField()


class JobWorkflow(serializers.Serializer[workflow.Workflow]):
    jobs = WorkflowJob(many=True)
    links = WorkflowLink(many=True)
    is_whole = serializers.BooleanField(help_text="False if it goes on beyond these jobs.")


class StateQuery(serializers.Serializer[None]):
    state = serializers.ChoiceField([state.value for state in State], required=False)


class SampleQuery(TaskQuery):
    attempt = serializers.IntegerField(
        default=None, min_value=1, max_value=2**62, help_text="The latest if unsaid."
    )


class _Rows(generics.ListAPIView[Any]):
    def get_queryset(self) -> QuerySet[Any]:
        rows = super().get_queryset()
        if getattr(self, "swagger_fake_view", False):
            return rows
        return rows.filter(job=open_job(self.request, self.kwargs["job_id"]))


class Events(_Rows):
    """A job's history, newest first."""

    queryset, serializer_class = Event.objects.all(), JobEvent


@extend_schema(parameters=[StateQuery])
class Tasks(_Rows):
    """A job's tasks. Those that have not yet run share a row."""

    queryset, serializer_class = Task.objects.all(), JobTasks

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(**checked(StateQuery(data=self.request.query_params)))


@extend_schema(parameters=[TaskQuery])
class Attempts(_Rows):
    """Each run of each of a job's tasks, newest first."""

    queryset, serializer_class = Attempt.objects.select_related("task"), JobAttempt

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        index = checked(TaskQuery(data=self.request.query_params))["task"]
        return queryset if index is None else queryset.filter(task__first_index=index)


class Samples(APIView):
    @extend_schema(parameters=[SampleQuery], responses=JobSample(many=True))
    def get(self, request: Request, job_id: int) -> Response:
        """One run's use of CPU and memory over time, in a few hundred samples at most."""
        job, query = open_job(request, job_id), checked(SampleQuery(data=request.query_params))
        attempts = job.attempts.order_by("id")
        if query["attempt"]:
            attempts = attempts.filter(pk=query["attempt"])
        if query["task"] is not None:
            attempts = attempts.filter(task__first_index=query["task"])
        attempt = attempts.last()
        return Response([use._asdict() for use in usage_samples.of(attempt)] if attempt else [])


class Dependencies(APIView):
    @extend_schema(responses=JobWorkflow)
    def get(self, request: Request, job_id: int) -> Response:
        """The nearest jobs that dependencies join to this one, before it and after it."""
        found = workflow.around(open_job(request, job_id), caller(request))
        return Response(JobWorkflow(found).data)


class Script(APIView):
    @extend_schema(responses={(200, "application/octet-stream"): bytes})
    def get(self, request: Request, job_id: int) -> HttpResponse:
        """The script that the job runs."""
        script = open_job(request, job_id).payload.script.encode("utf-8", "surrogateescape")
        return HttpResponse(script, content_type="application/octet-stream")


class Diagnosis(APIView):
    @extend_schema(parameters=[TaskQuery], responses={200: JobDiagnosis, 204: None})
    def get(self, request: Request, job_id: int) -> Response:
        """Why a job failed, or that it asked for far too much. 204 if there is nothing to say."""
        job, task = open_job(request, job_id), None
        index = checked(TaskQuery(data=request.query_params))["task"]
        if index is not None and not (task := lookup.task_at(job, index)):
            raise Http404
        found = diagnosis.of(job, cluster_config.current(), task)
        return Response(JobDiagnosis(found).data) if found else Response(status=204)


urlpatterns = [
    path("jobs/<int:job_id>/events/", Events.as_view()),
    path("jobs/<int:job_id>/tasks/", Tasks.as_view()),
    path("jobs/<int:job_id>/attempts/", Attempts.as_view()),
    path("jobs/<int:job_id>/samples/", Samples.as_view()),
    path("jobs/<int:job_id>/dependencies/", Dependencies.as_view()),
    path("jobs/<int:job_id>/script/", Script.as_view()),
    path("jobs/<int:job_id>/diagnosis/", Diagnosis.as_view()),
]
