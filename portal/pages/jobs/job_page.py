"""One job's page. While it is open, job.js asks `live` for whatever has changed."""

import secrets
import threading
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpResponse, JsonResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect, render
from django.template.loader import render_to_string
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from portal.pages.jobs import job_logs
from portal.pages.jobs.job_page_context import JobPageContext
from portal.pages.poll_interval import PollInterval
from portal.pages.requests import SignedIn
from scheduling.core import units
from scheduling.core.errors import RequestError
from scheduling.execution.output import readable
from scheduling.indices import MAX_INDEX
from scheduling.lifecycle import job_actions, resubmission
from scheduling.models import Job, Task
from scheduling.reports import workflow

TASKS_A_SECOND = 10_000  # The page of a larger array asks less often, since each answer costs more.
# However many pages are open and however slow a node is, most threads stay free for other work.
_readers = threading.BoundedSemaphore(2)
_pace = PollInterval()


def _number(most: int = 2**62, least: int = 0) -> forms.IntegerField:
    return forms.IntegerField(required=False, min_value=least, max_value=most)


class Position(forms.Form):
    """What a page shows, and how far it has got."""

    task = _number(MAX_INDEX)
    first = _number(MAX_INDEX)
    last = _number(MAX_INDEX)
    attempt = _number()
    offset = _number()
    stdout = _number()
    stderr = _number()
    near = forms.RegexField(
        rf"\A[0-9]{{1,18}}(,[0-9]{{1,18}}){{0,{workflow.MAX_JOBS}}}\Z", required=False
    )


class Size(forms.Form):
    memory = _number(units.MAX_BYTES, units.MB)
    walltime = _number(units.MAX_SECONDS, 1)
    key = forms.CharField(required=False)


def _cleaned(form: forms.Form) -> dict[str, Any]:
    if not form.is_valid():
        raise Http404
    return form.cleaned_data


def _sight(request: SignedIn, job_id: int) -> tuple[JobPageContext, dict[str, Any]]:
    job = get_object_or_404(Job.objects.select_related("owner", "project", "queue"), id=job_id)
    at = _cleaned(Position(request.GET))
    near = [int(number) for number in at["near"].split(",") if number]
    index = at["task"] if job.array else None
    page_context = JobPageContext(job, request.user, index, at["first"], at["last"], near)
    if page_context.is_open and index is not None and not page_context.task:
        raise Http404
    return page_context, at


def _context(page_context: JobPageContext) -> dict[str, Any]:
    """`span` and `place` are the queries of links that keep the grid, and the task as well."""
    span = QueryDict(mutable=True)
    place = QueryDict(mutable=True)
    for name, value in {
        "first": page_context.first,
        "last": page_context.last,
        "task": page_context.index,
    }.items():
        for query in () if value is None else (place,) if name == "task" else (span, place):
            query[name] = str(value)
    return {
        "sight": page_context,
        "job": page_context.job,
        "span": span.urlencode(),
        "place": place.urlencode(),
    }


@login_required
@never_cache
def page(request: SignedIn, job_id: int) -> HttpResponse:
    try:
        page_context, _ = _sight(request, job_id)
    except Http404:  # A task of a Slurm array has a job number of its own.
        task = get_object_or_404(Task.objects.exclude(job=job_id), number=min(job_id, 2**62))
        return redirect(f"/jobs/{task.job_id}/?task={task.first_index}")
    if (
        page_context.is_open and page_context.workflow.links
    ):  # The stamp must be of the graph as it is drawn.
        page_context.neighbours = [
            (job.id, job.state, job.ended_at) for job in page_context.workflow.jobs
        ]
    context = {
        **_context(page_context),
        "stamps": page_context.stamps(),
        "key": secrets.token_urlsafe(),
    }
    return render(request, "jobs/job.html", context)


def _logs(page_context: JobPageContext, at: dict[str, Any]) -> dict[str, job_logs.Piece]:
    """A stream is left out if it cannot be read just now."""
    attempt = page_context.attempt
    if not page_context.streams or not _readers.acquire(timeout=0.05):
        return {}
    try:
        is_same = attempt and attempt.pk == at["attempt"]
        return {
            name: job_logs.follow(
                attempt,
                name,
                at[name] if is_same else None,
                page_context.is_over,
                page_context.user,
            )
            for name in page_context.streams
        }
    finally:
        _readers.release()


