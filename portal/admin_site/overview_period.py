"""The form for the period of the site overview, which its page and its API share."""

from datetime import timedelta
from typing import Any

from django import forms

from portal.projects.permissions import PeriodForm
from scheduling.accounting import days
from scheduling.reports.overview import MAX_DAYS

DEFAULT_DAYS = 30


class SitePeriod(PeriodForm):
    """A period that ends today at the latest, and defaults to the last 30 days."""

    def clean(self) -> dict[str, Any]:
        given = super().clean()
        today = days.today()
        until = min(given.get("until") or today, today)
        since = given.get("since") or until - timedelta(days=DEFAULT_DAYS - 1)
        if since > until:
            raise forms.ValidationError("The period has not begun yet.")
        if (until - since).days >= MAX_DAYS:
            raise forms.ValidationError("Choose ten years at most.")
        return {"since": since, "until": until}
