"""The route through which the client runs qsub, sbatch and the rest from outside the cluster."""

import io
import zipfile

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework.exceptions import ParseError
from rest_framework.request import Request
from rest_framework.views import APIView

from portal.api.access import caller
from portal.client import installer, wire
from portal.commands import server
from portal.commands.common.call import Call


@extend_schema(exclude=True)
class CommandView(APIView):
    """Runs one command. The request and the answer are in the format of client/wire.py."""

    def post(self, request: Request) -> HttpResponseBase:
        if int(request.META.get("CONTENT_LENGTH") or 0) > server.MAX_CALL_BYTES:
            return HttpResponse(server.TOO_LARGE, content_type="application/octet-stream")
        try:
            call = Call(wire.unpack(request.body, server.MAX_FIELDS), caller(request))
        except ValueError:
            raise ParseError("This is not a call from Fairway's client.") from None
        return server.CommandResponse(call)


def client(request: HttpRequest) -> HttpResponse:
    """Serve the client as one zip file, which needs only Python to run."""
    buffer = io.BytesIO()
    buffer.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr("__main__.py", "from fairway_client.https import main\nmain()\n")
        for name, text in installer.sources().items():
            archive.writestr(f"fairway_client/{name}", text)
    return HttpResponse(buffer.getvalue(), content_type="application/zip")


urlpatterns = [
    path("commands/", CommandView.as_view()),
]
