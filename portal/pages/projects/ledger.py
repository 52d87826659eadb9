"""The project list, and a project's usage page, statement, ledger entries and CSV export.

Every figure on the usage page links to the ledger entries behind it.
"""

from dataclasses import replace
from datetime import date, timedelta
from typing import Any

from django import forms
from django.contrib.auth.decorators import login_required
from django.db.models import Sum
from django.http import HttpResponse, HttpResponseBadRequest
from django.http.response import HttpResponseBase
from django.shortcuts import render
from django.urls import path

from portal.pages.requests import SignedInRequest
from portal.projects import usage_csv
from portal.projects.permissions import PeriodForm, ProjectAccess, check_access, visible_to
from scheduling.accounting import (
    balances,
    days,
    member_caps,
    project_status,
    reports,
    reservation_charges,
)
from scheduling.accounting.reports import Figures, UsageQuery
from scheduling.accounting.waits import BANDS
from scheduling.config import cluster_config
from scheduling.models import Attempt, Charge, Usage
from scheduling.planner.cluster import UNLIMITED

ENTRIES_SHOWN = 100
CORRECTIONS_SHOWN = 1000  # In a statement.
MONTHS_DRAWN = 36
BARS_DRAWN = 12


class EntryFilterForm(PeriodForm):
    """The filters of the list of ledger entries."""

    wait = forms.ChoiceField(choices=[(band.key, band.label) for band in BANDS], required=False)
    page = forms.IntegerField(required=False, min_value=1, max_value=10**6)


@login_required
def project_list(request: SignedInRequest) -> HttpResponse:
    projects = list(visible_to(request.user))
    today = days.today()
    recent_usage = Usage.objects.filter(day__gt=today - timedelta(days=project_status.PACE_DAYS))
    used = dict(recent_usage.values_list("project").annotate(Sum("core_seconds")))
    left = {
        name: cores
        for name, (cores, _) in balances.by_project(today).items()
        if cores < UNLIMITED / 2
    }
    led = set(request.user.memberships.filter(lead=True).values_list("project", flat=True))
    rows = [
        (project, used.get(project.pk, 0), left.get(project.name), project.pk in led)
        for project in projects
    ]
    return render(request, "projects/list.html", {"rows": rows})


def _open_project(
    request: SignedInRequest, name: str, form: PeriodForm
) -> tuple[ProjectAccess, UsageQuery, dict[str, Any]]:
    """Check the user's access, and return it with the query and the context that all pages share.

    If the period is not valid, the whole ledger is shown, with a notice.
    """
    access = check_access(request.user, name)
    chosen = form.cleaned_data if form.is_valid() else {}
    query = UsageQuery(
        access.project, **{key: chosen[key] for key in PeriodForm.base_fields if key in chosen}
    )
    access.restrict(query)  # This refuses a member who asks for another member's usage.
    context = {"project": access.project, "leads": access.leads, "form": form, "query": query}
    return access, query, context


def _report_context(access: ProjectAccess, query: UsageQuery) -> dict[str, Any]:
    report = reports.report(query)
    name = access.user.username
    if not access.leads:
        report = replace(report, by_user={name: report.by_user.get(name, Figures())})
    first = query.since or date.min
    last = query.until or date.max
    months = [
        (month, str(max(month, first)), str(min(reports.last_day(month), last)), figures)
        for month, figures in report.by_month.items()
    ]
    return {
        "report": report,
        "months": months,
        "budgets": project_status.budget_status(query.project),
    }


def _chart(bars: list[tuple[str, Figures]], resource: str = "core") -> dict[str, Any]:
    data = [round(getattr(figures, f"{resource.lower()}_seconds") / 3600, 2) for _, figures in bars]
    labels = [label or "corrections" for label, _ in bars]
    series = {"label": "Used", "data": data}
    return {"type": "bar", "labels": labels, "series": [series], "unit": f"{resource}-hours"}


def _periods(today: date) -> dict[str, str]:
    month = today.replace(day=1)
    before = (month - timedelta(days=1)).replace(day=1)
    return {
        "This month": f"since={month}",
        "Last month": f"since={before}&until={reports.last_day(before)}",
        "This year": f"since={month.replace(month=1)}",
        "All time": "",
    }


