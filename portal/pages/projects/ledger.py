"""A project's books. Every figure is a link to the ledger entries behind it."""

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

from portal.pages.requests import SignedIn
from portal.projects import usage_csv
from portal.projects.permissions import Access, Period, access, visible_to
from scheduling.accounting import (
    days,
    ledger,
    member_caps,
    project_status,
    reports,
    reservation_charges,
)
from scheduling.accounting.reports import Figures, UsageQuery
from scheduling.accounting.waits import BANDS
from scheduling.config import cluster_config
from scheduling.models import Attempt, Usage
from scheduling.planner.cluster import UNLIMITED

ENTRIES_SHOWN = 100
MONTHS_DRAWN, BARS_DRAWN = 36, 12


class Entries(Period):
    wait = forms.ChoiceField(choices=[band[:2] for band in BANDS], required=False)
    page = forms.IntegerField(required=False, min_value=1, max_value=10**6)


@login_required
def index(request: SignedIn) -> HttpResponse:
    projects, today = list(visible_to(request.user)), days.today()
    lately = Usage.objects.filter(day__gt=today - timedelta(days=project_status.PACE_DAYS))
    used = dict(lately.values_list("project").annotate(Sum("core_seconds")))
    left = {n: cores for n, (cores, _) in ledger.balances(today).items() if cores < UNLIMITED / 2}
    led = set(request.user.memberships.filter(lead=True).values_list("project", flat=True))
    rows = [(p, used.get(p.pk, 0), left.get(p.name), p.pk in led) for p in projects]
    return render(request, "projects/list.html", {"rows": rows})


def _books(request: SignedIn, name: str, form: Period) -> tuple[Access, UsageQuery, dict[str, Any]]:
    """With a period that makes no sense, all the books are shown, and a notice."""
    allowed = access(request.user, name)
    chosen = form.cleaned_data if form.is_valid() else {}
    extract = UsageQuery(
        allowed.project, **{n: chosen[n] for n in Period.base_fields if n in chosen}
    )
    allowed.own(extract)
    context = {"project": allowed.project, "leads": allowed.leads, "form": form, "extract": extract}
    return allowed, extract, context


def _report(allowed: Access, extract: UsageQuery) -> dict[str, Any]:
    report, name = reports.report(extract), allowed.user.username
    if not allowed.leads:
        report = replace(report, by_user={name: report.by_user.get(name, Figures())})
    first, last = extract.since or date.min, extract.until or date.max
    months = [
        (month, str(max(month, first)), str(min(reports.last_day(month), last)), figures)
        for month, figures in report.by_month.items()
    ]
    return {"report": report, "months": months, "budgets": project_status.budgets(extract.project)}


def _chart(bars: list[tuple[str, Figures]], kind: str = "core") -> dict[str, Any]:
    data = [round(getattr(figures, f"{kind.lower()}_seconds") / 3600, 2) for _, figures in bars]
    labels, series = [label or "corrections" for label, _ in bars], {"label": "Used", "data": data}
    return {"type": "bar", "labels": labels, "series": [series], "unit": f"{kind}-hours"}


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
def page(request: SignedIn, name: str) -> HttpResponse:
    allowed, extract, context = _books(request, name, Period(request.GET, label_suffix=""))
    context |= _report(allowed, extract)
    report, today = context["report"], days.today()
    current = [each for each in context["budgets"].allocations if each.covers(today)]
    months = [(f"{month:%b %Y}", use) for month, use in report.by_month.items()][-MONTHS_DRAWN:]
    start = member_caps.period_start(current, today)
    running = Attempt.objects.filter(ended_at=None, job__project=allowed.project)
    context |= {
        "current": current,
        "reservations": reservation_charges.unsettled().filter(project=allowed.project),
        "running": running.values("job").distinct().count(),
        "counted_from": start if start > date.min else "",
        "share": project_status.fair_share(allowed.project, cluster_config.current()),
        "core_chart": _chart(months),
        "gpu_chart": report.total.gpu_seconds and _chart(months, "GPU"),
        "member_chart": allowed.leads and _chart([*report.by_user.items()][:BARS_DRAWN]),
        "queue_chart": _chart([*report.by_queue.items()][:BARS_DRAWN]),
        "wait_count": sum(report.waits.values()),
        "wasteful": reports.most_wasteful(allowed.own(extract)),
        "periods": _periods(today),
        "today": today,
    }
    return render(request, "projects/project.html", context)


@login_required
def statement(request: SignedIn, name: str) -> HttpResponse:
    allowed, extract, context = _books(request, name, Period(request.GET))
    corrections = allowed.own(extract).charges.filter(attempt=None).select_related("user")
    context |= _report(allowed, extract)
    context |= {
        "corrections": corrections.order_by("day", "id"),
        "site": cluster_config.current().site,
    }
    return render(request, "projects/statement.html", context)


@login_required
def entries(request: SignedIn, name: str) -> HttpResponse:
    allowed, extract, context = _books(request, name, form := Entries(request.GET))
    extract, chosen = allowed.own(extract), form.cleaned_data
    charges, number = extract.charges, chosen.get("page") or 1
    if band := next((band for band in BANDS if band.key == chosen.get("wait")), None):
        charges = charges.filter(wait_seconds__gte=band.least, wait_seconds__lt=band.most)
    charges = charges.select_related("job", "user", "attempt__task").order_by("-day", "-id")
    found = list(charges[(number - 1) * ENTRIES_SHOWN : number * ENTRIES_SHOWN + 1])
    context |= {
        "extract": extract,
        "band": band,
        "report": reports.report(extract),
        "entries": found[:ENTRIES_SHOWN],
        "number": number,
        "has_more": len(found) > ENTRIES_SHOWN,
    }
    return render(request, "projects/entries.html", context)


@login_required
def usage(request: SignedIn, name: str) -> HttpResponseBase:
    allowed, extract, _ = _books(request, name, form := Period(request.GET))
    if not form.is_valid():
        return HttpResponseBadRequest(form.complaint, content_type="text/plain")
    return usage_csv.response(allowed.own(extract))


urlpatterns = [
    path("projects/", index, name="projects"),
    path("projects/<str:name>/", page, name="project"),
    path("projects/<str:name>/ledger/", entries, name="project-ledger"),
    path("projects/<str:name>/statement/", statement, name="project-statement"),
    path("projects/<str:name>/usage.csv", usage, name="project-csv"),
]
