"""The admin's Site overview page: utilisation, waits, projects and failing nodes."""

from datetime import timedelta
from typing import Any

from django.http import HttpResponse
from django.urls import path

from portal.admin_site.overview_period import SitePeriod
from portal.pages.admin.base import render_admin_page, superuser_required
from portal.pages.requests import SignedInRequest
from scheduling.accounting import days
from scheduling.accounting.waits import BANDS
from scheduling.reports.overview import DayUtilisation, build_overview

MAX_BARS = 100
PROJECTS_SHOWN = 15
PERIODS = {"7 days": 7, "30 days": 30, "90 days": 90, "A year": 365}


def _chart(days: list[DayUtilisation], resource: str, capacity: int) -> dict[str, Any]:
    """Chart how many cores or GPUs were busy on average, by day or, for long periods, by weeks."""
    step = 1 if len(days) <= MAX_BARS else 7 * -(-len(days) // (7 * MAX_BARS))
    bars = [days[start : start + step] for start in range(0, len(days), step)]
    busy = [
        sum(getattr(day, f"{resource.lower()}_seconds") for day in bar)
        / (sum(day.seconds for day in bar) or 1)
        for bar in bars
    ]
    date_format = "%-d %b %Y" if step > 1 else "%-d %b"
    return {
        "type": "bar",
        "labels": [format(bar[0].day, date_format) for bar in bars],
        "series": [
            {"label": "In use", "data": [round(count, 2) for count in busy]},
            {"label": "Capacity", "data": [capacity] * len(bars), "limit": True},
        ],
        "unit": f"{resource}s",
    }


@superuser_required
def overview_page(request: SignedInRequest) -> HttpResponse:
    form = SitePeriod(request.GET)
    error = form.error_text
    if error:  # Show the default period, with the error.
        form = SitePeriod({})
        form.is_valid()
    report = build_overview(**form.cleaned_data)
    today = days.today()
    context = {
        "report": report,
        "error": error,
        "period": f"since={report.since}&until={report.until}",
        "periods": {
            label: f"since={today - timedelta(days=days - 1)}&until={today}"
            for label, days in PERIODS.items()
        },
        "core_chart": _chart(report.days, "core", report.cores),
        "gpu_chart": report.gpus and _chart(report.days, "GPU", report.gpus),
        "bands": BANDS,
        "projects": report.projects[:PROJECTS_SHOWN],
    }
    return render_admin_page(request, "overview", "Site overview", context)


urlpatterns = [path("admin/overview/", overview_page, name="overview")]