@login_required
def project_page(request: SignedInRequest, name: str) -> HttpResponse:
    """Show a project's budgets, fair share and usage in a period."""
    access, query, context = _open_project(request, name, PeriodForm(request.GET, label_suffix=""))
    context |= _report_context(access, query)
    report = context["report"]
    today = days.today()
    current = [
        allocation for allocation in context["budgets"].allocations if allocation.covers(today)
    ]
    months = [(f"{month:%b %Y}", use) for month, use in report.by_month.items()][-MONTHS_DRAWN:]
    start = member_caps.period_start(current, today)
    running = Attempt.objects.filter(ended_at=None, job__project=access.project)
    context |= {
        "current": current,
        "reservations": reservation_charges.not_fully_charged().filter(project=access.project),
        "running": running.values("job").distinct().count(),
        "counted_from": start if start > date.min else "",
        "share": project_status.fair_share_status(access.project, cluster_config.current()),
        "core_chart": _chart(months),
        "gpu_chart": report.total.gpu_seconds and _chart(months, "GPU"),
        "member_chart": access.leads and _chart([*report.by_user.items()][:BARS_DRAWN]),
        "queue_chart": _chart([*report.by_queue.items()][:BARS_DRAWN]),
        "wait_count": sum(report.waits.values()),
        "wasteful": reports.most_wasteful(access.restrict(query)),
        "periods": _periods(today),
        "today": today,
    }
    return render(request, "projects/project.html", context)


@login_required
def statement(request: SignedInRequest, name: str) -> HttpResponse:
    """Show a period's usage and corrections as a page for printing."""
    access, query, context = _open_project(request, name, PeriodForm(request.GET))
    corrections = access.restrict(query).charges.filter(attempt=None).select_related("user")
    context |= _report_context(access, query)
    context |= {
        "corrections": corrections.order_by("day", "id")[:CORRECTIONS_SHOWN],
        "unlisted": corrections[CORRECTIONS_SHOWN:].count(),
        "site": cluster_config.current().site,
    }
    return render(request, "projects/statement.html", context)


@login_required
def ledger_entries(request: SignedInRequest, name: str) -> HttpResponse:
    form = EntryFilterForm(request.GET)
    access, query, context = _open_project(request, name, form)
    query = access.restrict(query)
    chosen = form.cleaned_data
    charges = query.charges
    number = chosen.get("page") or 1
    band = next((band for band in BANDS if band.key == chosen.get("wait")), None)
    if band:
        charges = charges.filter(
            wait_seconds__gte=band.min_seconds, wait_seconds__lt=band.max_seconds
        )
    # The ids come first, since an index can give them without reading the earlier pages' rows.
    all_ids = charges.order_by("-day", "-id").values_list("id", flat=True)
    ids = list(all_ids[(number - 1) * ENTRIES_SHOWN : number * ENTRIES_SHOWN + 1])
    entries = Charge.objects.filter(id__in=ids[:ENTRIES_SHOWN]).order_by("-day", "-id")
    entries = entries.select_related("job", "user", "attempt__task")
    context |= {
        "query": query,
        "band": band,
        "report": reports.report(query),
        "entries": entries.defer("job__spec_json", "attempt__placement"),
        "number": number,
        "has_more": len(ids) > ENTRIES_SHOWN,
    }
    return render(request, "projects/entries.html", context)


@login_required
def usage_download(request: SignedInRequest, name: str) -> HttpResponseBase:
    form = PeriodForm(request.GET)
    access, query, _ = _open_project(request, name, form)
    if not form.is_valid():
        return HttpResponseBadRequest(form.error_text, content_type="text/plain")
    return usage_csv.response(access.restrict(query))


urlpatterns = [
    path("projects/", project_list, name="projects"),
    path("projects/<str:name>/", project_page, name="project"),
    path("projects/<str:name>/ledger/", ledger_entries, name="project-ledger"),
    path("projects/<str:name>/statement/", statement, name="project-statement"),
    path("projects/<str:name>/usage.csv", usage_download, name="project-csv"),
]
