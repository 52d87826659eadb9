from typing import Any

from django.http import HttpRequest

from scheduling.models import Announcement


def for_every_page(request: HttpRequest) -> dict[str, Any]:
    """Lazy, so a fragment that does not show them makes no query."""
    return {"urgent_announcements": lambda: Announcement.current().filter(level="urgent")}
