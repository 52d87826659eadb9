"""The admin's "Try before saving" pages: a form of shares and limits, and each replay's result."""

from collections.abc import Iterable
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import path

from portal.pages.admin.base import render_admin_page, superuser_required
from portal.pages.requests import SignedInRequest
from scheduling.core.errors import RequestError
from scheduling.forms.form_fields import DurationField
from scheduling.forms.form_merging import SAVED_BEFORE, with_merging
from scheduling.models import Limit, Project, Queue, Route, Site
from scheduling.simulation import changes, comparison, replays
from scheduling.simulation.changes import SETTINGS, Change

BARS_DRAWN = 20
OUTCOMES = {
    "refused": "Would have been refused",
    "rerouted": "Would have been routed elsewhere",
    "cut_short": "Would have been cut short",
    "left_out": "Left out of both replays, as today's settings refuse them",
}


def _field_name(kind: str, name: str, setting: str) -> str:
    return f"{kind}:{name}:{setting}"


@with_merging
class SettingsForm(forms.Form):
    """A field for each setting that a replay can change.

    A field that is not sent keeps its value. what-if.js sends only those that differ.
    """

    def __init__(self, sent: dict[str, Any] | None) -> None:
        present: dict[str, Any] = {}
        self.names: dict[str, list[str]] = {kind: [] for kind in SETTINGS}
        fields = {}
        for kind, name, values in self._rows():
            self.names[kind].append(name)
            for setting in (setting for setting in SETTINGS[kind] if setting in values):
                key = _field_name(kind, name, setting)
                present[key] = values[setting]
                field_class = DurationField if setting.endswith("_seconds") else forms.IntegerField
                field = field_class(required=False)
                field.required = setting in ("shares", "priority", "backfill_depth")
                field.widget.attrs |= {
                    "aria-label": f"{SETTINGS[kind][setting]} of {kind} {name}".strip(),
                    "data-present": str(field.prepare_value(values[setting])).replace("None", ""),
                }
                fields[key] = field
        super().__init__(None if sent is None else present | sent, initial=present, auto_id=False)
        self.fields.update(fields)

    @staticmethod
    def _rows() -> Iterable[tuple[str, str, dict[str, Any]]]:
        """Yield the kind, name and present values of each thing that has settings."""
        caps = changes.whole_queue_limits()
        routes = Route.by_name()
        for values in Project.objects.values():
            yield "project", values["name"], dict(values)
        for queue in Queue.objects.all():
            own = vars(caps.get(queue.pk) or Limit()) | vars(queue)
            times = {name: value for name, value in own.items() if name.endswith("_seconds")}
            yield "queue", queue.name, times if queue.name in routes else own
        for limit in Limit.objects.exclude(pk__in=[limit.pk for limit in caps.values()]):
            yield "limit", limit.name, vars(limit)
        yield "site", "", vars(Site.objects.get())

    @property
    def tables(self) -> dict[str, dict[str, Any]]:
        """The bound fields as a table for each kind, for the template."""

        def cells(kind: str, name: str) -> list[Any]:
            keys = (_field_name(kind, name, setting) for setting in SETTINGS[kind])
            return [self[key] if key in self.fields else None for key in keys]

        return {
            kind: {
                "labels": SETTINGS[kind].values(),
                "rows": {name: cells(kind, name) for name in names},
            }
            for kind, names in self.names.items()
        }

    def changed_settings(self) -> list[Change]:
        """Return the settings whose values differ from the present ones."""
        return [
            Change._make((*key.split(":"), value, None))
            for key, value in self.cleaned_data.items()
            if value != self.initial[key]
        ]


def _sentence(refusal: RequestError) -> str:
    return f"{refusal.message[:1].upper()}{refusal.message[1:]}."


@superuser_required
def form_page(request: SignedInRequest) -> HttpResponse:
    """Show the form, or start a replay with its changes."""
    recent = list(replays.list_replays().defer("result")[: replays.MAX_KEPT])
    sent: dict[str, Any] | None = None
    if request.method == "POST":
        sent = request.POST.dict()
        sent.pop(SAVED_BEFORE, None)  # What this form sent before was replayed, not saved.
    elif earlier := {str(replay.pk): replay for replay in recent}.get(request.GET.get("from", "")):
        sent = {
            _field_name(change.kind, change.name, change.setting): change.new
            for change in replays.proposed_changes(earlier)
        }
    form = SettingsForm(sent)
    if request.method == "POST" and form.is_valid():
        try:
            return redirect(replays.start(form.changed_settings(), request.user))
        except RequestError as refusal:
            form.add_error(None, _sentence(refusal))
    context = {
        "form": form,
        "tables": form.tables,
        "recent": [(replay, replays.proposed_changes(replay)) for replay in recent[:10]],
        "days": comparison.HISTORY_DAYS,
    }
    return render_admin_page(request, "what_if", "Try before saving", context)


def _chart(projects: list[dict[str, Any]]) -> dict[str, Any]:
    """Chart each project's mean wait under the present and the changed settings."""
    sides = ("present", "changed")
    drawn = sorted(
        projects, key=lambda project: -max(project[side]["mean_wait_s"] for side in sides)
    )
    drawn = drawn[:BARS_DRAWN]
    longest = max((drawn[0][side]["mean_wait_s"] for side in sides), default=0) if drawn else 0
    unit, seconds = ("hours", 3600) if longest > 7200 else ("minutes", 60)
    series = [
        {
            "label": side.title(),
            "data": [round(project[side]["mean_wait_s"] / seconds, 2) for project in drawn],
        }
        for side in sides
    ]
    return {
        "type": "bar",
        "labels": [project["name"] for project in drawn],
        "series": series,
        "unit": unit,
    }


@superuser_required
def replay_page(request: SignedInRequest, pk: int) -> HttpResponse:
    """Show a replay's progress or result, and stop it or save its changes."""
    replay = get_object_or_404(replays.list_replays(), pk=pk)
    if request.method == "POST":
        try:
            if "stop" in request.POST:
                replays.stop(replay)
            elif "save" in request.POST:
                for text in replays.save(replay):
                    messages.warning(request, text)
                messages.success(request, "The changes are saved, and in force.")
        except RequestError as refusal:
            messages.error(request, _sentence(refusal))
        return redirect(replay)
    context = {"replay": replay, "changes": replays.proposed_changes(replay)}
    if result := replay.result:
        rows = [*result["projects"], {"present": result["present"], "changed": result["changed"]}]
        for row in rows:
            extra_wait = int(row["changed"]["mean_wait_s"]) - int(row["present"]["mean_wait_s"])
            row |= {"more": extra_wait, "by": abs(extra_wait)}
        context |= {
            "result": result,
            "rows": rows,
            "chart": _chart(result["projects"]),
            "outcomes": {title: result[kind] for kind, title in OUTCOMES.items()},
            "assumptions": comparison.ASSUMPTIONS,
            "max_runs": f"{comparison.MAX_RUNS:,}",
        }
    return render_admin_page(request, "replay", f"Replay {replay.pk}", context)


urlpatterns = [
    path("admin/what-if/", form_page, name="what-if"),
    path("admin/what-if/<int:pk>/", replay_page),
]
