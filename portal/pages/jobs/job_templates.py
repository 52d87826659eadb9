"""Templates: the list, using one, and keeping one's own."""

import shlex
from contextlib import nullcontext
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import Http404, HttpResponse, QueryDict
from django.shortcuts import redirect, render
from django.urls import path
from django.views.decorators.http import require_POST

from portal.composer import templates
from portal.composer.built_in import BUILT_IN, BuiltIn
from portal.composer.copies import Copy
from portal.composer.draft import DIALECT_CHOICES, FIRST_SCRIPT, Draft, sentence
from portal.pages.jobs.job_form import JobForm, script_field
from portal.pages.jobs.submit import Posted
from portal.pages.requests import SignedIn
from scheduling.config import cluster_config
from scheduling.core.errors import RequestError
from scheduling.dialects import parameters
from scheduling.forms.form_merging import BASELINE, merging
from scheduling.models import Template


@merging
class TemplateForm(forms.ModelForm):  # type: ignore[type-arg]
    script = script_field(20)
    arguments, clean_arguments = JobForm.base_fields["arguments"], JobForm.clean_arguments
    description = forms.CharField(label="What it is for", max_length=300, required=False)
    parameters = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 4, "spellcheck": "false"}),
        help_text="One a line, as in INPUT=data.csv  # The table to read. "
        'Each becomes a shell variable: write "$INPUT" where you need it.',
    )

    class Meta:
        model = Template
        fields = (
            *("name", "description", "script", "workdir", "arguments", "parameters"),
            *("project", "site_wide"),
        )
        labels = {"project": "Share with", "site_wide": "Share with the whole site"}

    def __init__(self, data: Any, instance: Template, user: User) -> None:
        initial = {"parameters": parameters.as_lines(instance.parameters)}
        initial["arguments"] = shlex.join(instance.arguments)
        super().__init__(data, instance=instance, initial=initial, label_suffix="")
        project: Any = self.fields["project"]
        project.queryset, project.empty_label = templates.projects_to_share_with(user), "No project"

    def clean_parameters(self) -> list[dict[str, str]]:
        try:
            return parameters.from_lines(self.cleaned_data["parameters"])
        except ValueError as error:
            raise forms.ValidationError(sentence(error)) from None


def _changeable(request: SignedIn, key: str) -> Template:
    template = templates.stored(key, request.user)
    if not templates.may_change(template, request.user):
        raise PermissionDenied
    return template


@login_required
def listing(request: SignedIn) -> HttpResponse:
    stored = list(Template.open_to(request.user).defer("script"))
    groups = {
        "Yours": [found for found in stored if found.owner_id == request.user.pk],
        "Shared with you": [found for found in stored if found.owner_id != request.user.pk],
        "Built in": list(BUILT_IN.values()),
    }
    return render(request, "job_templates/list.html", {"groups": groups})


@login_required
def one(request: SignedIn, key: str) -> HttpResponse:
    template = templates.find(key, request.user)
    try:
        draft = templates.use(template, {}, "", cluster_config.current())
    except RequestError as refusal:  # It was saved under rules that let more pass.
        messages.error(request, f"This template cannot be used until it is edited: {refusal}.")
        draft = Draft(getattr(template, "script", ""), cluster_config.current())
    context: dict[str, Any] = {"template": template, "key": key, "draft": draft}
    context["arguments"] = shlex.join(template.arguments)
    if isinstance(template, BuiltIn):
        context["dialects"] = [pair for pair in DIALECT_CHOICES if pair[0] in template.dialects]
    else:
        context["may_change"] = templates.may_change(template, request.user)
    return render(request, "job_templates/one.html", context)


def _from_composer(request: SignedIn) -> HttpResponse:
    """The form of a new template, filled in with the composer's job."""
    posted, user, config = Posted(request), request.user, cluster_config.current()
    try:
        draft = posted.draft(config) or Draft(posted.data["script"], config)
        given, left_out = posted.form.cleaned_data, []
        if given["copy"]:
            copy = Copy(given["copy"], user, config)
            left_out += [f"{text}, which job {copy.job.id} was given" for text in copy.carried]
    except RequestError as refusal:
        return posted.show_again(f"The template was not made: {refusal}")
    if dependencies := draft.shown()["dependencies"]:  # They are about this one job.
        draft.change({"dependencies": ""})
        left_out.append(f"its wait for other jobs ({dependencies})")
    template = Template(owner=user, script=draft.script, name=draft.shown()["name"])
    template.workdir, template.arguments = given["workdir"], given["arguments"]
    context = {"form": TemplateForm(None, template, user), "left_out": left_out}
    return render(request, "job_templates/edit.html", context)


@login_required
def edit(request: SignedIn, key: str = "") -> HttpResponse:
    data = request.POST if request.method == "POST" else None
    if data and not key and "shown" in data:
        return _from_composer(request)
    with transaction.atomic() if data else nullcontext():
        if data and key.isdecimal() and len(key) < 19:
            list(Template.objects.select_for_update().filter(pk=key).only("pk"))
        return _edit(request, key, data)


def _edit(request: SignedIn, key: str, data: QueryDict | None) -> HttpResponse:
    user, is_gone = request.user, False
    template = Template(owner=user, script=FIRST_SCRIPT)
    try:
        template = _changeable(request, key) if key else template
    except Http404:
        if not (data and BASELINE in data):
            raise
        (data := data.copy()).pop(BASELINE)
        key, is_gone = "", True
    form = TemplateForm(data, template, user)
    if is_gone:
        form.add_error(None, "The template is no longer there. Save again to make it anew.")
    if form.is_valid():
        try:
            templates.save(template, user)
        except RequestError as refusal:
            form.add_error(None, sentence(refusal))
        else:
            messages.success(request, "The template is saved.")
            return redirect("template", template.pk)
    return render(request, "job_templates/edit.html", {"form": form, "key": key})


@login_required
@require_POST
def delete(request: SignedIn, key: str) -> HttpResponse:
    _changeable(request, key).delete()
    messages.success(request, "The template is deleted.")
    return redirect("templates")


urlpatterns = [
    path("templates/", listing, name="templates"),
    path("templates/new/", edit, name="new-template"),
    path("templates/<slug:key>/", one, name="template"),
    path("templates/<slug:key>/edit/", edit, name="edit-template"),
    path("templates/<slug:key>/delete/", delete, name="delete-template"),
]
