"""The admin page for announcements."""

from django.contrib import admin
from django.utils import timezone

from scheduling.admin.base import AuditedAdmin
from scheduling.models import Announcement


@admin.register(Announcement)
class AnnouncementAdmin(AuditedAdmin):
    """Lists announcements, with whether each is shown now."""

    list_display = ("title", "level", "shown", "starts_at", "ends_at")
    list_filter = ("level",)
    search_fields = ("title", "text")
    deletes_in_bulk = True

    def shown(self, row: Announcement) -> str:
        now = timezone.now()
        if now < row.starts_at:
            return "later"
        return "over" if row.ends_at and row.ends_at < now else "now"
