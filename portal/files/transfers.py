"""Uploads and downloads. They pass through in pieces, and nothing is kept on this machine."""

import errno
import logging
import re
import secrets
from collections.abc import Generator, Iterator
from contextlib import closing, suppress

from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.utils.http import content_disposition_header

from portal.files.user_files import Entry, Files
from portal.server import worker_pool
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.units import MB

ARCHIVES = ("zip", "tar")
PIECE_BYTES = MB
DRAINED_PIECES = 32
STALL_SECONDS = 120
log = logging.getLogger(__name__)


def _go_at_the_clients_pace(request: HttpRequest) -> None:
    if not worker_pool.release_worker_slot():
        raise RequestError(
            ErrorCode.UNREADABLE, "too many transfers are under way; try again in a moment"
        )
    if client := request.META.get("gunicorn.socket"):
        client.settimeout(STALL_SECONDS)


def download(request: HttpRequest, files: Files, path: str, archive: str) -> HttpResponseBase:
    """Always as an attachment, so that a user's HTML never runs as one of the portal's pages."""
    entry, status = files.describe(path), 200
    headers = {
        "Content-Type": "application/octet-stream",
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": "default-src 'none'; sandbox",
        "Cache-Control": "private, no-store",
        "X-Accel-Buffering": "no",  # Or nginx would spool it.
    }
    if entry.kind == "directory":
        name, pieces = f"{entry.name}.{archive}", files.stream("pack", entry.path, kind=archive)
    else:
        name, size = entry.name, entry.size or 0
        headers |= {"Accept-Ranges": "bytes", "ETag": _tag(entry)}
        if (part := _part(request, entry)) is None:
            part = range(size)
        elif part:
            status, headers["Content-Range"] = 206, f"bytes {part.start}-{part.stop - 1}/{size}"
        else:
            return HttpResponse(status=416, headers={"Content-Range": f"bytes */{size}"})
        headers["Content-Length"] = str(len(part))
        wish = {"offset": part.start, "length": len(part), "inode": entry.inode}
        pieces = files.stream("send", entry.path, **wish)
    headers["Content-Disposition"] = content_disposition_header(True, name) or ""
    _go_at_the_clients_pace(request)
    next(pieces)  # A refusal must come before the headers.
    if request.method == "HEAD":
        pieces.close()
    return StreamingHttpResponse(_relayed(pieces), status=status, headers=headers)


def _tag(entry: Entry) -> str:
    return f'"{entry.inode}-{entry.size}-{entry.modified and entry.modified.timestamp()}"'


def _part(request: HttpRequest, entry: Entry) -> range | None:
    """None for all of it, as when the header has several ranges or the file has changed."""
    found = re.fullmatch(r"bytes=([0-9]{0,19})-([0-9]{0,19})", request.headers.get("Range", ""))
    if not found or request.headers.get("If-Range", _tag(entry)) != _tag(entry):
        return None
    (first, last), size = found.groups(), entry.size or 0
    if not first:
        return range(max(0, size - int(last)), size) if last else None
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)


def _relayed(pieces: Generator[bytes, None, None]) -> Iterator[bytes]:
    with closing(pieces):
        try:
            yield from pieces
        except RequestError as refusal:  # Only a broken connection can now tell the client.
            log.warning("a download was cut short: %s", refusal)
            raise ConnectionResetError(errno.ECONNRESET, str(refusal)) from None


def receive(
    request: HttpRequest,
    files: Files,
    *,
    path: str,
    replace: bool,
    offset: int,
    upload: str = "",
    size: int | None = None,
) -> dict[str, object]:
    """The body is a whole file or, if the `upload` is named, its part from `offset` on."""
    length = request.META.get("CONTENT_LENGTH") or "0"
    if "Transfer-Encoding" in request.headers or not re.fullmatch("[0-9]{1,18}", str(length)):
        raise RequestError(ErrorCode.VALUE, "an upload needs a Content-Length")
    end = offset + int(length)
    if bool(upload) != (size is not None) or (offset and not upload):
        raise RequestError(ErrorCode.VALUE, "a part of a file needs both `upload` and `size`")
    if end > (size := end if size is None else size):
        raise RequestError(ErrorCode.VALUE, f"this part ends at byte {end}, but the size is {size}")
    _go_at_the_clients_pace(request)
    name = upload or secrets.token_hex(16)
    try:
        while True:
            wanted, data = min(PIECE_BYTES, end - offset), b""
            with suppress(OSError):
                data = request.read(wanted)
            if len(data) < wanted:
                if not upload:
                    files.discard(path, name)
                raise RequestError(ErrorCode.VALUE, "the upload was cut short")
            written = files.write(path, name, offset, size, data, replace=replace)
            if (offset := offset + wanted) == end:
                return {"path": written, "received": end, "done": end == size}
    except RequestError:
        with suppress(OSError):  # A browser reads no answer until it has sent all.
            all(request.read(PIECE_BYTES) for _ in range(DRAINED_PIECES))
        raise
