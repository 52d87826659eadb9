from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import path

from portal.jobs.filters import SUMMARIES, JobFilter
from portal.pages.requests import SignedIn
from scheduling import privacy
from scheduling.config import cluster_config
from scheduling.core import units
from scheduling.lifecycle import job_actions
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Job
from scheduling.reports.estimates import StartEstimate, StartEstimator

PAGE_SIZE = 50
MAX_COUNTED = 1000  # To count a long history would take longer than to show a page of it.


class Filters(forms.Form):
    """What the page takes beside the filters that it shares with the API."""

    who = forms.ChoiceField(choices=[("", "My jobs"), ("all", "Everyone's jobs")], required=False)
    before = forms.IntegerField(required=False, min_value=1, max_value=2**62)


class Bulk(forms.Form):
    verb = forms.ChoiceField(choices=[(verb, verb) for verb in job_actions.BULK_ACTIONS])
    job = forms.ModelMultipleChoiceField(Job.objects.only("id"))


def with_starts(jobs: list[Job]) -> list[tuple[Job, StartEstimate]]:
    """What `jobs/table.html` shows."""
    reader = StartEstimator(cluster_config.current())
    return [(job, reader.of(job) if job.state == "queued" else StartEstimate()) for job in jobs]


@login_required
def page(request: SignedIn) -> HttpResponse:
    if request.method == "POST":
        _perform_bulk_action(request)
        return redirect(request.get_full_path())
    filters = Filters(request.GET)
    shared = JobFilter(request.GET, SUMMARIES)
    shared.form.label_suffix = ""
    filters.is_valid()  # A filter that makes no sense is left out, and the page says so.
    jobs = shared.qs
    chosen = filters.cleaned_data | shared.form.cleaned_data
    if not (chosen.get("who") or chosen.get("user")):
        jobs = jobs.filter(owner=request.user)
    # The search asks for ids alone, which an index can give without the rows.
    every = jobs.values_list("id", flat=True)
    ids = list(every[: MAX_COUNTED + 1])
    count = len(ids)
    before = chosen.get("before")
    if before:
        ids = list(every.filter(id__lt=before)[: PAGE_SIZE + 1])
    shown = list(SUMMARIES.filter(id__in=ids[:PAGE_SIZE]))
    for job in shown:  # They are never saved.
        job.reason = privacy.text_for(request.user, job, job.reason)
    context: dict[str, Any] = {
        "filters": filters,
        "form": shared.form,
        "chips": _chips(request, shared),
        "rows": with_starts(shown),
        "count": count,
        "more_than": MAX_COUNTED if count > MAX_COUNTED else 0,
        "older": ids[PAGE_SIZE - 1] if len(ids) > PAGE_SIZE else None,
        "is_first": not before,
        "bulk_actions": job_actions.BULK_ACTIONS.values(),
    }
    return render(request, "jobs/results.html" if request.htmx else "jobs/list.html", context)


def _chips(request: SignedIn, shared: JobFilter) -> list[tuple[str, str]]:
    """Each filter in force, with the query that leaves it out."""
    chips = []
    for name, value in shared.form.cleaned_data.items():
        if value:
            (query := request.GET.copy()).pop(name)
            query.pop("before", None)
            text = " or ".join(value) if isinstance(value, list) else value
            chips.append((f"{shared.form[name].label}: {text}", query.urlencode()))
    return chips


def _perform_bulk_action(request: SignedIn) -> None:
    form = Bulk(request.POST)
    if not form.is_valid():
        messages.error(request, "Nothing was done: tick some jobs first.")
        return
    action = job_actions.BULK_ACTIONS[form.cleaned_data["verb"]]
    selections = [Selection(job.id) for job in form.cleaned_data["job"]]
    results = job_actions.perform_in_bulk(selections, action.verb, request.user)
    for refusal in [result.refusal for result in results if result.refusal][:5]:
        messages.warning(request, f"Not {action.past_tense}: {refusal}.")
    changed = [result for result in results if result.changes]
    messages.success(request, f"{units.counted(len(changed), 'job')} {action.past_tense}.")


urlpatterns = [path("jobs/", page, name="jobs")]
