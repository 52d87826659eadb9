"""The form of the New job page. Its job fields are built from dialects/job_fields.py.

They are all plain text here. The draft validates them as it writes them into the script.
"""

import json
from typing import Any

from django import forms
from django.contrib.auth.models import User
from django.utils import timezone

from portal.composer import draft
from portal.pages.template_filters import moment
from scheduling.config.cluster_config import ClusterConfig
from scheduling.dialects.job_fields import FIELDS, MAIL_CHOICES, Field, Kind
from scheduling.lifecycle.admission import chargeable_projects
from scheduling.lifecycle.qos import may_use
from scheduling.models import Project, Reservation

_NO_AUTOCORRECT = {"spellcheck": "false", "autocapitalize": "off", "autocomplete": "off"}


def _text(label: str, placeholder: str = "", help_text: str = "", **attrs: str) -> forms.CharField:
    widget = forms.TextInput(_NO_AUTOCORRECT | {"placeholder": placeholder} | attrs)
    return forms.CharField(label=label, help_text=help_text, required=False, widget=widget)


def _form_field(field: Field) -> forms.Field:
    match field.kind:
        case Kind.TEXT:
            return _text(field.label, field.placeholder, field.form_help)
        case Kind.COUNT:
            return _text(field.label, field.placeholder, field.form_help, inputmode="numeric")
        case Kind.MENU:
            # Not a ChoiceField: a script may name what is not on offer, and admission has the
            # better message for that.
            return forms.CharField(label=field.label, required=False, widget=forms.Select)
        case Kind.FLAG:
            return forms.BooleanField(label=field.label, required=False)
        case Kind.MAIL_EVENTS:
            return forms.MultipleChoiceField(
                label=field.label,
                choices=MAIL_CHOICES,
                widget=forms.CheckboxSelectMultiple,
                required=False,
            )


def script_field(rows: int) -> forms.CharField:
    """Return the field for a script's text. starter.js reads its `data-starter`."""
    attributes = _NO_AUTOCORRECT | {"rows": rows, "data-starter": draft.STARTER_SCRIPT}
    return forms.CharField(strip=False, widget=forms.Textarea(attributes))


class JobForm(forms.Form):
    """A script and its job fields. `copy` is the id of the job that it was copied from, if any."""

    script = script_field(14)
    dialect = forms.ChoiceField(choices=draft.DIALECT_CHOICES, required=False)
    workdir = forms.CharField(label="Directory", required=False, max_length=4000)
    arguments = _text("Arguments", help_text="Its $1, $2 and so on. Quote as in the shell.")
    copy = forms.IntegerField(required=False, min_value=1, max_value=2**62)
    # The fields' values when they last agreed with the script. Fields that differ from these are
    # written into the script. If this is missing, the filled-in fields override the directives.
    shown = forms.JSONField(required=False, widget=forms.HiddenInput)
    # An idempotency key, so that a form that is sent twice makes one job.
    key = forms.CharField(required=False, widget=forms.HiddenInput)

    def __init__(
        self, data: Any, user: User | None = None, config: ClusterConfig | None = None
    ) -> None:
        """`user` and `config` fill the menus, and are needed only to render the form."""
        super().__init__(data, label_suffix="")
        self.fields.update({name: _form_field(field) for name, field in FIELDS.items()})
        if user and config:
            self._fill_menus(user, config)

    def clean_mail(self) -> str:
        return "".join(sorted(set(self.cleaned_data["mail"])))

    def clean_shown(self) -> Any:
        shown = self.cleaned_data["shown"]
        if not isinstance(shown, dict | None):
            raise forms.ValidationError("Load the page again.")
        return shown

    def clean_arguments(self) -> list[str]:
        try:
            return draft.parse_arguments(self.cleaned_data["arguments"])
        except ValueError as error:
            raise forms.ValidationError(draft.as_sentence(error)) from None

    def changed_fields(self) -> dict[str, str]:
        """Return the text of each field that has not yet been written into the script."""
        shown = self.cleaned_data.get("shown") or {}
        changed = {}
        for name in FIELDS:
            if name in self.cleaned_data:
                value = self.cleaned_data[name]
                text = "on" if value is True else value or ""
                if text != str(shown.get(name, "")).strip():
                    changed[name] = text
        return changed

    def _fill_menus(self, user: User, config: ClusterConfig) -> None:
        projects = chargeable_projects(user, config)
        queues = [
            name for name, queue in config.queues.items() if queue.enabled and not queue.hidden
        ]
        menus = {
            "project": [("", f"Default ({projects[0] if projects else 'none'})")]
            + [(project.name, project.name) for project in projects],
            "queue": [("", f"Default ({config.default_queue or 'none'})")]
            + [(name, name) for name in queues],
            "qos": [("", "Default")]
            + [
                (name, name)
                for name, qos in config.qos.items()
                if any(may_use(qos, user, project) for project in projects)
            ],
            "reservation": [("", "None")]
            + [
                (str(r), _reservation_title(r))
                for r in config.reservations
                if _may_use(r, user, projects)
            ],
            "checkpoint": [
                ("", "As the queue has it"),
                ("signal", "On a signal"),
                ("criu", "Transparent (CRIU)"),
                ("none", "None"),
            ],
        }
        for name, choices in menus.items():
            value = self[name].value() or ""
            if value not in dict(choices):
                choices.append((value, value))
            self.fields[name].widget.choices = choices
        hints = {"cores": config.site.default_ncpus, "workdir": "~", "mail_to": user.email}
        for name, hint in hints.items():
            self.fields[name].widget.attrs["placeholder"] = hint


def form_data(shown: dict[str, str]) -> dict[str, Any]:
    """Return the form's data for the fields that a script gives."""
    return {**shown, "mail": list(shown["mail"]), "shown": json.dumps(shown)}


def _may_use(reservation: Reservation, user: User, projects: list[Project]) -> bool:
    invited = user in reservation.users.all() or set(projects) & set(reservation.projects.all())
    is_own = user.is_superuser or user.pk == reservation.owner_id
    return reservation.ends_at > timezone.now() and bool(
        is_own or (invited and not reservation.maintenance)
    )


def _reservation_title(reservation: Reservation) -> str:
    start = moment(reservation.starts_at)
    return f"{reservation.name or reservation}: {reservation.cores} cores, {start}"
