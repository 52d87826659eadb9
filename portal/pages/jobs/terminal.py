"""The Terminal pages: starting a terminal, listing them, and attaching to one."""

import secrets
from typing import Any

from django import forms
from django.conf import settings
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpResponse
from django.shortcuts import redirect, render
from django.urls import path
from django.utils import timezone
from django.views.decorators.http import require_GET

from nodes.agent.job.sessions import BROWSER_ATTACH_SECONDS
from portal.jobs import terminals
from portal.pages.requests import SignedInRequest
from scheduling.config import cluster_config
from scheduling.core import units
from scheduling.core.errors import RequestError
from scheduling.forms.form_fields import DurationField, SizeField
from scheduling.indices import MAX_INDEX
from scheduling.lifecycle.admission import chargeable_projects
from scheduling.reports.estimates import StartEstimator

ROWS_SHOWN = 20
UNATTACHED_MINUTES = BROWSER_ATTACH_SECONDS // 60


class TerminalForm(forms.Form):
    """The project, queue and size of a new terminal job."""

    project = forms.ChoiceField(required=False)
    queue = forms.ChoiceField(required=False)
    cores = forms.IntegerField(initial=1, min_value=1, max_value=units.MAX_COUNT)
    memory = SizeField(required=False, minimum=units.MB, help_text="Such as 500MB or 8GB.")
    gpus = forms.IntegerField(
        label="GPUs", required=False, initial=0, min_value=0, max_value=units.MAX_COUNT
    )
    walltime = DurationField(
        required=False, initial=terminals.DEFAULT_WALLTIME_SECONDS, minimum=1, help_text="HH:MM:SS"
    )
    # An idempotency key, so that a form that is sent twice makes one job.
    key = forms.CharField(required=False, initial=secrets.token_hex, widget=forms.HiddenInput)

    def __init__(self, data: Any, user: User) -> None:
        super().__init__(data, label_suffix="")
        config = cluster_config.current()
        projects = [project.name for project in chargeable_projects(user, config)]
        queues = [
            name for name, queue in config.queues.items() if queue.enabled and not queue.hidden
        ]
        self._fill_menu("project", projects[0] if projects else "", projects)
        self._fill_menu("queue", config.default_queue, queues)
        self.fields["memory"].widget.attrs["placeholder"] = "Default"

    def _fill_menu(self, field: str, default: object, names: list[str]) -> None:
        choices = [("", f"Default ({default or 'none'})"), *((name, name) for name in names)]
        self.fields[field].choices = choices  # type: ignore[attr-defined]


class TaskForm(forms.Form):
    """Chooses the task of an array to open a terminal in."""

    task = forms.IntegerField(required=False, min_value=0, max_value=MAX_INDEX)


@login_required
def terminal_list(request: SignedInRequest) -> HttpResponse:
    """List the user's terminals and running jobs, or start a terminal."""
    form = TerminalForm(request.POST if request.method == "POST" else None, request.user)
    if form.is_valid():
        fields = form.cleaned_data
        if fields["key"]:  # A form that is changed after Back and sent again is another job.
            fields["key"] = str(fields)
        try:
            job = terminals.start(request.user, **fields)
        except RequestError as refusal:
            form.add_error(None, f"The terminal was not started: {refusal}")
        else:
            return redirect("terminal", job.id)
    own = terminals.own_terminals(request.user)
    others = terminals.live_jobs(request.user).filter(state="running").exclude(id__in=own)
    context = {
        "form": form,
        "terminals": own[:ROWS_SHOWN],
        "unlisted": own[ROWS_SHOWN:].count(),
        "others": others[:ROWS_SHOWN],
        "minutes": UNATTACHED_MINUTES,
    }
    return render(request, f"terminal/{'lists' if request.htmx else 'overview'}.html", context)


def _get_terminal(request: SignedInRequest, job_id: int) -> terminals.Terminal:
    form = TaskForm(request.GET)
    if not form.is_valid():
        raise Http404
    try:
        return terminals.Terminal.for_user(request.user, job_id, form.cleaned_data["task"])
    except RequestError as refusal:
        raise PermissionDenied(str(refusal)) from None


def _status_context(terminal: terminals.Terminal) -> dict[str, Any]:
    job = terminal.job
    attempt = terminal.attempt
    context = {"terminal": terminal, "job": job, "attempt": attempt, "minutes": UNATTACHED_MINUTES}
    if job.state == "queued":
        context["expected"] = StartEstimator(cluster_config.current()).estimate(job)
    if attempt and attempt.walltime_seconds:
        used = attempt.elapsed_seconds(timezone.now(), job.state == "suspended")
        context["left"] = divmod(max(int(attempt.walltime_seconds - used), 0) // 60, 60)
    return context


@login_required
def terminal_page(request: SignedInRequest, job_id: int) -> HttpResponse:
    terminal = _get_terminal(request, job_id)
    if terminal.task is None and terminal.job.array and terminal.attempt:
        return redirect(f"{request.path}?task={terminal.attempt.task.first_index}")
    return render(request, "terminal/terminal.html", _status_context(terminal))


@login_required
def status_fragment(request: SignedInRequest, job_id: int) -> HttpResponse:
    return render(request, "terminal/status.html", _status_context(_get_terminal(request, job_id)))


@login_required
@require_GET
def attach_socket(request: SignedInRequest, job_id: int) -> HttpResponse:
    """Open the WebSocket between the page and the terminal's session."""
    # A browser sends the cookie with a WebSocket that any site's page opens, so check the origin.
    own = f"{request.scheme}://{request.get_host()}"
    if request.headers.get("Origin") not in (own, *settings.CSRF_TRUSTED_ORIGINS):
        raise PermissionDenied("only the portal's own pages may open a terminal")
    try:
        return _get_terminal(request, job_id).attach(
            request, cookie=request.session.session_key or ""
        )
    except RequestError as refusal:
        return HttpResponse(str(refusal), "text/plain", status=409)


urlpatterns = [
    path("terminal/", terminal_list, name="terminals"),
    path("terminal/<int:job_id>/", terminal_page, name="terminal"),
    path("terminal/<int:job_id>/status/", status_fragment, name="terminal-status"),
    path("terminal/<int:job_id>/socket/", attach_socket, name="terminal-socket"),
]
