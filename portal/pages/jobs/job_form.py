"""The composer's form. Its fields are texts: the draft judges them, as it writes them."""

import json
from typing import Any

from django import forms
from django.contrib.auth.models import User
from django.utils import timezone

from portal.composer import draft
from portal.pages.template_filters import moment
from scheduling.config.cluster_config import ClusterConfig
from scheduling.lifecycle.admission import projects_of
from scheduling.models import Project, Reservation

_PLAIN = {"spellcheck": "false", "autocapitalize": "off", "autocomplete": "off"}


def _text(label: str, example: str = "", help_text: str = "", **attrs: str) -> forms.CharField:
    widget = forms.TextInput(_PLAIN | {"placeholder": example} | attrs)
    return forms.CharField(label=label, help_text=help_text, required=False, widget=widget)


def _choice(label: str) -> forms.CharField:
    """A script may name what is not on offer. Admission says what is wrong with that."""
    return forms.CharField(label=label, required=False, widget=forms.Select)


def script_field(rows: int) -> forms.CharField:
    attributes = _PLAIN | {"rows": rows, "data-starter": draft.FIRST_SCRIPT}
    return forms.CharField(strip=False, widget=forms.Textarea(attributes))


class JobForm(forms.Form):
    script = script_field(14)
    dialect = forms.ChoiceField(choices=draft.DIALECT_CHOICES, required=False)
    name = _text("Name", "job")
    project = _choice("Project")
    queue = _choice("Queue")
    cores = _text("Cores", help_text="For each task.", inputmode="numeric")
    memory = _text("Memory", "e.g. 8GB", "In all.")
    walltime = _text("Walltime", help_text="HH:MM:SS")
    tasks = _text("Tasks", "1", "MPI ranks.", inputmode="numeric")
    nodes = _text("Nodes", "any", inputmode="numeric")
    gpus = _text("GPUs", "0", "In all.", inputmode="numeric")
    workdir = forms.CharField(label="Directory", required=False, max_length=4000)
    arguments = _text("Arguments", help_text="Its $1, $2 and so on. Quote as in the shell.")
    array = _text("Array", help_text="1-100, or 1-100%10 for ten at a time.")
    dependencies = _text("Waits for", help_text="Such as afterok:12:13. Or pick a job below.")
    mail = forms.MultipleChoiceField(
        label="Mail me when it",
        choices=[("b", "begins"), ("e", "ends"), ("a", "is aborted")],
        widget=forms.CheckboxSelectMultiple,
        required=False,
    )
    mail_to = _text("Send to")
    reservation = _choice("Reservation")
    requirements = _text("Node requirements", help_text='Such as arch == "x86_64".')
    checkpoint = _choice("Checkpoints")
    checkpoint_every = _text("Every", help_text="HH:MM:SS")
    harvest = forms.BooleanField(label="May run on idle workstations", required=False)
    hold = forms.BooleanField(label="Hold it until I release it", required=False)
    copy = forms.IntegerField(required=False, min_value=1, max_value=2**62)
    # What the fields were when they last agreed with the script. Those that differ now are
    # written into it. Without this, what is filled in beats the directives.
    shown = forms.JSONField(required=False, widget=forms.HiddenInput)
    # A form that is sent twice makes one job.
    key = forms.CharField(required=False, widget=forms.HiddenInput)

    def __init__(
        self, data: Any, user: User | None = None, config: ClusterConfig | None = None
    ) -> None:
        """The user and the view are needed only to show it."""
        super().__init__(data, label_suffix="")
        if user and config:
            self._offer(user, config)

    def clean_mail(self) -> str:
        return "".join(sorted(set(self.cleaned_data["mail"])))

    def clean_shown(self) -> Any:
        if not isinstance(shown := self.cleaned_data["shown"], dict | None):
            raise forms.ValidationError("Load the page again.")
        return shown

    def clean_arguments(self) -> list[str]:
        try:
            return draft.arguments(self.cleaned_data["arguments"])
        except ValueError as error:
            raise forms.ValidationError(draft.sentence(error)) from None

    def typed(self) -> dict[str, str]:
        """The fields that the script has yet to be told of."""
        shown = self.cleaned_data.get("shown") or {}
        given = {n: self.cleaned_data[n] for n in draft.FIELDS if n in self.cleaned_data}
        texts = {name: "on" if value is True else value or "" for name, value in given.items()}
        return {n: text for n, text in texts.items() if text != str(shown.get(n, "")).strip()}

    def _offer(self, user: User, config: ClusterConfig) -> None:
        projects = projects_of(user, config)
        queues = [name for name, queue in config.queues.items() if queue.enabled]
        offers = {
            "project": [("", f"Default ({projects[0] if projects else 'none'})")]
            + [(project.name, project.name) for project in projects],
            "queue": [("", f"Default ({config.default_queue or 'none'})")]
            + [(q, q) for q in queues],
            "reservation": [("", "None")]
            + [(str(r), _title(r)) for r in config.reservations if _is_open(r, user, projects)],
            "checkpoint": [
                ("", "As the queue has it"),
                ("signal", "On a signal"),
                ("criu", "Transparent (CRIU)"),
                ("none", "None"),
            ],
        }
        for name, choices in offers.items():
            if (value := self[name].value() or "") not in dict(choices):
                choices.append((value, value))
            self.fields[name].widget.choices = choices
        hints = {"cores": config.site.default_ncpus, "workdir": "~", "mail_to": user.email}
        for name, hint in hints.items():
            self.fields[name].widget.attrs["placeholder"] = hint


def as_data(shown: dict[str, str]) -> dict[str, Any]:
    """What the form holds for a script's fields."""
    return {**shown, "mail": list(shown["mail"]), "shown": json.dumps(shown)}


def _is_open(reservation: Reservation, user: User, projects: list[Project]) -> bool:
    invited = user in reservation.users.all() or set(projects) & set(reservation.projects.all())
    is_own = user.is_superuser or user.pk == reservation.owner_id
    return reservation.ends_at > timezone.now() and bool(
        is_own or (invited and not reservation.maintenance)
    )


def _title(reservation: Reservation) -> str:
    start = moment(reservation.starts_at)
    return f"{reservation.name or reservation}: {reservation.cores} cores, {start}"
