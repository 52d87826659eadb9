"""The views of one job's page: the page, its live updates, its output and its actions.

While the page is open, job.js polls `live_update` for the parts that have changed.
"""

import secrets
import threading
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.template.loader import render_to_string
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from portal.pages.jobs import job_logs
from portal.pages.jobs.job_page_context import JobPageContext
from portal.pages.poll_interval import PollInterval
from portal.pages.requests import SignedInRequest
from scheduling import privacy
from scheduling.core import units
from scheduling.core.errors import RequestError
from scheduling.execution.output import displayable
from scheduling.indices import MAX_INDEX
from scheduling.lifecycle import job_actions, resubmission
from scheduling.models import Job, Task
from scheduling.reports import workflow

# An array's page polls a second less often for each so many tasks, since its answers cost more.
TASKS_PER_EXTRA_SECOND = 10_000
# Only two threads read output at once, so that open pages and slow nodes cannot occupy them all.
_readers = threading.BoundedSemaphore(2)
_poll_interval = PollInterval()


def _number(max_value: int = 2**62, min_value: int = 0) -> forms.IntegerField:
    return forms.IntegerField(required=False, min_value=min_value, max_value=max_value)


class PageStateForm(forms.Form):
    """The query string: which task and range of tasks a page shows, and how much output it has."""

    task = _number(MAX_INDEX)
    first = _number(MAX_INDEX)
    last = _number(MAX_INDEX)
    attempt = _number()
    offset = _number()
    stdout = _number()
    stderr = _number()
    # The ids of the jobs in the page's workflow graph.
    near = forms.RegexField(
        rf"\A[0-9]{{1,18}}(,[0-9]{{1,18}}){{0,{workflow.MAX_JOBS}}}\Z", required=False
    )


class ResubmitForm(forms.Form):
    """The new size of a resubmitted job, and an idempotency key."""

    memory = _number(units.MAX_BYTES, units.MB)
    walltime = _number(units.MAX_SECONDS, 1)
    key = forms.CharField(required=False)


def _cleaned_or_404(form: forms.Form) -> dict[str, Any]:
    if not form.is_valid():
        raise Http404
    return form.cleaned_data


def _load_page(request: SignedInRequest, job_id: int) -> tuple[JobPageContext, dict[str, Any]]:
    """Return the page's context and its validated query string."""
    job = get_object_or_404(Job.objects.select_related("owner", "project", "queue"), id=job_id)
    if not job.is_open_to(request.user) and privacy.hidden_among(request.user, [job.id]):
        raise Http404
    state = _cleaned_or_404(PageStateForm(request.GET))
    workflow_ids = [int(number) for number in state["near"].split(",") if number]
    index = state["task"] if job.array else None
    page_context = JobPageContext(
        job, request.user, index, state["first"], state["last"], workflow_ids
    )
    if page_context.may_see_details and index is not None and not page_context.task:
        raise Http404
    return page_context, state


def _template_context(page_context: JobPageContext) -> dict[str, Any]:
    """Links use `range_query` to keep the grid's range, and `task_query` to keep the task too."""
    bounds = {"first": page_context.first, "last": page_context.last}
    query = {name: value for name, value in bounds.items() if value is not None}
    range_query = urlencode(query)
    if page_context.index is not None:
        query["task"] = page_context.index
    return {
        "page": page_context,
        "job": page_context.job,
        "range_query": range_query,
        "task_query": urlencode(query),
    }


@login_required
@never_cache
def job_page(request: SignedInRequest, job_id: int) -> HttpResponse:
    try:
        page_context, _ = _load_page(request, job_id)
    except Http404:  # A task of a Slurm array has a job number of its own.
        task = get_object_or_404(Task.objects.exclude(job=job_id), number=min(job_id, 2**62))
        return redirect(f"/jobs/{task.job_id}/?task={task.first_index}")
    if page_context.may_see_details and page_context.workflow.links:
        # The workflow's stamp must cover the jobs that are about to be drawn.
        page_context.neighbours = [
            (job.id, job.state, job.ended_at) for job in page_context.workflow.jobs
        ]
    context = {
        **_template_context(page_context),
        "stamps": page_context.stamps(),
        "key": secrets.token_urlsafe(),
    }
    return render(request, "jobs/job.html", context)


def _read_output(
    page_context: JobPageContext, state: dict[str, Any]
) -> dict[str, job_logs.OutputChunk]:
    """Read each stream's new output. Return nothing if too many threads are reading already."""
    attempt = page_context.attempt
    if not page_context.streams or not _readers.acquire(timeout=0.05):
        return {}
    try:
        is_same_attempt = attempt and attempt.pk == state["attempt"]
        chunks = {}
        for name in page_context.streams:
            offset = state[name] if is_same_attempt else None
            chunks[name] = job_logs.follow(
                attempt, name, offset, page_context.is_finished, page_context.user
            )
        return chunks
    finally:
        _readers.release()


