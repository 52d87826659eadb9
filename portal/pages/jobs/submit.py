"""The New job page: opening it from a link, checking it as the user types, and submitting it."""

import re
import secrets
import shlex
from typing import Any

from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.http import HttpResponse, JsonResponse, QueryDict
from django.shortcuts import redirect, render
from django.template.loader import render_to_string
from django.urls import path
from django.utils import timezone
from django.views.decorators.http import require_POST

from portal.composer import templates
from portal.composer.copies import Copy
from portal.composer.draft import STARTER_SCRIPT, Draft, as_sentence
from portal.composer.preview import preview
from portal.files import user_files
from portal.pages import idempotency
from portal.pages.jobs.job_form import JobForm, form_data
from portal.pages.requests import SignedInRequest
from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.jobspec import Submission
from scheduling.dialects import SGE, job_fields
from scheduling.lifecycle import job_request
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit
from scheduling.models import Job, Preferences, Template

RECENT_JOBS = 30
_OVERRIDES = ("cores", "memory", "walltime")  # The fields that a link may set.


def _parse_job_id(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise RequestError(ErrorCode.BAD_ID, "the link names no job")
    return int(text)


def _draft_from_link(
    query: QueryDict, user: User, config: ClusterConfig
) -> tuple[Draft, dict[str, Any]]:
    """Return the draft that a link asks for, and the form's values that are not in the script."""
    given = {name: str(text) for name, text in query.items()}
    extra: dict[str, Any] = {}
    is_users_own = "copy" in given or "script" in given
    if "copy" in given:
        copy = Copy(_parse_job_id(given["copy"]), user, config)
        draft = copy.draft
        extra = {"copy": copy.job.id, "workdir": copy.workdir, "arguments": copy.arguments}
    elif "script" in given:
        draft = Draft(user_files.read_text(user, given["script"]), config)
        extra = {"workdir": given["script"].rpartition("/")[0]}
    elif "template" in given:
        values = {name.removeprefix("p."): given[name] for name in given if name.startswith("p.")}
        template = templates.find(given["template"], user)
        draft = templates.to_draft(template, values, given.get("dialect", ""), config)
        if isinstance(template, Template):
            extra = {"workdir": template.workdir, "arguments": shlex.join(template.arguments)}
            is_users_own = template.owner_id == user.pk
    else:
        draft = Draft(STARTER_SCRIPT, config)
        if "after" in given and draft.dialect is SGE:  # Grid Engine cannot wait for a success.
            draft.preferred_dialect = "slurm"
    if not is_users_own:  # A user's own script already asks for the mail that they want.
        mail = Preferences.for_user(user).mail_events
        if mail and draft.read().fields.mail in ("", "a"):
            draft.change_from_text({"mail": mail})
    if "after" in given:
        kind = "afterany" if draft.dialect is SGE else "afterok"
        draft.change({"dependencies": f"{kind}:{_parse_job_id(given['after'])}"})
        earlier = Job.objects.filter(owner=user, id=int(given["after"])).first()
        if earlier and not extra.get("workdir"):
            extra["workdir"] = printable(earlier.spec.submit_dir)
    extra |= _apply_overrides(draft, given)
    if "workdir" in given:
        extra["workdir"] = given["workdir"]
    return draft, extra


def _apply_overrides(draft: Draft, given: dict[str, str]) -> dict[str, str]:
    """Write the size that a link asks for, and return the fields that were refused."""
    overrides = {name: given[name] for name in _OVERRIDES if given.get(name)}
    present = draft.read().fields
    # A link gives the cores of the whole job, and the form those of each task.
    if present.tasks and re.fullmatch(r"[0-9]{1,7}", overrides.get("cores", "")):
        total = int(overrides.pop("cores"))
        if present.cores:
            overrides["cores"] = str(-(-total // present.tasks))
        else:
            overrides["tasks"] = str(total)
    draft.change_from_text(overrides)
    return {name: text for name, text in overrides.items() if name in draft.refused}


def _draft_from_form(form: JobForm, config: ClusterConfig) -> Draft:
    """Return the posted script, with the fields that have changed written into it."""
    data = form.cleaned_data
    shown = data.get("shown") or {}
    old_dialect = shown.get("dialect")
    draft = Draft(str(form.data.get("script", "")), config, data.get("dialect", ""))
    if data.get("dialect") and old_dialect and data["dialect"] != old_dialect:
        draft.translate(data["dialect"])
    earlier = _fields_before_replacement(shown, draft) if shown.get("replaced") else {}
    draft.change_from_text(earlier | form.changed_fields())
    return draft


def _fields_before_replacement(shown: dict[str, Any], draft: Draft) -> dict[str, str]:
    """Return the fields that the user filled in before replacing the starter script with their own.

    A field that the new script sets itself is left out.
    """
    blank = Draft(STARTER_SCRIPT, draft.config).shown()
    now = draft.shown()
    filled = {name: str(shown.get(name, default)) for name, default in blank.items()}
    return {
        name: text
        for name, text in filled.items()
        if text != blank[name] and now[name] in ("", blank[name])
    }


def _submission(
    form: JobForm, draft: Draft | None, user: User, config: ClusterConfig
) -> Submission:
    """With no draft, the form's fields override the script's directives, as they do in the API."""
    data = form.cleaned_data
    overrides = {}
    if not draft:
        overrides = {
            name: job_fields.parse(name, text) for name, text in form.changed_fields().items()
        }
    script = draft.script if draft else data["script"]
    workdir = data.get("workdir", "")
    request = job_request.JobRequest(script, workdir, data.get("arguments"), **overrides)
    submission = job_request.to_submission(request, config)
    if data.get("copy"):
        Copy(data["copy"], user, config).carry_over(submission)
    return submission


def _shown_fields(draft: Draft) -> dict[str, str]:
    return draft.shown() | {"dialect": draft.dialect.name}


def _render(
    request: SignedInRequest, data: dict[str, Any], refused: dict[str, str], **context: Any
) -> HttpResponse:
    config = cluster_config.current()
    form = JobForm(data, request.user, config)
    form.errors.pop("script", None)
    for name, reason in refused.items():
        if name not in form.errors:
            form.add_error(name, reason)
    if number := form.cleaned_data.get("copy"):
        try:
            context["copy"] = Copy(number, request.user, config)
        except RequestError as refusal:
            context["alert"] = as_sentence(refusal)
    recent = Job.objects.filter(owner=request.user).only("name", "state").order_by("-id")
    context |= {"form": form, "recent": recent[:RECENT_JOBS]}
    return render(request, "jobs/new.html", context)


def _open_form(request: SignedInRequest, config: ClusterConfig) -> HttpResponse:
    alert = ""
    try:
        draft, extra = _draft_from_link(request.GET, request.user, config)
    except RequestError as refusal:
        alert = as_sentence(refusal)
        draft, extra = _draft_from_link(QueryDict(), request.user, config)
    data = (
        form_data(_shown_fields(draft))
        | extra
        | {"script": draft.script, "key": secrets.token_hex()}
    )
    return _render(request, data, draft.refused, alert=alert, notes=draft.notes)


class PostedJobForm:
    """The composer's form as it was sent, to be submitted or saved as a template."""

    def __init__(self, request: SignedInRequest) -> None:
        self.request = request
        self.form = JobForm(request.POST)
        self.form.is_valid()
        self.data: dict[str, Any] = request.POST.dict() | {"mail": request.POST.getlist("mail")}
        self.refused = {name: str(errors[0]) for name, errors in self.form.errors.items()}

    def draft(self, config: ClusterConfig) -> Draft | None:
        """Return the draft, or raise `RequestError` if a field has an error.

        Return None if the form came without `shown`, so that its fields never agreed with a script.
        """
        form = self.form
        draft = None
        if form.cleaned_data.get("shown"):
            draft = _draft_from_form(form, config)
            self.refused |= draft.refused
            agreed = {
                name: value
                for name, value in form_data(_shown_fields(draft)).items()
                if name not in self.refused
            }
            self.data |= agreed | {"script": draft.script}
        for name, text in form.changed_fields().items():
            try:
                job_fields.parse(name, text)
            except ValueError as error:
                self.refused[name] = as_sentence(error)
        if self.refused:
            name, reason = next(iter(self.refused.items()))
            raise RequestError(ErrorCode.VALUE, f"{form[name].label}: {reason}")
        return draft

    def show_again(self, alert: str) -> HttpResponse:
        """Render the form as it was sent, with an alert above it."""
        return _render(self.request, self.data, self.refused, alert=alert)


@login_required
def new_job(request: SignedInRequest) -> HttpResponse:
    """Show the form, or submit the job."""
    config = cluster_config.current()
    if request.method != "POST":
        return _open_form(request, config)
    posted = PostedJobForm(request)
    user = request.user
    asked_at = timezone.now()
    try:
        submission = _submission(posted.form, posted.draft(config), user, config)
        # After Back, the same form may be changed and sent again: that is another job.
        content = posted.data | {"csrfmiddlewaretoken": "", idempotency.FORM_ID: ""}
        key = posted.form.cleaned_data["key"] and str(sorted(content.items()))
        [job] = submit(
            [(submission, admit(submission, user, config))], user, job_request.SUBMIT_HOST, key
        )
    except RequestError as refusal:
        return posted.show_again(f"The job was not submitted: {refusal}")
    if job.submitted_at < asked_at - idempotency.DOUBLE_CLICK:
        messages.info(request, "You had submitted this already. To run it again, choose Copy.")
    for warning in submission.warnings:
        messages.warning(request, warning)
    return redirect(job)


@login_required
@require_POST
def check_job(request: SignedInRequest) -> HttpResponse:
    """Answer composer.js with the script and fields brought into agreement, and a preview."""
    form = JobForm(request.POST)
    config = cluster_config.current()
    form.is_valid()
    refused = {name: errors[0] for name, errors in form.errors.items() if name != "script"}
    answer = dict[str, Any]()
    errors = list[RequestError]()
    job_preview = None
    try:
        draft = _draft_from_form(form, config)
        answer = {"script": draft.script, "fields": _shown_fields(draft), "notes": draft.notes}
        refused |= draft.refused
        if not (errors := draft.read().errors):
            job_preview = preview(
                _submission(form, draft, request.user, config), request.user, config
            )
    except RequestError as refusal:
        errors = [refusal]
    html = render_to_string("jobs/preview.html", {"errors": errors, "preview": job_preview})
    lines = [error.line for error in errors if error.line]
    return JsonResponse(answer | {"refused": refused, "lines": lines, "html": html})


urlpatterns = [
    path("jobs/new/", new_job, name="new-job"),
    path("jobs/new/check/", check_job, name="check-job"),
]
