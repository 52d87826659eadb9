"""The API for listing, submitting and estimating jobs, and for acting on many at once."""

from django.db.models import QuerySet
from django.urls import path
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import generics, serializers, status
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import validated
from portal.api.serializers import (
    JobSummarySerializer,
    ListInput,
    NewJobSerializer,
    start_estimate_data,
)
from portal.jobs.filters import JOB_SUMMARIES, JobFilter
from scheduling import privacy
from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.jobspec import JobRef
from scheduling.lifecycle import job_actions, job_request, lookup
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit, submitted_already
from scheduling.models import Job
from scheduling.reports import dry_run

MAX_JOBS_PER_REQUEST = 5000


class BulkActionSerializer(serializers.Serializer[None]):
    action = serializers.ChoiceField(sorted(job_actions.BULK_ACTIONS))
    ids = ListInput(
        child=serializers.IntegerField(min_value=1, max_value=2**62),
        max_length=MAX_JOBS_PER_REQUEST,
    )


class OutcomeSerializer(serializers.Serializer[None]):
    id = serializers.IntegerField()
    changed = serializers.BooleanField()
    refusal = serializers.CharField(allow_null=True)


class JobListView(generics.ListAPIView[Job]):
    """Everyone's jobs, newest first."""

    queryset = JOB_SUMMARIES
    serializer_class = JobSummarySerializer
    filterset_class = JobFilter

    def get_queryset(self) -> QuerySet[Job]:
        jobs = super().get_queryset()
        if getattr(self, "swagger_fake_view", False):  # The schema is being generated.
            return jobs
        return privacy.visible_jobs(caller(self.request), jobs)

    @extend_schema(
        request=NewJobSerializer,
        responses={201: JobSummarySerializer},
        parameters=[OpenApiParameter("Idempotency-Key", str, OpenApiParameter.HEADER)],
    )
    def post(self, request: Request) -> Response:
        """Submit a job, or a list of them. A list is taken whole or not at all."""
        user = caller(request)
        config = cluster_config.current()
        many = isinstance(request.data, list)
        if many and not 0 < len(request.data) <= MAX_JOBS_PER_REQUEST:
            raise RequestError(ErrorCode.TOO_BIG, f"a list has 1 to {MAX_JOBS_PER_REQUEST:,} jobs")
        data = validated(NewJobSerializer(data=request.data, many=many))
        requests = data if many else [data]
        key = printable(request.headers.get("Idempotency-Key", ""))
        submissions = []
        for position, fields in enumerate(requests, 1):
            try:
                submission = job_request.to_submission(job_request.JobRequest(**fields), config)
                submissions.append((submission, admit(submission, user, config)))
            except RequestError as refusal:
                if jobs := submitted_already(user, key, len(requests)):
                    return self._created(jobs, [[] for _ in jobs], many=many)
                if many:
                    refusal.message += f" (job {position} of the list)"
                raise
        jobs = submit(submissions, user, job_request.SUBMIT_HOST, key)
        warnings = [submission.warnings for submission, _ in submissions]
        return self._created(jobs, warnings, many=many)

    def _created(self, jobs: list[Job], warnings: list[list[str]], *, many: bool) -> Response:
        summaries = self.get_serializer(jobs, many=True).data
        bodies = [
            {**summary, "warnings": its_warnings}
            for summary, its_warnings in zip(summaries, warnings, strict=False)
        ]
        return Response(bodies if many else bodies[0], status.HTTP_201_CREATED)


class EstimateView(APIView):
    """A dry run of a submission."""

    @extend_schema(request=NewJobSerializer, responses=dict)
    def post(self, request: Request) -> Response:
        """What would become of a job, without submitting it."""
        user = caller(request)
        config = cluster_config.current()
        fields = validated(NewJobSerializer(data=request.data))
        submission = job_request.to_submission(job_request.JobRequest(**fields), config)
        admitted = admit(submission, user, config, purpose="preview")
        reason, expected = dry_run.estimate_start(submission, admitted, user, config)
        where = {"queue": admitted.queue.name, "project": admitted.project.name}
        return Response(
            {
                **where,
                "reason": reason,
                **start_estimate_data(expected),
                "warnings": submission.warnings,
            }
        )


class BulkActionView(APIView):
    """Runs one action on many jobs."""

    @extend_schema(request=BulkActionSerializer, responses=OutcomeSerializer(many=True))
    def post(self, request: Request) -> Response:
        """Hold, release or cancel many jobs. One that refuses does not stop the others."""
        data = validated(BulkActionSerializer(data=request.data))
        refs = [JobRef(number) for number in dict.fromkeys(data["ids"])]
        selections = lookup.find_all(refs)
        known = [selection for selection in selections if selection]
        performed = job_actions.perform_in_bulk(known, data["action"], caller(request))
        results = {result.selection: result for result in performed}
        outcomes = []
        for ref, selection in zip(refs, selections, strict=True):
            result = results[selection] if selection else None
            refusal = result.refusal if result else lookup.unknown_job_error(ref)
            outcomes.append(
                {
                    "id": ref.number,
                    "changed": bool(result and result.changes),
                    "refusal": str(refusal) if refusal else None,
                }
            )
        return Response(outcomes)


urlpatterns = [
    path("jobs/", JobListView.as_view()),
    path("jobs/estimate/", EstimateView.as_view()),
    path("jobs/actions/", BulkActionView.as_view()),
]
