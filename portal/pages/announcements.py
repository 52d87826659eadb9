"""The context processor that puts urgent announcements on every page."""

from typing import Any

from django.http import HttpRequest

from scheduling.models import Announcement


def urgent_announcements(request: HttpRequest) -> dict[str, Any]:
    """Provide the announcements lazily, so that a fragment without them makes no query."""
    return {"urgent_announcements": lambda: Announcement.current().filter(level="urgent")}