@login_required
@never_cache
def live(request: SignedIn, job_id: int) -> HttpResponse:
    """The parts whose stamps are not the page's, and new output. 204 if there is neither."""
    with _pace.answering((request.session.session_key, job_id, request.GET.get("task"))):
        return _news(request, job_id)


def _news(request: SignedIn, job_id: int) -> HttpResponse:
    page_context, at = _sight(request, job_id)
    context = _context(page_context)
    parts = {
        name: {"stamp": stamp, "html": render_to_string(f"jobs/parts/{name}.html", context)}
        for name, stamp in page_context.stamps().items()
        if request.GET.get(name) != stamp
    }
    attempt = page_context.attempt
    logs = _logs(page_context, at)
    is_unread = len(logs) < len(page_context.streams)
    more = page_context.may_change or is_unread or any(piece.more for piece in logs.values())
    is_news = any(piece.text or piece.offset != at[name] for name, piece in logs.items())
    is_first = logs and at["attempt"] != (attempt.pk if attempt else 0)
    if more and not (parts or is_news or is_first):
        return HttpResponse(status=204)
    return JsonResponse(
        {
            "parts": parts,
            "attempt": attempt.pk if attempt else 0,
            "logs": {name: _log(page_context, name, piece) for name, piece in logs.items()},
            "more": more or "workflow" in parts,  # The page has yet to name its new neighbours.
            "pause": _pace.seconds + min(page_context.job.task_count // TASKS_A_SECOND, 30),
        }
    )


def _log(page_context: JobPageContext, stream: str, piece: job_logs.Piece) -> dict[str, Any]:
    attempt = page_context.attempt
    return piece._asdict() | {
        "skipped": piece.skipped and units.size_text(piece.skipped),
        "path": readable(getattr(attempt, stream, "")),
        "task": attempt.task.first_index if attempt and page_context.job.array else None,
    }


@login_required
def status(request: SignedIn, job_id: int) -> HttpResponse:
    """The state and the facts alone, as a fragment."""
    return render(request, "jobs/status.html", _context(_sight(request, job_id)[0]))


@login_required
def output(request: SignedIn, job_id: int, stream: str) -> HttpResponse:
    """What has been written since `offset`, followed by the element that asks for more."""
    page_context, at = _sight(request, job_id)
    if not page_context.is_open:
        raise PermissionDenied
    attempt = page_context.attempt
    offset = at["offset"] if attempt and attempt.pk == at["attempt"] else None
    piece = job_logs.follow(attempt, stream, offset, page_context.is_over, request.user)
    context = piece._asdict() | {"attempt": attempt and attempt.pk}
    context["more"] = piece.more or not page_context.is_over
    return render(request, "jobs/output.html", context)


@login_required
@require_POST
def act(request: SignedIn, job_id: int, verb: str) -> HttpResponse:
    page_context, _ = _sight(request, job_id)
    job = page_context.job
    user = request.user
    if verb != "resubmit" and verb not in job_actions.BY_VERB:
        raise Http404
    if not page_context.is_open:
        raise PermissionDenied
    try:
        if verb == "resubmit":
            size = _cleaned(Size({**request.GET.dict(), **request.POST.dict()}))
            return redirect(resubmission.resubmit_once(job, user, **size))
        job_actions.perform(job, verb, user, page_context.index)
        if message := job_actions.BY_VERB[verb].success_message:
            messages.success(request, message)
    except RequestError as refusal:
        messages.error(request, f"Nothing was done: {refusal}.")
    return redirect(f"{job.get_absolute_url()}?{_context(page_context)['place']}".rstrip("?"))


urlpatterns = [
    path("jobs/<int:job_id>/", page, name="job"),
    path("jobs/<int:job_id>/live/", live, name="job-live"),
    path("jobs/<int:job_id>/status/", status, name="job-status"),
    path("jobs/<int:job_id>/output/<slug:stream>/", output, name="job-output"),
    path("jobs/<int:job_id>/<slug:verb>/", act, name="job-action"),
]
