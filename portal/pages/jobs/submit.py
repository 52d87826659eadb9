"""The composer."""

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
from portal.composer.draft import FIRST_SCRIPT, Draft, sentence
from portal.composer.preview import preview
from portal.files import user_files
from portal.pages import idempotency
from portal.pages.jobs.job_form import JobForm, as_data
from portal.pages.requests import SignedIn
from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.jobspec import Submission
from scheduling.dialects import SGE
from scheduling.dialects.script_editing import fields
from scheduling.lifecycle import job_request
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submit import submit
from scheduling.models import Job, Preferences, Template

RECENT_JOBS = 30
_OVERRIDES = ("cores", "memory", "walltime")


def _job_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise RequestError(ErrorCode.BAD_ID, "the link names no job")
    return int(text)


def _open(query: QueryDict, user: User, config: ClusterConfig) -> tuple[Draft, dict[str, Any]]:
    """What a link asks for, and the form's values that are not in the script."""
    given, rest = {name: str(text) for name, text in query.items()}, dict[str, Any]()
    is_own = "copy" in given or "script" in given  # Then it says what mail its user wants.
    if "copy" in given:
        copy = Copy(_job_number(given["copy"]), user, config)
        draft = copy.draft
        rest = {"copy": copy.job.id, "workdir": copy.workdir, "arguments": copy.arguments}
    elif "script" in given:
        draft = Draft(user_files.read_text(user, given["script"]), config)
        rest = {"workdir": given["script"].rpartition("/")[0]}
    elif "template" in given:
        values = {name[2:]: text for name, text in given.items() if name.startswith("p.")}
        template = templates.find(given["template"], user)
        draft = templates.use(template, values, given.get("dialect", ""), config)
        if isinstance(template, Template):
            rest = {"workdir": template.workdir, "arguments": shlex.join(template.arguments)}
            is_own = template.owner_id == user.pk
    else:
        draft = Draft(FIRST_SCRIPT, config)
        if "after" in given and draft.dialect is SGE:  # It cannot wait for a success.
            draft.preferred = "slurm"
    if not is_own:
        mail, usual = Preferences.of(user).mail_events, draft.read().request.mail
        if mail and usual in ("", "a"):
            draft.type_in({"mail": mail})
    if "after" in given:
        kind = "afterany" if draft.dialect is SGE else "afterok"
        draft.change({"dependencies": f"{kind}:{_job_number(given['after'])}"})
        earlier = Job.objects.filter(owner=user, id=int(given["after"])).first()
        if earlier and not rest.get("workdir"):
            rest["workdir"] = printable(earlier.spec.submit_dir)
    typed = {name: given[name] for name in _OVERRIDES if given.get(name)}
    size = draft.read().request
    if size.tasks and re.fullmatch(r"[0-9]{1,7}", typed.get("cores", "")):  # They are in all.
        total = int(typed.pop("cores"))
        typed |= {"cores": str(-(-total // size.tasks))} if size.cores else {"tasks": str(total)}
    draft.type_in(typed)
    rest |= {name: text for name, text in typed.items() if name in draft.refused}
    return draft, rest | {name: given[name] for name in ("workdir",) if name in given}


def in_step(form: JobForm, config: ClusterConfig) -> Draft:
    """The posted script, with the fields that have changed written into it."""
    data = form.cleaned_data
    shown = data.get("shown") or {}
    was = shown.get("dialect")
    draft = Draft(str(form.data.get("script", "")), config, data.get("dialect", ""))
    if data.get("dialect") and was and data["dialect"] != was:
        draft.translate(data["dialect"])
    draft.type_in((_from_starter(shown, draft) if shown.get("replaced") else {}) | form.typed())
    return draft


def _from_starter(shown: dict[str, Any], draft: Draft) -> dict[str, str]:
    """The fields that were filled in before this script took the starter's place, and of which it
    says nothing."""
    blank, now = Draft(FIRST_SCRIPT, draft.config).shown(), draft.shown()
    filled = {name: str(shown.get(name, usual)) for name, usual in blank.items()}
    return {n: text for n, text in filled.items() if text != blank[n] and now[n] in ("", blank[n])}


def _submission(
    form: JobForm, draft: Draft | None, user: User, config: ClusterConfig
) -> Submission:
    data, beating = form.cleaned_data, dict[str, Any]()
    if not draft:
        beating = {name: fields.parse(name, text) for name, text in form.typed().items()}
        beating["mail_to"] = beating["mail_to"].split(",") if "mail_to" in beating else None
    text, workdir = draft.script if draft else data["script"], data.get("workdir", "")
    found = job_request.JobRequest(text, workdir, arguments=data.get("arguments"), **beating)
    submission = job_request.read(found, config)
    if data.get("copy"):
        Copy(data["copy"], user, config).carry_over(submission)
    return submission


def _shown(draft: Draft) -> dict[str, str]:
    return draft.shown() | {"dialect": draft.dialect.name}


def _render(
    request: SignedIn, data: dict[str, Any], refused: dict[str, str], **context: Any
) -> HttpResponse:
    form = JobForm(data, request.user, config := cluster_config.current())
    form.errors.pop("script", None)
    for name, why in refused.items():
        if name not in form.errors:
            form.add_error(name, why)
    if number := form.cleaned_data.get("copy"):
        try:
            context["copy"] = Copy(number, request.user, config)
        except RequestError as refusal:
            context["alert"] = sentence(refusal)
    recent = Job.objects.filter(owner=request.user).only("name", "state").order_by("-id")
    context |= {"form": form, "recent": recent[:RECENT_JOBS]}
    return render(request, "jobs/new.html", context)


def _begin(request: SignedIn, config: ClusterConfig) -> HttpResponse:
    alert = ""
    try:
        draft, rest = _open(request.GET, request.user, config)
    except RequestError as refusal:
        alert, (draft, rest) = sentence(refusal), _open(QueryDict(), request.user, config)
    data = as_data(_shown(draft)) | rest | {"script": draft.script, "key": secrets.token_hex()}
    return _render(request, data, draft.refused, alert=alert, notes=draft.notes)


class Posted:
    """The composer's form as it was sent, to be submitted or saved as a template."""

    def __init__(self, request: SignedIn) -> None:
        self.request, self.form = request, JobForm(request.POST)
        self.form.is_valid()
        self.data: dict[str, Any] = request.POST.dict() | {"mail": request.POST.getlist("mail")}
        self.refused = {name: str(errors[0]) for name, errors in self.form.errors.items()}

    def draft(self, config: ClusterConfig) -> Draft | None:
        """Refuses if a field has an error. None if the fields were never in step with a script."""
        form, draft = self.form, None
        if form.cleaned_data.get("shown"):
            draft = in_step(form, config)
            self.refused |= draft.refused
            agreed = {k: v for k, v in as_data(_shown(draft)).items() if k not in self.refused}
            self.data |= agreed | {"script": draft.script}
        for name, text in form.typed().items():
            try:
                fields.parse(name, text)
            except ValueError as error:
                self.refused[name] = sentence(error)
        for name, why in self.refused.items():
            raise RequestError(ErrorCode.VALUE, f"{form[name].label}: {why}")
        return draft

    def show_again(self, alert: str) -> HttpResponse:
        return _render(self.request, self.data, self.refused, alert=alert)


@login_required
def page(request: SignedIn) -> HttpResponse:
    config = cluster_config.current()
    if request.method != "POST":
        return _begin(request, config)
    posted, user, asked_at = Posted(request), request.user, timezone.now()
    try:
        submission = _submission(posted.form, posted.draft(config), user, config)
        # After Back, the same form may be changed and sent again: that is another job.
        content = posted.data | {"csrfmiddlewaretoken": "", idempotency.FORM_ID: ""}
        key = posted.form.cleaned_data["key"] and str(sorted(content.items()))
        [job] = submit([(submission, admit(submission, user, config))], user, job_request.HOST, key)
    except RequestError as refusal:
        return posted.show_again(f"The job was not submitted: {refusal}")
    if job.submitted_at < asked_at - idempotency.DOUBLE_CLICK:
        messages.info(request, "You had submitted this already. To run it again, choose Copy.")
    for warning in submission.warnings:
        messages.warning(request, warning)
    return redirect(job)


@login_required
@require_POST
def check(request: SignedIn) -> HttpResponse:
    """For the page's script: the form and the script in step, and what would become of the job."""
    form, config = JobForm(request.POST), cluster_config.current()
    form.is_valid()
    refused = {name: errors[0] for name, errors in form.errors.items() if name != "script"}
    answer, errors, found = dict[str, Any](), list[RequestError](), None
    try:
        draft = in_step(form, config)
        answer = {"script": draft.script, "fields": _shown(draft), "notes": draft.notes}
        refused |= draft.refused
        if not (errors := draft.read().errors):
            found = preview(_submission(form, draft, request.user, config), request.user, config)
    except RequestError as refusal:
        errors = [refusal]
    html = render_to_string("jobs/preview.html", {"errors": errors, "preview": found})
    lines = [error.line for error in errors if error.line]
    return JsonResponse(answer | {"refused": refused, "lines": lines, "html": html})


urlpatterns = [
    path("jobs/new/", page, name="new-job"),
    path("jobs/new/check/", check, name="check-job"),
]
