from typing import cast

from django.contrib.auth.models import User
from django.urls import path
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import generics, serializers, status
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import checked
from portal.api.paging import ByIdsFirst
from portal.api.serializers import JobSummary, NewJob, start_estimate
from portal.jobs.filters import SUMMARIES, JobFilter
from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.jobspec import JobRef
from scheduling.lifecycle import job_actions, job_request, lookup
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit
from scheduling.models import Job
from scheduling.reports import estimates

MAX_JOBS_AT_ONCE = 5000


class BulkAction(serializers.Serializer[None]):
    action = serializers.ChoiceField(sorted(job_actions.BULK_ACTIONS))
    ids = serializers.ListField(
        child=serializers.IntegerField(min_value=1, max_value=2**62), max_length=MAX_JOBS_AT_ONCE
    )


class Outcome(serializers.Serializer[None]):
    id = serializers.IntegerField()
    changed = serializers.BooleanField()
    refusal = serializers.CharField(allow_null=True)


class Jobs(generics.ListAPIView[Job]):
    """Everyone's jobs, newest first."""

    queryset = SUMMARIES
    serializer_class = JobSummary
    filterset_class = JobFilter
    pagination_class = ByIdsFirst

    @extend_schema(
        request=NewJob,
        responses={201: JobSummary},
        parameters=[OpenApiParameter("Idempotency-Key", str, OpenApiParameter.HEADER)],
    )
    def post(self, request: Request) -> Response:
        """Submit a job, or a list of them. A list is taken whole or not at all."""
        user = cast(User, request.user)
        config = cluster_config.current()
        many = isinstance(request.data, list)
        if many and not 0 < len(request.data) <= MAX_JOBS_AT_ONCE:
            raise RequestError(ErrorCode.TOO_BIG, f"a list has 1 to {MAX_JOBS_AT_ONCE:,} jobs")
        wishes = checked(NewJob(data=request.data, many=many))
        requests = []
        for position, fields in enumerate(wishes if many else [wishes], 1):
            try:
                submission = job_request.read(job_request.JobRequest(**fields), config)
                requests.append((submission, admit(submission, user, config)))
            except RequestError as refusal:
                refusal.message += f" (job {position} of the list)" * many
                raise
        jobs = submit(
            requests, user, job_request.HOST, printable(request.headers.get("Idempotency-Key", ""))
        )
        bodies = [
            {**summary, "warnings": submission.warnings}
            for summary, (submission, _) in zip(
                self.get_serializer(jobs, many=True).data, requests, strict=False
            )
        ]
        return Response(bodies if many else bodies[0], status.HTTP_201_CREATED)


class Estimate(APIView):
    @extend_schema(request=NewJob, responses=dict)
    def post(self, request: Request) -> Response:
        """What would become of a job, without submitting it."""
        user = cast(User, request.user)
        config = cluster_config.current()
        submission = job_request.read(
            job_request.JobRequest(**checked(NewJob(data=request.data))), config
        )
        admitted = admit(submission, user, config)
        reason, expected = estimates.dry_run(submission, admitted, user, config)
        where = {"queue": admitted.queue.name, "project": admitted.project.name}
        return Response(
            {**where, "reason": reason, **start_estimate(expected), "warnings": submission.warnings}
        )


class ManyJobs(APIView):
    @extend_schema(request=BulkAction, responses=Outcome(many=True))
    def post(self, request: Request) -> Response:
        """Hold, release or cancel many jobs. One that refuses does not stop the others."""
        data = checked(BulkAction(data=request.data))
        refs = [JobRef(number) for number in dict.fromkeys(data["ids"])]
        selections = lookup.find_all(refs)
        known = [selection for selection in selections if selection]
        results = iter(job_actions.perform_in_bulk(known, data["action"], caller(request)))
        outcomes = []
        for ref, selection in zip(refs, selections, strict=True):
            result = next(results) if selection else None
            refusal = result.refusal if result else lookup.unknown(ref)
            outcomes.append(
                {
                    "id": ref.number,
                    "changed": bool(result and result.changes),
                    "refusal": str(refusal) if refusal else None,
                }
            )
        return Response(outcomes)


urlpatterns = [
    path("jobs/", Jobs.as_view()),
    path("jobs/estimate/", Estimate.as_view()),
    path("jobs/actions/", ManyJobs.as_view()),
]
