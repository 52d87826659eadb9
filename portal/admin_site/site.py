"""The admin's front page and menu, grouped by what admins do."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.utils.text import slugify

from scheduling.config import validation

# A model's name, or the title and address of a page that is no table.
GROUPS: dict[str, tuple[str | tuple[str, str], ...]] = {
    "Watch": (("Site overview", "/admin/overview/"), "Job", "Announcement", "LogEntry"),
    "Cluster": ("Node", "Queue", "Reservation", "ParallelEnvironment", "Resource"),
    "Policy": ("Site", "Limit", ("Try before saving", "/admin/what-if/"), "Template"),
    "Projects": ("Project", "Allocation", "AllocationRequest", "Charge"),
    "People": ("User", "Group", "Token", ("Import", "/admin/import/")),
    "Sign-on": ("Identity", "GroupRule", "AccessAttempt"),
    "Records": ("Task", "Attempt", "Event", "Mail"),
}
_NAMES = {"LogEntry": "Audit log", "Mail": "Mail", "AccessAttempt": "Failed sign-ins"}


class FairwayAdminSite(admin.AdminSite):
    site_header = site_title = "Fairway admin"
    index_title = "Run the cluster"

    def register(self, model_or_iterable: Any, admin_class: Any = None, **options: Any) -> None:
        """django-q2's tables are Fairway's own, and a row in them can call any function."""
        if not getattr(admin_class, "__module__", "").startswith("django_q."):
            super().register(model_or_iterable, admin_class, **options)

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        apps = super().get_app_list(request)
        tables = {model["object_name"]: model for app in apps for model in app["models"]}
        groups: dict[str, list[Any]] = {title: [] for title in GROUPS}
        for title, entries in GROUPS.items():
            for entry in entries:
                if isinstance(entry, tuple):
                    page = {"name": entry[0], "object_name": slugify(entry[0])}
                    groups[title] += [page | {"admin_url": entry[1]}] * request.user.is_superuser
                elif table := tables.pop(entry, None):
                    groups[title].append(table | {"name": _NAMES.get(entry, table["name"])})
        groups["Records"] += tables.values()
        return [
            {"name": title, "app_label": title.lower(), "models": models}
            | {"app_url": f"/admin/#{title.lower()}"}
            for title, models in groups.items()
            if models
        ]

    def index(self, request: HttpRequest, extra_context: Any = None) -> TemplateResponse:
        findings = validation.find() if request.user.is_superuser else []
        return super().index(request, {"findings": findings, **(extra_context or {})})

    def app_index(
        self, request: HttpRequest, app_label: str, extra_context: Any = None
    ) -> TemplateResponse:
        return self.index(request, extra_context)
