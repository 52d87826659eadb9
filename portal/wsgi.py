"""The web server's WSGI entry point."""

import os
import socket
from collections.abc import Iterable
from contextlib import closing
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "portal.settings")
_portal = get_wsgi_application()

from portal.commands import server  # noqa: E402  (It needs Django to be set up.)
from portal.config import home  # noqa: E402
from portal.server import proxy  # noqa: E402


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    """Send calls on the command socket to the command server, and all other requests to Django."""
    peer = environ.get("gunicorn.socket")
    if peer and peer.family == socket.AF_UNIX:
        if os.path.basename(peer.getsockname()) == home.SOCKET.name:
            return server.application(environ, start_response)
    if peer:
        environ["REMOTE_ADDR"] = proxy.client_address(peer, environ)
    return _answer_with_django(environ, start_response)


def _answer_with_django(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    """Return Django's response or, if that is to a command, write the command's own."""
    writers: list[server.Write] = []

    def start(*arguments: Any) -> server.Write:
        writers.append(start_response(*arguments))
        return writers[0]

    response = _portal(environ, start)
    if not isinstance(response, server.CommandResponse):
        return response
    with closing(response):
        server.answer(response.call, writers[0])
    return []
