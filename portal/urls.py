"""Each module of pages, and of the API, has its own routes."""

from django.contrib import admin
from django.urls import include, path

from portal.api import commands
from portal.pages import errors

admin.autodiscover()
handler500 = errors.server_error

PAGES = (
    "sign_in",
    "passwords",
    "dashboard",
    "job_list",
    "submit",
    "job_templates",
    "job_page",
    "cluster",
    "using",
    "terminal",
    "overview",
    "what_if",
    "monitoring",
    "projects",
    "members",
    "allocations",
    "profile",
    "addresses",
    "files",
    "importing",
)
API = (
    "schema",
    "commands",
    "announcements",
    "jobs",
    "terminals",
    "composer",
    "job_templates",
    "job_records",
    "one_job",
    "oversight",
    "site",
    "cluster",
    "reservations",
    "using",
    "projects",
    "leading",
    "profile",
    "files",
)
urlpatterns = [
    *(path("", include(f"portal.pages.{module}")) for module in PAGES),
    *(path("api/v1/", include(f"portal.api.{module}")) for module in API),
    path("fairway.pyz", commands.client),
    path("admin/", admin.site.urls),
]
