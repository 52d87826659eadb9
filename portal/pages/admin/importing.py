"""The admin's Import page: upload files, preview the result, and confirm.

Until the import is confirmed, the files are kept in the site's private directory, and the session
records which they are.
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
from portal.pages.requests import SignedInRequest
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


class MultipleFileInput(forms.FileInput):
    """A file input that takes several files."""

    allow_multiple_selected = True


class MultipleFileField(forms.FileField):
    """A field whose value is a list of uploaded files."""

    def clean(self, data: Any, initial: Any = None) -> "list[UploadedFile[Any]]":
        clean_one = super().clean
        return [clean_one(file) for file in data or [None]]


class UploadForm(forms.Form):
    """The files to import, and the importer's options."""

    kind = forms.ChoiceField(label="What they hold", choices=list(importer.KINDS.items()))
    files = MultipleFileField(  # type: ignore[assignment]
        widget=MultipleFileInput,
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


def _store_uploads(files: "list[UploadedFile[Any]]") -> str:
    """Store uploaded files in a new directory and return its name. Remove expired ones first."""
    for old in UPLOADS.glob("*"):
        with suppress(FileNotFoundError):
            if old.stat().st_mtime < time.time() - KEPT_SECONDS:
                shutil.rmtree(old)
    directory = UPLOADS / secrets.token_hex(16)
    directory.mkdir(parents=True)
    for position, file in enumerate(files):
        with (directory / str(position)).open("wb") as copy:
            copy.writelines(file.chunks())
    return directory.name


def _sources(pending: dict[str, Any]) -> list[Source]:
    names = enumerate(pending["names"])
    limits = MAX_LINES, 4 * MAX_BYTES
    return [
        Source(UPLOADS / pending["token"] / str(position), name, *limits)
        for position, name in names
    ]


def _discard_uploads(request: SignedInRequest) -> None:
    if pending := request.session.pop("import", None):
        shutil.rmtree(UPLOADS / pending["token"], ignore_errors=True)


def _preview(request: SignedInRequest, form: UploadForm) -> Report | None:
    options = dict(form.cleaned_data)
    if sum((file.size or 0) for file in options["files"]) > MAX_BYTES:
        limit = units.format_size(MAX_BYTES)
        form.add_error("files", f"They are over {limit}. Use the command fairway import.")
        return None
    _discard_uploads(request)
    files = options.pop("files")
    pending = {"token": _store_uploads(files), "names": [printable(file.name) for file in files]}
    request.session["import"] = pending | {"options": options}
    report = importer.run(sources=_sources(pending), **options)
    if not report.may_apply:
        _discard_uploads(request)
    return report


def _confirm(request: SignedInRequest) -> Report | None:
    """Apply the previewed import. Return None if that preview is no longer the pending one."""
    pending = request.session.get("import")
    is_current = pending and pending["token"] == request.POST["token"]
    if not (pending and is_current and (UPLOADS / pending["token"]).is_dir()):
        return None
    author = f"{request.user.username}@portal"
    options = pending["options"]
    report = importer.run(sources=_sources(pending), apply=True, author=author, **options)
    if report.is_applied:
        LogEntry.objects.create(
            user=request.user,
            action_flag=ADDITION,
            object_repr=f"Import of {options['kind']}: {', '.join(pending['names'])}"[:200],
            change_message="; ".join(f"{title}: {text}" for title, text in report.totals.items()),
        )
    _discard_uploads(request)
    return report


@login_required
@never_cache
def import_page(request: SignedInRequest) -> HttpResponse:
    if not request.user.is_superuser:
        raise PermissionDenied
    form = UploadForm()
    report = None
    if "token" in request.POST:
        report = _confirm(request)
        if not report:
            messages.warning(
                request, "That preview is used or out of date. Upload the files again."
            )
            return redirect("import")
    elif request.method == "POST":
        form = UploadForm(request.POST, request.FILES)
        if form.is_valid():
            report = _preview(request, form)
    context = {"title": "Import", "form": form, "report": report}
    context |= {
        "pending": request.session.get("import"),
        "max_bytes": MAX_BYTES,
        "max_lines": MAX_LINES,
    }
    response = render(request, "admin/import.html", admin.site.each_context(request) | context)
    return idempotency.mark_acted(response) if report and report.is_applied else response


urlpatterns = [path("admin/import/", import_page, name="import")]
