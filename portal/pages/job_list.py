from django import forms
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import render

from portal.pages.requests import SignedIn
from scheduling.models import Job
from scheduling.states import JOB_STATES

PAGE_SIZE = 50


class Filters(forms.Form):
    who = forms.ChoiceField(choices=[("", "My jobs"), ("all", "Everyone's jobs")], required=False)
    state = forms.ChoiceField(
        choices=[("", "Any state"), *((state, state.title()) for state in JOB_STATES)],
        required=False,
    )
    before = forms.IntegerField(required=False, min_value=1, max_value=2**62)


@login_required
def page(request: SignedIn) -> HttpResponse:
    filters = Filters(request.GET)
    filters.is_valid()  # A filter that makes no sense is left out.
    chosen = filters.cleaned_data
    jobs = Job.objects.select_related("owner", "project", "queue").order_by("-id")
    if not chosen.get("who"):
        jobs = jobs.filter(owner=request.user)
    if chosen.get("state"):
        jobs = jobs.filter(state=chosen["state"])
    if chosen.get("before"):
        jobs = jobs.filter(id__lt=chosen["before"])
    found = list(jobs[: PAGE_SIZE + 1])
    older = found[PAGE_SIZE - 1].id if len(found) > PAGE_SIZE else None
    context = {"filters": filters, "jobs": found[:PAGE_SIZE], "older": older}
    return render(request, "jobs/table.html" if request.htmx else "jobs/list.html", context)
