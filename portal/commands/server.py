"""The commands' end of the Unix socket. The kernel says who is calling."""

import logging
import socket
import struct
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from django import db
from django.utils import timezone

from portal.client import wire
from portal.commands import registry
from portal.commands.call import Answered, Call
from scheduling.units import MB

log = logging.getLogger(__name__)
MAX_CALL_BYTES = 16 * MB


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    credentials = environ["gunicorn.socket"].getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    try:
        if (length := int(environ.get("CONTENT_LENGTH") or 0)) > MAX_CALL_BYTES:
            raise ValueError("the call is too large")
        call = Call(
            wire.unpack(environ["wsgi.input"].read(length)), struct.unpack("iII", credentials)[1]
        )
    except ValueError:
        start_response("400 Bad Request", [("Content-Length", "0")])
        return []
    db.close_old_connections()
    body = wire.pack([*answer(call), ("end", b"")])
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


def answer(call: Call) -> wire.Fields:
    try:
        with timezone.override(call.zone):
            call.exit(registry.run(call))
    except Answered:
        pass
    except Exception as error:
        if isinstance(error, db.OperationalError) and call.resume:
            return [("pause", b"2")]  # A wait for a job outlasts a restart of the database.
        log.exception("%s failed", call.name)
        call.complain(f"{call.name}: Fairway could not do this; its log tells an admin why")
        call.add("exit", "1")
    return call.answer
