"""The API for the caller's own files. The Files page calls the same views with its session."""

from collections.abc import Iterable
from typing import Any

from django.contrib.auth.decorators import login_required
from django.http import HttpResponseBase
from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.authentication import SessionAuthentication
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param
from rest_framework.views import APIView

from portal.api.access import caller
from portal.api.errors import validated
from portal.api.paging import MAX_ROWS
from portal.files import transfers, user_files
from portal.files.user_files import Files

_BYTES = "application/octet-stream"
_UPLOAD_ID = r"^[0-9a-f]{32}$"
_PATH_HELP = (
    "Absolute, or from your home directory. A byte that is not UTF-8, or is a control "
    "character, is written `\\xNN`, as is a backslash that would look like the start of that."
)


def _text(help_text: str = "", **options: Any) -> serializers.CharField:
    return serializers.CharField(trim_whitespace=False, help_text=help_text, **options)


def _count(help_text: str, **options: Any) -> serializers.IntegerField:
    return serializers.IntegerField(min_value=0, max_value=2**53, help_text=help_text, **options)


class FilePathSerializer(serializers.Serializer[Any]):
    path = _text(_PATH_HELP)


class FileEntrySerializer(FilePathSerializer):
    name = _text()
    kind = serializers.ChoiceField(["directory", "file", "link", "special"])
    size = serializers.IntegerField(allow_null=True)
    modified = serializers.DateTimeField(allow_null=True)
    mode = _text("As `ls -l` shows it.", allow_blank=True)
    link = _text("Where it leads, if it is a link.", allow_blank=True)


class NewFileSerializer(FilePathSerializer):
    directory = serializers.BooleanField(default=False)


class DeletionSerializer(FilePathSerializer):
    recursive = serializers.BooleanField(default=False, help_text="With all that is in it.")


class FileMoveSerializer(FilePathSerializer):
    to = _text("A new name, a path, or a directory to go into. If relative, it is beside `path`.")
    replace = serializers.BooleanField(default=False)


class ListingQuerySerializer(serializers.Serializer[Any]):
    path = _text(_PATH_HELP, default="~")
    sort = serializers.ChoiceField(user_files.SORTS, default="name")
    hidden = serializers.BooleanField(default=False, help_text="Also names that start with a dot.")
    search = _text("A part of the name.", default="", allow_blank=True)
    offset = _count("How many to pass over.", default=0)
    limit = serializers.IntegerField(default=100, min_value=1, max_value=MAX_ROWS)


class FileTextSerializer(FilePathSerializer):
    text = _text("Lines end in LF here, whatever they end in on disk.", allow_blank=True)
    version = _text("Of the text as it was read.")


class FileVersionSerializer(serializers.Serializer[Any]):
    version = _text()


class DownloadQuerySerializer(FilePathSerializer):
    archive = serializers.ChoiceField(transfers.ARCHIVES, default="zip")


class UploadQuerySerializer(FilePathSerializer):
    replace = serializers.BooleanField(default=False)
    upload = serializers.RegexField(
        _UPLOAD_ID, required=False, help_text="Random, and the same for all parts of one file."
    )
    size = _count("Of the whole file, if it comes in parts.", required=False)
    offset = _count("Where this part begins.", default=0)


class UploadNameSerializer(FilePathSerializer):
    upload = serializers.RegexField(_UPLOAD_ID)


class UploadProgressSerializer(FilePathSerializer):
    received = serializers.IntegerField()
    done = serializers.BooleanField()


class FileView(APIView):
    """One file or directory."""

    @extend_schema(
        operation_id="files_describe",
        parameters=[FilePathSerializer],
        responses=FileEntrySerializer,
    )
    def get(self, request: Request) -> Response:
        """Describe a file or directory, or what a link leads to."""
        arguments = validated(FilePathSerializer(data=request.query_params))
        return Response(FileEntrySerializer(Files(caller(request)).describe(**arguments)).data)

    @extend_schema(
        operation_id="files_make", request=NewFileSerializer, responses={201: FilePathSerializer}
    )
    def post(self, request: Request) -> Response:
        """Make an empty file or a directory."""
        arguments = validated(NewFileSerializer(data=request.data))
        kind = "directory" if arguments["directory"] else "file"
        return Response({"path": Files(caller(request)).make(arguments["path"], kind)}, 201)

    @extend_schema(
        operation_id="files_delete", parameters=[DeletionSerializer], responses={204: None}
    )
    def delete(self, request: Request) -> Response:
        """Delete for good. A link is removed, never followed."""
        Files(caller(request)).delete(**validated(DeletionSerializer(data=request.query_params)))
        return Response(status=204)


