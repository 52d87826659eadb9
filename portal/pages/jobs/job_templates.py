"""The pages that list, show, edit and delete job templates."""

import shlex
from copy import deepcopy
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
from portal.composer.built_in import BUILT_IN, BuiltInTemplate
from portal.composer.copies import Copy
from portal.composer.draft import DIALECT_CHOICES, STARTER_SCRIPT, Draft, as_sentence
from portal.pages.jobs.job_form import JobForm, script_field
from portal.pages.jobs.submit import PostedJobForm
from portal.pages.requests import SignedInRequest
from scheduling.config import cluster_config
from scheduling.core.errors import RequestError
from scheduling.dialects import template_parameters
from scheduling.forms.form_merging import BASELINE, with_merging
from scheduling.models import Template


@with_merging
class TemplateForm(forms.ModelForm):  # type: ignore[type-arg]
    """The form for a new or a stored template."""

    script = script_field(20)
    arguments = JobForm.base_fields["arguments"]
    clean_arguments = JobForm.clean_arguments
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
        initial = {"parameters": template_parameters.as_lines(instance.parameters)}
        initial["arguments"] = shlex.join(instance.arguments)
        super().__init__(data, instance=instance, initial=initial, label_suffix="")
        project: Any = self.fields["project"]
        project.queryset = templates.projects_to_share_with(user)
        project.empty_label = "No project"

    def clean_parameters(self) -> list[dict[str, str]]:
        try:
            return template_parameters.from_lines(self.cleaned_data["parameters"])
        except ValueError as error:
            raise forms.ValidationError(as_sentence(error)) from None


def _get_changeable(request: SignedInRequest, key: str) -> Template:
    """Return a stored template, or refuse if the user may not change it."""
    template = templates.find_stored(key, request.user)
    if not templates.may_change(template, request.user):
        raise PermissionDenied
    return template


@login_required
def template_list(request: SignedInRequest) -> HttpResponse:
    stored = list(Template.open_to(request.user).defer("script", "arguments", "parameters"))
    groups = {
        "Yours": [template for template in stored if template.owner_id == request.user.pk],
        "Shared with you": [
            template for template in stored if template.owner_id != request.user.pk
        ],
        "Built in": list(BUILT_IN.values()),
    }
    return render(request, "job_templates/list.html", {"groups": groups})


@login_required
def template_detail(request: SignedInRequest, key: str) -> HttpResponse:
    template = templates.find(key, request.user)
    try:
        draft = templates.to_draft(template, {}, "", cluster_config.current())
    except RequestError as refusal:  # It was saved when the checks were less strict.
        messages.error(request, f"This template cannot be used until it is edited: {refusal}.")
        draft = Draft(getattr(template, "script", ""), cluster_config.current())
    context: dict[str, Any] = {"template": template, "key": key, "draft": draft}
    context["arguments"] = shlex.join(template.arguments)
    if isinstance(template, BuiltInTemplate):
        context["dialects"] = [pair for pair in DIALECT_CHOICES if pair[0] in template.dialects]
    else:
        context["may_change"] = templates.may_change(template, request.user)
    return render(request, "job_templates/one.html", context)


def _from_composer(request: SignedInRequest) -> HttpResponse:
    """Show the form for a new template, filled in from the New job page."""
    posted = PostedJobForm(request)
    user = request.user
    config = cluster_config.current()
    try:
        draft = posted.draft(config) or Draft(posted.data["script"], config)
        given = posted.form.cleaned_data
        left_out = []
        if given["copy"]:
            copy = Copy(given["copy"], user, config)
            left_out += [f"{text}, which job {copy.job.id} was given" for text in copy.carried]
    except RequestError as refusal:
        return posted.show_again(f"The template was not made: {refusal}")
    if dependencies := draft.shown()["dependencies"]:  # They name particular jobs.
        draft.change({"dependencies": ""})
        left_out.append(f"its wait for other jobs ({dependencies})")
    template = Template(owner=user, script=draft.script, name=draft.shown()["name"])
    template.workdir = given["workdir"]
    template.arguments = given["arguments"]
    context = {"form": TemplateForm(None, template, user), "left_out": left_out}
    return render(request, "job_templates/edit.html", context)


@login_required
def edit_template(request: SignedInRequest, key: str = "") -> HttpResponse:
    """Show or save a template's form."""
    data = request.POST if request.method == "POST" else None
    if data and not key and "shown" in data:
        return _from_composer(request)
    while not (response := _show_or_save(request, key, data)):
        pass  # Someone else has saved it meanwhile, so the form is merged again.
    return response


def _column_values(template: Template) -> dict[str, Any]:
    fields = Template._meta.concrete_fields
    return {field.attname: deepcopy(field.value_from_object(template)) for field in fields}


def _save_if_unchanged(template: Template, stored: dict[str, Any] | None, user: User) -> bool:
    """Save a template unless its row differs from `stored`, and return whether it was saved.

    The form is checked and shown outside this transaction, which on SQLite stops all other writers.
    """
    with transaction.atomic():
        rows = Template.objects.select_for_update().filter(pk=template.pk)
        if stored and [*map(_column_values, rows)] != [stored]:
            return False
        templates.save(template, user)
    return True


def _show_or_save(
    request: SignedInRequest, key: str, data: QueryDict | None
) -> HttpResponse | None:
    """Return the response, or None if the row has changed since the form was merged with it."""
    user = request.user
    was_deleted = False
    template = Template(owner=user, script=STARTER_SCRIPT)
    try:
        template = _get_changeable(request, key) if key else template
    except Http404:
        if not (data and BASELINE in data):
            raise
        data = data.copy()
        data.pop(BASELINE)
        key = ""
        was_deleted = True
    stored = _column_values(template) if key else None
    form = TemplateForm(data, template, user)
    if was_deleted:
        form.add_error(None, "The template is no longer there. Save again to make it anew.")
    if form.is_valid():
        try:
            if not _save_if_unchanged(template, stored, user):
                return None
        except RequestError as refusal:
            form.add_error(None, as_sentence(refusal))
        else:
            messages.success(request, "The template is saved.")
            return redirect("template", template.pk)
    return render(request, "job_templates/edit.html", {"form": form, "key": key})


@login_required
@require_POST
def delete_template(request: SignedInRequest, key: str) -> HttpResponse:
    _get_changeable(request, key).delete()
    messages.success(request, "The template is deleted.")
    return redirect("templates")


urlpatterns = [
    path("templates/", template_list, name="templates"),
    path("templates/new/", edit_template, name="new-template"),
    path("templates/<slug:key>/", template_detail, name="template"),
    path("templates/<slug:key>/edit/", edit_template, name="edit-template"),
    path("templates/<slug:key>/delete/", delete_template, name="delete-template"),
]
