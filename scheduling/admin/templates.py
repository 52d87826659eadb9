from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest

from scheduling.admin.base import AuditedAdmin
from scheduling.models import Template


@admin.register(Template)
class TemplateAdmin(AuditedAdmin):
    list_display = ("name", "owner", "project", "site_wide")
    list_filter = ("site_wide",)
    search_fields = ("name", "description", "owner__username")
    autocomplete_fields = ("owner", "project")
    list_select_related = ("owner", "project")
    for_superusers = ("owner",)

    def get_queryset(self, request: HttpRequest) -> Any:
        """Others run what a template says, so lesser staff reach only the site's and their own."""
        found = super().get_queryset(request)
        own = Q(site_wide=True) | Q(owner=request.user.pk)
        return found if request.user.is_superuser else found.filter(own)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        obj.owner_id = obj.owner_id or request.user.pk
        super().save_model(request, obj, form, change)
