"""The API for one job: its summary, its output, its actions and resubmission."""

from typing import Any

from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers, status
from rest_framework.exceptions import ParseError, UnsupportedMediaType
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import validated
from portal.api.serializers import (
    JobSummarySerializer,
    ParsedField,
    serializer_field,
)
from portal.jobs.filters import JOB_SUMMARIES
from scheduling import privacy
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.dialects import hostlist
from scheduling.dialects.job_fields import FIELDS
from scheduling.execution import output
from scheduling.indices import MAX_INDEX
from scheduling.lifecycle import action_runner, job_actions, resubmission
from scheduling.models import Job


class TaskQuerySerializer(serializers.Serializer[None]):
    task = serializers.IntegerField(
        default=None, min_value=0, max_value=MAX_INDEX, help_text="The index of an array's task."
    )


class OutputQuerySerializer(TaskQuerySerializer):
    stream = serializers.ChoiceField(("stdout", "stderr"), default="stdout")
    offset = serializers.IntegerField(default=0, min_value=-(2**62), max_value=2**62)


class MigrationSerializer(serializers.Serializer[None]):
    nodes = ParsedField(hostlist.expand, "Where it is to go, such as `n07` or `n[01-04]`.")
    force = serializers.BooleanField(default=False, help_text="Even if it is not rerunnable.")


class NewSizeSerializer(serializers.Serializer[None]):
    memory = serializer_field(FIELDS["memory"])
    walltime = serializer_field(FIELDS["walltime"])

    def to_internal_value(self, data: Any) -> Any:
        unknown = data.keys() - self.fields.keys() if isinstance(data, dict) else set()
        if unknown:
            message = "Only memory and walltime can be changed."
            raise serializers.ValidationError({printable(excerpt(unknown.pop())): [message]})
        return super().to_internal_value(data)


def get_own_job(request: Request, job_id: int) -> Job:
    """Return a job of the caller's, or anyone's job for an admin."""
    job = get_object_or_404(privacy.visible_jobs(caller(request)), id=job_id)
    action_runner.check_owner(job, caller(request))
    return job


def _is_empty_form(request: Request) -> bool:
    """Return whether the body is a multipart form with no fields, as some clients send."""
    if not request.content_type.startswith("multipart/form-data"):
        return request.content_type.startswith("multipart/")
    form = MultiPartParser().parse(request.stream, request.content_type, {"request": request})
    return not form.data


def _action_options(request: Request, verb: str) -> dict[str, Any]:
    """Return the options in the request's body. Only `migrate` has any.

    A mistake in the body is refused, since ignoring it would act on more tasks or on other nodes.
    """
    try:
        body = request.data
    except (ParseError, UnsupportedMediaType):
        if verb == "migrate" and not _is_empty_form(request):
            raise
        return {}
    if isinstance(body, dict) and "task" in body:
        raise RequestError(ErrorCode.VALUE, "give the task in the address, as in ?task=3")
    if verb != "migrate" or not body:
        return {}
    options = validated(MigrationSerializer(data=body))
    if set(body) - options.keys():
        raise RequestError(ErrorCode.VALUE, "migrate takes only the fields nodes and force")
    return {"to": options.get("nodes", ()), "force": options["force"]}


@extend_schema(responses=JobSummarySerializer)
class JobDetailView(APIView):
    """One job."""

    def get(self, request: Request, job_id: int) -> Response:
        """A job's summary, which anyone may read unless the site keeps jobs private."""
        job = get_object_or_404(privacy.visible_jobs(caller(request), JOB_SUMMARIES), id=job_id)
        return Response(JobSummarySerializer(job, context={"request": request}).data)

    def delete(self, request: Request, job_id: int) -> Response:
        """Cancel a job."""
        return JobActionView().post(request, job_id, "cancel")


class JobActionView(APIView):
    """Runs any action of the registry in lifecycle/job_actions.py."""

    @extend_schema(
        operation_id="jobs_act",
        request=MigrationSerializer,
        responses=JobSummarySerializer,
        parameters=[
            OpenApiParameter("verb", str, OpenApiParameter.PATH, enum=[*job_actions.BY_VERB]),
            TaskQuerySerializer,
        ],
    )
    def post(self, request: Request, job_id: int, verb: str) -> Response:
        """Act on a job, or on one task of an array.

        `rerun-failed` queues the failed tasks again, even if the job is not rerunnable. Only
        `migrate` takes a body.
        """
        if verb not in job_actions.BY_VERB:
            raise Http404
        job = get_own_job(request, job_id)
        query = validated(TaskQuerySerializer(data=request.query_params))
        options = _action_options(request, verb)
        result = job_actions.perform(job, verb, caller(request), query["task"], **options)
        return Response(JobSummarySerializer(result.job, context={"request": request}).data)


class ResubmitView(APIView):
    """Makes a new job from an earlier one."""

    @extend_schema(
        request=NewSizeSerializer,
        responses={201: JobSummarySerializer},
        parameters=[OpenApiParameter("Idempotency-Key", str, OpenApiParameter.HEADER)],
    )
    def post(self, request: Request, job_id: int) -> Response:
        """Submit a job of your own again, with other memory or walltime if you give them."""
        job = get_own_job(request, job_id)
        size = validated(NewSizeSerializer(data=request.data))
        key = request.headers.get("Idempotency-Key", "")
        new = resubmission.resubmit(
            job, caller(request), size.get("memory"), size.get("walltime"), key
        )
        return Response(
            JobSummarySerializer(new, context={"request": request}).data, status.HTTP_201_CREATED
        )


class OutputView(APIView):
    """A job's standard output or standard error."""

    @extend_schema(
        parameters=[OutputQuerySerializer], responses={(200, "application/octet-stream"): bytes}
    )
    def get(self, request: Request, job_id: int) -> HttpResponse:
        """Up to 1 MB of a job's output. A negative offset counts from the end."""
        job = get_own_job(request, job_id)
        query = validated(OutputQuerySerializer(data=request.query_params))
        attempt = output.latest_attempt(job, query["task"])
        if not attempt:
            task = f"task {query['task']} of " if job.array and query["task"] is not None else ""
            raise RequestError(
                ErrorCode.STATE, f"{task}job {job.id} has not run, so it has no output"
            )
        user = caller(request)
        data, offset, size = output.read(attempt, query["stream"], query["offset"], units.MB, user)
        headers = {"X-Offset": offset, "X-Size": size}
        return HttpResponse(data, content_type="application/octet-stream", headers=headers)


urlpatterns = [
    path("jobs/<int:job_id>/", JobDetailView.as_view()),
    path("jobs/<int:job_id>/output/", OutputView.as_view()),
    path("jobs/<int:job_id>/resubmit/", ResubmitView.as_view()),
    path("jobs/<int:job_id>/<slug:verb>/", JobActionView.as_view()),
]
