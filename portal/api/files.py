"""The caller's own files. The page of files calls these views too, with its session."""

from collections.abc import Iterable
from typing import Any

from django.http import HttpResponseBase
from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import checked
from portal.api.paging import MAX_ROWS
from portal.files import transfers, user_files
from portal.files.user_files import Files

_Shape = serializers.Serializer[Any]
_BYTES = "application/octet-stream"
_UPLOAD = r"^[0-9a-f]{32}$"
_PATH = (
    "Absolute, or from your home directory. A byte that is not UTF-8, or is a control "
    "character, is written `\\xNN`, as is a backslash that would look like the start of that."
)


def _text(help_text: str = "", **options: Any) -> serializers.CharField:
    return serializers.CharField(trim_whitespace=False, help_text=help_text, **options)


def _count(help_text: str, **options: Any) -> serializers.IntegerField:
    return serializers.IntegerField(min_value=0, max_value=2**53, help_text=help_text, **options)


class FilePath(_Shape):
    path = _text(_PATH)


class FileEntry(FilePath):
    name = _text()
    kind = serializers.ChoiceField(["directory", "file", "link", "special"])
    size = serializers.IntegerField(allow_null=True)
    modified = serializers.DateTimeField(allow_null=True)
    mode = _text("As `ls -l` shows it.", allow_blank=True)
    link = _text("Where it leads, if it is a link.", allow_blank=True)


class NewFile(FilePath):
    directory = serializers.BooleanField(default=False)


class Deletion(FilePath):
    recursive = serializers.BooleanField(default=False, help_text="With all that is in it.")


class FileMove(FilePath):
    to = _text("A new name, a path, or a directory to go into. If relative, it is beside `path`.")
    replace = serializers.BooleanField(default=False)


class ListingQuery(_Shape):
    path = _text(_PATH, default="~")
    sort = serializers.ChoiceField(user_files.SORTS, default="name")
    hidden = serializers.BooleanField(default=False, help_text="Also names that start with a dot.")
    search = _text("A part of the name.", default="", allow_blank=True)
    offset = _count("How many to pass over.", default=0)
    limit = serializers.IntegerField(default=100, min_value=1, max_value=MAX_ROWS)


class FileText(FilePath):
    text = _text("Lines end in LF here, whatever they end in on disk.", allow_blank=True)
    version = _text("Of the text as it was read.")


class FileVersion(_Shape):
    version = _text()


class DownloadQuery(FilePath):
    archive = serializers.ChoiceField(transfers.ARCHIVES, default="zip")


class UploadQuery(FilePath):
    replace = serializers.BooleanField(default=False)
    upload = serializers.RegexField(
        _UPLOAD, required=False, help_text="Random, and the same for all parts of one file."
    )
    size = _count("Of the whole file, if it comes in parts.", required=False)
    offset = _count("Where this part begins.", default=0)


class UploadName(FilePath):
    upload = serializers.RegexField(_UPLOAD)


class UploadProgress(FilePath):
    received = serializers.IntegerField()
    done = serializers.BooleanField()


class One(APIView):
    @extend_schema(operation_id="files_describe", parameters=[FilePath], responses=FileEntry)
    def get(self, request: Request) -> Response:
        """Describe a file or directory, or what a link leads to."""
        wish = checked(FilePath(data=request.query_params))
        return Response(FileEntry(Files(caller(request)).describe(**wish)).data)

    @extend_schema(operation_id="files_make", request=NewFile, responses={201: FilePath})
    def post(self, request: Request) -> Response:
        """Make an empty file or a directory."""
        wish = checked(NewFile(data=request.data))
        kind = "directory" if wish["directory"] else "file"
        return Response({"path": Files(caller(request)).make(wish["path"], kind)}, 201)

    @extend_schema(operation_id="files_delete", parameters=[Deletion], responses={204: None})
    def delete(self, request: Request) -> Response:
        """Delete for good. A link is removed, never followed."""
        Files(caller(request)).delete(**checked(Deletion(data=request.query_params)))
        return Response(status=204)


class Entries(APIView):
    @extend_schema(parameters=[ListingQuery], responses=FileEntry(many=True))
    def get(self, request: Request) -> Response:
        """List a directory. `X-Total` counts its entries, and `Link` leads to the next page."""
        wish = checked(ListingQuery(data=request.query_params))
        listing = Files(caller(request)).entries(**wish)
        headers = {"X-Total": str(listing.total)}
        if (offset := wish["offset"] + wish["limit"]) < listing.total:
            url = replace_query_param(request.build_absolute_uri(), "offset", offset)
            headers["Link"] = f'<{url}>; rel="next"'
        return Response(FileEntry(listing.entries, many=True).data, headers=headers)


class Move(APIView):
    @extend_schema(operation_id="files_move", request=FileMove, responses=FilePath)
    def post(self, request: Request) -> Response:
        """Rename or move, also to another file system."""
        return Response(
            {"path": Files(caller(request)).move(**checked(FileMove(data=request.data)))}
        )


class Text(APIView):
    @extend_schema(parameters=[FilePath], responses=FileText)
    def get(self, request: Request) -> Response:
        """Read a UTF-8 file of up to 2 MB."""
        wish = checked(FilePath(data=request.query_params))
        text = Files(caller(request)).text(**wish)
        return Response({**wish, "text": text.text, "version": text.version})

    @extend_schema(request=FileText, responses=FileVersion)
    def put(self, request: Request) -> Response:
        """Save text, keeping the file's mode and line ends. 409 if it has changed meanwhile."""
        return Response(
            {"version": Files(caller(request)).save(**checked(FileText(data=request.data)))}
        )


class _WhateverIsAccepted(DefaultContentNegotiation):
    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        return (renderer := next(iter(renderers))), renderer.media_type


class Content(APIView):
    content_negotiation_class = _WhateverIsAccepted

    @extend_schema(
        operation_id="files_download",
        parameters=[DownloadQuery],
        responses={(200, _BYTES): bytes, (206, _BYTES): bytes, 416: None},
    )
    def get(self, request: Request) -> HttpResponseBase:
        """Download a file, or a `Range` of it. A directory comes as an `archive`."""
        wish = checked(DownloadQuery(data=request.query_params))
        return transfers.download(request._request, Files(caller(request)), **wish)

    @extend_schema(
        operation_id="files_upload",
        parameters=[UploadQuery],
        request={_BYTES: bytes},
        responses=UploadProgress,
    )
    def put(self, request: Request) -> Response:
        """Upload a file, at once or in parts in order. It appears when its last byte has come."""
        wish = checked(UploadQuery(data=request.query_params))
        return Response(transfers.receive(request._request, Files(caller(request)), **wish))

    @extend_schema(
        operation_id="files_cancel_upload", parameters=[UploadName], responses={204: None}
    )
    def delete(self, request: Request) -> Response:
        """Give up an upload in parts."""
        Files(caller(request)).discard(**checked(UploadName(data=request.query_params)))
        return Response(status=204)


VIEWS = {"": One, "entries/": Entries, "move/": Move, "text/": Text, "content/": Content}
urlpatterns = [path(f"files/{route}", view.as_view()) for route, view in VIEWS.items()]
# `curl -T` would add its file's name to a route that ends in a slash.
urlpatterns.append(path("files/content", Content.as_view(schema=None)))
