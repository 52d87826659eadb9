"""Try before saving: a form of shares and limits, and each replay's comparison."""

from collections.abc import Iterable
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import path

from portal.pages.admin.base import for_admins, show
from portal.pages.requests import SignedIn
from scheduling.core.errors import RequestError
from scheduling.forms.form_fields import DurationField
from scheduling.forms.form_merging import SAVED_BEFORE, merging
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


def _key(kind: str, name: str, setting: str) -> str:
    return f"{kind}:{name}:{setting}"


@merging
class Settings(forms.Form):
    """A field that is not sent stays as it is. what-if.js sends only those that differ."""

    def __init__(self, sent: dict[str, Any] | None) -> None:
        present: dict[str, Any] = {}
        self.names: dict[str, list[str]] = {kind: [] for kind in SETTINGS}
        fields = {}
        for kind, name, values in self._rows():
            self.names[kind].append(name)
            for setting in (setting for setting in SETTINGS[kind] if setting in values):
                present[key := _key(kind, name, setting)] = values[setting]
                is_time = setting.endswith("_seconds")
                field = (DurationField if is_time else forms.IntegerField)(required=False)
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
        caps, routes = changes.whole_queue_limits(), Route.by_name()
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
        def cells(kind: str, name: str) -> list[Any]:
            keys = (_key(kind, name, setting) for setting in SETTINGS[kind])
            return [self[key] if key in self.fields else None for key in keys]

        return {
            kind: {"labels": SETTINGS[kind].values(), "rows": {n: cells(kind, n) for n in names}}
            for kind, names in self.names.items()
        }

    def wanted(self) -> list[Change]:
        return [
            Change._make((*key.split(":"), value, None))
            for key, value in self.cleaned_data.items()
            if value != self.initial[key]
        ]


def _sentence(refusal: RequestError) -> str:
    return f"{refusal.message[:1].upper()}{refusal.message[1:]}."


@for_admins
def form_page(request: SignedIn) -> HttpResponse:
    recent, sent = list(replays.listed().defer("result")[: replays.KEPT]), None
    if request.method == "POST":
        sent = request.POST.dict()
        sent.pop(SAVED_BEFORE, None)  # What this form sent before was only tried.
    elif earlier := next((r for r in recent if str(r.pk) == request.GET.get("from")), None):
        sent = {_key(*change[:3]): change.new for change in replays.changes_of(earlier)}  # type: ignore[misc]
    form = Settings(sent)
    if request.method == "POST" and form.is_valid():
        try:
            return redirect(replays.start(form.wanted(), request.user))
        except RequestError as refusal:
            form.add_error(None, _sentence(refusal))
    context = {
        "form": form,
        "tables": form.tables,
        "recent": [(replay, replays.changes_of(replay)) for replay in recent[:10]],
        "days": comparison.DAYS,
    }
    return show(request, "what_if", "Try before saving", context)


def _chart(projects: list[dict[str, Any]]) -> dict[str, Any]:
    sides = ("present", "changed")
    drawn = sorted(projects, key=lambda p: -max(p[side]["mean_wait_s"] for side in sides))
    drawn = drawn[:BARS_DRAWN]
    longest = max((drawn[0][side]["mean_wait_s"] for side in sides), default=0) if drawn else 0
    unit, seconds = ("hours", 3600) if longest > 7200 else ("minutes", 60)
    series = [
        {"label": side.title(), "data": [round(p[side]["mean_wait_s"] / seconds, 2) for p in drawn]}
        for side in sides
    ]
    return {"type": "bar", "labels": [p["name"] for p in drawn], "series": series, "unit": unit}


@for_admins
def replay_page(request: SignedIn, pk: int) -> HttpResponse:
    replay = get_object_or_404(replays.listed(), pk=pk)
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
    context = {"replay": replay, "changes": replays.changes_of(replay)}
    if result := replay.result:
        rows = [*result["projects"], {"present": result["present"], "changed": result["changed"]}]
        for row in rows:
            more = int(row["changed"]["mean_wait_s"]) - int(row["present"]["mean_wait_s"])
            row |= {"more": more, "by": abs(more)}
        context |= {
            "result": result,
            "rows": rows,
            "chart": _chart(result["projects"]),
            "outcomes": {title: result[kind] for kind, title in OUTCOMES.items()},
            "assumptions": comparison.ASSUMPTIONS,
            "most_runs": f"{comparison.MAX_RUNS:,}",
        }
    return show(request, "replay", f"Replay {replay.pk}", context)


urlpatterns = [
    path("admin/what-if/", form_page, name="what-if"),
    path("admin/what-if/<int:pk>/", replay_page),
]
