"""The job list: its filters, its paging and its bulk actions.

To add a column, edit templates/jobs/table.html, which the dashboard shares. The filters are in
portal/jobs/filters.py.
"""

from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import path

from portal.jobs.filters import JOB_SUMMARIES, JobFilter
from portal.pages.requests import SignedInRequest
from scheduling import privacy
from scheduling.config import cluster_config
from scheduling.core import units
from scheduling.lifecycle import job_actions
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Job
from scheduling.reports.estimates import StartEstimate, StartEstimator

PAGE_SIZE = 50
MAX_COUNTED = 1000  # To count a long history would take longer than to show a page of it.


class ListOptionsForm(forms.Form):
    """The page's own options, beside the filters that it shares with the API."""

    who = forms.ChoiceField(choices=[("", "My jobs"), ("all", "Everyone's jobs")], required=False)
    before = forms.IntegerField(required=False, min_value=1, max_value=2**62)


class BulkActionForm(forms.Form):
    """An action, and the jobs that were ticked for it."""

    verb = forms.ChoiceField(choices=[(verb, verb) for verb in job_actions.BULK_ACTIONS])
    job = forms.ModelMultipleChoiceField(Job.objects.only("id"))


def with_start_estimates(jobs: list[Job]) -> list[tuple[Job, StartEstimate]]:
    """Pair each job with its start estimate. These are the rows of jobs/table.html."""
    estimator = StartEstimator(cluster_config.current())
    return [
        (job, estimator.estimate(job) if job.state == "queued" else StartEstimate()) for job in jobs
    ]


@login_required
def job_list(request: SignedInRequest) -> HttpResponse:
    if request.method == "POST":
        _perform_bulk_action(request)
        return redirect(request.get_full_path())
    options = ListOptionsForm(request.GET)
    job_filter = JobFilter(request.GET, privacy.visible_jobs(request.user, JOB_SUMMARIES))
    job_filter.form.label_suffix = ""
    options.is_valid()  # An invalid filter is ignored, and the page shows its error.
    jobs = job_filter.qs
    chosen = options.cleaned_data | job_filter.form.cleaned_data
    if not (chosen.get("who") or chosen.get("user")):
        jobs = jobs.filter(owner=request.user)
    # The search asks for ids alone, which an index can give without the rows.
    all_ids = jobs.values_list("id", flat=True)
    ids = list(all_ids[: MAX_COUNTED + 1])
    count = len(ids)
    before = chosen.get("before")
    if before:
        ids = list(all_ids.filter(id__lt=before)[: PAGE_SIZE + 1])
    shown = list(JOB_SUMMARIES.filter(id__in=ids[:PAGE_SIZE]))
    for job in shown:  # These instances are only shown, and never saved.
        job.reason = privacy.visible_text(request.user, job, job.reason)
    context: dict[str, Any] = {
        "filters": options,
        "form": job_filter.form,
        "chips": _filter_chips(request, job_filter),
        "rows": with_start_estimates(shown),
        "count": count,
        "more_than": MAX_COUNTED if count > MAX_COUNTED else 0,
        "older": ids[PAGE_SIZE - 1] if len(ids) > PAGE_SIZE else None,
        "is_first": not before,
        "bulk_actions": job_actions.BULK_ACTIONS.values(),
    }
    return render(request, "jobs/results.html" if request.htmx else "jobs/list.html", context)


def _filter_chips(request: SignedInRequest, job_filter: JobFilter) -> list[tuple[str, str]]:
    """Return the text of each active filter, with the query string that removes it."""
    chips = []
    for name, value in job_filter.form.cleaned_data.items():
        if value:
            query = request.GET.copy()
            query.pop(name)
            query.pop("before", None)
            text = " or ".join(value) if isinstance(value, list) else value
            chips.append((f"{job_filter.form[name].label}: {text}", query.urlencode()))
    return chips


def _perform_bulk_action(request: SignedInRequest) -> None:
    form = BulkActionForm(request.POST)
    if not form.is_valid():
        messages.error(request, "Nothing was done: tick some jobs first.")
        return
    action = job_actions.BULK_ACTIONS[form.cleaned_data["verb"]]
    selections = [Selection(job.id) for job in form.cleaned_data["job"]]
    results = job_actions.perform_in_bulk(selections, action.verb, request.user)
    for refusal in [result.refusal for result in results if result.refusal][:5]:
        messages.warning(request, f"Not {action.past_tense}: {refusal}.")
    changed = [result for result in results if result.changes]
    messages.success(request, f"{units.format_count(len(changed), 'job')} {action.past_tense}.")


urlpatterns = [path("jobs/", job_list, name="jobs")]
