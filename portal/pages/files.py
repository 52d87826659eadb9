"""Browsing and viewing files. The page's script makes its changes through the API's views."""

from pathlib import PurePosixPath
from typing import Any

from django.contrib.auth.decorators import login_required
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe
from rest_framework.authentication import SessionAuthentication

from portal.api import errors
from portal.api import files as api
from portal.files import transfers
from portal.files.user_files import SORTS, Entry, Files
from portal.pages.requests import SignedIn
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.units import KB

ROWS = 200
PREVIEW_BYTES = 64 * KB
SCRIPT_ENDINGS = (".sh", ".pbs", ".sge", ".slurm", ".sbatch", ".job")


def _crumbs(place: str, home: str) -> list[tuple[str, str]]:
    """The directories above a place, from the home directory if that is one of them."""
    start = PurePosixPath(home if f"{place}/".startswith(f"{home}/") else "/")
    above = [each for each in PurePosixPath(place).parents if each.is_relative_to(start)]
    return [("Home" if str(each) == home else each.name or "/", str(each)) for each in above[::-1]]


def _listing(request: SignedIn, files: Files, entry: Entry) -> dict[str, Any]:
    query = request.GET
    sort = query["sort"] if query.get("sort") in SORTS else "name"
    number = query.get("page", "")
    page = max(1, int(number)) if number.isdecimal() and len(number) < 9 else 1
    hidden, search, offset = bool(query.get("hidden")), query.get("search", ""), (page - 1) * ROWS
    listing = files.entries(
        entry.path, sort=sort, hidden=hidden, search=search, offset=offset, limit=ROWS
    )
    columns = []
    for label, first, second in (
        ("Name", "name", "-name"),
        ("Size", "-size", "size"),
        ("Modified", "-modified", "modified"),
    ):
        order = "descending" if sort.startswith("-") else "ascending"
        columns.append(
            (label, second if sort == first else first, order * (sort in (first, second)))
        )
    return {
        "listing": listing,
        "columns": columns,
        "sort": sort,
        "hidden": hidden,
        "search": search,
        "kept": "&hidden=1" * hidden + f"&sort={sort}" * (sort != "name"),
        "counts": {
            "first": f"{offset + 1:,}",
            "last": f"{offset + len(listing.entries):,}",
            "total": f"{listing.total:,}",
        },
        "previous": page - 1,
        "next": page + 1 if offset + ROWS < listing.total else 0,
    }


def _viewer(files: Files, entry: Entry) -> dict[str, Any]:
    if entry.kind != "file":
        return {}
    try:
        text = files.text(entry.path)
    except RequestError as refusal:
        if refusal.error_code not in (ErrorCode.TOO_BIG, ErrorCode.UNSUPPORTED):
            raise
        why = refusal.message.replace(entry.path, "This", 1)
        return {"why": why, "beginning": files.beginning(entry.path, PREVIEW_BYTES)}
    starts = ("#!", "#PBS", "#SBATCH", "#$")
    is_script = entry.name.endswith(SCRIPT_ENDINGS) or text.text.lstrip().startswith(starts)
    return {"text": text, "is_script": is_script}


def _refused(request: SignedIn, place: str, refusal: RequestError) -> HttpResponse:
    context = {"place": place, "refusal": refusal, "above": PurePosixPath(place).parents[:1]}
    return render(request, "files/refused.html", context, status=errors.status_of(refusal))


@login_required
@require_safe
@never_cache
def browse(request: SignedIn) -> HttpResponse:
    place = request.GET.get("path") or "~"
    try:
        entry = (files := Files(request.user)).describe(place)
        is_directory = entry.kind == "directory"
        context = _listing(request, files, entry) if is_directory else _viewer(files, entry)
    except RequestError as refusal:
        return _refused(request, place, refusal)
    context |= {"entry": entry, "crumbs": _crumbs(entry.path, files.home), "home": files.home}
    return render(request, f"files/{'directory' if is_directory else 'file'}.html", context)


@login_required
@require_safe
def download(request: SignedIn) -> HttpResponseBase:
    place, archive = request.GET.get("path", ""), request.GET.get("archive", "zip")
    try:
        if not place or archive not in transfers.ARCHIVES:
            raise RequestError(
                ErrorCode.VALUE, "name a file to download, or a directory and zip or tar"
            )
        return transfers.download(request, Files(request.user), place, archive)
    except RequestError as refusal:
        return _refused(request, place, refusal)


_WITH_SESSION: dict[str, Any] = {"authentication_classes": [SessionAuthentication], "schema": None}
urlpatterns = [
    path("files/", browse, name="files"),
    path("files/download/", download, name="file-download"),
    *(
        path(f"files/do/{route}", login_required(view.as_view(**_WITH_SESSION)))
        for route, view in api.VIEWS.items()
    ),
]
