"""The period of the site's overview, as its page and its API take it."""

from datetime import timedelta
from typing import Any

from django import forms

from portal.projects.permissions import Period
from scheduling.accounting import days
from scheduling.reports.overview import MAX_DAYS

USUAL_DAYS = 30


class SitePeriod(Period):
    def clean(self) -> dict[str, Any]:
        given, today = super().clean(), days.today()
        until = min(given.get("until") or today, today)
        since = given.get("since") or until - timedelta(days=USUAL_DAYS - 1)
        if since > until:
            raise forms.ValidationError("The period has not begun yet.")
        if (until - since).days >= MAX_DAYS:
            raise forms.ValidationError("Choose ten years at most.")
        return {"since": since, "until": until}
