"""The admins' overview of the whole site."""

from datetime import timedelta
from typing import Any

from django.http import HttpResponse
from django.urls import path

from portal.admin_site.overview_period import SitePeriod
from portal.pages.admin.base import for_admins, show
from portal.pages.requests import SignedIn
from scheduling.accounting import days
from scheduling.accounting.waits import BANDS
from scheduling.reports.overview import Day, overview

MAX_BARS, PROJECTS_SHOWN = 100, 15
PERIODS = {"7 days": 7, "30 days": 30, "90 days": 90, "A year": 365}


def _chart(days: list[Day], kind: str, capacity: int) -> dict[str, Any]:
    """How many were busy on average: by day or, if there are many, by whole weeks."""
    step = 1 if len(days) <= MAX_BARS else 7 * -(-len(days) // (7 * MAX_BARS))
    bars = [days[start : start + step] for start in range(0, len(days), step)]
    busy = [
        sum(getattr(day, f"{kind.lower()}_seconds") for day in bar)
        / (sum(day.seconds for day in bar) or 1)
        for bar in bars
    ]
    return {
        "type": "bar",
        "labels": [f"{bar[0].day:%-d %b{' %Y' * (step > 1)}}" for bar in bars],
        "series": [
            {"label": "In use", "data": [round(count, 2) for count in busy]},
            {"label": "Capacity", "data": [capacity] * len(bars), "limit": True},
        ],
        "unit": f"{kind}s",
    }


@for_admins
def page(request: SignedIn) -> HttpResponse:
    complaint = (form := SitePeriod(request.GET)).complaint
    if complaint:
        (form := SitePeriod({})).is_valid()
    found, today = overview(**form.cleaned_data), days.today()
    context = {
        "found": found,
        "complaint": complaint,
        "period": f"since={found.since}&until={found.until}",
        "periods": {
            label: f"since={today - timedelta(days=days - 1)}&until={today}"
            for label, days in PERIODS.items()
        },
        "core_chart": _chart(found.days, "core", found.cores),
        "gpu_chart": found.gpus and _chart(found.days, "GPU", found.gpus),
        "bands": BANDS,
        "projects": found.projects[:PROJECTS_SHOWN],
    }
    return show(request, "overview", "Site overview", context)


urlpatterns = [path("admin/overview/", page, name="overview")]
