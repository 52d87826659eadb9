"""One job: its summary, its output, and what can be done to it."""

from typing import Any

from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers, status
from rest_framework.exceptions import ParseError, UnsupportedMediaType
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import checked
from portal.api.serializers import JobSummary, NewJob, Parsed
from portal.jobs.filters import SUMMARIES
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.dialects import hostlist
from scheduling.execution import output
from scheduling.indices import MAX_INDEX
from scheduling.lifecycle import control, job_actions, resubmission
from scheduling.models import Job


class TaskQuery(serializers.Serializer[None]):
    task = serializers.IntegerField(
        default=None, min_value=0, max_value=MAX_INDEX, help_text="The index of an array's task."
    )


class OutputQuery(TaskQuery):
    stream = serializers.ChoiceField(("stdout", "stderr"), default="stdout")
    offset = serializers.IntegerField(default=0, min_value=-(2**62), max_value=2**62)


class Migration(serializers.Serializer[None]):
    nodes = Parsed(hostlist.expand, "Where it is to go, such as `n07` or `n[01-04]`.")
    force = serializers.BooleanField(default=False, help_text="Even if it is not rerunnable.")


class NewSize(serializers.Serializer[None]):
    def get_fields(self) -> dict[str, Any]:
        fields = NewJob().get_fields()
        return {name: fields[name] for name in ("memory", "walltime")}

    def to_internal_value(self, data: Any) -> Any:
        for key in data.keys() - self.fields.keys() if isinstance(data, dict) else ():
            message = "Only memory and walltime can be changed."
            raise serializers.ValidationError({printable(excerpt(key)): [message]})
        return super().to_internal_value(data)


def open_job(request: Request, job_id: int) -> Job:
    """A job of the caller's, or anyone's for an admin."""
    job = get_object_or_404(Job.objects.all(), id=job_id)
    control.check_owner(job, caller(request))
    return job


def _options(request: Request, verb: str) -> dict[str, Any]:
    """To pass over a slip in the body would act on more tasks, or on other nodes."""
    try:
        body = request.data
    except (ParseError, UnsupportedMediaType):
        is_empty_form = request.content_type.startswith("multipart/") and not request._request.POST
        if verb == "migrate" and not is_empty_form:
            raise
        return {}
    if isinstance(body, dict) and "task" in body:
        raise RequestError(ErrorCode.VALUE, "give the task in the address, as in ?task=3")
    if verb != "migrate" or not body:
        return {}
    wish = checked(Migration(data=body))
    if set(body) - wish.keys():
        raise RequestError(ErrorCode.VALUE, "migrate takes only the fields nodes and force")
    return {"to": wish.get("nodes", ()), "force": wish["force"]}


@extend_schema(responses=JobSummary)
class OneJob(APIView):
    def get(self, request: Request, job_id: int) -> Response:
        """A job's summary, which anyone may read."""
        job = get_object_or_404(SUMMARIES, id=job_id)
        return Response(JobSummary(job, context={"request": request}).data)

    def delete(self, request: Request, job_id: int) -> Response:
        """Cancel a job."""
        return JobAction().post(request, job_id, "cancel")


class JobAction(APIView):
    @extend_schema(
        operation_id="jobs_act",
        request=Migration,
        responses=JobSummary,
        parameters=[
            OpenApiParameter("verb", str, OpenApiParameter.PATH, enum=[*job_actions.BY_VERB]),
            TaskQuery,
        ],
    )
    def post(self, request: Request, job_id: int, verb: str) -> Response:
        """Act on a job, or on one task of an array.

        `rerun-failed` queues the failed tasks again, even if the job is not rerunnable. Only
        `migrate` takes a body.
        """
        if verb not in job_actions.BY_VERB:
            raise Http404
        job = open_job(request, job_id)
        query = checked(TaskQuery(data=request.query_params))
        options = _options(request, verb)
        result = job_actions.perform(job, verb, caller(request), query["task"], **options)
        return Response(JobSummary(result.job, context={"request": request}).data)


class Resubmit(APIView):
    @extend_schema(
        request=NewSize,
        responses={201: JobSummary},
        parameters=[OpenApiParameter("Idempotency-Key", str, OpenApiParameter.HEADER)],
    )
    def post(self, request: Request, job_id: int) -> Response:
        """Submit a job of your own again, with other memory or walltime if you give them."""
        job = open_job(request, job_id)
        size = checked(NewSize(data=request.data))
        key = request.headers.get("Idempotency-Key", "")
        new = resubmission.resubmit_once(
            job, caller(request), size.get("memory"), size.get("walltime"), key
        )
        return Response(JobSummary(new, context={"request": request}).data, status.HTTP_201_CREATED)


class Output(APIView):
    @extend_schema(parameters=[OutputQuery], responses={(200, "application/octet-stream"): bytes})
    def get(self, request: Request, job_id: int) -> HttpResponse:
        """Up to 1 MB of a job's output. A negative offset counts from the end."""
        job = open_job(request, job_id)
        query = checked(OutputQuery(data=request.query_params))
        if not (attempt := output.latest_attempt(job, query["task"])):
            task = f"task {query['task']} of " * bool(job.array and query["task"] is not None)
            raise RequestError(
                ErrorCode.STATE, f"{task}job {job.id} has not run, so it has no output"
            )
        user = caller(request)
        data, offset, size = output.read(attempt, query["stream"], query["offset"], units.MB, user)
        headers = {"X-Offset": offset, "X-Size": size}
        return HttpResponse(data, content_type="application/octet-stream", headers=headers)


urlpatterns = [
    path("jobs/<int:job_id>/", OneJob.as_view()),
    path("jobs/<int:job_id>/output/", Output.as_view()),
    path("jobs/<int:job_id>/resubmit/", Resubmit.as_view()),
    path("jobs/<int:job_id>/<slug:verb>/", JobAction.as_view()),
]
