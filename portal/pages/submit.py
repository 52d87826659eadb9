import secrets
from collections.abc import Callable
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import path

from portal import intake
from portal.pages.requests import SignedIn
from scheduling import site_view, units
from scheduling.dialects import values
from scheduling.form_fields import DurationField, SizeField
from scheduling.lifecycle.admission import admit, projects_of
from scheduling.lifecycle.submitting import submit
from scheduling.refusals import Refusal
from scheduling.site_view import SiteView


class JobForm(forms.Form):
    script = forms.CharField(
        strip=False,
        initial='#!/bin/bash\n\necho "Hello from $(hostname)"\n',
        widget=forms.Textarea({"rows": 22, "spellcheck": "false", "autocapitalize": "off"}),
        help_text="#PBS, #$ and #SBATCH lines are read. What you fill in beside it beats them.",
    )
    name = forms.CharField(required=False)
    project = forms.ChoiceField(required=False)
    queue = forms.ChoiceField(required=False)
    cores = forms.IntegerField(required=False, min_value=1, max_value=units.MAX_COUNT)
    memory = SizeField(required=False, least=units.MB, help_text="Such as 500MB or 8GB.")
    walltime = DurationField(required=False, least=1, help_text="HH:MM:SS")
    workdir = forms.CharField(label="Directory", required=False, max_length=4000)
    mail = forms.MultipleChoiceField(
        label="Mail me when it",
        choices=[("b", "begins"), ("e", "ends"), ("a", "is aborted")],
        widget=forms.CheckboxSelectMultiple,
        required=False,
    )
    mail_to = forms.CharField(label="Send to", required=False)
    # A form that is sent twice makes one job.
    key = forms.CharField(required=False, initial=secrets.token_hex, widget=forms.HiddenInput)

    def __init__(self, data: Any, user: User, view: SiteView) -> None:
        super().__init__(data, label_suffix="")
        projects = [project.name for project in projects_of(user, view)]
        queues = [name for name, queue in view.queues.items() if queue.enabled]
        offers = {
            "project": ("".join(projects[:1]), projects),
            "queue": (view.default_queue, queues),
        }
        for name, (usual, names) in offers.items():
            choices = [("", f"Default ({usual or 'none'})"), *((n, n) for n in names)]
            self.fields[name].choices = choices  # type: ignore[attr-defined]
        hints = {"cores": view.site.default_ncpus, "workdir": "~", "mail_to": user.email}
        for name, hint in hints.items():
            self.fields[name].widget.attrs["placeholder"] = hint

    def _parsed(self, name: str, parse: Callable[[str], Any]) -> Any:
        try:
            return self.cleaned_data[name] and parse(self.cleaned_data[name])
        except ValueError as error:
            raise forms.ValidationError(f"{str(error)[0].upper()}{str(error)[1:]}.") from None

    def clean_name(self) -> Any:
        return self._parsed("name", values.file_safe_name)

    def clean_mail_to(self) -> Any:
        return self._parsed("mail_to", values.addresses)

    def clean_mail(self) -> str:
        return "".join(sorted(set(self.cleaned_data["mail"])))


@login_required
def page(request: SignedIn) -> HttpResponse:
    view = site_view.current()
    form = JobForm(request.POST if request.method == "POST" else None, request.user, view)
    if form.is_valid():
        key = form.cleaned_data.pop("key")
        try:
            submission = intake.read(intake.Fields(**form.cleaned_data), view)
            admitted = admit(submission, request.user, view)
            # After Back, the same form may be changed and sent again: that is another job.
            key = key and f"{key}{form.cleaned_data}"
            [job] = submit([(submission, admitted)], request.user, intake.HOST, key)
        except Refusal as refusal:
            form.add_error(None, f"The job was not submitted: {refusal}")
        else:
            for warning in submission.warnings:
                messages.warning(request, warning)
            return redirect(job)
    return render(request, "jobs/new.html", {"form": form})


urlpatterns = [
    path("jobs/new/", page, name="new-job"),
]
