from django.contrib import admin
from django.contrib.auth import views as auth
from django.urls import path
from django.views.generic import RedirectView

from portal.api import commands
from portal.api import jobs as api
from portal.pages import errors, job_list, job_page, projects, sign_in, submit

admin.autodiscover()
admin.site.site_header = admin.site.site_title = "Fairway admin"
handler500 = errors.server_error

urlpatterns = [
    path("", RedirectView.as_view(url="/jobs/")),
    path("login/", auth.LoginView.as_view(template_name="sign_in.html"), name="login"),
    path("login/<slug:secret>/", sign_in.by_link, name="login-link"),
    path("logout/", auth.LogoutView.as_view(), name="logout"),
    path("jobs/", job_list.page, name="jobs"),
    path("jobs/new/", submit.page, name="new-job"),
    path("jobs/<int:job_id>/", job_page.page, name="job"),
    path("jobs/<int:job_id>/status/", job_page.status, name="job-status"),
    path("jobs/<int:job_id>/output/<slug:stream>/", job_page.output, name="job-output"),
    path("jobs/<int:job_id>/<slug:verb>/", job_page.act, name="job-action"),
    path("projects/", projects.index, name="projects"),
    path("projects/<str:name>/", projects.page, name="project"),
    path("api/v1/jobs/", api.Jobs.as_view()),
    path("api/v1/jobs/estimate/", api.Estimate.as_view()),
    path("api/v1/jobs/<int:job_id>/", api.OneJob.as_view()),
    path("api/v1/jobs/<int:job_id>/output/", api.Output.as_view()),
    path("api/v1/jobs/<int:job_id>/<slug:verb>/", api.JobAction.as_view()),
    path("api/v1/commands/", commands.Commands.as_view()),
    path("fairway.pyz", commands.client),
    path("admin/", admin.site.urls),
]
