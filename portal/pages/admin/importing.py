"""The admin's page for imports: upload, preview, confirm.

Between the two, the files wait in the site's private directory, and the session says which.
"""

import secrets
import shutil
import time
from contextlib import suppress
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.models import ADDITION, LogEntry
from django.contrib.auth.decorators import login_required
from django.core.exceptions import PermissionDenied
from django.core.files.uploadedfile import UploadedFile
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import path
from django.views.decorators.cache import never_cache

from nodes.models import plain_name
from portal.config import home
from portal.pages import idempotency
from portal.pages.requests import SignedIn
from scheduling.core import units
from scheduling.core.errors import printable
from scheduling.importing import importer
from scheduling.importing.report import Report
from scheduling.importing.sources import Source
from scheduling.models.people import check_time_zone

UPLOADS = home.PRIVATE / "imports"
KEPT_SECONDS = 86400
MAX_BYTES = 64 * units.MB  # A browser waits for the answer. The command has no limit.
MAX_LINES = 200_000


class Files(forms.FileInput):
    allow_multiple_selected = True


class FilesField(forms.FileField):
    def clean(self, data: Any, initial: Any = None) -> "list[UploadedFile[Any]]":
        one = super().clean
        return [one(file) for file in data or [None]]


class Upload(forms.Form):
    kind = forms.ChoiceField(label="What they hold", choices=list(importer.KINDS.items()))
    files = FilesField(  # type: ignore[assignment]
        widget=Files,
        allow_empty_file=True,
        help_text="Plain, or gzipped with a name ending in .gz.",
    )
    bind = forms.BooleanField(
        label="Bind Unix accounts",
        required=False,
        help_text="For CSV: a user with no Unix account gets the one of the same name.",
    )
    time_zone = forms.CharField(
        required=False,
        validators=[check_time_zone],
        help_text="For sacct: where it ran, such as Europe/Zagreb. Empty: the site's.",
    )
    project = forms.CharField(
        required=False,
        max_length=64,
        validators=[plain_name],
        help_text="For past jobs that name none. Empty: their owner's default project.",
    )


def _keep(files: "list[UploadedFile[Any]]") -> str:
    for old in UPLOADS.glob("*"):
        with suppress(FileNotFoundError):
            if old.stat().st_mtime < time.time() - KEPT_SECONDS:
                shutil.rmtree(old)
    (directory := UPLOADS / secrets.token_hex(16)).mkdir(parents=True)
    for position, file in enumerate(files):
        with (directory / str(position)).open("wb") as copy:
            copy.writelines(file.chunks())
    return directory.name


def _sources(waiting: dict[str, Any]) -> list[Source]:
    names = enumerate(waiting["names"])
    limits = MAX_LINES, 4 * MAX_BYTES
    return [Source(UPLOADS / waiting["token"] / str(n), name, *limits) for n, name in names]


def _forget(request: SignedIn) -> None:
    if waiting := request.session.pop("import", None):
        shutil.rmtree(UPLOADS / waiting["token"], ignore_errors=True)


def _preview(request: SignedIn, form: Upload) -> Report | None:
    options = dict(form.cleaned_data)
    if sum((file.size or 0) for file in options["files"]) > MAX_BYTES:
        limit = units.size_text(MAX_BYTES)
        form.add_error("files", f"They are over {limit}. Use the command fairway import.")
        return None
    _forget(request)
    files = options.pop("files")
    waiting = {"token": _keep(files), "names": [printable(file.name) for file in files]}
    request.session["import"] = waiting | {"options": options}
    report = importer.run(sources=_sources(waiting), **options)
    if not report.may_apply:
        _forget(request)
    return report


def _confirm(request: SignedIn) -> Report | None:
    waiting = request.session.get("import")
    is_current = waiting and waiting["token"] == request.POST["token"]
    if not (waiting and is_current and (UPLOADS / waiting["token"]).is_dir()):
        return None
    author, options = f"{request.user.username}@portal", waiting["options"]
    report = importer.run(sources=_sources(waiting), apply=True, author=author, **options)
    if report.is_applied:
        LogEntry.objects.create(
            user=request.user,
            action_flag=ADDITION,
            object_repr=f"Import of {options['kind']}: {', '.join(waiting['names'])}"[:200],
            change_message="; ".join(f"{title}: {text}" for title, text in report.totals.items()),
        )
    _forget(request)
    return report


@login_required
@never_cache
def page(request: SignedIn) -> HttpResponse:
    if not request.user.is_superuser:
        raise PermissionDenied
    form, report = Upload(), None
    if "token" in request.POST:
        if not (report := _confirm(request)):
            messages.warning(
                request, "That preview is used or out of date. Upload the files again."
            )
            return redirect("import")
    elif request.method == "POST" and (form := Upload(request.POST, request.FILES)).is_valid():
        report = _preview(request, form)
    context = {"title": "Import", "form": form, "report": report}
    context |= {"waiting": request.session.get("import"), "most": (MAX_BYTES, MAX_LINES)}
    response = render(request, "admin/import.html", admin.site.each_context(request) | context)
    return idempotency.acted(response) if report and report.is_applied else response


urlpatterns = [path("admin/import/", page, name="import")]
