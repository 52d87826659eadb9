import codecs
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import path
from django.utils import timezone
from django.views.decorators.http import require_POST

from portal import intake
from portal.pages.requests import SignedIn
from scheduling import output as job_output
from scheduling import site_view
from scheduling.dialects import DIALECTS, hostlist
from scheduling.indices import MAX_INDEX
from scheduling.lifecycle import control
from scheduling.lifecycle.batch import Actor
from scheduling.lifecycle.finding import Selection
from scheduling.models import Job
from scheduling.outlook import Reader
from scheduling.refusals import Refusal
from scheduling.units import KB

TAIL_BYTES = 64 * KB  # A page shows the end of a log, so a long one costs no more than a short one.
ROWS_SHOWN = 50


class Position(forms.Form):
    task = forms.IntegerField(required=False, min_value=0, max_value=MAX_INDEX)
    attempt = forms.IntegerField(required=False)
    offset = forms.IntegerField(required=False, min_value=0, max_value=2**62)


def _position(request: SignedIn) -> dict[str, Any]:
    form = Position(request.GET)
    if not form.is_valid():
        raise Http404
    return form.cleaned_data


def _job(job_id: int) -> Job:
    return get_object_or_404(Job.objects.select_related("owner", "project", "queue"), id=job_id)


def _readable(text: str) -> str:
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def _status(request: SignedIn, job: Job) -> dict[str, Any]:
    index, is_open = _position(request)["task"], job.is_open_to(request.user)
    attempt = job_output.latest_attempt(job, index)
    if job.spec.interactive:
        attempt = job.attempts.exclude(started_at=None).last()
    live = job.tasks.filter(ended_at=None)
    suspended = job.state == "suspended"
    tasks = list(job.tasks.order_by("first_index")[: ROWS_SHOWN + 1]) if job.array else []
    return {
        "job": job,
        "is_open": is_open,
        "dialect": DIALECTS[job.dialect].title,
        "attempt": attempt,
        "nodes": attempt and hostlist.fold(attempt.node_names),
        "expected": Reader(site_view.current()).of(job) if job.state == "queued" else None,
        "elapsed": attempt and attempt.elapsed_seconds(timezone.now(), suspended),
        "is_held": live.exclude(holds="").exists(),
        "events": list(job.events.order_by("-id")[:ROWS_SHOWN])[::-1] if is_open else [],
        "stdout_path": attempt and _readable(attempt.stdout),
        "tasks": tasks[:ROWS_SHOWN],
        "has_more_tasks": len(tasks) > ROWS_SHOWN,
    }


@login_required
def page(request: SignedIn, job_id: int) -> HttpResponse:
    job = _job(job_id)
    context = _status(request, job)
    if context["is_open"]:
        spec = job.spec
        is_joined = spec.join or not (
            spec.stderr or DIALECTS[job.dialect].default_output(spec, "stderr")[0]
        )
        streams = {"stdout": "Output"} | ({} if is_joined else {"stderr": "Errors"})
        context |= {"script": _readable(job.payload.script), "streams": streams}
        context["task"] = _position(request)["task"]
    return render(request, "jobs/job.html", context)


@login_required
def status(request: SignedIn, job_id: int) -> HttpResponse:
    return render(request, "jobs/status_update.html", _status(request, _job(job_id)))


@login_required
def output(request: SignedIn, job_id: int, stream: str) -> HttpResponse:
    """What has been written since `offset`, followed by the element that asks for more."""
    job, position = _job(job_id), _position(request)
    if not job.is_open_to(request.user):
        raise PermissionDenied
    attempt = job_output.latest_attempt(job, position["task"])
    context = {**position, "job": job, "stream": stream, "more": not job.ended_at}
    if not attempt:
        context["note"] = "It did not run." if job.ended_at else "It has not started yet."
        return render(request, "jobs/output.html", context)
    offset = position["offset"] if position["attempt"] == attempt.pk else None
    try:
        start = -TAIL_BYTES if offset is None else offset
        excerpt = job_output.read(attempt, stream, start, TAIL_BYTES, request.user)
        if excerpt.size - excerpt.offset > 8 * TAIL_BYTES:  # It writes faster than anyone reads.
            excerpt = job_output.read(attempt, stream, -TAIL_BYTES, TAIL_BYTES, request.user)
    except Refusal as refusal:
        return render(request, "jobs/output.html", {**context, "note": f"Fairway {refusal}"})
    end = excerpt.offset + len(excerpt.data)
    more = context["more"] or end < excerpt.size
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    context |= {
        "text": decoder.decode(excerpt.data, final=not more),
        "skipped": max(excerpt.offset - (offset or 0), 0),
        "attempt": attempt.pk,
        "offset": end - len(decoder.getstate()[0]),  # Half a character is read again.
        "more": more,
        "note": "" if excerpt.size else "Nothing so far." if more else "Nothing was written.",
    }
    return render(request, "jobs/output.html", context)


@login_required
@require_POST
def act(request: SignedIn, job_id: int, verb: str) -> HttpResponse:
    job = _job(job_id)
    if verb not in control.BY_VERB:
        raise Http404
    if not job.is_open_to(request.user):
        raise PermissionDenied
    actor = Actor(request.user, intake.HOST)
    [result] = control.perform(control.BY_VERB[verb](), [Selection(job.id)], actor)
    if result.refusal:
        messages.error(request, f"Nothing was done: {result.refusal}.")
    return redirect(job)


urlpatterns = [
    path("jobs/<int:job_id>/", page, name="job"),
    path("jobs/<int:job_id>/status/", status, name="job-status"),
    path("jobs/<int:job_id>/output/<slug:stream>/", output, name="job-output"),
    path("jobs/<int:job_id>/<slug:verb>/", act, name="job-action"),
]
