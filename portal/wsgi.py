"""The web server's entry point. Its Unix socket serves the commands, and TCP the portal."""

import os
import socket
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "portal.settings")
_portal = get_wsgi_application()

from portal.commands import server  # noqa: E402  (It needs Django to be set up.)


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    peer = environ.get("gunicorn.socket")
    if peer and peer.family == socket.AF_UNIX:
        return server.application(environ, start_response)
    return _portal(environ, start_response)