@login_required
@never_cache
def live_update(request: SignedInRequest, job_id: int) -> HttpResponse:
    """Send new output, and the parts whose stamps have changed. 204 if there is neither."""
    with _poll_interval.measure((request.session.session_key, job_id, request.GET.get("task"))):
        return _changes_response(request, job_id)


def _changes_response(request: SignedInRequest, job_id: int) -> HttpResponse:
    page_context, state = _load_page(request, job_id)
    context = _template_context(page_context)
    parts = {
        name: {"stamp": stamp, "html": render_to_string(f"jobs/parts/{name}.html", context)}
        for name, stamp in page_context.stamps().items()
        if request.GET.get(name) != stamp
    }
    attempt = page_context.attempt
    logs = _read_output(page_context, state)
    has_unread_stream = len(logs) < len(page_context.streams)
    more = (
        page_context.may_change or has_unread_stream or any(chunk.more for chunk in logs.values())
    )
    has_new_output = any(chunk.text or chunk.offset != state[name] for name, chunk in logs.items())
    is_new_attempt = logs and state["attempt"] != (attempt.pk if attempt else 0)
    if more and not (parts or has_new_output or is_new_attempt):
        return HttpResponse(status=204)
    return JsonResponse(
        {
            "parts": parts,
            "attempt": attempt.pk if attempt else 0,
            "logs": {name: _chunk_data(page_context, name, chunk) for name, chunk in logs.items()},
            "more": more or "workflow" in parts,  # The new graph's jobs are yet to be polled.
            "pause": _poll_interval.seconds
            + min(page_context.job.task_count // TASKS_PER_EXTRA_SECOND, 30),
        }
    )


def _chunk_data(
    page_context: JobPageContext, stream: str, chunk: job_logs.OutputChunk
) -> dict[str, Any]:
    attempt = page_context.attempt
    return chunk._asdict() | {
        "skipped": chunk.skipped and units.format_size(chunk.skipped),
        "path": displayable(getattr(attempt, stream, "")),
        "task": attempt.task.first_index if attempt and page_context.job.array else None,
    }


@login_required
def status_fragment(request: SignedInRequest, job_id: int) -> HttpResponse:
    """Render only the job's state and details, as a fragment."""
    page_context, _ = _load_page(request, job_id)
    return render(request, "jobs/status.html", _template_context(page_context))


@login_required
def output_fragment(request: SignedInRequest, job_id: int, stream: str) -> HttpResponse:
    """Render the output since `offset`, followed by the element that polls for more."""
    page_context, state = _load_page(request, job_id)
    if not page_context.may_see_details:
        raise PermissionDenied
    attempt = page_context.attempt
    offset = state["offset"] if attempt and attempt.pk == state["attempt"] else None
    chunk = job_logs.follow(attempt, stream, offset, page_context.is_finished, request.user)
    context = chunk._asdict() | {"attempt": attempt and attempt.pk}
    context["more"] = chunk.more or not page_context.is_finished
    return render(request, "jobs/output.html", context)


@login_required
@require_POST
def perform_action(request: SignedInRequest, job_id: int, verb: str) -> HttpResponse:
    """Handle a button: an action from lifecycle/job_actions.py, or resubmission."""
    page_context, _ = _load_page(request, job_id)
    job = page_context.job
    user = request.user
    if verb != "resubmit" and verb not in job_actions.BY_VERB:
        raise Http404
    if not page_context.may_see_details:
        raise PermissionDenied
    try:
        if verb == "resubmit":
            size = _cleaned_or_404(ResubmitForm({**request.GET.dict(), **request.POST.dict()}))
            return redirect(resubmission.resubmit(job, user, **size))
        job_actions.perform(job, verb, user, page_context.index)
        if message := job_actions.BY_VERB[verb].success_message:
            messages.success(request, message)
    except RequestError as refusal:
        messages.error(request, f"Nothing was done: {refusal}.")
    return redirect(
        f"{job.get_absolute_url()}?{_template_context(page_context)['task_query']}".rstrip("?")
    )


urlpatterns = [
    path("jobs/<int:job_id>/", job_page, name="job"),
    path("jobs/<int:job_id>/live/", live_update, name="job-live"),
    path("jobs/<int:job_id>/status/", status_fragment, name="job-status"),
    path("jobs/<int:job_id>/output/<slug:stream>/", output_fragment, name="job-output"),
    path("jobs/<int:job_id>/<slug:verb>/", perform_action, name="job-action"),
]
