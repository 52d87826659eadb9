"""The admin page for job templates."""

from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest

from scheduling.admin.base import AuditedAdmin
from scheduling.models import Template


@admin.register(Template)
class TemplateAdmin(AuditedAdmin):
    """Edits job templates. A new one belongs to its author unless an owner is chosen."""

    list_display = ("name", "owner", "project", "site_wide")
    list_filter = ("site_wide",)
    search_fields = ("name", "description", "owner__username")
    autocomplete_fields = ("owner", "project")
    list_select_related = ("owner", "project")
    for_superusers = ("owner",)

    def get_queryset(self, request: HttpRequest) -> Any:
        """Limit lesser staff to the site's templates and their own, since users run them."""
        templates = super().get_queryset(request)
        allowed = Q(site_wide=True) | Q(owner=request.user.pk)
        return templates if request.user.is_superuser else templates.filter(allowed)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        obj.owner_id = obj.owner_id or request.user.pk
        super().save_model(request, obj, form, change)
