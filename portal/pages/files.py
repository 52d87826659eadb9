"""The Files page: browsing directories, and viewing and downloading files.

The page's script makes its changes through /files/do/, which portal/api/files.py serves.
"""

from pathlib import PurePosixPath
from typing import Any

from django.contrib.auth.decorators import login_required
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.urls import path
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from portal.api import errors
from portal.files import transfers
from portal.files.user_files import SORTS, Entry, Files
from portal.pages.requests import SignedInRequest
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.units import KB

PAGE_SIZE = 200
PREVIEW_BYTES = 64 * KB
# Each column's title, its sort order at the first click, and that at the second.
COLUMNS = (
    ("Name", "name", "-name"),
    ("Size", "-size", "size"),
    ("Modified", "-modified", "modified"),
)
SCRIPT_ENDINGS = (".sh", ".pbs", ".sge", ".slurm", ".sbatch", ".job")


def _breadcrumbs(location: str, home: str) -> list[tuple[str, str]]:
    """Return the name and path of each parent directory, starting at home if that is one."""
    start = PurePosixPath(home if f"{location}/".startswith(f"{home}/") else "/")
    above = [parent for parent in PurePosixPath(location).parents if parent.is_relative_to(start)]
    return [
        ("Home" if str(parent) == home else parent.name or "/", str(parent))
        for parent in above[::-1]
    ]


def _directory_context(request: SignedInRequest, files: Files, entry: Entry) -> dict[str, Any]:
    query = request.GET
    sort = query["sort"] if query.get("sort") in SORTS else "name"
    number = query.get("page", "")
    page = max(1, int(number)) if number.isdecimal() and len(number) < 9 else 1
    hidden = bool(query.get("hidden"))
    search = query.get("search", "")
    offset = (page - 1) * PAGE_SIZE
    listing = files.entries(
        entry.path, sort=sort, hidden=hidden, search=search, offset=offset, limit=PAGE_SIZE
    )
    columns = []
    direction = "descending" if sort.startswith("-") else "ascending"
    for label, first, second in COLUMNS:
        next_sort = second if sort == first else first
        columns.append((label, next_sort, direction if sort in (first, second) else ""))
    kept_options = "&hidden=1" if hidden else ""  # Links to other directories keep these.
    if sort != "name":
        kept_options += f"&sort={sort}"
    return {
        "listing": listing,
        "columns": columns,
        "sort": sort,
        "hidden": hidden,
        "search": search,
        "kept": kept_options,
        "counts": {
            "first": f"{offset + 1:,}",
            "last": f"{offset + len(listing.entries):,}",
            "total": f"{listing.total:,}",
        },
        "previous": page - 1,
        "next": page + 1 if offset + PAGE_SIZE < listing.total else 0,
    }


def _file_context(files: Files, entry: Entry) -> dict[str, Any]:
    if entry.kind != "file":
        return {}
    try:
        text = files.text(entry.path)
    except RequestError as refusal:
        if refusal.error_code not in (ErrorCode.TOO_BIG, ErrorCode.UNSUPPORTED):
            raise
        reason = refusal.message.replace(entry.path, "This", 1)
        return {"why": reason, "beginning": files.beginning(entry.path, PREVIEW_BYTES)}
    starts = ("#!", "#PBS", "#SBATCH", "#$")
    is_script = entry.name.endswith(SCRIPT_ENDINGS) or text.text.lstrip().startswith(starts)
    return {"text": text, "is_script": is_script}


def _render_refusal(request: SignedInRequest, location: str, refusal: RequestError) -> HttpResponse:
    context = {"place": location, "refusal": refusal, "above": PurePosixPath(location).parents[:1]}
    return render(request, "files/refused.html", context, status=errors.http_status(refusal))


@login_required
@require_safe
@never_cache
def browse(request: SignedInRequest) -> HttpResponse:
    """Show a directory or a file."""
    location = request.GET.get("path") or "~"
    try:
        files = Files(request.user)
        entry = files.describe(location)
        is_directory = entry.kind == "directory"
        context = (
            _directory_context(request, files, entry)
            if is_directory
            else _file_context(files, entry)
        )
    except RequestError as refusal:
        return _render_refusal(request, location, refusal)
    context |= {"entry": entry, "crumbs": _breadcrumbs(entry.path, files.home), "home": files.home}
    return render(request, f"files/{'directory' if is_directory else 'file'}.html", context)


@login_required
@require_safe
def download(request: SignedInRequest) -> HttpResponseBase:
    """Send a file, or a directory as an archive."""
    location = request.GET.get("path", "")
    archive = request.GET.get("archive", "zip")
    try:
        if not location or archive not in transfers.ARCHIVES:
            raise RequestError(
                ErrorCode.VALUE, "name a file to download, or a directory and zip or tar"
            )
        return transfers.download(request, Files(request.user), location, archive)
    except RequestError as refusal:
        return _render_refusal(request, location, refusal)


urlpatterns = [
    path("files/", browse, name="files"),
    path("files/download/", download, name="file-download"),
]
