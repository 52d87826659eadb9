"""Uploads and downloads. The data passes through in chunks, and none is stored on this machine."""

import errno
import logging
import re
import secrets
from collections.abc import Generator, Iterator
from contextlib import closing, suppress

from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.utils.http import content_disposition_header

from portal.files.user_files import Entry, Files
from portal.server import served_request
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.units import MB

ARCHIVES = ("zip", "tar")
CHUNK_BYTES = MB
MAX_DRAINED_CHUNKS = 32
STALL_SECONDS = 120
log = logging.getLogger(__name__)


def _begin_slow_transfer(request: HttpRequest) -> None:
    """Give up this thread's worker slot, so that a slow client holds up no other request."""
    if not served_request.begin_long_wait():
        raise RequestError(
            ErrorCode.UNREADABLE, "too many transfers are under way; try again in a moment"
        )
    if client := request.META.get("gunicorn.socket"):
        client.settimeout(STALL_SECONDS)


def download(request: HttpRequest, files: Files, path: str, archive: str) -> HttpResponseBase:
    """Return a response that streams a file, a range of it, or a directory as an archive.

    It is always an attachment, so that a user's HTML never runs as one of the portal's pages.
    """
    entry = files.describe(path)
    status = 200
    headers = {
        "Content-Type": "application/octet-stream",
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": "default-src 'none'; sandbox",
        "Cache-Control": "private, no-store",
        "X-Accel-Buffering": "no",  # Otherwise nginx would buffer the file on its disk.
    }
    if entry.kind == "directory":
        name = f"{entry.name}.{archive}"
        chunks = files.stream("pack", entry.path, kind=archive)
    else:
        name = entry.name
        size = entry.size or 0
        headers |= {"Accept-Ranges": "bytes", "ETag": _etag(entry)}
        part = _requested_range(request, entry)
        if part is None:
            part = range(size)
        elif part:
            status = 206
            headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
        else:
            return HttpResponse(status=416, headers={"Content-Range": f"bytes */{size}"})
        headers["Content-Length"] = str(len(part))
        chunks = files.stream(
            "send", entry.path, offset=part.start, length=len(part), inode=entry.inode
        )
    headers["Content-Disposition"] = content_disposition_header(True, name) or ""
    _begin_slow_transfer(request)
    next(chunks)  # Any error must be raised now, before the headers are sent.
    if request.method == "HEAD":
        chunks.close()
    return StreamingHttpResponse(_relay(chunks), status=status, headers=headers)


def _etag(entry: Entry) -> str:
    return f'"{entry.inode}-{entry.size}-{entry.modified and entry.modified.timestamp()}"'


def _requested_range(request: HttpRequest, entry: Entry) -> range | None:
    """Return the bytes that the Range header asks for. The range is empty if it is past the end.

    None means the whole file, as when the header has several ranges or the file has changed.
    """
    match = re.fullmatch(r"bytes=([0-9]{0,19})-([0-9]{0,19})", request.headers.get("Range", ""))
    if not match or request.headers.get("If-Range", _etag(entry)) != _etag(entry):
        return None
    first, last = match.groups()
    size = entry.size or 0
    if not first:
        return range(max(0, size - int(last)), size) if last else None
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)


def _relay(chunks: Generator[bytes, None, None]) -> Iterator[bytes]:
    with closing(chunks):
        try:
            yield from chunks
        # The headers have been sent, so breaking the connection is the only way to report it.
        except RequestError as error:
            log.warning("a download was cut short: %s", error)
            raise ConnectionResetError(errno.ECONNRESET, str(error)) from None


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
    """Write the request's body to a file, and return the progress for the API's answer.

    The body is a whole file or, if the `upload` is named, the file's part from `offset` on.
    """
    length = request.META.get("CONTENT_LENGTH") or "0"
    if "Transfer-Encoding" in request.headers or not re.fullmatch("[0-9]{1,18}", str(length)):
        raise RequestError(ErrorCode.VALUE, "an upload needs a Content-Length")
    end = offset + int(length)
    if bool(upload) != (size is not None) or (offset and not upload):
        raise RequestError(ErrorCode.VALUE, "a part of a file needs both `upload` and `size`")
    if size is None:
        size = end
    if end > size:
        raise RequestError(ErrorCode.VALUE, f"this part ends at byte {end}, but the size is {size}")
    _begin_slow_transfer(request)
    name = upload or secrets.token_hex(16)
    try:
        while True:
            wanted = min(CHUNK_BYTES, end - offset)
            data = b""
            with suppress(OSError):
                data = request.read(wanted)
            if len(data) < wanted:
                if not upload:
                    files.discard(path, name)
                raise RequestError(ErrorCode.VALUE, "the upload was cut short")
            written = files.write(path, name, offset, size, data, replace=replace)
            offset += wanted
            if offset == end:
                return {"path": written, "received": end, "done": end == size}
    except RequestError:
        with suppress(OSError):  # A browser reads no answer until it has sent all.
            for _ in range(MAX_DRAINED_CHUNKS):
                if not request.read(CHUNK_BYTES):
                    break
        raise
