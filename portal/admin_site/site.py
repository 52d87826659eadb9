"""The admin's front page and menu, grouped by what admins do."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.utils.text import slugify

from scheduling.config import validation

# The menu. An entry is a model's name, or the title and URL of a page that has no model.
GROUPS: dict[str, tuple[str | tuple[str, str], ...]] = {
    "Watch": (("Site overview", "/admin/overview/"), "Job", "Announcement", "LogEntry"),
    "Cluster": ("Node", "Queue", "Reservation", "ParallelEnvironment", "Resource"),
    "Policy": ("Site", "Qos", "Limit", ("Try before saving", "/admin/what-if/"), "Template"),
    "Projects": ("Project", "Allocation", "AllocationRequest", "Charge"),
    "People": ("User", "Group", "Token", ("Import", "/admin/import/")),
    "Sign-on": ("Identity", "GroupRule", "AccessAttempt"),
    "Records": ("Task", "Attempt", "Event", "Mail"),
}
_MENU_TITLES = {"LogEntry": "Audit log", "Mail": "Mail", "AccessAttempt": "Failed sign-ins"}


class FairwayAdminSite(admin.AdminSite):
    """Django's admin site, with Fairway's menu and configuration problems on its front page."""

    site_header = site_title = "Fairway admin"
    index_title = "Run the cluster"

    def register(self, model_or_iterable: Any, admin_class: Any = None, **options: Any) -> None:
        """Register a model, unless the admin class is django-q2's.

        A row in django-q2's tables can call any function, so admins must not edit them.
        """
        if not getattr(admin_class, "__module__", "").startswith("django_q."):
            super().register(model_or_iterable, admin_class, **options)

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        """Return the menu, grouped by `GROUPS` rather than by app. Other models go last."""
        apps = super().get_app_list(request)
        ungrouped = {model["object_name"]: model for app in apps for model in app["models"]}
        groups: dict[str, list[Any]] = {title: [] for title in GROUPS}
        for title, entries in GROUPS.items():
            for entry in entries:
                if isinstance(entry, tuple):
                    name, url = entry
                    if request.user.is_superuser:
                        groups[title].append(
                            {"name": name, "object_name": slugify(name), "admin_url": url}
                        )
                elif model := ungrouped.pop(entry, None):
                    groups[title].append(model | {"name": _MENU_TITLES.get(entry, model["name"])})
        groups["Records"] += ungrouped.values()
        return [
            {"name": title, "app_label": title.lower(), "models": models}
            | {"app_url": f"/admin/#{title.lower()}"}
            for title, models in groups.items()
            if models
        ]

    def index(self, request: HttpRequest, extra_context: Any = None) -> TemplateResponse:
        findings = validation.find_contradictions() if request.user.is_superuser else []
        return super().index(request, {"findings": findings, **(extra_context or {})})

    def app_index(
        self, request: HttpRequest, app_label: str, extra_context: Any = None
    ) -> TemplateResponse:
        """Show the front page, since the menu is not divided by app."""
        return self.index(request, extra_context)