class DirectoryView(APIView):
    """A directory's entries."""

    @extend_schema(parameters=[ListingQuerySerializer], responses=FileEntrySerializer(many=True))
    def get(self, request: Request) -> Response:
        """List a directory. `X-Total` counts its entries, and `Link` leads to the next page."""
        arguments = validated(ListingQuerySerializer(data=request.query_params))
        listing = Files(caller(request)).entries(**arguments)
        headers = {"X-Total": str(listing.total)}
        offset = arguments["offset"] + arguments["limit"]
        if offset < listing.total:
            url = replace_query_param(request.build_absolute_uri(), "offset", offset)
            headers["Link"] = f'<{url}>; rel="next"'
        return Response(FileEntrySerializer(listing.entries, many=True).data, headers=headers)


class FileMoveView(APIView):
    """Renames or moves a file."""

    @extend_schema(
        operation_id="files_move", request=FileMoveSerializer, responses=FilePathSerializer
    )
    def post(self, request: Request) -> Response:
        """Rename or move, also to another file system."""
        arguments = validated(FileMoveSerializer(data=request.data))
        return Response({"path": Files(caller(request)).move(**arguments)})


class FileTextView(APIView):
    """A text file, for editing."""

    @extend_schema(parameters=[FilePathSerializer], responses=FileTextSerializer)
    def get(self, request: Request) -> Response:
        """Read a UTF-8 file of up to 2 MB."""
        arguments = validated(FilePathSerializer(data=request.query_params))
        text = Files(caller(request)).text(**arguments)
        return Response({**arguments, "text": text.text, "version": text.version})

    @extend_schema(request=FileTextSerializer, responses=FileVersionSerializer)
    def put(self, request: Request) -> Response:
        """Save text, keeping the file's mode and line ends. 409 if it has changed meanwhile."""
        arguments = validated(FileTextSerializer(data=request.data))
        return Response({"version": Files(caller(request)).save(**arguments)})


class _IgnoreAcceptHeader(DefaultContentNegotiation):
    """Lets a client ask for a download in any media type. Errors are still JSON."""

    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        renderer = next(iter(renderers))
        return renderer, renderer.media_type


class FileContentView(APIView):
    """A file's bytes, for downloading and uploading."""

    content_negotiation_class = _IgnoreAcceptHeader

    @extend_schema(
        operation_id="files_download",
        parameters=[DownloadQuerySerializer],
        responses={(200, _BYTES): bytes, (206, _BYTES): bytes, 416: None},
    )
    def get(self, request: Request) -> HttpResponseBase:
        """Download a file, or a `Range` of it. A directory comes as an `archive`."""
        arguments = validated(DownloadQuerySerializer(data=request.query_params))
        return transfers.download(request, Files(caller(request)), **arguments)

    @extend_schema(
        operation_id="files_upload",
        parameters=[UploadQuerySerializer],
        request={_BYTES: bytes},
        responses=UploadProgressSerializer,
    )
    def put(self, request: Request) -> Response:
        """Upload a file, at once or in parts in order. It appears when its last byte has come."""
        arguments = validated(UploadQuerySerializer(data=request.query_params))
        return Response(transfers.receive(request, Files(caller(request)), **arguments))

    @extend_schema(
        operation_id="files_cancel_upload", parameters=[UploadNameSerializer], responses={204: None}
    )
    def delete(self, request: Request) -> Response:
        """Give up an upload in parts."""
        Files(caller(request)).discard(**validated(UploadNameSerializer(data=request.query_params)))
        return Response(status=204)


_VIEWS = {
    "": FileView,
    "entries/": DirectoryView,
    "move/": FileMoveView,
    "text/": FileTextView,
    "content/": FileContentView,
}
urlpatterns = [path(f"files/{route}", view.as_view()) for route, view in _VIEWS.items()]
# `curl -T` would add its file's name to a route that ends in a slash.
urlpatterns.append(path("files/content", FileContentView.as_view(schema=None)))

# The same views for the Files page's script, which has a session and no token.
_WITH_SESSION: dict[str, Any] = {"authentication_classes": [SessionAuthentication], "schema": None}
session_urlpatterns = [
    path(route, login_required(view.as_view(**_WITH_SESSION))) for route, view in _VIEWS.items()
]
