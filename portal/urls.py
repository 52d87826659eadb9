"""The root URL configuration. Each module of pages, and of the API, defines its own routes."""

from django.contrib import admin
from django.urls import include, path

from portal.api import commands, files
from portal.pages import errors

admin.autodiscover()
handler500 = errors.server_error

PAGES = (
    "account.sign_in",
    "account.passwords",
    "dashboard",
    "jobs.job_list",
    "jobs.submit",
    "jobs.job_templates",
    "jobs.job_page",
    "cluster",
    "cluster_guide",
    "jobs.terminal",
    "admin.overview",
    "admin.what_if",
    "monitoring",
    "projects.ledger",
    "projects.members",
    "projects.allocations",
    "account.profile",
    "account.addresses",
    "files",
    "admin.importing",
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
    "job_detail",
    "admin_reports",
    "site",
    "cluster",
    "reservations",
    "cluster_guide",
    "projects",
    "project_members",
    "profile",
    "files",
)
urlpatterns = [
    *(path("", include(f"portal.pages.{module}")) for module in PAGES),
    *(path("api/v1/", include(f"portal.api.{module}")) for module in API),
    path("files/do/", include(files.session_urlpatterns)),
    path("fairway.pyz", commands.client),
    path("admin/", admin.site.urls),
]
