"""Templates: the list, using one, and keeping one's own."""

from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import path
from django.views.decorators.http import require_POST

from portal.composer import templates
from portal.composer.built_in import BUILT_IN, BuiltIn
from portal.composer.draft import DIALECT_CHOICES, FIRST_SCRIPT, sentence
from portal.pages.job_form import JobForm, script_field
from portal.pages.requests import SignedIn
from portal.pages.submit import in_step
from scheduling import site_view
from scheduling.dialects import parameters
from scheduling.models import Template
from scheduling.refusals import Refusal


class TemplateForm(forms.ModelForm):  # type: ignore[type-arg]
    script = script_field(20)
    description = forms.CharField(label="What it is for", max_length=300, required=False)
    parameters = forms.CharField(
        required=False,
        widget=forms.Textarea({"rows": 4, "spellcheck": "false"}),
        help_text="One a line, as in INPUT=data.csv  # The table to read. "
        'Each becomes a shell variable: write "$INPUT" where you need it.',
    )

    class Meta:
        model = Template
        fields = ("name", "description", "script", "parameters", "project", "site_wide")
        labels = {"project": "Share with", "site_wide": "Share with the whole site"}

    def __init__(self, data: Any, instance: Template, user: User) -> None:
        initial = {"parameters": parameters.as_lines(instance.parameters)}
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
    draft = templates.use(template, {}, "", site_view.current())
    context: dict[str, Any] = {"template": template, "key": key, "draft": draft}
    if isinstance(template, BuiltIn):
        context["dialects"] = [pair for pair in DIALECT_CHOICES if pair[0] in template.dialects]
    else:
        context["may_change"] = templates.may_change(template, request.user)
    return render(request, "job_templates/one.html", context)


def _from_composer(request: SignedIn, template: Template) -> None:
    (form := JobForm(request.POST)).is_valid()
    template.name, template.script = request.POST.get("name", ""), request.POST.get("script", "")
    try:
        draft = in_step(form, site_view.current())
    except Refusal:  # Saving it will say why.
        return
    if draft.read().request.dependencies:  # They are about this one job.
        draft.change({"dependencies": ""})
    template.script = draft.script


@login_required
def edit(request: SignedIn, key: str = "") -> HttpResponse:
    user = request.user
    template = _changeable(request, key) if key else Template(owner=user, script=FIRST_SCRIPT)
    data = request.POST if request.method == "POST" else None
    if data and not key and "shown" in data:
        _from_composer(request, template)
        data = None
    form = TemplateForm(data, template, user)
    if form.is_valid():
        try:
            templates.save(template, user)
        except Refusal as refusal:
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
