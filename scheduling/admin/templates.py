from django.contrib import admin

from scheduling.models import Template


@admin.register(Template)
class TemplateAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = ("name", "owner", "project", "site_wide")
    list_filter = ("site_wide",)
    search_fields = ("name", "description", "owner__username")
    autocomplete_fields = ("owner", "project")
